"""Reads the fields of recorded episodes: arrays, flags and infos."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.base import stored
from jaxframes.base.trees import PyTree, leaf_name
from jaxframes.data.episodes import EPISODE_FIELDS

MASKS = "action_mask", "final_action_mask"


def read(name: str, value: Any, spec: PyTree = None, *, copy: bool) -> PyTree:
    """NumPy arrays with a leading axis. `name` is what errors call the field."""
    arrays = stored.read(name, value, may_round=spec is not None)
    for path, x in ((at, x) for at, x in jax.tree.leaves_with_path(arrays) if not x.ndim):
        raise ValueError(
            f"{leaf_name(name, path)} are the one value {x}. Give an array, with one for each step."
        )
    return jax.tree.map(np.array if copy else np.asarray, arrays)


def read_steps(owner: str, given: Mapping[str, Any], spec: PyTree, *, copy: bool) -> dict[str, Any]:
    """The actions, the rewards or None, and both flags, which by default are false."""
    fields = {"actions": read(f"{owner}actions", given.get("actions"), spec, copy=copy)}
    if not (size := len(next(iter(jax.tree.leaves(fields)), ()))):
        raise ValueError(f"{owner}actions are of no steps. Pass at least one.")
    for name in EPISODE_FIELDS[2:]:
        x = read(owner + name, given.get(name), copy=copy)
        x = x[:, 0] if getattr(x, "shape", ())[1:] == (1,) else x  # Files keep these as columns.
        fields[name] = x if name == "rewards" else _as_flags(owner + name, x, size)
    return fields


def read_infos(name: str, infos: Any, *, copy: bool) -> dict[Any, PyTree]:
    """The entries that are numbers. In a list of steps, one that a step lacks is zero there."""
    if isinstance(infos, list | tuple) and all(isinstance(step, Mapping) for step in infos):
        names = dict.fromkeys(entry for step in infos for entry in step)
        infos = {entry: [step.get(entry) for step in infos] for entry in names}
    parts = {} if infos is None else dict(stored.columns_of(infos)) or stored.opened(name, infos)
    if not isinstance(parts, Mapping):
        raise TypeError(f"{name} is a {type(infos).__name__}. Pass a dict of arrays along time.")
    entries: dict[Any, PyTree] = {}
    for entry, value in parts.items():
        place = f"{name}[{entry!r}]"
        steps = value if isinstance(value, list) else [value]
        example = next((step for step in steps if step is not None), None)
        if entry in MASKS:
            entries[entry] = read(place, value, copy=copy)
        elif hasattr(example, "keys") and not hasattr(example, "shape"):
            value = [step or {} for step in steps] if steps is value else value
            entries |= {entry: nested} if (nested := read_infos(place, value, copy=copy)) else {}
        elif example is not None:
            with contextlib.suppress(stored.NoNumbersError):
                if steps is value and any(step is None for step in steps):
                    blank = np.zeros_like(stored.read(place, [example])[0])
                    value = [blank if step is None else step for step in steps]
                entries[entry] = read(place, value, copy=copy)
    return entries


def _as_flags(name: str, flags: Any, size: int) -> np.ndarray:
    flags = np.zeros(size, bool) if flags is None else flags
    if getattr(flags, "ndim", None) != 1:
        raise ValueError(f"{name} are {flags}. Give one 0 or 1 for each step.")
    if (is_odd := (flags != 0) & (flags != 1)).any():
        row = is_odd.argmax()
        raise ValueError(f"{name} are {flags[row]} in row {row}. Give one 0 or 1 for each step.")
    return flags != 0


def with_parts(arrays: PyTree, spec: PyTree) -> PyTree:
    """A list of tuples of numbers was read as one array. A spec that is a tuple parts it again."""
    if isinstance(arrays, Mapping):
        specs = spec if isinstance(spec, Mapping) else {}
        return {name: with_parts(x, specs.get(name)) for name, x in arrays.items()}
    if isinstance(spec, tuple) and getattr(arrays, "shape", ())[1:2] == (len(spec),):
        parts = [with_parts(arrays[:, i], part) for i, part in enumerate(spec)]
        return jax.tree.structure(spec, lambda node: node is not spec).unflatten(parts)
    return arrays
