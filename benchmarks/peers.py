"""Other libraries, each on what it can do."""

from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

import jaxframes as jf
from benchmarks import loops, tasks
from benchmarks.harness import Case, Check, Side, alike, batch_size, equal, jitted
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree


def _peer(
    reset: Callable[..., Any], step: Callable[..., Any], actions: PyTree, check: Check = alike
) -> Side:
    """`reset(keys)` and `step(keys, state, action)` of a batch, with the state first."""
    size = actions.shape[1]

    def advance(key: jax.Array, carry: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
        state, observation, reward, done = step(jax.random.split(key, size), carry[0], action)
        return (state, observation), (reward, done)

    run = loops.loop(advance, lambda carry: (carry[1],))
    return jitted(
        lambda key, a: run(reset(jax.random.split(key, size)), a), KEY, actions, check=check
    )


def against_stoa(make_task: Callable[[], tasks.Task]) -> Case:
    """A reset and a zero-padded stack on the last axis. Stoa has no frame skip."""
    import stoa
    from stoa.utility_wrappers.frame_stacking import FrameStackingWrapper

    task = make_task()

    class Bare(stoa.Environment):
        # Stoa's own gymnax adapter would reset a second time, and needs the five-value step.
        def reset(self, rng_key: jax.Array, env_params: None = None) -> tuple[PyTree, PyTree]:
            observation, state = task.raw.reset(rng_key)
            return state, stoa.TimeStep(
                stoa.StepType.FIRST, jnp.zeros(()), jnp.ones(()), observation, {}
            )

        def step(self, state: PyTree, action: PyTree, env_params: None = None) -> tuple[Any, ...]:
            observation, state, reward, done = task.raw.step(KEY, state, action)
            kind = jnp.where(done, stoa.StepType.TERMINATED, stoa.StepType.MID)
            return state, stoa.TimeStep(kind, jnp.float32(reward), 1.0 - done, observation, {})

        def observation_space(self, env_params: None = None) -> stoa.ArraySpace:
            return stoa.ArraySpace(task.env.observation_spec.shape, jnp.float32)

        action_space = state_space = observation_space

    peer = stoa.AutoResetWrapper(FrameStackingWrapper(stoa.AddRNGKey(Bare()), 4, flatten=False))

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        state, timestep = peer.reset(key)
        return state, timestep.observation

    def step(key: jax.Array, state: PyTree, action: PyTree) -> tuple[Any, ...]:
        state, timestep = peer.step(state, action)
        return state, timestep.observation, timestep.reward, timestep.done()

    env = task.env.pipe(jf.AutoReset(), jf.FrameStack(4, axis=-1, padding="zeros"))
    sides = {"ours": loops.ours(env.vectorize(task.num_envs), task.actions())}
    sides["Stoa"] = _peer(jax.vmap(reset), jax.vmap(step), task.actions())
    return Case(sides, {("ours", "Stoa"): 1})


def against_jaxnasium(make_task: Callable[[], tasks.Task], name: str) -> Case:
    """A reset and a stack. jaxnasium has no frame skip."""
    from jaxnasium.wrappers import FrameStackWrapper, GymnaxWrapper

    task, peer = make_task(), FrameStackWrapper(GymnaxWrapper(gymnax.make(name)[0]), 4)

    def step(key: jax.Array, state: PyTree, action: PyTree) -> tuple[Any, ...]:
        timestep, state = peer.step(key, state, action)
        return (
            state,
            timestep.observation,
            timestep.reward,
            timestep.terminated | timestep.truncated,
        )

    sides = {"ours": loops.ours(loops.pipe(task, skip=None), task.actions())}
    sides["jaxnasium"] = _peer(
        jax.vmap(lambda k: peer.reset(k)[::-1]), jax.vmap(step), task.actions()
    )
    return Case(sides, {("ours", "jaxnasium"): 1})


def against_brax() -> Case:
    """A time limit and a cached reset. No skip: brax's runs past endings."""
    from brax.envs import training

    task = tasks.hopper()._replace(num_steps=24)
    peer = training.wrap(task.env.backend, episode_length=1000)

    def reset(keys: jax.Array) -> tuple[PyTree, PyTree]:
        state = peer.reset(jax.random.key_data(keys))
        return state, state.obs

    def step(keys: jax.Array, state: PyTree, action: PyTree) -> tuple[Any, ...]:
        state = peer.step(state, action)
        return state, state.obs, state.reward, state.done > 0

    env = task.env.pipe(jf.TimeLimit(1000), jf.AutoReset(strategy="cached")).vectorize(
        task.num_envs
    )
    sides = {
        "ours": loops.ours(env, task.actions()),
        "brax": _peer(reset, step, task.actions(), equal),
    }
    return Case(sides, {("ours", "brax"): None})


def against_gymnasium() -> Case:
    """Times are per env step, each side at a batch size that suits it."""
    import gymnasium

    class Skip(gymnasium.Wrapper):
        def step(self, action: PyTree) -> tuple[Any, ...]:
            total = 0
            for _ in range(4):
                observation, reward, terminated, truncated, info = self.env.step(action)
                total += reward
                if terminated or truncated:
                    break
            return observation, total, terminated, truncated, info

    def make() -> gymnasium.Env:
        return gymnasium.wrappers.FrameStackObservation(Skip(gymnasium.make("CartPole-v1")), 4)

    task = tasks.cartpole()
    peer = gymnasium.vector.SyncVectorEnv([make] * 64, autoreset_mode="SameStep")
    actions = np.asarray(task.actions()[:, :64])

    def run() -> PyTree:
        peer.reset(seed=0)
        return [np.array(x) for x in zip(*(peer.step(a)[1:3] for a in actions), strict=True)]

    ours = loops.ours(loops.pipe(task), task.actions(), work=task.num_envs)
    theirs = Side(run, work=64, check=lambda a, b: alike(a[1][1], b))
    return Case({"ours": ours, "Gymnasium": theirs}, {("ours", "Gymnasium"): 200})


def against_envelope(name: str, num_envs: int, num_steps: int) -> Case:
    """Its pool holds one start for 16 envs, which they may share. Ours are each env's own."""
    import envelope

    env, size = jf.from_gymnax(name), batch_size(num_envs)
    actions = jax.random.randint(KEY, (num_steps, size), 0, env.action_spec.n)
    bare = envelope.create(f"{'craftax' if 'Craftax' in name else 'gymnax'}::{name}")
    peer = envelope.PooledInitVmapWrapper(bare, batch_size=size, pool_size=size // 16)

    def reset(keys: jax.Array) -> tuple[PyTree, PyTree]:
        state, info = peer.init(keys[0])
        return state, info.obs

    def step(keys: jax.Array, state: PyTree, action: PyTree) -> tuple[Any, ...]:
        state, info = peer.step(state, action)
        return state, info.obs, info.reward, info.terminated | info.truncated

    batch = env.pipe(jf.AutoReset()).vectorize(size)
    sides = {"ours": loops.ours(batch, actions), "Envelope": _peer(reset, step, actions)}
    return Case(sides, {("ours", "Envelope"): 1})


CASES = {
    "stoa-cartpole": lambda: against_stoa(tasks.cartpole),
    "stoa-breakout": lambda: against_stoa(tasks.breakout),
    "jaxnasium-cartpole": lambda: against_jaxnasium(tasks.cartpole, "CartPole-v1"),
    "jaxnasium-breakout": lambda: against_jaxnasium(tasks.breakout, "Breakout-MinAtar"),
    "envelope-cartpole": lambda: against_envelope("CartPole-v1", 4096, 64),
    "envelope-breakout": lambda: against_envelope("Breakout-MinAtar", 1024, 32),
    "envelope-craftax": lambda: against_envelope("Craftax-Classic-Symbolic-v1", 256, 128),
    "brax-wrappers": against_brax,
    "gymnasium": against_gymnasium,
}
