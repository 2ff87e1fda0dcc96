"""Looks along the time axis of stored data."""

import math

import jax
import jax.numpy as jnp

from jaxframes.base.platforms import tpu_or
from jaxframes.base.trees import Tree, align
from jaxframes.streams import slots

# Up to this many shifted copies of stored data, a TPU selects faster than it gathers.
MAX_SHIFTS = 32


def episode_age(first: jax.Array, time_axis: int) -> jax.Array:
    """Steps since the latest start. The first stored step counts as one."""
    time = jax.lax.broadcasted_iota(jnp.int32, first.shape, time_axis)
    starts = jnp.where(first, time, 0)
    return time - tpu_or(  # A TPU takes many seconds to compile `cummax`.
        lambda: jax.lax.associative_scan(jnp.maximum, starts, axis=time_axis),
        lambda: jax.lax.cummax(starts, time_axis),
    )


def take_along_time(xs: Tree, offsets: jax.Array, time_axis: int, span: range) -> Tree:
    """For each stored step, the values `offsets[..., slot]` steps from it. All are in `span`."""
    shape = offsets.shape[:-1]
    size, stride = math.prod(shape), math.prod(shape[time_axis + 1 :])

    def gather(x: jax.Array) -> jax.Array:
        """Takes whole rows in the data's own layout, so nothing is transposed."""
        rows = jnp.arange(size, dtype=jnp.int32).reshape(*shape, 1) + offsets * stride
        return x.reshape(size, *x.shape[len(shape) :]).at[rows].get(**slots.IN_BOUNDS)

    def shift(x: jax.Array) -> jax.Array:
        frames = (jnp.expand_dims(jnp.roll(x, -offset, time_axis), len(shape)) for offset in span)
        which, *choices = jnp.broadcast_arrays(align(offsets - span.start, x[None]), *frames)
        return jax.lax.select_n(which, *choices)

    on_tpu = shift if len(span) <= MAX_SHIFTS else gather
    return jax.tree.map(lambda x: tpu_or(on_tpu, gather, x), xs)
