"""Pipes out, as brax envs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from jaxframes.adapters.brax import MUJOCO
from jaxframes.adapters.foreign import NO_LIMIT
from jaxframes.base import checks
from jaxframes.base.keys import legacy_key
from jaxframes.base.optional import require
from jaxframes.base.trees import PyTree, for_summing, leaf_name, path_name, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.specs import Box
from jaxframes.core.statistics import is_learning
from jaxframes.core.timestep import TimeStep
from jaxframes.export.exportable import (
    exportable,
    most_substeps,
    one_reward,
    unstaggered,
    with_base_params,
)
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.pipe import Pipe, with_transforms
from jaxframes.transforms.added_reset import before_reset, with_reset
from jaxframes.transforms.auto_reset import AutoReset
from jaxframes.transforms.episode import TimeLimit
from jaxframes.transforms.skip import FrameSkip
from jaxframes.transforms.substeps import SubstepLoop

if TYPE_CHECKING:
    from brax.envs import State


def to_brax(env: Env) -> "BraxExport":
    """A pipe with brax's interface. Give a trainer its `wrap_env_fn` too.

    Observations are flattened, each entry of a dict apart. Entries named "pixels/..." stay images,
    for brax's vision networks. `metrics` are summed over a skip. It has `dt`, `sys` and `render`
    where its env does. brax's and Playground's own wrappers are refused: each episode would replay
    the first start, and the pipe's truncations would count as terminations.

    Args:
        env: A single env or pipe, which the trainer batches.

    >>> env = jf.to_brax(jf.from_brax("fast").pipe(jf.FrameStack(3)))
    >>> batch = env.wrap_env_fn(env, episode_length=100)
    >>> batch.reset(jax.random.split(jax.random.PRNGKey(0), 4)).obs.shape
    (4, 6)
    """
    pipe = exportable(env)
    if pipe.num_envs is not None:
        raise ValueError(
            f"env is vectorized over {env.num_envs}, but brax's trainers batch an env themselves. "
            "Export it before vectorize."
        )
    spec = pipe.action_spec
    if not isinstance(spec, Box) or not jnp.issubdtype(spec.dtype, jnp.floating):
        raise ValueError(f"env takes {spec}, but brax's actions are one array of floats.")
    for path, image in jax.tree.leaves_with_path(pipe.observation_spec):
        if _is_image(path) and len(image.shape) != 3:
            raise ValueError(
                f"{leaf_name('observation', path)} has shape {image.shape}, but brax convolves "
                "[height, width, channels]. Stack with FrameStack(n, axis=-1, concatenate=True)."
            )
    return BraxExport(_summing_metrics(pipe))


def _is_image(path: KeyPath) -> bool:
    """brax's vision networks convolve these entries, and its normalizer leaves them out."""
    return len(path) == 1 and path_name(path).startswith("pixels/")


def _summing_metrics(pipe: Pipe) -> Pipe:
    """brax adds up metrics over an episode, so a skip must not drop those of its sub-steps."""

    def summing(transform: Any, beneath: Env) -> Any:
        if not isinstance(transform, SubstepLoop) or "metrics" not in start_shapes(beneath)[1].info:
            return transform
        return transform._replace(sum_info=(*transform.sum_info, ("metrics",)))

    return with_transforms(pipe, tuple(map(summing, pipe.transforms, pipe.layers)))


def _repeating(pipe: Pipe, limit: TimeLimit, action_repeat: int) -> Pipe:
    """Repeats the whole pipe, as brax's own wrapper would, so its reset moves to the outside."""
    if (own := getattr(pipe.env, "action_repeat", 1)) > 1:
        raise ValueError(
            f"action_repeat={action_repeat}, but the env already repeats each action {own} times, "
            "as its config says. Make it with from_playground(name, action_repeat=1), or give the "
            f"trainer action_repeat=1 and episode_length={limit.num_steps // own}."
        )
    if is_learning(pipe):
        raise ValueError(
            f"action_repeat={action_repeat} would repeat the pipe's running statistics. Freeze "
            "them, or put a FrameSkip in the pipe instead."
        )
    resets = [one for one in pipe.transforms if one.stage == "reset"] or [AutoReset()]
    others = [one for one in pipe.transforms if one.stage != "reset"]
    repeating = with_transforms(pipe, (*others, limit, FrameSkip(action_repeat), *resets))
    return _summing_metrics(repeating)


class BraxExport:
    """The pipe's whole state is `pipeline_state`, and its key is in `info`.

    brax's auto-reset restores only the former, so even there no history leaks and no noise repeats.
    """

    backend = "jaxframes"

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._state_class = require("brax.envs", f"brax {MUJOCO}").State
        self.action_size = pipe.action_spec.low.size

    @property
    def unwrapped(self) -> "BraxExport":
        return self

    @property
    def observation_size(self) -> int | dict[str, int | tuple[int, ...]]:
        specs = self._pipe.observation_spec
        return jax.tree.map_with_path(lambda at, x: x.shape if _is_image(at) else x.low.size, specs)

    @property
    def sys(self) -> Any:
        return self._pipe.backend.sys

    @property
    def dt(self) -> float | jax.Array:
        """The time that one step of the pipe takes."""
        skips = [x for x in self._pipe.transforms if isinstance(x, FrameSkip)]
        substeps = most_substeps(self._pipe)
        if substeps == NO_LIMIT or any(isinstance(x.num_steps, tuple) for x in skips):
            raise AttributeError("This env has no dt, since its skip has no fixed number of steps.")
        return self._pipe.backend.dt * getattr(self._pipe.env, "action_repeat", 1) * substeps

    @property
    def render(self) -> Callable[..., Any]:
        """The env's own `render`, for a list of this export's states or their `pipeline_state`s."""
        draw = self._pipe.backend.unwrapped.render

        def own_state(state: Any) -> Any:
            state = self._pipe.backend_state(getattr(state, "pipeline_state", state))
            return getattr(state, "pipeline_state", state)  # Playground draws its whole state.

        def render(trajectory: Any, *args: Any, **kwargs: object) -> Any:
            many = isinstance(trajectory, list) or type(trajectory) is tuple
            shown = list(map(own_state, trajectory)) if many else own_state(trajectory)
            return draw(shown, *args, **kwargs)

        return render

    def reset(self, rng: jax.Array) -> "State":
        key, rng = jax.random.split(checks.key(rng))
        state, timestep = self._pipe.init(key)
        return self._as_state(unstaggered(state), timestep, rng, {}, {})

    def step(self, state: "State", action: jax.Array) -> "State":
        if "first_obs" in state.info:
            raise ValueError(
                "This export is inside brax's own wrappers, which replay one start and take the "
                "pipe's truncations for terminations. Pass wrap_env_fn=env.wrap_env_fn."
            )
        key, rng = jax.random.split(checks.key(state.info["jaxframes_key"]))
        action = action.reshape(self._pipe.action_spec.shape)
        stepped = self._pipe.step(key, state.pipeline_state, action)
        return self._as_state(*stepped, rng, state.metrics, state.info)

    def _as_state(
        self, state: PyTree, timestep: TimeStep, rng: jax.Array, metrics: Any, info: Any
    ) -> Any:
        """`metrics` and `info` may hold entries of outer wrappers, which are passed on."""
        truncation = (timestep.truncated & ~timestep.terminated).astype(jnp.float32)
        time_out = jnp.asarray(timestep.info.get("time_out", 0), jnp.float32)
        own = {"truncation": truncation, "time_out": jnp.maximum(truncation, time_out)}
        return self._state_class(
            pipeline_state=state,
            obs=jax.tree.map_with_path(
                lambda at, x: x if _is_image(at) else x.ravel(), timestep.observation
            ),
            reward=one_reward(timestep),
            done=timestep.done.astype(jnp.float32),
            metrics=metrics | timestep.info.get("metrics", {}),
            info=info | own | {"jaxframes_key": legacy_key(rng)},
        )

    @staticmethod
    def wrap_env_fn(
        env: "BraxExport",
        episode_length: int = 1000,
        action_repeat: int = 1,
        randomization_fn: Callable[[PyTree], tuple[PyTree, PyTree]] | None = None,
    ) -> "BraxBatch":
        """Stands in for `brax.envs.training.wrap`: fresh starts, and the pipe's own truncations.

        `action_repeat` repeats the whole pipe, so a stack in it holds consecutive steps. No episode
        is staggered, since the trainers wrap the env that they score in the same way.
        """
        if not isinstance(env, BraxExport):
            raise TypeError(f"env={env!r} is no export. Pass eval_env=jf.to_brax(...) too.")
        pipe, limit = env._pipe, TimeLimit(episode_length)  # noqa: SLF001
        if action_repeat == 1:
            pipe = with_reset(before_reset(pipe, limit))
        else:
            pipe = _repeating(pipe, limit, action_repeat)
        params, axes = randomization_fn(pipe.params) if randomization_fn else (None, None)
        return BraxBatch(pipe, pipe.transforms.index(limit), action_repeat, params, axes)


class BraxBatch(BraxExport):
    """Takes a batch of keys, and keeps the episode totals that brax's trainers read."""

    def __init__(
        self, pipe: Pipe, limit_index: int, action_repeat: int, params: PyTree, axes: PyTree
    ) -> None:
        super().__init__(pipe)
        self._limit_index = limit_index
        self._action_repeat, self._params, self._axes = action_repeat, params, axes

    def _one(self, params: PyTree) -> BraxExport:
        return BraxExport(with_base_params(self._pipe, params))

    def reset(self, rng: jax.Array) -> "State":
        def reset_one(params: PyTree, rng: jax.Array) -> Any:
            state = self._one(params).reset(rng)
            totals = {**state.metrics, "sum_reward": state.reward, "length": state.done}
            return _with_totals(state, zeros_like(jax.tree.map(for_summing, totals)), state.done)

        return jax.vmap(reset_one, (self._axes, 0))(self._params, rng)

    def step(self, state: "State", action: jax.Array) -> "State":
        def step_one(params: PyTree, state: Any, action: jax.Array) -> Any:
            counts = state.info["episode_metrics"], state.info["steps"]
            so_far, steps = zero_where(state.info["episode_done"] > 0, counts)
            state = self._one(params).step(self._after_steps(state, steps), action)
            added = {**state.metrics, "sum_reward": state.reward, "length": self._action_repeat}
            totals = {name: so_far[name] + added[name] for name in so_far}
            return _with_totals(state, totals, steps + self._action_repeat)

        return jax.vmap(step_one, (self._axes, 0, 0))(self._params, state, action)

    def _after_steps(self, state: Any, steps: jax.Array) -> Any:
        """Sets the time limit's count. Trainers write `info["steps"]` to stagger their episodes."""
        own = list(state.pipeline_state.transforms)
        own[self._limit_index] = steps.astype(jnp.int32)
        return state.replace(pipeline_state=state.pipeline_state._replace(transforms=tuple(own)))


def _with_totals(state: Any, totals: dict[str, jax.Array], steps: jax.Array) -> Any:
    entries = {"episode_metrics": totals, "episode_done": state.done, "steps": steps}
    return state.replace(info=state.info | entries)
