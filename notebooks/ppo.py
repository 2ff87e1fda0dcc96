"""PPO on compact rollouts, for CartPole with its velocities hidden.

Without a stack the policy cannot tell which way the pole is moving.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from chex import ArrayTree
from tqdm import tqdm

import jaxframes as jf

NUM_ENVS, HORIZON, EPOCHS, MINIBATCHES = 32, 64, 8, 8
DISCOUNT, TRACE, CLIP = 0.99, 0.95, 0.2


def positions(observation: jax.Array) -> jax.Array:
    return observation[::2]


def make_env(stack: int) -> jf.Env:
    return (
        jf.from_gymnax("CartPole-v1")
        .pipe(
            jf.EpisodeStats(),
            jf.Map(positions),
            jf.AutoReset(),
            jf.Normalize(),  # Before the stack, so that stacks can be rebuilt exactly.
            jf.NormalizeReward(DISCOUNT),
            jf.FrameStack(stack, concatenate=True),
        )
        .vectorize(NUM_ENVS)
    )


class ActorCritic(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, observation: jax.Array) -> tuple[jax.Array, jax.Array]:
        def head(size: int, scale: float) -> jax.Array:
            x = observation
            for _ in range(2):
                x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            return nn.Dense(size, kernel_init=nn.initializers.orthogonal(scale))(x)

        return nn.log_softmax(head(self.num_actions, 0.01)), head(1, 1.0)[..., 0]


def chosen(log_probs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def advantages(steps: jf.Trajectory, value: jax.Array, next_value: jax.Array) -> jax.Array:
    # A truncated step bootstraps from its true successor; a terminated one from nothing.
    errors = steps.reward + DISCOUNT * ~steps.terminated * next_value - value

    def accumulate(
        later: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        error, done = step
        now = error + DISCOUNT * TRACE * ~done * later
        return now, now

    return jax.lax.scan(accumulate, jnp.zeros(NUM_ENVS), (errors, steps.done), reverse=True)[1]


def train(
    stack: int = 4, total_steps: int = 500_000, seeds: int = 5
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the steps taken, and for each seed the mean return of the episodes in each update."""
    env, updates = make_env(stack), max(1, total_steps // (NUM_ENVS * HORIZON))
    network = ActorCritic(env.action_spec.n)
    rate = optax.linear_schedule(2e-3, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    def start(key: jax.Array) -> ArrayTree:
        env_key, network_key = jax.random.split(key)
        state, timestep = env.init(env_key)
        params = network.init(network_key, timestep.observation)
        return params, optimizer.init(params), (state, timestep)

    def loss(
        params: ArrayTree,
        observation: jax.Array,
        action: jax.Array,
        old_log_prob: jax.Array,
        advantage: jax.Array,
        target: jax.Array,
    ) -> jax.Array:
        log_probs, value = network.apply(params, observation)
        ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
        return jnp.mean(0.5 * (value - target) ** 2 - gain - 0.01 * entropy)

    def update(
        key: jax.Array, params: ArrayTree, optimizer_state: optax.OptState, env_carry: ArrayTree
    ) -> tuple[ArrayTree, jax.Array]:
        def policy(key: jax.Array, timestep: jf.TimeStep, _: None) -> jf.PolicyOutput:
            log_probs, value = network.apply(params, timestep.observation)
            action = jax.random.categorical(key, log_probs)
            final_value = network.apply(params, timestep.final_observation)[1]
            return jf.PolicyOutput(action, (chosen(log_probs, action), value, final_value))

        rollout_key, shuffle_key = jax.random.split(key)
        end, steps = jf.rollout(env, policy, rollout_key, HORIZON, start=env_carry, compact=True)
        log_prob, value, final_value = steps.extras
        # A timestep's final observation is the successor of the step before it.
        last_value = network.apply(params, end.timestep.final_observation)[1]
        advantage = advantages(steps, value, jnp.concatenate([final_value[1:], last_value[None]]))
        flat = [x.ravel() for x in (steps.action, log_prob, advantage, advantage + value)]

        def learn(learner: ArrayTree, indices: jax.Array) -> tuple[ArrayTree, None]:
            params, optimizer_state = learner
            batch = steps.observation.take(indices), *(x[indices] for x in flat)
            change, optimizer_state = optimizer.update(
                jax.grad(loss)(params, *batch), optimizer_state
            )
            return (optax.apply_updates(params, change), optimizer_state), None

        order = jnp.tile(jnp.arange(NUM_ENVS * HORIZON), (EPOCHS, 1))
        order = jax.random.permutation(shuffle_key, order, axis=1, independent=True)
        learner, _ = jax.lax.scan(
            learn, (params, optimizer_state), order.reshape(EPOCHS * MINIBATCHES, -1)
        )
        return (*learner, end[:2]), jnp.mean(steps.info["episode_return"], where=steps.done)

    start, update = jax.jit(start), jax.jit(update)
    returns = np.zeros((seeds, updates))
    with tqdm(total=returns.size, desc=f"stack {stack}", mininterval=5) as progress:
        for seed in range(seeds):
            keys = jax.random.split(jax.random.key(seed), updates + 1)
            carry = start(keys[0])
            for i in range(updates):
                carry, returns[seed, i] = update(keys[i + 1], *carry)
                progress.update()
    return np.arange(1, updates + 1) * NUM_ENVS * HORIZON, returns


def report(curves: dict[int, tuple[np.ndarray, np.ndarray]]) -> plt.Figure:
    """Prints each stack's score over the last tenth of training, and draws the curves."""
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for stack, (steps, returns) in curves.items():
        scores = np.nanmean(returns[:, -max(1, len(steps) // 10) :], axis=1)
        print(f"stack {stack}: {scores.mean():.0f} (seeds: {scores.round().tolist()})")
        returns = np.ma.masked_invalid(returns)  # No episode ended in those updates.
        axes.plot(steps, returns.mean(0), label=f"stack of {stack}")
        axes.fill_between(steps, returns.min(0), returns.max(0), alpha=0.2)
    axes.set(xlabel="steps", ylabel="episode return", title="PPO, CartPole without velocities")
    axes.legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", type=int, nargs="+", default=[4, 1])
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--curve", default="ppo.png", help="where to save the learning curve")
    args = parser.parse_args()
    report({n: train(n, args.steps, args.seeds) for n in args.stacks}).savefig(args.curve)
