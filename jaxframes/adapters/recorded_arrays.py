"""Reads one field of recorded data as NumPy arrays along time, whatever held it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.base.trees import PyTree, leaf_name

JPEG = b"\xff\xd8\xff"
MASKS = "action_mask", "final_action_mask"


def read(name: str, value: Any, *, copy: bool) -> PyTree:
    """Arrays of numbers with a leading axis. `name` is what errors call the field."""
    try:
        arrays = _along_time(value)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{name} differ from step to step. Give all the same entries and shapes."
        ) from error
    return jax.tree.map_with_path(lambda at, x: _checked(leaf_name(name, at), x, copy), arrays)


def read_infos(name: str, infos: Any, *, copy: bool) -> dict[Any, PyTree]:
    """The entries that are numbers. In a list of steps, one that a step lacks is zero there."""
    if isinstance(infos, list | tuple) and all(isinstance(step, Mapping) for step in infos):
        names = dict.fromkeys(entry for step in infos for entry in step)
        infos = {entry: [step.get(entry) for step in infos] for entry in names}
    elif getattr(getattr(infos, "dtype", None), "names", None):
        infos = _along_time(infos)
    if not isinstance(infos, Mapping):
        raise TypeError(f"{name} is a {type(infos).__name__}. Pass a dict of arrays along time.")
    entries: dict[Any, PyTree] = {}
    for entry, value in infos.items():
        place = f"{name}[{entry!r}]"
        steps = value if isinstance(value, list) else [value]
        example = next((step for step in steps if step is not None), None)
        if isinstance(example, Mapping) and entry not in MASKS:
            value = [step or {} for step in steps] if steps is value else value
            entries |= {entry: nested} if (nested := read_infos(place, value, copy=copy)) else {}
        elif entry in MASKS or _holds_numbers(example):
            if steps is value and entry not in MASKS:
                value = [np.zeros_like(example) if step is None else step for step in steps]
            entries[entry] = read(place, value, copy=copy)
    return entries


def read_flags(name: str, value: Any) -> np.ndarray:
    flags = read(name, value, copy=False)
    flags = flags[:, 0] if getattr(flags, "shape", ())[1:] == (1,) else flags
    if getattr(flags, "ndim", None) != 1:
        raise ValueError(f"{name} are {flags}. Give one 0 or 1 for each step.")
    if (is_odd := (flags != 0) & (flags != 1)).any():
        row = is_odd.argmax()
        raise ValueError(f"{name} are {flags[row]} in row {row}. Give one 0 or 1 for each step.")
    return flags != 0


def with_parts(arrays: PyTree, spec: PyTree) -> PyTree:
    """A list of tuples of numbers was read as one array. A spec that is a tuple parts it again."""
    if isinstance(arrays, dict) and isinstance(spec, Mapping):
        return {name: with_parts(x, spec.get(name)) for name, x in arrays.items()}
    if isinstance(spec, tuple) and getattr(arrays, "shape", ())[1:2] == (len(spec),):
        parts = [with_parts(arrays[:, i], part) for i, part in enumerate(spec)]
        return jax.tree.structure(spec, lambda node: node is not spec).unflatten(parts)
    return arrays


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_holds_numbers, value))
    dtype = getattr(value, "dtype", None)
    if dtype is None:
        return isinstance(value, int | float)
    return getattr(dtype, "kind", "f") in "biufV"  # PyTorch's have no kind.


def _along_time(value: Any) -> PyTree:
    if isinstance(value, Mapping):  # Also a group of h5py's.
        return {name: _along_time(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple) and value and all(map(np.isscalar, value)):
        return np.array(value)
    if isinstance(value, list) and value:  # One for each step.
        first = value[0]
        if isinstance(first, Mapping):
            names = dict.fromkeys(name for step in value for name in step)
            return {name: _along_time([step[name] for step in value]) for name in names}
        if isinstance(first, list) or (type(first) is tuple and all(map(np.isscalar, first))):
            return np.array(value)
        stack = np.ma.stack if any(map(np.ma.isMaskedArray, value)) else np.array
        return jax.tree.map(lambda *steps: _along_time(stack(steps)), *value)
    if not (isinstance(value, list) or jax.tree_util.all_leaves([value])):
        return jax.tree.map(_along_time, value, is_leaf=lambda node: node is not value)
    array = np.asanyarray(value)
    if array.dtype.names:
        return {name: _along_time(array[name]) for name in array.dtype.names}
    # A column of pandas or Arrow holds an array for each step.
    is_nested = array.dtype == object and array.ndim == 1 and not _is_jpeg(array)
    if is_nested and len(array) and isinstance(array[0], np.ndarray | list | Mapping):
        return _along_time(list(array))
    return array


def _is_jpeg(x: np.ndarray) -> bool:
    def starts_so(row: Any) -> bool:
        is_bytes = isinstance(row, bytes) or (np.ndim(row) == 1 and row.dtype == np.uint8)
        return is_bytes and len(row) > 100 and bytes(row[:3]) == JPEG

    is_encoded = (x.dtype, x.ndim) in ((np.uint8, 2), (object, 1)) and len(x) > 0
    return is_encoded and isinstance(x[0], bytes | np.ndarray) and all(map(starts_so, x[:8]))


def _checked(name: str, x: np.ndarray, copy: bool) -> np.ndarray:
    if _is_jpeg(x):
        raise ValueError(
            f"{name} hold JPEG files, as Minari stores images. Pass minari.load_dataset(...), "
            "which decodes them, or decode them yourself."
        )
    if x.dtype.kind not in "biufV":
        raise ValueError(f"{name} hold {x.dtype}, not numbers. Encode them, or leave them out.")
    if not x.ndim:
        raise ValueError(f"{name} are the one value {x}. Give an array, with one for each step.")
    if np.ma.is_masked(x):
        row = np.ma.getmaskarray(x).reshape(len(x), -1).any(axis=1).argmax()
        raise ValueError(f"{name} have a masked value in row {row}. Fill it, or drop its episode.")
    return np.array(x) if copy else np.asarray(x)
