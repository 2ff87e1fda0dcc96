"""Double DQN on MinAtar Breakout, with replay that stores each frame once."""

import argparse
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from chex import ArrayTree
from tqdm import tqdm

import jaxframes as jf

NUM_ENVS, BATCH_SIZE, STEPS_PER_TARGET = 32, 64, 125


def make_env() -> jf.Env:
    return (
        jf.from_gymnax("Breakout-MinAtar")
        .pipe(
            jf.EpisodeStats(),
            jf.Cast(bool),  # A quarter of the memory of float32.
            jf.AutoReset(),
            jf.FrameStack(2, axis=-1, concatenate=True),
        )
        .vectorize(NUM_ENVS)
    )


class QNetwork(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, observation: jax.Array) -> jax.Array:
        x = observation.reshape(len(observation), -1).astype(jnp.float32)
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(self.num_actions)(x)


def random_return(env: jf.Env, key: jax.Array) -> float:
    _, steps = jax.jit(lambda key: jf.rollout(env, None, key, 500))(key)
    return float(jnp.mean(steps.info["episode_return"], where=steps.done))


def train(total_steps: int = 500_000, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns the steps taken, and the mean episode return between target updates."""
    env, rounds = make_env(), max(1, total_steps // (NUM_ENVS * STEPS_PER_TARGET))
    replay = jf.Replay(env, 100_000, n_step=3, discount=0.99)
    network, optimizer = QNetwork(env.action_spec.n), optax.adam(5e-4)
    exploration = optax.linear_schedule(1.0, 0.02, max(1, rounds // 4))

    def loss(params: ArrayTree, target_params: ArrayTree, batch: ArrayTree) -> jax.Array:
        rows = jnp.arange(BATCH_SIZE)
        best = network.apply(params, batch.next_observation).argmax(-1)
        next_value = network.apply(target_params, batch.next_observation)[rows, best]
        value = network.apply(params, batch.observation)[rows, batch.action]
        return optax.huber_loss(value, batch.reward + batch.discount * next_value).mean()

    @functools.partial(jax.jit, donate_argnums=0)  # Donation lets the buffer change in place.
    def run_round(
        carry: ArrayTree, key: jax.Array, epsilon: jax.Array
    ) -> tuple[ArrayTree, jax.Array]:
        target_params = carry[0][0]

        def step(carry: ArrayTree, key: jax.Array) -> tuple[ArrayTree, ArrayTree]:
            learner, state, observation, buffer = carry
            explore_key, action_key, env_key, sample_key = jax.random.split(key, 4)
            action = jnp.where(
                jax.random.bernoulli(explore_key, epsilon, (NUM_ENVS,)),
                jax.random.randint(action_key, (NUM_ENVS,), 0, env.action_spec.n),
                network.apply(learner[0], observation).argmax(-1),
            )
            state, timestep = env.step(env_key, state, action)
            buffer = replay.add(buffer, action, timestep)
            batch = replay.sample(buffer, sample_key, BATCH_SIZE)

            def learn(
                params: ArrayTree, optimizer_state: optax.OptState
            ) -> tuple[ArrayTree, ArrayTree]:
                gradient = jax.grad(loss)(params, target_params, batch)
                change, optimizer_state = optimizer.update(gradient, optimizer_state)
                return optax.apply_updates(params, change), optimizer_state

            learner = jax.lax.cond(batch.valid.all(), learn, lambda *same: same, *learner)
            carry = learner, state, timestep.observation, buffer
            return carry, (timestep.info["episode_return"], timestep.done)

        carry, (returns, done) = jax.lax.scan(step, carry, jax.random.split(key, STEPS_PER_TARGET))
        return carry, jnp.mean(returns, where=done)

    env_key, network_key, *keys = jax.random.split(jax.random.key(seed), rounds + 2)
    state, timestep = env.init(env_key)
    params = network.init(network_key, timestep.observation)
    carry = (params, optimizer.init(params)), state, timestep.observation, replay.init(timestep)
    returns = np.zeros(rounds)
    for i, key in enumerate(tqdm(keys, desc="DQN", mininterval=5)):
        carry, returns[i] = run_round(carry, key, exploration(i))
    return np.arange(1, rounds + 1) * NUM_ENVS * STEPS_PER_TARGET, returns


def report(steps: np.ndarray, returns: np.ndarray) -> plt.Figure:
    """Prints the score over the last tenth of training, and draws the curve."""
    baseline = random_return(make_env(), jax.random.key(0))
    print(f"DQN: {np.nanmean(returns[-max(1, len(steps) // 10) :]):.2f}, random: {baseline:.2f}")
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    axes.plot(steps, returns, label="DQN")
    axes.axhline(baseline, color="gray", linestyle="--", label="random play")
    axes.set(xlabel="steps", ylabel="episode return", title="DQN, MinAtar Breakout")
    axes.legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--curve", default="dqn.png", help="where to save the learning curve")
    args = parser.parse_args()
    report(*train(args.steps, args.seed)).savefig(args.curve)
