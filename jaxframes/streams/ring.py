"""The circular buffer behind every transform that looks back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, repeated
from jaxframes.streams import slots


class Ring(NamedTuple):
    """The latest values. A reset only sets `age` to 0: reads never look further back."""

    frames: PyTree  # [size, ...]
    cursor: jax.Array  # The slot of the newest frame.
    age: jax.Array  # Steps since the episode's start, up to size - 1.

    @classmethod
    def start(cls, x: PyTree, size: int) -> "Ring":
        return cls(repeated(x, size), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def size(self) -> int:
        return jax.tree.leaves(self.frames)[0].shape[0]

    def advanced(self) -> "Ring":
        """The cursor and the age one step later in the same episode, with the frames unwritten."""
        cursor = jnp.where(self.cursor == self.size - 1, 0, self.cursor + 1)
        return self._replace(cursor=cursor, age=jnp.minimum(self.age + 1, self.size - 1))

    def indices(self, lags: Any) -> jax.Array:
        """The slots of the frames from `lags` steps ago."""
        indices = self.cursor - lags
        return jnp.where(indices < 0, indices + self.size, indices)

    def back(self, lags: Any) -> PyTree:
        """The frames from `lags` steps ago."""
        indices = self.indices(lags)
        return jax.tree.map(lambda frames: slots.read(jnp.asarray(frames), indices), self.frames)
