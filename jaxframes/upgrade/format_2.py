"""Opens format 2, in which rollouts recorded less, and stored starts and Kuhn poker kept more."""

from collections.abc import Collection
from typing import Any

import jax
from jax.tree_util import GetAttrKey, KeyPath

from jaxframes.base.trees import PyTree, path_name
from jaxframes.data.trajectory import Trajectory


def settings(saved: dict[str, Any], present: Collection[str]) -> dict[str, Any]:
    """The saved description without `keep_keys`, unless a user's own transform still has that."""
    return {at: x for at, x in saved.items() if at in present or not at.endswith(".keep_keys")}


def as_recorded(like: PyTree, saved: Collection[str]) -> PyTree:
    """`like`, whose trajectories lack these two fields unless they are among the `saved` leaves."""

    def recorded(path: KeyPath, node: PyTree) -> PyTree:
        for field in ("action_mask", "raw_observation") if isinstance(node, Trajectory) else ():
            start = path_name((*path, GetAttrKey(field)))
            if not any(f"{name}.".startswith(f"{start}.") for name in saved):
                node = node._replace(**{field: None})
        return node

    return jax.tree.map_with_path(recorded, like, is_leaf=lambda x: isinstance(x, Trajectory))


def without_views(leaves: dict[str, Any], expected: Collection[str]) -> dict[str, Any]:
    """An `Opponent` in a game that alternates needs no copy of its player's last view."""
    opponents = {x.removesuffix("terminated") + "view" for x in expected if "terminated" in x}
    return {name: x for name, x in leaves.items() if name in expected or name not in opponents}
