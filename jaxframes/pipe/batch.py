"""Runs one env's layers: alone, over a batch on one device, or split over a mesh."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxframes.base import checks
from jaxframes.base.keys import EnvKey
from jaxframes.base.meshes import is_explicit, resharded
from jaxframes.base.module import Module, join_arrays, split_arrays
from jaxframes.base.trees import PyTree, Tree, as_arrays, nodes
from jaxframes.core.env import Env, env_label
from jaxframes.core.statistics import Pooled, is_learning, pooling, put_shared, take_shared
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair
from jaxframes.pipe.base_layer import layers_of
from jaxframes.pipe.layer import AnyTransform, Brief, Layer
from jaxframes.pipe.state import PipeState, nest, unnest

ENV_AXIS = "jaxframes_envs"
# What each env runs: `(outermost layer, key, nested state, inputs) -> (nested state, timestep)`.
StepFn = Callable[[Layer, jax.Array, Pair, PyTree], tuple[Pair, TimeStep]]
# That function, one key to split or a key for each env, the inputs, and whose samples count.
Call = tuple[StepFn, jax.Array, PyTree, jax.Array | bool]


class OneEnv(Module):
    """No batch, and the base of each kind of batch."""

    params: Sequence[jax.Array | None] = ()  # For each leaf of the env's; None where all share it.
    axis_names: tuple[Hashable, ...] = ()  # All that running statistics pool over.
    user_axes: tuple[Hashable, ...] = ()
    sharding: NamedSharding | None = None

    def require_device(self, what: str, fix: str) -> None:
        """Called by all that an env on the host cannot do."""

    def placed(self, per_env: Tree) -> Tree:
        """Arrays with a leading env axis, split as the batch is."""
        return resharded(per_env, self.sharding.spec) if self.sharding else per_env

    def require_fits(self, env: Env) -> None:
        """Raises unless this kind of batch can run `env`."""
        if env.num_envs is not None:
            raise ValueError(
                f"{env_label(env)} has num_envs={env.num_envs}, but transforms are written for one "
                "env. Write it for one and call vectorize. For a batch on the host, use "
                "from_gymnasium."
            )

    def with_params(self, own: PyTree, given: PyTree, keep: bool) -> tuple[PyTree, "Batch | None"]:
        """The `given` parameters that all envs share, and the batch with the rest."""
        return given, None

    def run(
        self, env: Env, transforms: Sequence[AnyTransform], state: PipeState | None, call: Call
    ) -> tuple[PipeState, TimeStep]:
        """Builds the layers, and makes the call for each env. At a first start `state` is None."""
        if is_learning(transforms) or not nodes(transforms, Pooled):  # A frozen pipe runs anywhere.
            _require_bound(self.user_axes)
        # Passed in, since shard_map cannot close over frozen statistics that lie on a mesh.
        (fn, key, inputs, counted), (layout, arrays) = call, split_arrays(transforms)

        def run_one(shared: tuple[PyTree, ...], own: tuple[PyTree, ...]) -> Pair:
            statistics, arrays, batch_key = shared
            key, number, counted, states, inputs, params = own
            pooled = pooling(join_arrays(layout, arrays), self.axis_names, counted)
            origin = None if number is None else EnvKey(key, batch_key, number)
            brief = Brief(key_origin=origin)
            outermost = layers_of(with_own_params(env, params), pooled, brief)[-1]
            nested = states and put_shared(nest(*states), statistics)
            nested, timestep = fn(outermost, key, nested, inputs)
            nested, new = take_shared(nested)
            return _but_frozen(new, statistics, pooled), (unnest(nested, len(transforms)), timestep)

        states, statistics = (None, ()) if state is None else (state[:2], state.statistics)
        # Only running statistics need the axis's name, which hinders JAX's search for a NaN.
        shared, name = (statistics, arrays, key), ENV_AXIS if is_learning(transforms) else None
        per_env = key, None, counted, states, inputs, self.params
        statistics, ((env_state, own), timestep) = self._map(run_one, shared, per_env, name)
        return PipeState(env_state, own, statistics), timestep

    def _map(self, fn: Callable[..., Pair], shared: PyTree, per_env: PyTree, name: Any) -> Pair:
        """Maps `fn(shared, per_env)`, which returns such a pair too, over the envs."""
        return fn(shared, per_env)


class Batch(OneEnv):
    """A batch size, each env's own parameters, and the devices."""

    leaf_fields = ("params",)
    mesh: Any
    mesh_axes: tuple[str, ...]

    def __init__(
        self,
        size: int,
        params: list[jax.Array | None],
        sharding: Mesh | NamedSharding | None,
        axis_name: Any = None,
    ) -> None:
        self.size, self.params = size, params
        names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
        self.user_axes = tuple(dict.fromkeys(name for name in names if name is not None))
        self.mesh, self.mesh_axes = (None, ()) if sharding is None else _mesh_axes(sharding, size)

    @property
    def axis_names(self) -> tuple[Hashable, ...]:  # type: ignore[override]
        return ENV_AXIS, *self.mesh_axes, *self.user_axes

    @property
    def sharding(self) -> NamedSharding | None:  # type: ignore[override]
        return self.mesh and NamedSharding(self.mesh, PartitionSpec(self.mesh_axes))

    def with_params(self, own: PyTree, given: PyTree, keep: bool) -> tuple[PyTree, "Batch"]:
        try:  # A shared table may change its size.
            own = jax.tree.map(lambda a, b: b if np.ndim(a) == np.ndim(b) else a, own, given)
        except ValueError:  # They are of another structure, so none has an env axis that we know.
            return given, self if keep else self._replace(params=[])
        shared, per_env = split_params(own, given, self.size)
        for i, old in enumerate(self.params if keep else ()):
            per_env[i] = old if per_env[i] is None else per_env[i]
        return shared, self._replace(params=per_env)

    def _map(self, fn: Callable[..., Pair], shared: PyTree, per_env: PyTree, name: Any) -> Pair:
        key, _, counted, *rest = per_env
        numbers = None if key.ndim else jnp.arange(self.size, dtype=jnp.uint32)
        keys = key if key.ndim else jax.random.split(key, self.size)
        per_env = keys, numbers, jnp.broadcast_to(counted, self.size), *rest
        mapped = jax.vmap(fn, (None, 0), (None, 0), axis_name=name)
        if self.mesh is None:
            return mapped(shared, per_env)
        mesh, specs = self.mesh, (PartitionSpec(), PartitionSpec(self.mesh_axes))
        if is_explicit():
            mesh, per_env = jax.sharding.get_abstract_mesh(), self.placed(per_env)
        # Per shard, or lazy resets would gather ended envs across devices.
        sharded = jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
        return sharded(shared, per_env)


def _require_bound(names: Sequence[Hashable]) -> None:
    for name in names:
        try:
            jax.lax.axis_size(name)
        except NameError:
            raise ValueError(
                f"axis_name={name!r} is not bound here. Call init and step within your vmap, pmap "
                "or shard_map of that name, or leave it out of vectorize."
            ) from None


def _but_frozen(new: Sequence[PyTree], old: Sequence[PyTree], transforms: PyTree) -> PyTree:
    """Frozen statistics bypass the layers, where a reset would give them an env axis."""
    frozen = [pooled.statistics for pooled in nodes(transforms, Pooled)]
    if len(frozen) != len(new):
        return new
    triples = zip(frozen, new, old or map(as_arrays, frozen), strict=True)
    return tuple(learnt if fixed is None else kept for fixed, learnt, kept in triples)


def _mesh_axes(sharding: Mesh | NamedSharding | None, size: int) -> tuple[Mesh, tuple[Any, ...]]:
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
    shared, per_env = [], []
    for name, default, leaf in checks.like_params("params", given, own):
        leaf = jnp.asarray(leaf) if isinstance(leaf, list | tuple) else leaf
        shape, one = jnp.shape(leaf), jnp.shape(default)
        if shape not in (one, (size, *one)):
            raise ValueError(
                f"{name} has shape {shape}. Pass {(size, *one)} for a value "
                f"per env, or {one} for one that all share."
            )
        shared.append(leaf if shape == one else default)
        per_env.append(None if shape == one else leaf)
    return jax.tree.structure(own).unflatten(shared), per_env


def with_own_params(env: Env, per_env: Sequence[jax.Array | None]) -> Env:
    """`env` with each leaf of its parameters replaced, where `per_env` has one that is not None."""
    if not per_env:
        return env
    shared, structure = jax.tree.flatten(env.params)
    leaves = [a if b is None else b for a, b in zip(shared, per_env, strict=True)]
    return env._replace(params=structure.unflatten(leaves))
