"""The pipe: an env, a tuple of transforms and a batch size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.module import compiled, join_arrays, split_arrays
from jaxframes.base.tracing import jit_is_off
from jaxframes.base.trees import PyTree, nodes, path_name
from jaxframes.core import host
from jaxframes.core.attach import AnyTransform, attached, check_order
from jaxframes.core.batch import Batch, split_params
from jaxframes.core.env import Env, batch_shape, env_label
from jaxframes.core.layer import Layer
from jaxframes.core.sim_only import require_same_on_robot
from jaxframes.core.specs import conform, describe
from jaxframes.core.statistics import (
    Pooled,
    going_on_from,
    one_for_each,
    pooling,
    put_shared,
    take_shared,
)
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform


class PipeState(NamedTuple):
    """The backend's own state, one entry for each transform, and the running statistics.

    In a vectorised pipe every leaf has a leading env axis, except the statistics.
    """

    env: PyTree
    transforms: tuple[PyTree, ...]
    statistics: tuple[PyTree, ...]


def _outermost(name: str) -> Any:
    # Not stored: some depend on leaves, which must stay out of the tree structure.
    return property(lambda pipe: getattr(pipe.layers[-1], name))


class Pipe(Env):
    """An env with its transforms and its batch, as `Env.pipe` and `Env.vectorize` make it.

    Attributes:
        env: The bare env.
        transforms: Its transforms, from the env outward.
    """

    observation_spec = _outermost("observation_spec")
    action_spec = _outermost("action_spec")
    backend = _outermost("backend")
    agents = _outermost("agents")
    groups = _outermost("groups")
    reset_mode = _outermost("reset_mode")
    time_limit = _outermost("time_limit")
    draws_each_episode = _outermost("draws_each_episode")

    def __init_subclass__(cls) -> None:
        # Rollouts and masked steps run the layers directly, and would bypass an override.
        raise TypeError(f"{cls.__name__} cannot subclass Pipe. Write a Transform instead.")

    def __init__(
        self, env: Env, transforms: tuple[AnyTransform, ...] = (), batch: Batch | None = None
    ) -> None:
        for name in ("observation_spec", "action_spec"):
            if not hasattr(env, name):
                raise TypeError(
                    f"{type(env).__name__} has no {name}. Set it to a Box, a Discrete or a "
                    "pytree of them."
                )
        self.env, self.transforms, self._batch = env, transforms, batch
        self.num_envs = None if batch is None else batch.size

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:
        # One env after each transform, the bare env first.
        return _layers(self.env, self.transforms)

    @property
    def params(self) -> PyTree:
        return self.env.params

    def pipe(self, *transforms: AnyTransform) -> "Pipe":
        if len(transforms) == 1 and isinstance(transforms[0], list | tuple):
            transforms = tuple(transforms[0])
        check_order(self.transforms + transforms)
        if isinstance(self.env, host.HostEnv):
            host.check_transforms(transforms)
        if not transforms:
            return Pipe(self.env, self.transforms, self._batch)
        layers, entries = list(self.layers), list(self.transforms)
        for entry in transforms:
            attached(entry, layers[-1]).check(layers[-1])
            if isinstance(entry, Transform):
                entry = entry._fitted(layers[-1])  # noqa: SLF001 (no name for users to rely on)
            entries.append(entry)
            layers.append(Layer(layers[-1], attached(entry, layers[-1])))
            _ = layers[-1].observation_spec, layers[-1].action_spec  # A misfit fails now.
            require_same_on_robot(layers[-1], entry)
        pipe = Pipe(self.env, tuple(entries), self._batch)
        vars(pipe)["layers"] = tuple(layers)  # With their cached specs, for the next call.
        return pipe

    def vectorize(self, num_envs: int, *, params: PyTree = None, sharding: Any = None) -> "Pipe":
        if isinstance(self.env, host.HostEnv):
            host.refuse(f"it cannot take num_envs={num_envs!r}", "Make the vector env that large")
        if self._batch is not None:
            raise ValueError(
                f"num_envs={num_envs!r}, but this env is already vectorised over {self.num_envs}. "
                "Vectorise once, and use jax.vmap for further axes."
            )
        size, env = checks.count("num_envs", num_envs), self.env
        _refuse_own_batch(env)
        per_env: list[Any] = []
        if params is not None:
            shared, per_env = split_params(env.params, params, size)
            env = env._replace(params=shared)
        return Pipe(env, self.transforms, Batch(size, per_env, sharding))

    def init(self, key: chex.PRNGKey, *, statistics: PyTree = None) -> tuple[PipeState, TimeStep]:
        """Starts every env.

        Args:
            key: A random key.
            statistics: What `get_statistics` gave, in a batch of any size. The normalisers apply
                them from the first observation on, and go on learning.

        Returns:
            The state and the first timestep.
        """
        if statistics is None:
            return self._init(checks.key(key))
        entries = one_for_each(statistics, len(nodes(self.transforms, Pooled)))
        return Pipe._init(going_on_from(self, entries), checks.key(key))

    def step(
        self, key: chex.PRNGKey, state: PipeState, action: PyTree
    ) -> tuple[PipeState, TimeStep]:
        key, state = checks.key(key), checked_state(self, state)
        return self._step(
            key, state, conform("action", action, self.action_spec, batch_shape(self))
        )

    def backend_state(self, state: PipeState) -> PyTree:
        return self.env.backend_state(state.env)

    def with_backend_state(self, state: PipeState, backend_state: PyTree) -> PipeState:
        return state._replace(env=self.env.with_backend_state(state.env, backend_state))

    def backend_params(self, state: PipeState) -> PyTree:
        per_env = [] if self._batch is None else self._batch.params
        return _with_own_params(self.env, per_env).backend_params(state.env)

    def with_params(self, params: PyTree) -> "Pipe":
        batch = self._batch and self._batch._replace(params=[])
        return Pipe(self.env.with_params(params), self.transforms, batch)

    @compiled
    def _init(self, key: chex.PRNGKey) -> tuple[PipeState, TimeStep]:
        return self._run(lambda env, key, _state, _: env.init(key), key, None, None, True)

    @compiled
    def _step(
        self, key: chex.PRNGKey, state: PipeState, action: PyTree
    ) -> tuple[PipeState, TimeStep]:
        return step_each(self, Layer.step, key, state, action, True)

    def _run(
        self, fn: "StepFn", key: chex.PRNGKey, state: PipeState | None, inputs: PyTree, counted: Any
    ) -> tuple[PipeState, TimeStep]:
        env, batch = self.env, self._batch
        if not isinstance(env, host.HostEnv):
            return self._run_each(fn, key, state, inputs, counted)
        if batch is None:
            host.refuse("one env of the batch cannot run alone", "Use the pipe that holds it")

        def over(shown: TimeStep, sent: host.Sent | None) -> tuple[PipeState, TimeStep]:
            each_shown = batch._replace(params=jax.tree.leaves(shown))
            pipe = Pipe(env._replace(params=shown), self.transforms, each_shown)
            return Pipe._run_each(
                pipe, fn, key, state and state._replace(env=sent), inputs, counted
            )

        return env.step_through(over, state.env) if state else env.start_through(over, key)

    def _run_each(
        self, fn: "StepFn", key: chex.PRNGKey, state: PipeState | None, inputs: PyTree, counted: Any
    ) -> tuple[PipeState, TimeStep]:
        batch = self._batch
        # Passed in, since shard_map cannot close over frozen statistics that lie on a mesh.
        layout, arrays = split_arrays(self.transforms)

        def run_one(shared: Any, own: Any) -> tuple[Any, Any]:
            (statistics, arrays), (key, states, inputs, counted, params) = shared, own
            axis_names = batch.axis_names if batch else ()
            transforms = pooling(join_arrays(layout, arrays), axis_names, counted)
            outermost = _layers(_with_own_params(self.env, params), transforms)[-1]
            nested = states and put_shared(nest(*states), statistics)
            nested, timestep = fn(outermost, key, nested, inputs)
            nested, statistics = take_shared(nested)
            return statistics, (unnest(nested, len(self.transforms)), timestep)

        states, statistics = (None, ()) if state is None else (state[:2], state.statistics)
        if batch is None:
            result = run_one((statistics, arrays), (key, states, inputs, counted, []))
        else:
            keys = jax.random.split(key, batch.size)
            counted = jnp.broadcast_to(counted, batch.size)
            per_env = keys, states, inputs, counted, batch.params
            result = batch.map(run_one, (statistics, arrays), per_env)
        statistics, ((env_state, own_states), timestep) = result
        return PipeState(env_state, own_states, statistics), timestep

    def __repr__(self) -> str:
        labels = [env_label(self.env), *(f"  {transform!r}" for transform in self.transforms)]
        shapes = [describe(layer.observation_spec) for layer in self.layers]
        if self.num_envs is not None:
            labels.append(f"  vectorize({self.num_envs})")
            shapes.append(f"{self.num_envs} x {shapes[-1]}")
        width = max(map(len, labels))
        return "\n".join(f"{a:{width}}  {b}" for a, b in zip(labels, shapes, strict=True))


StepFn = Callable[[Layer, chex.PRNGKey, PyTree, PyTree], tuple[PyTree, TimeStep]]


def step_each(
    pipe: Pipe, fn: StepFn, key: chex.PRNGKey, state: PipeState, inputs: PyTree, counted: Any
) -> tuple[PipeState, TimeStep]:
    """Runs `fn(outermost layer, key, nested state, inputs)` for each env.

    `counted` says, for all envs or for each, whether running statistics take its samples.
    """
    # Tracing would break the Python branches that people add when they debug without jit.
    fresh, start = (state, None) if jit_is_off() else jax.eval_shape(pipe.init, key)
    require_same_shapes(state, fresh)
    state, timestep = pipe._run(fn, key, state, inputs, counted)  # noqa: SLF001
    if start is None or jax.tree.structure(start.reward) != jax.tree.structure(timestep.reward):
        return state, timestep
    # `TimeStep.start` gives the default float type, which a transform's `step` may not keep.
    reward = jax.tree.map(lambda r, like: r.astype(like.dtype), timestep.reward, start.reward)
    return state, timestep._replace(reward=reward)


def checked_state(pipe: Pipe, state: Any) -> PipeState:
    """Returns `state`, or raises if it has the wrong type, number of layers or batch size."""
    if not isinstance(state, PipeState) or len(state.transforms) != len(pipe.transforms):
        raise TypeError(
            f"state is a {type(state).__name__} that this pipe did not make. Pass the first "
            "value that its init or step returned."
        )
    leaves = jax.tree.leaves((state.env, state.transforms))
    if pipe.num_envs and leaves and leaves[0].shape[:1] != (pipe.num_envs,):
        raise ValueError(
            f"state has a leaf of shape {leaves[0].shape}, but the batch has {pipe.num_envs} "
            "envs. Pass a state from this env's own init."
        )
    return state


def require_same_shapes(state: PipeState, fresh: PipeState) -> None:
    """Raises if the transforms' part of `state` is not shaped like that of a `fresh` state."""
    given, needed = (
        {path_name(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(one)}
        for one in (state._replace(env=None), fresh._replace(env=None))
    )
    for name in given | needed:
        if given.get(name) != needed.get(name):
            raise ValueError(
                f"state is another pipe's: state.{name} has shape {given.get(name)}, where this "
                f"pipe has {needed.get(name)}. Pass a state from this env's own init."
            )


def _layers(env: Env, transforms: Sequence[AnyTransform]) -> tuple[Layer, ...]:
    _refuse_own_batch(env)
    layers = [Layer(env, Transform())]
    for transform in transforms:
        layers.append(Layer(layers[-1], attached(transform, layers[-1])))
    return tuple(layers)


def _refuse_own_batch(env: Env) -> None:
    if env.num_envs is not None:
        raise ValueError(
            f"{env_label(env)} has num_envs={env.num_envs}, but transforms are written for one "
            "env. Write it for one and call vectorize. For a batch on the host, use from_gymnasium."
        )


def _with_own_params(env: Env, per_env: Sequence[Any]) -> Env:
    """`env` with each leaf of its parameters replaced, where `per_env` has one that is not None."""
    if not per_env:
        return env
    shared, structure = jax.tree.flatten(env.params)
    leaves = [a if b is None else b for a, b in zip(shared, per_env, strict=True)]
    return env._replace(params=structure.unflatten(leaves))


def sharding_of(pipe: Pipe) -> jax.NamedSharding | None:
    """How the env axis is split over devices, or None."""
    batch = pipe._batch  # noqa: SLF001 (no name for users to rely on)
    return batch.sharding if batch else None


def nest(env_state: PyTree, own_states: Sequence[PyTree]) -> PyTree:
    """The state of the outermost layer, from the parts that a `PipeState` keeps."""
    return functools.reduce(lambda inner, own: (inner, own), own_states, (env_state, None))


def unnest(state: PyTree, depth: int) -> tuple[PyTree, tuple[PyTree, ...]]:
    own_states = []
    for _ in range(depth):
        state, own = state
        own_states.append(own)
    return state[0], tuple(reversed(own_states))
