"""Runs one env's code over a batch, on one device or split over a mesh."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree, leaf_name

ENV_AXIS = "jaxframes_envs"


class Batch(Module):
    """A batch size, each env's own parameters, and the devices."""

    leaf_fields = ("params",)

    def __init__(self, size: int, params: list[Any], sharding: Any) -> None:
        self.size = size
        self.params = params  # One for each leaf of the env's; None where all envs share it.
        placement: Any = (None, ()) if sharding is None else _mesh_axes(sharding, size)
        self.mesh, self.mesh_axes = placement

    @property
    def axis_names(self) -> tuple[Any, ...]:
        """The named axes that together span the batch."""
        return ENV_AXIS, *self.mesh_axes

    @property
    def sharding(self) -> NamedSharding | None:
        return self.mesh and NamedSharding(self.mesh, PartitionSpec(self.mesh_axes))

    def map(self, fn: Callable[..., Any], shared: PyTree, per_env: PyTree) -> tuple[Any, Any]:
        """Maps `fn(shared, per_env)`, which returns such a pair too, over the envs."""
        mapped = jax.vmap(fn, (None, 0), (None, 0), axis_name=ENV_AXIS)
        if self.mesh is None:
            return mapped(shared, per_env)
        mesh, specs = self.mesh, (PartitionSpec(), PartitionSpec(self.mesh_axes))
        if (context := jax.sharding.get_abstract_mesh()).explicit_axes:
            # Under jax.set_mesh with explicit axes, nothing is resharded for us.
            mesh, per_env = context, jax.sharding.reshard(per_env, specs[1])
        # Per shard, or lazy resets would gather ended envs across devices.
        sharded = jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
        return sharded(shared, per_env)


def _mesh_axes(sharding: Any, size: int) -> tuple[Mesh, tuple[Any, ...]]:
    if isinstance(sharding, Mesh):
        sharding = NamedSharding(sharding, PartitionSpec(sharding.axis_names))
    if not isinstance(sharding, NamedSharding) or not any(tuple(sharding.spec)[:1]):
        raise ValueError(
            f"sharding={sharding!r} does not split the env axis. Pass a Mesh, or "
            "NamedSharding(mesh, PartitionSpec('envs'))."
        )
    mesh, axes = sharding.mesh, tuple(jax.tree.leaves(sharding.spec[0]))
    shards = math.prod(mesh.shape[axis] for axis in axes)
    if size % shards:
        raise ValueError(
            f"num_envs={size} does not divide over {shards} devices. Use a multiple of {shards}, "
            f"such as {size + -size % shards}."
        )
    assert isinstance(mesh, Mesh)
    # With automatic axes, callers need not place keys and actions on the mesh themselves.
    return Mesh(mesh.devices, mesh.axis_names), axes


def split_params(own: PyTree, given: PyTree, size: int) -> tuple[PyTree, list[Any]]:
    """Splits `given` into parameters that all envs share and leaves that have an env axis."""
    paths, structure = jax.tree.flatten_with_path(own)
    try:
        leaves = structure.flatten_up_to(given)
    except ValueError as error:
        raise ValueError(
            f"params has the structure {jax.tree.structure(given)}, but env.params has "
            f"{structure}. Start from env.params, and replace the leaves that differ."
        ) from error
    shared, per_env = [], []
    for (path, default), leaf in zip(paths, leaves, strict=True):
        leaf = jnp.asarray(leaf) if isinstance(leaf, list | tuple) else leaf
        shape, one = jnp.shape(leaf), jnp.shape(default)
        if shape not in (one, (size, *one)):
            raise ValueError(
                f"{leaf_name('params', path)} has shape {shape}. Pass {(size, *one)} for a value "
                f"per env, or {one} for one that all share."
            )
        shared.append(leaf if shape == one else default)
        per_env.append(None if shape == one else leaf)
    return structure.unflatten(shared), per_env
