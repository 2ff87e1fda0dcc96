"""`evaluate` plays in rounds, and so needs to know nothing of the form of a policy's state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Slope, same, standing

LENGTHS = [2, 3, 5]
UNEVEN = Slope().vectorize(3, params=Slope().params | {"length": LENGTHS})


def travelled(policy, policy_state, num_episodes=6):
    """How far each episode moved from its start."""

    def place(policy, policy_state):
        options = {"policy_state": policy_state, "record": "final_observation", "same_starts": True}
        return jf.evaluate(UNEVEN, policy, KEY, num_episodes, **options).final_observation[:, 1]

    return jax.jit(lambda: place(policy, policy_state) - place(standing, None))()


@pytest.mark.parametrize(
    ("shape", "of_envs"),
    [
        pytest.param((3,), lambda x: x, id="envs"),
        pytest.param((3, 3, 3), lambda x: x.mean((0, 2)), id="layers, envs, units"),
        pytest.param((6, 3), lambda x: x[:3].mean(1), id="actors, units", marks=pytest.mark.slow),
        pytest.param((), lambda x: jnp.full(3, x), id="shared", marks=pytest.mark.slow),
    ],
)
def test_each_episode_sees_the_memory_grow_from_its_first_value(shape, of_envs):
    def policy(key, timestep, memory):
        return jf.PolicyOutput(of_envs(memory), policy_state=memory + 0.125)

    sums = [sum(range(length)) / 8 for length in LENGTHS]
    same(travelled(policy, jnp.zeros(shape)), sums * 2, 1e-5)


def test_a_policys_own_key_goes_on():
    def policy(key, timestep, own):
        own, key = jax.random.split(own)
        return jf.PolicyOutput(jax.random.uniform(key, (3,), maxval=0.5), policy_state=own)

    assert len(np.unique(travelled(policy, KEY, 9).round(4))) == 9


@pytest.mark.slow
def test_a_memory_outlasts_a_life():
    def policy(key, timestep, count):
        return jf.PolicyOutput(count, policy_state=count + 1)

    env = Clock(4).pipe(jf.AutoReset(), jf.EpisodicLife(lambda x: -x.observation))
    result = jf.evaluate(env, policy, KEY, 2, policy_state=0.0, record="info")
    same(result.info["action"], [3, 3])


@pytest.mark.every_jax
def test_it_runs_under_debug_nans():
    with jax.debug_nans():
        same(jf.evaluate(UNEVEN, standing, KEY, 4).episode_length[:3], LENGTHS)


class RunningMean(jf.StepTransform):
    """Keeps its statistics in its own state, where no tool can get at them."""

    stage = "statistics"

    def start(self, env, timestep, key):
        return timestep.observation, timestep

    def on_timestep(self, env, mean, timestep, action, key):
        mean = 0.5 * (mean + timestep.observation)
        fields = {x: getattr(timestep, x) - mean for x in ("observation", "final_observation")}
        return mean, timestep._replace(**fields)


def test_statistics_that_a_tool_would_lose_are_refused():
    env = Clock(2).pipe(jf.AutoReset(), RunningMean())
    state, timestep = env.init(KEY)
    for tool in (
        lambda: jf.evaluate(env, standing, KEY, 1),
        lambda: jf.reset_where(env, KEY, state, timestep, True),
        lambda: jf.freeze(env, ()),
    ):
        with pytest.raises(ValueError, match=r"RunningMean\(\).*subclass of jf.Normalizer"):
            tool()
    same(jf.rollout(env, None, KEY, 3)[1].observation, [0, 0.5, -0.25])


def test_live_statistics_are_refused_only_where_they_reach_the_policy():
    def greedy(key, timestep, _):
        return timestep.reward

    env = Clock(2).pipe(jf.AutoReset(), jf.NormalizeReward(0.9))
    same(jf.evaluate(env, standing, KEY, 1).episode_return, [2])
    with pytest.raises(ValueError, match=r"statistics=None, so NormalizeReward"):
        jf.evaluate(env, greedy, KEY, 1)
