"""Recurrent Q-learning on replayed sequences, with stored states (Kapturowski et al., 2019).

In bsuite's MemoryChain the first observation shows a bit, and the last action must repeat it.
"""

import argparse
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree

import jaxframes as jf

NUM_ENVS, MEMORY, BATCH_SIZE, LENGTH, STEPS_PER_TARGET, DISCOUNT = 16, 32, 32, 16, 22, 0.95


class QNetwork(nn.Module):
    remembers: bool

    @nn.compact
    def __call__(self, memory: jax.Array, x: jax.Array, first: jax.Array) -> ArrayTree:
        memory = jnp.where(first[:, None] | (not self.remembers), 0, memory)
        memory, y = nn.GRUCell(MEMORY)(memory, nn.relu(nn.Dense(MEMORY)(x)))
        return memory, nn.Dense(2)(nn.relu(nn.Dense(MEMORY)(y)))


def train(remembers: bool, total_steps: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """Prints the greedy policy's scores. Returns the steps taken, and a curve for each seed."""
    task = jf.from_gymnax("MemoryChain-bsuite")
    task = task.with_params(task.params.replace(memory_length=10))
    env = task.pipe(jf.EpisodeStats(), jf.Flatten(), jf.AutoReset())
    env, rounds = env.vectorize(NUM_ENVS), max(1, total_steps // (NUM_ENVS * STEPS_PER_TARGET))
    replay = jf.Replay(env, 10_000, extras=jnp.zeros(MEMORY))
    network, optimizer, blank = QNetwork(remembers), optax.adam(2e-3), jnp.zeros((NUM_ENVS, MEMORY))

    def loss(params: ArrayTree, target: ArrayTree, batch: jf.Trajectory) -> jax.Array:
        def step(memories: ArrayTree, now: ArrayTree) -> ArrayTree:
            x, first, next_x = now
            memory, values = network.apply(params, memories[0], x, first)
            target_memory, _ = network.apply(target, memories[1], x, first)
            # The true successor, which at a truncation is not the sequence's next observation.
            _, next_values = network.apply(target, target_memory, next_x, jnp.zeros_like(first))
            return (memory, target_memory), (values, next_values.max(-1))

        steps = jax.tree.map(lambda x: x.swapaxes(0, 1), batch._replace(index=None))
        inputs = steps.observation, steps.first, steps.next_observation
        _, (values, future) = jax.lax.scan(step, (steps.extras[0],) * 2, inputs)
        chosen = jnp.take_along_axis(values, steps.action[..., None], -1)[..., 0]
        errors = steps.reward + DISCOUNT * jnp.where(steps.terminated, 0, future) - chosen
        return jnp.mean(errors**2, where=steps.valid)

    @functools.partial(jax.jit, donate_argnums=0)
    def run_round(carry: ArrayTree, key: jax.Array) -> ArrayTree:
        target = carry[0]

        def step(carry: ArrayTree, key: jax.Array) -> ArrayTree:
            params, moments, (state, timestep, memory), buffer = carry
            explore_key, env_key, sample_key = jax.random.split(key, 3)
            new_memory, values = network.apply(params, memory, timestep.observation, timestep.first)
            action = values.argmax(-1) ^ jax.random.bernoulli(explore_key, 0.025, (NUM_ENVS,))
            state, timestep = env.step(env_key, state, action)
            buffer = replay.add(buffer, action, timestep, extras=memory)  # From before the step.
            batch = replay.sample_sequences(buffer, sample_key, BATCH_SIZE, LENGTH)
            gradient = jax.grad(loss)(params, target, batch)
            is_ready = replay.can_sample(buffer, LENGTH)
            gradient = jax.tree.map(lambda x: jnp.where(is_ready, x, 0), gradient)
            change, moments = optimizer.update(gradient, moments)
            params = optax.apply_updates(params, change)
            carry = params, moments, jf.Carry(state, timestep, new_memory), buffer
            return carry, (timestep.info["episode_return"], timestep.done)

        carry, (returns, done) = jax.lax.scan(step, carry, jax.random.split(key, STEPS_PER_TARGET))
        return carry, (returns.sum(where=done), done.sum())

    def run(seed: int) -> tuple[float, np.ndarray]:
        env_key, network_key, test_key, *keys = jax.random.split(jax.random.key(seed), rounds + 3)
        (state, timestep), ended = env.init(env_key), np.zeros((rounds, 2))
        params = jax.jit(network.init)(network_key, blank, timestep.observation, timestep.first)
        start = jf.Carry(state, timestep, blank.copy())
        carry = params, optimizer.init(params), start, replay.init(timestep)
        for i, key in enumerate(keys):
            carry, ended[i] = run_round(carry, key)

        def greedy(key: jax.Array, timestep: jf.TimeStep, memory: jax.Array) -> jf.PolicyOutput:
            memory, values = network.apply(carry[0], memory, timestep.observation, timestep.first)
            return jf.PolicyOutput(values.argmax(-1), policy_state=memory)

        scores = jf.evaluate(env, greedy, test_key, 1024, policy_state=blank)
        return float(scores.episode_return.mean()), np.ma.divide(*ended.T)  # Masked if none ended.

    scores, curves = zip(*map(run, range(seeds)), strict=True)
    print("recurrent" if remembers else "memoryless", "scores", *(f"{x:.2f}" for x in scores))
    return np.arange(1, rounds + 1) * NUM_ENVS * STEPS_PER_TARGET, np.ma.stack(curves)


if __name__ == "__main__":
    from curves import draw  # Here, so that a copy of this file can train by itself.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--curve", default="recurrent_dqn.png", help="where to save the curve")
    args = parser.parse_args()
    kinds = {"recurrent": True, "memoryless": False}
    runs = {name: train(remembers, args.steps, args.seeds) for name, remembers in kinds.items()}
    draw("Q-learning on sequences, MemoryChain", runs).savefig(args.curve)
