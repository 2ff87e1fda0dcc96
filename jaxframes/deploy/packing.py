"""Keeps a pytree as a few flat arrays.

`jax.export` serializes those without knowing our records, and onnxruntime spends longer on passing
one more tensor than on several operations.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import PyTree, is_key, key_bits, map_nodes, path_name
from jaxframes.streams.ring import History

Packed = dict[str, jax.Array]  # A vector for each dtype, under its name.
SCOPE = "jaxframes layer: "  # Begins the name under which each layer's operations are traced.


class Packing:
    """Packs pytrees shaped `like`. A leaf that is not `kept` is dropped, and unpacks as zeros."""

    def __init__(self, like: PyTree, kept: list[bool] | None = None) -> None:
        self.leaves, self.structure = jax.tree.flatten(like)
        self.names = [path_name(path) for path, _ in jax.tree.leaves_with_path(like)]
        self.raw = jax.eval_shape(lambda leaves: list(map(key_bits, leaves)), self.leaves)
        # A ring's counters are at most 65,536, which float32 holds exactly.
        counter = jax.ShapeDtypeStruct((), np.float32)
        as_floats = map_nodes(
            lambda x: x._replace(**dict.fromkeys(x._fields[1:], counter)), like, History
        )
        self.groups: dict[str, list[int]] = {}
        for i, leaf in enumerate(jax.tree.leaves(as_floats)):
            if leaf.size and (kept is None or kept[i]):
                self.groups.setdefault(_stored_dtype(leaf), []).append(i)

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct((sum(self.raw[i].size for i in members),), np.dtype(name))
            for name, members in self.groups.items()
        }

    def pack(self, tree: PyTree) -> Packed:
        leaves = self.structure.flatten_up_to(tree)
        return {
            name: jnp.concatenate([key_bits(leaves[i]).astype(name).ravel() for i in members])
            for name, members in self.groups.items()
        }

    def unpack(self, packed: Packed) -> PyTree:
        leaves = [jnp.zeros(like.shape, like.dtype) for like in self.leaves]
        for name, members in self.groups.items():
            ends = np.cumsum([self.raw[i].size for i in members])
            for i, part in zip(members, jnp.split(packed[name], ends[:-1]), strict=True):
                part = part.reshape(self.raw[i].shape).astype(self.raw[i].dtype)
                if is_key(leaves[i]):
                    with jax.named_scope(SCOPE + self.names[i]):
                        part = jax.random.wrap_key_data(part, impl=jax.random.key_impl(leaves[i]))
                leaves[i] = part
        return self.structure.unflatten(leaves)


def _stored_dtype(leaf: jax.ShapeDtypeStruct) -> str:
    if is_key(leaf):
        return "uint32"
    is_narrow_float = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
    return "float32" if leaf.dtype == bool or is_narrow_float else leaf.dtype.name
