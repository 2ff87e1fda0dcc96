"""Counts along an episode: a time limit, and returns and lengths."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, for_summing, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import Key, StepTransform


class TimeLimit(StepTransform[jax.Array]):
    """Truncates an episode after some steps, counted at its place in the pipe.

    Args:
        num_steps: The limit. It is a leaf, so `vmap` can sweep it.

    >>> jf.from_gymnax("CartPole-v1").pipe(jf.TimeLimit(10), jf.FrameSkip(4)).time_limit
    3
    """

    stage = "timing"
    leaf_fields = ("num_steps",)

    def __init__(self, num_steps: int) -> None:
        check = checks.scalar if checks.is_traced(num_steps) else checks.count
        self.num_steps = check("num_steps", num_steps)

    def attributes(self, env: Env) -> dict[str, Any]:
        if not isinstance(self.num_steps, int):
            return {}
        return {"time_limit": min(self.num_steps, env.time_limit or self.num_steps)}

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[jax.Array, TimeStep]:
        return jnp.zeros((), jnp.int32), timestep

    def on_timestep(
        self, env: Env, state: jax.Array, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[jax.Array, TimeStep]:
        steps = state + 1
        truncated = timestep.truncated | (steps >= jnp.asarray(self.num_steps, jnp.int32))
        return steps, timestep._replace(truncated=truncated)


class EpisodeTotals(NamedTuple):
    episode_return: PyTree
    episode_length: jax.Array


class EpisodeStats(StepTransform[EpisodeTotals]):
    """Adds `info["episode_return"]` and `info["episode_length"]`.

    They are the totals so far, and so the finished episode's where `done`. They count the
    rewards and steps at this place in the pipe: put it first for the backend's own.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.EpisodeStats(), jf.FrameSkip(4))
    >>> state, _ = env.init(key)
    >>> int(env.step(key, state, 0)[1].info["episode_length"])
    4
    """

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[EpisodeTotals, TimeStep]:
        returns = zeros_like(jax.tree.map(for_summing, timestep.reward))
        totals = EpisodeTotals(returns, jnp.zeros((), jnp.int32))
        return totals, self._reported(timestep, totals)

    def on_timestep(
        self, env: Env, state: EpisodeTotals, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[EpisodeTotals, TimeStep]:
        added = EpisodeTotals(timestep.reward, timestep.valid)
        totals = jax.tree.map(lambda total, x: total + x.astype(total.dtype), state, added)
        kept = totals if env.reset_mode is None else zero_where(timestep.done, totals)
        return kept, self._reported(timestep, totals)

    def _reported(self, timestep: TimeStep, totals: EpisodeTotals) -> TimeStep:
        return with_info(timestep, **totals._asdict())
