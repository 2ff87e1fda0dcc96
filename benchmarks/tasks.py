"""The envs that are measured, each as a jaxframes env and as raw functions."""

from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments.classic_control import Pendulum
from gymnax.environments.spaces import Box

import jaxframes as jf
from benchmarks.by_hand import Outcome, Raw
from benchmarks.harness import batch_size
from jaxframes.base.trees import PyTree

KEY = jax.random.key(0)


class Task(NamedTuple):
    env: jf.Env
    raw: Raw
    num_envs: int
    num_steps: int

    def actions(self) -> PyTree:
        keys = jax.random.split(KEY, (self.num_steps, self.num_envs))
        return jax.jit(jax.vmap(jax.vmap(self.env.action_spec.sample)))(keys)


def raw_gymnax(env: Any, params: PyTree) -> Raw:
    def step(key: jax.Array, state: PyTree, action: PyTree) -> Outcome:
        observation, state, reward, done, _ = env.step_env(key, state, action, params)
        return observation, state, reward, done | (state.time >= params.max_steps_in_episode)

    return Raw(lambda key: env.reset_env(key, params), step, env.get_obs)


def from_gymnax(name: str, num_envs: int, num_steps: int) -> Task:
    return Task(jf.from_gymnax(name), raw_gymnax(*gymnax.make(name)), num_envs, num_steps)


def cartpole() -> Task:
    return from_gymnax("CartPole-v1", batch_size(4096), 64)


def breakout() -> Task:
    return from_gymnax("Breakout-MinAtar", batch_size(1024), 32)


def draw(state: PyTree) -> jax.Array:
    """The pendulum as 84x84 bytes: a rod with a soft edge."""
    y, x = jnp.meshgrid(jnp.linspace(1, -1, 84), jnp.linspace(-1, 1, 84), indexing="ij")
    dx, dy = jnp.sin(state.theta), jnp.cos(state.theta)
    along = jnp.clip(x * dx + y * dy, 0, 0.8)
    squared_distance = (x - along * dx) ** 2 + (y - along * dy) ** 2
    return (255 * jnp.exp(-squared_distance / 0.01)).astype(jnp.uint8)


def too_fast(state: PyTree) -> jax.Array:
    """An extra ending, so that a batch's episodes are out of step."""
    return jnp.abs(state.theta_dot) > 7.5


def rendered() -> Task:
    task = from_gymnax("Pendulum-v1", batch_size(128), 64)

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        state = task.raw.reset(key)[1]
        return draw(state), state

    def step(key: jax.Array, state: PyTree, action: PyTree) -> Outcome:
        _, state, reward, done = task.raw.step(key, state, action)
        return draw(state), state, reward, done | too_fast(state)

    def rewrite(timestep: jf.TimeStep, state: PyTree, action: PyTree) -> jf.TimeStep:
        return timestep._replace(observation=draw(state), terminated=too_fast(state))

    return task._replace(env=task.env.pipe(jf.Rewrite(rewrite)), raw=Raw(reset, step, draw))


class DrawnPendulum(Pendulum):
    def get_obs(self, state: PyTree, params: PyTree = None, key: Any = None) -> jax.Array:
        return draw(state)

    def observation_space(self, params: PyTree) -> Box:
        return Box(0, 255, (84, 84), jnp.uint8)

    def step_env(self, *args: Any) -> tuple[Any, ...]:
        frame, state, reward, done, info = super().step_env(*args)
        return frame, state, reward, done | too_fast(state), info


def drawn() -> Task:
    """The same game as `rendered`, from an env that draws its own frames."""
    env = DrawnPendulum()
    return Task(jf.from_gymnax(env), raw_gymnax(env, env.default_params), batch_size(128), 64)


def hopper() -> Task:
    env = jf.from_brax("hopper", backend="spring")

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        state = env.backend.reset(jax.random.key_data(key))
        return state.obs, state

    def step(key: jax.Array, state: PyTree, action: PyTree) -> Outcome:
        state = env.backend.step(state.replace(metrics=dict(state.metrics)), action)
        return state.obs, state, state.reward, state.done > 0

    # The observation is part of the state, so there is no cleverer way to write the skip.
    return Task(env, Raw(reset, step, None), batch_size(128), 6)
