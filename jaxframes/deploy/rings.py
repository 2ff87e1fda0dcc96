"""Keeps a controller's rings oldest first, so that their counters are constants.

For one env, shifting frames costs less than the arithmetic on a cursor: onnxruntime spends as long
on adding two integers as on copying a stack.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, Tree, map_nodes, nodes
from jaxframes.data.stacked_leaves import storage_parts
from jaxframes.pipe.layer import Layer
from jaxframes.streams.ring import History, Ring, frames_back, size_of
from jaxframes.streams.window import Window, padding_value


def oldest_first(states: Tree) -> Tree:
    """The same states, with each ring turned until its newest frame is its last."""

    def turned(ring: Ring) -> Ring:
        if ring.cursor.ndim:  # A group's.
            return jax.vmap(turned)(ring)
        frames = frames_back(ring, jnp.arange(size_of(ring), dtype=jnp.int32)[::-1])
        return Ring(frames, jnp.full_like(ring.cursor, size_of(ring) - 1), ring.age)

    return map_nodes(turned, states, Ring)


def _filled(layers: Sequence[Layer], states: list[PyTree]) -> set[int]:
    """The ids of the rings that need no age, since a start fills them with their padding."""
    return {
        id(part.ring)
        for layer, state in zip(layers, states, strict=True)
        if state is not None
        for part in storage_parts(layer, state)
        if isinstance(part.stream, Window) and padding_value(part.stream.padding) is None
    }


def with_ages(layers: Sequence[Layer], states: list[PyTree], kept: Tree) -> Tree:
    """A flag for each leaf of `states`, in which all other rings keep their age with their frames.

    A controller's state is then packed alike whether a ring is circular or a queue.
    """
    filled, rings = _filled(layers, states), iter(nodes(states, History))

    def with_age(flags: Any) -> History:
        return flags._replace(age=id(next(rings)) not in filled and any(jax.tree.leaves(flags)))

    return map_nodes(with_age, kept, History)


def with_known_counters(layers: Sequence[Layer], states: list[PyTree]) -> list[PyTree]:
    """`states`, which are `oldest_first`, with constants for the counters that need no storing."""
    filled = _filled(layers, states)

    def known(history: History) -> History:
        last = jnp.full_like(history.age, size_of(history) - 1)
        aged = history._replace(age=last) if id(history) in filled else history
        return aged._replace(cursor=last) if isinstance(aged, Ring) else aged

    return map_nodes(known, states, History)
