"""The pipe: an env, a tuple of transforms and a batch size."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxframes.base import checks
from jaxframes.base.closures import outside_reads
from jaxframes.base.module import compiled, modules_in
from jaxframes.base.tracing import jit_is_off
from jaxframes.base.trees import PyTree, as_arrays, leaf_name, nodes
from jaxframes.core.capabilities import Fitted
from jaxframes.core.env import Env, batch_shape, env_label
from jaxframes.core.lasting import Lasting
from jaxframes.core.specs import conform, describe
from jaxframes.core.statistics import Pooled, is_learning, with_statistics
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform
from jaxframes.pipe.base_layer import layers_of
from jaxframes.pipe.batch import Batch, Call, OneEnv, split_params, with_own_params
from jaxframes.pipe.brief import Brief, ChoosesLevels, Level
from jaxframes.pipe.duties import require_duties_done, require_image_axes, with_restarts
from jaxframes.pipe.layer import AnyTransform, Layer, told
from jaxframes.pipe.order import check_order
from jaxframes.pipe.relay import needs_relay
from jaxframes.pipe.report import Report
from jaxframes.pipe.restarts import joins_episodes, require_restart_fits
from jaxframes.pipe.sim_only import require_same_on_robot
from jaxframes.pipe.state import PipeState, require_same_shapes
from jaxframes.pipe.turns import require_own_views


def _outermost(name: str) -> Any:
    # Not stored: some depend on leaves, which must stay out of the tree structure.
    return property(lambda pipe: getattr(pipe.layers[-1], name))


class Pipe(Env[PipeState]):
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
        self, env: Env, transforms: Sequence[AnyTransform] = (), batch: Batch | None = None
    ) -> None:
        for name in ("observation_spec", "action_spec"):
            if not hasattr(env, name):
                raise TypeError(
                    f"{type(env).__name__} has no {name}. Set it to a Box, a Discrete or a "
                    "pytree of them."
                )
        (batch or OneEnv()).require_fits(env)
        if isinstance(env, Pipe) and env.layers[-1].lasts:
            raise ValueError(
                "env is a pipe with state that outlasts a reset, which a pipe around it would "
                "wipe. Add to it with env.pipe(...)."
            )
        self.env = env
        self.transforms: tuple[AnyTransform, ...] = ()
        self._batch, self.num_envs = batch, batch.size if batch else None
        if transforms:
            self.transforms = with_transforms(Pipe(env, (), batch), transforms).transforms

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:
        # One env after each transform, the bare env first.
        return tuple(layers_of(self.env, self.transforms))

    @property
    def batch(self) -> OneEnv:
        # What runs the layers: one env alone, a batch on devices, or one on the host.
        return self._batch or OneEnv()

    @property
    def params(self) -> PyTree:
        return self.env.params

    def pipe(self, *transforms: AnyTransform) -> "Pipe":
        if len(transforms) == 1 and isinstance(transforms[0], list | tuple):
            transforms = tuple(transforms[0])
        if not transforms:
            return self
        pipe = with_transforms(self, self.transforms + transforms)
        # What its functions read may have changed since the transforms were made.
        return with_layers(pipe._replace(_reads=outside_reads(modules_in(pipe))), pipe.layers)

    def vectorize(
        self,
        num_envs: int,
        *,
        params: PyTree = None,
        sharding: Mesh | NamedSharding | None = None,
        axis_name: Hashable | Sequence[Hashable] = None,
    ) -> "Pipe":
        self.batch.require_device(
            f"it cannot take num_envs={num_envs!r}", "Make the vector env that large"
        )
        if self._batch is not None:
            raise ValueError(
                f"num_envs={num_envs!r}, but this env is already vectorised over {self.num_envs}. "
                "Vectorise once, and use jax.vmap for further axes."
            )
        size = checks.count("num_envs", num_envs, high=checks.MAX_COUNT)
        checks.fits_memory("num_envs", size, self.observation_spec)
        env, per_env = self.env, list[jax.Array | None]()
        if params is not None:
            shared, per_env = split_params(env.params, params, size)
            env = env._replace(params=shared)
        batch = Batch(size, per_env, sharding, axis_name)
        batched = self._replace(env=env, _batch=batch, num_envs=size)
        _require_one_source(batched)
        return batched

    def init(self, key: jax.Array, *, statistics: PyTree = None) -> tuple[PipeState, TimeStep]:
        """Starts every env.

        Args:
            key: A random key.
            statistics: What `get_statistics` gave, in a batch of any size. The normalizers apply
                them from the first observation on, and go on learning.

        Returns:
            The state and the first timestep.
        """
        pipe = self if statistics is None else with_statistics(self, statistics, learning=True)
        return Pipe._init(pipe, checks.key(key))

    def step(self, key: jax.Array, state: PipeState, action: PyTree) -> tuple[PipeState, TimeStep]:
        key, state = checks.key(key), checked_state(self, state)
        return self._step(
            key, state, conform("action", action, self.action_spec, batch_shape(self))
        )

    def backend_state(self, state: PipeState) -> PyTree:
        return self.env.backend_state(state.env)

    def with_backend_state(self, state: PipeState, backend_state: PyTree) -> PipeState:
        return state._replace(env=self.env.with_backend_state(state.env, backend_state))

    def backend_params(self, state: PipeState) -> PyTree:
        bare = with_own_params(self.env, self.batch.params)
        pairs = zip(self.transforms, state.transforms, strict=True)
        levels = (x.level(own) for x, own in pairs if isinstance(x, ChoosesLevels))
        resolved = Brief(level=next(levels, Level())).resolved(bare, lambda _: state.env)
        return resolved.backend_params(state.env)

    def with_params(self, params: PyTree) -> "Pipe":
        if entry := next((x for x in self.transforms if _settings(x)), None):
            raise ValueError(
                f"with_params fixes all parameters, but {entry!r} chooses them. Change its table, "
                "or call with_params before you add it."
            )
        shared, batch = self.batch.with_params(self.params, params, keep=False)
        return self._replace(env=self.env.with_params(shared), _batch=batch)

    @compiled
    def _init(self, key: jax.Array) -> tuple[PipeState, TimeStep]:
        call: Call = (lambda env, key, *_: env.init(key), key, None, True)
        return self.batch.run(self.env, self.transforms, None, call)

    @compiled
    def _step(self, key: jax.Array, state: PipeState, action: PyTree) -> tuple[PipeState, TimeStep]:
        return step_each(self, state, (Layer.step, key, action, True))

    def __repr__(self) -> str:
        labels = [env_label(self.env), *(f"  {transform!r}" for transform in self.transforms)]
        shapes = [describe(layer.observation_spec) for layer in self.layers]
        if self.num_envs is not None:
            labels.append(f"  vectorize({self.num_envs})")
            shapes.append(f"{self.num_envs} x {shapes[-1]}")
        width = max(map(len, labels))
        return "\n".join(f"{a:{width}}  {b}" for a, b in zip(labels, shapes, strict=True))


def with_transforms(pipe: Pipe, transforms: Sequence[AnyTransform]) -> Pipe:
    """The one way to edit a pipe. It checks the order, and each transform that is new to it."""
    beneath = pipe.env.transforms if isinstance(pipe.env, Pipe) else ()
    check_order((*beneath, *transforms))
    layers, entries, checked = [pipe.layers[0]], [], list(map(id, pipe.transforms))
    for i, entry in enumerate(transforms):
        if id(entry) in checked:
            checked.remove(id(entry))
            # Where nothing beneath has changed, the old layer has its specs and effects at hand.
            old = pipe.layers[i + 1 : i + 2]
            is_same = old and old[0].inner is layers[-1] and pipe.transforms[i] is entry
            layers.append(old[0] if is_same else Layer(layers[-1], entry))
        else:
            entry = _fitted(entry, layers[-1], pipe.batch)
            layers.append(Layer(layers[-1], entry))
            _ = layers[-1].observation_spec, layers[-1].action_spec  # A misfit fails now.
            if isinstance(entry, Lasting):
                require_restart_fits(layers[-1])
            require_same_on_robot(layers[-1], entry)
            # Tracing would break the Python branches that people add when they debug without jit.
            if not jit_is_off():
                with contextlib.suppress(NameError):  # It may use an axis that is bound later.
                    if (restarted := with_restarts(entry, layers[-1])) is not entry:
                        entry, layers[-1] = restarted, Layer(layers[-2], restarted)
                    require_duties_done(entry, layers[-1])
                require_image_axes(entry, layers[-1])
            if layers[-1].stream:
                require_own_views(layers[-1])
            if layers[-2].lasts:
                needs_relay(layers[-1])  # It raises for a restart that cannot be followed.
        entries.append(entry)
    edited = with_layers(pipe._replace(transforms=tuple(entries)), layers)
    _require_one_source(edited)
    return edited


def with_layers(pipe: Pipe, layers: Sequence[Layer]) -> Pipe:
    """These have their specs and their effects at hand."""
    vars(pipe)["layers"] = tuple(layers)
    return pipe


def _settings(entry: AnyTransform) -> Sequence[Any]:
    """For each of the env's parameters, whether this transform sets it."""
    return entry.sets_params if isinstance(entry, ChoosesLevels) else ()


def _require_one_source(pipe: Pipe) -> None:
    """Raises if a parameter has a value for each env, which a transform would replace."""
    paths = jax.tree.leaves_with_path(pipe.params)
    for entry in pipe.transforms:
        for (path, _), is_set, own in zip(paths, _settings(entry), pipe.batch.params, strict=False):
            if own is not None:
                checks.raise_if(
                    is_set,
                    f"{leaf_name('params', path)} has a value for each env, but {entry!r} chooses "
                    "it too. Vary it in one of the two.",
                )


def _fitted(entry: AnyTransform, env: Layer, batch: OneEnv) -> AnyTransform:
    if entry.stage == "reset":
        batch.require_device(f"it resets itself, and cannot take {entry!r}", "Remove that")
    if entry.stage == "timing":
        batch.require_device(
            f"{entry!r} cannot decide when one env steps or ends, or where it starts",
            "Skip frames, limit time, add endings and choose starts inside the vector env",
        )
    if not isinstance(entry, Transform):
        return entry
    entry.check(env)
    entry = entry.fitted(env) if isinstance(entry, Fitted) else entry
    if is_learning(env) and not jit_is_off() and Layer(env, entry).effects.restarts:
        raise ValueError(
            f"{entry!r} restarts the env beneath it, which would clear the running statistics "
            "there. Move it before the normalisers."
        )
    return entry


def each_layer(pipe: Pipe) -> list[tuple[AnyTransform, Layer]]:
    """Each transform as it was given, with the layer that it makes."""
    return list(zip(pipe.transforms, pipe.layers[1:], strict=True))


def outside_user_axes(pipe: Pipe) -> Pipe:
    """The pipe without its `axis_name`, for a tool that pools nothing and may run outside them."""
    return pipe._replace(_batch=pipe.batch._replace(user_axes=())) if pipe.batch.user_axes else pipe


def reset_depth(pipe: Pipe) -> int:
    """That of the layer which resets, in a pipe that has one."""
    return next(layer.depth for layer in pipe.layers if layer.reset_mode)


def known_time_limit(pipe: Pipe) -> int | None:
    """`pipe.time_limit`, unless a layer joins episodes without saying how long that makes them."""
    silent = (x for x in pipe.layers[1:] if "time_limit" not in x.transform.attributes(x.inner))
    return None if pipe.time_limit is None or any(map(joins_episodes, silent)) else pipe.time_limit


@compiled
def start_reporting(
    pipe: Pipe, key: jax.Array, report: Report, counted: jax.Array | bool = True
) -> tuple[PipeState, TimeStep]:
    """`pipe.init(key)`, with a state that carries each env's `report` from now on."""
    call: Call = lambda env, key, _, own: told(env, report=own).init(key), key, report, counted
    return pipe.batch.run(pipe.env, pipe.transforms, None, call)


def step_each(pipe: Pipe, state: PipeState, call: Call) -> tuple[PipeState, TimeStep]:
    """Runs a step of each env, after checking that `state` is this pipe's."""
    if not state.statistics and (pooled := nodes(pipe.transforms, Pooled)):
        if is_learning(pipe):
            raise ValueError(
                "state.statistics is (), but the pipe has a live normaliser. Pass the whole state, "
                "or step jf.freeze(env, statistics)."
            )
        # Without them every leaf has an env axis, as a tree search needs.
        whole = state._replace(statistics=tuple(as_arrays(x.statistics) for x in pooled))
        state, timestep = step_each(pipe, whole, call)
        return state._replace(statistics=()), timestep
    # Tracing would break the Python branches that people add when they debug without jit.
    fresh, start = (state, None) if jit_is_off() else jax.eval_shape(pipe.init, call[1])
    require_same_shapes(state, fresh)
    state, timestep = pipe.batch.run(pipe.env, pipe.transforms, state, call)
    if start is None or jax.tree.structure(start.reward) != jax.tree.structure(timestep.reward):
        return state, timestep
    # `TimeStep.start` gives the default float type, which a transform's `step` may not keep.
    reward = jax.tree.map(lambda r, like: r.astype(like.dtype), timestep.reward, start.reward)
    return state, timestep._replace(reward=reward)


def checked_state(pipe: Pipe, state: object) -> PipeState:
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
