"""Real Atari on the host: our layers against ALE's vector env alone."""

import jax
import numpy as np

import jaxframes as jf
from benchmarks.harness import Case, Side, identical
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree

NUM_STEPS = 25


def against_ale(num_envs: int) -> Case:
    """ALE stacks for itself in a Python loop, or gives single frames to a jitted scan of ours.

    Both go on from run to run with the same actions, so they play the same games.
    """
    from ale_py.vector_env import AtariVectorEnv

    actions = np.random.default_rng(0).integers(4, size=(NUM_STEPS, num_envs), dtype=np.int32)
    env = jf.from_gymnasium(AtariVectorEnv("breakout", num_envs, stack_num=1))
    env = env.pipe(jf.FrameStack(4, concatenate=True, padding="zeros"))
    alone = AtariVectorEnv("breakout", num_envs)
    alone.reset()
    alone.reset(seed=int(jax.random.randint(KEY, (), 0, 2**30)))
    state, start = env.init(KEY)
    carry = state, start.observation

    def step(carry: PyTree, action: jax.Array) -> tuple[PyTree, jax.Array]:
        state, timestep = env.step(KEY, carry[0], action)
        return (state, timestep.observation), timestep.reward

    steps = jax.jit(lambda carry: jax.lax.scan(step, carry, actions), donate_argnums=0)

    def ours() -> PyTree:
        nonlocal carry
        carry, rewards = steps(carry)
        return np.array(carry[1]), rewards

    def theirs() -> PyTree:
        rewards = []
        for action in actions:
            stacks, reward, *_ = alone.step(action)
            rewards.append(reward)
        return stacks, np.stack(rewards)

    sides = {"ours": Side(ours), "ALE alone": Side(theirs, check=identical)}
    return Case(sides, {("ours", "ALE alone"): 1 / 1.1})


CASES = {"ale-32": lambda: against_ale(32), "ale-128": lambda: against_ale(128)}
