import jax
import numpy as np
import pytest

import jaxframes as jf
from jaxframes.core.policy import random_policy
from tests.envs import KEY, roll, same

pytestmark = pytest.mark.integration
SHUFFLED = {"b": ["adversary_2", "adversary_0"], "a": ["agent_0"], "c": ["adversary_1"]}


@pytest.mark.parametrize(
    ("name", "options", "group_map", "length"),
    [
        ("MPE_simple_spread_v3", {"num_agents": 12, "num_landmarks": 2}, None, 26),
        ("MPE_simple_tag_v3", {}, SHUFFLED, 26),
        ("HeuristicEnemySMAX", {"max_steps": 3}, None, 4),
    ],
)
def test_a_grouped_env_equals_the_raw_one_driven_agent_by_agent(name, options, group_map, length):
    env = jf.from_jaxmarl(name, **options).pipe(jf.GroupAgents(group_map))
    raw, policy = env.backend, jax.jit(random_policy(env))

    def by_agent(tree):
        rest = {name: value for name, value in tree.items() if name not in env.groups}
        return rest | {m: tree[g][i] for g, ms in env.groups.items() for i, m in enumerate(ms)}

    state, timestep = env.init(KEY)
    same(by_agent(timestep.observation), raw.reset(KEY)[0], 1e-5)
    for key in jax.random.split(KEY, length):
        assert not timestep.done
        if "SMAX" in name:
            same(by_agent(timestep.action_mask), raw.get_avail_actions(state.env))
        action = policy(key, timestep, None)
        observation, _, reward, dones, _ = raw.step_env(key, state.env, by_agent(action))
        state, timestep = env.step(key, state, action)
        same(
            (by_agent(timestep.observation), by_agent(timestep.reward)), (observation, reward), 1e-5
        )
        same(by_agent(timestep.info["agent_done"]) | {"__all__": timestep.done}, dones)
    assert timestep.truncated and not timestep.terminated


def test_smax_terminates_when_a_side_is_dead_and_masks_restart():
    env = jf.from_jaxmarl("HeuristicEnemySMAX").pipe(jf.GroupAgents(), jf.AutoReset()).vectorize(2)
    _, steps = roll(
        env, 60, record=["terminated", "truncated", "first", "action_mask", "observation"]
    )
    for agent, seen in zip(env.agents, steps.observation["ally"].swapaxes(0, 2), strict=True):
        assert jax.vmap(jax.vmap(env.env.observation_spec[agent].contains))(seen).all()
    assert steps.terminated.any() and not steps.truncated.any()
    can_move = np.asarray(steps.action_mask["ally"][..., 0])
    assert can_move[steps.first].all() and not can_move.all()
    assert steps.observation["world_state"].ndim == 3


def test_skip_ramp_stack_and_offline_on_a_grouped_env():
    env = jf.from_jaxmarl("MPE_simple_tag_v3", action_type="Continuous").pipe(
        jf.PadAgents(),
        jf.GroupAgents(),
        jf.FrameSkip(4, interpolation="linear"),
        jf.AutoReset(),
        jf.OnEntry("adversary", jf.FrameStack(3), out="history"),
    )
    jf.testing.check_env(env, num_steps=8)
    _, steps = roll(env.vectorize(2), 10)
    first = np.repeat(steps.first[..., None], 3, -1)
    assert first[1:].any() and steps.info["substep_actions"]["adversary"].shape == (10, 2, 4, 3, 5)
    same(
        jf.FrameStack(3).offline(steps.observation["adversary"], first),
        steps.observation["history"],
    )


def test_a_wrapped_env_and_an_unknown_name_are_refused():
    from jaxmarl.wrappers.baselines import LogWrapper

    with pytest.raises(TypeError, match="not a bare JaxMARL env"):
        jf.from_jaxmarl(LogWrapper(jf.from_jaxmarl("MPE_simple_tag_v3").backend))
    with pytest.raises(ValueError, match=r"nearest names are \['MPE_simple_tag_v3'"):
        jf.from_jaxmarl("simple_tag_v3")


def test_an_override_of_step_is_refused():
    raw = jf.from_jaxmarl("switch_riddle").backend
    with pytest.raises(TypeError, match="overrides step"):
        jf.from_jaxmarl(type("Mine", (type(raw),), {"step": lambda *_: None})())


def test_hanabi_has_masks():
    _, start = jf.from_jaxmarl("hanabi").init(KEY)
    assert {a: mask.shape for a, mask in start.action_mask.items()} == dict.fromkeys(
        start.reward, (21,)
    )


def test_a_third_partys_ending_is_asked_for():
    riddle = type(jf.from_jaxmarl("switch_riddle").backend)

    class Mine(riddle):
        max_steps = property(lambda self: 2, lambda self, value: None)

        def step_env(self, key, state, actions):
            return super().step_env(key, state, actions)

    with pytest.raises(ValueError, match="Pass terminated="):
        jf.from_jaxmarl(Mine())
    env = jf.from_jaxmarl(Mine(), terminated=lambda state: state.step < 2)
    steps = roll(env, 2, policy=lambda *_: dict.fromkeys(env.agents, 0))[1]
    same((steps.terminated, steps.truncated), ([0, 0], [0, 1]))
