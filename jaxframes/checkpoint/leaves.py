"""The arrays of a saved tree, by name, and the checksum over them."""

import json
import zlib
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from jaxframes.base.trees import PyTree, leaf_name, path_name

Leaves = dict[str, Any]
Header = dict[str, Any]


def name_of(path: KeyPath) -> str:
    return path_name(path) or "state"


def by_name(argument: str, tree: PyTree) -> Leaves:
    """Each leaf that is not empty, by its dotted path."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
        if not is_array and not _holds_numbers(leaf):
            raise TypeError(
                f"{leaf_name(argument, path)} is {leaf!r}, but a checkpoint holds only arrays and "
                "numbers of up to 64 bits. Leave it out of the tree: for an Equinox network, save "
                "eqx.filter(network, eqx.is_array), and eqx.combine what you restore."
            )
        if (name := name_of(path)) in leaves:
            raise ValueError(
                f"{argument} has two leaves at {name!r}, and one would be lost. Rename the entry "
                "that has a dot in its name."
            )
        leaves[name] = leaf
    return {name: leaf for name, leaf in leaves.items() if getattr(leaf, "size", 1)}


def _holds_numbers(leaf: object) -> bool:
    if not isinstance(leaf, int | float | complex | np.ndarray | np.generic):
        return False
    return any(jax.dtypes.issubdtype(np.asarray(leaf).dtype, x) for x in (np.number, bool))


def is_host_number(leaf: object) -> bool:
    """Whether this is a Python number, or a NumPy one of more bits than JAX would give it."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype)
    return isinstance(leaf, int | float | complex)


def checksum(header: Header, leaves: Leaves) -> str:
    """The CRC-32 of the header, and of each leaf's name, shape and bytes."""
    total = zlib.crc32(json.dumps(header).encode())
    for name, leaf in sorted(leaves.items()):
        total = zlib.crc32(f"{name} {leaf.shape}".encode(), total)
        if not header["leaves"][name].get("unchecked"):
            total = zlib.crc32(np.ascontiguousarray(leaf).view(np.uint8).data, total)
    return f"{total:08x}"
