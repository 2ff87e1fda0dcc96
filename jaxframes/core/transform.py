"""Transforms of an env: the general kind, and the kind that steps it once."""

from typing import Any, ClassVar, Generic, Literal, Self, TypeAlias, cast

import jax

from jaxframes.base.keys import HOOK_SALT
from jaxframes.base.module import Module, honour_overrides
from jaxframes.base.trees import PyTree, new_containers, select
from jaxframes.core.env import Env, State
from jaxframes.core.timestep import TimeStep

Stage = Literal["timing", "reset", "statistics"] | None
STAGES = ("timing", "reset", "statistics")
Key: TypeAlias = jax.Array | None
Pair = tuple[PyTree, PyTree]  # The state of the env beneath, and the transform's own.


class Transform(Module):
    """A wrapper that changes an env in any way. It steps that env, and is written for just one.

    Use it to step that env several times, or to reach the backend's state or parameters. A
    `StepTransform` or a `StreamTransform` is simpler for everything else.

    Its state is a pair: the inner env's, then its own (None if it needs none). Below an
    `AutoReset`, `init` runs at each episode's start. Above one it runs once, and
    `timestep.first` marks the starts.

    Attributes:
        stage: Where it must stand. "timing" (it decides when the env steps or ends) comes
            before "reset", and that before "statistics". None goes anywhere.
        keeps_observations: Compact rollouts and replay need whatever follows a window to step
            the env once and leave its observations alone. They find that out by tracing. Set
            this to True only to vouch for a transform that they refuse.

    >>> class Push(jf.Transform):
    ...     def step(self, env, key, state, action):
    ...         cart = env.backend_state(state[0])
    ...         inner = env.with_backend_state(state[0], cart.replace(x_dot=cart.x_dot + 0.1))
    ...         inner, timestep = env.step(key, inner, action)
    ...         return (inner, None), timestep
    >>> jf.testing.check_env(jf.from_gymnax("CartPole-v1").pipe(Push()))
    """

    stage: ClassVar[Stage] = None
    keeps_observations: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        honour_overrides(cls, Transform, ("keeps_observations",))

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        """Starts `env`, and returns `((its state, own state), timestep)`."""
        inner, timestep = env.init(key)
        return (inner, None), timestep

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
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

    def _fitted(self, env: Env) -> Self:
        """The copy that the pipe keeps, which may note something of `env`."""
        return self


class StepTransform(Transform, Generic[State]):
    """Changes the action on its way down and the timestep on its way up, around one step.

    Override any of the three hooks. Each returns the transform's own state first. They get `env`,
    the env beneath, for its specs and attributes, and do not step it.

    Below an `AutoReset`, `start` runs at each episode's start. Above one, `on_timestep` must
    restart the state where `timestep.first` is true, or the pipe refuses it. Subclass
    `StepTransform[MyState]` to have a type checker follow the state.

    Attributes:
        stochastic: True if a hook needs `key`. Otherwise each is given None.

    >>> class ActionCost(jf.StepTransform):
    ...     def on_timestep(self, env, state, timestep, action, key):
    ...         cost = jnp.where(timestep.valid, jnp.sum(action**2), 0.0)
    ...         return state, timestep._replace(reward=timestep.reward - cost)
    >>> jf.testing.check_transform(ActionCost(), jf.from_gymnax("Pendulum-v1"))
    """

    stochastic: bool = False

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[State, TimeStep]:
        """Returns `(state, timestep)`, given the timestep from `env.init`."""
        return cast(State, None), timestep

    def on_action(self, env: Env, state: State, action: PyTree, key: Key) -> tuple[State, PyTree]:
        """Returns `(state, the action for env)`. A next-step reset discards both."""
        return state, action

    def on_timestep(
        self, env: Env, state: State, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[State, TimeStep]:
        """Returns `(state, timestep)`. `action` is the one that `on_action` was given."""
        return state, timestep

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        key, own_key = self._split(key)
        inner, timestep = env.init(key)
        own, timestep = self.start(env, timestep, own_key)
        return (inner, own), timestep

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        key, own_key = self._split(key)
        own, inner_action = self.on_action(env, *new_containers((state[1], action)), own_key)
        inner, timestep = env.step(key, state[0], inner_action)
        if env.reset_mode == "next_step":
            own = select(timestep.valid, own, state[1])
        if own_key is not None and type(self).on_action is not StepTransform.on_action:
            own_key = jax.random.fold_in(own_key, HOOK_SALT)
        own, timestep = self.on_timestep(env, own, timestep, action, own_key)
        return (inner, own), timestep

    def _split(self, key: jax.Array) -> tuple[jax.Array, Key]:
        """A key for the env beneath, and one for the hooks."""
        if not self.stochastic:
            return key, None
        env_key, own_key = jax.random.split(key)
        return env_key, own_key


class EachTimestep(StepTransform[None]):
    """Has no state, so what `start` does to the first timestep it does to every one."""

    def on_timestep(
        self, env: Env, state: None, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[None, TimeStep]:
        return self.start(env, timestep, key)
