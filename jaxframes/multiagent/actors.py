"""One actor axis in place of the env and agent axes."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_arrays, leaf_name

Order = Literal["agent_major", "env_major"]
ORDERS = get_args(Order)


def to_actors(
    tree: PyTree, num_agents: int, *, order: Order = "agent_major", per_env: bool = False
) -> PyTree:
    """Flattens leaves `[envs, agents, ...]` to `[actors, ...]`.

    A leaf with only an env axis, such as a flag, is repeated for each agent.

    Args:
        tree: One group's values, and the env's flags.
        num_agents: The size of the group.
        order: "agent_major" lists every env of the first agent, then of the second, as
            JaxMARL's baselines do. "env_major" lists every agent of the first env.
        per_env: No leaf has an agent axis, as with a world state: repeat them all.

    Returns:
        Values with leaves `[envs * agents, ...]`.

    >>> jf.to_actors([True, False], 3).tolist()
    [True, False, True, False, True, False]
    """
    num_agents = checks.count("num_agents", num_agents)
    order = checks.choice("order", order, ORDERS)

    def flatten(path: object, leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 1 or (per_env and leaf.ndim):
            leaf = jnp.repeat(leaf[:, None], num_agents, axis=1)
        if leaf.shape[1:2] != (num_agents,):
            raise ValueError(
                f"{leaf_name('tree', path)} has shape {leaf.shape}, not [envs, {num_agents}, ...]. "
                "Pass its group's size, or per_env=True if it has no agent axis."
            )
        return jax.lax.collapse(leaf.swapaxes(0, 1) if order == "agent_major" else leaf, 0, 2)

    return jax.tree.map_with_path(flatten, as_arrays(tree))


def from_actors(
    tree: PyTree, num_agents: int, *, order: Order = "agent_major", per_env: bool = False
) -> PyTree:
    """The inverse of `to_actors`.

    Args:
        tree: Values with leaves `[actors, ...]`.
        num_agents: The size of the group.
        order: The one that `to_actors` was given.
        per_env: Give one value for each env, with no agent axis.

    Returns:
        Values with leaves `[envs, agents, ...]`.

    >>> jf.from_actors([1, 2, 3, 4, 5, 6], 3).tolist()
    [[1, 3, 5], [2, 4, 6]]
    """
    num_agents = checks.count("num_agents", num_agents)
    order = checks.choice("order", order, ORDERS)

    def unflatten(path: object, leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 0 or len(leaf) % num_agents:
            raise ValueError(
                f"{leaf_name('tree', path)} has shape {leaf.shape}. Its first axis must be a "
                f"multiple of num_agents={num_agents}."
            )
        if order == "agent_major":
            leaf = leaf.reshape(num_agents, -1, *leaf.shape[1:]).swapaxes(0, 1)
        else:
            leaf = leaf.reshape(-1, num_agents, *leaf.shape[1:])
        return leaf[:, 0] if per_env else leaf

    return jax.tree.map_with_path(unflatten, as_arrays(tree))
