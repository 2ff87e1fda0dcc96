"""Tells a reading that has blown up from one of a feature that is large.

An element's history judges each reading. Where that is missing, is all zeros or no longer fits, so
does the geometric mean of the step's readings, which one of them hardly moves.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxframes.base.platforms import by_platform
from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import zero_where
from jaxframes.core.statistics import Pool
from jaxframes.streams.statistics import Statistics

BLOW_UP = 1e6  # A reading beyond this many times its element's usual size, and 1, has blown up.
MIN_COUNTED = 0.9  # A history that left out more of its readings no longer fits.


class Verdict(NamedTuple):
    history: Statistics  # To go on from.
    limit: jax.Array  # Of each element's magnitude.
    counts: jax.Array  # Of the step's readings within that.
    shift: jax.Array  # From the history's mean to theirs, or 0 where the history outweighs them.


def limit_of(history: Statistics, most: ArrayLike, typical: ArrayLike = 0) -> jax.Array:
    """The largest magnitude that counts. It is at most `most`, and has a finite square."""
    dtype = history.mean.dtype
    ceiling = jnp.minimum(most, math.sqrt(jnp.finfo(dtype).max) / 4).astype(dtype)
    square = jnp.maximum(jnp.maximum(_mean_square(history), typical**2), 1) * BLOW_UP**2
    # XLA computes a root once, where it would repeat cheaper operations for each env.
    return jnp.sqrt(jnp.minimum(square, jnp.broadcast_to(ceiling**2, square.shape)))


def judged(
    history: Statistics, samples: jax.Array, pool: Pool, num_samples: jax.Array, most: ArrayLike
) -> Verdict:
    """The verdict on one step's readings, `[samples, ...]`."""
    sizes = jnp.abs(samples)

    def verdict(history: Statistics, typical: ArrayLike = 0) -> Verdict:
        limit = limit_of(history, most, typical)
        counts = pool.sum((sizes <= limit[None]).astype(sizes.dtype))
        return Verdict(history, limit, counts, jnp.zeros_like(counts))

    def closely() -> Verdict:
        informs = (sizes > 0) & (sizes <= limit_of(history, most, jnp.inf)[None])
        number = pool.sum(informs.astype(sizes.dtype))
        typical = jnp.exp(pool.sum(jnp.log(jnp.where(informs, sizes, 1))) / jnp.maximum(number, 1))
        # The very first readings had nothing to be judged by but each other.
        is_beyond = jnp.sqrt(_mean_square(history)) > BLOW_UP * jnp.maximum(typical, 1)
        kept = _forgotten(history, is_beyond & (history.count <= number))
        fits = (_mean_square(kept) > 0) & (kept.counts >= MIN_COUNTED * kept.count)
        close = verdict(kept, jnp.where(fits, 0, typical))
        offsets = jnp.where(sizes <= close.limit[None], samples - kept.mean[None], 0)
        return close._replace(shift=pool.sum(offsets) / jnp.maximum(close.counts, 1))

    def only_if_needed() -> Verdict:
        usual = steady_carry(lambda _: closely(), verdict(history))  # Both have one type.
        is_settled = ((usual.counts == num_samples) & (history.counts > num_samples)).all()
        return jax.lax.cond(is_settled, lambda: usual, closely)

    # A CPU pays for each sum, and a GPU would wait for the host at a branch.
    return by_platform(cpu=only_if_needed, gpu=closely, tpu=closely)


def _mean_square(history: Statistics) -> jax.Array:
    return history.mean**2 + jnp.maximum(history.variance, 0)


def _forgotten(history: Statistics, where: jax.Array) -> Statistics:
    sums = history.mean, history.variance, history.rounding[:2], history.counts
    mean, variance, rounding, counts = zero_where(where, sums)
    return Statistics(mean, variance, history.count, rounding + history.rounding[2:], counts)
