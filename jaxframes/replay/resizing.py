"""Moves a buffer's newest steps into rings of other lengths."""

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, Tree, indexed, zero_where
from jaxframes.replay.priorities import Priorities
from jaxframes.replay.store import NUM_LINKS, ReplayState, Row, View, period_of


def resized(view: View, length: int, num_frames: int) -> ReplayState:
    """Steps keep their numbers. In the new rings, each env's head has frame, rank and episode 0."""
    state, count = view.state, view.state.num_added % period_of(view.num_envs, length)
    # For each new place, how far it lies behind the newest.
    rows_back = (count - 1 - jnp.arange(length, dtype=jnp.int32)) % length
    places_back = -jnp.arange(num_frames, dtype=jnp.int32) % num_frames
    is_new_row, is_new_place = rows_back >= view.length, places_back >= view.num_frames

    def by_row(rings: Tree) -> Tree:
        slots = (state.num_added - 1 - rows_back) % view.length
        return zero_where(is_new_row, indexed(rings, slots))

    def one_env(head: Row, held: jax.Array, rows: Row, links: jax.Array, frames: PyTree) -> PyTree:
        def by_place(rings: Tree, newest: jax.Array) -> Tree:
            return indexed(rings, (newest - places_back) % view.num_frames)

        def renumbered(place: jax.Array, newest: jax.Array) -> jax.Array:
            return -view.wrapped(newest - place) % num_frames

        def ranked(rank: jax.Array, is_new: jax.Array) -> jax.Array:
            """Nothing comes before the oldest step that was held."""
            back = jnp.where(is_new, held, jnp.minimum(view.wrapped(head.rank - rank), held))
            return -back % num_frames

        rows = rows._replace(
            frame=renumbered(rows.frame, head.frame),
            rank=ranked(rows.rank, is_new_row),
            episode=renumbered(rows.episode, head.episode),
            listed=rows.listed & (view.wrapped(head.rank - rows.rank) <= held),
        )
        slots, ends, ranks = jnp.split(links, NUM_LINKS)
        slots, ends = by_place(slots, head.rank), by_place(ends, head.episode)
        parts = [
            (count - 1 - (state.num_added - 1 - slots) % view.length) % length,
            2 * renumbered(ends >> 1, head.rank) + (ends & 1),
            ranked(by_place(ranks, head.frame), is_new_place),
        ]
        return rows.packed(), jnp.concatenate(parts), by_place(frames, head.frame)

    old = view.head, view.num_held, Row.unpacked(by_row(state.rows)), state.links
    rows, links, (frames, masks) = jax.vmap(one_env, (0, 0, 1, 0, 0), (1, 0, 0))(
        *old, (state.frames, state.masks)
    )
    trees = state.priorities
    return ReplayState(
        num_added=count,
        frames=frames,
        masks=masks,
        head=state.head.at[:, :3].set(0),
        rows=rows,
        columns=by_row(state.columns),
        links=links,
        priorities=trees and Priorities.over(by_row(trees.leaves(view.length).T).T, trees.highest),
    )
