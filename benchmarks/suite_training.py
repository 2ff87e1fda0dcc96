"""A whole PPO training on NAVIX's DoorKey, whose starts are costly: its own resets against ours."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks import suite_loops
from benchmarks.harness import Case, jitted
from benchmarks.suite_loops import Loop, Seen
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree

NUM_ENVS, HORIZON, UPDATES, EPOCHS, MINIBATCHES = 256, 32, 128, 2, 4
DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2e-3))


class ActorCritic(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, grids: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = grids.reshape(len(grids), -1) / 4
        x = nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x - x.mean(1, keepdims=True)))))
        logits = nn.Dense(self.num_actions, kernel_init=nn.initializers.orthogonal(0.01))(x)
        return nn.log_softmax(logits), nn.Dense(1)(x)[:, 0]


def _chosen(log_probs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0]


def train(loop: Loop, network: ActorCritic, key: jax.Array) -> jax.Array:
    """The mean return of the episodes that ended in each update. A truncation counts as an end."""

    def loss(params: PyTree, batch: PyTree) -> jax.Array:
        grids, action, old_log_prob, advantage, target = batch
        log_probs, value = network.apply(params, grids)
        ratio = jnp.exp(_chosen(log_probs, action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, 1)
        return jnp.mean(0.5 * (value - target) ** 2 - gain - 0.01 * entropy)

    def update(carry: PyTree, key: jax.Array) -> tuple[PyTree, jax.Array]:
        learner, seen = carry

        def act(seen: Seen, key: jax.Array) -> tuple[Seen, PyTree]:
            action_key, env_key = jax.random.split(key)
            log_probs, value = network.apply(learner[0], seen.observation)
            action = jax.random.categorical(action_key, log_probs)
            after = loop.step(env_key, seen.state, action)
            taken = seen.observation, action, _chosen(log_probs, action)
            return after, (taken, value, after.reward, after.done)

        def learn(learner: PyTree, rows: jax.Array) -> tuple[PyTree, None]:
            batch = [jax.lax.collapse(x, 0, 2)[rows] for x in (*taken, gains, gains + value)]
            change, moments = OPTIMIZER.update(jax.grad(loss)(learner[0], batch), learner[1])
            return (optax.apply_updates(learner[0], change), moments), None

        keys = jax.random.split(key, HORIZON + 1)
        seen, (taken, value, reward, done) = jax.lax.scan(act, seen, keys[1:])
        later = jnp.vstack([value[1:], network.apply(learner[0], seen.observation)[1]])
        _, gains = jax.lax.scan(
            lambda gain, now: (now[0] + DISCOUNT * TRACE_DECAY * ~now[1] * gain,) * 2,
            jnp.zeros(NUM_ENVS),
            (reward + DISCOUNT * ~done * later - value, done),
            reverse=True,
        )
        order = jnp.tile(jax.random.permutation(keys[0], value.size), EPOCHS)
        learner, _ = jax.lax.scan(learn, learner, order.reshape(EPOCHS * MINIBATCHES, -1))
        return (learner, seen), reward.sum() / jnp.maximum(done.sum(), 1)

    env_key, network_key, key = jax.random.split(key, 3)
    seen = loop.init(env_key)
    params = network.init(network_key, seen.observation)
    start = (params, OPTIMIZER.init(params)), seen
    return jax.lax.scan(update, start, jax.random.split(key, UPDATES))[1]


def _both_learn(ours: jax.Array, theirs: jax.Array) -> None:
    for curve in (ours, theirs):
        assert curve[-8:].mean() > 0.9, f"it learns only to a return of {curve[-8:].mean()}"


def ppo_on_navix() -> Case:
    env, loops = suite_loops.navix("Navix-DoorKey-5x5-v0", NUM_ENVS)
    network = ActorCritic(env.action_spec.n)
    sides = {
        name: jitted(functools.partial(train, loop, network), KEY, check=_both_learn, probed=False)
        for name, loop in ({"ours": suite_loops.ours(env, NUM_ENVS)} | loops).items()
    }
    facts = {f"last return, {name}": float(x.run()[-8:].mean()) for name, x in sides.items()}
    return Case(sides, {("ours", "own"): 1}, facts=facts)


CASES = {"ppo-navix": ppo_on_navix}
