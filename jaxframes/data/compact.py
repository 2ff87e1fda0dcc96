"""A rollout's observations, kept as one frame a step."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.checks import is_at_hand
from jaxframes.base.meshes import split_as, whole
from jaxframes.base.module import Module
from jaxframes.base.platforms import tpu_or
from jaxframes.base.trees import PyTree, by_path, get_entry, repeated, set_entry
from jaxframes.core.timestep import TimeStep
from jaxframes.data.stacked_leaves import StackedLeaf, rebuild_all, rings, stacked_leaves
from jaxframes.pipe.pipe import Pipe
from jaxframes.pipe.state import PipeState
from jaxframes.streams import slots
from jaxframes.streams.ring import History, frames_back
from jaxframes.streams.window import span

TPU_LANES = 128


class CompactObservations(Module):
    """Stands for observations `[time, envs, ...]`, and rebuilds those that you index.

    Index it as you would those two axes, or `take` flat indices for a shuffled minibatch.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.FrameStack(3)).vectorize(8)
    >>> _, trajectory = jf.rollout(env, None, key, 10, compact=True)
    >>> trajectory.observation.take(jax.random.permutation(key, 80)[:16]).shape
    (16, 3, 4)
    """

    def __init__(
        self, leaves: tuple[StackedLeaf, ...], frames: PyTree, age: jax.Array, time: jax.Array
    ) -> None:
        self.leaves = leaves
        self.frames = frames  # A stacked leaf's begin with those from before the rollout.
        self.age = age
        self.time = time  # When each observation was new: earlier than its step for a held env.
        # For each number of earlier rows: where each row was recorded. These follow a shuffle.
        earlier = {span(leaf.stack) - 1 for leaf in leaves} - {0}
        self.order = {str(n): row_numbers(n, age.shape) for n in earlier}
        self._swapped = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The time and env axes."""
        return self.age.shape[::-1] if self._swapped else self.age.shape

    def swapaxes(self, *axes: int) -> "CompactObservations":
        """The view with the time and env axes swapped."""
        return self._replace(_swapped=not self._swapped)

    def take(self, indices: Any) -> PyTree:
        """The observations at `indices` into the flattened time and env axes.

        Args:
            indices: Integers of any shape.

        Returns:
            Observations whose leaves begin with that shape.
        """
        return self._at(self._rows().ravel(), jnp.asarray(indices))

    def __getitem__(self, index: Any) -> PyTree:
        return self._at(self._rows(), index)

    def _at(self, rows: jax.Array, index: Any) -> PyTree:
        self._require_whole()
        return split_as(0, CompactObservations._rebuild, self, rows[whole(index)])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[PyTree]:
        return (self[i] for i in range(len(self)))

    def _require_whole(self) -> int:
        """Raises if it was reshaped as an array would be. Returns the longest look back."""
        earlier = {leaf.path: span(leaf.stack) - 1 for leaf in self.leaves}
        num_steps, *others = self.age.shape
        fits = all(
            frames.shape[: self.age.ndim] == (num_steps + earlier.get(at, 0), *others)
            for at, frames in by_path(self.frames).items()
        )
        for order in filter(is_at_hand, self.order.values() if fits else ()):
            fits &= int(np.asarray(order).max()) == len(order) - 1
        if not fits:
            raise ValueError(
                "These compact observations were cut or indexed along time, or have another axis "
                "before it, so their earlier frames are lost. Index them whole, and jax.vmap that "
                "over any other axis, such as seeds."
            )
        return max(earlier.values(), default=0)

    def _rows(self) -> jax.Array:
        rows = jnp.arange(self.age.size, dtype=jnp.int32).reshape(self.age.shape)
        return rows.T if self._swapped else rows

    def _rebuild(self, chosen: jax.Array) -> PyTree:
        num_steps, num_envs = len(self.age), math.prod(self.age.shape[1:])
        flat, num_earlier = chosen.ravel(), self._require_whole()
        # Only a look back must pass over the steps in which an env was held.
        times, envs = self.time.ravel()[flat] if num_earlier else flat // num_envs, flat % num_envs

        def places(frames: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Where the rows now lie, the oldest first, and the samples' times among those."""
            order = self.order[str(len(frames) - num_steps)].reshape(len(frames), -1)[:, 0]
            since = jnp.maximum(times - order.min().astype(jnp.int32), 0)
            return jnp.argsort(order).astype(jnp.int32), since

        def take(frames: jax.Array, rows: jax.Array) -> jax.Array:
            return jax.lax.collapse(frames, 0, self.age.ndim).at[rows].get(**slots.IN_BOUNDS)

        def read(frames: jax.Array, lags: jax.Array) -> jax.Array:
            """`lags` is `[samples, slots]`."""
            if len(frames) == num_steps:  # These move with the steps themselves.
                return take(frames, flat[:, None] + 0 * lags)
            rows, since = places(frames)
            chosen = rows.at[since[:, None] + (len(frames) - num_steps) - lags]
            return take(frames, chosen.get(**slots.IN_BOUNDS) * num_envs + envs[:, None])

        def back(leaf: StackedLeaf, lags: jax.Array) -> jax.Array:
            frames = get_entry(self.frames, leaf.path)
            size = len(frames) - num_steps + 1

            def on_tpu() -> jax.Array:
                if size == 1 or size * math.prod(frames.shape[self.age.ndim :]) > TPU_LANES:
                    # Or XLA widens bytes to floats first, in a pass of its own.
                    return jax.lax.optimization_barrier(read(frames, lags))
                # Narrow frames would each be padded to more than all their windows take.
                rows, since = places(frames)
                ordered = frames[rows]
                windows = [ordered[size - 1 - lag :][:num_steps] for lag in range(size)]
                chosen = take(jnp.stack(windows, self.age.ndim), since * num_envs + envs)
                return jax.vmap(slots.read)(chosen, lags)

            return tpu_or(on_tpu, lambda: read(frames, lags))

        newest = jax.tree.map(lambda frames: read(frames, 0 * flat[:, None])[:, 0], self.frames)
        observations = rebuild_all(self.leaves, newest, back, self.age.ravel()[flat])
        return jax.tree.map(lambda x: x.reshape(chosen.shape + x.shape[1:]), observations)

    def __repr__(self) -> str:
        return f"CompactObservations(shape={self.shape})"


def row_numbers(num_earlier: int, shape: tuple[int, ...]) -> jax.Array:
    num_rows, batch = num_earlier + shape[0], shape[1:]
    rows = jnp.arange(num_rows, dtype=np.min_scalar_type(num_rows))
    return jnp.broadcast_to(rows.reshape(-1, *(1,) * len(batch)), (num_rows, *batch))


def _back(ring: History, lags: Any) -> jax.Array:
    """`frames_back`, for a ring with env and agent axes."""

    def read(ring: History) -> jax.Array:
        return frames_back(ring, lags)

    for _ in range(ring.age.ndim):
        read = jax.vmap(read)
    return read(ring)


class FrameRecorder:
    """Takes from each step of a rollout what `CompactObservations` needs."""

    def __init__(self, pipe: Pipe, state: PipeState, num_steps: int) -> None:
        self.pipe, self.leaves, self.num_steps = pipe, stacked_leaves(pipe, state), num_steps

    def row(self, state: PipeState, timestep: TimeStep) -> tuple[PyTree, jax.Array, jax.Array]:
        """The observation with one frame for each stack, its age, and whether it is new."""
        frames, age = timestep.observation, jnp.zeros(timestep.first.shape, jnp.int32)
        ring_at = rings(self.pipe, state)
        for leaf in self.leaves:
            ring = ring_at[leaf.path]
            frames = set_entry(frames, leaf.path, _back(ring, 0))
            age = jnp.maximum(age, ring.age[..., 0] if leaf.members else ring.age)
        return frames, age, timestep.valid | (timestep.first & (self.pipe.reset_mode is not None))

    def unwritten(self, state: PipeState, timestep: TimeStep) -> Any:
        """Room for each step's row, after the frames that the first stacks reach back to."""
        frames, *others = repeated(self.row(state, timestep), self.num_steps)
        ring_at = rings(self.pipe, state)
        for leaf in (leaf for leaf in self.leaves if span(leaf.stack) > 1):
            ring, lags = ring_at[leaf.path], jnp.arange(span(leaf.stack) - 1, 0, -1, jnp.int32)
            earlier = jnp.moveaxis(_back(ring, lags), ring.age.ndim, 0)
            joined = jnp.concatenate([earlier, get_entry(frames, leaf.path)])
            frames = set_entry(frames, leaf.path, joined)
        return frames, *others

    def written(self, rows: Any, state: PipeState, timestep: TimeStep, t: jax.Array) -> Any:
        """In place, since joining a scan's record to the earlier frames would hold it twice."""
        row, size = self.row(state, timestep), self.num_steps
        write = jax.lax.dynamic_update_index_in_dim
        return jax.tree.map(lambda xs, x: write(xs, x, len(xs) - size + t, 0), rows, row)

    def observations(self, rows: Any) -> CompactObservations:
        frames, age, is_new = rows
        time = jnp.cumsum(is_new.at[0].set(False), axis=0, dtype=jnp.int32)
        return CompactObservations(self.leaves, frames, age, time)
