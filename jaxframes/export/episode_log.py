"""The entries of `info` that purejaxrl's scripts log."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, select, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import Key, StepTransform
from jaxframes.export.exportable import one_reward
from jaxframes.pipe.pipe import Pipe
from jaxframes.transforms.episode import EpisodeStats
from jaxframes.transforms.lives import EpisodicLife
from jaxframes.transforms.trial import EPISODE_DONE, Trial


def counted_ending(pipe: Pipe) -> str | None:
    """The entry of `info` that ends what its `EpisodeStats` counts, where `done` does not."""
    flag = None
    for entry in reversed(pipe.transforms):
        if isinstance(entry, EpisodeStats) and entry.prefix == "episode":
            return flag
        if isinstance(entry, EpisodicLife | Trial):
            flag = EPISODE_DONE if isinstance(entry, Trial) else "game_over"
    return None


def finished_episode(timestep: TimeStep, ending: str | None) -> dict[str, Any]:
    """The totals of `EpisodeStats` where an episode ended, and zeros elsewhere."""
    done = timestep.info.get(ending or "", timestep.done).astype(bool)
    totals = {
        "returned_episode_returns": one_reward(
            timestep._replace(reward=timestep.info["episode_return"])
        ),
        "returned_episode_lengths": timestep.info["episode_length"],
    }
    return zero_where(~done, totals) | {"returned_episode": done}


class LogState(NamedTuple):
    latest: dict[str, Any]
    num_steps: jax.Array


class EpisodeLog(StepTransform[LogState]):
    """Shows the last finished episode's totals at every step, and counts the steps."""

    def __init__(self, ending: str | None) -> None:
        self.ending = ending

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[LogState, TimeStep]:
        state = LogState(
            zeros_like(finished_episode(timestep, self.ending)), jnp.zeros((), jnp.int32)
        )
        return state, with_info(timestep, **state.latest, timestep=state.num_steps)

    def on_timestep(
        self, env: Env, state: LogState, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[LogState, TimeStep]:
        done = (finished := finished_episode(timestep, self.ending))["returned_episode"]
        latest = select(done, finished, state.latest) | {"returned_episode": done}
        state = LogState(latest, state.num_steps + 1)
        return state, with_info(timestep, **state.latest, timestep=state.num_steps)
