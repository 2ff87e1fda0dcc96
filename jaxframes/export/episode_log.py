"""The entries of `info` that purejaxrl's scripts log."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, select, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import Key, StepTransform


def finished_episode(timestep: TimeStep) -> dict[str, Any]:
    """The totals of `EpisodeStats` where an episode ended, and zeros elsewhere."""
    totals = {
        "returned_episode_returns": timestep.info["episode_return"],
        "returned_episode_lengths": timestep.info["episode_length"],
    }
    return zero_where(~timestep.done, totals) | {"returned_episode": timestep.done}


class LogState(NamedTuple):
    latest: dict[str, Any]
    num_steps: jax.Array


class EpisodeLog(StepTransform[LogState]):
    """Shows the last finished episode's totals at every step, and counts the steps."""

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[LogState, TimeStep]:
        state = LogState(zeros_like(finished_episode(timestep)), jnp.zeros((), jnp.int32))
        return state, with_info(timestep, **state.latest, timestep=state.num_steps)

    def on_timestep(
        self, env: Env, state: LogState, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[LogState, TimeStep]:
        latest = select(timestep.done, finished_episode(timestep), state.latest)
        state = LogState(latest | {"returned_episode": timestep.done}, state.num_steps + 1)
        return state, with_info(timestep, **state.latest, timestep=state.num_steps)
