"""Pipes out, as gymnax envs."""

from typing import Any, Literal, NamedTuple

import chex
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env, env_label
from jaxframes.core.pipe import Pipe, PipeState
from jaxframes.core.specs import Discrete, Spec
from jaxframes.export.shared import exportable, with_base_params, with_reset
from jaxframes.transforms.episode import TimeLimit


def to_gymnax(env: Env, *, step_values: Literal[5, 6] = 6) -> "GymnaxExport":
    """A pipe with gymnax's interface, which resets in the same step.

    Args:
        env: A single env. `AutoReset()` is added if it has none.
        step_values: 6 for gymnax 1.x, where `step` returns `terminated` and `truncated`. 5 for
            rejax, purejaxrl and gymnax 0.0.9, where it returns `done`. Either way `info` has both
            flags and `final_observation`.

    >>> env = jf.to_gymnax(jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2)), step_values=5)
    >>> observation, state = env.reset(key, env.default_params)
    >>> observation, state, reward, done, info = env.step(key, state, 1, env.default_params)
    """
    return GymnaxExport(exportable(env), checks.choice("step_values", step_values, (5, 6)))


class ExportParams(NamedTuple):
    """`max_steps_in_episode` counts the pipe's steps. `env` is the adapter's own parameters."""

    max_steps_in_episode: Any
    env: PyTree

    def replace(self, **changes: Any) -> "ExportParams":
        return self._replace(**changes)


class GymnaxExport:
    """It has no `step_env`, so a wrapper cannot go around the pipe by forwarding that."""

    def __init__(self, pipe: Pipe, step_values: int) -> None:
        self._pipe, self._step_values = pipe, step_values
        self.name = env_label(pipe.env)
        self.default_params = ExportParams(pipe.time_limit or 2**31 - 1, pipe.params)

    def __deepcopy__(self, memo: Any) -> "GymnaxExport":
        # rejax copies its env. This one never changes, and a backend may not survive a copy.
        return self

    def _env(self, params: ExportParams | None) -> Pipe:
        params = self.default_params if params is None else params
        if not isinstance(params, ExportParams):
            raise TypeError(
                f"params is a {type(params).__name__}, not this export's record. Pass "
                "default_params, or default_params.replace(env=params)."
            )
        return with_reset(
            with_base_params(self._pipe, params.env), TimeLimit(params.max_steps_in_episode)
        )

    def reset(
        self, key: chex.PRNGKey, params: ExportParams | None = None
    ) -> tuple[PyTree, PipeState]:
        state, timestep = self._env(params).init(key)
        return timestep.observation, state

    def step(
        self,
        key: chex.PRNGKey,
        state: PipeState,
        action: PyTree,
        params: ExportParams | None = None,
    ) -> tuple[Any, ...]:
        state, timestep = self._env(params).step(key, state, action)
        names = ("terminated", "truncated", "final_observation")
        info = timestep.info | {name: getattr(timestep, name) for name in names}
        six = self._step_values == 6
        flags = (timestep.terminated, timestep.truncated) if six else (timestep.done,)
        return timestep.observation, state, timestep.reward, *flags, info

    def observation_space(self, params: ExportParams | None = None) -> Any:
        return _space(self._env(params).observation_spec)

    def action_space(self, params: ExportParams | None = None) -> Any:
        return _space(self._env(params).action_spec)

    @property
    def num_actions(self) -> int:
        spec = self._pipe.action_spec
        return spec.n if isinstance(spec, Discrete) else int(np.prod(spec.shape))


def _space(spec: PyTree) -> Any:
    from gymnax.environments import spaces

    if isinstance(spec, Discrete) and spec.shape == ():
        return spaces.Discrete(spec.n)
    if isinstance(spec, Spec):
        return spaces.Box(spec.low, spec.high, spec.shape, spec.dtype)
    if isinstance(spec, dict):
        return spaces.Dict({name: _space(part) for name, part in spec.items()})
    return spaces.Tuple([_space(part) for part in spec])
