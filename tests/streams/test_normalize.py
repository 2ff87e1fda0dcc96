import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, play, roll, same


class Constant(jf.Env):
    """Observes its parameters, plus its action."""

    action_spec = jf.Box(shape=())

    def __init__(self, shape=()):
        self.params, self.observation_spec = np.zeros(shape, np.float32), jf.Box(shape=shape)

    def init(self, key):
        return (), jf.TimeStep.start(self.params)

    def step(self, key, state, action):
        return (), jf.TimeStep.transition(self.params + action, action)


def test_statistics_pool_the_batch_and_serve_one_env():
    pipe = Constant((2,)).pipe(jf.Normalize())
    state, start = pipe.vectorize(2, params=np.float32([[1, 10], [3, 30]])).init(KEY)
    (statistics,) = jf.get_statistics(state)
    same(statistics[:3], ([2, 20], [1, 100], 2))
    same(start.observation, [[-1, -1], [1, 1]], 1e-6)

    frozen = jf.freeze(pipe, jf.get_statistics(state))
    state, start = frozen.init(KEY)
    state, after = frozen.step(KEY, state, 4.0)
    same((start.observation, after.observation), ([-2, -2], [2, -1.6]), 1e-6)
    same(jf.get_statistics(state), (statistics,))


@pytest.mark.parametrize("mode", ["same_step", "next_step", None])
@pytest.mark.slow
def test_each_real_sample_counts_once(mode):
    env = Dice((2,)).pipe(*([jf.AutoReset(mode=mode)] if mode else [])).vectorize(5)
    carry, raw = roll(env, 20)
    live, steps = roll(env.pipe(jf.Normalize(), jf.NormalizeReward(0.9)), 20)
    raw, last = jax.device_get((raw, carry.timestep))
    starts = [raw.observation[raw.first], last.observation[last.first]]
    samples = np.concatenate([*starts, raw.next_observation[raw.valid]])
    observations, rewards = jf.get_statistics(live)
    same(observations[:3], (samples.mean(0), samples.var(0), len(samples)), 1e-5)

    running, returns = np.zeros(5), []
    for t in range(20):
        running = 0.9 * running + raw.reward[t]
        returns.extend(running[raw.valid[t]])
        running[raw.done[t]] = 0
        same(steps.reward[t], raw.reward[t] / np.std(returns), 1e-4)
    same(rewards.count, len(returns))
    if mode:
        expected = (last.final_observation - samples.mean(0)) / samples.std(0)
        same(live.timestep.final_observation, expected, 1e-4)


def test_reset_where_applies_the_statistics_and_keeps_them():
    env = Clock().pipe(jf.Normalize()).vectorize(2)
    (state, timestep, _), _ = roll(env, 2)
    new, timestep = jf.reset_where(env, KEY, state, timestep, [1, 0])
    same(new.statistics, state.statistics)
    same(timestep.observation, [-(1.5**0.5), 1.5**0.5], 1e-5)


def after_many(state, env, value, steps):
    def body(state, _):
        return env.step(KEY, state, jnp.full(env.num_envs, value))[0], None

    return jax.jit(lambda state: jax.lax.scan(body, state, length=steps)[0])(state)


def test_accuracy_past_two_to_the_24():
    env = Constant().pipe(jf.Normalize()).vectorize(16, params=np.float32(10))
    state = after_many(env.init(KEY)[0], env, 0.0, 2**20 - 1)
    (statistics,) = jf.get_statistics(after_many(state, env, 1.0, 2**18))
    same(statistics[:3], (10.2, 0.16, 2**24 + 2**22), 1e-6)


def test_accuracy_past_two_to_the_31():
    env = Constant().pipe(jf.Normalize()).vectorize(64, params=np.float32(10))
    state, _ = env.init(KEY)
    # As after 2**32 samples of 10, where adding 64 no longer changes a float32.
    many = jnp.float32(2**32)
    state = state._replace(statistics=(state.statistics[0]._replace(count=many, counts=many),))
    (statistics,) = jf.get_statistics(after_many(state, env, 1.0, 2**20))
    share = 2**26 / (2**32 + 2**26)
    same(statistics[:3], (10 + share, share * (1 - share), 2**32 + 2**26), 1e-6)


def test_a_small_variance_around_a_large_mean():
    values = np.float32(1e6 + np.arange(8) / 8)
    state, _ = Constant().pipe(jf.Normalize()).vectorize(8, params=values).init(KEY)
    same(jf.get_statistics(state)[0].variance, np.var(np.arange(8) / 8), 1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e12, 1e20])
def test_one_bad_env_poisons_nothing(bad):
    pipe = Constant().pipe(jf.Normalize(), jf.NormalizeReward(0.9))
    actions = np.float32([[1, 2, bad], [3, 5, bad]])
    with_bad = play(pipe.vectorize(3, params=np.float32([1, 3, bad])), actions)
    without = play(pipe.vectorize(2, params=np.float32([1, 3])), actions[:, :2])
    same(with_bad.observation[:, :2], without.observation, 1e-6)
    same(with_bad.reward[:, :2], without.reward, 1e-6)


def test_equal_rewards_are_not_blown_up():
    same(play(Clock().pipe(jf.NormalizeReward(0.99)).vectorize(3), [[0] * 3]).reward, [[1] * 3])


def test_entries_keep_separate_statistics():
    def view(t):
        return {"actor": t, "critic": jnp.stack([10 * t, t]), "raw": t}

    parts = jf.OnEntry("critic", jf.Normalize()), jf.OnEntry("actor", jf.Scale(2), jf.Normalize())
    carry, _ = roll(Clock(view=view).pipe(jf.AutoReset(), *parts).vectorize(2), 2)
    same(tuple(one.mean for one in jf.get_statistics(carry)), ([10, 1], 2), 1e-6)
    same(carry.timestep.observation["raw"], [2, 2])


def test_the_wrong_statistics_are_refused():
    state, _ = Constant((2,)).pipe(jf.Normalize()).init(KEY)
    with pytest.raises(ValueError, match=r"float32\[2\].*float32\[3\]"):
        jf.freeze(Constant((3,)).pipe(jf.Normalize()), jf.get_statistics(state))
    with pytest.raises(ValueError, match="1 entries, and there are 0"):
        jf.freeze(Constant((2,)).pipe(), jf.get_statistics(state))


@pytest.mark.parametrize(
    "statistics",
    [
        ([1, 2], [4, 16]),
        (np.float64([1, 2]), np.float64([4, 16])),
        {"mean": [1, 2], "variance": [4, 16]},
        jf.Statistics(jnp.array([1.0, 2.0]), jnp.array([4.0, 16.0])),
    ],
)
def test_freezing_with_a_plain_mean_and_variance(statistics):
    same(jf.freeze(jf.Normalize(), statistics).init([3, 0])[1], [1, -0.5], 1e-6)
    env = jf.freeze(
        Clock(view=lambda t: jnp.array([3, 0]) + 0 * t).pipe(jf.Normalize()), statistics
    )
    same(roll(env, 1)[1].next_observation, [[1, -0.5]], 1e-6)


def test_freezing_for_a_structured_observation():
    state, y = Dice().pipe(jf.Map(lambda x: (x, -x)), jf.Normalize()).vectorize(3).init(KEY)
    x = state.env[0], -state.env[0]
    for statistics in (jf.get_statistics(state), *jf.get_statistics(state)):
        expected = jax.tree.map(lambda leaf: leaf[0], y.observation)
        same(jf.freeze(jf.Normalize(), statistics).init(x)[1], expected, 1e-5)
    for statistics in (({"a": 1, "b": 2}, {"a": 4, "b": 1}), {"a": (1, 4), "b": (2, 1)}):
        same(
            jf.freeze(jf.Normalize(), statistics).init({"a": 3, "b": 0})[1], {"a": 1, "b": -2}, 1e-6
        )


@pytest.mark.parametrize(
    ("statistics", "message"),
    [((0, -1), "variance="), ((np.nan, 1), "mean="), (((0, 1), (2, 3)), "not understood")],
)
def test_statistics_that_are_bad_or_ambiguous_are_refused(statistics, message):
    with pytest.raises(ValueError, match=message):
        jf.freeze(jf.Normalize(), statistics)


@pytest.mark.parametrize("bad", [np.inf, np.nan, 1e30])
def test_a_bad_element_is_left_out_by_itself(bad):
    xs = np.float32([[1, bad, 10], [3, bad, bad], [5, bad, 20]])
    statistics = jf.fit_statistics(jf.Normalize(), xs)
    same((statistics.mean, statistics.counts, statistics.count), ([3, 0, 15], [3, 0, 2], 3), 1e-6)
    same(statistics.variance, [8 / 3, 0, 25], 1e-6)


def test_outputs_are_clipped_unless_that_is_turned_off():
    for clip, expected in ({}, 10), ({"clip": None}, 50):
        same(jf.freeze(jf.Normalize(**clip), (0.0, 1.0)).init(50.0)[1], expected)


def test_a_channels_statistics_hold_for_each_of_its_pixels():
    statistics = {"mean": [1.0, 2.0, 3.0], "variance": [1.0, 4.0, 16.0], "count": 1e9}
    env = Clock(view=lambda t: jnp.full((2, 2, 3), 5.0)).pipe(jf.Normalize())
    for _, start in jf.freeze(env, statistics).init(KEY), env.init(KEY, statistics=statistics):
        same(start.observation, np.broadcast_to([4, 1.5, 0.5], (2, 2, 3)), 1e-6)


def test_statistics_that_would_be_lost_are_refused():
    with pytest.raises(ValueError, match="count=None"):
        Clock().pipe(jf.Normalize()).init(KEY, statistics=jf.Statistics(1.0, 4.0))
    with pytest.raises(ValueError, match="whose changes float32 would round away"):
        jf.fit_statistics(jf.Normalize(), 3e8 + np.arange(4.0))
    same(jf.fit_statistics(jf.Normalize(), np.full(4, 0.1)).mean, 0.1, 1e-6)
