"""Normalizers at any scale, beside a reading that blows up, and on other libraries' statistics."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

import jaxframes as jf
from tests.envs import KEY, play, same

NOISE = np.random.default_rng(0).standard_normal((60, 8)).astype(np.float32)


class Echo(jf.Env):
    """Observes and pays its action, and starts by observing its parameters."""

    observation_spec, action_spec = jf.Box(shape=()), jf.Box(shape=())
    leaf_fields = ("params",)

    def __init__(self):
        self.params = 0.0

    def init(self, key):
        return (), jf.TimeStep.start(jnp.float32(self.params))

    def step(self, key, state, action):
        return (), jf.TimeStep.transition(action, action)


@jax.jit
def shown(values):
    """The observations and rewards of `[time, envs]` values. The first row is the start's."""
    pipe = Echo().pipe(jf.Normalize(), jf.NormalizeReward(0.9))
    env = pipe.vectorize(values.shape[1], params=values[0])
    state, steps = jax.lax.scan(
        lambda state, x: env.step(KEY, state, x), env.init(KEY)[0], values[1:]
    )
    return steps.observation, steps.reward, jf.get_statistics(state)


def by_numpy(values):
    values = values.astype(float)
    returns, seen, rows = 0, [], []
    for t in range(1, len(values)):
        seen.append(returns := 0.9 * returns + values[t])
        past = values[: t + 1]
        observation = (values[t] - past.mean()) / np.sqrt(past.var() + 1e-8)
        scale = np.sqrt(np.var(seen) + 1e-8) if np.var(seen) else 1
        rows.append(np.clip([observation, values[t] / scale], -10, 10))
    return tuple(np.stack(rows, 1))


@pytest.mark.parametrize("num_envs", [1, 8])
@pytest.mark.parametrize("mean", [0, 5])
def test_a_feature_at_any_scale_is_standardized(mean, num_envs):
    for scale in [1e-6, 1e-5, 3e-5, *10.0 ** np.arange(-3, 17)]:
        values = np.float32(scale * (mean + NOISE[:, :num_envs]))
        same(shown(values)[:2], by_numpy(values), 1e-4)


@pytest.mark.parametrize("num_envs", [1, 8])
def test_a_large_feature_that_is_zero_at_first_or_mostly(num_envs):
    values = np.float32(5e9 * (NOISE[:, :num_envs] > 1.5))
    values[:3] = 0
    assert values.any()
    same(shown(values)[:2], by_numpy(values), 1e-4)


@pytest.mark.parametrize("bad", [1e8, -1e12, 1e30, np.inf, np.nan])
@pytest.mark.parametrize(
    ("num_envs", "time", "envs"), [(8, 0, 3), (8, 1, 3), (8, 20, 3), (8, 20, ...), (1, 20, 0)]
)
def test_one_reading_that_blows_up_changes_no_later_output(bad, num_envs, time, envs):
    values = 1 + 0.1 * NOISE[:, :num_envs]
    spoiled = values.copy()
    spoiled[time, envs], values[time, envs] = bad, np.nan
    *outputs, (statistics, _) = shown(spoiled)
    for ours, without in zip(outputs, shown(values), strict=False):
        np.testing.assert_array_equal(ours[time:], without[time:])
        assert np.isfinite(ours[time:]).all()
    same(statistics[:2], (np.nanmean(values), np.nanvar(values)), 1e-5)


@pytest.mark.parametrize("num_envs", [1, 8])
def test_a_start_that_blew_up_in_every_env_is_forgotten(num_envs):
    values = 1 + 0.1 * NOISE[:, :num_envs]
    values[0] = 1e12
    same(shown(values)[2][0][:2], (values[1:].mean(), values[1:].var()), 1e-5)


@pytest.mark.parametrize("num_envs", [1, 8])
def test_a_jump_that_lasts_is_learned(num_envs):
    values = 1 + 0.1 * NOISE[:, :num_envs]
    values[20:] *= 1e12
    observations, rewards, _ = shown(values)
    assert abs(observations[30:]).max() < 3 and abs(rewards[30:]).max() < 3


def test_a_dataset_with_one_blown_reading():
    values = np.float32([1, 1e4, 5e9] * (1 + 0.1 * NOISE[:, :3]))
    spoiled = np.concatenate([values, np.float32([[1e12, 1e12, 1e18]])])
    statistics = jf.fit_statistics(jf.Normalize(), spoiled)
    same(statistics[:3], (values.mean(0), values.astype(float).var(0), 61), 1e-5)


def test_a_stated_limit_still_holds():
    same(jf.fit_statistics(jf.Normalize(max_magnitude=5), [1.0, 3.0, 6.0]).mean, 2)


DATA = np.stack([NOISE[:, 0], 1e-4 * NOISE[:, 1], np.arange(60) < 1, np.full(60, 0.5)], 1)
DATA = DATA.astype(np.float32)
READINGS = DATA.mean(0) + np.float32([[30], [-0.5], [0]]) * (
    DATA.std(0) + np.float32([0, 0, 0, 1e-3])
)


def frozen_outputs(normalizer, statistics):
    return jf.freeze(normalizer, statistics).offline(READINGS, [1, 0, 0])


@pytest.mark.parametrize("clip", [None, 10, 5])
def test_gymnasiums_and_stable_baselines_statistics(clip):
    running = RunningMeanStd(shape=(4,))
    running.update(DATA)
    # Both divide so. Stable-Baselines3 then clips.
    theirs = (READINGS - running.mean) / np.sqrt(running.var + 1e-8)
    theirs = theirs if clip is None else theirs.clip(-clip, clip)
    same(frozen_outputs(jf.Normalize(clip=clip), running), theirs, 1e-3)


def test_stable_baselines_reward_statistics_of_returns_that_hardly_varied():
    statistics = types.SimpleNamespace(mean=100.0, var=1e-9)
    env = jf.freeze(Echo().pipe(jf.NormalizeReward(0.9, clip=10)), statistics)
    same(play(env, [1e-4, 1.0]).reward, [1e-4 / np.sqrt(1e-9 + 1e-8), 10], 1e-5)


def test_lerobots_statistics():
    statistics = {name: getattr(DATA, name)(0) for name in ("min", "max", "mean", "std")}
    theirs = (READINGS - statistics["mean"]) / (statistics["std"] + 1e-8)
    same(frozen_outputs(jf.Normalize(clip=None), statistics), theirs, 2e-4)


def test_entries_from_several_sources_each_keep_their_divisor():
    statistics = {"a": {"mean": 0, "std": 1e-4}, "b": {"mean": 0, "var": 1e-8}, "c": (0, 1e-8)}
    outputs = jf.freeze(jf.Normalize(clip=None), statistics).init(dict.fromkeys("abc", 1e-4))[1]
    same(outputs, {"a": 1, "b": 0.5**0.5, "c": 0.5**0.5}, 1e-6)


@pytest.mark.parametrize("spread", ["std", "var"])
def test_anothers_statistics_need_a_stated_clip(spread):
    with pytest.raises(ValueError, match=r"Pass clip=None for brax.*clip=10"):
        jf.freeze(jf.Normalize(), {"x": {"mean": 0, spread: 1}})


@pytest.mark.integration
@pytest.mark.parametrize("options", [{}, {"std_eps": 1e-3}, {"mode": "ema"}])
def test_braxs_statistics(options):
    from brax.training.acme import running_statistics as running

    data = {"state": DATA, "count": np.arange(60, dtype=np.int32)[:, None]}
    readings = {"state": READINGS, "count": data["count"][:3]}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        empty = running.init_state(jax.tree.map(lambda x: x[0], data), **options)
        statistics = running.update(empty, data)
        theirs = running.normalize(readings, statistics)
    frozen = jf.freeze(jf.Normalize(clip=None), statistics)
    same(frozen.offline(readings, [1, 0, 0]), theirs, 1e-6)
