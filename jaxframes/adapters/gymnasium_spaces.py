"""Gymnasium's spaces as specs, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxframes.base.trees import PyTree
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
            f"vector_env has the space {space}, which is no array of a fixed shape. Wrap each env "
            "to turn it into a Box, a Discrete, or a Dict or Tuple of those."
        )
    counts: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
    if np.any(space.start):
        return Box(space.start, space.start + counts - 1, space.shape, np.dtype(space.dtype))
    return Discrete(counts, dtype=space.dtype)


def to_space(spec: PyTree) -> Any:
    from gymnasium import spaces

    if isinstance(spec, Discrete):
        counts = np.broadcast_to(spec.n, spec.shape)
        return spaces.MultiDiscrete(counts) if spec.shape else spaces.Discrete(spec.n)
    if isinstance(spec, Box):
        dtype: Any = np.float32 if spec.dtype.kind == "V" else spec.dtype  # It lacks bfloat16.
        return spaces.Box(spec.low.astype(dtype), spec.high.astype(dtype), spec.shape, dtype)
    if isinstance(spec, Mapping):
        return spaces.Dict({name: to_space(part) for name, part in spec.items()})
    return spaces.Tuple([to_space(part) for part in spec])
