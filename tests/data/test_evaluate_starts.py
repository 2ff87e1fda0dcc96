"""`evaluate` with the same starts, with levels in turn, and with each episode's last step."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxframes as jf
from tests import odd_transforms as odd
from tests.envs import KEY, Dice, DrawnSlope, Slope, same, standing, windy

TABLE = Slope().params | {"slope": [10, 20, 30]}


def running(key, timestep, _):
    return jnp.full(timestep.first.shape, 8.0)


def scores(env, policy=standing, key=KEY, num_episodes=7, **options):
    return jax.jit(lambda key: jf.evaluate(env, policy, key, num_episodes, **options))(key)


def starts(env, policy, key=KEY):
    """What each episode drew: the place where it started, its slope and its wind."""
    last = scores(env, policy, key, same_starts=True, record="final_observation").final_observation
    return last[:, 1:] - jnp.array([[8.0 * (policy is running), 0, 0]])


@pytest.mark.slow
def test_the_starts_depend_on_the_key_alone():
    env = DrawnSlope(windy)
    expected = starts(env, standing)
    assert len(np.unique(expected)) == expected.size
    lazy = env.pipe(jf.AutoReset(mode="next_step", strategy="lazy"))
    same(starts(env.vectorize(3), running), expected, 1e-5)
    same(starts(lazy.vectorize(12, sharding=Mesh(jax.devices(), "envs")), running), expected, 1e-5)
    assert not np.isin(starts(env, standing, jax.random.key(1)), expected).any()


@pytest.mark.slow
def test_whole_episodes_repeat_in_any_batch_and_nothing_lasts_between_them():
    def still(key, timestep, _):
        return jnp.zeros((*timestep.first.shape, 2))

    env = Dice().pipe(odd.Seniority(), jf.Trial(2))
    one, many = (
        scores(x, still, same_starts=True, record="reward") for x in (env, env.vectorize(3))
    )
    same(one, many, 1e-6)
    assert len(set(one.episode_length.tolist())) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transforms", "num_envs", "steps"),
    [
        ([jf.Levels(TABLE, weights=[1, 0, 0])], 2, 2),
        (
            [jf.Trial(2), jf.Levels(TABLE, advance=lambda *_: 9), jf.AutoReset(mode="next_step")],
            3,
            4,
        ),
        pytest.param(
            [jf.Levels(TABLE), jf.Trial(3), jf.AutoReset(strategy="lazy")],
            5,
            6,
            marks=pytest.mark.slow,
        ),
        pytest.param([jf.Levels(TABLE), odd.Join(2)], 8, 4, marks=pytest.mark.slow),
    ],
)
def test_levels_are_played_in_turn_and_a_trial_is_scored_whole(transforms, num_envs, steps):
    result = scores(Slope().pipe(transforms).vectorize(num_envs), record=["info"])
    rows = np.append(np.arange(6) % 3, result.info["level"][-1])
    same(result[:2], (steps * 10 * (rows + 1), [steps] * 7))
    same(result.info["level"], rows)


def test_without_same_starts_what_lasts_goes_on_from_a_true_first_start():
    env = Slope().pipe(odd.Seniority(), jf.Levels(TABLE))
    assert scores(env, num_episodes=3, record="reward").reward.tolist() == [10, 22, 34]


def test_record_gives_the_last_step_and_only_what_was_asked_for():
    env = Slope().pipe(jf.EpisodeStats(), jf.TimeLimit(2), jf.AutoReset())
    env = env.vectorize(2, params=env.params | {"length": [1, 5]})
    result = scores(env, num_episodes=3, record=["terminated", "info"])
    assert result.terminated.tolist() == [True, False, True] and result.truncated is None
    same(result.info, {"episode_length": [1, 2, 1], "episode_return": [1, 2, 1]})


@pytest.mark.slow
def test_same_starts_needs_no_jit_around_it():
    eager = jf.evaluate(Slope(), standing, KEY, 7, same_starts=True, record="final_observation")
    same(eager.final_observation[:, 1:], starts(Slope(), standing))


def test_errors():
    with pytest.raises(ValueError, match="record='observation' is unknown"):
        jf.evaluate(Slope(), None, KEY, 1, record=["observation"])
    with pytest.raises(ValueError, match="rbg key"):
        jf.evaluate(Slope(), None, jax.random.key(0, impl="rbg"), 1, same_starts=True)
    host = jf.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2))
    with pytest.raises(ValueError, match="resets by itself"):
        jf.evaluate(host, None, KEY, 1, same_starts=True)


@pytest.mark.slow
@pytest.mark.parametrize("tasks", ["levels", "envs"])
def test_the_last_round_draws_tasks_evenly_and_without_repeats(tasks):
    table, env = Slope(1).params | {"slope": np.arange(10.0)}, Slope(1)
    env = (
        env.pipe(jf.Levels(table)).vectorize(3)
        if tasks == "levels"
        else env.vectorize(10, params=table)
    )
    run = jax.jit(jax.vmap(lambda key: jf.evaluate(env, standing, key, 14).episode_return))
    played = np.asarray(run(jax.random.split(KEY, 500))).astype(int)
    assert (played[:, :10] == np.arange(10)).all()
    assert (np.diff(np.sort(played[:, 10:])) > 0).all()
    assert abs(np.bincount(played[:, 10:].ravel()) / 500 - 0.4).max() < 0.08


@pytest.mark.slow
def test_each_envs_memory_restarts_with_its_episode():
    def policy(key, timestep, memory):
        action = memory["flat"] + memory["layers"].sum((0, 2))
        return jf.PolicyOutput(action, policy_state=jax.tree.map(lambda x: x + 0.125, memory))

    memory = {"flat": jnp.zeros(2), "layers": jnp.zeros((1, 2, 1)), "calls": 0.0}
    env = Slope().vectorize(2, params=Slope().params | {"length": [2, 3]})
    last = jf.evaluate(env, policy, KEY, 6, policy_state=memory, record="final_observation")
    still = jf.evaluate(env, standing, KEY, 6, record="final_observation")
    same((last.final_observation - still.final_observation)[:, 1], [0.25, 0.75] * 3, 1e-6)


@pytest.mark.third_party
@pytest.mark.parametrize(
    "transforms",
    [
        [],
        [jf.FrameSkip(2, substeps=True), jf.AutoReset(mode="next_step"), jf.NormalizeReward(0.9)],
        [jf.Trial(2), jf.AutoReset()],
    ],
    ids=["bare", "skip", "trial"],
)
def test_the_recorded_state_is_that_of_each_episodes_end(transforms):
    env = jf.from_gymnax("CartPole-v1").pipe(*transforms).vectorize(2)
    record = "env_state", "final_observation"
    scores = jf.evaluate(env, None, KEY, 5, record=record)
    same(scores.env_state.theta, scores.final_observation[:, 2])
    assert (abs(scores.env_state.theta) > 0.2).all()
    same(scores[:2], tuple(jf.evaluate(env, None, KEY, 5)))
