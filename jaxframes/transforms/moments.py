"""A running mean and variance that stay accurate in float32."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.core.trees import align


class Statistics(NamedTuple):
    """The running statistics of one array.

    Attributes:
        mean, variance: Over all samples so far, with the shape of one.
        count: The number of samples, as a float.
        rounding: What rounding has dropped from each of those three. Without it a float32 mean
            stops moving after about 2**24 samples.
    """

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count.
    rounding: tuple[jax.Array, jax.Array, jax.Array]

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: Any) -> "Statistics":
        dtype = np.float64 if dtype == np.float64 else np.float32
        zeros = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((), dtype)
        return cls(*zeros, rounding=zeros)


def _add(total: jax.Array, dropped: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A compensated sum, by Knuth's two-sum."""
    change = change + dropped
    new = total + change
    taken = new - total
    return new, (total - (new - taken)) + (change - taken)


def updated(
    old: Statistics, samples: jax.Array, real: jax.Array, limit: Any, pool_axes: tuple[Any, ...]
) -> Statistics:
    """Merges in the `real` ones of every env's `samples`, `[n, ...]` (Chan et al., 1979).

    A sample with any element that is NaN or beyond `limit` is left out whole.
    """
    samples = jax.lax.stop_gradient(samples).astype(old.mean.dtype)
    real = real & jnp.all(jnp.abs(samples) <= limit, axis=range(1, samples.ndim))

    def total(values: jax.Array) -> jax.Array:
        return jax.lax.psum(jnp.sum(jnp.where(align(real, values), values, 0), axis=0), pool_axes)

    added = total(jnp.ones(len(samples), old.mean.dtype))
    offsets = samples - old.mean[None] - old.rounding[0][None]
    shift = total(offsets) / jnp.maximum(added, 1)
    # A second pass takes out the first one's rounding, which a large mean makes large.
    residuals = offsets - shift[None]
    bias, spread = (total(x) / jnp.maximum(added, 1) for x in (residuals, residuals**2))
    shift, spread = shift + bias, jnp.maximum(spread - bias**2, 0)

    count, count_rounding = _add(old.count, old.rounding[2], added)
    new_share, old_share = (n / jnp.maximum(count, 1) for n in (added, old.count))
    mean, mean_rounding = _add(old.mean, old.rounding[0], new_share * shift)
    change = new_share * (spread - old.variance + old_share * shift**2)
    variance, variance_rounding = _add(old.variance, old.rounding[1], change)
    return Statistics(mean, variance, count, (mean_rounding, variance_rounding, count_rounding))
