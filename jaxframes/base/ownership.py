"""Tells a library's code from a user's, which may read settings that change between runs."""

import gc
import sys
import types
from typing import Any

import jax
import numpy as np

LIBRARIES = {"jaxframes", "jax", "jaxlib", "numpy", "ml_dtypes", "flax", *sys.stdlib_module_names}
LIBRARIES |= {"gymnax", "craftax", "jaxmarl", "jumanji", "navix", "pgx", "xminigrid"}
LIBRARIES |= {"brax", "mujoco", "mujoco_playground", "ml_collections"}


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def holds_users_code(value: object) -> bool:
    """Whether `value` refers, at any depth, to a class or a function from outside `LIBRARIES`."""
    seen: dict[int, object] = {}
    pending: list[Any] = [value]
    while pending:
        if id(item := pending.pop()) in seen or isinstance(item, jax.Array | np.dtype):
            continue
        seen[id(item)], owner = item, type(item).__module__
        if isinstance(item, type | types.ModuleType):
            owner = item.__module__ if isinstance(item, type) else item.__name__
        elif isinstance(item, types.FunctionType):  # Not `__module__`, which decorators copy.
            owner = item.__globals__.get("__name__", "")
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        elif isinstance(item, jax.tree_util.PyTreeDef):
            pending += [item.node_data(), item.children()]
        elif not getattr(type(item), "is_cache", False):
            pending += gc.get_referents(item)
        if owner.partition(".")[0] not in LIBRARIES:
            return True
    return False
