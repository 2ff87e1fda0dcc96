"""What every adapter shares: parameters, randomization, and steady dtypes."""

import abc
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from jaxframes.adapters.held_keys import HeldKeys, marked
from jaxframes.base import checks
from jaxframes.base.compiled import compiled
from jaxframes.base.ownership import holds_users_code
from jaxframes.base.static import Static
from jaxframes.base.trees import PyTree, as_array, is_key, new_containers, path_name
from jaxframes.core.env import Env
from jaxframes.core.specs import Box, Discrete, Spec, neutral, shapes_of
from jaxframes.core.timestep import PLAYER, TimeStep, num_players, with_info
from jaxframes.internals.dataflow import KeyData
from jaxframes.pipe.warp import call_with_blanks, checked_step, without_contacts

Randomize = Callable[[jax.Array, PyTree], PyTree]


def made_once(make: Callable[..., Any], name: str, **kwargs: object) -> Any:
    """A library's own backend is made once, since a new object would recompile every program."""
    arguments = make, name, Static(kwargs), jax.enable_x64.value
    backend = _made(*arguments)
    # A user's class, registered with the library, may read settings that have since changed.
    return _made.__wrapped__(*arguments) if holds_users_code(backend) else backend


@functools.lru_cache(maxsize=32)
def _made(make: Callable[..., Any], name: str, kwargs: Static, x64: bool) -> Any:
    with jax.ensure_compile_time_eval():
        return make(name, **kwargs.value)


class Randomized(NamedTuple):
    """The state of an adapter with `randomize`."""

    state: PyTree
    drawn: dict[str, jax.Array]  # This episode's parameters, by path: only those that changed.


class Adapter(Env):
    """Another library's env, as `from_gymnax` and its like return it.

    A subclass sets `action_spec`, calls this `__init__`, and gives `reset_backend` and
    `step_backend`. The rest follows: the observation's spec, the same dtypes from `init` and
    `step`, a blank first `info`, checked actions, and parameters for each env or episode.
    A random key that the backend keeps in its state, and splits in its step, is replaced by the key
    of each step.

    Args:
        name: What `print` shows.
        backend: The library's env, which is static.
        params: Its parameters, which are leaves.
        randomize: `fn(key, params) -> params`, called at each episode's start.
        identity: A value that is equal for backends that may share compiled programs.

    Attributes:
        observation_spec: It has the real shapes and no bounds. Set it after `__init__` for more.
    """

    leaf_fields = ("params",)
    observes_as_it_starts = False  # Whether `observed_anew` is known to agree with `init`.
    _uses_drawn = True

    def __init__(
        self,
        name: str,
        backend: Any,
        params: PyTree = None,
        randomize: Randomize | None = None,
        identity: Hashable = None,
    ) -> None:
        self._name, self._backend, self.params = name, Static(backend, identity), params
        self.randomize = randomize and checks.function("randomize", randomize)
        self.draws_each_episode = randomize is not None
        keys = dict.fromkeys(("draw", "start", "step"), jax.eval_shape(jax.random.key, 0))
        probe = KeyData(self._probe, keys)
        self._shapes, self._held_keys = probe.shapes, HeldKeys.found_in(probe)

    @abc.abstractmethod
    def reset_backend(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        """Starts an episode, and returns `(state, observation, action mask or None)`."""

    @abc.abstractmethod
    def step_backend(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Takes one step with no reset, and returns `(state, TimeStep.transition(...))`."""

    def player_to_move(self, state: PyTree) -> jax.Array:
        """For a game of turns: who is to move in this state of the backend."""
        raise ValueError(
            f"{self._name} has turns, but does not say who moves first. Give it a method "
            "player_to_move(state)."
        )

    @property
    def backend(self) -> Any:
        return self._backend.value

    @functools.cached_property
    def observation_spec(self) -> PyTree:
        return true_spec(None, self._shapes["observation"])

    def backend_state(self, state: PyTree) -> PyTree:
        return state.state if self.randomize else state

    def with_backend_state(self, state: PyTree, backend_state: PyTree) -> PyTree:
        own = without_contacts(backend_state)
        return state._replace(state=own) if self.randomize else own

    def backend_params(self, state: PyTree) -> PyTree:
        return self._with_drawn(state.drawn if self.randomize and self._uses_drawn else {})

    def with_params(self, params: PyTree) -> Self:
        return self._replace(params=params, _uses_drawn=False)

    def observed_anew(self, key: jax.Array, state: PyTree) -> tuple[PyTree, tuple[PyTree, PyTree]]:
        """The state with any observation in it brought up to date, and `(observation, mask)`."""
        observe = functools.partial(self._observe_backend, key, params=self.backend_params(state))
        own, observation, mask = call_with_blanks(self._name, observe, self.backend_state(state))
        return self.with_backend_state(state, self._steady(own)), (observation, mask)

    def _observe_backend(
        self, key: jax.Array, state: PyTree, params: PyTree
    ) -> tuple[PyTree, PyTree, PyTree]:
        """What `reset_backend` would return, if it had come to this state."""
        raise NotImplementedError

    def _label(self) -> str:
        return self._name

    def _probe(self, keys: dict[str, jax.Array]) -> dict[str, Any]:
        """The shapes after a step. Declared spaces can be untrue, and resets weakly typed."""
        params = self._with_drawn(self._draw(keys["draw"])) if self.randomize else self.params
        state, observation, _ = without_contacts(self.reset_backend(keys["start"], params))
        inputs = keys["step"], marked(state), neutral(self.action_spec), params
        state, timestep = checked_step(self._name, self.step_backend, *inputs)
        return {
            "state": tuple(jax.tree.leaves(state)),
            "observation": jax.tree.map(_widened, observation, timestep.observation),
            "reward": timestep.reward,
            "info": timestep.info,
        }

    def _draw(self, key: jax.Array) -> dict[str, jax.Array]:
        assert self.randomize is not None
        new = self.randomize(key, new_containers(self.params))
        if jax.tree.structure(new) != jax.tree.structure(self.params):
            raise ValueError(
                f"randomize={self.randomize!r} returned a {type(new).__name__} of another "
                "structure. Return the params that it is given, with some leaves replaced."
            )
        pairs = zip(jax.tree.leaves_with_path(self.params), jax.tree.leaves(new), strict=True)
        return {path_name(path): as_array(b) for (path, a), b in pairs if a is not b}

    def _with_drawn(self, drawn: dict[str, jax.Array]) -> PyTree:
        return jax.tree.map_with_path(lambda path, x: drawn.get(path_name(path), x), self.params)

    def _steady(self, state: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(state)
        return structure.unflatten(map(_cast, leaves, self._shapes["state"]))

    def init(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        return self._init(checks.key(key))

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        return self._step(checks.key(key), state, self._conformed(action))

    @compiled
    def _init(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        drawn = {}
        if self.randomize:
            key, draw_key = jax.random.split(key)
            drawn = self._draw(draw_key)
        params = self._with_drawn(drawn) if self._uses_drawn else self.params
        if not self._uses_drawn:  # The state keeps its form, and tells the truth.
            fixed = {path_name(path): x for path, x in jax.tree.leaves_with_path(params)}
            drawn = {name: jnp.full_like(x, fixed[name]) for name, x in drawn.items()}
        state, observation, mask = without_contacts(self.reset_backend(key, params))
        observation = jax.tree.map(_cast, observation, self._shapes["observation"])
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._shapes)
        timestep = TimeStep.start(
            observation, reward=blank["reward"], action_mask=mask, info=blank["info"]
        )
        if num_players(timestep):
            player = _cast(self.player_to_move(state), blank["info"][PLAYER])
            timestep = with_info(timestep, player=player)
        state = self._steady(state)
        return Randomized(state, drawn) if self.randomize else state, timestep

    @compiled
    def _step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        own = self._held_keys.replaced(self.backend_state(state), key)
        params, shapes = self.backend_params(state), self._shapes
        new, timestep = checked_step(self._name, self.step_backend, key, own, action, params)
        observation = jax.tree.map(_cast, timestep.observation, shapes["observation"])
        timestep = timestep._replace(
            observation=observation,
            final_observation=observation,
            reward=jax.tree.map(_cast, timestep.reward, shapes["reward"]),
            info=jax.tree.map(_cast, timestep.info, shapes["info"]),
        )
        return self.with_backend_state(state, self._steady(new)), timestep


def _widened(first: Any, later: jax.Array) -> jax.Array:
    """A start of whole numbers must not round the fractions of later steps, or wrap them."""
    first = as_array(first)
    if jnp.issubdtype(first.dtype, jnp.floating) and not jnp.issubdtype(later.dtype, jnp.floating):
        return first
    with jax.numpy_dtype_promotion("standard"):
        return first.astype(jnp.promote_types(first.dtype, later.dtype))


def _cast(leaf: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if is_key(leaf):  # It is of the caller's kind, which need not be that of the probe's key.
        return leaf
    return as_array(leaf, like.dtype).reshape(like.shape)


def true_spec(declared: PyTree, shapes: PyTree) -> PyTree:
    """The observation's real shapes and dtypes, with the declared bounds where those fit."""
    by_path = {path_name(path): spec for path, spec in jax.tree.leaves_with_path(declared)}

    def correct(path: KeyPath, real: jax.ShapeDtypeStruct) -> Spec:
        spec = by_path.get(path_name(path))
        if spec is None or spec.shape != real.shape:
            return Box(shape=real.shape, dtype=real.dtype)
        if isinstance(spec, Discrete) and jnp.issubdtype(real.dtype, jnp.integer):
            return Discrete(spec.n, real.shape, real.dtype)
        return Box(spec.low, spec.high, real.shape, real.dtype)

    return jax.tree.map_with_path(correct, shapes_of(shapes))
