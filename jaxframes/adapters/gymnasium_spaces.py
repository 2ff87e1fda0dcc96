"""Gymnasium's spaces as specs, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.base.trees import PyTree, entry_path
from jaxframes.core.specs import Box, Discrete


def space_tree(space: Any) -> PyTree:
    """A nest of spaces as plain dicts and tuples, which is the form of its values."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | Mapping):
        return {name: space_tree(part) for name, part in space.items()}
    return tuple(map(space_tree, space)) if isinstance(space, spaces.Tuple) else space


def to_spec(space: Any) -> Box | Discrete:
    from gymnasium import spaces

    if isinstance(space, spaces.Box):
        return Box(space.low, space.high, space.shape, space.low.dtype)
    if isinstance(space, spaces.MultiBinary):
        return Discrete(2, space.shape, space.dtype)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise TypeError(
            f"The space {space} is no array of a fixed shape. Leave it out, or wrap each env to "
            "turn it into a Box, a Discrete, or a Dict or Tuple of those."
        )
    counts: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
    if np.any(space.start):
        return Box(space.start, space.start + counts - 1, space.shape, np.dtype(space.dtype))
    return Discrete(counts, dtype=space.dtype)


def observation_spec_of(vector_env: Any) -> PyTree:
    """Where its envs' spaces differ, the single space is only the first's. This covers all."""
    spec = jax.tree.map(to_spec, space_tree(vector_env.single_observation_space))
    if getattr(vector_env.unwrapped, "observation_mode", "same") == "same":
        return spec

    def covering(one: Box | Discrete, space: Any) -> Box | Discrete:
        batch = to_spec(space)
        low, high = (np.broadcast_to(x, batch.shape) for x in (batch.low, batch.high))
        if isinstance(one, Discrete) and not low.any():
            return Discrete(high.max(axis=0).astype(int) + 1, one.shape, one.dtype)
        return Box(low.min(axis=0), high.max(axis=0), one.shape, one.dtype)

    return jax.tree.map(covering, spec, space_tree(vector_env.observation_space))


def within(space: Any, spec: Box | Discrete, action: Any) -> np.ndarray:
    """An action in the space's dtype. As a float32, a bound of 0.1 would lie just outside it."""
    action = np.array(action, space.dtype)
    if action.dtype.kind != "f" or action.dtype == spec.dtype:
        return action
    is_legal = (spec.low <= action) & (action <= spec.high)
    return np.where(is_legal, np.clip(action, space.low, space.high), action)


def plain(tree: PyTree) -> PyTree:
    """A pytree as the dicts and tuples that Gymnasium has. A record's fields go by their names."""
    if isinstance(tree, tuple | list):
        return tuple(map(plain, tree))
    if jax.tree_util.all_leaves([tree]):
        return tree
    children = (
        tree.items()
        if isinstance(tree, Mapping)
        else (
            (entry_path(path)[0], child)
            for path, child in jax.tree.leaves_with_path(tree, lambda node: node is not tree)
        )
    )
    return {name: plain(child) for name, child in children if child is not None}


def to_space(spec: PyTree) -> Any:
    from gymnasium import spaces

    if isinstance(spec, Discrete):
        counts = np.broadcast_to(spec.n, spec.shape)
        return spaces.MultiDiscrete(counts) if spec.shape else spaces.Discrete(spec.n)
    if isinstance(spec, Box):
        dtype: Any = np.float32 if spec.dtype.kind == "V" else spec.dtype  # It lacks bfloat16.
        return spaces.Box(spec.low.astype(dtype), spec.high.astype(dtype), spec.shape, dtype)
    if isinstance(spec := plain(spec), Mapping):
        return spaces.Dict({name: to_space(part) for name, part in spec.items()})
    return spaces.Tuple([to_space(part) for part in spec])
