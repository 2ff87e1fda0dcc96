"""Pipes out, as gymnax envs."""

import copy
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.adapters.foreign import NO_LIMIT
from jaxframes.adapters.gymnax import GymnaxEnv
from jaxframes.adapters.gymnax_endings import find_limit
from jaxframes.base import checks
from jaxframes.base.trees import PyTree, is_key
from jaxframes.core.env import Env, batch_shape, env_label
from jaxframes.core.specs import Discrete, Spec, numpy_for
from jaxframes.export.episode_log import EpisodeLog, counted_ending, finished_episode
from jaxframes.export.exportable import (
    exportable,
    most_substeps,
    one_reward,
    unstaggered,
    with_base_params,
)
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.pipe import Pipe, with_transforms
from jaxframes.pipe.state import PipeState
from jaxframes.transforms.added_reset import before_reset, with_reset
from jaxframes.transforms.episode import EpisodeStats, TimeLimit

if TYPE_CHECKING:
    from gymnax.environments.spaces import Space


def to_gymnax(
    env: Env,
    *,
    step_values: Literal[5, 6] = 6,
    final_observation: bool = True,
    log_episodes: bool | None = None,
) -> "GymnaxExport":
    """A pipe with gymnax's interface, which resets in the same step.

    `info` has both end flags, and any mask as "action_mask".

    Args:
        env: `AutoReset()` is added if it has none. A vectorized one stands in for purejaxrl's
            `VecEnv`: it takes a batch of keys or one key, and pools its running statistics. A
            single env is never staggered, since trainers also score policies on it.
        step_values: 6 for gymnax 1.x, where `step` returns `terminated` and `truncated`. 5 for
            rejax, purejaxrl and gymnax 0.0.9, where it returns `done`.
        final_observation: False leaves it out of `info`, for a trainer that keeps every `info`.
        log_episodes: Add the entries of purejaxrl's `LogWrapper`, from the pipe's `EpisodeStats`
            or else the env's own rewards. This is the default for a vectorized env. Without it,
            a pipe's `EpisodeStats` still fills them where "returned_episode" is true.

    Returns:
        A gymnax env, with `default_params`.

    >>> env = jf.to_gymnax(jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2)), step_values=5)
    >>> observation, state = env.reset(key, env.default_params)
    >>> observation, state, reward, done, info = env.step(key, state, 1, env.default_params)
    """
    pipe = exportable(env)
    pipe.batch.require_device(
        "it lacks the time limit and parameters of gymnax", "Use rollout on it"
    )
    logs = pipe.num_envs is not None if log_episodes is None else log_episodes
    keeps_final = checks.flag("final_observation", final_observation)
    logs = checks.flag("log_episodes", logs)
    return GymnaxExport(pipe, checks.choice("step_values", step_values, (5, 6)), keeps_final, logs)


class ExportParams(NamedTuple):
    """`max_steps_in_episode` counts the pipe's steps. `env` is the adapter's own parameters."""

    max_steps_in_episode: Any
    env: PyTree

    def replace(self, **changes: object) -> "ExportParams":
        return self._replace(**changes)


class GymnaxExport:
    """It has no `step_env`, so a wrapper cannot go around the pipe by forwarding that."""

    def __init__(self, pipe: Pipe, step_values: int, keeps_final: bool, logs: bool) -> None:
        if logs and "episode_return" not in start_shapes(pipe.layers[-1])[1].info:
            # As near the env as it can be, and still see whole episodes.
            at = max(
                (i for i, x in enumerate(pipe.layers) if i and x.effects.joins_episodes), default=0
            )
            counted = *pipe.transforms[:at], EpisodeStats(), *pipe.transforms[at:]
            pipe = with_transforms(pipe, counted)
        self._pipe, self._step_values = pipe, step_values
        self._keeps_final, self._logs = keeps_final, logs
        self.name = env_label(pipe.env)
        # A layer may join episodes without saying how long that makes them.
        silent = (x for x in pipe.layers[1:] if "time_limit" not in x.transform.attributes(x.inner))
        is_known = pipe.time_limit and not any(x.effects.joins_episodes for x in silent)
        self.default_params = ExportParams(pipe.time_limit if is_known else NO_LIMIT, pipe.params)

    def __deepcopy__(self, memo: object) -> "GymnaxExport":
        # The pipe never changes, and its backend may not survive a copy.
        return copy.copy(self)

    def _env(self, params: ExportParams | None) -> Pipe:
        params = self.default_params if params is None else params
        if not isinstance(params, ExportParams):
            raise TypeError(
                f"params is a {type(params).__name__}, not this export's record. Pass "
                "default_params, or default_params.replace(env=params)."
            )
        asked, usual = params.max_steps_in_episode, self.default_params.max_steps_in_episode
        pipe = _with_longer_limits(with_base_params(self._pipe, params.env), asked, usual)
        # Left as it was, it must not cut short an env whose own limit was raised.
        limit = TimeLimit(numpy_for(asked).where(asked == usual, NO_LIMIT, asked))
        pipe = with_reset(before_reset(pipe, limit))
        log = [EpisodeLog(counted_ending(pipe))] * self._logs
        return with_transforms(pipe, (*pipe.transforms, *log))

    def _one_key(self, key: Any) -> jax.Array:
        batch = np.shape(key) if is_key(key) else np.shape(key)[:-1]
        return key[0] if batch == (self._pipe.num_envs,) else key

    def reset(self, key: jax.Array, params: ExportParams | None = None) -> tuple[PyTree, PipeState]:
        state, timestep = self._env(params).init(self._one_key(key))
        return timestep.observation, state if self._pipe.num_envs else unstaggered(state)

    def first_action_mask(self, key: jax.Array, params: ExportParams | None = None) -> PyTree:
        """The mask for the observation of `reset(key, params)`, which has no `info` to hold it."""
        return self._env(params).init(self._one_key(key))[1].action_mask

    def step(
        self,
        key: jax.Array,
        state: PipeState,
        action: PyTree,
        params: ExportParams | None = None,
    ) -> tuple[Any, ...]:
        spec, batch = self._pipe.action_spec, batch_shape(self._pipe)
        if isinstance(spec, Spec) and spec.shape == (1,) and np.shape(action) == batch:
            action = jnp.asarray(action)[..., None]  # gymnax's own envs take it so.
        state, timestep = self._env(params).step(self._one_key(key), state, action)
        names = ["terminated", "truncated"]
        names += ["final_observation"] * self._keeps_final
        names += ["action_mask"] * (timestep.action_mask is not None)
        info = timestep.info | {name: getattr(timestep, name) for name in names}
        if {"episode_return", "episode_length"} <= set(info):
            info = finished_episode(timestep, counted_ending(self._pipe)) | info
        six = self._step_values == 6
        flags = (timestep.terminated, timestep.truncated) if six else (timestep.done,)
        return timestep.observation, state, one_reward(timestep), *flags, info

    def observation_space(self, params: ExportParams | None = None) -> "Space":
        return _space(self._env(params).observation_spec)

    def action_space(self, params: ExportParams | None = None) -> "Space":
        return _space(self._env(params).action_spec)

    @property
    def num_actions(self) -> int:
        spec = self._pipe.action_spec
        return spec.max_n if isinstance(spec, Discrete) else int(np.prod(spec.shape))


def _with_longer_limits(pipe: Pipe, asked: int | jax.Array, usual: int) -> Pipe:
    """The pipe with its own time limits raised, if more steps than `usual` are `asked` for."""
    if usual == NO_LIMIT or (not checks.is_traced(asked) and asked <= usual):
        return pipe
    if any(x.effects.joins_episodes for x in pipe.layers[1:]):  # Those limits are the task's.
        return pipe
    substeps = most_substeps(pipe)

    def raised(limit: int | jax.Array) -> int | jax.Array:
        xp = numpy_for(asked, limit)
        needed = xp.minimum(asked, NO_LIMIT // substeps) * substeps
        new = xp.where(asked > usual, xp.maximum(limit, needed), limit)
        return new if xp is jnp else int(new)

    env = pipe.env
    if isinstance(env, GymnaxEnv) and (own := find_limit(env.backend, env.params)).parameter:
        env = env._replace(params=env.params.replace(**{own.parameter: raised(own.steps)}))
    elif (
        env.time_limit and not checks.is_traced(asked) and raised(0) > env.time_limit + substeps - 1
    ):
        raise ValueError(
            f"max_steps_in_episode={asked}, but the env itself stops after {env.time_limit} steps. "
            "Raise its limit where you make it."
        )
    transforms = [
        x._replace(num_steps=raised(x.num_steps)) if isinstance(x, TimeLimit) else x
        for x in pipe.transforms
    ]
    return with_transforms(pipe._replace(env=env), transforms)


def _space(spec: PyTree) -> Any:
    from gymnax.environments import spaces

    if isinstance(spec, Discrete) and spec.shape == ():
        return spaces.Discrete(spec.n)
    if isinstance(spec, Spec):
        return spaces.Box(spec.low, spec.high, spec.shape, spec.dtype)
    if isinstance(spec, dict):
        return spaces.Dict({name: _space(part) for name, part in spec.items()})
    return spaces.Tuple([_space(part) for part in spec])
