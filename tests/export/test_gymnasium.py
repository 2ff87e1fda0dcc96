import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.wrappers import vector

import jaxframes as jf
from tests.envs import Clock, Dice, Slope, roll, same

LENGTHS = {"length": np.array([2, 3])}


def clocks(*parts):
    return jf.to_gymnasium(Clock().pipe(*parts, jf.FrameStack(2)).vectorize(2, params=LENGTHS))


def test_gymnasiums_vector_wrappers_run_on_an_export():
    env = vector.RecordEpisodeStatistics(clocks())
    env = vector.NormalizeReward(vector.ClipAction(vector.FlattenObservation(env)))
    env = vector.DictInfoToList(vector.NormalizeObservation(env))
    env.reset(seed=0)
    infos = [env.step(np.full(2, 50, np.float32))[4] for _ in range(7)]
    returns = [[info[i]["episode"]["r"] for info in infos if "episode" in info[i]] for i in (0, 1)]
    assert returns == [[2, 2], [3, 3]] and infos[0][0]["action"] == 10


def test_a_same_step_pipe_gives_final_observations_and_infos():
    env = clocks(jf.EpisodeStats(), jf.AutoReset())
    assert env.metadata["autoreset_mode"] == gymnasium.vector.AutoresetMode.SAME_STEP
    env.reset()
    env.step(np.zeros(2))
    observation, _, terminated, _, info = env.step(np.zeros(2))
    assert observation in env.observation_space and observation.flags.writeable
    same((observation, terminated, info["_final_obs"]), ([[0, 0], [1, 2]], [1, 0], [1, 0]))
    assert info["final_obs"][0].tolist() == [1, 2] and info["final_obs"][1] is None
    assert info["final_info"]["episode_return"][0] == 2


def test_seeds_partial_resets_and_statistics():
    env = jf.to_gymnasium(Dice().vectorize(3))
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(env.action_space.sample())
    first, again, other = (env.reset(seed=seed)[0] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()
    partly = env.reset(options={"reset_mask": np.array([False, True, False])})[0]
    assert (partly == other).tolist() == [True, False, True]
    learning = clocks(jf.Normalize())
    learning.reset()
    learning.step(np.zeros(2))
    learning.reset()
    assert jf.get_statistics(learning.state)[0].count == 4
    with pytest.raises(ValueError, match="vectorize"):
        jf.to_gymnasium(Clock())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_structured_values_and_masks(mode):
    def masked(timestep, t, action):
        return timestep._replace(action_mask=jax.nn.one_hot(jnp.stack([t % 2, t % 3]), 3))

    clock = Clock(3, lambda t: {"b": t, "a": (t > 1, -t)}, action_spec=jf.Discrete([2, 3]))
    env = clock.pipe(jf.Rewrite(masked), jf.AutoReset(mode=mode)).vectorize(2)
    export = jf.to_gymnasium(env)
    assert export.single_action_space == gymnasium.spaces.MultiDiscrete([2, 3])
    steps, (observation, info) = roll(env, 5)[1], export.reset()
    for t in range(5):
        assert observation in export.observation_space
        same(observation["b"], steps.observation["b"][t])
        same(info["action_mask"].argmax(-1), steps.action[t])
        observation, *_, info = export.step(info["action_mask"].argmax(-1))


def test_a_host_pipe_goes_out_again_and_can_be_reset_twice():
    pipe = jf.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2)).pipe(jf.Normalize())
    env = jf.to_gymnasium(pipe)
    for _ in range(2):
        env.reset()
        assert env.step(np.zeros(2, int))[1].tolist() == [1, 1]
    assert jf.get_statistics(env.state)[0].count == 6


def test_a_seed_starts_a_curriculum_afresh():
    table = Slope(1).params | {"slope": [1.0, 2.0]}
    env = jf.to_gymnasium(Slope(1).pipe(jf.Levels(table, advance=lambda *_: 1)).vectorize(1))
    first = env.reset(seed=0)[0]
    env.step(np.zeros(1, np.float32))
    assert env.reset()[0][0, 2] == 2
    same(env.reset(seed=0)[0], first)
