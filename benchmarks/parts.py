"""The other parts of a training loop, each beside plain JAX or a simpler use of ours."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

import jaxframes as jf
from benchmarks import by_hand, main_job, tasks
from benchmarks.harness import Case, batch_size, devices, identical, jitted
from benchmarks.main_job import ours, theirs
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
    """What two running normalisers add."""
    task = tasks.cartpole()
    sides = {}
    for name, added in {"with": (jf.Normalize(), jf.NormalizeReward(0.99)), "without": ()}.items():
        env = task.env.pipe(jf.FrameSkip(4), jf.AutoReset(), *added, jf.FrameStack(4))
        sides[name] = ours(env.vectorize(task.num_envs), task.actions(), check=None)
    return Case(sides, {("with", "without"): None})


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


def minibatches(make_task: Callable[[], tasks.Task], num_envs: int) -> Case:
    """A rollout, then 4 epochs of 4 minibatches: rebuilt from frames, or read from stacks."""
    env = main_job.pipe(make_task()._replace(num_envs=num_envs))
    order = jnp.tile(jax.random.permutation(KEY, 32 * num_envs).reshape(4, -1), (4, 1))

    def run(compact: bool, key: jax.Array, order: jax.Array) -> jax.Array:
        seen = jf.rollout(env, None, key, 32, compact=compact)[1].observation
        take = seen.take if compact else jax.lax.collapse(seen, 0, 2).__getitem__
        return jax.lax.map(lambda rows: main_job.policy((take(rows),), rows)[1], order)

    sides = {
        name: jitted(functools.partial(run, name == "compact"), KEY, order, probed=False)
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


def replay(make_task: Callable[[], tasks.Task]) -> Case:
    """Step, add and draw 256, against a ring of whole stacks that ignores episode boundaries."""
    task = make_task()._replace(num_envs=128)
    env, actions, length = main_job.pipe(task), task.actions(), 128
    buffer = jf.Replay(env, length * task.num_envs)

    def with_frames(store: PyTree, key: jax.Array, action: Any, step: jf.TimeStep) -> PyTree:
        store = buffer.add(store, action, step)
        batch = buffer.sample(store, key, 256)
        return store, (batch.observation, batch.next_observation)

    def start_stacks(step: jf.TimeStep) -> PyTree:
        return jnp.zeros_like(step.observation, shape=(length, *step.observation.shape)), 0

    def with_stacks(store: PyTree, key: jax.Array, action: Any, step: jf.TimeStep) -> PyTree:
        stacks, cursor = store[0].at[store[1]].set(step.observation), (store[1] + 1) % length
        time, row = jax.random.randint(key, (2, 256), 0, jnp.array([[length - 1], [len(action)]]))
        return (stacks, cursor), (stacks[time, row], stacks[time + 1, row])

    def run(start: Callable[..., Any], use: Callable[..., Any], key: Any, actions: Any) -> PyTree:
        def body(carry: PyTree, inputs: PyTree) -> tuple[PyTree, jax.Array]:
            state, step = env.step(inputs[0], carry[0], inputs[1])
            store, drawn = use(carry[1], *inputs, step)
            return (state, store), main_job.policy(drawn, jnp.zeros(256))[1]

        state, step = env.init(key)
        keys = jax.random.split(key, len(actions))
        return jax.lax.scan(body, (state, start(step)), (keys, actions))[1]

    ways = {"ours": (buffer.init, with_frames), "stacks": (start_stacks, with_stacks)}
    sides = {
        name: jitted(functools.partial(run, *way), KEY, actions, probed=False, check=None)
        for name, way in ways.items()
    }
    return Case(sides, {("ours", "stacks"): None})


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
    "replay-cartpole": lambda: replay(tasks.cartpole),
    "replay-pixels": lambda: replay(tasks.rendered),
}
