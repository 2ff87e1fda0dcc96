import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import Clock, Team, roll, same


def masked(mask, shape=()):
    """An env whose mask is `mask(t)`."""
    env = Clock(action_spec=jf.Discrete(3, shape))
    return env.pipe(jf.Rewrite(lambda timestep, t, _: timestep._replace(action_mask=mask(t))))


def in_turn(t):
    return jnp.arange(3) == t % 3


@pytest.mark.parametrize("chunks", [(2,), (3,), (2, 2)])
def test_a_mask_keeps_its_axes_under_a_chunk(chunks):
    only = np.eye(3, dtype=bool)[[0, 2]]
    env = masked(lambda t: only, (2,)).pipe(*map(jf.ActionChunk, chunks))
    same(roll(env, 2)[1].action, np.broadcast_to([0, 2], (2, *chunks, 2)))


@pytest.mark.parametrize(
    "transform",
    [jf.FrameSkip(2), jf.OnAction(jf.Sticky(0.5)), jf.OnAction(jf.Delay(1)), jf.NoopReset(2)],
    ids=repr,
)
def test_an_action_that_may_be_forbidden_warns(transform):
    with pytest.warns(UserWarning, match="action mask forbids"):
        masked(in_turn).pipe(transform)


@pytest.mark.filterwarnings("error")
def test_actions_that_stay_legal_do_not_warn():
    assert masked(in_turn).pipe(jf.FrameSkip(1), jf.OnAction(jf.Clip(0, 2))).time_limit is None
    team = Team("ab", actions=[jf.Discrete(2), jf.Discrete(3)])
    assert team.pipe(jf.PadAgents(), jf.FrameSkip(2)).action_spec["a"].n == 3
