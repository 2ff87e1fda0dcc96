import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, DrawnSlope, Slope, roll, same, standing, windy

LEVELS = jf.Levels(
    Slope().params | {"slope": [10, 20, 30]}, advance=lambda key, level, _: (level + 1) % 3
)


def run(env, num_steps):
    return jax.device_get(roll(env, num_steps, policy=standing)[1])


def test_inner_endings_show_the_next_start_and_only_the_last_ends():
    steps = run(Slope().pipe(jf.Trial(3), jf.AutoReset()), 7)
    assert steps.info["episode_done"].tolist() == [False, True] * 3 + [False]
    assert steps.terminated.tolist() == [False] * 5 + [True, False]
    assert steps.first.tolist() == [True] + [False] * 5 + [True]
    assert steps.next_observation[:, 0].tolist() == [1, 0, 1, 0, 1, 2, 1]
    assert len(set(steps.observation[::2, 1])) == 4


def test_what_randomize_drew_holds_for_the_trial():
    steps = run(DrawnSlope(windy).pipe(jf.Trial(3), jf.AutoReset()).vectorize(2), 12)
    drawn = steps.observation[..., 2:].reshape(2, 6, 4)
    same(drawn, np.repeat(drawn[:, :1], 6, 1))
    assert len(np.unique(drawn)) == 8


@pytest.mark.slow
def test_levels_after_it_hold_and_levels_before_it_move_on():
    held = run(DrawnSlope(windy).pipe(jf.Trial(2), LEVELS, jf.AutoReset()), 8)
    moving = run(DrawnSlope(windy).pipe(LEVELS, jf.Trial(2), jf.AutoReset()), 8)
    assert held.observation[::2, 2].tolist() == held.reward[::2].tolist() == [10, 10, 20, 20]
    assert moving.observation[::2, 2].tolist() == moving.reward[::2].tolist() == [10, 20, 30, 10]
    for wind in held.observation[::2, 3], moving.observation[::2, 3]:
        assert wind[0] == wind[1] != wind[2] == wind[3]


def test_its_length_can_be_swept():
    def first_ending(n):
        return jf.rollout(Slope(1).pipe(jf.Trial(n)), standing, KEY, 4)[1].done.argmax()

    assert jax.jit(jax.vmap(first_ending))(jnp.array([1, 3])).tolist() == [0, 2]


def test_the_time_limit_is_the_whole_trials():
    pipe = Slope(9).pipe(jf.TimeLimit(2), jf.Trial(3))
    assert pipe.time_limit == 6
    export = jf.to_gymnax(pipe)
    params = export.default_params.replace(max_steps_in_episode=50)
    state = export.step(KEY, export.reset(KEY, params)[1], 0.0, params)[1]
    assert export.step(KEY, state, 0.0, params)[-1]["episode_done"]


def test_a_skip_after_it_reports_the_endings_that_it_ran_past():
    info = run(Slope(4).pipe(jf.Trial(2), jf.FrameSkip(3)), 3).info
    assert (
        info["episode_done"].tolist() == info["episode_terminated"].tolist() == [False, True, True]
    )
    env = Slope(1).pipe(jf.Trial(5), jf.FrameSkip(3, sum_info="episode_done"))
    assert run(env, 2).info["episode_done"].tolist() == [3, 2]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_it_reports_each_episodes_return_and_how_it_ended(mode):
    table = Slope().params | {"slope": [10, 20, 30], "length": [1, 9, 2]}
    levels = jf.Levels(table, advance=lambda key, level, _: (level + 1) % 3)
    steps = run(Slope().pipe(levels, jf.TimeLimit(2), jf.Trial(3), jf.AutoReset(mode=mode)), 7)
    info = jax.tree.map(lambda x: x[steps.valid][:6], steps.info)
    assert info["episode_terminated"].tolist() == [True, False, False, False, True, True]
    so_far = [[10, 0, 0], [10, 20, 0], [10, 40, 0], [10, 40, 30], [10, 40, 60], [10, 0, 0]]
    same(info["returns_by_episode"], so_far)


def test_a_nan_reward_spoils_only_its_own_episodes_return():
    levels = jf.Levels(Slope(1).params | {"slope": [np.nan, np.inf, 3]}, advance=LEVELS.advance)
    returns = run(Slope(1).pipe(levels, jf.Trial(3)), 3).info["returns_by_episode"]
    same(returns[-1], [np.nan, np.inf, 3], equal_nan=True)


@pytest.mark.slow
def test_it_keeps_the_contract():
    jf.testing.check_transform(jf.Trial(3), DrawnSlope(windy))


def test_errors():
    with pytest.raises(ValueError, match="n=0 is out of range"):
        jf.Trial(0)
    with pytest.raises(ValueError, match="wrong order"):
        Slope().pipe(jf.AutoReset(), jf.Trial(2))


@pytest.mark.third_party
@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("GaussianBandit", "mu"),
        pytest.param("BernoulliBandit", "reward_probs", marks=pytest.mark.slow),
        pytest.param("MetaMaze", "goal", marks=pytest.mark.slow),
        pytest.param("PointRobot", "goal", marks=pytest.mark.slow),
    ],
)
def test_a_task_that_gymnax_draws_into_its_state_holds(name, field):
    env = jf.from_gymnax(f"{name}-misc").pipe(jf.TimeLimit(1), jf.Trial(3), jf.AutoReset())
    tasks = np.asarray(getattr(roll(env.vectorize(8), 6, record="env_state")[1].env_state, field))
    same(tasks, np.repeat(tasks[::3], 3, 0))
    assert (tasks[0] != tasks[3]).any()
