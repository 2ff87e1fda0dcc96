"""The buffers of the transforms that look back: a circular one, and a queue for small frames."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, map_nodes, repeated
from jaxframes.core.specs import printed_by_shapes
from jaxframes.streams import slots

# Up to this many elements, moving them all costs less than indexing by a cursor. It decides the
# layout of stored states, so changing it needs a migration.
MAX_SHIFTED = 32
MAX_SPLIT = 8  # Slots. The program grows with each.


@printed_by_shapes
class Ring(NamedTuple):
    """The latest values. A reset only sets `age` to 0: reads never look further back."""

    frames: PyTree  # [size, ...]
    # The slot of the newest frame. One for a whole batch would be a fifth faster, but `step_where`
    # and `reset_where` put envs out of step.
    cursor: jax.Array
    age: jax.Array  # Steps since the episode's start, up to size - 1.

    def advanced(self) -> "Ring":
        """The cursor and the age one step later in the same episode, with the frames unwritten."""
        cursor = jnp.where(self.cursor == size_of(self) - 1, 0, self.cursor + 1)
        return self._replace(cursor=cursor, age=_older(self))

    def indices(self, lags: Any) -> jax.Array:
        """The slots of the frames from `lags` steps ago."""
        indices = self.cursor - lags
        return jnp.where(indices < 0, indices + size_of(self), indices)


class Queue(NamedTuple):
    """The latest values, oldest first. A reset fills it with the episode's first."""

    # Named apart from a ring's frames, so that no checkpointer can read one as the other.
    values: PyTree  # [size, ...]
    age: jax.Array

    @property
    def frames(self) -> PyTree:
        return self.values

    def advanced(self) -> "Queue":
        return self._replace(age=_older(self))

    def indices(self, lags: Any) -> Any:
        return size_of(self) - 1 - lags


History = Ring | Queue


def suits_a_queue(size: int, frame_elements: int) -> bool:
    return size > 1 and size * frame_elements <= MAX_SHIFTED


def start_history(x: PyTree, size: int) -> History:
    frames, age = repeated(x, size), jnp.zeros((), jnp.int32)
    if suits_a_queue(size, sum(leaf.size for leaf in jax.tree.leaves(x))):
        return Queue(frames, age)
    return Ring(frames, jnp.zeros((), jnp.int32), age)


def with_frames(history: History, frames: PyTree) -> History:
    return history._replace(**{history._fields[0]: frames})


def size_of(history: History) -> int:
    """How many slots it has. It may have env and agent axes."""
    return jax.tree.leaves(history.frames)[0].shape[history.age.ndim]


def _older(history: History) -> jax.Array:
    return jnp.minimum(history.age + 1, size_of(history) - 1)


def frames_back(history: History, lags: Any) -> PyTree:
    """The frames from `lags` steps ago."""
    indices = history.indices(lags)
    return jax.tree.map(lambda frames: slots.read(jnp.asarray(frames), indices), history.frames)


class _SplitQueue(NamedTuple):
    slots: tuple[PyTree, ...]
    age: jax.Array


def split_queues(tree: PyTree) -> PyTree:
    """For a loop's carry: each short queue as separate frames, which a shift only renames."""

    def split(queue: Queue) -> Queue | _SplitQueue:
        if size_of(queue) > MAX_SPLIT:
            return queue
        leaves, structure = jax.tree.flatten(queue.values)
        by_slot = zip(*(jnp.unstack(x, axis=queue.age.ndim) for x in leaves), strict=True)
        return _SplitQueue(tuple(map(structure.unflatten, by_slot)), queue.age)

    return map_nodes(split, tree, Queue)


def join_queues(tree: PyTree) -> PyTree:
    """The inverse of `split_queues`."""

    def join(queue: _SplitQueue) -> Queue:
        values = jax.tree.map(lambda *each: jnp.stack(each, queue.age.ndim), *queue.slots)
        return Queue(values, queue.age)

    return map_nodes(join, tree, _SplitQueue)
