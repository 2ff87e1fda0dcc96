"""Reads stored data as arrays along time, whichever library holds it."""

import contextlib
import re
import reprlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import PyTree, leaf_name
from jaxframes.internals.tracers import is_traced

NUMBERS = "biufV"  # Kinds of dtype. The last is bfloat16's, and a record's.
JPEG = b"\xff\xd8\xff"


class NoNumbersError(ValueError):
    """No row of an array is a number."""


def read(name: str, value: Any, *, lazily: bool = False, may_round: bool = False) -> PyTree:
    """Arrays of numbers. A list holds the steps, and a dict or a tuple the parts of each.

    JAX's arrays stay as they are, and `lazily` so do those on disk, such as h5py's and zarr's.
    Unless it `may_round`, an integer among floats must be one that JAX's floats hold.
    """
    dtype = getattr(value, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in NUMBERS and not dtype.names
    if lazily and is_plain and not (isinstance(value, np.ndarray) or hasattr(value, "iloc")):
        return value
    if columns := [read(f"{name}[{x!r}]", column) for x, column in columns_of(value)]:
        return _stacked(name, columns, may_round, "column").swapaxes(0, 1)
    if jax.tree_util.all_leaves([whole := opened(name, value, may_round)]):
        return whole
    return jax.tree.map_with_path(
        lambda at, x: read(leaf_name(name, at), x, lazily=lazily, may_round=may_round),
        whole,
        is_leaf=lambda node: node is not whole,
    )


def columns_of(value: Any) -> list[tuple[Any, Any]]:
    """The names and columns of a table of Arrow's or pandas', and none for anything else."""
    if hasattr(value, "itercolumns"):
        return list(zip(value.column_names, value.columns, strict=True))
    return list(value.items()) if hasattr(value, "iloc") and value.ndim == 2 else []


def opened(name: str, value: Any, may_round: bool = False) -> PyTree:
    """`value` as one array of numbers, or as a pytree of parts that are still to be read."""
    if isinstance(value, list) or _is_vector(value):
        value = np.fromiter(value, object)
    if isinstance(value, jax.Array) or not jax.tree_util.all_leaves([value]):
        return value
    if hasattr(value, "keys") and not hasattr(value, "shape"):  # A group of h5py's or zarr's.
        return {entry: value[entry] for entry in value}
    if names := getattr(getattr(value, "type", None), "names", None):  # A struct of Arrow's.
        return dict(zip(names, value.flatten(), strict=True))
    if _is_jpeg(x := converted(value)):
        raise ValueError(
            f"{name} hold JPEG files, as Minari stores images. Pass minari.load_dataset(...), "
            "which decodes them, or decode them yourself."
        )
    if x.dtype.names:
        return {entry: x[entry] for entry in x.dtype.names}
    if np.ma.is_masked(x):
        return _stacked(name, list(x), may_round)
    if x.dtype.kind in NUMBERS:
        return np.asarray(x)
    steps = list(np.atleast_1d(x))
    return _by_part(name, steps) if _has_parts(*steps[:1]) else _stacked(name, steps, may_round)


def converted(value: Any) -> np.ndarray:
    """One array, by its own library's conversion. What that calls missing is None, and not NaN."""
    if hasattr(value, "detach"):  # PyTorch converts no bfloat16.
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)
    if hasattr(value, "iloc") and value.isna().to_numpy().any():
        return value.to_numpy(object, na_value=None)
    return _from_arrow(value) if hasattr(value, "get_total_buffer_size") else np.asanyarray(value)


def _from_arrow(column: Any) -> np.ndarray:
    from pyarrow import compute

    kind, shape = column.type, list[int]()
    flat = column.cast(getattr(kind, "storage_type", kind))
    while hasattr(flat.type, "value_field") and not flat.null_count:
        if len(sizes := compute.list_value_length(flat).unique()) != 1:
            break
        flat, shape = compute.list_flatten(flat), [*shape, sizes[0].as_py()]
    if flat.null_count or flat.type.num_fields:
        return np.fromiter(column.to_pylist(), object)
    is_tensor = hasattr(kind, "permutation")  # It is stored flat.
    return np.asarray(flat).reshape(len(column), *(kind.shape if is_tensor else shape))


def _is_vector(value: Any) -> bool:
    return type(value) is tuple and bool(value) and all(map(np.isscalar, value))


def _has_parts(step: Any = None) -> bool:
    is_one = step is None or isinstance(step, list) or _is_vector(step)
    return isinstance(step, Mapping) or not (is_one or jax.tree_util.all_leaves([step]))


def _by_part(name: str, steps: list[Any]) -> PyTree:
    """Steps with parts, as parts with steps."""
    steps = [dict(x) if isinstance(x, Mapping) else x for x in steps]
    flat = [jax.tree.flatten(x, lambda node, x=x: node is not x) for x in steps]
    for row in (i for i, (_, form) in enumerate(flat) if form != flat[0][1]):
        raise ValueError(
            f"{name} differ from step to step: row {row} has {flat[row][1]}, and row 0 has "
            f"{flat[0][1]}. Give all the same entries."
        )
    return flat[0][1].unflatten(map(list, zip(*(parts for parts, _ in flat), strict=True)))


def _stacked(name: str, rows: list[Any], may_round: bool, row: str = "row") -> Any:
    if is_traced(rows):
        return jnp.asarray(rows)
    x = np.array(None)
    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # Each row is then read apart.
        x = x if any(map(np.ma.isMaskedArray, rows)) else np.array(rows)
    if x.dtype.kind not in NUMBERS:
        x = np.array(rows := _checked_rows(name, rows, row))
    if x.dtype == np.float64 and not may_round and (is_large := abs(x) > 2**24).any():
        large, held = np.array(rows, object)[is_large], jax.dtypes.canonicalize_dtype(float).type
        for whole in (y for y in large if isinstance(y, Integral) and float(held(y)) != int(y)):
            raise ValueError(
                f"{name} hold the integer {whole} among floats, which would round it. Give the "
                "integers an entry of their own, in a dict."
            )
    return opened(name, x)


def _checked_rows(name: str, rows: list[Any], row: str) -> list[Any]:
    arrays = list(map(_as_numbers, rows))
    if bad := [i for i, x in enumerate(arrays) if x is None]:
        # One word in a CSV file turns its whole column into text.
        i = next((i for i in bad if not re.fullmatch(r"[-+.\deE]+", str(rows[i]))), bad[0])
        raise (NoNumbersError if len(bad) == len(rows) else ValueError)(
            f"{name} hold {reprlib.repr(rows[i])} in row {i}, and not numbers of one shape. Fill "
            "in what is missing, pad what is ragged, and encode text or leave it out."
        )
    for i in (i for i, x in enumerate(arrays) if np.shape(x) != np.shape(arrays[0])):
        raise ValueError(
            f"{name} differ from {row} to {row}: {row} {i} has the shape {np.shape(arrays[i])}, "
            f"and the first {np.shape(arrays[0])}. Pad them, or pass a dict if they are not steps."
        )
    return arrays


def _as_numbers(row: Any) -> Any:
    """One row as an array of numbers, or None."""
    with contextlib.suppress(ValueError):
        x = np.fromiter(row, object) if isinstance(row, list | tuple) else converted(row)
        x = np.array(list(map(_as_numbers, x))) if x.dtype == object and x.ndim else x
        return x if x.dtype.kind in NUMBERS and not np.ma.is_masked(x) else None


def _is_jpeg(x: np.ndarray) -> bool:
    rows = x[:8] if (x.dtype, x.ndim) in ((np.uint8, 2), (object, 1)) else ()
    files = [y for y in rows if getattr(y, "dtype", None) == np.uint8 and len(y.shape) == 1]
    return bool(files) and all(len(y) > 100 and bytes(y[:3]) == JPEG for y in files)


def require_resolved(name: str, xs: PyTree, num_axes: int = 1, time_axis: int = 0) -> None:
    """Raises for 64-bit floats whose changes along time are lost in the 32 bits that JAX has."""
    for path, x in jax.tree.leaves_with_path(xs):
        if x.dtype != np.float64 or jax.dtypes.canonicalize_dtype(float) == np.float64:
            continue
        lead = tuple(range(num_axes))
        x = x[..., (abs(x) > 100).any(lead)]  # Rounding moves smaller ones by under 1e-5.
        with np.errstate(all="ignore"):
            changes, errors = (abs(np.diff(y, axis=time_axis)) for y in (x, x - x.astype("f")))
        moves = changes > 1e-4  # Less may be the noise of whatever computed them.
        if (is_lost := 2 * (moves & (10 * errors > changes)).sum(lead) > moves.sum(lead)).any():
            raise ValueError(
                f"{leaf_name(name, path)} has float64 values near {x[..., is_lost].flat[0]:.3g}, "
                "whose changes float32 would round away. Subtract an offset first, or turn on "
                "jax_enable_x64."
            )
