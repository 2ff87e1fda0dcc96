"""One PPO update on pixels: a compact rollout, against hand-written wrappers that store stacks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxframes as jf
from benchmarks import by_hand, main_job, tasks
from benchmarks.harness import Case, for_platform, jitted
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree

HORIZON, MINIBATCHES = 128, 32
DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2
OPTIMIZER = optax.adam(3e-4)


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, stacks: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean of a unit Gaussian policy, and the value."""
        x = nn.relu(nn.Conv(8, (8, 8), 4, "VALID")(stacks / 255))
        x = nn.relu(nn.Conv(8, (4, 4), 2, "VALID")(x))
        outputs = nn.Dense(2)(x.reshape(len(x), -1))
        return outputs[:, :1], outputs[:, 1]


class Experience(NamedTuple):
    take: Callable[[jax.Array], jax.Array]  # Observations, by flat index.
    last_observation: jax.Array
    action: jax.Array
    extras: tuple[jax.Array, jax.Array]  # Log-probabilities and values.
    reward: jax.Array
    done: jax.Array


def log_prob(mean: jax.Array, action: jax.Array) -> jax.Array:
    return -0.5 * jnp.sum((action - mean) ** 2, -1)


def act(params: PyTree, key: jax.Array, stacks: jax.Array) -> jf.PolicyOutput:
    mean, value = ActorCritic().apply(params, stacks)
    action = mean + jax.random.normal(key, mean.shape)
    return jf.PolicyOutput(action, (log_prob(mean, action), value))


def with_rollout(env: jf.Env, params: PyTree, key: jax.Array) -> Experience:
    def policy(key: jax.Array, timestep: jf.TimeStep, _: None) -> jf.PolicyOutput:
        return act(params, key, timestep.observation)

    end, steps = jf.rollout(env, policy, key, HORIZON, compact=True)
    fields = steps.action, steps.extras, steps.reward, steps.done
    return Experience(steps.observation.take, end.timestep.observation, *fields)


def with_wrappers(functions: Any, num_envs: int, params: PyTree, key: jax.Array) -> Experience:
    init, step = map(jax.vmap, functions)

    def body(state: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
        policy_key, env_key = jax.random.split(key)
        action, extras, _ = act(params, policy_key, state[1])
        new, (reward, done, _) = step(jax.random.split(env_key, num_envs), state, action)
        return new, (state[1], action, extras, reward, done)

    init_key, key = jax.random.split(key)
    state = init(jax.random.split(init_key, num_envs))
    state, (stacks, *fields) = jax.lax.scan(body, state, jax.random.split(key, HORIZON))
    return Experience(jax.lax.collapse(stacks, 0, 2).__getitem__, state[1], *fields)


def loss(params: PyTree, stacks: jax.Array, action: jax.Array, *recorded: jax.Array) -> jax.Array:
    (old_log_prob, advantage, target), (mean, value) = recorded, ActorCritic().apply(params, stacks)
    ratio = jnp.exp(log_prob(mean, action) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return jnp.mean(0.5 * (value - target) ** 2 - gain)


def update(collect: Callable[..., Experience], params: PyTree, key: jax.Array) -> PyTree:
    """One epoch, the fewest there can be. To keep it short, a truncation counts as an ending."""
    rollout_key, shuffle_key = jax.random.split(key)
    steps = collect(params, rollout_key)
    (old_log_prob, value), goes_on = steps.extras, DISCOUNT * ~steps.done
    last_value = ActorCritic().apply(params, steps.last_observation)[1]
    errors = steps.reward + goes_on * jnp.concatenate([value[1:], last_value[None]]) - value
    _, advantage = jax.lax.scan(
        lambda later, now: (now[0] + TRACE_DECAY * now[1] * later,) * 2,
        jnp.zeros_like(last_value),
        (errors, goes_on),
        reverse=True,
    )
    columns = steps.action, old_log_prob, advantage, advantage + value

    def learn(learner: PyTree, rows: jax.Array) -> tuple[PyTree, jax.Array]:
        batch = steps.take(rows), *(jax.lax.collapse(x, 0, 2)[rows] for x in columns)
        error, gradient = jax.value_and_grad(loss)(learner[0], *batch)
        change, optimizer_state = OPTIMIZER.update(gradient, learner[1])
        return (optax.apply_updates(learner[0], change), optimizer_state), error

    order = jax.random.permutation(shuffle_key, value.size).reshape(MINIBATCHES, -1)
    (params, _), losses = jax.lax.scan(learn, (params, OPTIMIZER.init(params)), order)
    return losses, params


def ppo() -> Case:
    task = tasks.rendered()._replace(num_envs=for_platform(cpu=64, gpu=1024, tpu=1024))
    params = ActorCritic().init(KEY, jnp.zeros((1, 84, 84, 4)))
    collectors = {"ours": functools.partial(with_rollout, main_job.pipe(task, axis=-1))}
    for way, push in by_hand.PUSHES.items():
        functions = by_hand.wrappers(task.raw, by_hand.expert_skip, push, axis=-1)
        collectors[f"expert/{way}"] = functools.partial(with_wrappers, functions, task.num_envs)
    sides = {
        name: jitted(functools.partial(update, collect), params, KEY, probed=False)
        for name, collect in collectors.items()
    }
    own, *others = (side.peak_bytes for side in sides.values())
    limits = {"peak memory, ours over expert": (own / min(others), 0.5)}
    return Case(sides, {("ours", "expert"): 1}, limits)


CASES = {"ppo": ppo}
