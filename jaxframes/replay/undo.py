"""Reads a stack of bytes back out of what stateless streams made of it.

A timestep has only their output. Scaling, casting and moving axes can be undone exactly for bytes.
What the streams do is found by running them, and checked on every value of every element.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxframes.base import checks
from jaxframes.base.module import Module
from jaxframes.pipe.containers import Chain


class Undo(Module):
    """Maps each element of an output to `(y - offset) * scale + low`, and back to its place."""

    leaf_fields = ("offset", "scale", "places")

    def __init__(self, like: Any, offset: Any, scale: Any, places: Any = None) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.offset, self.scale, self.places = offset, scale, places

    def levels(self, y: jax.Array) -> jax.Array:
        """How far each element of the output is above the dtype's smallest value."""
        return jnp.round((y.astype(jnp.float32).ravel() - self.offset) * self.scale)

    def __call__(self, y: jax.Array) -> jax.Array:
        values = self.levels(y) + _range(self.dtype).start
        values = values if self.places is None else values[self.places]
        return values.reshape(self.shape).astype(self.dtype)


def _range(dtype: DTypeLike) -> range:
    return range(2) if dtype == np.bool_ else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def undo_of(after: Chain, like: Any) -> Undo | None:
    """The exact inverse of `after` on arrays shaped `like`, or None if none was found."""
    is_bytes = getattr(like, "dtype", None) in (bool, np.uint8, np.int8)
    if not is_bytes or checks.is_traced(after):
        return None
    values, size = _range(like.dtype), math.prod(like.shape)
    base = len(values)

    @jax.jit
    def output(levels: Any) -> Any:
        return after.init((levels + values.start).reshape(like.shape).astype(like.dtype))[1]

    with jax.core.eval_context():  # Also while a caller is being traced.
        low, high = (output(np.full(size, level)) for level in (0, base - 1))
        if not isinstance(low, jax.Array) or low.size < size:
            return None
        low, high = (np.asarray(y).astype(np.float32).ravel() for y in (low, high))
        with np.errstate(all="ignore"):
            undo = Undo(like, _one_if_equal(low), _one_if_equal((base - 1) / (high - low)))

        # Each element is given its own number, one digit at a time, to see where it lands.
        numbers, places = np.arange(size), np.zeros(size, np.int32)
        units = base ** np.arange(math.ceil(size.bit_length() / (base.bit_length() - 1)))
        digits = (undo.levels(output(numbers // unit % base)).astype(int) for unit in units)
        sources = units @ np.array(list(digits))
        places[sources % size] = np.arange(len(sources))
        undo = undo if np.array_equal(sources, numbers) else undo._replace(places=places)

        def is_exact(shift: jax.Array) -> jax.Array:
            levels = (mixed + shift) % base
            return (undo(output(levels)).ravel().astype(int) == levels + values.start).all()

        mixed = jnp.asarray(np.random.default_rng(0).integers(base, size=size), int)
        return undo if jax.lax.map(is_exact, jnp.arange(base)).all() else None


def _one_if_equal(values: np.ndarray) -> np.ndarray:
    return values[:1] if (values == values[0]).all() else values
