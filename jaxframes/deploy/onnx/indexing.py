"""Reads and writes at indices that are only known when the graph runs.

Both see the array as rows, as long as the slices allow, so that a ring moves whole frames.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxframes.base.trees import align
from jaxframes.deploy.onnx.graph import Value, View
from jaxframes.deploy.onnx.operations import cast, wide


class Rows(NamedTuple):
    shape: tuple[int, ...]  # Of the array, as rows.
    numbers: Value  # The row for each part of the slices.
    inside: Value  # Whether that slice lies within the array.


def _rows(
    graph: Any, shape: Sequence[int], indices: Value, numbers: Any, sizes: Sequence[int], mode: Any
) -> Rows:
    """The rows that a gather with these dimension numbers and slice sizes would read."""
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    offsets = np.asarray(
        lax.gather(places, np.zeros(indices.shape, np.int32), numbers, tuple(sizes))
    )
    slices = np.arange(math.prod(indices.shape[:-1])).reshape(indices.shape[:-1])
    slices = np.broadcast_to(np.expand_dims(slices, numbers.offset_dims), offsets.shape)
    moving = [
        (i, axis) for i, axis in enumerate(numbers.start_index_map) if sizes[axis] < shape[axis]
    ]

    def fits(split: int) -> bool:
        length = math.prod(shape[split:])
        if offsets.size % length or any(axis >= split for _, axis in moving):
            return False
        rows, owners = offsets.reshape(-1, length), slices.reshape(-1, length)
        whole = rows == rows[:, :1] // length * length + np.arange(length)
        return bool(np.all(whole & (owners == owners[:, :1])))

    split = next(filter(fits, range(len(shape) + 1)))
    length = math.prod(shape[split:])
    offsets, slices = offsets.ravel()[::length] // length, slices.ravel()[::length]

    def locate(indices: Any) -> tuple[Any, Any]:
        indices = indices.reshape(-1, indices.shape[-1])[slices].astype(jnp.int32)
        rows, inside = jnp.asarray(offsets), jnp.ones(len(offsets), bool)
        for i, axis in enumerate(numbers.start_index_map):
            start = indices[:, i]
            if mode != lax.GatherScatterMode.PROMISE_IN_BOUNDS:
                start = jnp.clip(start, 0, shape[axis] - sizes[axis])
            if mode == lax.GatherScatterMode.FILL_OR_DROP:
                inside &= start == indices[:, i]
            if (i, axis) in moving:
                rows += start * math.prod(shape[axis + 1 : split])
        return rows, inside

    return Rows((math.prod(shape[:split]), *shape[split:]), *graph.call(locate, indices))


def _gather(graph: Any, out: ShapedArray, x: Value, indices: Value, **params: Any) -> Value:
    numbers, sizes, mode = params["dimension_numbers"], params["slice_sizes"], params["mode"]
    if mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        mode = lax.GatherScatterMode.CLIP  # `x[i]` makes that promise, and XLA clips all the same.
    rows = _rows(graph, x.shape, indices, numbers, sizes, mode)
    shape = (*rows.numbers.shape, *rows.shape[1:])
    read = graph.whole(graph.node("Gather", [x.reshape(rows.shape), rows.numbers], shape, x.dtype))
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        fill = np.array(params["fill_value"], x.dtype)
        (read,) = graph.call(
            lambda inside, read: jnp.where(align(inside, read), read, fill), rows.inside, read
        )
    return read.reshape(out.shape)


def _scatter(
    reduction: str,
    graph: Any,
    out: ShapedArray,
    x: Value,
    indices: Value,
    updates: Value,
    **params: Any,
) -> View:
    numbers = params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = (updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in dropped else next(window) for axis in range(out.ndim)]
    # A scatter writes where the gather with the same five lists of axes reads.
    rows = _rows(
        graph, x.shape, indices, lax.GatherDimensionNumbers(*numbers), sizes, params["mode"]
    )
    x, targets = x.reshape(rows.shape), rows.numbers
    if isinstance(rows.inside, View) or not rows.inside.all():  # A spare row takes the rest.
        x, targets = graph.call(
            lambda x, row, inside: (jnp.concatenate([x, x[:1]]), jnp.where(inside, row, len(x))),
            x,
            *rows[1:],
        )
    dtype = out.dtype if reduction == "none" else wide(out.dtype)
    inputs = [
        cast(graph, x, dtype),
        cast(graph, targets.reshape(-1, 1), np.int64),
        cast(graph, updates.reshape(-1, *rows.shape[1:]), dtype),
    ]
    written = graph.node("ScatterND", inputs, x.shape, dtype, reduction=reduction)
    ids = graph.whole(cast(graph, written, out.dtype)).ids
    return View(ids[: rows.shape[0]].reshape(out.shape), out.dtype)


RULES: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": functools.partial(_scatter, "none"),
    **{f"scatter-{x}": functools.partial(_scatter, x) for x in ("add", "mul", "min", "max")},
}
