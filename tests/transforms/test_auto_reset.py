import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, play, roll, same


@pytest.mark.parametrize("strategy", ["masked", "lazy", "cached"])
def test_the_next_step_reset_is_no_transition(strategy):
    reset = jf.AutoReset(mode="next_step", strategy=strategy)
    steps = play(Clock(2).pipe(reset, jf.EpisodeStats()), [1, 1, np.nan, 1])
    same((steps.observation, steps.final_observation), ([1, 2, 0, 1], [1, 2, 0, 1]))
    same((steps.valid, steps.first, steps.done), ([1, 1, 0, 1], [0, 0, 1, 0], [0, 1, 0, 0]))
    same((steps.reward, steps.info["action"]), ([1, 1, 0, 1], [1, 1, 0, 1]))
    same(steps.info["episode_length"], [1, 2, 0, 1])


@pytest.mark.parametrize(("truncates", "target"), [(True, 3.7), (False, 1.0)])
def test_bootstrap_target(truncates, target):
    steps = play(Clock(3, truncates=truncates).pipe(jf.AutoReset()), [0, 0, 0])
    same((steps.reward + 0.9 * ~steps.terminated * steps.final_observation)[-1], target, 1e-6)


@pytest.mark.parametrize(("strategy", "distinct"), [("masked", 100), ("lazy", 100), ("cached", 1)])
def test_starts_are_fresh_unless_cached(strategy, distinct):
    env = Dice(terminate=1.0).pipe(jf.AutoReset(strategy=strategy))
    assert len(set(play(env, np.zeros((100, 2))).observation)) == distinct


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.slow
def test_lazy_equals_masked_from_no_endings_to_all(mode):
    def run(strategy, terminate):
        reset = jf.AutoReset(mode=mode, strategy=strategy)
        params = {"terminate": terminate * jnp.linspace(1, 2, 70), "truncate": 0.0}
        return jf.rollout(Dice((2,)).pipe(reset).vectorize(70, params=params), None, KEY, 6)

    sweep = jax.jit(jax.vmap(run, (None, 0)), static_argnums=0)
    masked, lazy = (sweep(name, jnp.array([0, 0.02, 0.3, 1])) for name in ("masked", "lazy"))
    assert masked[1].done[0].sum() == 0 and masked[1].done[3, 0].all()
    same(lazy, masked)


def test_lazy_starts_only_the_ended_envs():
    started = []

    class Watched(Clock):
        def init(self, key):
            jax.debug.callback(started.append, jax.random.key_data(key))
            return super().init(key)

    lengths = np.where(np.arange(64) == 5, 1, 9)
    env = Watched().pipe(jf.AutoReset(strategy="lazy")).vectorize(64, params={"length": lengths})
    state, _ = env.init(KEY)
    jax.effects_barrier()
    assert len(started) == 64
    env.step(KEY, state, np.zeros(64))
    jax.effects_barrier()
    assert 64 < len(started) <= 66


@pytest.mark.parametrize(
    "transform", [jf.NoopReset(2), jf.Delay((0, 2)), jf.OnAction(jf.Delay((0, 2))), jf.Noise(0.1)]
)
def test_cached_is_refused_over_draws_for_each_episode(transform):
    with pytest.raises(ValueError, match=r"strategy='cached'.*'lazy' or 'masked'"):
        Clock().pipe(transform, jf.AutoReset(strategy="cached"))


class Narrowing(jf.Env):
    """A start allows all three actions, and each step one fewer."""

    observation_spec = jf.Box(0, 2, (), jnp.int32)
    action_spec = jf.Discrete(3)

    def init(self, key):
        return 0, jf.TimeStep.start(0, action_mask=[1, 1, 1])

    def step(self, key, t, action):
        mask = jnp.arange(3) > t
        return t + 1, jf.TimeStep.transition(t + 1, action, t == 1, action_mask=mask)


def test_the_mask_follows_the_observation_and_guides_random_actions():
    env = Narrowing().pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(30)
    _, steps = roll(env, 4, record=["action_mask", "action"])
    same(steps.action_mask[:, 0], [[1, 1, 1], [0, 1, 1]] * 2)
    assert set(steps.action[::2].ravel().tolist()) == {0, 1, 2}
    assert set(steps.action[1::2].ravel().tolist()) == {1, 2}


def test_episode_stats_count_at_their_place():
    scaled = jf.OnReward(jf.Scale(10))
    inner = play(Clock(5).pipe(jf.EpisodeStats(), scaled, jf.FrameSkip(2), jf.AutoReset()), [0] * 6)
    outer = play(Clock(5).pipe(scaled, jf.FrameSkip(2), jf.AutoReset(), jf.EpisodeStats()), [0] * 6)
    for steps, total, length in [(inner, 5, 5), (outer, 50, 3)]:
        same(steps.info["episode_return"][steps.done], [total] * 2)
        same(steps.info["episode_length"][steps.done], [length] * 2)


def test_both_flags_can_be_true():
    steps = play(Clock(2).pipe(jf.TimeLimit(2)), [0, 0])
    same((steps.terminated, steps.truncated), ([0, 1], [0, 1]))
