"""Attaches stream transforms to an env's observations, actions or rewards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.core.containers import Chain
from jaxframes.core.env import Env
from jaxframes.core.specs import describe, neutral, shapes_of
from jaxframes.core.stream import Key, StreamTransform
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform
from jaxframes.core.trees import PyTree, select, zero_where


def _split_key(stream: StreamTransform, key: jax.Array) -> tuple[jax.Array, Key]:
    if not stream.stochastic:
        return key, None
    env_key, stream_key = jax.random.split(key)
    return env_key, stream_key


class OnObservation(Transform):
    """What a bare stream transform in a pipe stands for."""

    def __init__(self, transform: StreamTransform) -> None:
        self.transform = transform

    def stream(self, env: Env) -> StreamTransform:
        if env.agents is None:
            return self.transform._on_pytrees()
        return self.transform._on_agents(env._grouped_entries)[0]

    def observation_spec(self, env: Env) -> PyTree:
        return self.stream(env).output_spec(env.observation_spec)

    def attributes(self, env: Env) -> dict[str, Any]:
        return {
            "draws_each_episode": env.draws_each_episode or self.transform.stochastic,
            "_grouped_entries": self.transform._on_agents(env._grouped_entries)[1],
        }

    def init(self, env: Env, key: jax.Array) -> tuple[Any, TimeStep]:
        key, stream_key = _split_key(self.transform, key)
        inner, timestep = env.init(key)
        own, y = self.stream(env).init(timestep.observation, key=stream_key)
        return (inner, own), timestep._replace(observation=y, final_observation=y)

    def step(self, env: Env, key: jax.Array, state: Any, action: PyTree) -> tuple[Any, TimeStep]:
        key, stream_key = _split_key(self.transform, key)
        inner, timestep = env.step(key, state[0], action)
        stream, x, first = self.stream(env), timestep.observation, timestep.first
        if env.reset_mode == "same_step":
            own, y, final_y = stream._step_with_final(
                state[1], x, timestep.final_observation, first, stream_key
            )
        else:
            own, y = stream.step(state[1], x, first, key=stream_key)
            final_y = y
        return (inner, own), timestep._replace(observation=y, final_observation=final_y)


class TransitionStreamState(NamedTuple):
    streams: PyTree
    restart: jax.Array  # The next transition is its episode's first.


class _OnTransitions(Transform):
    """Streams with one value a transition.

    A same-step reset's `first` arrives with the old episode's last action and reward, so it
    is kept for the step after.
    """

    keeps_observations = True

    def __init__(self, *transforms: StreamTransform) -> None:
        chain = Chain(*transforms)
        if chain.stage == "statistics":
            raise ValueError(
                f"transforms={transforms!r} holds running statistics, which are for observations. "
                "For rewards, put NormalizeReward(discount) in the pipe."
            )
        self.transforms = chain.transforms

    def _stream(self, env: Env) -> StreamTransform:
        chain = Chain(*self.transforms)
        return chain if env.agents is None else chain._on_agents(frozenset(env.groups or ()))[0]

    def attributes(self, env: Env) -> dict[str, Any]:
        draws = any(transform.draws_each_episode for transform in self.transforms)
        return {"draws_each_episode": env.draws_each_episode or draws}

    def _start(self, env: Env, x: PyTree) -> tuple[TransitionStreamState, PyTree]:
        # Only a placeholder, which the first transition restarts: any key will do.
        streams, y = self._stream(env).init(x, key=jax.random.key(0))
        return TransitionStreamState(streams, jnp.asarray(True)), y

    def _advanced(
        self, env: Env, old: TransitionStreamState, streams: PyTree, timestep: TimeStep
    ) -> TransitionStreamState:
        if env.reset_mode == "next_step":
            streams = select(timestep.valid, streams, old.streams)
        return TransitionStreamState(streams, timestep.first)


class OnAction(_OnTransitions):
    """Applies stream transforms to actions, left to right.

    They restart with each episode's first action.

    Args:
        *transforms: Their last output must be an action of the env beneath.
        spec: The spec of the policy's actions, if that differs from the env's.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.OnAction(jf.Delay(2, padding="zeros")))
    """

    def __init__(self, *transforms: StreamTransform, spec: PyTree = None) -> None:
        super().__init__(*transforms)
        self.spec = spec

    def action_spec(self, env: Env) -> PyTree:
        return env.action_spec if self.spec is None else self.spec

    def check(self, env: Env) -> None:
        made = self._stream(env).output_spec(self.action_spec(env))
        if describe(shapes_of(made)) != describe(shapes_of(env.action_spec)):
            raise ValueError(
                f"{self!r} makes actions of {describe(made)}, but the env takes "
                f"{describe(env.action_spec)}. Pass spec= to say what the policy gives."
            )

    def init(self, env: Env, key: jax.Array) -> tuple[Any, TimeStep]:
        inner, timestep = env.init(key)
        return (inner, self._start(env, neutral(self.action_spec(env)))[0]), timestep

    def step(self, env: Env, key: jax.Array, state: Any, action: PyTree) -> tuple[Any, TimeStep]:
        (inner, own), stream = state, self._stream(env)
        key, stream_key = _split_key(stream, key)
        streams, action = stream.step(own.streams, action, own.restart, key=stream_key)
        inner, timestep = env.step(key, inner, action)
        return (inner, self._advanced(env, own, streams, timestep)), timestep


class OnReward(_OnTransitions):
    """Applies stream transforms to rewards, left to right.

    They restart with each episode's first reward. A step that is not `valid` keeps reward 0.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.OnReward(jf.Scale(0.1), jf.Clip(-1, 1)))
    """

    def init(self, env: Env, key: jax.Array) -> tuple[Any, TimeStep]:
        inner, timestep = env.init(key)
        own, reward = self._start(env, timestep.reward)
        return (inner, own), timestep._replace(reward=zero_where(~timestep.valid, reward))

    def step(self, env: Env, key: jax.Array, state: Any, action: PyTree) -> tuple[Any, TimeStep]:
        (inner, own), stream = state, self._stream(env)
        key, stream_key = _split_key(stream, key)
        inner, timestep = env.step(key, inner, action)
        streams, reward = stream.step(own.streams, timestep.reward, own.restart, key=stream_key)
        timestep = timestep._replace(reward=zero_where(~timestep.valid, reward))
        return (inner, self._advanced(env, own, streams, timestep)), timestep
