"""A float's bits, found by arithmetic. From 0.12, JAX reads them in a normal's CDF."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray as Aval

from jaxframes.deploy.onnx.graph import Value, View
from jaxframes.deploy.onnx.rewrites import is_negative

INTEGERS = {np.dtype(f"float{size}"): np.dtype(f"int{size}") for size in (32, 64)}


def _format(dtype: np.dtype) -> tuple[jax.Array, int]:
    """The normal powers of two, and how many floats lie between two of them."""
    info = np.finfo(dtype)
    return jnp.asarray(2.0 ** np.arange(info.minexp, info.maxexp), dtype), 2**info.nmant


def _to_bits(x: jax.Array) -> jax.Array:
    (powers, between), integer = _format(x.dtype), INTEGERS[x.dtype]
    exponent = jnp.sum(abs(x)[..., None] >= powers[1:].reshape(*[1] * x.ndim, -1), -1, integer)
    # An infinity follows the largest float, and the usual NaN lies half a power further.
    fraction = jnp.where(jnp.isnan(x), 2.5, jnp.minimum(abs(x) / powers[exponent], 2))
    exponent = jnp.where(jnp.isnan(x), len(powers) - 1, exponent)
    bits = exponent * between + (fraction * between).astype(integer)
    return jnp.where(is_negative(x), bits + np.iinfo(integer).min, bits)


def _from_bits(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    powers, between = _format(dtype)
    size = bits & np.iinfo(bits.dtype).max
    exponent = jnp.clip(size // between - 1, 0, len(powers) - 1)
    rest = size - exponent * between
    x = jnp.where(rest > 2 * between, np.nan, rest.astype(dtype) / between * powers[exponent])
    return x * jnp.where(bits < 0, -1, 1).astype(dtype)


def _bitcast(graph: Any, out: Aval, x: View, **_: object) -> Value | None:
    if x.dtype.itemsize != out.dtype.itemsize:
        return None
    if x.dtype in INTEGERS and out.dtype.kind in "iu":
        return graph.call(lambda x: _to_bits(x).astype(out.dtype), x)[0]
    if out.dtype in INTEGERS and x.dtype.kind in "iu":
        return graph.call(lambda x: _from_bits(x.astype(INTEGERS[out.dtype]), out.dtype), x)[0]
    return None


def _next_after(graph: Any, out: Aval, *inputs: Value) -> Value | None:
    def next_after(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = jnp.broadcast_arrays(x, y)
        grows = (x == 0) | ((y > x) == (x > 0))
        bits = _to_bits(abs(x))
        size = _from_bits(jnp.where(grows, bits + 1, bits - 1), x.dtype)
        moved = jnp.where(x == y, y, size * jnp.sign(jnp.where(x == 0, y, x)))
        return jnp.where(jnp.isnan(x) | jnp.isnan(y), np.nan, moved)

    return graph.call(next_after, *inputs)[0] if out.dtype in INTEGERS else None


RULES: dict[str, Callable[..., Any]] = {"bitcast_convert_type": _bitcast, "nextafter": _next_after}
