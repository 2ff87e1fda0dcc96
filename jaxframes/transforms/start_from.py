"""Starts episodes from chosen states."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.calls import call_with
from jaxframes.base.compiled import compiled
from jaxframes.base.keys import MOVE_SALT
from jaxframes.base.trees import PyTree, as_array
from jaxframes.core.env import Env, env_label
from jaxframes.core.specs import conform, describe
from jaxframes.core.timestep import PLAYER, TimeStep, num_players, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.internals.tracers import eval_context
from jaxframes.pipe.base_layer import base_of, start_shapes
from jaxframes.pipe.layer import as_layer, with_setup
from jaxframes.pipe.warp import call_with_blanks


class StartFrom(Transform):
    """Starts each episode from the state that a function gives.

    It moves the bare env before any layer sees the start, so a stack beneath it holds no stale
    frame. A clock in a stored state goes on from where it was stored. Each step draws from its
    own key, so episodes from one state meet different chance events.

    Args:
        fn: `fn(key, backend_state) -> backend_state`, given a fresh start. As a
            `jax.tree_util.Partial` it brings a bank of states as leaves, which all envs share.
        observe: `fn(backend_state)` gives the bare env's observation, or `(observation, mask)` if
            it has action masks. If it has an argument named `params`, that is given the episode's.
            Most adapters need no `observe`.

    Raises:
        ValueError: When the pipe is built, if `fn` changes the state's structure or shapes, or if
            the observation cannot be rebuilt.

    >>> def tilted(key, cart):
    ...     return cart.replace(theta=0.125)
    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2), jf.StartFrom(tilted))
    >>> env.init(key)[1].observation[:, 2].tolist()
    [0.125, 0.125]
    """

    stage = "timing"
    _origin = "the state that fn returns"

    def __init__(
        self,
        fn: Callable[[jax.Array, PyTree], PyTree],
        *,
        observe: Callable[..., PyTree] | None = None,
    ) -> None:
        self.fn = checks.function_on_device("fn", fn)
        self.observe = None if observe is None else checks.function("observe", observe)

    def attributes(self, env: Env) -> dict[str, Any]:
        return {"draws_each_episode": True}

    def check(self, env: Env) -> None:
        bare: Any = base_of(env).bare
        jax.eval_shape(lambda *x: self(bare, jax.random.key(0), *x), *start_shapes(bare))
        if self.observe is None and not bare.observes_as_it_starts:
            self._require_same_view(bare)

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        return super().init(with_setup(env, moves=(self, *as_layer(env).brief.setup.moves)), key)

    def __call__(
        self, bare: Env, key: jax.Array, state: PyTree, start: TimeStep
    ) -> tuple[PyTree, TimeStep]:
        """Moves one start of the bare env."""
        fresh = jax.tree.map(as_array, bare.backend_state(state))
        view_key = jax.random.fold_in(key, MOVE_SALT)
        chosen = call_with_blanks("StartFrom's fn", lambda fresh: self.fn(key, fresh), fresh)
        if type(chosen) is type(state) is not type(fresh):  # As recorded, with what was drawn.
            state = conform(self._origin, chosen, jax.tree.map(as_array, state))
        else:
            state = bare.with_backend_state(state, conform(self._origin, chosen, fresh))
        like = jax.tree.map(as_array, (start.observation, start.action_mask))
        if self.observe is None:
            state, (observation, mask) = self._by_library(bare, view_key, state, like)
        else:
            observation, mask = self._by_observe(bare, view_key, state, like)
        if num_players(start):
            if not hasattr(bare, "player_to_move"):
                raise ValueError(
                    f"{self!r} needs to know who is to move in the new state. Give "
                    f"{env_label(bare)} a method player_to_move(state)."
                )
            player = bare.player_to_move(bare.backend_state(state))
            start = with_info(start, player=as_array(player, start.info[PLAYER].dtype))
        return state, start._replace(observation=observation, action_mask=mask)

    def _by_library(self, bare: Any, key: jax.Array, state: PyTree, like: Pair) -> Pair:
        try:
            state, view = bare.observed_anew(key, state)
            return state, _conformed("its observation and mask", view, like)
        except (NotImplementedError, AttributeError, KeyError, TypeError, ValueError) as error:
            self._refuse(bare, "offers no way to observe a state", like, error)

    def _by_observe(self, bare: Env, key: jax.Array, state: PyTree, like: Pair) -> Pair:
        assert self.observe is not None
        given, fn = (bare.backend_state(state), bare.backend_params(state)), self.observe
        view = call_with_blanks("observe", lambda x: call_with(fn, x[0], params=x[1]), given)
        name = "the bare env's observation that observe returns"
        if like[1] is None:
            return conform(name, view, like[0]), None
        if jax.tree.structure(view) == jax.tree.structure(like[0]):
            return conform(name, view, like[0]), self._by_library(bare, key, state, like)[1][1]
        return _conformed("the (observation, mask) that observe returns", view, like)

    def _require_same_view(self, bare: Env) -> None:
        """A subclass or a wrapper may show a start otherwise than the library's own function."""
        start = start_shapes(bare)[1]
        like = start.observation, start.action_mask
        if checks.is_traced(bare):
            self._refuse(bare, "has traced parameters, so its observations cannot be tried", like)
        with eval_context():
            agrees = bool(_views_agree(bare))
        if not agrees:
            self._refuse(bare, "starts with other observations than its library rebuilds", like)

    def _refuse(self, bare: Env, why: str, like: Pair, cause: Exception | None = None) -> NoReturn:
        wanted = "its observation" if like[1] is None else "its (observation, mask)"
        raise ValueError(
            f"{self!r} needs the first observation of the new state, but {env_label(bare)} {why}. "
            f"Pass observe=fn(backend_state), which returns {wanted}: "
            f"{describe(like[0] if like[1] is None else like)}."
        ) from cause


def _conformed(name: str, view: PyTree, like: Pair) -> Pair:
    """Masks come as numbers too."""
    as_numbers = like[0], jax.tree.map(lambda x: x.astype(float), like[1])
    observation, mask = conform(name, view, as_numbers)
    return observation, jax.tree.map(lambda x: x.astype(bool), mask)


@compiled
def _views_agree(bare: Any) -> jax.Array:
    def agrees(key: jax.Array) -> jax.Array:
        state, start = bare.init(jax.random.clone(key))
        shown, rebuilt = (start.observation, start.action_mask), bare.observed_anew(key, state)[1]
        pairs = zip(jax.tree.leaves(shown), jax.tree.leaves(rebuilt), strict=True)
        close = [jnp.allclose(a.astype(float), b.astype(float), 1e-4, 1e-5, True) for a, b in pairs]
        return jnp.stack(close).all()

    return jax.vmap(agrees)(jax.random.split(jax.random.key(0), 4)).all()
