"""Changes of dtype, with JAX's values where the new one cannot hold the old."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jaxframes.deploy.onnx.dtypes import held, is_float, is_integer, signed, wide
from jaxframes.deploy.onnx.graph import Graph, Tensor, Value, View


def narrowed(graph: Graph, x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` rounded or wrapped around to the values of `dtype`, in the type that holds those."""
    if not is_integer(dtype) or np.dtype(dtype).itemsize >= 4:
        return graph.cast(graph.cast(x, dtype), held(dtype))
    limits = jnp.iinfo(dtype)  # A cast would do, but would put bytes into the graph.
    x = graph.each("Mod", graph.cast(x, np.int32), 2**limits.bits)
    if limits.min:
        is_negative = graph.each("Greater", x, limits.max)
        x = graph.each("Where", is_negative, graph.each("Sub", x, 2**limits.bits), x)
    return graph.cast(x, held(dtype))


def as_bits(graph: Graph, x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x`, which holds integers of `dtype`, in ONNX's signed integers with the same low bits."""
    return graph.cast(graph.cast(x, dtype) if dtype == np.uint32 else x, signed(dtype))


def widened(graph: Graph, x: Tensor, dtype: DTypeLike, result: DTypeLike) -> Tensor:
    """`x`, which holds values of `dtype`, ready for arithmetic that gives a `result`."""
    return graph.cast(x if is_float(result) else as_bits(graph, x, dtype), wide(result))


def summands(graph: Graph, x: Value, dtype: DTypeLike) -> Tensor:
    """`x`, ready for a sum of many that gives `dtype`. tract sums no int64, so floats do that."""
    made = widened(graph, graph.tensor(x), x.dtype, dtype)
    return (
        graph.cast(made, np.float64) if is_integer(dtype) and np.dtype(dtype).itemsize < 8 else made
    )


def total(graph: Graph, x: Tensor, like: Any) -> View:
    """Such a sum, with the shape and dtype given."""
    if is_integer(like.dtype) and is_float(x.dtype):
        # An optimizer would drop a cast to int64 that stands before one to int32.
        turns = graph.each("Floor", graph.each("Add", graph.each("Mul", x, 2**-32), 0.5))
        x = graph.cast(graph.each("Sub", x, graph.each("Mul", turns, 2**32)), np.int32)
    return graph.spread(narrowed(graph, x, like.dtype), like)


def _saturated(graph: Graph, x: Tensor, dtype: np.dtype) -> Tensor:
    """Floats as integers. JAX cuts toward 0, stops at each end, and gives 0 for NaN."""
    limits = np.iinfo(dtype)
    top = np.array(limits.max, x.dtype)
    top = top if int(top) == limits.max else np.nextafter(top, 0, dtype=x.dtype)
    inside = graph.each("Where", graph.is_nan(x), 0, x)
    inside = graph.each("Min", graph.each("Max", inside, limits.min), top)
    whole = graph.each("Floor", inside)
    if limits.min:
        whole = graph.each("Where", graph.each("Less", x, 0), graph.each("Ceil", inside), whole)
    # By way of an integer type, which has no -0.
    whole = graph.cast(graph.cast(whole, dtype if dtype.itemsize >= 4 else np.int32), held(dtype))
    if int(top) == limits.max:
        return whole
    return graph.each("Where", graph.each("Greater", x, top), limits.max, whole)


def convert(graph: Graph, out: ShapedArray, x: View, **_: object) -> View:
    is_exact = np.can_cast(x.dtype, out.dtype)
    if is_exact and held(x.dtype) == held(out.dtype):
        return View(x.ids, out.dtype)
    tensor = graph.broadcastable(x)
    if is_exact:
        return graph.spread(graph.cast(tensor, held(out.dtype)), out)
    if is_integer(out.dtype) and is_float(x.dtype):
        return graph.spread(_saturated(graph, tensor, out.dtype), out)
    tensor = as_bits(graph, tensor, x.dtype) if is_integer(out.dtype) else tensor
    return graph.spread(narrowed(graph, tensor, out.dtype), out)
