"""Recurrent PPO, for CartPole with its velocities hidden and a time limit of 500 steps."""

import argparse
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from tqdm import tqdm

import jaxframes as jf

NUM_ENVS, HORIZON, EPOCHS, MINIBATCHES, MEMORY = 64, 32, 4, 4, 32
DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2


def make_env() -> jf.Pipe:
    env = jf.from_gymnax("CartPole-v1").pipe(
        jf.EpisodeStats(),
        jf.Map(lambda x: x[::2]),  # Only memory can tell which way the pole moves.
        jf.AutoReset(),
        jf.Normalize(),
        jf.NormalizeReward(DISCOUNT),
    )
    return env.vectorize(NUM_ENVS)


def head(x: jax.Array, size: int, scale: float) -> jax.Array:
    x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(scale))(x)


class ActorCritic(nn.Module):
    """One step: gives the new memory, and then the actions' log-probabilities and the value."""

    remembers: bool = True

    @nn.compact
    def __call__(self, memory: jax.Array, x: jax.Array, first: jax.Array) -> ArrayTree:
        memory = jnp.where(first[..., None] | (not self.remembers), 0, memory)
        memory, y = nn.GRUCell(MEMORY)(memory, nn.tanh(nn.Dense(MEMORY)(x)))
        return memory, (nn.log_softmax(head(y, 2, 0.01)), head(y, 1, 1.0)[..., 0])


def chosen(log_probs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def collect(
    env: jf.Env, network: Callable[..., ArrayTree], key: jax.Array, start: jf.Carry
) -> tuple[jf.Carry, jf.Trajectory, jax.Array]:
    """A rollout and its advantages."""

    def policy(key: jax.Array, timestep: jf.TimeStep, memory: jax.Array) -> jf.PolicyOutput:
        memory, (log_probs, value) = network(memory, timestep.observation, timestep.first)
        action = jax.random.categorical(key, log_probs)
        extras = {"log_prob": chosen(log_probs, action), "value": value, "memory": memory}
        return jf.PolicyOutput(action, extras, policy_state=memory)

    end, steps = jf.rollout(env, policy, key, HORIZON, start=start)
    # Each successor is valued with the memory that its step left, which no restart has wiped.
    goes_on = jnp.zeros_like(steps.first)
    _, (_, following) = network(steps.extras["memory"], steps.next_observation, goes_on)
    values = steps.extras["value"]
    gains = jf.advantages(steps, values, following, discount=DISCOUNT, trace_decay=TRACE_DECAY)
    return end, steps, gains


def learner(
    env: jf.Env, network: nn.Module, total_steps: int, collect: Callable[..., ArrayTree] = collect
) -> Callable[[int], ArrayTree]:
    """Returns a function from a seed to the parameters, the last carry and a learning curve."""
    updates = max(1, total_steps // (NUM_ENVS * HORIZON))
    rate = optax.linear_schedule(3e-3, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    def loss(params: ArrayTree, memory: jax.Array, batch: ArrayTree) -> jax.Array:
        seen, action, old_log_prob, advantage, target = batch
        _, (log_probs, value) = jax.lax.scan(
            lambda memory, now: network.apply(params, memory, *now), memory, seen
        )
        ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
        return jnp.mean(0.5 * (value - target) ** 2 - gain - 0.01 * entropy)

    @jax.jit
    def update(key: jax.Array, weights: ArrayTree, start: jf.Carry) -> ArrayTree:
        rollout_key, shuffle_key = jax.random.split(key)
        acting = functools.partial(network.apply, weights[0])
        end, steps, gains = collect(env, acting, rollout_key, start)
        seen, targets = (steps.observation, steps.first), gains + steps.extras["value"]
        data = seen, steps.action, steps.extras["log_prob"], gains, targets

        def learn(weights: ArrayTree, envs: jax.Array) -> tuple[ArrayTree, None]:
            batch = jax.tree.map(lambda x: x[:, envs], data)  # Whole sequences.
            gradient = jax.grad(loss)(weights[0], start.policy_state[envs], batch)
            change, moments = optimizer.update(gradient, weights[1])
            return (optax.apply_updates(weights[0], change), moments), None

        order = jnp.tile(jnp.arange(NUM_ENVS), (EPOCHS, 1))
        order = jax.random.permutation(shuffle_key, order, axis=1, independent=True)
        weights, _ = jax.lax.scan(learn, weights, order.reshape(EPOCHS * MINIBATCHES, -1))
        return weights, end, (steps.info["episode_return"].sum(where=steps.done), steps.done.sum())

    def train(seed: int) -> ArrayTree:
        env_key, network_key, *keys = jax.random.split(jax.random.key(seed), updates + 2)
        (state, timestep), blank = env.init(env_key), jnp.zeros((NUM_ENVS, MEMORY))
        params = jax.jit(network.init)(network_key, blank, timestep.observation, timestep.first)
        weights, start = (params, optimizer.init(params)), jf.Carry(state, timestep, blank)
        ended = np.zeros((updates, 2))
        for i, key in enumerate(tqdm(keys, mininterval=5, leave=False)):
            weights, start, ended[i] = update(key, weights, start)
        return weights[0], start, np.ma.divide(*ended.T)  # Masked if none ended.

    return train


@functools.partial(jax.jit, static_argnames="network")
def score(frozen: jf.Env, network: nn.Module, params: ArrayTree) -> jax.Array:
    """The greedy policy's mean return."""

    def policy(key: jax.Array, timestep: jf.TimeStep, memory: jax.Array) -> jf.PolicyOutput:
        memory, outputs = network.apply(params, memory, timestep.observation, timestep.first)
        return jf.PolicyOutput(outputs[0].argmax(-1), policy_state=memory)

    key, blank = jax.random.key(99), jnp.zeros((NUM_ENVS, MEMORY))
    return jf.evaluate(frozen, policy, key, 128, policy_state=blank).episode_return.mean()


def train(remembers: bool, total_steps: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """Prints each seed's score. Returns the steps taken, and a curve for each seed."""
    env, network = make_env(), ActorCritic(remembers)
    runs = list(map(learner(env, network, total_steps), range(seeds)))
    scores = [score(jf.freeze(env, jf.get_statistics(end)), network, x) for x, end, _ in runs]
    name = "recurrent" if remembers else "memoryless"
    print(name, "scores", *(f"{x:.2f}" for x in scores))
    curves = np.ma.stack([curve for _, _, curve in runs])
    return np.arange(1, curves.shape[1] + 1) * NUM_ENVS * HORIZON, curves


if __name__ == "__main__":
    from curves import draw  # Here, so that a copy of this file can train by itself.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--curve", default="recurrent_ppo.png", help="where to save the curve")
    args = parser.parse_args()
    by_chance = jf.evaluate(make_env().env.vectorize(1024), None, jax.random.key(0), 1024)
    print(f"random play scores {by_chance.episode_return.mean():.2f}")
    kinds = {"recurrent": True, "memoryless": False}
    runs = {name: train(remembers, args.steps, args.seeds) for name, remembers in kinds.items()}
    draw("Recurrent PPO, CartPole without velocities", runs).savefig(args.curve)
