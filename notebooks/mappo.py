"""MAPPO (Yu et al., 2022) on JaxMARL's simple_spread: one actor for all, and a central critic."""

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

NUM_ENVS, HORIZON, EPOCHS, MINIBATCHES = 64, 32, 4, 4
DISCOUNT, TRACE_DECAY, CLIP = 0.95, 0.95, 0.2
GROUP = "agent"  # Its arrays are `[envs, agents, ...]`, so a dense layer serves all its members.


def make_env() -> jf.Pipe:
    env = jf.from_jaxmarl("MPE_simple_spread_v3").pipe(
        jf.AgentIndicator(),
        jf.GroupAgents(),
        jf.EpisodeStats(),
        jf.AutoReset(),
        jf.Normalize(),
        jf.NormalizeReward(DISCOUNT),
    )
    return env.vectorize(NUM_ENVS)


def mlp(x: jax.Array, size: int, scale: float) -> jax.Array:
    for _ in range(2):
        x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(scale))(x)


class ActorCritic(nn.Module):
    """A central critic sees all agents, and gives the env one value. Otherwise each has its own."""

    is_central: bool = True

    @nn.compact
    def __call__(self, observation: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x = observation[GROUP]
        judged = jax.lax.collapse(x, -2) if self.is_central else x
        return nn.log_softmax(mlp(x, 5, 0.01)), mlp(judged, 1, 1.0)[..., 0]


def chosen(log_probs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def collect(
    env: jf.Env, network: Callable[..., ArrayTree], key: jax.Array, start: jf.Carry
) -> tuple[jf.Carry, jf.Trajectory, jax.Array, jax.Array]:
    """A rollout, each agent's advantages, and the critic's targets."""

    def policy(key: jax.Array, timestep: jf.TimeStep, _: None) -> jf.PolicyOutput:
        log_probs, value = network(timestep.observation)
        action = jax.random.categorical(key, log_probs)
        return jf.PolicyOutput({GROUP: action}, (chosen(log_probs, action), value))

    end, steps = jf.rollout(env, policy, key, HORIZON, start=start)
    # Every episode ends by its time limit, so each is bootstrapped from its last observation.
    values, following = steps.extras[1], network(steps.next_observation)[1]
    by_group = jf.advantages(steps, values, following, discount=DISCOUNT, trace_decay=TRACE_DECAY)
    gains = by_group[GROUP]
    # A central critic learns the mean of the agents' returns.
    return end, steps, gains, values + (gains if values.ndim == gains.ndim else gains.mean(-1))


def learner(env: jf.Env, network: nn.Module, total_steps: int) -> Callable[[int], ArrayTree]:
    """Returns a function from a seed to the parameters, the statistics and a learning curve."""
    updates = max(1, total_steps // (NUM_ENVS * HORIZON))
    rate = optax.linear_schedule(2e-3, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    def loss(params: ArrayTree, batch: ArrayTree) -> jax.Array:
        observation, action, old_log_prob, advantage, target = batch
        log_probs, value = network.apply(params, observation)
        ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
        return 0.5 * jnp.mean((value - target) ** 2) - jnp.mean(gain + 0.01 * entropy)

    @jax.jit
    def update(key: jax.Array, weights: ArrayTree, start: jf.Carry) -> ArrayTree:
        rollout_key, shuffle_key = jax.random.split(key)
        acting = functools.partial(network.apply, weights[0])
        end, steps, gains, targets = collect(env, acting, rollout_key, start)
        data = steps.observation, steps.action[GROUP], steps.extras[0], gains, targets
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), data)  # A row holds all agents.

        def learn(weights: ArrayTree, rows: jax.Array) -> tuple[ArrayTree, None]:
            gradient = jax.grad(loss)(weights[0], jax.tree.map(lambda x: x[rows], flat))
            change, moments = optimizer.update(gradient, weights[1])
            return (optax.apply_updates(weights[0], change), moments), None

        order = jnp.tile(jnp.arange(NUM_ENVS * HORIZON), (EPOCHS, 1))
        order = jax.random.permutation(shuffle_key, order, axis=1, independent=True)
        weights, _ = jax.lax.scan(learn, weights, order.reshape(EPOCHS * MINIBATCHES, -1))
        returns = steps.info["episode_return"][GROUP].mean(-1)
        return weights, end, (returns.sum(where=steps.done), steps.done.sum())

    def train(seed: int) -> ArrayTree:
        env_key, network_key, *keys = jax.random.split(jax.random.key(seed), updates + 2)
        start, ended = jf.Carry(*env.init(env_key)), np.zeros((updates, 2))
        params = jax.jit(network.init)(network_key, start.timestep.observation)
        weights = params, optimizer.init(params)
        for i, key in enumerate(tqdm(keys, mininterval=5, leave=False)):
            weights, start, ended[i] = update(key, weights, start)
        return weights[0], jf.get_statistics(start), np.ma.divide(*ended.T)  # Masked if none ended.

    return train


def mean_return(env: jf.Env, policy: jf.Policy | None, statistics: ArrayTree = None) -> jax.Array:
    """Over episodes and agents."""
    scores = jf.evaluate(env, policy, jax.random.key(99), 1024, statistics=statistics)
    return jnp.stack(list(scores.episode_return.values())).mean()


def train(is_central: bool, total_steps: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """Prints the greedy policy's scores. Returns the steps taken, and a curve for each seed."""
    env, network = make_env(), ActorCritic(is_central)

    @jax.jit
    def score(params: ArrayTree, statistics: ArrayTree) -> jax.Array:
        def policy(key: jax.Array, timestep: jf.TimeStep, _: None) -> ArrayTree:
            return {GROUP: network.apply(params, timestep.observation)[0].argmax(-1)}

        return mean_return(env, policy, statistics)

    runs = list(map(learner(env, network, total_steps), range(seeds)))
    name = "a central critic" if is_central else "a critic of one agent's view"
    print(name, "scores", *(f"{score(*run[:2]):.2f}" for run in runs))
    curves = np.ma.stack([curve for _, _, curve in runs])
    return np.arange(1, curves.shape[1] + 1) * NUM_ENVS * HORIZON, curves


if __name__ == "__main__":
    from curves import draw  # Here, so that a copy of this file can train by itself.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--curve", default="mappo.png", help="where to save the curve")
    args = parser.parse_args()
    print(f"random play scores {mean_return(make_env().env.vectorize(1024), None):.2f}")
    kinds = {"central critic": True, "one agent's view": False}
    runs = {name: train(is_central, args.steps, args.seeds) for name, is_central in kinds.items()}
    draw("MAPPO, simple_spread", runs).savefig(args.curve)
