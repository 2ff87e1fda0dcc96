"""Gymnasium's `info`, whose entries come and go and change their types, as arrays of one form."""

from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree

NOT_ENTRIES = "action_mask", "final_obs", "final_info"
# Gymnasium's toy-text envs give the integer 1 for this at a reset, and fractions after it.
FRACTIONS = ("prob",)


def narrowed(name: str, value: Any, dtype: np.dtype, fix: str) -> np.ndarray:
    """`value` in `dtype`. Only a float's last digits may be lost."""
    value = np.asarray(value)
    if value.dtype == dtype:
        return value
    held, fits = checks.narrowed(value, dtype)
    if not fits.all():
        raise ValueError(
            f"vector_env's {name} holds {value[~fits][0]}, which {dtype} cannot. {fix}"
        )
    return held


def of_env(info: Mapping[Any, Any], i: int) -> dict[Any, Any]:
    """The entries that one env gave."""
    return {
        name: of_env(entry, i) if isinstance(entry, Mapping) else entry[i]
        for name, entry in info.items()
        if not _is_flag(name, info)
        and (isinstance(entry, Mapping) or np.ndim(entry))
        and (f"_{name}" not in info or info[f"_{name}"][i])
    }


def _is_flag(name: Any, info: Mapping[Any, Any]) -> bool:
    """Whether it says which envs have another entry."""
    return isinstance(name, str) and any(name == f"_{other}" for other in info)


def _as_numbers(entry: Any) -> np.ndarray | None:
    """Gymnasium keeps lists, tuples and NumPy's bools as objects, and None for an env without."""
    if not isinstance(entry, np.ndarray):
        return None
    if entry.dtype == object and entry.ndim == 1:
        try:
            blank = np.zeros_like(next(x for x in entry if x is not None))
            entry = np.array([blank if x is None else x for x in entry])
        except (StopIteration, ValueError):  # None has it, or its lengths differ.
            return None
    return entry if entry.dtype.kind in "biuf" else None


def examples_of(info: Mapping[Any, Any], num_envs: int) -> dict[Any, PyTree]:
    """One env's zeros for each entry that is made of numbers."""
    examples: dict[Any, PyTree] = {}
    for name, entry in info.items():
        if name in NOT_ENTRIES or _is_flag(name, info):
            continue
        if isinstance(entry, Mapping):
            examples |= {name: nested} if (nested := examples_of(entry, num_envs)) else {}
        elif (numbers := _as_numbers(entry)) is not None and numbers.shape[:1] == (num_envs,):
            examples[name] = np.zeros_like(numbers[0], float if name in FRACTIONS else None)
    return examples


def picked(
    info: Mapping[Any, Any], shapes: Mapping[Any, Any], place: str = "info"
) -> dict[Any, Any]:
    """The entries that `shapes` names, with zeros for one that is missing."""
    entries: dict[Any, Any] = {}
    for name, like in shapes.items():
        where = f"{place}[{name!r}]"
        if isinstance(like, Mapping):
            entries[name] = picked(info.get(name, {}), like, where)
        elif name not in info or not np.any(info.get(f"_{name}", True)):
            entries[name] = np.zeros(like.shape, like.dtype)
        elif (
            numbers := _as_numbers(np.asarray(info[name]))
        ) is None or numbers.shape != like.shape:
            raise ValueError(
                f"vector_env's {where} is {info[name]!r}, and not numbers of shape {like.shape}. "
                "Pass info= with an example of each entry to keep."
            )
        else:
            fix = "Pass info= with a wider example of it, such as 0.0, or without it."
            entries[name] = narrowed(where, numbers, like.dtype, fix)
    return entries


def of_transitions(
    info: Mapping[Any, Any], shapes: Mapping[Any, Any], done: np.ndarray, not_of_starts: Set[Any]
) -> PyTree:
    """In same-step mode, where an env ended, its entries are already its next episode's.

    A vector wrapper writes beside `final_info`, and not into it. Its entries are among those that
    the envs beneath it do not give at a start.
    """
    entries = picked(info, shapes)
    if "final_info" not in info:
        return entries
    finals = picked(info["final_info"], shapes, "info['final_info']")

    def merged(name: Any) -> PyTree:
        is_final = done
        if name in not_of_starts:
            is_final = done & info["final_info"].get(f"_{name}", name in info["final_info"])
        return jax.tree.map(
            lambda final, x: np.where(is_final.reshape(-1, *[1] * (x.ndim - 1)), final, x),
            finals[name],
            entries[name],
        )

    return {name: merged(name) for name in entries}
