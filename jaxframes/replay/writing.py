"""Writes timesteps into a buffer: one, a rollout's or an older buffer's."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.platforms import in_rows
from jaxframes.base.tracing import scan
from jaxframes.base.trees import PyTree, Tree, indexed, zeros_like
from jaxframes.base.unroll import scan_unrolled_on_gpu
from jaxframes.replay.priorities import Priorities
from jaxframes.replay.store import (
    ENDS,
    MAX_AGE,
    NUM_LINKS,
    NUM_WORDS,
    RANKS,
    SLOTS,
    ReplayState,
    Row,
    View,
    wrapped,
)


class Flags(NamedTuple):
    first: jax.Array
    valid: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    keeps_final: jax.Array  # Whether a successor that a reset replaced is to be stored.
    is_whole: jax.Array  # False if a learner would need something that the reset replaced.
    follows: jax.Array  # False if the step was not taken from the buffer's latest observation.


class Steps(NamedTuple):
    """Timesteps as they are stored, with leaves `[time, envs, ...]`."""

    frame: PyTree
    final_frame: PyTree
    mask: PyTree
    flags: Flags
    columns: dict[str, PyTree]


def started(
    start: Steps, length: int, num_frames: int, reach: int, has_priorities: bool
) -> ReplayState:
    """A buffer with no step, whose latest observation is that of one timestep."""
    num_envs = start.flags.first.shape[1]

    def rings(tree: Tree, *lead: int) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(lead + x.shape[2:], x.dtype), tree)

    blank = ReplayState(
        num_added=jnp.zeros((), jnp.int32),
        frames=rings(start.frame, num_envs, num_frames),
        masks=rings(start.mask, num_envs, num_frames),
        head=jnp.zeros((num_envs, NUM_WORDS), jnp.int32),
        rows=jnp.zeros((length, num_envs, NUM_WORDS), jnp.int32),
        columns=rings(start.columns, length, num_envs),
        links=jnp.zeros((num_envs, NUM_LINKS * num_frames), jnp.int32),
        priorities=Priorities.empty(num_envs, length) if has_priorities else None,
    )
    return reopened(blank, start, jnp.ones(num_envs, bool), reach)


def reopened(state: ReplayState, start: Steps, where: jax.Array, reach: int) -> ReplayState:
    """The buffer, in which those envs go on from this timestep and not from their latest."""
    flags, there = start.flags, where[None]
    flags = flags._replace(first=flags.first & there, valid=there, follows=~there)
    return _with_frames(View(state, reach), start._replace(flags=flags))[0]


def closed(state: ReplayState, where: Any = True) -> ReplayState:
    """The buffer, in which what those envs add next does not follow from their latest frame."""
    head = Row.unpacked(state.head)
    return state._replace(head=head._replace(is_last=head.is_last | where).packed())


def appended(state: ReplayState, steps: Steps, reach: int) -> ReplayState:
    """The buffer after any number of timesteps."""
    view, total = View(state, reach), len(steps.flags.first)
    most = max(min(view.length, (view.num_frames - 1) // 2), 1)  # No write may lap itself.
    if total <= most:
        return _appended(view, steps)
    whole = total // most * most
    parts = jax.tree.map(lambda x: x[:whole].reshape(total // most, most, *x.shape[1:]), steps)
    state, _ = scan(lambda state, part: (_appended(View(state, reach), part), None), state, parts)
    if whole == total:
        return state
    return _appended(View(state, reach), jax.tree.map(lambda x: x[whole:], steps))


def _appended(view: View, steps: Steps) -> ReplayState:
    state, rows = _with_frames(view, steps)
    slots = _slots(view, len(rows))

    def write(ring: jax.Array, values: jax.Array) -> jax.Array:
        values = in_rows(values)
        if len(slots) == 1:
            return in_rows(jax.lax.dynamic_update_slice_in_dim(ring, values, slots[0], 0))
        return in_rows(ring.at[slots].set(values, unique_indices=True))

    trees = state.priorities
    return state._replace(
        num_added=wrapped(state.num_added + len(slots), view.period),
        rows=write(state.rows, rows),
        columns=jax.tree.map(write, state.columns, steps.columns),
        priorities=trees and trees.with_new_steps(slots, Row.unpacked(rows).listed.T, view.length),
    )


def _slots(view: View, count: int) -> jax.Array:
    return (view.state.num_added + jnp.arange(count, dtype=jnp.int32)) % view.length


def _with_frames(view: View, steps: Steps) -> tuple[ReplayState, jax.Array]:
    """The state with the steps' frames, links and last head, and their packed rows."""
    state, size = view.state, view.num_frames
    advance = functools.partial(_advance, view)
    if len(steps.flags.first) == 1:
        # Without the barriers, XLA runs the env's step and this again inside each write.
        flags = indexed(steps.flags, 0)
        ends = {name: getattr(flags, name) for name in ("first", "terminated", "truncated")}
        flags = flags._replace(**jax.lax.optimization_barrier(ends))
        pairs = jax.lax.optimization_barrier(advance(state.head, flags)[1])[None]
    else:
        pairs = scan_unrolled_on_gpu(advance, state.head, steps.flags, most=8)[1]
    rows, heads = jnp.split(pairs.swapaxes(1, 2), 2, axis=-1)
    row, after = Row.unpacked(rows), Row.unpacked(heads)
    opens = after.episode != row.episode
    beyond = NUM_LINKS * size + 2 * jnp.arange(len(rows), dtype=jnp.int32)[:, None]  # All differ.
    final = jnp.where(opens & row.has_successor, view.wrapped(row.frame + 1), beyond + 1)
    newest = jnp.where(opens | row.has_successor, after.frame, beyond)
    slots = jnp.broadcast_to(_slots(view, len(rows))[:, None], opens.shape)
    lacks_final = (row.listed & ~row.has_successor).astype(jnp.int32)
    links = _scattered(
        state.links,
        (SLOTS * size + jnp.where(row.listed, row.rank, beyond), slots),
        (ENDS * size + jnp.where(opens, row.episode, beyond), 2 * after.rank + lacks_final),
        (RANKS * size + final, after.rank),
        (RANKS * size + newest, after.rank),
    )
    return state._replace(
        frames=in_rows(_scattered(state.frames, (final, steps.final_frame), (newest, steps.frame))),
        masks=_scattered(state.masks, (newest, steps.mask)),
        head=heads[-1],
        links=links,
    ), rows


def _advance(view: View, words: jax.Array, flags: Flags) -> tuple[jax.Array, Any]:
    """From each env's head, the next one; and the step's row beside that."""
    head = Row.unpacked(words)
    # A step after an ending was taken from a start that the buffer was never given.
    is_step = flags.valid & flags.follows & ~head.is_last
    opens = flags.first | (flags.valid & ~is_step)
    row = head._replace(
        listed=is_step & flags.is_whole & (head.has_start | (head.age >= view.reach)),
        terminated=flags.terminated,
        truncated=flags.truncated,
        restarts=flags.first,
        has_successor=is_step & flags.is_whole & (flags.keeps_final | ~flags.first),
    )

    def plus(place: jax.Array, *counts: jax.Array) -> jax.Array:
        return view.wrapped(sum((x.astype(jnp.int32) for x in counts), place))

    has_ended = jnp.where(flags.valid, flags.terminated | flags.truncated, head.is_last)
    after = zeros_like(head)._replace(
        frame=plus(head.frame, row.has_successor, opens),
        rank=plus(head.rank, row.listed),
        episode=plus(head.episode, opens),
        age=jnp.where(opens, 0, jnp.minimum(head.age + is_step.astype(jnp.int32), MAX_AGE)),
        has_start=jnp.where(opens, flags.first, head.has_start),
        is_last=has_ended & ~flags.first,
    )
    return after.packed(), jnp.stack([*row.words, *after.words])


def _scattered(rings: Tree, *writes: tuple[jax.Array, Tree]) -> Tree:
    """The rings with each write's values `[time, envs]` at its places, or at none beyond them."""

    def scatter(ring: jax.Array, at: jax.Array, values: jax.Array) -> jax.Array:
        # The envs are a batch axis, so each device writes its own. `vmap` would transpose for that.
        axes = jax.lax.ScatterDimensionNumbers(tuple(range(2, ring.ndim)), (1,), (1,), (0,), (1,))
        return jax.lax.scatter(ring, at[..., None], values, axes, mode="drop", unique_indices=True)

    def write(ring: jax.Array, *values: jax.Array) -> jax.Array:
        parts: Any = [(places, x) for (places, _), x in zip(writes, values, strict=True)]
        if len(values[0]) == 1:
            parts = [tuple(map(jnp.concatenate, zip(*parts, strict=True)))]  # One kernel for all.
        return functools.reduce(lambda ring, part: scatter(ring, *part), parts, ring)

    return jax.tree.map(write, rings, *(values for _, values in writes))
