"""Stacks alone, offline and in replay."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxframes as jf
from benchmarks import by_hand, tasks
from benchmarks.harness import Case, Side, Targets, batch_size, compiled, equal, jitted
from benchmarks.loops import after, probe
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree


def stack_alone(
    depth: int, shape: tuple[int, ...], dtype: Any, num_envs: int, targets: Targets
) -> Case:
    num_envs = batch_size(num_envs)
    frames = jax.random.randint(KEY, (4, num_envs, *shape), 0, 255).astype(dtype)
    firsts = jax.random.bernoulli(KEY, 0.02, (64, num_envs))

    def side(
        init: Callable[..., Any],
        step: Callable[..., Any],
        stacks: Callable[..., Any],
        **fields: Any,
    ) -> Side:
        def run(frames: jax.Array, firsts: jax.Array) -> PyTree:
            def body(state: PyTree, t: jax.Array) -> tuple[PyTree, PyTree]:
                probes = probe(stacks(state))
                return jax.vmap(step)(state, frames[t % 4], after(probes, firsts[t])), probes

            state, probes = jax.lax.scan(body, jax.vmap(init)(frames[0]), jnp.arange(64))
            return stacks(state), probes

        return jitted(run, frames, firsts, **fields)

    def tiled(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (depth, *shape))

    stack = jf.FrameStack(depth)
    sides = {
        "ours": side(stack.init, lambda s, x, first: stack.step(s[0], x, first), lambda s: s[1])
    }
    for way, push in by_hand.PUSHES.items():

        def step(
            stack: jax.Array, x: jax.Array, first: jax.Array, push: Callable[..., Any] = push
        ) -> jax.Array:
            return jnp.where(first, tiled(x), push(stack, x, 0))

        sides[f"typical/{way}"] = side(tiled, step, lambda s: s)

    # The limit: read one array of the output's size, and write another.
    def copy(state: PyTree, x: jax.Array, first: jax.Array) -> tuple[PyTree, PyTree]:
        return state[0], state[0] + first.astype(dtype)

    sides["one copy"] = side(
        lambda x: (jax.lax.optimization_barrier(tiled(x)),) * 2, copy, lambda s: s[1], check=None
    )
    return Case(sides, targets)


def offline() -> Case:
    import torch
    from tensordict import TensorDict
    from torchrl.envs.transforms import CatFrames

    rng = np.random.default_rng(0)
    frames, done = (
        rng.integers(0, 255, (16, 256, 1, 84, 84), np.uint8),
        rng.random((16, 256)) < 0.02,
    )
    stack, first = jf.FrameStack(4, concatenate=True), jf.first_from_done(done, time_axis=1)
    ours = jitted(
        lambda *data: stack.offline(*data, time_axis=1), jnp.asarray(frames), first, probed=False
    )
    data = {"pixels": torch.tensor(frames), ("next", "done"): torch.tensor(done[..., None])}
    data = TensorDict(data, [16, 256], names=[None, "time"])
    peer = CatFrames(4, dim=-3, in_keys=["pixels"], out_keys=["stacks"])
    torchrl = Side(lambda: peer(data.copy())["stacks"].numpy(), check=equal)
    copy = jitted(jnp.invert, ours.run(), check=None, probed=False)
    limits = {"temporary memory over output": (ours.temporary_bytes / (4 * frames.size), 0.99)}
    sides = {"ours": ours, "TorchRL": torchrl, "one copy": copy}
    return Case(sides, {("ours", "TorchRL"): None, ("ours", "one copy"): 1}, limits)


def replay_growth() -> Case:
    """Adding and sampling in a full buffer, whose state is donated."""
    env = tasks.cartpole().env.pipe(jf.AutoReset(), jf.FrameStack(4)).vectorize(100)
    action = jnp.zeros(100, int)

    def side(capacity: int) -> Side:
        replay = jf.Replay(env, capacity, n_step=3)

        def step(carry: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
            state, timestep = env.step(key, carry[0], action)
            buffer = replay.add(carry[1], action, timestep)
            return (state, buffer), replay.sample(buffer, key, 64)

        def steps(carry: PyTree) -> tuple[PyTree, PyTree]:
            return jax.lax.scan(step, carry, jax.random.split(KEY, 200))

        state, timestep = env.init(KEY)
        carry = state, replay.init(timestep)
        program, seconds = compiled(steps, carry, donate_argnums=0)

        def run() -> PyTree:
            nonlocal carry
            carry, batches = program(carry)
            return batches

        while carry[1].num_added < capacity // 100:
            run()
        return Side(run, seconds, hlo=program.as_text)

    return Case({"1,000,000": side(10**6), "10,000": side(10**4)}, {("1,000,000", "10,000"): None})


CASES = {
    "stack-4": lambda: stack_alone(
        4, (84, 84), jnp.uint8, 256, {("ours", "typical"): 1, ("ours", "one copy"): None}
    ),
    "stack-32": lambda: stack_alone(
        32,
        (48,),
        jnp.float32,
        1024,
        {("ours", "typical"): 1, ("ours", "one copy"): None},
    ),
    "offline": offline,
    "replay": replay_growth,
}
