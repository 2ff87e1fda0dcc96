"""Skip 4, reset and stack, with a policy that reads all of the stack, against expert code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

import jaxframes as jf
from benchmarks import by_hand, tasks
from benchmarks.harness import Case, Side, equal, for_platform, jitted
from benchmarks.networks import reader, stack_axis, weighted_sum
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree, align
from jaxframes.data.rollout import UNROLL_ON_GPU

ACTION_DELAY = 2


class Job(NamedTuple):
    make_task: Callable[[], tasks.Task]
    depth: int
    axis: int
    targets: dict[str, float | None]  # Times faster than the expert, by platform.
    network: str = "sum"


JOBS = {
    "cartpole-4": Job(tasks.cartpole, 4, 0, {"tpu": 1.2, "gpu": 1.28, "cpu": 1.45}),
    "cartpole-16": Job(tasks.cartpole, 16, 0, {"tpu": 1.0, "gpu": 1.2, "cpu": 1.0}),
    "breakout-4": Job(tasks.breakout, 4, 0, {"tpu": 1.1, "gpu": 1.2, "cpu": 1.1}),
    "pixels-first": Job(tasks.rendered, 4, 0, {"tpu": 1.8, "gpu": 2.0, "cpu": 1.1}),
    "pixels-last": Job(tasks.rendered, 4, -1, {"tpu": 1.8, "gpu": 1.6, "cpu": 1.1}),
}
VARIANT_TARGETS = {
    ("cartpole-4", "delay"): {"cpu": 1.25},
    ("cartpole-4", "rollout"): {"cpu": 1.2, "gpu": 1.6},
}
# On a CPU a ring that cost nothing would give 1.13 under a convolution, and less under DQN's three.
CPU_TARGETS = {"mlp": 1.25, "conv": 1.05, "conv-last": 1.05, "gru": 1.25, "dqn": 1.0}
UNDER_NETWORKS = {
    f"{source}-{network}": Job(
        make_task, 4, stack_axis(network), {"tpu": None, "gpu": 2.0, "cpu": target}, network
    )
    for source, make_task in {"pixels": tasks.rendered, "drawn": tasks.drawn}.items()
    for network, target in CPU_TARGETS.items()
}


def policy(
    stacks: tuple[jax.Array, ...], action: jax.Array, read: Partial = weighted_sum
) -> tuple[jax.Array, jax.Array]:
    """Returns the given action, so that all sides play one game, but only after reading."""
    value = sum(map(read, stacks))
    return jnp.where(align(value < -1e30, action), jnp.zeros_like(action), action), value


def ours(
    env: jf.Env,
    actions: jax.Array,
    final: bool = False,
    read: Partial = weighted_sum,
    **fields: Any,
) -> Side:
    def kept(state: PyTree, timestep: jf.TimeStep) -> tuple[PyTree, PyTree]:
        return state, (timestep.observation, timestep.final_observation)[: 1 + final]

    def run(key: jax.Array, actions: jax.Array, read: Partial) -> PyTree:
        def body(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            action, value = policy(carry[1], inputs[1], read)
            state, timestep = env.step(inputs[0], carry[0], action)
            return kept(state, timestep), (value, (timestep.reward, timestep.done))

        keys = jax.random.split(key, len(actions))
        return jax.lax.scan(body, kept(*env.init(key)), (keys, actions))[1]

    return jitted(run, KEY, actions, read, probed=False, **fields)


def theirs(
    functions: tuple[Callable[..., Any], ...],
    actions: jax.Array,
    final: bool = False,
    read: Partial = weighted_sum,
) -> Side:
    """The stack is the observation, so it is carried once."""
    (init_one, step_one), size = functions, actions.shape[1]

    def run(key: jax.Array, actions: jax.Array, read: Partial) -> PyTree:
        def body(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            state, finals = carry
            action, value = policy((state[1], *finals), inputs[1], read)
            keys = jax.random.split(inputs[0], size)
            state, (reward, done, last) = jax.vmap(step_one)(keys, state, action)
            return (state, (last,)[:final]), (value, (reward, done))

        state = jax.vmap(init_one)(jax.random.split(key, size))
        keys = jax.random.split(key, len(actions))
        return jax.lax.scan(body, (state, (state[1],)[:final]), (keys, actions))[1]

    return jitted(run, KEY, actions, read, probed=False)


def our_rollout(
    env: jf.Env, actions: jax.Array, read: Partial = weighted_sum, **options: Any
) -> Side:
    def run(key: jax.Array, actions: jax.Array, read: Partial) -> PyTree:
        def act(key: jax.Array, timestep: jf.TimeStep, t: jax.Array) -> jf.PolicyOutput:
            return jf.PolicyOutput(*policy((timestep.observation,), actions[t], read), t + 1)

        fields = "observation", "extras", "reward", "terminated", "truncated", "valid"
        _, steps = jf.rollout(env, act, key, len(actions), policy_state=0, record=fields, **options)
        return steps.observation, steps.extras, steps.reward, steps.done

    return jitted(run, KEY, actions, read, probed=False)


def their_rollout(
    functions: tuple[Callable[..., Any], ...],
    actions: jax.Array,
    read: Partial = weighted_sum,
    unroll: int = 1,
) -> Side:
    (init_one, step_one), size = functions, actions.shape[1]

    def run(key: jax.Array, actions: jax.Array, read: Partial) -> PyTree:
        def body(state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            action, value = policy((state[1],), inputs[1], read)
            keys = jax.random.split(jax.random.split(inputs[0])[1], size)
            new, (reward, done, _) = jax.vmap(step_one)(keys, state, action)
            return new, (state[1], value, reward, done)

        init_key, key = jax.random.split(key)
        state = jax.vmap(init_one)(jax.random.split(init_key, size))
        inputs = jax.random.split(key, len(actions)), actions
        return jax.lax.scan(body, state, inputs, unroll=unroll)[1]

    return jitted(run, KEY, actions, read, probed=False)


def pipe(
    task: tasks.Task, depth: int = 4, axis: int = 0, *before: Any, skip: int = 4, **reset: Any
) -> jf.Env:
    parts = *before, jf.FrameSkip(skip), jf.AutoReset(**reset), jf.FrameStack(depth, axis=axis)
    return task.env.pipe(*parts).vectorize(task.num_envs)


def main_job(job: Job, variant: str = "") -> Case:
    task, before, read = job.make_task(), [], reader(job.network)
    if variant == "rollout":  # An accelerator's batch of recorded stacks must fit its memory.
        task = task._replace(num_steps=for_platform(cpu=task.num_steps, gpu=16, tpu=16))
    actions, raw = task.actions(), task.raw
    if variant == "delay":
        before = [jf.OnAction(jf.Delay(ACTION_DELAY, padding="zeros"))]
        raw = by_hand.delayed(raw, jnp.zeros_like(actions[0, 0]), ACTION_DELAY)
    options = (
        {"read": read} if variant == "rollout" else {"read": read, "final": variant == "final"}
    )
    our_side, their_side = (our_rollout, their_rollout) if variant == "rollout" else (ours, theirs)
    sides = {"ours": our_side(pipe(task, job.depth, job.axis, *before), actions, **options)}

    # "unrolled" has its skip unrolled, and its rollout as far as ours is.
    for kind in ["expert"] if variant in ("final", "delay") else ["expert", "unrolled"]:
        run_skip = functools.partial(by_hand.expert_skip, unroll=kind == "unrolled")
        if kind == "unrolled" and variant == "rollout":
            is_small = job.make_task is tasks.cartpole
            options["unroll"] = for_platform(cpu=1, gpu=UNROLL_ON_GPU if is_small else 1, tpu=1)
        for way, push in by_hand.PUSHES.items():
            functions = by_hand.wrappers(raw, run_skip, push, depth=job.depth, axis=job.axis)
            sides[f"{kind}/{way}"] = their_side(functions, actions, **options)
    targets = {("ours", "expert"): for_platform(**job.targets)}
    if variant not in ("final", "delay"):
        targets["ours", "unrolled"] = None if variant else 0.95
    return Case(sides, targets, waits={("ours", "expert"): 1.3})


def with_variant(name: str, variant: str) -> Case:
    usual = dict.fromkeys(JOBS[name].targets, None if variant == "rollout" else 1)
    targets = usual | VARIANT_TARGETS.get((name, variant), {})
    return main_job(JOBS[name]._replace(targets=targets), variant)


def compact_rollout() -> Case:
    """Ours records one frame a step, and typical code each stack."""
    task = tasks.rendered()
    task = task._replace(num_steps=for_platform(cpu=task.num_steps, gpu=16, tpu=16))
    actions = task.actions()
    sides = {"ours": our_rollout(pipe(task), actions, compact=True)}
    for way, push in by_hand.PUSHES.items():
        side = their_rollout(by_hand.wrappers(task.raw, by_hand.typical_skip, push), actions)
        side.check = lambda a, b: equal((a[0][:], *a[1:]), b)
        sides[f"typical/{way}"] = side
    target = for_platform(cpu=2.5, gpu=None, tpu=None)
    return Case(sides, {("ours", "typical"): target}, waits={("ours", "typical"): 1.5})


CASES = {
    **{name: functools.partial(main_job, job) for name, job in (JOBS | UNDER_NETWORKS).items()},
    **{
        f"{name}-{variant}": functools.partial(with_variant, name, variant)
        for variant in ("final", "delay", "rollout")
        for name in JOBS
    },
    "pixels-conv-rollout": lambda: main_job(UNDER_NETWORKS["pixels-conv"], "rollout"),
    "pixels-compact": compact_rollout,
}
