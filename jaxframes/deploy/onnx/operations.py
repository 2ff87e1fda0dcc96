"""The JAX primitives that have an ONNX operator of their own.

A rule is `rule(graph, first result's aval, *inputs, **params)`. It returns None for a case that it
does not cover.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray as Aval
from jax.typing import DTypeLike

from jaxframes.deploy.onnx.graph import Graph, Tensor, Value, View

ELEMENTWISE = {
    **{name: name.capitalize() for name in ("abs", "neg", "sign", "floor", "ceil")},
    **{name: name.capitalize() for name in ("exp", "log", "sqrt", "pow", "erf")},
    **{name: name.capitalize() for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: name.capitalize() for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "max", "min")},
    "add_any": "Add",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "gt": "Greater",
    "le": "LessOrEqual",
    "ge": "GreaterOrEqual",
}
COMPARISONS = "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"
# The constant with which an operator changes nothing, and for some the one that decides alone.
NEUTRAL = {"Add": 0, "Mul": 1, "And": True, "Or": False}
DECISIVE = {"And": False, "Or": True}
REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}


def wide(dtype: DTypeLike) -> np.dtype:
    """The dtype to compute in. onnxruntime lacks many kernels for narrow and unsigned ones."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.promote_types(dtype, np.float32)
    return np.promote_types(dtype, np.int32)


def cast(graph: Graph, x: Any, dtype: DTypeLike) -> Tensor:
    tensor = graph.tensor(x)
    if tensor.dtype == dtype:
        return tensor
    if tensor.name in graph.constants:
        return graph.tensor(graph.constants[tensor.name].astype(dtype))
    return graph.node("Cast", [tensor], tensor.shape, dtype, to=np.dtype(dtype))


def cast_source(graph: Graph, index: View) -> Tensor | None:
    """The flag that `index` was cast from, if it was."""
    tensor = graph.broadcastable(index)
    nodes = [node for block in graph.blocks for node in block.nodes]
    maker = next((node for node in nodes if tensor in node.outputs), None)
    source = graph.named(maker.inputs[0]) if maker and maker.op == "Cast" else None
    return source if source and source.dtype == bool else None


def computed(
    graph: Graph,
    op: str,
    inputs: Sequence[Any],
    extra: Sequence[Any],
    out: Aval,
    shape: Sequence[int],
    **more: Any,
) -> View:
    """`op` on widened `inputs`. It gives `shape`, which is then cast and reshaped to be `out`."""
    dtype = wide(inputs[0].dtype if out.dtype == bool else out.dtype)
    tensor = graph.node(
        op, [*(cast(graph, x, dtype) for x in inputs), *extra], shape, dtype, **more
    )
    return graph.whole(cast(graph, tensor, out.dtype)).reshape(out.shape)


def _spread(graph: Graph, tensor: Tensor, out: Aval) -> View:
    """The result of an operation on `broadcastable` inputs, as `out`."""
    ids = graph.whole(cast(graph, tensor, out.dtype)).ids
    ids = ids.reshape(ids.shape[max(ids.ndim - out.ndim, 0) :])
    return View(np.broadcast_to(ids, out.shape), out.dtype)


def _elementwise(op: str, graph: Graph, out: Aval, *inputs: Value, **_: object) -> Value:
    for x, other in zip(inputs, inputs[::-1], strict=True):
        if isinstance(x, np.ndarray) and isinstance(other, View) and other.dtype == out.dtype:
            if op in NEUTRAL and (x == NEUTRAL[op]).all():
                return View(np.broadcast_to(other.ids, out.shape), out.dtype)
            if op in DECISIVE and (x == DECISIVE[op]).all():
                return np.full(out.shape, DECISIVE[op])
    is_logical = op in ("And", "Or", "Xor", "Not")
    dtype = bool if is_logical else wide(inputs[0].dtype if op in COMPARISONS else out.dtype)
    tensors = [cast(graph, graph.broadcastable(x), dtype) for x in inputs]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    attributes = {"fmod": 1} if op == "Mod" else {}
    made = graph.node(op, tensors, shape, bool if op in COMPARISONS else dtype, **attributes)
    return _spread(graph, made, out)


def _bitwise(op: str, graph: Graph, out: Aval, *inputs: Value) -> Value:
    return _elementwise(op if out.dtype == bool else f"Bitwise{op}", graph, out, *inputs)


def _round(graph: Any, out: Aval, x: View, *, rounding_method: Any) -> Value:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return _elementwise("Round", graph, out, x)
    return graph.call(lambda x: jnp.sign(x) * jnp.floor(abs(x) + 0.5), x)[0]


def _convert(graph: Any, out: Aval, x: View, **_: object) -> Value | None:
    if jnp.issubdtype(out.dtype, jnp.complexfloating) or jnp.issubdtype(
        x.dtype, jnp.complexfloating
    ):
        return None
    if x.dtype == out.dtype:
        return x
    if jnp.issubdtype(x.dtype, jnp.floating) and out.dtype.kind in "iu" and out.dtype.itemsize < 4:
        limits = np.iinfo(out.dtype)  # JAX saturates, and ONNX wraps around.
        (x,) = graph.call(lambda x: jnp.clip(x.astype(jnp.float32), limits.min, limits.max), x)
    return _spread(graph, graph.broadcastable(x), out)


def _select(graph: Any, out: Aval, which: View, *cases: Value) -> Value:
    if all(np.array_equal(graph.ids(cases[0]), graph.ids(case)) for case in cases[1:]):
        return cases[0]
    if which.dtype != bool:

        def chain(which: jax.Array, chosen: Any, *others: Any) -> Any:
            for i, case in enumerate(others, 1):
                chosen = jnp.where(which == i, case, chosen)
            return chosen

        return graph.call(chain, which, *cases)[0]
    dtype = wide(out.dtype)
    tensors = [
        graph.broadcastable(which),
        *(cast(graph, graph.broadcastable(x), dtype) for x in cases[::-1]),
    ]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    return _spread(graph, graph.node("Where", tensors, shape, dtype), out)


def transposed(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    if not isinstance(x, View):
        return x.transpose(order)
    moved = View(x.ids.transpose(order), x.dtype)
    long_axes = [axis for axis in order if x.shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return moved
    return graph.whole(
        graph.node("Transpose", [x], moved.shape, x.dtype, perm=list(map(int, order)))
    )


def _reduce(
    op: str, graph: Graph, out: Aval, x: View, *, axes: Sequence[int], **_: object
) -> Value:
    if x.ids.size == out.size:
        return x.reshape(out.shape)
    return computed(graph, f"Reduce{op}", [x], [tuple(axes)], out, out.shape, keepdims=0)


def _arg(op: str, graph: Graph, out: Aval, x: View, *, axes: Sequence[int], **_: object) -> Value:
    inputs = [cast(graph, x, wide(x.dtype))]
    made = graph.node(op, inputs, out.shape, np.int64, axis=axes[0], keepdims=0)
    return graph.whole(cast(graph, made, out.dtype))


def _cumsum(graph: Graph, out: Aval, x: View, *, axis: int, reverse: bool) -> Value:
    return computed(graph, "CumSum", [x], [np.array(axis)], out, out.shape, reverse=int(reverse))


def _ranked(graph: Graph, x: Value, count: int, axis: int, largest: bool) -> Tensor:
    """The indices of the first `count` in order. Of equal elements the earlier comes first."""
    shape, dtype = (*x.shape[:axis], count, *x.shape[axis + 1 :]), wide(x.dtype)
    results = [(shape, dtype), (shape, np.dtype(np.int64))]
    inputs = [cast(graph, x, dtype), (count,)]
    return graph.nodes("TopK", inputs, results, axis=axis, largest=int(largest))[1]


def _taken(graph: Graph, x: Value, indices: Tensor, axis: int) -> View:
    return graph.whole(
        graph.node("GatherElements", [x, indices], indices.shape, x.dtype, axis=axis)
    )


def _sort(
    graph: Graph, out: Aval, *inputs: Value, dimension: int, num_keys: int, **_: object
) -> list[View] | None:
    if num_keys > 1:
        return None
    order = _ranked(graph, inputs[0], out.shape[dimension], dimension, largest=False)
    return [_taken(graph, x, order, dimension) for x in inputs]


def _top_k(graph: Graph, out: Aval, x: View, *, k: int, axis: int = -1, **_: object) -> list[Value]:
    order = _ranked(graph, x, k, axis % out.ndim, largest=True)
    return [_taken(graph, x, order, axis), graph.whole(cast(graph, order, np.int32))]


def _dot(
    graph: Graph, out: Aval, a: Value, b: Value, *, dimension_numbers: Any, **_: object
) -> Value:
    def as_matrices(x: Value, summed: Sequence[int], batch: Sequence[int], is_left: bool) -> Value:
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *batch)]
        groups = [batch] * bool(batch) + ([free, summed] if is_left else [summed, free])
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return transposed(graph, x, [axis for group in groups for axis in group]).reshape(sizes)

    left, right = map(as_matrices, (a, b), *dimension_numbers, (True, False))
    return computed(graph, "MatMul", [left, right], [], out, (*left.shape[:-1], right.shape[-1]))


def _convolve(graph: Any, out: Aval, x: Value, kernel: Value, **params: Any) -> Value | None:
    if params["batch_group_count"] > 1:
        return None
    x_order, kernel_order, out_order = params["dimension_numbers"]
    x, padding = transposed(graph, x, x_order), np.array(params["padding"]).reshape(-1, 2)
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
        [x, transposed(graph, kernel, kernel_order)],
        [],
        out.update(shape=shape),
        shape,
        strides=list(params["window_strides"]),
        dilations=list(params["rhs_dilation"]),
        pads=padding.T.ravel().tolist(),
        group=params["feature_group_count"],
    )
    return transposed(graph, made, np.argsort(out_order).tolist())


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_elementwise, op) for name, op in ELEMENTWISE.items()},
    **{
        name: functools.partial(_bitwise, name.capitalize()) for name in ("and", "or", "xor", "not")
    },
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in REDUCTIONS.items()},
    "rem": functools.partial(_elementwise, "Mod"),
    "argmax": functools.partial(_arg, "ArgMax"),
    "argmin": functools.partial(_arg, "ArgMin"),
    "round": _round,
    "convert_element_type": _convert,
    "select_n": _select,
    "transpose": lambda graph, _, x, permutation: transposed(graph, x, permutation),
    "cumsum": _cumsum,
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
}
