"""Sums and maxima over named axes, also inside a user's `jax.shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

COLLECTIVES: dict[Any, Any] = {jnp.sum: jax.lax.psum, jnp.max: jax.lax.pmax}
PAIRWISE: dict[Any, Any] = {jnp.sum: jnp.add, jnp.max: jnp.maximum}


def over_axes(reduce: Callable[..., Any], x: jax.Array, names: tuple[Any, ...]) -> jax.Array:
    """`jnp.sum` or `jnp.max` of `x`, over its leading axis and over the named axes."""
    # An env usually has two samples, and a CPU reduces so short an axis slowly.
    is_pair = len(x) == 2 and jnp.issubdtype(x.dtype, jnp.floating)
    x = PAIRWISE[reduce](*jnp.unstack(x)) if is_pair else reduce(x, axis=0)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not manual:
        return COLLECTIVES[reduce](x, names)

    # Where shard_map checks its types, JAX's collectives fail on an axis that vmap made.
    @jax.custom_batching.custom_vmap
    def over_axis(position: jax.Array, x: jax.Array) -> jax.Array:
        return x

    @over_axis.def_vmap
    def mapped(size: int, batched: list[bool], position: jax.Array, x: jax.Array) -> Any:
        if not batched[0]:  # Some other vmap, whose axis stays.
            return over_axis(position, x), True
        return reduce(x if batched[1] else jax.lax.broadcast(x, (size,)), axis=0), False

    for name in names:
        x = x if name in manual else over_axis(jax.lax.axis_index(name), x)
    return COLLECTIVES[reduce](x, tuple(name for name in names if name in manual))
