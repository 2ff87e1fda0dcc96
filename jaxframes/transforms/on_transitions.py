"""Attaches stream transforms to an env's actions or rewards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.keys import constant_like
from jaxframes.base.trees import PyTree, map_nodes, nodes, select, zero_where
from jaxframes.core.env import Env
from jaxframes.core.specs import describe, neutral, shapes_of
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Key, Pair, StepTransform
from jaxframes.pipe.containers import Chain
from jaxframes.pipe.layer import Layer
from jaxframes.pipe.per_agent import on_agents
from jaxframes.streams.delay import Delay
from jaxframes.streams.filters import Hold, Sticky
from jaxframes.streams.noise import Noise
from jaxframes.transforms.masks import mask_varies
from jaxframes.transforms.reward_delay import RewardDelay


class TransitionStreamState(NamedTuple):
    streams: PyTree
    restart: jax.Array  # The next transition is its episode's first.


class _OnTransitions(StepTransform):
    """Streams with one value a transition.

    A same-step reset's `first` arrives with the old episode's last action and reward, so it
    is kept for the step after.
    """

    def __init__(self, *transforms: StreamTransform) -> None:
        chain = Chain(*transforms)
        if chain.stage == "statistics":
            raise ValueError(
                f"transforms={transforms!r} holds running statistics, which are for observations. "
                "For rewards, put NormalizeReward(discount) in the pipe."
            )
        self.transforms = chain.transforms

    @property
    def stochastic(self) -> bool:  # type: ignore[override]
        return any(transform.stochastic for transform in self.transforms)

    def stream(self, env: Env) -> StreamTransform:
        chain = Chain(*self.transforms)
        return chain if env.agents is None else on_agents(chain, frozenset(env.groups or ()))[0]

    def attributes(self, env: Env) -> dict[str, Any]:
        # The streams draw at an episode's first step, which a trace of `init` does not show.
        draws = any(transform.draws_each_episode for transform in self.transforms)
        return {"draws_each_episode": True} if draws else {}

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, timestep = env.init(key)
        # The streams' first state is a placeholder, which the first transition restarts.
        own, timestep = self.start(env, timestep, constant_like(key))
        return (inner, own), timestep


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

    def leaves_bounds(self, env: Env) -> bool:
        """Whether it shows the env's bounds as its own, though it may map them to beyond those."""
        chain = self._replace(transforms=map_nodes(lambda _: Chain(), self.transforms, Noise))
        made = [] if self.spec else jax.tree.leaves(chain.stream(env).output_spec(env.action_spec))
        return any(
            not checks.is_traced(a.low, a.high, b.low, b.high)
            and ((a.low < b.low) | (a.high > b.high)).any()
            for a, b in zip(made, jax.tree.leaves(env.action_spec), strict=False)
        )

    def check(self, env: Env) -> None:
        made = self.stream(env).output_spec(self.action_spec(env))
        if describe(shapes_of(made)) != describe(shapes_of(env.action_spec)):
            raise ValueError(
                f"{self!r} makes actions of {describe(made)}, but the env takes "
                f"{describe(env.action_spec)}. Pass spec= to say what the policy gives."
            )
        if jax.tree.leaves(Layer(env, self).start_shapes[0][1].streams) and mask_varies(env):
            raise ValueError(
                f"{self!r} runs actions in steps that they were not chosen for, where the env's "
                "action mask may forbid them. If the env tolerates that, first drop the masks with "
                "Rewrite(lambda timestep, *_: timestep._replace(action_mask=None))."
            )

    def start(
        self, env: Env, timestep: TimeStep, key: Key
    ) -> tuple[TransitionStreamState, TimeStep]:
        streams, _ = self.stream(env).init(neutral(self.action_spec(env)), key=key)
        return TransitionStreamState(streams, jnp.asarray(True)), timestep

    def on_action(
        self, env: Env, state: TransitionStreamState, action: PyTree, key: Key
    ) -> tuple[TransitionStreamState, PyTree]:
        streams, action = self.stream(env).step(state.streams, action, state.restart, key=key)
        return state._replace(streams=streams), action

    def on_timestep(
        self, env: Env, state: TransitionStreamState, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[TransitionStreamState, TimeStep]:
        return state._replace(restart=timestep.first), timestep


class OnReward(_OnTransitions):
    """Applies stream transforms to rewards, left to right.

    They restart with each episode's first reward. A step that is not `valid` keeps reward 0. A
    `Delay` pays nothing until the first reward is due, and all that it still holds at an ending.

    Args:
        *transforms: The streams.

    Raises:
        ValueError: If one has running statistics, for which there is `NormalizeReward`, or would
            pay a reward twice.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.OnReward(jf.Scale(0.1), jf.Clip(-1, 1)))
    """

    def check(self, env: Env) -> None:
        for part in nodes(self.transforms, Hold | Sticky | Delay):
            if not isinstance(part, Delay) or (part.stochastic and part.resample == "step"):
                raise ValueError(
                    f"{self!r} would pay some rewards twice and others never. For a late reward, "
                    "use a Delay that is steady within an episode."
                )

    def _paying(self, env: Env, timestep: TimeStep) -> StreamTransform:
        paying = map_nodes(lambda delay: RewardDelay(delay, timestep.done), self.transforms, Delay)
        return self._replace(transforms=paying).stream(env)

    def start(
        self, env: Env, timestep: TimeStep, key: Key
    ) -> tuple[TransitionStreamState, TimeStep]:
        streams, reward = self._paying(env, timestep).init(timestep.reward, key=key)
        return TransitionStreamState(streams, jnp.asarray(True)), timestep._replace(reward=reward)

    def on_timestep(
        self, env: Env, state: TransitionStreamState, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[TransitionStreamState, TimeStep]:
        stream = self._paying(env, timestep)
        streams, reward = stream.step(state.streams, timestep.reward, state.restart, key=key)
        if env.reset_mode == "next_step":
            streams = select(timestep.valid, streams, state.streams)
        timestep = timestep._replace(reward=zero_where(~timestep.valid, reward))
        return TransitionStreamState(streams, timestep.first), timestep
