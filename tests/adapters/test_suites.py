"""What is particular to Jumanji, NAVIX and XLand-MiniGrid. `test_conformance` has the rest."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, roll, same

pytestmark = pytest.mark.integration


def test_a_mask_over_whole_actions_keeps_a_random_player_legal():
    env = jf.from_jumanji("Minesweeper-v0")
    assert env.action_spec == jf.Discrete(100) and "action_mask" not in env.observation_spec
    steps = roll(env.pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(8), 6)[1]
    boards = np.asarray(steps.observation["board"][:, :, -1]).reshape(6, 8, 100)
    assert (np.take_along_axis(boards, np.asarray(steps.action)[..., None], -1) == -1).all()
    assert jf.from_jumanji("RubiksCube-v0").action_spec == jf.Discrete([6, 1, 3])


def test_wrappers_that_reset_are_refused_and_others_are_run():
    import jumanji
    import xminigrid
    from jumanji import wrappers
    from xminigrid.wrappers import GymAutoResetWrapper

    raw = jumanji.make("LevelBasedForaging-v0", time_limit=2)
    with pytest.raises(ValueError, match="AutoResetWrapper"):
        jf.from_jumanji(wrappers.MultiToSingleWrapper(wrappers.AutoResetWrapper(raw)))
    steps = roll(jf.from_jumanji(wrappers.MultiToSingleWrapper(raw)), 2)[1]
    same((steps.reward, steps.terminated, steps.truncated), ([0, 0], [0, 0], [0, 1]))
    with pytest.raises(ValueError, match="GymAutoResetWrapper"):
        jf.from_xminigrid(GymAutoResetWrapper(xminigrid.make("MiniGrid-Empty-5x5")[0]))


def test_each_xland_env_has_its_own_ruleset():
    env = jf.from_xminigrid("XLand-MiniGrid-R1-9x9")
    ruleset = env.params.ruleset
    goals = jnp.stack([ruleset.goal, ruleset.goal.at[0].add(1)])
    params = env.params.replace(ruleset=ruleset.replace(goal=goals))
    state, _ = env.vectorize(2, params=params).init(KEY)
    same(state.env.state.goal_encoding, goals)


@pytest.mark.parametrize(
    ("adapt", "name"),
    [
        (jf.from_jumanji, "Snake-v1"),
        (jf.from_navix, "Navix-Empty-5x5-v0"),
        (jf.from_xminigrid, "MiniGrid-Empty-5x5"),
    ],
)
def test_the_contract_in_a_pipe(adapt, name):
    env = adapt(name).pipe(jf.TimeLimit(2), jf.AutoReset(), jf.OneHot(), jf.FrameStack(2))
    jf.testing.check_env(env, num_steps=3)
    with pytest.raises(ValueError, match=f"nearest names are .*{name}"):
        adapt(name.lower())
