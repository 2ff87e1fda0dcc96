"""Keeps a controller's rings oldest first, so that their counters are constants.

For one env, shifting frames costs less than the arithmetic on a cursor: onnxruntime spends as long
on adding two integers as on copying a stack.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, Tree, map_nodes
from jaxframes.data.stacked_leaves import storage_parts
from jaxframes.pipe.layer import Layer
from jaxframes.streams.ring import Ring
from jaxframes.streams.window import Window, padding_value


def _size(ring: Ring) -> int:
    return jax.tree.leaves(ring.frames)[0].shape[ring.cursor.ndim]


def oldest_first(states: Tree) -> Tree:
    """The same states, with each ring turned until its newest frame is its last."""

    def turned(ring: Ring) -> Ring:
        if ring.cursor.ndim:  # A group's.
            return jax.vmap(turned)(ring)
        frames = ring.back(jnp.arange(ring.size, dtype=jnp.int32)[::-1])
        return Ring(frames, jnp.full_like(ring.cursor, ring.size - 1), ring.age)

    return map_nodes(turned, states, Ring)


def with_known_counters(layers: Sequence[Layer], states: list[PyTree]) -> list[PyTree]:
    """`states`, which are `oldest_first`, with constants for the counters that need no storing."""
    # A start fills a ring with its first frame, which is all that such a window needs its age for.
    filled = {
        id(part.ring)
        for layer, state in zip(layers, states, strict=True)
        if state is not None
        for part in storage_parts(layer, state)
        if isinstance(part.stream, Window) and padding_value(part.stream.padding) is None
    }

    def known(ring: Ring) -> Ring:
        last = jnp.full_like(ring.cursor, _size(ring) - 1)
        return Ring(ring.frames, last, last if id(ring) in filled else ring.age)

    return map_nodes(known, states, Ring)
