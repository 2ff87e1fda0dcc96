import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Team, roll, same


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


@pytest.mark.parametrize("stream", [jf.Sticky(0.5), jf.Delay(1)], ids=repr)
def test_an_action_that_may_be_forbidden_when_it_runs_is_refused(stream):
    with pytest.raises(ValueError, match="action mask may forbid them"):
        masked(in_turn).pipe(jf.OnAction(stream))


def zero_until(last):
    return lambda t: jnp.array([t <= last, True, True])


@pytest.mark.parametrize(
    ("transform", "action", "time"),
    [
        (jf.FrameSkip(3), 0, 2),
        (jf.FrameSkip(3, max_pool=3), 0, 2),
        (jf.FrameSkip(3), 1, 3),
        (jf.ActionChunk(3), [0, 0, 1], 3),
        (jf.ActionChunk(3), [1, 1, 0], 2),
    ],
)
def test_a_skip_stops_before_a_forbidden_action(transform, action, time):
    env = masked(zero_until(1)).pipe(jf.TimeLimit(3), transform)
    state, timestep = env.step(KEY, env.init(KEY)[0], action)
    same((state.env, timestep.info["num_substeps"], timestep.observation), (time,) * 3)
    assert env.time_limit == 3


@pytest.mark.parametrize("last", [-1, 0])
def test_an_idle_start_stops_before_a_forbidden_action(last):
    env = masked(zero_until(last)).pipe(jf.NoopReset(2, max_pool=2)).vectorize(8)
    state, start = env.init(KEY)
    same((state.env, start.observation), ([last + 1] * 8,) * 2)


def test_actions_that_stay_legal_are_taken():
    assert masked(in_turn).pipe(jf.FrameSkip(1), jf.OnAction(jf.Clip(0, 2))).time_limit is None
    team = Team("ab", actions=[jf.Discrete(2), jf.Discrete(3)])
    assert team.pipe(jf.PadAgents(), jf.FrameSkip(2)).action_spec["a"].n == 3
