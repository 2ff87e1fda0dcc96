"""A sum tree for each env, over the slots of its rows (Schaul et al., 2016).

We recompute each parent from its children, because adding differences drifts in float32 until
empty slots are drawn.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.unroll import running_sums, scan_unrolled_on_gpu, search_sorted

# The priorities of a full buffer may add up to this, which float32 holds with room to spare.
MAX_TOTAL = 1e38


class Priorities(NamedTuple):
    """Both are already raised to the exponent."""

    nodes: jax.Array  # [envs, nodes]: the root, and then each level in turn.
    highest: jax.Array

    @classmethod
    def empty(cls, num_envs: int, length: int) -> "Priorities":
        num_nodes = 2 ** ((length - 1).bit_length() + 1) - 1
        return cls(jnp.zeros((num_envs, num_nodes), jnp.float32), jnp.ones((), jnp.float32))

    @classmethod
    def over(cls, leaves: jax.Array, highest: jax.Array) -> "Priorities":
        """The trees of these priorities, `[envs, slots]`."""
        length = leaves.shape[1]
        levels = [jnp.pad(leaves, [(0, 0), (0, 2 ** (length - 1).bit_length() - length)])]
        while levels[0].shape[1] > 1:
            levels.insert(0, levels[0][:, ::2] + levels[0][:, 1::2])
        return cls(jnp.concatenate(levels, axis=1), highest)

    @property
    def depth(self) -> int:
        return self.nodes.shape[1].bit_length() - 1

    def leaves(self, length: int) -> jax.Array:
        return self.nodes[:, 2**self.depth - 1 :][:, :length]

    def of(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        return self.nodes[env, 2**self.depth - 1 + slot]

    def with_new_steps(self, slots: jax.Array, listed: jax.Array, length: int) -> "Priorities":
        """A run of slots in a ring of `length` gets the highest priority so far, or none."""
        # Counted from 1, a node's parent is its half, and its sibling differs in the last bit.
        leaves, values = 2**self.depth + slots, jnp.where(listed, self.highest, 0)
        if len(slots) == 1:
            path = leaves >> jnp.arange(self.depth + 1, dtype=jnp.int32)
            sums = jnp.cumsum(jnp.concatenate([values, self.nodes[:, (path[:-1] ^ 1) - 1]], 1), 1)
            return self._replace(nodes=self.nodes.at[:, path - 1].set(sums, unique_indices=True))
        nodes = self.nodes.at[:, leaves - 1].set(values, unique_indices=True)
        for level in range(1, self.depth + 1):
            # These reach every node above the run, also where it wraps around.
            width = ((length - 1) >> level) + 1
            run = jnp.arange(min(width, (len(slots) >> level) + 3), dtype=jnp.int32)
            parents = (2**self.depth >> level) + ((slots[0] >> level) + run) % width
            sums = nodes[:, 2 * parents - 1] + nodes[:, 2 * parents]
            nodes = nodes.at[:, parents - 1].set(sums, unique_indices=True)
        return self._replace(nodes=nodes)

    def updated(
        self, env: jax.Array, slot: jax.Array, values: jax.Array, kept: jax.Array
    ) -> "Priorities":
        """With the `kept` values in their slots. Of several for one slot, the largest counts."""
        keys = jnp.where(kept, env, len(self.nodes)), 2**self.depth + slot, values
        row, leaf, in_order = jax.lax.sort(keys, num_keys=3)
        path = leaf[None] >> jnp.arange(self.depth + 1, dtype=jnp.int32)[:, None]
        # Of the writes to one node only the last stays, so that a GPU need not sort them again.
        is_last = jnp.diff(row, append=-1)[None] | jnp.diff(path, append=0) != 0
        rows = jnp.where(is_last, row[None], len(self.nodes) + 1 + jnp.arange(len(row))[None])

        def add_up(nodes: jax.Array, level: Any) -> tuple[jax.Array, None]:
            at, node = level
            sums = nodes[row, 2 * node - 1] + nodes[row, 2 * node]
            return nodes.at[at, node - 1].set(sums, mode="drop", unique_indices=True), None

        nodes = self.nodes.at[rows[0], leaf - 1].set(in_order, mode="drop", unique_indices=True)
        nodes, _ = scan_unrolled_on_gpu(add_up, nodes, (rows[1:], path[1:]), most=self.depth)
        return Priorities(nodes, jnp.maximum(self.highest, jnp.where(kept, values, 0).max()))


class Stretch:
    """Draws by priority from each env's `count` slots of its ring, from its `start` on."""

    def __init__(self, tree: Priorities, start: jax.Array, count: jax.Array, length: int) -> None:
        # The few subtrees that cover exactly those slots. Subtracting the others from the root
        # would round the small priorities away.
        levels = jnp.arange(tree.depth + 1, dtype=jnp.int32)[None, None]
        lows = jnp.stack([start, 0 * start], 1)[..., None] + 2**tree.depth
        highs = jnp.stack([start + count, start + count - length], 1).clip(0, length)[..., None]
        low, high = -(-lows >> levels), (highs + 2**tree.depth) >> levels
        covers = jnp.hstack([(x & 1 == 1) & (low < high) for x in (low, high)])
        covers, roots = (jax.lax.collapse(x, 1) for x in (covers, jnp.hstack([low, high - 1])))
        self.tree, self.roots = tree, jnp.where(covers, roots, 1)
        masses = jnp.take_along_axis(tree.nodes, self.roots - 1, 1, mode="clip")
        self.masses = jnp.where(covers, masses, 0)
        self.by_env = self.masses.sum(axis=1)
        self.total = self.by_env.sum()

    def draw(self, key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """Envs and slots."""
        nodes, depth = self.tree.nodes, self.tree.depth
        shares = 1 - jax.random.uniform(key, (depth + 2, size), jnp.float32)
        env = search_sorted(bounds := running_sums(self.by_env), shares[-1] * bounds[-1])
        bounds = running_sums(self.masses[env])
        root = self.roots[env, (bounds >= shares[-2, :, None] * bounds[:, -1:]).argmax(axis=1)]

        def descend(node: jax.Array, share: jax.Array) -> tuple[jax.Array, Any]:
            left, right = nodes[env, 2 * node - 1], nodes[env, 2 * node]
            child = 2 * node + (share * (left + right) > left).astype(jnp.int32)
            return jnp.where(node < 2**depth, child, node), None

        return env, scan_unrolled_on_gpu(descend, root, shares[:depth], most=depth)[0] - 2**depth
