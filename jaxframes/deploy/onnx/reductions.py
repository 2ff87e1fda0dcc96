"""The JAX primitives that combine the elements along an axis: sums, extremes, sorts, products."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray as Aval

from jaxframes.deploy.onnx.casts import narrowed, summands, total
from jaxframes.deploy.onnx.dtypes import held, is_float, is_integer, ordered
from jaxframes.deploy.onnx.graph import Graph, Tensor, Value, View

Axes = Sequence[int]


def computed(
    graph: Graph,
    op: str,
    inputs: Sequence[Value],
    extra: Sequence[Any],
    out: Aval,
    shape: Sequence[int],
    **more: Any,
) -> View:
    """`op` on widened `inputs`. It gives `shape`, which is then narrowed and reshaped to `out`."""
    operands = [summands(graph, x, out.dtype) for x in inputs]
    made = graph.node(op, [*operands, *extra], shape, operands[0].dtype, **more)
    return total(graph, made, out.update(shape=tuple(shape))).reshape(out.shape)


def _in_pairs(graph: Any, combine: Callable[..., Any], x: View, axes: Axes) -> Value:
    """A reduction as elementwise operations, each of which wraps around as JAX's does."""

    def reduce(x: jax.Array) -> jax.Array:
        x = jax.lax.collapse(jnp.moveaxis(x, axes, range(len(axes))), 0, len(axes))
        while half := len(x) // 2:
            x = jnp.concatenate([combine(x[:half], x[half : 2 * half]), x[2 * half :]])
        return x[0]

    return graph.call(reduce, x)[0]


def _sum(graph: Graph, out: Aval, x: View, axes: Axes) -> Value:
    if is_integer(x.dtype) and x.dtype.itemsize == 8:  # A runtime may sum those in floats.
        return _in_pairs(graph, jnp.add, x, axes)
    return computed(graph, "ReduceSum", [x], [axes], out, out.shape, keepdims=0)


def _product(graph: Graph, out: Aval, x: View, axes: Axes) -> Value:
    if is_integer(x.dtype):
        return _in_pairs(graph, jnp.multiply, x, axes)
    return computed(graph, "ReduceProd", [x], [axes], out, out.shape, keepdims=0)


def _extreme(op: str, graph: Any, out: Aval, x: View, axes: Axes) -> Value:
    dtype = ordered(x.dtype)
    made = graph.node(f"Reduce{op}", [graph.cast(x, dtype), axes], out.shape, dtype, keepdims=0)
    made = graph.spread(graph.cast(made, held(out.dtype)), out)
    far = -np.inf if op == "Max" else np.inf

    def mended(x: jax.Array, y: jax.Array) -> jax.Array:
        # A runtime may skip NaN, and may start its search from the last finite number.
        y = jnp.where((x == far).all(axes), far, y)
        return jnp.where(jnp.isnan(x).any(axes), np.nan, y)

    return graph.call(mended, x, made)[0] if is_float(x.dtype) else made


def _logical(op: str, combine: Any, graph: Graph, out: Aval, x: View, axes: Axes) -> Value:
    return (
        _extreme(op, graph, out, x, axes) if x.dtype == bool else _in_pairs(graph, combine, x, axes)
    )


def _reduce(rule: Any, graph: Graph, out: Aval, x: View, *, axes: Axes, **_: object) -> Value:
    return x.reshape(out.shape) if x.ids.size == out.size else rule(graph, out, x, tuple(axes))


def _arg(op: str, graph: Any, out: Aval, x: View, *, axes: Axes, **_: object) -> Value:
    def is_best(x: jax.Array) -> jax.Array:  # ONNX does not say how NaN ranks. JAX picks the first.
        return jnp.isnan(x) | (x == (x.max if op == "ArgMax" else x.min)(axes, keepdims=True))

    if is_float(x.dtype):
        return _arg("ArgMax", graph, out, *graph.call(is_best, x), axes=axes)
    operand = graph.cast(x, ordered(x.dtype))
    made = graph.node(op, [operand], out.shape, np.int64, axis=axes[0], keepdims=0)
    return graph.spread(narrowed(graph, made, out.dtype), out)


def _cumsum(graph: Graph, out: Aval, x: View, *, axis: int, reverse: bool) -> Value:
    return computed(graph, "CumSum", [x], [np.array(axis)], out, out.shape, reverse=int(reverse))


def _taken(graph: Graph, x: Value | Tensor, order: Tensor | None, axis: int) -> Tensor:
    x = graph.tensor(x)
    return (
        x
        if order is None
        else graph.node("GatherElements", [x, order], order.shape, x.dtype, axis=axis)
    )


def _ranked(graph: Graph, keys: Sequence[Value], axis: int, largest: bool) -> Tensor:
    """The indices in order of the first key, then of the next. Among equals, the earlier leads."""
    order, shape = None, keys[0].shape
    for key in keys[::-1]:
        values = graph.cast(_taken(graph, key, order, axis), ordered(key.dtype))
        results = [(shape, values.dtype), (shape, np.dtype(np.int64))]
        _, places = graph.nodes(
            "TopK", [values, (shape[axis],)], results, axis=axis, largest=int(largest)
        )
        order = places if order is None else _taken(graph, order, places, axis)
    assert order is not None
    return order


def _sort_keys(x: jax.Array) -> list[jax.Array]:
    """Keys without NaN or -0, whose order ONNX leaves open. NaN ranks above all."""
    return [jnp.isnan(x), jnp.where(abs(x) > 0, x, 0)] if is_float(x.dtype) else [x]


def _sort(
    graph: Any, out: Aval, *inputs: Value, dimension: int, num_keys: int, **_: object
) -> list[View]:
    keys = graph.call(lambda *keys: list(map(_sort_keys, keys)), *inputs[:num_keys])
    order = _ranked(graph, keys, dimension, largest=False)
    return [graph.spread(_taken(graph, x, order, dimension), x) for x in inputs]


def _top_k(graph: Any, out: Aval, x: View, *, k: int, axis: int = -1, **_: object) -> list[View]:
    def keys(x: jax.Array) -> list[jax.Array]:  # Unlike a sort, this tells 0 from -0.
        return _sort_keys(x) + ([1 / x > 0] if is_float(x.dtype) else [])

    order = _ranked(graph, graph.call(keys, x), axis := axis % out.ndim, largest=True)
    ranked = (
        graph.spread(_taken(graph, x, order, axis), x),
        graph.whole(graph.cast(order, np.int32)),
    )
    return [View(view.ids.take(range(k), axis), view.dtype) for view in ranked]


def _dot(
    graph: Any, out: Aval, a: Value, b: Value, *, dimension_numbers: Any, **_: object
) -> Value:
    def as_matrices(x: Value, summed: Axes, batch: Axes, is_left: bool) -> Value:
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *batch)]
        groups = [batch] * bool(batch) + ([free, summed] if is_left else [summed, free])
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return graph.transposed(x, [axis for group in groups for axis in group]).reshape(sizes)

    def by_elements(left: jax.Array, right: jax.Array) -> jax.Array:
        products = left[..., None].astype(out.dtype) * right[..., None, :, :].astype(out.dtype)
        return products.sum(-2, out.dtype)

    left, right = map(as_matrices, (a, b), *dimension_numbers, (True, False))
    if not is_float(out.dtype):
        return graph.call(by_elements, left, right)[0].reshape(out.shape)
    return computed(graph, "MatMul", [left, right], [], out, (*left.shape[:-1], right.shape[-1]))


def _convolve(graph: Any, out: Aval, x: Value, kernel: Value, **params: Any) -> Value | None:
    if params["batch_group_count"] > 1 or not is_float(out.dtype):
        return None
    x_order, kernel_order, out_order = params["dimension_numbers"]
    x, padding = graph.transposed(x, x_order), np.array(params["padding"]).reshape(-1, 2)
    if padding.min() < 0 or max(params["lhs_dilation"]) > 1:
        edges = [
            (*pair, gap - 1)
            for pair, gap in zip(padding.tolist(), params["lhs_dilation"], strict=True)
        ]
        (x,) = graph.call(
            lambda x: jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * 2 + edges), x
        )
        padding = np.zeros_like(padding)
    shape = tuple(out.shape[axis] for axis in out_order)
    made = computed(
        graph,
        "Conv",
        [x, graph.transposed(kernel, kernel_order)],
        [],
        out.update(shape=shape),
        shape,
        strides=list(params["window_strides"]),
        dilations=list(params["rhs_dilation"]),
        pads=padding.T.ravel().tolist(),
        group=params["feature_group_count"],
    )
    return graph.transposed(made, np.argsort(out_order).tolist())


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "prod": _product,
    "max": functools.partial(_extreme, "Max"),
    "min": functools.partial(_extreme, "Min"),
    "or": functools.partial(_logical, "Max", jnp.bitwise_or),
    "and": functools.partial(_logical, "Min", jnp.bitwise_and),
}
RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{name}": functools.partial(_reduce, rule) for name, rule in REDUCTIONS.items()},
    "argmax": functools.partial(_arg, "ArgMax"),
    "argmin": functools.partial(_arg, "ArgMin"),
    "cumsum": _cumsum,
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
}
