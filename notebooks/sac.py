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
CAPACITY, DISCOUNT, TARGET_RATE, OPTIMIZER = 200_000, 0.99, 0.01, optax.adam(1e-3)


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


def fresh_weights(keys: jax.Array, observation: jax.Array, action: jax.Array) -> ArrayTree:
    """The parameters, the target critics and the optimizer's moments, from three keys."""
    critics = [CRITIC.init(key, jnp.concatenate([observation, action], -1)) for key in keys[1:]]
    actor = ACTOR.init(keys[0], observation)
    params = {"actor": actor, "critics": critics, "log_temperature": jnp.zeros(())}
    return params, critics, OPTIMIZER.init(params)


def learn(weights: ArrayTree, key: jax.Array, batch: jf.Transitions) -> ArrayTree:
    params, slow, moments = weights
    change, moments = OPTIMIZER.update(jax.grad(loss)(params, slow, key, batch), moments)
    params = optax.apply_updates(params, change)
    return params, optax.incremental_update(params["critics"], slow, TARGET_RATE), moments


def with_replay(env: jf.Env) -> tuple[Callable[..., ArrayTree], Callable[..., ArrayTree]]:
    """Two functions: one fills a buffer with random steps, and one takes a step and learns."""
    replay = jf.Replay(env, CAPACITY, discount=DISCOUNT, min_episode_length=5)

    def warm_up(key: jax.Array) -> ArrayTree:
        keys = jax.random.split(key, 5)
        start = jf.Carry(*env.init(keys[0]))
        end, steps = jf.rollout(env, None, keys[1], WARM_UP, start=start)
        buffer = replay.extend(replay.init(start.timestep), steps, end.timestep)
        return fresh_weights(keys[2:], steps.observation, steps.action), buffer, end

    def update(carry: ArrayTree, key: jax.Array) -> ArrayTree:
        weights, buffer, (state, timestep, _) = carry
        action_key, env_key, sample_key, loss_key = jax.random.split(key, 4)
        action = act(weights[0]["actor"], action_key, timestep.observation)[0]
        state, timestep = env.step(env_key, state, action)
        buffer = replay.add(buffer, action, timestep)
        batch = replay.sample(buffer, sample_key, BATCH_SIZE, statistics=jf.get_statistics(state))
        carry = learn(weights, loss_key, batch), buffer, jf.Carry(state, timestep)
        return carry, (timestep.info["episode_return"], timestep.done)

    return warm_up, update


def learner(warm_up: Callable, update: Callable, total_steps: int) -> Callable[[int], ArrayTree]:
    """Returns a function from a seed to the actor, the envs' last state and a learning curve."""
    rounds, warm_up = max(1, total_steps // (NUM_ENVS * UPDATES_PER_ROUND)), jax.jit(warm_up)

    @functools.partial(jax.jit, donate_argnums=0)  # Donation lets the buffer change in place.
    def run_round(carry: ArrayTree, key: jax.Array) -> ArrayTree:
        keys = jax.random.split(key, UPDATES_PER_ROUND)
        carry, (returns, done) = jax.lax.scan(update, carry, keys)
        return carry, (returns.sum(where=done), done.sum())

    def train(seed: int) -> ArrayTree:
        first_key, *keys = jax.random.split(jax.random.key(seed), rounds + 1)
        carry, ended = warm_up(first_key), np.zeros((rounds, 2))
        for i, key in enumerate(tqdm(keys, mininterval=5, leave=False)):
            carry, ended[i] = run_round(carry, key)
        return carry[0][0]["actor"], carry[-1], np.ma.divide(*ended.T)  # Masked if none ended.

    return train


@jax.jit
def score(frozen: jf.Env, actor: ArrayTree) -> jax.Array:
    """The mean action's mean return."""

    def policy(key: jax.Array, timestep: jf.TimeStep, _: None) -> jax.Array:
        return jnp.tanh(jnp.split(ACTOR.apply(actor, timestep.observation), 2, -1)[0])

    return jf.evaluate(frozen, policy, jax.random.key(99), 32).episode_return.mean()


def train(total_steps: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """Prints each seed's score. Returns the steps taken, and a curve for each seed."""
    env = make_env()
    runs = list(map(learner(*with_replay(env), total_steps), range(seeds)))
    scores = [score(jf.freeze(env, jf.get_statistics(end)), actor) for actor, end, _ in runs]
    print("SAC scores", *(f"{x:.2f}" for x in scores))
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
