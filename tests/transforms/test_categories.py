"""Multi-discrete values stay categorical."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Team, play, roll, same

UNEVEN = jf.Discrete([2, 3])


def drawn(spec, mask=None):
    draws = jax.vmap(lambda key: spec.sample(key, mask))(jax.random.split(KEY, 200))
    return [set(column.tolist()) for column in draws.T]


def test_each_element_has_its_own_count():
    assert (UNEVEN.shape, UNEVEN.n.tolist(), repr(UNEVEN)) == ((2,), [2, 3], "Discrete([2, 3])")
    assert jf.Discrete([3, 3]) == jf.Discrete(3, (2,)) != UNEVEN
    assert drawn(UNEVEN) == [{0, 1}, {0, 1, 2}]
    assert drawn(UNEVEN, np.array([[0, 1, 1], [1, 0, 1]], bool)) == [{1}, {0, 2}]


@pytest.mark.parametrize("n", [[], [2, 0], [2, 2.5]])
def test_bad_counts_are_refused(n):
    with pytest.raises(ValueError, match="n="):
        jf.Discrete(n)


def test_a_chunk_and_a_previous_action():
    env = Clock(action_spec=UNEVEN)
    assert env.pipe(jf.ActionChunk(2)).action_spec == jf.Discrete([[2, 3], [2, 3]])
    steps = play(env.pipe(jf.PreviousAction()), [[1, 2]])
    same(steps.observation["previous_action"], [[[0, 1, 0], [0, 0, 1]]])


def test_padding_masks_the_choices_that_an_element_lacks():
    team = Team(["a_0", "a_1"], actions=[UNEVEN, jf.Discrete([4, 1, 2])], length=99)
    env = team.pipe(jf.PadAgents(), jf.GroupAgents())
    assert env.action_spec == {"a": jf.Discrete(4, (2, 3))}
    steps = roll(env, 60, record=["action", "action_mask"])[1]
    same(steps.action_mask["a"][0].sum(-1), [[2, 3, 0], [4, 1, 2]])
    same(steps.action["a"].max(0), [[1, 2, 0], [3, 0, 1]])


def test_one_hot_takes_categories_and_passes_the_rest():
    def view(t):
        return {"cell": jnp.stack([t % 2, t % 3]), "time": t}

    spec = {"cell": UNEVEN, "time": jf.Box(0, 9, (), np.int32)}
    env = Clock(2, view).pipe(jf.Map(lambda x: x, leafwise=False, spec=spec))
    steps = play(env.pipe(jf.AutoReset(), jf.OneHot()), [0.0] * 2)
    same(steps.final_observation["cell"], [[[0, 1, 0], [0, 1, 0]], [[1, 0, 0], [0, 0, 1]]])
    same((steps.observation["cell"][1], steps.observation["time"]), ([[1, 0, 0]] * 2, [1, 0]))
    assert env.pipe(jf.FrameStack(2)).observation_spec["cell"] == jf.Discrete([[2, 3]] * 2)
    jf.testing.check_env(env.pipe(jf.OneHot()), num_steps=2)
