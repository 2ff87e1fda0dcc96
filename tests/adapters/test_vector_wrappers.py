"""Gymnasium's vector wrappers and options, whose `info` and spaces differ from their envs'."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

import jaxframes as jf
from tests.envs import KEY, roll, same


class Host(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def __init__(self, length=2):
        self.length, self.observation_space = length, gymnasium.spaces.Discrete(length + 1)

    def reset(self, seed=None, options=None):
        self.t = 0
        return 0, {"level": 7}

    def step(self, action):
        self.t += 1
        return self.t, 1.0, self.t == self.length, False, {"t": self.t}


def test_a_wrappers_entry_survives_a_same_step_ending_and_a_starts_stays_out():
    host = RecordEpisodeStatistics(SyncVectorEnv([Host] * 2, autoreset_mode="SameStep"))
    env = jf.from_gymnasium(host, info={"episode": {"r": 0.0}, "level": 0, "t": 0})
    info = jax.tree.map(lambda x: x[:, 0], roll(env, 4)[1].info)
    first, _, second, _ = host.return_queue
    assert first == 2
    same(info, {"episode": {"r": [0, first, 0, second]}, "level": [0] * 4, "t": [1, 2, 1, 2]})


def test_the_spec_covers_every_envs_space():
    host = SyncVectorEnv([Host, lambda: Host(4)], observation_mode="different")
    assert jf.from_gymnasium(host).observation_spec == jf.Discrete(5)


def test_a_list_of_infos_is_refused():
    with pytest.raises(TypeError, match="DictInfoToList"):
        jf.from_gymnasium(DictInfoToList(SyncVectorEnv([Host] * 2)))


def test_an_action_that_passes_through_a_ref_is_refused():
    def doubled(x):
        ref = jax.new_ref(x)
        ref[...] = 2 * x
        return jax.freeze(ref)

    env = jf.from_gymnasium(SyncVectorEnv([Host] * 2)).pipe(jf.OnAction(jf.Map(doubled)))
    with pytest.raises(ValueError, match=r"through a jax\.Ref"):
        env.step(KEY, env.init(KEY)[0], np.ones((2, 1)))
