"""Starts a new episode wherever one ends."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.keys import STAGGER_SALT, rekeyed
from jaxframes.base.tracing import without_side_effects
from jaxframes.base.trees import PyTree, select, zeros_like
from jaxframes.core.env import Env, ResetMode, env_label
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import PLAYER, TimeStep, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.fresh_starts import with_fresh_starts
from jaxframes.pipe.layer import as_layer, layers_in
from jaxframes.pipe.state import own_part, put_back
from jaxframes.pipe.turns import decision_of, still_has_turns, with_decision

FINAL_MASK, FINAL_PLAYER = "final_action_mask", "final_player"


class AutoResetState(NamedTuple):
    ended: jax.Array | None  # In "next_step" mode: the next step is a reset.
    start: PyTree  # With the "cached" strategy: the first start, to be replayed.
    steps_left: jax.Array | None  # With `stagger`: until the first episode is cut, and then 0.


class AutoReset(Transform):
    """Auto-reset: starts a new episode in each env whose episode ends, while the others go on.

    In a game of turns it adds `info["final_player"]`, who sees `final_observation`.

    Args:
        mode: "same_step" returns the new episode's first observation with the old one's last
            reward and flags; the last observation is in `final_observation`. "next_step"
            returns the last observation, and resets on the following step, which ignores its
            action and is not `valid`.
        strategy: How the new starts are computed. "masked" starts every env and selects, and
            "lazy" starts only those that ended. Both give the same values and gradients, and
            "auto" takes the faster. "cached" replays each env's first start, and so changes the
            task.
        stagger: Truncate each env's first episode after a uniform 1 to `time_limit` steps, so
            that the envs of a batch do not all reach their limit together.
        final_mask: Add `info["final_action_mask"]`, the mask of `final_observation`, which a
            same-step reset replaces. Replay with masks needs it.

    Raises:
        ValueError: When the pipe is built, for a stagger with no known limit, a final mask of an
            env without masks, or cached starts of an env that draws anew each episode or has a
            `Lasting` transform.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.TimeLimit(1), jf.AutoReset())
    >>> state, _ = env.init(key)
    >>> _, timestep = env.step(key, state, 0)
    >>> bool(timestep.truncated), bool(timestep.first)
    (True, True)
    """

    stage = "reset"
    keeps_observations = True  # It replaces an observation only with one that starts afresh.

    def __init__(
        self,
        *,
        mode: ResetMode = "same_step",
        strategy: Literal["auto", "masked", "lazy", "cached"] = "auto",
        stagger: bool = False,
        final_mask: bool = False,
    ) -> None:
        self.mode = checks.choice("mode", mode, ("same_step", "next_step"))
        self.strategy = checks.choice("strategy", strategy, ("auto", "masked", "lazy", "cached"))
        self.stagger = checks.flag("stagger", stagger)
        self.final_mask = checks.flag("final_mask", final_mask)
        self._limit: Any = None

    def attributes(self, env: Env) -> dict[str, Any]:
        return {"reset_mode": self.mode}

    def check(self, env: Env) -> None:
        if self.strategy == "cached" and as_layer(env).lasts:
            raise ValueError(
                f"strategy='cached' replays one start, but {as_layer(env).lasting_transform!r} "
                "makes each start anew. Use 'auto', 'lazy' or 'masked'."
            )
        if self.strategy == "cached" and env.draws_each_episode:
            raise ValueError(
                f"strategy='cached' replays one start, but {_first_to_draw(env)} draws anew each "
                "episode. Use 'auto', 'lazy' or 'masked', or move it after AutoReset if it may "
                "stand there."
            )
        if self.stagger and not (self._limit is not None or env.time_limit):
            raise ValueError(
                "stagger=True draws from 1 to the episode's limit, but env.time_limit is None. Put "
                "TimeLimit(n) before AutoReset, with an n that is not traced."
            )
        if self.final_mask and start_shapes(env)[1].action_mask is None:
            raise ValueError("final_mask=True, but the env has no action masks. Leave it out.")

    def _fitted(self, env: Env) -> Self:
        # Once the pipe is an argument of a jitted function, its limit is traced and unknown.
        knows = self.stagger and env.time_limit
        return self._replace(_limit=np.array(env.time_limit, np.int32)) if knows else self

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, timestep = env.init(key)
        opening = inner, decision_of(env, timestep)
        own = AutoResetState(
            ended=jnp.asarray(False) if self.mode == "next_step" else None,
            start=own_part(opening) if self.strategy == "cached" else None,
            steps_left=None,
        )
        if self.stagger:
            limit: Any = env.time_limit if self._limit is None else self._limit
            own_key = jax.random.fold_in(key, STAGGER_SALT)
            steps_left = 1 + jax.random.randint(own_key, (), 0, limit, jnp.int32)
            own = own._replace(steps_left=steps_left)
        return (inner, own), with_info(timestep, **zeros_like(self._finals(env, timestep)))

    def _finals(self, env: Env, timestep: TimeStep) -> dict[str, PyTree]:
        """What goes with `final_observation`, and a reset would replace."""
        entries = {FINAL_MASK: timestep.action_mask} if self.final_mask else {}
        if PLAYER in timestep.info and still_has_turns(env):
            entries[FINAL_PLAYER] = timestep.info[PLAYER]
        return entries

    def _stepped(self, env: Env, own: Any, timestep: TimeStep) -> tuple[Any, TimeStep]:
        """The env's timestep with the options applied, before any reset."""
        if self.stagger:
            timestep = timestep._replace(truncated=timestep.truncated | (own.steps_left == 1))
            steps_left = jnp.where(timestep.done, 0, jnp.maximum(own.steps_left - 1, 0))
            own = own._replace(steps_left=steps_left)
        return own, with_info(timestep, **self._finals(env, timestep))

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        inner, own = state
        step_key = jax.random.fold_in(key, 0)

        def restart(ended: jax.Array, current: PyTree, step: Callable[[], object]) -> PyTree:
            if self.strategy == "cached":
                return select(ended, put_back(own.start, current), current)
            start = functools.partial(_start, as_layer(env).following(current[0]), key)
            origin = as_layer(env).brief.key_origin
            return with_fresh_starts(start, ended, current, self.strategy, step, origin)

        if self.mode == "same_step":
            once = jax.jit(functools.partial(env.step, step_key, inner, action), inline=True)
            inner, timestep = once()
            own, timestep = self._stepped(env, own, timestep)
            inner, fields = restart(timestep.done, (inner, decision_of(env, timestep)), once)
            return (inner, own), with_decision(timestep, fields)

        # The reset comes first, so that the step which is thrown away runs on a live env.
        step = without_side_effects(
            functools.partial(env.step), "a next-step AutoReset throws steps away"
        )
        action = select(own.ended, neutral(env.action_spec), action)
        unused = zeros_like(jax.eval_shape(lambda: _start(env, key)[1]))
        inner, fields = restart(
            own.ended, (inner, unused), lambda: step(step_key, state[0], action)
        )
        stepped, timestep = step(step_key, select(own.ended, rekeyed(inner, key), inner), action)
        own, timestep = self._stepped(env, own, timestep)
        start = with_decision(zeros_like(timestep), fields)
        start = start._replace(final_observation=start.observation)
        inner, timestep = select(own.ended, (inner, start), (stepped, timestep))
        return (inner, own._replace(ended=timestep.done)), timestep


def _first_to_draw(env: Env) -> str:
    layer = next(x for x in layers_in(env) if x.depth == 1 or not x.inner.draws_each_episode)
    return repr(layer.stream or layer.transform) if layer.depth > 1 else env_label(layer.inner)


def _start(env: Env, key: jax.Array) -> PyTree:
    # With default keys, the second half of split(key). The halves are made apart, so that XLA can
    # drop one that the env ignores, and a lazy reset makes this one only for the envs that ended.
    state, timestep = env.init(jax.random.fold_in(key, 1))
    return state, decision_of(env, timestep)
