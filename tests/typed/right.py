"""Right uses, in which a type checker must find no error."""

from typing import NamedTuple, assert_type

import jax
import jax.numpy as jnp

import jaxframes as jf


class View(NamedTuple):
    pixels: jax.Array


class Countdown(jf.Env[int]):
    def init(self, key: jax.Array) -> tuple[int, jf.TimeStep]:
        return 3, jf.TimeStep.start(View(jnp.zeros(2)))

    def step(self, key: jax.Array, state: int, action: jax.Array) -> tuple[int, jf.TimeStep]:
        return state - 1, jf.TimeStep.transition(View(jnp.zeros(2)), 1.0, state == 1)


class Gain(jf.StepTransform[None]):
    def __init__(self, gain: float) -> None:
        self.gain = gain


def policy(key: jax.Array, timestep: jf.TimeStep[View], memory: jax.Array) -> jf.PolicyOutput:
    assert_type(timestep.observation.pixels, jax.Array)
    return jf.PolicyOutput(0, policy_state=memory)


def loss(steps: jf.Trajectory[View], batch: jf.Transitions[View]) -> None:
    assert_type(steps.next_observation, View)
    assert_type(batch.observation, View)


key = jax.random.key(0)
skip = jf.FrameSkip((2, 4), interpolation="linear")
env = jf.from_gymnax("Pendulum-v1").pipe(skip, Gain(2), jf.AutoReset(mode="next_step")).vectorize(8)
assert_type(skip, jf.FrameSkip)
assert_type(env.time_limit, int | None)

start = jf.Carry(*env.init(key))
carry, steps = jf.rollout(env, policy, key, 4, start=start, record=["reward", "valid"])
assert_type(carry.state, jf.PipeState)
assert_type(steps.done, jax.Array)
assert_type(jf.rollout(Countdown(), None, key, 4, record="info")[0].state, int)
assert_type(jf.reset_where(env, key, carry.state, carry.timestep, [True] * 8)[0], jf.PipeState)

returns, lengths = jf.evaluate(env, policy, key, 8)
assert_type(lengths, jax.Array)
print(jf.evaluate(env, None, key, 8, record="env_state").env_state)

replay = jf.Replay(env, 1000)
buffer: jf.Replay.State = replay.extend(replay.init(start.timestep), steps, carry.timestep)
assert_type(replay.sample(buffer, key, 4, future="final").discount, jax.Array)
assert_type(jf.freeze(env, jf.get_statistics(carry)), jf.Pipe)
assert_type(jf.SimOnly(jf.Noise(0.1)), jf.Noise)
