"""Soft actor-critic (Haarnoja et al., 2018) on brax's inverted pendulum, with replay."""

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

NUM_ENVS, BATCH_SIZE, UPDATES_PER_ROUND, WARM_UP = 8, 128, 250, 128
DISCOUNT, TARGET_RATE = 0.99, 0.01


def make_env() -> jf.Pipe:
    env = jf.from_brax("inverted_pendulum").pipe(
        jf.EpisodeStats(),
        jf.TimeLimit(1000),
        jf.AutoReset(),
        jf.Normalize(keep_raw=True),  # Replay stores raw values, and scales each draw afresh.
    )
    return env.vectorize(NUM_ENVS)


def mlp(size: int) -> nn.Module:
    return nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(size)])


ACTOR, CRITIC = mlp(2), mlp(1)  # The actor gives one action's mean and log deviation.


def act(actor: ArrayTree, key: jax.Array, observation: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An action in [-1, 1], and its log-probability."""
    mean, log_std = jnp.split(ACTOR.apply(actor, observation), 2, -1)
    noise, log_std = jax.random.normal(key, mean.shape), log_std.clip(-5, 2)
    x = mean + noise * jnp.exp(log_std)
    log_slope = 2 * (jnp.log(2) - x - nn.softplus(-2 * x))  # Of tanh, without rounding to 0.
    return jnp.tanh(x), (jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope).sum(-1)


def values(critics: ArrayTree, observation: jax.Array, action: jax.Array) -> jax.Array:
    """Those of both critics, `[2, batch]`."""
    x = jnp.concatenate([observation, action], -1)
    return jnp.stack([CRITIC.apply(critic, x)[..., 0] for critic in critics])


def targets(params: ArrayTree, slow: ArrayTree, key: jax.Array, batch: jf.Transitions) -> jax.Array:
    """Only a termination has no future. At a time limit, the successor is the true one."""
    action, log_prob = act(params["actor"], key, batch.next_observation)
    future = values(slow, batch.next_observation, action).min(0)
    future -= jnp.exp(params["log_temperature"]) * log_prob
    return batch.reward + batch.discount * jnp.where(batch.terminated, 0, future)


def loss(params: ArrayTree, slow: ArrayTree, key: jax.Array, batch: jf.Transitions) -> jax.Array:
    """The sum of three, each of which moves only its own parameters."""
    (key, next_key), fixed = jax.random.split(key), jax.lax.stop_gradient(params)
    errors = values(params["critics"], batch.observation, batch.action)
    errors -= targets(fixed, slow, next_key, batch)
    action, log_prob = act(params["actor"], key, batch.observation)
    gain = values(fixed["critics"], batch.observation, action).min(0)
    gain -= jnp.exp(fixed["log_temperature"]) * log_prob
    missing_entropy = jax.lax.stop_gradient(log_prob) - action.shape[-1]
    return jnp.mean((errors**2).sum(0) - gain - params["log_temperature"] * missing_entropy)


def learner(env: jf.Env, total_steps: int) -> Callable[[int], ArrayTree]:
    """Returns a function from a seed to the actor, the statistics and a learning curve."""
    rounds = max(1, total_steps // (NUM_ENVS * UPDATES_PER_ROUND))
    replay = jf.Replay(env, 200_000, discount=DISCOUNT, min_episode_length=5)
    optimizer = optax.adam(1e-3)

    def update(carry: ArrayTree, key: jax.Array) -> ArrayTree:
        params, slow, moments, buffer, (state, timestep, _) = carry
        action_key, env_key, sample_key, loss_key = jax.random.split(key, 4)
        action = act(params["actor"], action_key, timestep.observation)[0]
        state, timestep = env.step(env_key, state, action)
        buffer = replay.add(buffer, action, timestep)
        batch = replay.sample(buffer, sample_key, BATCH_SIZE, statistics=jf.get_statistics(state))
        change, moments = optimizer.update(jax.grad(loss)(params, slow, loss_key, batch), moments)
        params = optax.apply_updates(params, change)
        slow = optax.incremental_update(params["critics"], slow, TARGET_RATE)
        carry = params, slow, moments, buffer, jf.Carry(state, timestep)
        return carry, (timestep.info["episode_return"], timestep.done)

    @functools.partial(jax.jit, donate_argnums=0)  # Donation lets the buffer change in place.
    def run_round(carry: ArrayTree, key: jax.Array) -> ArrayTree:
        keys = jax.random.split(key, UPDATES_PER_ROUND)
        carry, (returns, done) = jax.lax.scan(update, carry, keys)
        return carry, (returns.sum(where=done), done.sum())

    @jax.jit
    def warm_up(key: jax.Array) -> ArrayTree:
        """Fresh networks, and a buffer of random steps."""
        env_key, rollout_key, actor_key, *critic_keys = jax.random.split(key, 5)
        start = jf.Carry(*env.init(env_key))
        end, steps = jf.rollout(env, None, rollout_key, WARM_UP, start=start)
        buffer = replay.extend(replay.init(start.timestep), steps, end.timestep)
        pairs = jnp.concatenate([steps.observation, steps.action], -1)
        critics = [CRITIC.init(key, pairs) for key in critic_keys]
        actor = ACTOR.init(actor_key, steps.observation)
        params = {"actor": actor, "critics": critics, "log_temperature": jnp.zeros(())}
        return params, critics, optimizer.init(params), buffer, end

    def train(seed: int) -> ArrayTree:
        first_key, *keys = jax.random.split(jax.random.key(seed), rounds + 1)
        carry, ended = warm_up(first_key), np.zeros((rounds, 2))
        for i, key in enumerate(tqdm(keys, mininterval=5, leave=False)):
            carry, ended[i] = run_round(carry, key)
        curve = np.ma.divide(*ended.T)  # Masked if none ended.
        return carry[0]["actor"], jf.get_statistics(carry[-1]), curve

    return train


def train(total_steps: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """Prints the mean action's scores. Returns the steps taken, and a curve for each seed."""
    env = make_env()

    @jax.jit
    def score(actor: ArrayTree, statistics: ArrayTree) -> jax.Array:
        def policy(key: jax.Array, timestep: jf.TimeStep, _: None) -> jax.Array:
            return jnp.tanh(jnp.split(ACTOR.apply(actor, timestep.observation), 2, -1)[0])

        scores = jf.evaluate(env, policy, jax.random.key(99), 32, statistics=statistics)
        return scores.episode_return.mean()

    runs = list(map(learner(env, total_steps), range(seeds)))
    print("SAC scores", *(f"{score(*run[:2]):.2f}" for run in runs))
    curves = np.ma.stack([curve for _, _, curve in runs])
    return np.arange(1, curves.shape[1] + 1) * NUM_ENVS * UPDATES_PER_ROUND, curves


if __name__ == "__main__":
    from curves import draw  # Here, so that a copy of this file can train by itself.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--curve", default="sac.png", help="where to save the curve")
    args = parser.parse_args()
    by_chance = jf.evaluate(make_env().env.vectorize(256), None, jax.random.key(0), 256)
    print(f"random play scores {by_chance.episode_return.mean():.2f}")
    runs = {"SAC": train(args.steps, args.seeds)}
    draw("SAC, inverted pendulum", runs).savefig(args.curve)
