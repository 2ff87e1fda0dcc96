"""Runs under `jax.set_mesh` with explicit axes, where JAX places no result by itself."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxframes.base.trees import Tree


def is_explicit() -> bool:
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def split_as(like: Any, fn: Callable[..., Tree], *args: Any) -> Tree:
    """`fn(*args)`, whose results begin with the axes of `like`, and are split as that is."""
    if not is_explicit():
        return fn(*args)
    return jax.sharding.auto_axes(fn, out_sharding=jax.typeof(like).sharding.spec)(*args)


def resharded(tree: Tree, spec: PartitionSpec) -> Tree:
    return jax.sharding.reshard(tree, spec) if is_explicit() else tree


def whole(tree: Tree) -> Tree:
    """Each of JAX's arrays in it, on every device."""
    return jax.tree.map(
        lambda x: resharded(x, PartitionSpec()) if isinstance(x, jax.Array) else x, tree
    )
