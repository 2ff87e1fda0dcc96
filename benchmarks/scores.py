"""Recurrent PPO and SAC, trained on our pipe and on their suite's own wrappers.

`python -m benchmarks.scores` prints the table. Both sides run the learner of `notebooks/`, with its
settings and seeds, and one `evaluate` scores both on fresh episodes.
"""

import argparse
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxframes as jf
from benchmarks.by_hand import merged
from jaxframes.base.trees import PyTree
from notebooks import recurrent_ppo as ppo
from notebooks import sac


class Side(NamedTuple):
    train: Callable[[int], tuple[PyTree, PyTree, np.ndarray]]
    score: Callable[[PyTree, PyTree], jax.Array]  # Of the first two values from `train`.


class OnGymnax:
    """gymnax's auto-reset and `LogWrapper`, under running normalizers, as purejaxrl has them.

    There one flag ends an episode, so a time limit counts as a termination.
    """

    def __init__(self) -> None:
        import gymnax
        from gymnax.wrappers.purerl import LogWrapper

        self.env = LogWrapper(gymnax.make("CartPole-v1")[0])
        self.everyone = jnp.ones(ppo.NUM_ENVS, bool)

    def _seen(self, moments: PyTree, x: jax.Array, first: jax.Array) -> PyTree:
        moments = merged(moments, x[:, ::2], self.everyone)
        return moments, _Seen((x[:, ::2] - moments[0]) / jnp.sqrt(moments[1] + 1e-8), first)

    def init(self, key: jax.Array) -> PyTree:
        x, state = jax.vmap(self.env.reset)(jax.random.split(key, ppo.NUM_ENVS))
        of_observations, seen = self._seen(_prior(2), x, self.everyone)
        return (state, of_observations, jnp.zeros(ppo.NUM_ENVS), _prior(1)), seen

    def step(self, key: jax.Array, states: PyTree, action: jax.Array) -> PyTree:
        state, of_observations, returns, of_returns = states
        keys = jax.random.split(key, ppo.NUM_ENVS)
        x, state, reward, *_, info = jax.vmap(self.env.step)(keys, state, action)
        done = info["returned_episode"]
        of_observations, seen = self._seen(of_observations, x, done)
        returns = reward + ppo.DISCOUNT * ~done * returns
        of_returns = merged(of_returns, returns[:, None], self.everyone)
        reward /= jnp.sqrt(of_returns[1] + 1e-8)
        states = state, of_observations, returns, of_returns
        return states, seen, reward, info["returned_episode_returns"]


class _Seen(NamedTuple):
    observation: jax.Array
    first: jax.Array


def _prior(size: int) -> PyTree:
    return jnp.zeros(size), jnp.ones(size), jnp.float32(1e-4)


def collect_on_gymnax(
    env: OnGymnax, network: Callable[..., PyTree], key: jax.Array, start: jf.Carry
) -> PyTree:
    def step(carry: jf.Carry, key: jax.Array) -> PyTree:
        (action_key, env_key), (states, seen, memory) = jax.random.split(key), carry
        memory, (log_probs, value) = network(memory, *seen)
        action = jax.random.categorical(action_key, log_probs)
        states, after, reward, returns = env.step(env_key, states, action)
        row = {**seen._asdict(), "action": action, "reward": reward, "done": after.first}
        row["extras"] = {"log_prob": ppo.chosen(log_probs, action), "value": value}
        return jf.Carry(states, after, memory), row | {"info": {"episode_return": returns}}

    def back(later: PyTree, now: PyTree) -> PyTree:
        (gain, following), (reward, done, value) = later, now
        gain = reward - value + ppo.DISCOUNT * ~done * (following + ppo.TRACE_DECAY * gain)
        return (gain, value), gain

    end, rows = jax.lax.scan(step, start, jax.random.split(key, ppo.HORIZON))
    steps, (_, (_, last)) = SimpleNamespace(**rows), network(end.policy_state, *end.timestep)
    data = steps.reward, steps.done, steps.extras["value"]
    return end, steps, jax.lax.scan(back, (jnp.zeros_like(last), last), data, reverse=True)[1]


def recurrent_ppo(total_steps: int = 1_000_000) -> dict[str, Side]:
    env, network = ppo.make_env(), ppo.ActorCritic()
    raw = env.env.pipe(jf.Map(lambda x: x[::2])).vectorize(ppo.NUM_ENVS)

    def ours(pipe: jf.Pipe) -> Side:
        def score(params: PyTree, end: jf.Carry) -> jax.Array:
            return ppo.score(jf.freeze(pipe, jf.get_statistics(end)), network, params)

        return Side(ppo.learner(pipe, network, total_steps), score)

    def score_theirs(params: PyTree, end: jf.Carry) -> jax.Array:
        mean, variance, _ = end.state[1]
        frozen = jf.freeze(jf.Normalize(clip=None), {"mean": mean, "var": variance})
        return ppo.score(raw.pipe(frozen), network, params)

    # gymnax's side also has other normalizers, so this control changes only the flag.
    one_flag = jf.Rewrite(lambda timestep, *_: timestep._replace(terminated=timestep.done))
    control = env.env.pipe(one_flag, *env.transforms).vectorize(ppo.NUM_ENVS)
    theirs = ppo.learner(OnGymnax(), network, total_steps, collect_on_gymnax)
    return {
        "jaxframes": ours(env),
        "jaxframes, with a time limit as a termination": ours(control),
        "gymnax": Side(theirs, score_theirs),
    }


def on_brax() -> tuple[Callable[..., PyTree], Callable[..., PyTree]]:
    """`sac.with_replay` on the wrappers, the buffer and the statistics that brax's SAC uses."""
    from brax import envs
    from brax.training.acme import running_statistics
    from brax.training.replay_buffers import UniformSamplingQueue

    env = envs.training.wrap(envs.get_environment("inverted_pendulum"), episode_length=1000)
    seen, action = jnp.zeros(env.observation_size), jnp.zeros(env.action_size)
    queue = UniformSamplingQueue(sac.CAPACITY, (seen, action, 0.0, seen, 0.0, 0.0), sac.BATCH_SIZE)

    def step(buffer: PyTree, now: PyTree, action: jax.Array) -> PyTree:
        state, statistics = now
        after = env.step(state, action)
        row = state.obs, action, after.reward, after.obs, after.done, after.info["truncation"]
        return queue.insert(buffer, row), (after, running_statistics.update(statistics, state.obs))

    def warm_up(key: jax.Array) -> PyTree:
        keys = jax.random.split(key, 5)
        state = env.reset(jax.random.key_data(jax.random.split(keys[0], sac.NUM_ENVS)))
        start = queue.init(jax.random.fold_in(key, 5)), (state, running_statistics.init_state(seen))
        actions = jax.random.uniform(keys[1], (sac.WARM_UP, sac.NUM_ENVS, len(action)), minval=-1)
        end, _ = jax.lax.scan(lambda x, action: (step(*x, action), None), start, actions)
        return sac.fresh_weights(keys[2:], seen, action), *end

    def update(carry: PyTree, key: jax.Array) -> PyTree:
        weights, buffer, (state, statistics) = carry
        action_key, _, _, loss_key = jax.random.split(key, 4)
        x = running_statistics.normalize(state.obs, statistics)
        action = sac.act(weights[0]["actor"], action_key, x)[0]
        buffer, (state, statistics) = step(buffer, (state, statistics), action)
        buffer, rows = queue.sample(buffer)
        # brax's loss leaves out a truncation, whose successor is lost. Its neighbor counts instead.
        kept = jnp.arange(sac.BATCH_SIZE) - (rows[-1] > 0)
        x, action, reward, after, done, _ = (field[kept] for field in rows)
        x, after = (running_statistics.normalize(y, statistics) for y in (x, after))
        batch = jf.Transitions(x, action, reward, after, done > 0, sac.DISCOUNT, True)
        carry = sac.learn(weights, loss_key, batch), buffer, (state, statistics)
        return carry, (state.info["episode_metrics"]["sum_reward"], state.done > 0)

    return warm_up, update


def soft_actor_critic(total_steps: int = 80_000) -> dict[str, Side]:
    env = sac.make_env()
    raw = env.env.pipe(jf.TimeLimit(1000)).vectorize(sac.NUM_ENVS)

    def score_ours(actor: PyTree, end: jf.Carry) -> jax.Array:
        return sac.score(jf.freeze(env, jf.get_statistics(end)), actor)

    def score_theirs(actor: PyTree, end: PyTree) -> jax.Array:
        return sac.score(raw.pipe(jf.freeze(jf.Normalize(clip=None), end[1])), actor)

    ours, theirs = (sac.learner(*x, total_steps) for x in (sac.with_replay(env), on_brax()))
    return {"jaxframes": Side(ours, score_ours), "brax": Side(theirs, score_theirs)}


LEARNERS = {"recurrent PPO": recurrent_ppo, "SAC": soft_actor_critic}


def _mean_of(curve: np.ma.MaskedArray) -> float:
    """Each point holds until the next episode ends, or a good policy would count for less."""
    (points,) = np.nonzero(~np.ma.getmaskarray(curve))
    return np.average(curve[points], weights=np.diff(points, append=len(curve)))


def measure(sides: dict[str, Side], seeds: int) -> dict[str, Any]:
    """For each side, a row for each seed: its score, its curve's mean, and its seconds."""
    rows = {name: [] for name in sides}
    for seed in range(seeds):
        for name in list(sides)[:: (-1) ** seed]:  # In turns, so that a drift in speed meets both.
            started = time.perf_counter()
            params, end, curve = jax.block_until_ready(sides[name].train(seed))
            seconds = time.perf_counter() - started
            rows[name].append((float(sides[name].score(params, end)), _mean_of(curve), seconds))
    return {name: np.array(x) for name, x in rows.items()}


def summary(rows: np.ndarray) -> str:
    scores, returns, seconds = rows.T
    later, error = seconds[1:], returns.std(ddof=1) / len(returns) ** 0.5
    return (
        f"{scores.mean():.0f} ({scores.min():.0f}) | {returns.mean():.0f} ± {error:.0f} | "
        f"{np.median(later):.1f} ({later.min():.1f} to {later.max():.1f}) | {seconds[0]:.1f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=16, help="at least 2")
    args = parser.parse_args()
    print("| learner | on | score (lowest) | curve's mean | seconds a seed | with compiling |")
    print("| --- " * 6 + "|")
    for learner, make_sides in LEARNERS.items():
        for name, rows in measure(make_sides(), args.seeds).items():
            print(f"| {learner} | {name} | {summary(rows)} |", flush=True)
