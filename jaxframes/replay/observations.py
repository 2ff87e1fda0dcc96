"""Which frame of each observation replay stores, and how it rebuilds the observation."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, get_entry, set_entry
from jaxframes.core.stream import StreamTransform
from jaxframes.data.dataset import last_outputs
from jaxframes.data.stacked_leaves import StackedLeaf, rebuild_all, rings, stacked_leaves
from jaxframes.pipe.containers import Chain
from jaxframes.pipe.pipe import Pipe, outside_user_axes
from jaxframes.replay.store import View
from jaxframes.replay.undo import undo_of
from jaxframes.streams.window import knows_newest, span

Times = Callable[[jax.Array], jax.Array]  # From lags `[samples, n]` to the times of those frames.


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
                stacklevel=4,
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


class Observations:
    """Rebuilds the observations of samples from a store.

    `leaves` give back what was added. If that was raw, `stream` then makes the observation of it,
    looking `reach` steps back.
    """

    def __init__(
        self,
        view: View,
        leaves: tuple[StackedLeaf, ...],
        stream: StreamTransform | None,
        reach: int,
    ) -> None:
        self.view, self.leaves, self.stream, self.reach = view, leaves, stream, reach

    def at(self, env: jax.Array, times: Times, age: jax.Array, newest: PyTree = None) -> PyTree:
        """`newest` stands in for the frame at lag 0, which a reset may have replaced."""
        latest = self._added(env, times, age, jnp.zeros_like(age), newest)
        if self.stream is None:
            return latest
        lags = jnp.arange(self.reach, -1, -1, dtype=age.dtype)[:, None]
        past = jax.vmap(lambda lag: self._added(env, times, age, jnp.minimum(lag, age)))(lags[:-1])
        snippets = jax.tree.map(lambda older, x: jnp.concatenate([older, x[None]]), past, latest)
        return last_outputs(self.stream, snippets, lags >= age[None])

    def _added(
        self, env: jax.Array, times: Times, age: jax.Array, lag: jax.Array, newest: PyTree = None
    ) -> PyTree:
        frames, stored = self.view.state.slots.frame, newest is None

        def back(leaf: Any, lags: jax.Array) -> jax.Array:
            return self.view.at(
                get_entry(frames, leaf.path), env[:, None], times(lags + lag[:, None])
            )

        newest = self.view.at(frames, env, times(lag[:, None])[:, 0]) if stored else newest
        return rebuild_all(self.leaves, newest, back, age - lag, stored)
