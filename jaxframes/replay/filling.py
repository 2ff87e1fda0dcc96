"""Adds all the steps of a recording to a buffer."""

from typing import Any

import jax
import numpy as np

from jaxframes.base import checks
from jaxframes.base.module import compiled
from jaxframes.base.tracing import scan
from jaxframes.data.play_back import InOrder, Place
from jaxframes.data.recording import first_rows
from jaxframes.pipe.masked import step_where
from jaxframes.replay.store import ReplayState, closed


@compiled
def filled(replay: Any, player: InOrder, key: jax.Array) -> tuple[ReplayState, Place]:
    pipe, script = player.pipe, player.script()
    start_key, key = jax.random.split(key)

    def step(loop: Any, key: jax.Array) -> tuple[Any, None]:
        buffer, state, timestep, progress = loop
        action, _, progress = script(key, timestep, progress, state)
        if script.goes_on:
            state, timestep = step_where(pipe, key, state, timestep, action, script.goes_on(state))
        else:
            state, timestep = pipe.step(key, state, action)
        return (replay.add(buffer, action, timestep), state, timestep, progress), None

    start = player.start(start_key)
    keys = jax.random.split(key, player.num_steps)
    (buffer, *_, progress), _ = scan(step, (replay.init(start.timestep), *start), keys)
    return closed(buffer), progress


def require_room(player: InOrder, capacity: int, length: int) -> None:
    if player.num_steps < length:
        return
    steps, firsts = player.lengths, np.ravel(player.firsts)
    # The slots that each episode's env has filled by that episode's end.
    starts = first_rows(steps)
    opening = np.searchsorted(starts, firsts[np.searchsorted(firsts, starts[:-1], "right") - 1])
    resets = (np.arange(len(steps)) - opening) * (player.pipe.reset_mode == "same_step")
    beyond = np.argmax(starts[1:] - starts[opening] - resets > length)
    raise ValueError(
        f"capacity={capacity} is too little for the {steps.sum():,} recorded steps: episode "
        f"{beyond} is the first that does not fit. Pass a capacity of at least "
        f"{(player.num_steps + 1) * len(firsts)}."
    )


def require_final_frames(player: InOrder, state: ReplayState) -> None:
    fewest = player.lengths.min()
    message = (
        f"Episode {player.lengths.argmin()} has only {fewest} steps, and the buffer has too little "
        f"room for the final frames. Pass min_episode_length={fewest}."
    )
    checks.raise_if(state.num_lost.any(), message)
