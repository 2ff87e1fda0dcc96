"""The general transform, and the env that it makes of the one beneath it."""

from typing import Any, ClassVar, Literal

import jax

from jaxframes.core.env import Env
from jaxframes.core.module import Module
from jaxframes.core.timestep import TimeStep, tidy
from jaxframes.core.trees import PyTree, as_arrays

Stage = Literal["timing", "reset", "statistics"] | None
STAGES = ("timing", "reset", "statistics")
INHERITED = (
    "agents",
    "groups",
    "reset_mode",
    "time_limit",
    "draws_each_episode",
    "_grouped_entries",
)


class Transform(Module):
    """Changes an env. It is handed the env beneath it, and is written for one env.

    Its state is a pair: the inner env's, then its own (None if it needs none). Below an
    `AutoReset`, `init` runs at each episode's start. Above one it runs once, and
    `timestep.first` marks the starts. To change only a sequence of values, write a
    `StreamTransform`, which handles all of that.

    Attributes:
        stage: Where it must stand. "timing" (it decides when the env steps or ends) comes
            before "reset", and that before "statistics". None goes anywhere.
        keeps_observations: True if it steps the env once a step and leaves observations
            alone. Compact rollouts and replay need that of whatever follows a `FrameStack`.

    >>> class ActionCost(jf.Transform):
    ...     def step(self, env, key, state, action):
    ...         inner, timestep = env.step(key, state[0], action)
    ...         cost = jnp.where(timestep.valid, jnp.sum(action**2), 0.0)
    ...         return (inner, None), timestep._replace(reward=timestep.reward - cost)
    >>> jf.testing.check_env(jf.from_gymnax("Pendulum-v1").pipe(ActionCost()))
    """

    stage: ClassVar[Stage] = None
    keeps_observations: ClassVar[bool] = False

    def init(self, env: Env, key: jax.Array) -> tuple[tuple[PyTree, PyTree], TimeStep]:
        """Starts `env`, and returns `((its state, own state), timestep)`."""
        inner, timestep = env.init(key)
        return (inner, None), timestep

    def step(
        self, env: Env, key: jax.Array, state: tuple[PyTree, PyTree], action: PyTree
    ) -> tuple[tuple[PyTree, PyTree], TimeStep]:
        """Steps `env`. Split `key` once if you need randomness, else pass it on unchanged."""
        inner, timestep = env.step(key, state[0], action)
        return (inner, state[1]), timestep

    def observation_spec(self, env: Env) -> PyTree:
        """The spec of the observations that come out."""
        return env.observation_spec

    def action_spec(self, env: Env) -> PyTree:
        """The spec of the actions that go in."""
        return env.action_spec

    def attributes(self, env: Env) -> dict[str, Any]:
        """The attributes of `env` that this changes, such as `time_limit`, by name."""
        return {}

    def check(self, env: Env) -> None:
        """Raises or warns if this does not suit `env`. Runs once, when the pipe is built."""


class Layer(Env):
    """An env seen through one transform. A pipe makes these as it runs."""

    def __init__(self, inner: Env, transform: Transform) -> None:
        self.inner = inner
        self.transform = transform
        vars(self).update({name: getattr(inner, name) for name in INHERITED})
        vars(self).update(transform.attributes(inner))

    @property
    def observation_spec(self) -> PyTree:
        return self.transform.observation_spec(self.inner)

    @property
    def action_spec(self) -> PyTree:
        return self.transform.action_spec(self.inner)

    @property
    def backend(self) -> Any:
        return self.inner.backend

    def init(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        return _tidied(self.transform.init(self.inner, key))

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        return _tidied(self.transform.step(self.inner, key, state, action))


def _tidied(result: tuple[PyTree, TimeStep]) -> tuple[PyTree, TimeStep]:
    state, timestep = result
    return jax.tree.map(as_arrays, state), tidy(timestep)


def backend_state(env: Env, state: PyTree) -> PyTree:
    """The innermost env's state, from within a transform."""
    while isinstance(env, Layer):
        env, state = env.inner, state[0]
    return state
