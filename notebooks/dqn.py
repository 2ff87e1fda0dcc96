"""Double DQN on MinAtar Breakout, with prioritized replay that stores each frame once."""

import argparse
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxframes as jf

NUM_ENVS, ROLLOUT_LENGTH, BATCH_SIZE, UPDATES_PER_TARGET = 8, 4, 64, 125
STEPS_PER_TARGET = NUM_ENVS * ROLLOUT_LENGTH * UPDATES_PER_TARGET
Curve = tuple[np.ndarray, np.ndarray]


def make_env() -> jf.Env:
    env = jf.from_gymnax("Breakout-MinAtar").pipe(
        jf.EpisodeStats(),
        jf.Cast(bool),  # Replay stores these: a quarter of the memory of float32.
        jf.AutoReset(),
        jf.FrameStack(2, axis=-1, concatenate=True),
    )
    return env.vectorize(NUM_ENVS)


def random_return(env: jf.Env, key: jax.Array) -> float:
    return float(jf.evaluate(env, None, key, 1024).episode_return.mean())


def train(total_steps: int = 500_000, seed: int = 0, exponent: float = 0.5) -> Curve:
    """Prints the greedy policy's score. Returns the steps taken, and the learning curve."""
    env = make_env().pipe(jf.Flatten(), jf.Cast(float))  # Replay applies these to each draw.
    rounds = max(1, total_steps // STEPS_PER_TARGET)
    replay = jf.Replay(env, 100_000, n_step=3, discount=0.99, priority_exponent=exponent)
    layers = nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(env.action_spec.n)
    network, optimizer = nn.Sequential(layers), optax.adam(5e-4)
    exploration = optax.linear_schedule(1.0, 0.02, max(1, rounds // 4))

    def loss(params: ArrayTree, target: ArrayTree, batch: ArrayTree) -> ArrayTree:
        rows = jnp.arange(BATCH_SIZE)
        best = network.apply(params, batch.next_observation).argmax(-1)
        future = network.apply(target, batch.next_observation)[rows, best]
        value = network.apply(params, batch.observation)[rows, batch.action]
        errors = batch.reward + batch.discount * jnp.where(batch.terminated, 0, future) - value
        weights = (batch.probability.min() / batch.probability) ** 0.5
        return jnp.mean(weights * optax.huber_loss(errors)), abs(errors) + 1e-3

    def explore(
        params: ArrayTree, epsilon: float, key: jax.Array, timestep: jf.TimeStep, _: None
    ) -> jax.Array:
        explore_key, action_key = jax.random.split(key)
        return jnp.where(
            jax.random.bernoulli(explore_key, epsilon, (NUM_ENVS,)),
            jax.random.randint(action_key, (NUM_ENVS,), 0, env.action_spec.n),
            network.apply(params, timestep.observation).argmax(-1),
        )

    @functools.partial(jax.jit, donate_argnums=0)  # Donation lets the buffer change in place.
    def run_round(carry: ArrayTree, key: jax.Array, epsilon: float) -> ArrayTree:
        target = carry[0][0]

        def update(carry: ArrayTree, key: jax.Array) -> ArrayTree:
            ((params, moments), buffer, start), (env_key, key) = carry, jax.random.split(key)
            policy = functools.partial(explore, params, epsilon)
            end, steps = jf.rollout(env, policy, env_key, ROLLOUT_LENGTH, start=start)
            buffer = replay.extend(buffer, steps, end.timestep)
            batch = replay.sample(buffer, key, BATCH_SIZE)
            gradient, errors = jax.grad(loss, has_aux=True)(params, target, batch)
            buffer = replay.set_priorities(buffer, batch.index, errors)
            change, moments = optimizer.update(gradient, moments)
            carry = (optax.apply_updates(params, change), moments), buffer, end
            return carry, (steps.info["episode_return"], steps.done)

        carry, (returns, done) = jax.lax.scan(
            update, carry, jax.random.split(key, UPDATES_PER_TARGET)
        )
        return carry, (returns.sum(where=done), done.sum())

    env_key, network_key, test_key, *keys = jax.random.split(jax.random.key(seed), rounds + 3)
    start, ended = jf.Carry(*env.init(env_key)), np.zeros((rounds, 2))
    params = network.init(network_key, start.timestep.observation)
    carry = (params, optimizer.init(params)), replay.init(start.timestep), start
    for i, key in enumerate(tqdm(keys, mininterval=5, leave=False)):
        carry, ended[i] = run_round(carry, key, exploration(i))

    def greedy(key: jax.Array, timestep: jf.TimeStep, _: None) -> jax.Array:
        return network.apply(carry[0][0], timestep.observation).argmax(-1)

    score = jf.evaluate(env, greedy, test_key, 128).episode_return.mean()
    print(f"seed {seed} with priority exponent {exponent} scores {score:.2f}")
    return np.arange(1, rounds + 1) * STEPS_PER_TARGET, np.ma.divide(
        *ended.T
    )  # Masked if none ended.


def report(steps: np.ndarray, returns: np.ndarray, **others: np.ndarray) -> Figure:
    from curves import draw  # Here, so that a copy of this file can train by itself.

    print(f"random play scores {random_return(make_env(), jax.random.key(0)):.2f}")
    runs = {"by priority": returns, **others}
    return draw("DQN, MinAtar Breakout", {label: (steps, x) for label, x in runs.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--seed", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--curve", default="dqn.png", help="where to save the learning curve")
    args = parser.parse_args()
    runs = np.ma.array([[train(args.steps, seed, a) for seed in args.seed] for a in (0.5, 0.0)])
    steps, (prioritized, uniform) = runs[0, 0, 0], runs[:, :, 1]
    report(steps, prioritized, uniform=uniform).savefig(args.curve)
