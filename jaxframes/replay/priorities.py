"""A sum tree for each env, over the slots that its steps were taken from (Schaul et al., 2016).

We recompute each parent from its children, because adding differences drifts in float32 until
empty slots are drawn. Draws leave out the slots around the write position.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.unroll import scan_unrolled_on_gpu, search_sorted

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

    @property
    def depth(self) -> int:
        return self.nodes.shape[1].bit_length() - 1

    def of(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        return self.nodes[env, 2**self.depth - 1 + slot]

    def with_new_steps(self, slot: jax.Array, drawable: jax.Array) -> "Priorities":
        """Every env's `slot` gets the highest priority so far, or none."""
        # Counted from 1, a node's parent is its half, and its sibling differs in the last bit.
        path = (2**self.depth + slot) >> jnp.arange(self.depth + 1, dtype=jnp.int32)
        leaf = jnp.where(drawable, self.highest, 0)[:, None]
        sums = jnp.cumsum(jnp.concatenate([leaf, self.nodes[:, (path[:-1] ^ 1) - 1]], 1), 1)
        return self._replace(nodes=self.nodes.at[:, path - 1].set(sums, unique_indices=True))

    def updated(
        self, env: jax.Array, slot: jax.Array, values: jax.Array, kept: jax.Array
    ) -> "Priorities":
        """With the `kept` values in their slots. Of several for one slot, the largest counts."""
        row, leaf = jnp.where(kept, env, len(self.nodes)), 2**self.depth + slot

        def add_up(nodes: jax.Array, level: jax.Array) -> tuple[jax.Array, None]:
            node = leaf >> level
            total = nodes[env, 2 * node - 1] + nodes[env, 2 * node]
            return nodes.at[row, node - 1].set(total, mode="drop"), None

        nodes = self.nodes.at[row, leaf - 1].set(0, mode="drop")
        nodes = nodes.at[row, leaf - 1].max(values, mode="drop")
        levels = jnp.arange(1, self.depth + 1, dtype=jnp.int32)
        nodes, _ = scan_unrolled_on_gpu(add_up, nodes, levels, most=self.depth)
        return Priorities(nodes, jnp.maximum(self.highest, jnp.where(kept, values, 0).max()))


class Stretch:
    """Draws from `count` slots of each env's ring, from `start` on, by their priorities."""

    def __init__(self, tree: Priorities, start: jax.Array, count: jax.Array, length: int) -> None:
        # The few subtrees that cover exactly those slots. Subtracting the others from the root
        # would round the small priorities away.
        levels = jnp.arange(tree.depth + 1, dtype=jnp.int32)[None]
        lows = jnp.stack([start, 0 * start])[:, None] + 2**tree.depth
        highs = jnp.stack([start + count, start + count - length]).clip(0, length)[:, None]
        low, high = -(-lows >> levels), (highs + 2**tree.depth) >> levels
        covers = jnp.stack([low % 2 == 1, high % 2 == 1]) & (low < high)[None]
        self.tree, self.roots = tree, jnp.where(covers, jnp.stack([low, high - 1]), 1).ravel()
        self.masses = jnp.where(covers.ravel()[None], tree.nodes[:, self.roots - 1], 0)
        self.by_env = self.masses.sum(axis=1)
        self.total = self.by_env.sum()

    def draw(self, key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """Envs and slots."""
        nodes, depth = self.tree.nodes, self.tree.depth
        # In (0, 1], so that a draw never lands on what has no mass.
        shares = 1 - jax.random.uniform(key, (depth + 2, size), jnp.float32)
        by_env = jnp.cumsum(self.by_env)
        env = search_sorted(by_env, shares[-1] * by_env[-1])
        by_root = jnp.cumsum(self.masses[env], axis=1)
        root = self.roots[(by_root >= shares[-2, :, None] * by_root[:, -1:]).argmax(axis=1)]

        def descend(node: jax.Array, share: jax.Array) -> tuple[jax.Array, Any]:
            left, right = nodes[env, 2 * node - 1], nodes[env, 2 * node]
            child = 2 * node + (share * (left + right) > left).astype(jnp.int32)
            return jnp.where(node < 2**depth, child, node), None

        return env, scan_unrolled_on_gpu(descend, root, shares[:depth], most=depth)[0] - 2**depth
