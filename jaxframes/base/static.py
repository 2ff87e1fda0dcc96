"""Carries values that are not arrays through `jit`, which compiles again when they change."""

import dataclasses
import functools
import hashlib
import types
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.base.trees import key_bits
from jaxframes.internals.tracers import Tracer

# Objects nested deeper than this inside a value are compared by identity alone.
MAX_DEPTH = 16
OPAQUE = type, types.ModuleType, types.FunctionType, Tracer
NO_CACHE = {"_programs": None}


def fingerprint(value: Any, depth: int = 0) -> Hashable:
    """A hashable snapshot of `value`, equal for values that would trace to the same program.

    It takes in the attributes of mutable objects, so that changing one gives a new program.
    Functions and classes compare by identity.
    """
    visited: dict[int, tuple[int, Any]] = {}  # Holds each object, so that no id is reused.

    def snapshot(value: Any, depth: int) -> Any:
        inner = functools.partial(snapshot, depth=depth)
        if isinstance(value, Mapping):
            return type(value), tuple((key, inner(_entry(value, key))) for key in value)
        if isinstance(value, list | tuple | deque | bytearray):
            return type(value), tuple(map(inner, value))
        if isinstance(value, set):
            return frozenset(map(inner, value))
        if isinstance(value, functools.partial):
            return inner((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return value.__func__, inner(value.__self__)
        if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, Tracer):
            bits = np.asarray(key_bits(value))
            return bits.dtype, bits.shape, hashlib.sha1(bits.tobytes()).digest()

        hashable, is_record = _is_hashable(value), dataclasses.is_dataclass(value)
        identity = value if hashable else id(value)
        # A class that defines its own hash has said what makes two instances equal.
        is_value = hashable and type(value).__hash__ is not object.__hash__ and not is_record
        if is_value or isinstance(value, OPAQUE) or depth == MAX_DEPTH:
            return type(value), identity
        if id(value) in visited:
            return "visited", visited[id(value)][0]
        visited[id(value)] = len(visited), value
        is_module = hasattr(type(value), "leaf_fields")  # Its state leaves out what it has cached.
        state = value.__getstate__() | NO_CACHE if is_module else object.__getstate__(value)
        return type(value), None if is_record else identity, snapshot(state, depth + 1)

    return snapshot(value, depth)


def _entry(mapping: Mapping[Any, Any], key: Any) -> Any:
    try:
        return mapping[key]
    except Exception as error:  # A config may have an unset entry that nothing needs.
        return type(error)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@jax.tree_util.register_static
class Static:
    """Carries any value through jit as tree structure, and compares by `key`."""

    def __init__(self, value: Any, key: Hashable = None) -> None:
        self.value = value
        self.key = fingerprint(value) if key is None else key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key

    def __repr__(self) -> str:
        return repr(self.value)
