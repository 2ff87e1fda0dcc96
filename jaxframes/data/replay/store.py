"""What a replay buffer holds, how it is written, and which transitions can be read from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.optional import require
from jaxframes.base.platforms import in_rows
from jaxframes.base.trees import PyTree


class Slot(NamedTuple):
    """One env's timestep: the observation's newest frame, and the transition that led to it."""

    frame: PyTree
    age: jax.Array  # Steps since the episode's start, up to the stack's reach.
    unbroken: jax.Array  # How many of the slots before it hold its past, up to the same.
    first: jax.Array
    valid: jax.Array
    action: PyTree
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array
    final_number: jax.Array  # Which of this env's final frames is the successor, or -1.


class FinalFrames(NamedTuple):
    """For each env, a small ring of the last frames that resets replaced."""

    frames: PyTree
    num_saved: jax.Array
    num_expired: jax.Array  # How many of them belong to transitions that have left the buffer.

    @property
    def room(self) -> int:
        return jax.tree.leaves(self.frames)[0].shape[1]


class ReplayState(NamedTuple):
    """`slots`, `cursor` and `is_full` are flashbax's. Leaves are `[envs, time, ...]`.

    Attributes:
        num_added: How many timesteps were added.
        num_lost: For each env, how many transitions could no longer be drawn because their
            final frame was overwritten. If it grows, lower `min_episode_length`.
    """

    slots: Slot
    cursor: jax.Array
    is_full: jax.Array
    finals: FinalFrames
    num_added: jax.Array
    num_lost: jax.Array


class View:
    """Reads the store with time counted from its oldest slot."""

    def __init__(self, state: ReplayState, n_step: int) -> None:
        self.state, self.n_step, self.length = state, n_step, state.slots.age.shape[1]
        self.filled = jnp.where(state.is_full, self.length, state.cursor)

    def at(self, tree: PyTree, env: jax.Array, time: jax.Array) -> PyTree:
        slot = (self.state.cursor - self.filled + time) % self.length
        return jax.tree.map(lambda leaf: leaf[env, slot], tree)

    def steps_after(self, env: jax.Array, time: jax.Array) -> tuple[Slot, jax.Array]:
        """The next `n_step` slots, and which of them still belong to the episode."""
        times = time[:, None] + jnp.arange(1, self.n_step + 1, dtype=jnp.int32)[None]
        steps = self.at(self.state.slots._replace(frame=None), env[:, None], times)
        steps = steps._replace(valid=steps.valid & (times < self.filled))
        ends = (steps.terminated | steps.truncated | steps.first).astype(jnp.int32)
        return steps, jnp.cumsum(ends, axis=1) == ends

    def can_draw(self, env: jax.Array, time: jax.Array) -> jax.Array:
        start = self.at(self.state.slots._replace(frame=None), env, time)
        steps, runs = self.steps_after(env, time)
        finals = self.state.finals
        oldest_final = (finals.num_saved[env] - finals.room)[:, None]
        has_successor = (steps.final_number < 0) | (steps.final_number >= oldest_final)
        has_past = start.age <= jnp.minimum(start.unbroken, time)
        return has_past & jnp.all(~runs | (steps.valid & has_successor), axis=1)


def flashbax() -> Any:
    return require("flashbax.buffers.trajectory_buffer", "flashbax")


def written(state: ReplayState, slot: Slot) -> ReplayState:
    # Flashbax's own record is not kept in our state, since flax.serialization cannot save it.
    store = flashbax().TrajectoryBufferState(
        experience=state.slots, current_index=state.cursor, is_full=state.is_full
    )
    store = flashbax().add(store, in_rows(jax.tree.map(lambda x: x[:, None], slot)))
    return state._replace(
        slots=in_rows(store.experience),
        cursor=store.current_index.astype(jnp.int32),
        is_full=store.is_full,
        num_added=state.num_added + 1,
    )
