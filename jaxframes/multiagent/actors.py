"""One actor axis in place of the env and agent axes."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_arrays, leaf_name

Order = Literal["agent_major", "env_major"]
ORDERS = get_args(Order)


def to_actors(
    tree: PyTree,
    num_agents: int,
    axis: int = 0,
    *,
    order: Order = "agent_major",
    per_env: bool = False,
) -> PyTree:
    """Flattens leaves `[envs, agents, ...]` to `[actors, ...]`.

    A leaf with only an env axis, such as a flag, is repeated for each agent.

    Args:
        tree: One group's values, and the env's flags.
        num_agents: The size of the group.
        axis: Where the envs lie. The axes before it stay, so 1 takes a whole trajectory.
        order: "agent_major" lists every env of the first agent, then of the second, as
            JaxMARL's baselines do. "env_major" lists every agent of the first env.
        per_env: No leaf has an agent axis, as with a world state: repeat them all.

    Returns:
        Values with leaves `[envs * agents, ...]`.

    >>> jf.to_actors([True, False], 3).tolist()
    [True, False, True, False, True, False]
    """
    num_agents, axis = checks.count("num_agents", num_agents), checks.count("axis", axis, low=0)
    order = checks.choice("order", order, ORDERS)

    def flatten(path: object, leaf: jax.Array) -> jax.Array:
        if not isinstance(leaf, jax.Array):
            raise TypeError(f"{leaf_name('tree', path)} is compact. Index it first, as with [:].")
        if leaf.ndim == axis + 1 or (per_env and leaf.ndim > axis):
            leaf = jnp.expand_dims(leaf, axis + 1).repeat(num_agents, axis + 1)
        if leaf.shape[axis + 1 : axis + 2] != (num_agents,):
            raise ValueError(
                f"{leaf_name('tree', path)} has shape {leaf.shape}, not [envs, {num_agents}, ...] "
                f"from {axis=} on. Pass its group's size, or per_env=True if it has no agent axis."
            )
        leaf = leaf.swapaxes(axis, axis + 1) if order == "agent_major" else leaf
        return jax.lax.collapse(leaf, axis, axis + 2)

    return jax.tree.map_with_path(flatten, as_arrays(tree), is_leaf=lambda x: hasattr(x, "shape"))


def from_actors(
    tree: PyTree,
    num_agents: int,
    axis: int = 0,
    *,
    order: Order = "agent_major",
    per_env: bool = False,
) -> PyTree:
    """The inverse of `to_actors`.

    Args:
        tree: Values with leaves `[actors, ...]`.
        num_agents: The size of the group.
        axis: Where the actors lie.
        order: The one that `to_actors` was given.
        per_env: Give one value for each env, with no agent axis.

    Returns:
        Values with leaves `[envs, agents, ...]`.

    >>> jf.from_actors([1, 2, 3, 4, 5, 6], 3).tolist()
    [[1, 3, 5], [2, 4, 6]]
    """
    num_agents, axis = checks.count("num_agents", num_agents), checks.count("axis", axis, low=0)
    order = checks.choice("order", order, ORDERS)

    def unflatten(path: object, leaf: jax.Array) -> jax.Array:
        if leaf.ndim <= axis or leaf.shape[axis] % num_agents:
            raise ValueError(
                f"{leaf_name('tree', path)} has shape {leaf.shape}. Its {axis=} must be a "
                f"multiple of num_agents={num_agents}."
            )
        sizes = (num_agents, -1) if order == "agent_major" else (-1, num_agents)
        leaf = leaf.reshape(*leaf.shape[:axis], *sizes, *leaf.shape[axis + 1 :])
        leaf = leaf.swapaxes(axis, axis + 1) if order == "agent_major" else leaf
        return leaf.take(0, axis + 1) if per_env else leaf

    return jax.tree.map_with_path(unflatten, as_arrays(tree))
