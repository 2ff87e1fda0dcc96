"""One agent at a time, whether or not the env is grouped."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Spec, stacked_specs, unstacked_specs


def agents_of(env: Env, user: object) -> tuple[str, ...]:
    if not env.agents:
        raise ValueError(
            f"{user!r} needs several agents, but env.agents is {env.agents!r}. Use from_jaxmarl, "
            "or set agents on your own env."
        )
    return tuple(env.agents)


def by_agent(env: Env, tree: dict[str, PyTree]) -> dict[str, PyTree]:
    """Each agent's part of a value or a spec, in the env's order and without other entries."""
    if env.groups is None:
        return {agent: tree[agent] for agent in env.agents or ()}
    parts: dict[str, PyTree] = {}
    for group, members in env.groups.items():
        parts.update(zip(members, unstack(tree[group], len(members)), strict=True))
    return {agent: parts[agent] for agent in env.agents or ()}


def from_agents(env: Env, parts: dict[str, PyTree], rest: PyTree = None) -> dict[str, PyTree]:
    """The inverse of `by_agent`. Entries that belong to no agent are taken from `rest`."""
    if env.groups is not None:
        parts = {group: stack([parts[m] for m in members]) for group, members in env.groups.items()}
    return {**(rest or {}), **parts}


def map_agents(env: Env, fn: Callable[[str, PyTree], PyTree], tree: PyTree) -> PyTree:
    return from_agents(env, {a: fn(a, part) for a, part in by_agent(env, tree).items()}, tree)


def _is_spec(tree: PyTree) -> bool:
    return any(isinstance(leaf, Spec) for leaf in jax.tree.leaves(tree))


def stack(parts: Sequence[PyTree], axis: int = 0) -> PyTree:
    if _is_spec(parts):
        return stacked_specs(parts)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *parts)


def unstack(tree: PyTree, size: int) -> list[PyTree]:
    if _is_spec(tree):
        return unstacked_specs(tree)
    return [jax.tree.map(lambda leaf, i=i: leaf[i], tree) for i in range(size)]
