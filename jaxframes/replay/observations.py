"""Which frame of each observation replay stores, and how it rebuilds the observation."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.platforms import computed_once
from jaxframes.base.trees import PyTree, get_entry, set_entry
from jaxframes.core.stream import StreamTransform
from jaxframes.data.dataset import last_outputs
from jaxframes.data.stacked_leaves import StackedLeaf, rebuild_all, rings, stacked_leaves
from jaxframes.pipe.containers import Chain
from jaxframes.pipe.pipe import Pipe, outside_user_axes
from jaxframes.replay.store import Row, View, at
from jaxframes.replay.undo import undo_of
from jaxframes.streams.window import knows_newest, span


def readable_stacks(pipe: Pipe) -> tuple[StackedLeaf, ...]:
    """The stacks whose newest frame can be read out of the observation. It warns of the rest."""
    state, start = jax.eval_shape(outside_user_axes(pipe).init, jax.random.key(0))
    readable, by_path = [], rings(pipe, state)
    for leaf in stacked_leaves(pipe, state):
        ring = by_path[leaf.path]
        if leaf.after:
            frame = ring.frames.update(shape=ring.frames.shape[ring.age.ndim + 1 :])
            _, stack = jax.eval_shape(leaf.stack.init, frame)
            leaf = leaf._replace(undo=undo_of(Chain(*leaf.after), stack))
        if knows_newest(leaf.stack) and (leaf.undo or not leaf.after):
            readable.append(leaf)
            continue
        size = sum(x.size for x in jax.tree.leaves(get_entry(start.observation, leaf.path)))
        if (frames := size * span(leaf.stack) / max(ring.frames.size, 1)) > 1:
            fix = f"Move {leaf.after[0]!r} before it" if leaf.after else "Give it a `newest` method"
            warnings.warn(
                f"Replay cannot read single frames out of what follows {leaf.stack!r}, so it "
                f"stores {frames:.3g} frames for each step instead of 1. {fix}, or set its "
                "keep_raw=True.",
                stacklevel=5,
            )
    return tuple(readable)


def newest_frames(leaves: tuple[StackedLeaf, ...], observation: PyTree) -> PyTree:
    """A batch's observation, with the newest frame in the place of each stack."""

    def newest(leaf: StackedLeaf, output: jax.Array) -> jax.Array:
        def read(y: jax.Array) -> jax.Array:
            return leaf.stack.newest(leaf.undo(y) if leaf.undo else y)

        return jax.vmap(jax.vmap(read) if leaf.members else read)(output)

    for leaf in leaves:
        frame = newest(leaf, get_entry(observation, leaf.path))
        observation = set_entry(observation, leaf.path, frame)
    return observation


class Observations(NamedTuple):
    """Rebuilds the observations of samples from a store.

    `leaves` give back what was added. If that was raw, `stream` then makes the observation of it,
    looking `reach` steps back.
    """

    view: View
    leaves: tuple[StackedLeaf, ...]
    stream: StreamTransform | None
    reach: int

    def before(self, env: jax.Array, row: Row) -> PyTree:
        """The observations that these rows' steps were taken from."""
        return self._at(env, row.frame, row.age, row.frame)

    def after(self, env: jax.Array, row: Row, is_step: Any = True) -> PyTree:
        """Their successors. Where a final frame was not kept, the one before it stands in."""
        step = jnp.asarray(is_step, jnp.int32)
        newest = row.frame + row.has_successor.astype(jnp.int32)
        return self._at(env, row.frame + step, row.age + step, newest)

    def _at(self, env: jax.Array, frame: jax.Array, age: jax.Array, newest: jax.Array) -> PyTree:
        def added(lag: jax.Array) -> PyTree:
            """What was added `lag` steps earlier."""

            def read(rings: PyTree, lags: jax.Array) -> PyTree:
                places = jnp.minimum((frame - lag)[:, None] - lags, newest[:, None])
                return at(rings, env[:, None], computed_once(self.view.wrapped(places)))

            def back(leaf: StackedLeaf, lags: jax.Array) -> jax.Array:
                return read(get_entry(frames, leaf.path), lags)

            latest = jax.tree.map(lambda x: x[:, 0], read(frames, 0 * lag[:, None]))
            return rebuild_all(self.leaves, latest, back, age - lag)

        frames = self.view.state.frames
        if self.stream is None:
            return added(0 * age)
        lags = jnp.arange(self.reach, -1, -1, dtype=age.dtype)[:, None]
        snippets = jax.vmap(added)(jnp.minimum(lags, age[None]))
        return last_outputs(self.stream, snippets, lags >= age[None])
