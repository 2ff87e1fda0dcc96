"""What the abstraction costs: a long pipe, the wait for it, grouping, building, and calls."""

import functools
from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp

import jaxframes as jf
from benchmarks import by_hand, loops, main_job, tasks
from benchmarks.harness import Case, Side, alike, batch_size, equal, for_platform, jitted
from benchmarks.tasks import KEY
from jaxframes.base.checks import guarded
from jaxframes.base.trees import PyTree


def _ten_by_us(env: jf.Env, size: int, **reset: Any) -> Callable[..., PyTree]:
    env = env.pipe(
        jf.TimeLimit(40),
        jf.RescaleAction(-1, 1),
        jf.ClipAction(),
        jf.OnAction(jf.Delay(1, padding="zeros")),
        jf.OnReward(jf.Scale(0.1)),
        jf.AutoReset(**reset),
        jf.Clip(-5, 5),
        jf.Normalize(),
        jf.Scale(0.5),
        jf.FrameStack(4),
    )
    return loops.our_loop(env.vectorize(size))


def _ten_by_hand(raw: by_hand.Raw, size: int, push: Callable[..., Any]) -> Callable[..., PyTree]:
    def step_one(
        key: jax.Array, state: PyTree, time: jax.Array, pending: jax.Array, action: PyTree
    ) -> PyTree:
        step_key, reset_key = jax.random.split(key)
        final, state, reward, done = raw.step(step_key, state, 2 * jnp.clip(pending, -1, 1))
        done |= time + 1 >= 40
        going, fresh = (final, state, time + 1, action), (*raw.reset(reset_key), 0, 0 * action)
        observation, *carry = by_hand.where(done, fresh, going)
        return carry, jnp.clip(observation, -5, 5), jnp.clip(final, -5, 5), 0.1 * reward, done

    def scaled(x: jax.Array, statistics: PyTree) -> jax.Array:
        return 0.5 * (x - statistics[0]) / jnp.sqrt(statistics[1] + 1e-8)

    def run(key: jax.Array, actions: PyTree) -> PyTree:
        def step(key: jax.Array, carry: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
            states, statistics, stack = carry
            states, x, final, reward, done = jax.vmap(step_one)(
                jax.random.split(key, size), *states, action
            )
            real = jnp.concatenate([jnp.ones(size, bool), done])
            statistics = by_hand.merged(statistics, jnp.concatenate([x, final]), real)
            x = scaled(x, statistics)
            stack = jnp.where(
                done[:, None, None], x[:, None], jax.vmap(push, (0, 0, None))(stack, x, 0)
            )
            return (states, statistics, stack), (reward, done)

        x, state = jax.vmap(raw.reset)(jax.random.split(key, size))
        statistics = x.mean(0), x.var(0), jnp.float32(size)
        states = [state, jnp.zeros(size, int), jnp.zeros((size, 1))]
        carry = states, statistics, jnp.repeat(scaled(x, statistics)[:, None], 4, 1)
        return loops.loop(step, lambda carry: (carry[2],))(carry, actions)

    return run


def ten_transforms() -> Case:
    task = tasks.from_gymnax("Pendulum-v1", batch_size(4096), 64)
    size, actions = task.num_envs, task.actions()
    sides = {"ours": jitted(_ten_by_us(task.env, size), KEY, actions)}
    for way, push in by_hand.PUSHES.items():
        sides[f"by hand/{way}"] = jitted(_ten_by_hand(task.raw, size, push), KEY, actions)
    target = for_platform(cpu=1.1, gpu=1, tpu=None)
    return Case(sides, {("ours", "by hand"): target})


def first_step() -> Case:
    """The wait after an edit: building, tracing and compiling ten transforms, from empty caches."""
    task = tasks.from_gymnax("Pendulum-v1", batch_size(4096), 2)
    size, actions = task.num_envs, task.actions()

    def side(build: Callable[[], Callable[..., PyTree]]) -> Side:
        def run() -> PyTree:
            jax.clear_caches()
            return jax.jit(build())(KEY, actions)

        return Side(run, check=equal)

    def theirs(push: Callable[..., Any]) -> Callable[..., PyTree]:
        return _ten_by_hand(tasks.raw_gymnax(*gymnax.make("Pendulum-v1")), size, push)

    def ours(**reset: Any) -> Callable[..., PyTree]:
        return _ten_by_us(jf.from_gymnax("Pendulum-v1"), size, **reset)

    sides = {"ours": side(ours), "masked": side(functools.partial(ours, strategy="masked"))}
    for way, push in by_hand.PUSHES.items():
        sides[f"by hand/{way}"] = side(functools.partial(theirs, push))
    return Case(sides, {("ours", "by hand"): 1 / 1.3, ("masked", "by hand"): None})


def grouping() -> Case:
    """The raw env with its own auto-reset, against ours with grouping. Both carry observations."""
    env, size = jf.from_jaxmarl("MPE_simple_tag_v3"), batch_size(1024)
    grouped = env.pipe(jf.AutoReset(), jf.GroupAgents()).vectorize(size)
    choices = jax.random.randint(KEY, (32, size, 4), 0, 5)

    def run(start: PyTree, step: Callable[..., Any], actions: PyTree) -> PyTree:
        keys = jax.random.split(KEY, 32)
        (_, observation), rewards = jax.lax.scan(
            lambda c, x: step(x[0], c[0], x[1]), start, (keys, actions)
        )
        return observation, rewards

    def ours(key: jax.Array, actions: PyTree) -> tuple[PyTree, PyTree]:
        def step(key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
            state, timestep = grouped.step(key, state, action)
            return (state, timestep.observation), timestep.reward

        state, timestep = grouped.init(key)
        return run((state, timestep.observation), step, actions)

    def raw(key: jax.Array, actions: PyTree) -> tuple[PyTree, PyTree]:
        def step(key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
            observation, state, reward, *_ = jax.vmap(env.backend.step)(
                jax.random.split(key, size), state, action
            )
            return (state, observation), reward

        return run(jax.vmap(env.backend.reset)(jax.random.split(key, size))[::-1], step, actions)

    def check(ours: PyTree, theirs: PyTree) -> None:
        for axis, a, b in zip((1, 2), ours, theirs, strict=True):
            equal(a, {g: jnp.stack([b[m] for m in ms], axis) for g, ms in grouped.groups.items()})

    sides = {
        "grouped": jitted(ours, KEY, {"adversary": choices[..., :3], "agent": choices[..., 3:]}),
        "raw": jitted(
            raw, KEY, {a: choices[..., i] for i, a in enumerate(env.agents)}, check=check
        ),
    }
    return Case(sides, {("grouped", "raw"): 1 / 1.05})


def building(make: Callable[[int], list[Any]], length: int) -> Case:
    """The time to build a pipe, for each transform in it, at two lengths."""
    env = jf.from_gymnax("Pendulum-v1")

    def side(length: int) -> Side:
        transforms = [x for i in range(length // len(make(0))) for x in make(i)]
        return Side(lambda: env.pipe(*transforms).observation_spec.high, work=length)

    sides = {"tenfold": side(10 * length), "base": side(length)}
    return Case(sides, {("tenfold", "base"): 1 / 1.5})


def checked_call() -> Case:
    """Calls from Python of a tiny jitted function, with and without a check that can raise."""

    def side(fn: Callable[[jax.Array], jax.Array]) -> Side:
        call, x = jax.jit(fn), jnp.arange(8.0)
        return Side(lambda: [call(x) for _ in range(1000)][-1], check=equal)

    checked = side(lambda x: guarded(2 * x, (x < 0).any(), "x is negative"))
    return Case({"checked": checked, "plain": side(lambda x: 2 * x)}, {("checked", "plain"): 0.4})


def bare_step() -> Case:
    """The main job's step from Python, in a batch so small that only the call counts."""
    env = main_job.pipe(tasks.cartpole()._replace(num_envs=8))
    start, keys, action = env.init(KEY)[0], list(jax.random.split(KEY, 200)), jnp.zeros(8, int)

    def side(step: Callable[..., Any]) -> Side:
        def run() -> jax.Array:
            state = start
            for key in keys:
                state, timestep = step(key, state, action)
            return timestep.observation

        return Side(run, check=equal)

    sides = {"bare": side(env.step), "jitted": side(jax.jit(env.step))}
    return Case(sides, {("bare", "jitted"): 0.5})


def rounds() -> Case:
    """The same number of CartPole's episodes, as eight for each env and as one."""
    size = batch_size(1024)

    def side(num_envs: int) -> Side:
        env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset()).vectorize(num_envs)
        return jitted(lambda key: jf.evaluate(env, None, key, 8 * size), KEY, **options)

    options: dict[str, Any] = {"check": alike, "probed": False}
    return Case({"eight": side(size), "one": side(8 * size)}, {("eight", "one"): None})


CASES = {
    "checked-call": checked_call,
    "bare-step": bare_step,
    "evaluate-rounds": rounds,
    "ten-transforms": ten_transforms,
    "first-step": first_step,
    "grouping": grouping,
    "build-streams": lambda: building(
        lambda i: [jf.Scale(1.0), jf.Delay(1), jf.EpisodeStats(prefix=f"e{i}"), jf.Clip()], 8
    ),
    "build-rewrites": lambda: building(lambda _: [jf.Rewrite(lambda timestep, *_: timestep)], 2),
}
