"""Skip, reset and stack in a loop: ours against the same written by hand."""

from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxframes as jf
from benchmarks import by_hand, tasks
from benchmarks.harness import Case, Side, Targets, batch_size, jitted
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree


def probe(stacks: jax.Array) -> jax.Array:
    """A few elements of each env's stack. The loop carries the stacks, so all of each is made."""
    flat = stacks.reshape(len(stacks), -1)
    return flat[:, jnp.arange(1, 8) * (flat.shape[1] - 1) // 7]


def after(probes: PyTree, x: PyTree) -> PyTree:
    """`x`, but only once the stacks were read, as a policy's action is."""
    never = sum(jnp.sum(one, dtype=jnp.float32) for one in jax.tree.leaves(probes)) < -1e30
    return jax.tree.map(lambda leaf: jnp.where(never, jnp.zeros_like(leaf), leaf), x)


def loop(
    step: Callable[..., Any], seen: Callable[..., Any], policy: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """`step(key, carry, action) -> (carry, (reward, done))`, over given actions or a policy's."""

    def run(carry: PyTree, actions: PyTree) -> PyTree:
        def body(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            key, action = inputs
            probes = jax.tree.map(probe, seen(carry))
            action = after(probes, policy(seen(carry)[0]) if policy else action)
            carry, outcome = step(key, carry, action)
            return carry, (probes, outcome)

        keys = jax.random.split(KEY, len(jax.tree.leaves(actions)[0]))
        carry, outputs = jax.lax.scan(body, carry, (keys, actions))
        return seen(carry), outputs

    return run


def our_loop(
    env: jf.Env, final: bool = False, policy: Callable[..., Any] | None = None
) -> Callable[..., PyTree]:
    def keep(state: PyTree, timestep: jf.TimeStep) -> tuple[PyTree, PyTree]:
        return state, (timestep.observation, timestep.final_observation)[: 1 + final]

    def step(key: jax.Array, carry: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
        state, timestep = env.step(key, carry[0], action)
        return keep(state, timestep), (timestep.reward, timestep.done)

    # Starting is part of what is compiled, as it is for the other sides.
    run = loop(step, lambda carry: carry[1], policy)
    return lambda key, actions: run(keep(*env.init(key)), actions)


def ours(env: jf.Env, actions: PyTree, *options: Any, **fields: Any) -> Side:
    return jitted(our_loop(env, *options), KEY, actions, **fields)


def theirs(
    functions: tuple[Callable[..., Any], Callable[..., Any]],
    actions: PyTree,
    final: bool = False,
    policy: Callable[..., Any] | None = None,
) -> Side:
    (init, step_one), size = functions, actions.shape[1]

    def step(key: jax.Array, carry: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
        state, (reward, done, last) = jax.vmap(step_one)(
            jax.random.split(key, size), carry[0], action
        )
        return (state, (last,)[:final]), (reward, done)

    def run(key: jax.Array, actions: PyTree) -> PyTree:
        state = jax.vmap(init)(jax.random.split(key, size))
        seen = lambda carry: (carry[0][1], *carry[1])  # noqa: E731
        return loop(step, seen, policy)((state, (state[1],)[:final]), actions)

    return jitted(run, KEY, actions)


def pipe(
    task: tasks.Task,
    skip: int | None = 4,
    depth: int = 4,
    axis: int = 0,
    pool: int = 1,
) -> jf.Env:
    parts = [jf.FrameSkip(skip, max_pool=pool)] if skip else []
    parts.append(jf.AutoReset())
    return task.env.pipe(*parts, jf.FrameStack(depth, axis=axis)).vectorize(task.num_envs)


def baselines(task: tasks.Task, kinds: list[str], **options: Any) -> Iterator[tuple[str, Any]]:
    skips = {"typical": by_hand.typical_skip, "expert": by_hand.expert_skip}
    for kind in kinds:
        for way, push in by_hand.PUSHES.items():
            run_skip, once = skips.get(kind, by_hand.expert_skip), kind == "one render"
            yield (
                f"{kind}/{way}",
                by_hand.wrappers(task.raw, run_skip, push, one_render=once, **options),
            )


def compare(
    make_task: Callable[[], tasks.Task],
    targets: Targets,
    final: bool = False,
    policy: Callable[..., Any] | None = None,
    **options: Any,
) -> Case:
    task = make_task()
    actions, names = task.actions(), {name for pair in targets for name in pair}
    sides = {"ours": ours(pipe(task, **options), actions, final, policy)}
    for name, functions in baselines(task, sorted(names - {"ours"}), **options):
        sides[name] = theirs(functions, actions, final, policy)
    return Case(sides, targets, waits=WAIT)


def through_rollout(make_task: Callable[[], tasks.Task]) -> Case:
    """Both record observations, rewards and endings, and return all that they need to go on."""
    task = make_task()
    env, actions, size = pipe(task), task.actions(), task.num_envs

    def with_rollout(key: jax.Array, actions: PyTree) -> tuple[PyTree, PyTree]:
        def policy(key: jax.Array, timestep: jf.TimeStep, t: jax.Array) -> jf.PolicyOutput:
            return jf.PolicyOutput(actions[t], policy_state=t + 1)

        fields = "observation", "reward", "terminated", "truncated", "valid"
        carry, steps = jf.rollout(env, policy, key, len(actions), policy_state=0, record=fields)
        return (steps.observation, steps.reward, steps.done), carry

    def with_scan(
        init: Callable[..., Any], step: Callable[..., Any], key: jax.Array, actions: PyTree
    ) -> tuple[PyTree, PyTree]:
        def body(state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            keys = jax.random.split(jax.random.split(inputs[0])[1], size)
            new, (reward, done, _) = jax.vmap(step)(keys, state, inputs[1])
            return new, (state[1], reward, done)

        init_key, key = jax.random.split(key)
        state = jax.vmap(init)(jax.random.split(init_key, size))
        return jax.lax.scan(body, state, (jax.random.split(key, len(actions)), actions))[::-1]

    sides = {"ours": jitted(with_rollout, KEY, actions)}
    for name, functions in baselines(task, ["typical"]):
        side = jitted(lambda *args, functions=functions: with_scan(*functions, *args), KEY, actions)
        side.check = lambda a, b, check=side.check: check(a[0], b[0])
        sides[name] = side
    return Case(sides, TYPICAL, waits=WAIT)


class Torso(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, stacks: jax.Array) -> jax.Array:
        x = (jnp.moveaxis(stacks, 1, -1) if self.axis == 0 else stacks) / 255
        x = nn.relu(nn.Conv(8, (8, 8), 4, "VALID")(x))
        x = nn.relu(nn.Conv(8, (4, 4), 2, "VALID")(x))
        return 2 * nn.tanh(nn.Dense(1)(x.reshape(len(x), -1)))


def with_policy(axis: int) -> Case:
    network = Torso(axis)
    params = network.init(KEY, jnp.zeros((1, 4, 84, 84) if axis == 0 else (1, 84, 84, 4)))

    def short() -> tasks.Task:
        return tasks.rendered()._replace(num_steps=16)

    return compare(short, TYPICAL, policy=lambda x: network.apply(params, x), axis=axis)


def growth(quantity: str) -> Case:
    """Ten times one quantity. Times are per unit of it, so 1 is exact proportion."""
    sides = {}
    for name, factor in {"tenfold": 10, "base": 1}.items():
        sizes = {"envs": batch_size(512), "steps": 32, "skip": 4, "depth": 4}
        sizes[quantity] *= factor
        task = tasks.from_gymnax("Pendulum-v1", sizes["envs"], sizes["steps"])
        env = pipe(task, skip=sizes["skip"], depth=sizes["depth"])
        sides[name] = ours(env, task.actions(), work=factor, check=None)
    large, small = sides.values()
    limits = {
        "memory, tenfold over base": (large.peak_bytes / small.peak_bytes, 10),
        "compile time, tenfold over base": (large.compile_seconds / small.compile_seconds, 1.5),
    }
    return Case(sides, {("tenfold", "base"): 1}, limits)


TYPICAL, WAIT = {("ours", "typical"): 1}, {("ours", "typical"): 1.5}
BOTH = TYPICAL | {("ours", "expert"): 0.95}
RENDERED = {("ours", "typical"): 4, ("ours", "expert"): 1, ("ours", "one render"): None}
CASES = {
    "rendered": lambda: compare(tasks.rendered, RENDERED),
    "cartpole": lambda: compare(tasks.cartpole, BOTH),
    "breakout": lambda: compare(tasks.breakout, BOTH),
    "hopper": lambda: compare(tasks.hopper, TYPICAL),
    "rendered-pooled": lambda: compare(tasks.rendered, {("ours", "typical"): 1.5}, pool=2),
    **{
        f"{task.__name__}-final": lambda task=task: compare(task, TYPICAL, final=True)
        for task in (tasks.rendered, tasks.cartpole, tasks.breakout, tasks.hopper)
    },
    **{
        f"{task.__name__}-rollout": lambda task=task: through_rollout(task)
        for task in (tasks.rendered, tasks.cartpole, tasks.breakout)
    },
    "policy-channels-first": lambda: with_policy(0),
    "policy-channels-last": lambda: with_policy(-1),
    **{f"tenfold-{x}": lambda x=x: growth(x) for x in ("envs", "steps", "skip", "depth")},
}
