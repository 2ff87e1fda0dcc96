"""The pipe: an env, a tuple of transforms and a batch size."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxframes.base import checks
from jaxframes.base.compiled import compiled
from jaxframes.base.configs import plain
from jaxframes.base.module import Programs
from jaxframes.base.tracing import jit_is_off
from jaxframes.base.trees import PyTree, as_arrays, leaf_name, nodes
from jaxframes.core.env import Env, ResetMode, env_label
from jaxframes.core.lasting import Lasting
from jaxframes.core.specs import describe
from jaxframes.core.statistics import Pooled, is_learning, with_statistics
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform
from jaxframes.pipe.base_layer import Base, layers_of
from jaxframes.pipe.batch import Batch, Call, OneEnv, split_params, with_own_params
from jaxframes.pipe.duties import require_duties_done, require_image_axes, require_restart_fits
from jaxframes.pipe.layer import AnyTransform, Layer
from jaxframes.pipe.order import check_order
from jaxframes.pipe.relay import needs_relay
from jaxframes.pipe.setup import ChoosesLevels, Level, Setup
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
    agents: Sequence[str] | None = _outermost("agents")
    groups: Mapping[str, tuple[str, ...]] | None = _outermost("groups")
    reset_mode: ResetMode | None = _outermost("reset_mode")
    time_limit: int | None = _outermost("time_limit")
    draws_each_episode: bool = _outermost("draws_each_episode")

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
        if len(transforms) == 1 and isinstance(listed := plain(transforms[0]), list | tuple):
            transforms = tuple(listed)
        joined = self.transforms + transforms
        return with_transforms(self, joined, _programs=Programs()) if transforms else self

    def _batched(self, num_envs: int, params: PyTree, sharding: Any, axis_name: Any) -> "Pipe":
        self.batch.require_device(
            f"it cannot take num_envs={num_envs!r}", "Make the vector env that large"
        )
        if self._batch is not None:
            raise ValueError(
                f"num_envs={num_envs!r}, but this env is already vectorized over {self.num_envs}. "
                "Vectorize once, and use jax.vmap for further axes."
            )
        size = checks.count("num_envs", num_envs, high=checks.MAX_COUNT)
        checks.fits_memory("num_envs", size, self.observation_spec)
        env, per_env = self.env, list[jax.Array | None]()
        if params is not None:
            shared, per_env = split_params(env.params, plain(params), size)
            env = env._replace(params=shared)
        batch = Batch(size, per_env, sharding, axis_name)
        return _with_one_source(
            self._replace(env=env, _batch=batch, num_envs=size, _programs=Programs())
        )

    def init(self, key: jax.Array, *, statistics: PyTree = None) -> tuple[PipeState, TimeStep]:
        """Starts every env.

        Args:
            key: A random key.
            statistics: What `get_statistics` gave, in a batch of any size. The normalizers apply
                them from the first observation on, and go on learning.
        """
        pipe = self if statistics is None else with_statistics(self, statistics, learning=True)
        return start_each(pipe, checks.key(key), None, {})

    def step(self, key: jax.Array, state: PipeState, action: PyTree) -> tuple[PipeState, TimeStep]:
        key, state = checks.key(key), checked_state(self, state)
        return step_all(self, key, state, self._conformed(action))

    def backend_state(self, state: PipeState) -> PyTree:
        return self.env.backend_state(state.env)

    def with_backend_state(self, state: PipeState, backend_state: PyTree) -> PipeState:
        return state._replace(env=self.env.with_backend_state(state.env, backend_state))

    def backend_params(self, state: PipeState) -> PyTree:
        bare = with_own_params(self.env, self.batch.params)
        pairs = zip(self.transforms, state.transforms, strict=True)
        levels = (x.level(own) for x, own in pairs if isinstance(x, ChoosesLevels))
        resolved = Setup(level=next(levels, Level())).resolved(bare, lambda _: state.env)
        return resolved.backend_params(state.env)

    def with_params(self, params: PyTree) -> "Pipe":
        if entry := next((x for x in self.transforms if _settings(x)), None):
            raise ValueError(
                f"with_params fixes all parameters, but {entry!r} chooses them. Change its table, "
                "or call with_params before you add it."
            )
        shared, batch = self.batch.with_params(self.params, plain(params), keep=False)
        return self._replace(env=self.env.with_params(shared), _batch=batch)

    def __repr__(self) -> str:
        labels = [env_label(self.env), *(f"  {transform!r}" for transform in self.transforms)]
        shapes = [describe(layer.observation_spec) for layer in self.layers]
        if self.num_envs is not None:
            labels.append(f"  vectorize({self.num_envs})")
            shapes.append(f"{self.num_envs} x {shapes[-1]}")
        width = max(map(len, labels))
        return "\n".join(f"{a:{width}}  {b}" for a, b in zip(labels, shapes, strict=True))


def with_transforms(pipe: Pipe, transforms: Sequence[AnyTransform], **changes: Any) -> Pipe:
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
            if not jit_is_off():
                with contextlib.suppress(NameError):  # It may use an axis that is bound later.
                    require_duties_done(entry, layers[-1])
                require_image_axes(entry, layers[-1])
            if layers[-1].stream:
                require_own_views(layers[-1])
            if layers[-2].lasts:
                needs_relay(layers[-1])  # It raises for a restart that cannot be followed.
        entries.append(entry)
    pipe = _with_one_source(pipe._replace(transforms=tuple(entries), **changes))
    vars(pipe)["layers"] = tuple(layers)  # So that their specs and effects are not traced again.
    return pipe


def _settings(entry: AnyTransform) -> Sequence[Any]:
    """For each of the env's parameters, whether this transform sets it."""
    return entry.sets_params if isinstance(entry, ChoosesLevels) else ()


def _with_one_source(pipe: Pipe) -> Pipe:
    """Returns `pipe`, or raises if a transform would replace a parameter that differs by env."""
    params, paths = list(pipe.batch.params), jax.tree.leaves_with_path(pipe.params)
    for entry in pipe.transforms if jax.tree.leaves(params) else ():
        for i, is_set in enumerate(_settings(entry)):
            if params[i] is not None:
                message = (
                    f"{leaf_name('params', paths[i][0])} has a value for each env, but {entry!r} "
                    "chooses it too. Vary it in one of the two."
                )
                params[i] = checks.guarded(params[i], is_set, message)
    return pipe._replace(_batch=pipe.batch._replace(params=params)) if params else pipe


def _fitted(entry: AnyTransform, env: Layer, batch: OneEnv) -> AnyTransform:
    if entry.stage == "reset":
        batch.require_device(f"it resets itself, and cannot take {entry!r}", "Remove that")
    if entry.stage == "timing":
        batch.require_device(
            f"{entry!r} cannot decide when one env steps or ends, or where it starts",
            "Skip frames, limit time, add endings and choose starts inside the vector env",
        )
    if entry.stage == "timing" and env.reset_mode:
        raise ValueError(
            f"{entry!r} acts at each start, but the env beneath resets by itself. Put it before "
            "that reset."
        )
    if not isinstance(entry, Transform):
        return entry
    entry.check(env)
    entry = entry._fitted(env)  # noqa: SLF001 (a public name could clash with a subclass's)
    if is_learning(env) and not jit_is_off() and Layer(env, entry).effects.restarts:
        raise ValueError(
            f"{entry!r} restarts the env beneath it, which would clear the running statistics "
            "there. Move it before the normalizers."
        )
    return entry


def each_layer(pipe: Pipe) -> list[tuple[AnyTransform, Layer]]:
    """Each transform as it was given, with the layer that it makes."""
    return list(zip(pipe.transforms, pipe.layers[1:], strict=True))


def outside_user_axes(pipe: Pipe) -> Pipe:
    """The pipe without its `axis_name`, for a tool that pools nothing and may run outside them."""
    return pipe._replace(_batch=pipe.batch._replace(user_axes=())) if pipe.batch.user_axes else pipe


def reset_depth(pipe: Pipe) -> int:
    """The depth of the layer that resets. The pipe must have one."""
    return next(layer.depth for layer in pipe.layers if layer.reset_mode)


@compiled
def start_each(
    pipe: Pipe, key: jax.Array, last: PipeState | None, brief: dict[str, Any], counted: Any = None
) -> tuple[PipeState, TimeStep]:
    """Starts each env, after the state `last` if there is one, with its own fields of `Brief`."""

    def start(env: Layer, key: jax.Array, last: Any, brief: Any) -> tuple[PyTree, TimeStep]:
        return (env if last is None else env.following(last)).with_brief(**brief).init(key)

    call = start, key, brief, True if counted is None else counted
    return pipe.batch.run(pipe.env, pipe.transforms, last, call)


@compiled
def step_all(pipe: Pipe, key: jax.Array, state: PipeState, action: PyTree) -> Any:
    step: Any = Layer.step if pipe.transforms else Base.step
    return step_each(pipe, state, (step, key, action, True))


def step_each(pipe: Pipe, state: PipeState, call: Call) -> tuple[PipeState, TimeStep]:
    """Runs a step of each env, after checking that `state` is this pipe's."""
    if not state.statistics and (pooled := nodes(pipe.transforms, Pooled)):
        if is_learning(pipe):
            raise ValueError(
                "state.statistics is (), but the pipe has a live normalizer. Pass the whole state, "
                "or step jf.freeze(env, statistics)."
            )
        # Without them every leaf has an env axis, as a tree search needs.
        whole = state._replace(statistics=tuple(as_arrays(x.statistics) for x in pooled))
        state, timestep = step_each(pipe, whole, call)
        return state._replace(statistics=()), timestep
    key = call[1][0] if call[1].ndim else call[1]
    fresh, start = (state, None) if jit_is_off() else jax.eval_shape(pipe.init, key)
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
