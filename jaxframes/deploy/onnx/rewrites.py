"""The JAX primitives that ONNX lacks, written in those that it has."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    power = functools.reduce(jnp.multiply, [x] * abs(y), jnp.ones_like(x))
    return power if y >= 0 else 1 / power


def _log1p(x: jax.Array, **_: object) -> jax.Array:
    # The quotient undoes the rounding of 1 + x.
    total = 1 + x
    return jnp.where((total == 1) | (total == jnp.inf), x, jnp.log(total) * (x / (total - 1)))


def _expm1(x: jax.Array, **_: object) -> jax.Array:
    return jnp.where(abs(x) < 0.5, jnp.tanh(x / 2) * (jnp.exp(x) + 1), jnp.exp(x) - 1)


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    half_turn = jnp.where(1 / y < 0, -np.pi, np.pi).astype(x.dtype)
    angle = jnp.arctan(jnp.where(y == 0, y, y / x))
    return jnp.where(1 / x < 0, angle + half_turn, angle)


def _cumulative(
    combine: Callable[..., Any], x: jax.Array, *, axis: int, reverse: bool
) -> jax.Array:
    return lax.associative_scan(combine, x, reverse, axis)


def _pooled(combine: Callable[..., Any], neutral: float, x: jax.Array, **params: Any) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        neutral = np.clip(neutral, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    edges = zip(params["padding"], params["base_dilation"], strict=True)
    x = lax.pad(x, np.array(neutral).astype(x.dtype), [(*pair, gap - 1) for pair, gap in edges])
    sizes, gaps = np.array(params["window_dimensions"]), np.array(params["window_dilation"])
    room = np.array(x.shape) - (sizes - 1) * gaps
    corners = (gaps * offsets for offsets in itertools.product(*map(range, sizes)))
    parts = (
        lax.slice(x, at.tolist(), (at + room).tolist(), params["window_strides"]) for at in corners
    )
    return functools.reduce(combine, parts)


def _start_vector(starts: Any) -> jax.Array:
    return jnp.stack([start.astype(jnp.int32) for start in starts])


def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Sequence[int]) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(x, _start_vector(starts), numbers, slice_sizes, mode="clip")


def _dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(x, _start_vector(starts), update, numbers, mode="clip")


REWRITES: dict[str, Callable[..., Any]] = {
    "ne": lambda a, b: ~lax.eq(a, b),
    "lt_to": lax.lt,
    "le_to": lax.le,
    "eq_to": lax.eq,
    "square": lambda x: x * x,
    "integer_pow": _integer_pow,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "cbrt": lambda x, **_: jnp.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x, **_: jnp.exp(x * float(np.log(2))),
    "log2": lambda x, **_: jnp.log(x) / float(np.log(2)),
    "log1p": _log1p,
    "expm1": _expm1,
    "erfc": lambda x: 1 - lax.erf(x),
    "atan2": _atan2,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cummax": functools.partial(_cumulative, jnp.maximum),
    "cummin": functools.partial(_cumulative, jnp.minimum),
    "cumprod": functools.partial(_cumulative, jnp.multiply),
    "reduce_window_sum": functools.partial(_pooled, jnp.add, 0),
    "reduce_window_max": functools.partial(_pooled, jnp.maximum, -np.inf),
    "reduce_window_min": functools.partial(_pooled, jnp.minimum, np.inf),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
