"""The JAX primitives that ONNX lacks, written in those that it has."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxframes.base.precision import as_float
from jaxframes.core.specs import Box


def _in_full_floats(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`fn`, which for narrow floats then rounds only once."""
    return lambda *xs, **_: fn(*map(as_float, xs)).astype(xs[0].dtype)


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    power = jnp.ones_like(x)
    for bit in f"{abs(y):b}"[::-1]:
        power, x = power * x if bit == "1" else power, x * x
    return power if y >= 0 else 1 / power


def _sign(x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, np.array(-1).astype(x.dtype), x))


def _is_less(a: jax.Array, b: jax.Array) -> jax.Array:
    """In the order of a sort, where NaN comes last."""
    return (a < b) | (jnp.isnan(b) & ~jnp.isnan(a))


def _log1p(x: jax.Array) -> jax.Array:
    # The quotient undoes the rounding of 1 + x.
    total = 1 + x
    return jnp.where((total == 1) | (total == jnp.inf), x, jnp.log(total) * (x / (total - 1)))


def _expm1(x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) < 0.5, jnp.tanh(x / 2) * (jnp.exp(x) + 1), jnp.exp(x) - 1)


def _erfc(x: jax.Array) -> jax.Array:
    """`1 - erf(x)` would lose the tail. What is left of it beside `exp(-x * x)` is smooth."""
    t = 2 / (2 + abs(x))
    highest, *terms = _erfc_terms(24 if x.dtype == np.float64 else 10)
    rest = jnp.full_like(x, highest)
    for term in terms:
        rest = rest * (2 * t - 1) + term
    tail = t * jnp.exp(rest - x * x)
    return jnp.where(x < 0, 2 - tail, tail)


@functools.cache
def _erfc_terms(degree: int) -> list[float]:
    x = np.linspace(0.001, 1, 400) ** 3 * 26  # Further out, erfc is 0 even in float64.
    t = 2 / (2 + x)
    rest = np.log([math.erfc(one) for one in x] / t) + x * x
    fit = np.polynomial.chebyshev.chebfit(2 * t - 1, rest, degree)
    return np.polynomial.chebyshev.cheb2poly(fit)[::-1].tolist()


def is_negative(x: jax.Array) -> jax.Array:
    """True for -0 too."""
    return x + 1 / x < 0


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    half_turn = jnp.where(is_negative(y), -np.pi, np.pi).astype(x.dtype)
    slope = jnp.where(abs(y) == abs(x), jnp.sign(y) * jnp.sign(x), y / x)  # Also 0 or inf twice.
    return jnp.where(is_negative(x), jnp.arctan(slope) + half_turn, jnp.arctan(slope))


def _sinpi(x: jax.Array) -> jax.Array:
    """Whole turns are taken off first, which is exact, where `pi * x` would round."""
    whole = jnp.round(x)
    return jnp.sin(math.pi * (x - whole)) * _parity(whole)


def _cospi(x: jax.Array) -> jax.Array:
    whole = jnp.round(x)
    return jnp.sin(math.pi * (0.5 - abs(x - whole))) * _parity(whole)


def _parity(whole: jax.Array) -> jax.Array:
    return 1 - 2 * (whole - 2 * jnp.floor(whole / 2))


def _fused(x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
    """`x * y + z` with the product's rounding error added back (Dekker, 1971)."""

    def halves(a: jax.Array) -> tuple[jax.Array, jax.Array]:
        scaled = a * (2.0 ** (jnp.finfo(a.dtype).nmant // 2 + 1) + 1)
        return (high := scaled - (scaled - a)), a - high

    dtype, (x, y, z) = x.dtype, map(as_float, (x, y, z))
    (a, b), (c, d), product = halves(x), halves(y), x * y
    error = a * c - product + a * d + b * c + b * d
    return (product + z + jnp.where(abs(error) < jnp.inf, error, 0)).astype(dtype)


def _polynomial(x: jax.Array, *terms: jax.Array, **_: object) -> jax.Array:
    wide = as_float if jnp.issubdtype(x.dtype, jnp.floating) else jnp.asarray
    total = functools.reduce(lambda total, term: total * wide(x) + term, map(wide, terms[::-1]))
    return jnp.broadcast_arrays(total, x)[0].astype(x.dtype)


def _cumulative(
    combine: Callable[..., Any], x: jax.Array, *, axis: int, reverse: bool
) -> jax.Array:
    return lax.associative_scan(combine, x, reverse, axis)


def _pooled(combine: Callable[..., Any], neutral: float, x: jax.Array, **params: Any) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        ends = Box(dtype=x.dtype)
        neutral = 0 if neutral == 0 else (ends.low if neutral < 0 else ends.high)
    edges = zip(params["padding"], params["base_dilation"], strict=True)
    x = lax.pad(x, np.array(neutral).astype(x.dtype), [(*pair, gap - 1) for pair, gap in edges])
    sizes, gaps = np.array(params["window_dimensions"]), np.array(params["window_dilation"])
    room = np.array(x.shape) - (sizes - 1) * gaps
    corners = (gaps * offsets for offsets in itertools.product(*map(range, sizes)))
    parts = (
        lax.slice(x, at.tolist(), (at + room).tolist(), params["window_strides"]) for at in corners
    )
    return functools.reduce(combine, parts)


def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Sequence[int]) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(x, jnp.stack(starts), numbers, slice_sizes, mode="clip")


def _dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),  # The runtimes' Sigmoid loses the lower tail.
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "log2": lambda x: jnp.log(x) / math.log(2),
    "log1p": _log1p,
    "expm1": _expm1,
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
    "erfc": _erfc,
    "atan2": _atan2,
    "exp2m1": lambda x: jnp.where(abs(x) < 1, _expm1(x * math.log(2)), jnp.exp2(x) - 1),
    "log2p1": lambda x: _log1p(x) / math.log(2),
    "sinpi": _sinpi,
    "cospi": _cospi,
    "tanpi": lambda x: _sinpi(x) / _cospi(x),
    "asinpi": lambda x: jnp.arcsin(x) / math.pi,
    "acospi": lambda x: jnp.arccos(x) / math.pi,
    "atanpi": lambda x: jnp.arctan(x) / math.pi,
    "atan2pi": lambda y, x: _atan2(y, x) / math.pi,
    "fmuladd": lambda x, y, z: x * y + z,
}
REWRITES: dict[str, Callable[..., Any]] = {
    **{name: _in_full_floats(fn) for name, fn in FUNCTIONS.items()},
    "lt_to": _is_less,
    "le_to": lambda a, b: ~_is_less(b, a),
    "eq_to": lambda a, b: (a == b) | (jnp.isnan(a) & jnp.isnan(b)),
    "sign": _sign,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": _polynomial,
    "fma": _fused,
    "square": lambda x: x * x,
    "integer_pow": _integer_pow,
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
