"""Reads a rollout's record as the timesteps that `add` would have been given."""

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import align
from jaxframes.core.timestep import FLAGS, TimeStep
from jaxframes.data.compact import CompactObservations
from jaxframes.data.trajectory import Trajectory, require_axes
from jaxframes.replay.store import ReplayState, View
from jaxframes.replay.writing import Steps, closed, reopened


def time_major(trajectory: Trajectory, needed: list[str], batch: tuple[int, ...]) -> Trajectory:
    """The record with whole observations and leaves `[time, *batch, ...]`."""
    require_axes(trajectory, "extend", "action", "reward", *FLAGS, *needed)
    if isinstance(trajectory.observation, CompactObservations) and "observation" in needed:
        trajectory = trajectory._replace(observation=trajectory.observation[:])
    names = "action", "reward", "raw_observation", *FLAGS, *needed
    fields = {name: getattr(trajectory, name) for name in names}
    if trajectory.time_axis:
        fields = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), fields)
    if (shape := jnp.shape(fields["first"]))[1:] != batch or not shape[0]:
        raise ValueError(
            f"trajectory has {shape[0]} steps of the batch shape {shape[1:]}, but this Replay's "
            f"is {batch}. Pass a rollout of its own pipe."
        )
    return Trajectory(batched=bool(batch), **fields)


def require_ends_on(trajectory: Trajectory, timestep: TimeStep) -> None:
    """Under `jit` this would take a call to the host. The next `extend` sees the gap instead."""
    names = "valid", "terminated", "truncated", "reward"
    last, given = ([getattr(x, name) for name in names] for x in (trajectory, timestep))
    pairs = list(zip(jax.tree.leaves(last), jax.tree.leaves(given), strict=True))
    if all(checks.is_at_hand(x) for pair in pairs for x in pair) and not all(
        _is_close(jnp.asarray(steps)[-1:], jnp.asarray(x)[None]).all() for steps, x in pairs
    ):
        raise ValueError(
            "timestep is not the one that trajectory ended on: its reward or flags differ from "
            "the last step's. Pass carry.timestep, from the rollout that gave the trajectory."
        )


def joined(view: View, first: jax.Array, start: Steps | None) -> ReplayState:
    """The buffer, ready for a rollout that may not go on from its latest timestep.

    `start` is what the rollout began on, or None if its record lacks what the buffer stores.
    """
    head = view.head
    if start is None:  # Then nothing shows that a start is the one which the buffer saw.
        return closed(view.state, first | head.first)
    is_apart = (first != head.first) | (head.is_last & first)
    rings = view.state.frames, view.state.masks
    latest = jax.tree.map(lambda x: jax.vmap(lambda x, i: x[i])(x, head.frame), rings)
    for kept, given in zip(*map(jax.tree.leaves, (latest, (start.frame, start.mask))), strict=True):
        is_apart |= ~_is_close(kept, given[0], first)
    return reopened(view.state, start, is_apart, view.reach)


def _is_close(a: jax.Array, b: jax.Array, exactly: jax.Array | None = None) -> jax.Array:
    """For each row. Two programs may round one value differently."""
    same = (a == b.astype(a.dtype)) | ((a != a) & (b != b))
    if jnp.issubdtype(a.dtype, jnp.floating):
        near = abs(a - b.astype(a.dtype)) <= 8 * jnp.finfo(a.dtype).eps * (1 + abs(a))
        same |= near if exactly is None else near & ~align(exactly, near)
    return same.reshape(len(same), -1).all(axis=1)
