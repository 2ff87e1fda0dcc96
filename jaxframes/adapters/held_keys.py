"""Makes a backend that keeps its random key in its state draw from the key of each step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.keys import HELD_SALT, key_like
from jaxframes.base.trees import PyTree, is_key
from jaxframes.internals.dataflow import RAW_KEY, KeyData, opaque


class HeldKeys(NamedTuple):
    """The keys in a backend's state that its step splits. One that it keeps may seed a level."""

    places: tuple[int, ...] = ()  # Among the state's leaves.
    needs_own: bool = False  # Whether the step also draws from the key that it is given.

    @classmethod
    def found_in(cls, probe: KeyData) -> "HeldKeys":
        """`probe` traced a start, `marked` of its state, and a step that gave the "state"."""
        places = tuple(
            int(i)
            for (i,), start in probe.at("held").items()
            if (is_key(probe.shapes["state"][i]) or RAW_KEY in start.reads)
            and (new := probe.flows["state", i]).copies != {("held", i)}
            and ("held", i) in new.reads
        )
        return cls(places, ("given", "step") in probe.reads())

    def replaced(self, state: PyTree, key: jax.Array) -> PyTree:
        """A copy of `state`, whose only key is then `key`, or whose keys all follow from it."""
        leaves, structure = jax.tree.flatten(state)
        for i in self.places:
            is_alone = len(self.places) == 1 and not self.needs_own
            own = key if is_alone else jax.random.fold_in(key, HELD_SALT - i)
            leaves[i] = key_like(leaves[i], own)
        return structure.unflatten(leaves)


def marked(state: PyTree) -> PyTree:
    """The state, in which a dataflow sees each leaf that could be a key as the source "held"."""
    leaves, structure = jax.tree.flatten(state)
    held = {i: x for i, x in enumerate(leaves) if is_key(x) or _could_be_legacy(x)}
    held = opaque("held", held, held)
    return structure.unflatten(held.get(i, leaf) for i, leaf in enumerate(leaves))


def _could_be_legacy(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) == jnp.uint32 and leaf.shape[-1:] in ((2,), (4,))
