import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import Clock, Team, roll, same


def paying(*rewards):
    def pay(timestep, t, action):
        return timestep._replace(reward=jnp.array([0, *rewards], float)[t])

    return Clock(len(rewards)).pipe(jf.Rewrite(pay))


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("is_above", [False, True])
def test_nothing_is_paid_early_and_the_rest_at_the_ending(mode, is_above):
    order = [jf.OnReward(jf.Delay(2)), jf.AutoReset(mode=mode)][:: -1 if is_above else 1]
    steps = roll(paying(5, 0, 2, 1).pipe(order), 9)[1]
    same(steps.reward[steps.valid][:8], [0, 0, 5, 3] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "delay", [jf.Delay((0, 5)), jf.SimOnly(jf.Delay(40)), jf.Delay(1, capacity=3)], ids=repr
)
def test_an_episodes_return_is_kept(delay):
    env = paying(5, 7, 1).pipe(jf.OnReward(jf.Chain(delay)), jf.AutoReset()).vectorize(12)
    same(roll(env, 6)[1].reward.reshape(2, 3, 12).sum(1), np.full((2, 12), 13))


def test_each_agent_is_paid_its_own():
    env = Team(["a_0", "a_1"]).pipe(jf.GroupAgents(), jf.OnReward(jf.Delay(1)))
    rewards = roll(env, 3, policy=lambda *_: {"a": jnp.array([1.0, 2.0])})[1].reward
    same(jax.device_get(rewards), {"a": [[0, 0], [1, 2], [2, 4]]})


@pytest.mark.parametrize(
    "stream", [jf.Hold(2), jf.Sticky(0.5), jf.Delay((0, 1), resample="step")], ids=repr
)
def test_a_stream_that_repeats_rewards_is_refused(stream):
    with pytest.raises(ValueError, match="some rewards twice"):
        Clock().pipe(jf.OnReward(stream))
