"""Reads and writes at indices that are only known when the graph runs.

Both see the array as rows, as long as the slices allow, so that a ring moves whole frames.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxframes.base.trees import align
from jaxframes.deploy.onnx.casts import summands, total
from jaxframes.deploy.onnx.dtypes import held, is_float, ordered
from jaxframes.deploy.onnx.graph import Value, View


class Rows(NamedTuple):
    shape: tuple[int, ...]  # Of the array, as rows.
    numbers: Value  # The row for each part of the slices.
    inside: Value  # Whether that slice lies within the array.


def _rows(
    graph: Any,
    shape: Sequence[int],
    indices: Value,
    numbers: Any,
    sizes: Sequence[int],
    clips: bool,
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
        indices = indices.reshape(-1, indices.shape[-1])[slices]
        rows, inside = jnp.asarray(offsets), jnp.ones(len(offsets), bool)
        for i, axis in enumerate(numbers.start_index_map):
            last = min(shape[axis] - sizes[axis], np.iinfo(indices.dtype).max)
            start = jnp.clip(indices[:, i], 0, last)
            if not clips:
                inside &= start == indices[:, i]
            if (i, axis) in moving:
                rows += start.astype(jnp.int32) * math.prod(shape[axis + 1 : split])
        return rows, inside

    return Rows((math.prod(shape[:split]), *shape[split:]), *graph.call(locate, indices))


def _gather(graph: Any, out: ShapedArray, x: Value, indices: Value, **params: Any) -> Value:
    numbers, sizes, mode = params["dimension_numbers"], params["slice_sizes"], params["mode"]
    # `x[i]` promises to stay within bounds, and XLA clips all the same.
    clips = mode != lax.GatherScatterMode.FILL_OR_DROP
    rows = _rows(graph, x.shape, indices, numbers, sizes, clips)
    shape = (*rows.numbers.shape, *rows.shape[1:])
    made = graph.node("Gather", [x.reshape(rows.shape), rows.numbers], shape, held(x.dtype))
    read = graph.whole(made, x.dtype)
    if not clips:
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
) -> Value:
    numbers = params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = (updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in dropped else next(window) for axis in range(out.ndim)]
    # A scatter writes where the gather with the same five lists of axes reads.
    clips = params["mode"] == lax.GatherScatterMode.CLIP
    rows = _rows(graph, x.shape, indices, lax.GatherDimensionNumbers(*numbers), sizes, clips)
    x, updates = x.reshape(rows.shape), updates.reshape(-1, *rows.shape[1:])
    targets = rows.numbers
    if isinstance(rows.inside, View) or not rows.inside.all():
        x, targets = graph.call(_with_spare_rows, x, updates, *rows[1:])
    may_collide = math.prod(indices.shape[:-1]) > 1 and not params["unique_indices"]
    if reduction != "set":
        written = _combined(reduction, graph, x, targets, updates)
    elif may_collide:
        (written,) = graph.call(_last_write_wins, x, targets, updates)
    else:
        inputs = [x, graph.cast(targets.reshape(-1, 1), np.int64), updates]
        written = graph.spread(graph.node("ScatterND", inputs, x.shape, held(x.dtype)), x)
    return graph.value(graph.ids(written)[: rows.shape[0]].reshape(out.shape), out.dtype)


def _with_spare_rows(x: Any, updates: Any, rows: Any, inside: Any) -> tuple[Any, Any]:
    """Each update that falls outside goes to a row of its own, past the end."""
    spare = np.arange(len(x), len(x) + len(rows), dtype=np.int32)
    return jnp.concatenate([x, updates]), jnp.where(inside, rows, spare)


def _last_write_wins(x: jax.Array, targets: jax.Array, updates: jax.Array) -> jax.Array:
    """As on JAX's CPU. ONNX forbids two writes to one place."""
    sources = jnp.arange(len(x) + len(updates), dtype=jnp.int32)
    latest = sources[: len(x)].at[targets].max(sources[len(x) :], mode="clip")
    return jnp.concatenate([x, updates]).take(latest, 0, mode="clip")


def _combined(reduction: str, graph: Any, x: Value, targets: Value, updates: Value) -> Value:
    def one_by_one(x: jax.Array, targets: jax.Array, updates: jax.Array) -> jax.Array:
        for i in range(len(targets)):
            x = x.at[targets[i]].set(x[targets[i]] * updates[i])
        return x

    def with_nan(x: jax.Array, targets: jax.Array, updates: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(x).at[targets].max(jnp.isnan(updates), mode="clip"), np.nan, y)

    if reduction == "mul" and not is_float(x.dtype):  # Even 64 bits could overflow.
        return graph.call(one_by_one, x, targets, updates)[0]
    is_extreme = reduction in ("min", "max")
    old, new = (
        graph.cast(one, ordered(x.dtype)) if is_extreme else summands(graph, one, x.dtype)
        for one in (x, updates)
    )
    places = np.broadcast_to(align(graph.ids(targets), graph.ids(updates)), updates.shape)
    inputs = [old, View(places, targets.dtype), new]
    made = graph.node("ScatterElements", inputs, x.shape, old.dtype, reduction=reduction)
    if not is_extreme:
        return total(graph, made, x)
    y = graph.spread(graph.cast(made, held(x.dtype)), x)
    return graph.call(with_nan, x, targets, updates, y)[0] if is_float(x.dtype) else y


RULES: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": functools.partial(_scatter, "set"),
    **{f"scatter-{x}": functools.partial(_scatter, x) for x in ("add", "mul", "min", "max")},
    "transpose": lambda graph, _, x, permutation: graph.transposed(x, permutation),
}
