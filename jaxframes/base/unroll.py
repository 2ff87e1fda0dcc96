"""Scans that are unrolled as far as suits the back end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base import tracing
from jaxframes.base.platforms import by_platform
from jaxframes.base.trees import PyTree, indexed, repeated, zeros_like
from jaxframes.internals.jaxprs import Jaxpr, primitives_in

# Copies of the body may add up to this many operations. CartPole's step has 85, Breakout's 250 and
# a physics engine's over 6,000: there the loop costs little, and compiling is slow.
MAX_OPERATIONS = 3000
# A skip of up to this many passes goes altogether. A longer one is unrolled by less, so that it
# compiles in about the time of the usual skip of 4.
MAX_WHOLE, MAX_PARTIAL = 7, 3


def num_copies(length: int, num_operations: int, most: int | None = None) -> int:
    """How many copies of its body a loop gets. They divide `length`, so that none is left over."""
    most = most or (MAX_WHOLE if length <= MAX_WHOLE else MAX_PARTIAL)
    most = min(most, length, MAX_OPERATIONS // max(num_operations, 1))
    return max((n for n in range(1, most + 1) if length % n == 0), default=1)


def scan(
    body: Callable[..., Any], carry: PyTree, xs: PyTree, length: int, jaxpr: Jaxpr
) -> tuple[PyTree, PyTree]:
    """`lax.scan` over sub-steps, for a body that is mostly `jaxpr`.

    On a GPU or TPU, each pass of a loop launches its own kernels, which unrolling fuses. The CPU
    keeps the loop: there XLA recomputes fused passes, and runs two to three times slower.
    """
    loop = functools.partial(tracing.scan, body, length=length)
    if length == 0:  # Under disable_jit, scan refuses an empty loop.
        return carry, repeated(zeros_like(jax.eval_shape(body, carry, xs)[1]), 0)
    copies = num_copies(length, len(primitives_in(jaxpr)))
    unrolled = functools.partial(loop, unroll=copies) if copies > 1 else loop
    return by_platform(carry, xs, cpu=loop, gpu=unrolled, tpu=unrolled)


def scan_unrolled_on_gpu(
    body: Callable[..., Any], carry: PyTree, xs: PyTree, *, most: int, reverse: bool = False
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, of whose body a GPU gets up to `most` copies, if it is small."""
    length = len(jax.tree.leaves(xs)[0])
    if length < 2 or tracing.jit_is_off():
        return tracing.scan(body, carry, xs, reverse=reverse)
    body = jax.jit(body, inline=True)  # So that it is traced once.
    row = jax.eval_shape(lambda xs: indexed(xs, 0), xs)
    copies = num_copies(length, len(primitives_in(jax.make_jaxpr(body)(carry, row))), most)
    loop = functools.partial(tracing.scan, body, reverse=reverse)
    unrolled = functools.partial(loop, unroll=copies) if copies > 1 else loop
    return by_platform(carry, xs, cpu=loop, gpu=unrolled, tpu=loop)


def running_sums(masses: jax.Array) -> jax.Array:
    """They rise only where there is mass, though sums made in parallel round unevenly."""
    return jax.lax.cummax(jnp.where(masses > 0, jnp.cumsum(masses, -1), 0), masses.ndim - 1)


def search_sorted(bounds: jax.Array, values: jax.Array) -> jax.Array:
    """For each value the first bound that is no smaller, or else the last."""
    # Unrolled, a CPU would search again for each reader. A GPU compares with a few in one kernel.
    ways = "scan", "compare_all" if len(bounds) <= 128 else "scan_unrolled"
    looped, on_gpu = (functools.partial(jnp.searchsorted, method=way) for way in ways)
    return by_platform(bounds[:-1], values, cpu=looped, gpu=on_gpu, tpu=looped)
