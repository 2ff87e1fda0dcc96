"""The library's own loops, against the same with no copies of their bodies."""

import functools
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp

import jaxframes as jf
from benchmarks import tasks
from benchmarks.harness import Case, batch_size, jitted
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree


def unrolled_loop(fn: Callable[..., PyTree], *args: PyTree) -> Case:
    sides = {"ours": jitted(fn, *args, probed=False)}
    with mock.patch("jaxframes.base.unroll.num_copies", return_value=1):
        sides["rolled"] = jitted(fn, *args, probed=False)
    return Case(sides, {("ours", "rolled"): None}, whole=True)


def advantages() -> Case:
    env = tasks.cartpole().env.pipe(jf.AutoReset()).vectorize(4096)
    steps = jax.jit(lambda: jf.rollout(env, None, KEY, 128)[1])()
    estimate = functools.partial(jf.advantages, discount=0.99, trace_decay=0.95)
    return unrolled_loop(estimate, steps, steps.observation[..., 0], steps.next_observation[..., 0])


def filtered() -> Case:
    first = jax.random.bernoulli(KEY, 0.02, (128, 1024))
    return unrolled_loop(jf.Smooth(0.5).offline, jax.random.normal(KEY, (128, 1024, 12)), first)


def noop_starts() -> Case:
    env = tasks.cartpole().env.pipe(jf.NoopReset(30)).vectorize(batch_size(1024))
    return unrolled_loop(lambda key: env.init(key)[1].observation, KEY)


def priorities() -> Case:
    env = tasks.cartpole().env.pipe(jf.AutoReset()).vectorize(128)
    buffer, action = jf.Replay(env, 2**17, priority_exponent=0.6), jnp.zeros(128, int)

    def step(carry: PyTree, key: jax.Array) -> tuple[PyTree, jax.Array]:
        state, timestep = env.step(key, carry[0], action)
        store = buffer.add(carry[1], action, timestep)
        batch = buffer.sample(store, key, 256)
        store = buffer.set_priorities(store, batch.index, abs(batch.observation[:, 0]))
        return (state, store), batch.observation

    def run(key: jax.Array) -> jax.Array:
        state, timestep = env.init(key)
        return jax.lax.scan(step, (state, buffer.init(timestep)), jax.random.split(key, 64))[1]

    return unrolled_loop(run, KEY)


ESTIMABLE = {"loop-advantages": advantages, "loop-filter": filtered, "loop-noop": noop_starts}
# Its check of the priorities can call the host, so it compiles only for a device that is there.
CASES = ESTIMABLE | {"loop-priorities": priorities}
