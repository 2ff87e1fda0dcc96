"""The other parts of a training loop, each beside plain JAX or a simpler use of ours."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.tree_util import Partial

import jaxframes as jf
from benchmarks import by_hand, main_job, tasks
from benchmarks.harness import Case, batch_size, devices, identical, jitted
from benchmarks.main_job import ours, theirs
from benchmarks.networks import reader, stack_axis
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree, align


def against_expert(env: jf.Env, raw: by_hand.Raw, actions: jax.Array, **options: Any) -> Case:
    sides = {"ours": ours(env, actions)}
    for way, push in by_hand.PUSHES.items():
        functions = by_hand.wrappers(raw, by_hand.expert_skip, push, **options)
        sides[f"expert/{way}"] = theirs(functions, actions)
    return Case(sides, {("ours", "expert"): None})


def interpolation() -> Case:
    task = tasks.from_gymnax("Pendulum-v1", batch_size(4096), 64)
    skip = jf.FrameSkip(4, interpolation="linear", initial_action=0)
    env = task.env.pipe(skip, jf.AutoReset(), jf.FrameStack(4)).vectorize(task.num_envs)
    return against_expert(env, by_hand.ramped(task.raw, jnp.zeros(1), 4), task.actions())


def deep(depth: int) -> Case:
    task = tasks.cartpole()
    return against_expert(main_job.pipe(task, depth), task.raw, task.actions(), depth=depth)


def compile_growth() -> Case:
    task = tasks.cartpole()
    actions = task.actions()
    ours(main_job.pipe(task), actions)  # A process's first compilation also loads the compiler.
    sizes = {"4": {}, "depth 64": {"depth": 64}, "skip 64": {"skip": 64}}
    sides = {name: ours(main_job.pipe(task, **size), actions) for name, size in sizes.items()}
    limits = {}
    for name in ("depth 64", "skip 64"):
        ratio = sides[name].compile_seconds / sides["4"].compile_seconds
        limits[f"compile time, {name} over 4"], sides[name].check = (ratio, 1.5), None
    return Case(sides, {}, limits)


def statistics() -> Case:
    """Two running normalizers, against the same by hand, and against the pipe without them."""
    task = tasks.cartpole()
    raw, size, actions, sides = task.raw, task.num_envs, task.actions(), {}
    for name, added in {"with": (jf.Normalize(), jf.NormalizeReward(0.99)), "without": ()}.items():
        env = task.env.pipe(jf.FrameSkip(4), jf.AutoReset(), *added, jf.FrameStack(4))
        sides[name] = ours(env.vectorize(size), actions, check=None)

    def step_one(key: jax.Array, state: PyTree, action: jax.Array) -> PyTree:
        step_key, reset_key = jax.random.split(key)
        final, state, reward, done = by_hand.expert_skip(raw, step_key, state, action, None, 4, 1)
        return *by_hand.where(done, raw.reset(reset_key), (final, state)), final, reward, done

    def scaled(x: jax.Array, moments: PyTree) -> jax.Array:
        return (x - moments[0]) / jnp.sqrt(moments[1] + 1e-8)

    def run(push: Callable[..., Any], key: jax.Array, actions: jax.Array) -> PyTree:
        def body(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            state, stack, moments, returns, spread = carry
            action, value = main_job.policy((stack,), inputs[1])
            keys = jax.random.split(inputs[0], size)
            x, state, final, reward, done = jax.vmap(step_one)(keys, state, action)
            every = jnp.ones(size, bool)
            moments = by_hand.merged(moments, jnp.vstack([x, final]), jnp.hstack([every, done]))
            x, returns = scaled(x, moments), 0.99 * returns + reward
            spread = by_hand.merged(spread, returns[:, None], every)
            reward *= jnp.where(spread[1] > 1e-8, jax.lax.rsqrt(spread[1] + 1e-8), 1)
            stack = jax.vmap(push, (0, 0, None))(stack, x, 0)
            stack = jnp.where(done[:, None, None], x[:, None], stack)
            carry = state, stack, moments, jnp.where(done, 0, returns), spread
            return carry, (value, (reward, done))

        x, state = jax.vmap(raw.reset)(jax.random.split(key, size))
        moments, spread = (x.mean(0), x.var(0), jnp.float32(size)), (*jnp.zeros((2, 1)), 0.0)
        stack = jnp.repeat(scaled(x, moments)[:, None], 4, 1)
        inputs = jax.random.split(key, len(actions)), actions
        return jax.lax.scan(body, (state, stack, moments, jnp.zeros(size), spread), inputs)[1]

    for way, push in by_hand.PUSHES.items():
        sides[f"by hand/{way}"] = jitted(functools.partial(run, push), KEY, actions, probed=False)
    return Case(sides, {("with", "by hand"): 1, ("with", "without"): None})


def lazy_resets(make_task: Callable[[], tasks.Task]) -> Case:
    """An estimate counts one chunk of starts, which is enough if 1 env in 32 ends."""
    task = make_task()
    sides = {}
    for strategy in ("lazy", "masked"):
        env = task.env.pipe(jf.FrameSkip(4), jf.AutoReset(strategy=strategy), jf.FrameStack(4))
        sides[strategy] = ours(env.vectorize(task.num_envs), task.actions())
    return Case(sides, {("lazy", "masked"): None})


def sharded() -> Case:
    """Each device has as many envs as the single one, so 1 is perfect scaling."""
    sides = {}
    for name, count in {"sharded": len(devices()), "single": 1}.items():
        task = tasks.cartpole()
        task = task._replace(num_envs=count * task.num_envs)
        env = task.env.pipe(jf.FrameSkip(4), jf.AutoReset(), jf.Normalize(), jf.FrameStack(4))
        env = env.vectorize(task.num_envs, sharding=Mesh(devices()[:count], "envs"))
        sides[name] = ours(env, task.actions(), num_devices=count, check=None)
    return Case(sides, {("sharded", "single"): None})


def minibatches(make_task: Callable[[], tasks.Task], num_envs: int, network: str = "sum") -> Case:
    """A rollout, then 4 epochs of 4 minibatches: rebuilt from frames, or read from stacks."""
    env = main_job.pipe(make_task()._replace(num_envs=num_envs), axis=stack_axis(network))
    order = jnp.tile(jax.random.permutation(KEY, 32 * num_envs).reshape(4, -1), (4, 1))

    def run(compact: bool, key: jax.Array, order: jax.Array, read: Partial) -> jax.Array:
        seen = jf.rollout(env, None, key, 32, compact=compact)[1].observation
        take = seen.take if compact else jax.lax.collapse(seen, 0, 2).__getitem__
        return jax.lax.map(lambda rows: read(take(rows)), order)

    inputs = KEY, order, reader(network)
    sides = {
        name: jitted(functools.partial(run, name == "compact"), *inputs, probed=False)
        for name in ("compact", "stacks")
    }
    return Case(sides, {("compact", "stacks"): None}, whole=True)


def offline(shape: tuple[int, ...], dtype: Any, depth: int = 4) -> Case:
    """By hand, each lag is the one before shifted by a step, except where an episode starts."""
    frames = jax.random.randint(KEY, shape, 0, 255).astype(dtype)
    first = jax.random.bernoulli(KEY, 0.02, shape[:2]).at[0].set(True)

    def shifted(frames: jax.Array, first: jax.Array) -> jax.Array:
        lags = [frames]
        for _ in range(depth - 1):
            lags.insert(0, jnp.where(align(first, frames), frames, jnp.roll(lags[0], 1, 0)))
        return jnp.stack(lags, 2)

    sides = {
        name: jitted(fn, frames, first, probed=False, check=identical)
        for name, fn in {"ours": jf.FrameStack(depth).offline, "by hand": shifted}.items()
    }
    return Case(sides, {("ours", "by hand"): None}, whole=True)


def replay(make_task: Callable[[], tasks.Task], network: str = "sum", **targets: float) -> Case:
    """Step, add and draw 256, against rings of whole stacks that ignore episode boundaries.

    "ring" also stores actions, rewards and flags, and "whole" is ours when those are read too.
    """
    task = make_task()._replace(num_envs=128)
    env, actions, length = main_job.pipe(task, axis=stack_axis(network)), task.actions(), 128
    buffer = jf.Replay(env, length * task.num_envs)

    def with_frames(store: PyTree, key: jax.Array, action: Any, step: jf.TimeStep) -> PyTree:
        store = buffer.add(store, action, step)
        batch = buffer.sample(store, key, 256)
        rest = batch.action, batch.reward, batch.discount
        return store, (batch.observation, batch.next_observation), rest

    def start_stacks(step: jf.TimeStep) -> PyTree:
        return jnp.zeros_like(step.observation, shape=(length, *step.observation.shape)), 0

    def with_stacks(store: PyTree, key: jax.Array, action: Any, step: jf.TimeStep) -> PyTree:
        stacks, cursor = store[0].at[store[1]].set(step.observation), (store[1] + 1) % length
        time, row = jax.random.randint(key, (2, 256), 0, jnp.array([[length - 1], [len(action)]]))
        return (stacks, cursor), (stacks[time, row], stacks[time + 1, row]), ()

    def start_ring(step: jf.TimeStep) -> PyTree:
        row = step.observation, actions[0], step.reward, step.terminated
        return [jnp.zeros_like(x, shape=(length, *x.shape)).at[0].set(x) for x in row], 1

    def with_ring(store: PyTree, key: jax.Array, action: Any, step: jf.TimeStep) -> PyTree:
        row, count = (step.observation, action, step.reward, step.terminated), store[1] + 1
        rings = [ring.at[store[1] % length].set(x) for ring, x in zip(store[0], row, strict=True)]
        limits = jnp.array([[jnp.minimum(count, length) - 1], [len(action)]])
        back, env = jax.random.randint(key, (2, 256), 0, limits)
        time = (count - 1 - back) % length
        stack, action, reward, terminated = (ring[time, env] for ring in rings)
        rest = action, reward, jnp.where(terminated, 0, 0.99)
        return (rings, count), (rings[0][time - 1, env], stack), rest

    def run(start: Any, use: Any, whole: bool, key: Any, actions: Any, read: Partial) -> PyTree:
        def body(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            state, step = env.step(inputs[0], carry[0], inputs[1])
            store, stacks, rest = use(carry[1], *inputs, step)
            return (state, store), sum([*map(read, stacks), *(x.ravel() for x in rest if whole)])

        state, step = env.init(key)
        keys = jax.random.split(key, len(actions))
        return jax.lax.scan(body, (state, start(step)), (keys, actions))[1]

    ways = {
        "ours": (buffer.init, with_frames, False),
        "stacks": (start_stacks, with_stacks, False),
        "whole": (buffer.init, with_frames, True),
        "ring": (start_ring, with_ring, True),
    }
    inputs = KEY, actions, reader(network)
    sides = {
        name: jitted(functools.partial(run, *way), *inputs, probed=False, check=None)
        for name, way in ways.items()
    }
    target = targets.get(devices()[0].platform)
    return Case(sides, {("whole", "ring"): target, ("ours", "stacks"): None})


CASES = {
    "interpolation": interpolation,
    "cartpole-64": lambda: deep(64),
    "compile-growth": compile_growth,
    "statistics": statistics,
    "lazy-cartpole": lambda: lazy_resets(tasks.cartpole),
    "lazy-breakout": lambda: lazy_resets(tasks.breakout),
    "lazy-pixels": lambda: lazy_resets(tasks.rendered),
    "sharded": sharded,
    "minibatches-cartpole": lambda: minibatches(tasks.cartpole, 4096),
    "minibatches-pixels": lambda: minibatches(tasks.rendered, 256),
    "offline-vectors": lambda: offline((128, 4096, 4), jnp.float32),
    "offline-vectors-32": lambda: offline((128, 1024, 4), jnp.float32, 32),
    "offline-breakout": lambda: offline((32, 1024, 10, 10, 4), jnp.float32),
    "offline-pixels": lambda: offline((32, 256, 84, 84), jnp.uint8),
    "replay-cartpole": lambda: replay(tasks.cartpole, cpu=1, gpu=0.8),
    "replay-pixels": lambda: replay(tasks.rendered, gpu=0.8),
    **{
        f"{part}-{network}": functools.partial(*job, network)
        for part, job in {
            "minibatches": (minibatches, tasks.rendered, 256),
            "replay": (replay, tasks.rendered),
        }.items()
        for network in ("mlp", "conv", "conv-last", "gru")
    },
}
