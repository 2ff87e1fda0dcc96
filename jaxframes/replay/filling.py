"""Adds all the steps of a recording to a buffer."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxframes.base import checks
from jaxframes.base.compiled import compiled
from jaxframes.base.module import sharing_programs
from jaxframes.base.tracing import scan
from jaxframes.core.env import Env, as_pipe, batch_shape
from jaxframes.data.play_back import InOrder, Playlist
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.layer import AnyTransform
from jaxframes.pipe.masked import step_where
from jaxframes.pipe.pipe import Pipe, each_layer, with_transforms
from jaxframes.replay.intake import Intake
from jaxframes.replay.store import ReplayState, View
from jaxframes.replay.writing import closed
from jaxframes.transforms.added_reset import with_reset
from jaxframes.transforms.auto_reset import AutoReset


def player_of(recorded: Env, intake: Intake, sharding: Any) -> InOrder:
    """The recording, with as many envs as the buffer has, and with a reset."""
    env = as_pipe(recorded)
    if intake.batch and env.num_envs is None:
        env = env.vectorize(*intake.batch, sharding=sharding)
    if batch_shape(env) != intake.batch:
        raise ValueError(
            f"pipe has num_envs={env.num_envs}, unlike this Replay's. Pass a single env."
        )
    pipe = with_reset(env, intake.reset_mode or "same_step")
    if intake.columns.extras is not None:
        raise ValueError("A recording has no extras, but this Replay stores some. Use add.")
    if intake.columns.masks and getattr(pipe.env, "lacks_final_masks", False):
        raise ValueError(
            "action_masks=True, but the recording lacks the masks of final observations that a "
            "learner bootstraps from. Give it infos['final_action_mask']."
        )
    if intake.columns.masks and start_shapes(pipe.layers[-1])[1].action_mask is not None:
        keeping = [
            x._replace(final_mask=True) if isinstance(x, AutoReset) else x for x in pipe.transforms
        ]
        pipe = with_transforms(pipe, keeping)
    intake.columns.check(pipe)
    return sharing_programs(InOrder(pipe), recorded)


@compiled
def filled(player: InOrder, replay: Any, key: jax.Array) -> tuple[ReplayState, Playlist]:
    def step(loop: Any, key: jax.Array) -> tuple[Any, None]:
        buffer, state, timestep = loop
        action, goes_on = player.action(state), state.env.report.goes_on
        if goes_on is None:
            state, timestep = player.pipe.step(key, state, action)
        else:
            state, timestep = step_where(player.pipe, key, state, timestep, action, goes_on)
        return (replay.add(buffer, action, timestep), state, timestep), None

    start_key, key = jax.random.split(key)
    start, keys = player.start(start_key), jax.random.split(key, player.num_steps)
    (buffer, state, _), _ = scan(step, (replay.init(start[1]), *start), keys)
    return closed(buffer), state.env.report


def shaping_transforms(pipe: Pipe) -> tuple[AnyTransform, ...]:
    """Those that change what a step's observation, action or reward means."""
    return tuple(
        entry
        for entry, layer in each_layer(pipe)
        if entry.stage != "reset"
        and not (
            layer.effects.num_substeps == 1
            and layer.effects.passes_action
            and all(map(layer.effects.passes, ("observation", "reward")))
        )
    )


def require_same_transforms(pipe: Pipe, own: tuple[AnyTransform, ...]) -> None:
    for given, needed in itertools.zip_longest(shaping_transforms(pipe), own):
        if not _is_same(given, needed):
            raise ValueError(
                f"pipe has {given!r} where this Replay's pipe has {needed!r}, so its steps would "
                "be in other units. Give it the same transforms. If the recording already has "
                "their effect, fill a Replay that is built on the recorded pipe: this one takes "
                "that buffer."
            )


def _is_same(a: Any, b: Any) -> bool:
    if jax.tree.structure(a) != jax.tree.structure(b):
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(
        checks.is_traced(x, y) or (np.shape(x) == np.shape(y) and np.allclose(x, y, 1e-6, 0, True))
        for x, y in pairs
    )


def require_room(player: InOrder, capacity: int, length: int) -> None:
    if player.num_steps > length:
        raise ValueError(
            f"capacity={capacity} is too little for the {player.lengths.sum():,} recorded steps. "
            f"Pass a capacity of at least {player.num_steps * np.size(player.firsts)}."
        )


def holding_all(player: InOrder, view: View) -> ReplayState:
    fewest = player.lengths.min()
    message = (
        f"Episode {player.lengths.argmin()} has only {fewest} steps, and the buffer has too little "
        f"room for the final frames. Pass min_episode_length={fewest}, or a larger capacity."
    )
    return checks.guarded(view.state, view.num_held.sum() < int(player.lengths.sum()), message)
