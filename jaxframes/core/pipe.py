"""The pipe: an env, a tuple of transforms and a batch size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.core import checks
from jaxframes.core.attach import OnObservation
from jaxframes.core.batch import Batch, put_shared, split_params, take_shared
from jaxframes.core.env import Env, batch_shape
from jaxframes.core.module import compiled
from jaxframes.core.specs import conform, describe
from jaxframes.core.stream import Pooled, StreamTransform
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import STAGES, Layer, Transform
from jaxframes.core.trees import PyTree, map_nodes

AnyTransform = Transform | StreamTransform


class PipeState(NamedTuple):
    """The backend's own state, one entry for each transform, and the running statistics.

    In a vectorised pipe every leaf has a leading env axis, except the statistics.
    """

    env: PyTree
    transforms: tuple[PyTree, ...]
    statistics: tuple[PyTree, ...]


def _outermost(name: str) -> Any:
    # Not stored: some depend on leaves, which must stay out of the tree structure.
    return property(lambda pipe: getattr(pipe._layers()[-1], name))


class Pipe(Env):
    """Made by `Env.pipe` and `Env.vectorize`. It alone owns `vmap` and sharding."""

    observation_spec = _outermost("observation_spec")
    action_spec = _outermost("action_spec")
    backend = _outermost("backend")
    agents = _outermost("agents")
    groups = _outermost("groups")
    reset_mode = _outermost("reset_mode")
    time_limit = _outermost("time_limit")
    draws_each_episode = _outermost("draws_each_episode")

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

    @property
    def params(self) -> PyTree:
        return self.env.params

    def pipe(self, *transforms: AnyTransform) -> "Pipe":
        if len(transforms) == 1 and isinstance(transforms[0], list | tuple):
            transforms = tuple(transforms[0])
        _check_order(self.transforms + transforms)
        layer = self._layers()[-1]
        for transform in map(_attached, transforms):
            transform.check(layer)
            layer = Layer(layer, transform)
            _ = layer.observation_spec, layer.action_spec  # So that a misfit fails now.
        return Pipe(self.env, self.transforms + transforms, self._batch)

    def vectorize(self, num_envs: int, *, params: PyTree = None, sharding: Any = None) -> "Pipe":
        if self._batch is not None:
            raise ValueError(
                f"num_envs={num_envs!r}, but this env is already vectorised over {self.num_envs}. "
                "Vectorise once, and use jax.vmap for further axes."
            )
        size, env = checks.count("num_envs", num_envs), self.env
        per_env: list[Any] = []
        if params is not None:
            shared, per_env = split_params(env.params, params, size)
            env = env._replace(params=shared)
        return Pipe(env, self.transforms, Batch(size, per_env, sharding))

    def init(self, key: jax.Array) -> tuple[PipeState, TimeStep]:
        return self._init(checks.key(key))

    def step(self, key: jax.Array, state: PipeState, action: PyTree) -> tuple[PipeState, TimeStep]:
        return self._step(checks.key(key), self._checked(state), self._conformed(action))

    def _conformed(self, action: PyTree) -> PyTree:
        return conform("action", action, self.action_spec, batch_shape(self))

    def _checked(self, state: Any) -> PipeState:
        if not isinstance(state, PipeState) or len(state.transforms) != len(self.transforms):
            raise TypeError(
                f"state is a {type(state).__name__} that this pipe did not make. Pass the first "
                "value that its init or step returned."
            )
        leaves = jax.tree.leaves((state.env, state.transforms))
        if self.num_envs and leaves and leaves[0].shape[:1] != (self.num_envs,):
            raise ValueError(
                f"state has a leaf of shape {leaves[0].shape}, but the batch has {self.num_envs} "
                "envs. Pass a state from this env's own init."
            )
        return state

    @compiled
    def _init(self, key: jax.Array) -> tuple[PipeState, TimeStep]:
        return self._run(lambda env, key, _state, _: env.init(key), key, None, None, True)

    @compiled
    def _step(self, key: jax.Array, state: PipeState, action: PyTree) -> tuple[PipeState, TimeStep]:
        return self._run(Layer.step, key, state, action, True)

    def _run(
        self,
        fn: Callable[[Layer, jax.Array, PyTree, PyTree], tuple[PyTree, TimeStep]],
        key: jax.Array,
        state: PipeState | None,
        inputs: PyTree,
        counted: Any,
    ) -> tuple[PipeState, TimeStep]:
        """Runs `fn(layers, key, nested state, inputs)` for each env.

        `counted` says, for all envs or for each, whether running statistics take its samples.
        """

        def run_one(statistics: Any, own: Any) -> tuple[Any, Any]:
            key, states, inputs, counted, params = own
            layers = self._layers(params, counted)[-1]
            nested = states and put_shared(_nest(*states), statistics)
            nested, timestep = fn(layers, key, nested, inputs)
            nested, statistics = take_shared(nested)
            return statistics, (_unnest(nested, len(self.transforms)), timestep)

        states, statistics = (None, ()) if state is None else (state[:2], state.statistics)
        if self._batch is None:
            result = run_one(statistics, (key, states, inputs, counted, []))
        else:
            batch = self._batch
            keys = jax.random.split(key, batch.size)
            counted = jnp.broadcast_to(counted, batch.size)
            result = batch.map(run_one, statistics, (keys, states, inputs, counted, batch.params))
        statistics, ((env_state, own_states), timestep) = result
        return PipeState(env_state, own_states, statistics), timestep

    def _layers(self, params: Sequence[Any] = (), counted: Any = None) -> list[Layer]:
        """One env after each transform, the bare env first."""
        env, transforms = self.env, self.transforms
        if params:
            shared, structure = jax.tree.flatten(env.params)
            leaves = [a if b is None else b for a, b in zip(shared, params, strict=True)]
            env = env._replace(params=structure.unflatten(leaves))
        if counted is not None:
            axes = () if self._batch is None else self._batch.pool_axes
            transforms = map_nodes(
                lambda pooled: pooled._replace(_pool_axes=axes, _counted=counted),
                transforms,
                Pooled,
            )
        # A layer tidies what it returns, so an env may give Python scalars and integer rewards.
        layers = [Layer(env, Transform())]
        for transform in transforms:
            layers.append(Layer(layers[-1], _attached(transform)))
        return layers

    def __repr__(self) -> str:
        labels = [self.env._label(), *(f"  {transform!r}" for transform in self.transforms)]
        shapes = [describe(layer.observation_spec) for layer in self._layers()]
        if self.num_envs is not None:
            labels.append(f"  vectorize({self.num_envs})")
            shapes.append(f"{self.num_envs} x {shapes[-1]}")
        width = max(map(len, labels))
        return "\n".join(f"{a:{width}}  {b}" for a, b in zip(labels, shapes, strict=True))


def _attached(transform: AnyTransform) -> Transform:
    return OnObservation(transform) if isinstance(transform, StreamTransform) else transform


def _nest(env_state: PyTree, own_states: Sequence[PyTree]) -> PyTree:
    return functools.reduce(lambda inner, own: (inner, own), own_states, (env_state, None))


def _unnest(state: PyTree, depth: int) -> tuple[PyTree, tuple[PyTree, ...]]:
    own_states = []
    for _ in range(depth):
        state, own = state
        own_states.append(own)
    return state[0], tuple(reversed(own_states))


def _check_order(transforms: tuple[AnyTransform, ...]) -> None:
    for transform in transforms:
        if not isinstance(transform, AnyTransform):
            raise TypeError(
                f"transforms holds {transform!r}, which is not a transform. Pass instances, such "
                "as AutoReset(), and wrap a function in Map(fn)."
            )
    staged = [transform for transform in transforms if transform.stage is not None]
    ranks = [STAGES.index(checks.choice("stage", one.stage, STAGES)) for one in staged]
    if ranks.count(STAGES.index("reset")) > 1:
        raise ValueError(f"transforms={transforms!r} resets twice. Keep one AutoReset.")
    if ranks != sorted(ranks):
        ordered = iter(sorted(staged, key=lambda transform: STAGES.index(transform.stage)))
        fixed = [one if one.stage is None else next(ordered) for one in transforms]
        raise ValueError(
            f"transforms={transforms!r} is in the wrong order. Those that decide when the env "
            "steps come first, then AutoReset, then running statistics: use "
            f"pipe({', '.join(map(repr, fixed))})."
        )
