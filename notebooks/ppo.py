"""PPO on compact rollouts, for CartPole with its velocities hidden."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxframes as jf

NUM_ENVS, HORIZON, EPOCHS, MINIBATCHES = 32, 64, 8, 8
DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2


def make_env(stack: int) -> jf.Env:
    env = jf.from_gymnax("CartPole-v1").pipe(
        jf.EpisodeStats(),
        jf.Map(lambda x: x[::2]),  # One frame of positions cannot tell which way the pole moves.
        jf.AutoReset(),
        jf.Normalize(),  # Before the stack, so that stacks can be rebuilt exactly.
        jf.NormalizeReward(DISCOUNT),
        jf.FrameStack(stack, concatenate=True),
    )
    return env.vectorize(NUM_ENVS)


class Categorical(NamedTuple):
    log_probs: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.log_probs)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self.log_probs, action[..., None], -1)[..., 0]

    def entropy(self) -> jax.Array:
        return -jnp.sum(jnp.exp(self.log_probs) * self.log_probs, -1)


def mlp(x: jax.Array, size: int, scale: float) -> jax.Array:
    for _ in range(2):
        x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(scale))(x)


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[Categorical, jax.Array]:
        return Categorical(nn.log_softmax(mlp(x, 2, 0.01))), mlp(x, 1, 1.0)[..., 0]


def learner(env: jf.Env, network: nn.Module, total_steps: int) -> Callable[[int], ArrayTree]:
    """Returns a function from a seed to the parameters, the statistics and a learning curve."""
    updates = max(1, total_steps // (env.num_envs * HORIZON))
    rate = optax.linear_schedule(2e-3, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    def loss(params: ArrayTree, observation: ArrayTree, *recorded: jax.Array) -> jax.Array:
        action, old_log_prob, advantage, target = recorded
        choices, value = network.apply(params, observation)
        ratio = jnp.exp(choices.log_prob(action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        return jnp.mean(0.5 * (value - target) ** 2 - gain - 0.01 * choices.entropy())

    @jax.jit
    def update(key: jax.Array, weights: ArrayTree, start: jf.Carry) -> ArrayTree:
        def policy(key: jax.Array, timestep: jf.TimeStep, _: None) -> jf.PolicyOutput:
            choices, value = network.apply(weights[0], timestep.observation)
            action = choices.sample(key)
            final_value = network.apply(weights[0], timestep.final_observation)[1]
            return jf.PolicyOutput(action, (choices.log_prob(action), value, final_value))

        rollout_key, shuffle_key = jax.random.split(key)
        end, steps = jf.rollout(env, policy, rollout_key, HORIZON, start=start, compact=True)
        log_prob, value, final_value = steps.extras
        # A timestep's final observation is the successor of the step before it.
        last_value = network.apply(weights[0], end.timestep.final_observation)[1]
        following = jnp.concatenate([final_value[1:], last_value[None]])
        gains = jf.advantages(steps, value, following, discount=DISCOUNT, trace_decay=TRACE_DECAY)
        flat = [jax.lax.collapse(x, 0, 2) for x in (steps.action, log_prob, gains, gains + value)]

        def learn(weights: ArrayTree, rows: jax.Array) -> tuple[ArrayTree, None]:
            batch = steps.observation.take(rows), *(x[rows] for x in flat)
            change, moments = optimizer.update(jax.grad(loss)(weights[0], *batch), weights[1])
            return (optax.apply_updates(weights[0], change), moments), None

        order = jnp.tile(jnp.arange(value.size), (EPOCHS, 1))
        order = jax.random.permutation(shuffle_key, order, axis=1, independent=True)
        weights, _ = jax.lax.scan(learn, weights, order.reshape(EPOCHS * MINIBATCHES, -1))
        return weights, end, (steps.info["episode_return"].sum(where=steps.done), steps.done.sum())

    def train(seed: int) -> ArrayTree:
        env_key, network_key, *keys = jax.random.split(jax.random.key(seed), updates + 2)
        start, ended = jf.Carry(*env.init(env_key)), np.zeros((updates, 2))
        params = jax.jit(network.init)(network_key, start.timestep.observation)
        weights = params, optimizer.init(params)
        for i, key in enumerate(tqdm(keys, mininterval=5, leave=False)):
            weights, start, ended[i] = update(key, weights, start)
        return weights[0], jf.get_statistics(start), np.ma.divide(*ended.T)  # Masked if none ended.

    return train


def train(
    stack: int = 4, total_steps: int = 500_000, seeds: int = 5
) -> tuple[np.ndarray, np.ndarray]:
    """Prints the greedy policy's scores. Returns the steps taken, and a curve for each seed."""
    env, network = make_env(stack), ActorCritic()

    @jax.jit
    def score(params: ArrayTree, statistics: ArrayTree) -> jax.Array:
        def policy(key: jax.Array, timestep: jf.TimeStep, _: None) -> jax.Array:
            return network.apply(params, timestep.observation)[0].log_probs.argmax(-1)

        scores = jf.evaluate(env, policy, jax.random.key(99), 128, statistics=statistics)
        return scores.episode_return.mean()

    runs = list(map(learner(env, network, total_steps), range(seeds)))
    print(f"stack of {stack} scores", *(f"{score(*run[:2]):.2f}" for run in runs))
    curves = np.ma.stack([curve for _, _, curve in runs])
    return np.arange(1, curves.shape[1] + 1) * NUM_ENVS * HORIZON, curves


def report(curves: dict[int, tuple[np.ndarray, np.ndarray]]) -> Figure:
    from curves import draw  # Here, so that a copy of this file can train by itself.

    runs = {f"stack of {stack}": run for stack, run in curves.items()}
    return draw("PPO, CartPole without velocities", runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", type=int, nargs="+", default=[4, 1])
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--curve", default="ppo.png", help="where to save the learning curve")
    args = parser.parse_args()
    report({n: train(n, args.steps, args.seeds) for n in args.stacks}).savefig(args.curve)
