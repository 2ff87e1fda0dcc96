"""Migrates the frames of version 0.1.0: a small ring is a queue, and a rollout's are numbered."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import PyTree, align
from jaxframes.data.compact import row_numbers
from jaxframes.streams.ring import History, Queue, Ring, suits_a_queue


def ring_or_queue(frames: PyTree, cursor: Any, age: Any) -> History:
    """What a pickled `Ring` of these fields now is."""
    shapes = [x.shape[cursor.ndim :] for x in jax.tree.leaves(frames)]
    if not suits_a_queue(shapes[0][0], sum(math.prod(shape[1:]) for shape in shapes)):
        return Ring(frames, cursor, age)
    return Queue(jax.tree.map(lambda x: _as_queue(x, cursor, age), frames), age)


def with_queues(leaves: dict[str, Any], expected: Collection[str]) -> dict[str, Any]:
    """Leaves by dotted path, with a queue in the place of each ring where one is `expected`."""
    migrated = dict(leaves)
    for name in leaves:
        for field in re.finditer(r"(?<![^.])frames(?![^.])", name):
            ring = name[: field.start()]
            values, counters = f"{ring}values{name[field.end() :]}", (f"{ring}cursor", f"{ring}age")
            if values in expected and values not in leaves and leaves.keys() >= set(counters):
                migrated[values] = _as_queue(migrated.pop(name), *map(leaves.get, counters))
                migrated.pop(counters[0], None)
    return migrated


def with_row_numbers(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """A compact rollout's frames lie as they were recorded."""
    found = (re.fullmatch(r"(.*)order\.(\d+)", name) for name in expected.keys() - leaves.keys())
    return leaves | {
        x[0]: row_numbers(int(x[2]), leaves[f"{x[1]}age"].shape)
        for x in found
        if x and f"{x[1]}age" in leaves
    }


def _as_queue(frames: Any, cursor: Any, age: Any) -> Any:
    """Oldest first, with the episode's first frame in the slots that lay before it."""
    xp, axis = jnp if isinstance(frames, jax.Array) else np, cursor.ndim
    size = frames.shape[axis]
    lags = np.arange(size, dtype=np.int32)[::-1].reshape(*(1,) * axis, size)
    slots = (cursor[..., None] - xp.minimum(lags, age[..., None])) % size
    return xp.take_along_axis(frames, align(slots, frames), axis)
