from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
import pytest
import supersuit
from gymnasium import spaces

import jaxframes as jf
from tests import odd_transforms as odd
from tests.envs import KEY, Clock, Team, play, roll, same

MIXED = ["red_0", "blue_0", "red_1"]


def test_default_group_map():
    assert jf.default_group_map(["red_team_1", "b_0", "red_team_0"]) == {
        "red_team": ["red_team_1", "red_team_0"],
        "b": ["b_0"],
    }
    assert jf.default_group_map(["red_0", "boss"]) == {"agent": ["red_0", "boss"]}


def test_each_action_reaches_its_agent():
    env = Team(MIXED).pipe(jf.EpisodeStats(), jf.Rewrite(show_actions), jf.GroupAgents())
    step = jax.tree.map(lambda x: x[0], play(env, {"red": [[1, 3]], "blue": [[2]]}))
    same(step.info["ran"], [1, 2, 3])
    same((step.reward, step.info["episode_return"]), ({"red": [1, 3], "blue": [2]},) * 2)
    same(step.observation, {"red": [[1, 1], [201, 201]], "blue": [[101, 101]], "world": [1, 1, 1]})


def show_actions(timestep, state, action):
    return timestep._replace(info=timestep.info | {"ran": jnp.stack([action[a] for a in MIXED])})


def test_more_than_ten_agents_keep_the_envs_order_or_the_maps():
    agents = [f"agent_{i}" for i in range(12)]
    shuffled = np.random.default_rng(0).permutation(12)
    for order, group_map in [
        (np.arange(12), None),
        (shuffled, {"agent": [agents[i] for i in shuffled]}),
    ]:
        env = Team(agents).pipe(jf.GroupAgents(group_map))
        steps = play(env, {"agent": order[None] * 1.0})
        assert env.groups == {"agent": tuple(agents[i] for i in order)}
        same(
            (steps.observation["agent"][0, :, 0], steps.reward["agent"][0]),
            (100 * order + 1, order),
        )


@pytest.mark.parametrize(
    ("group_map", "message"),
    [
        ({"a": ["red_0", "red_1"]}, r"omits \['blue_0'\]"),
        ({"a": MIXED, "b": ["red_1"]}, r"repeats \['red_1'\]"),
        ({"a": [*MIXED, "green_0"]}, r"invents \['green_0'\]"),
        ({"a": MIXED, "b": []}, r"no members in \['b'\]"),
        ({"world": MIXED}, r"reuses the observation's entry \['world'\]"),
        ({"a": MIXED}, r"'blue_0': 'float32\[3\]'.*PadAgents"),
    ],
)
def test_a_bad_map_is_refused_with_the_names(group_map, message):
    with pytest.raises(ValueError, match=message):
        Team(MIXED, sizes=[(2,), (3,), (2,)]).pipe(jf.GroupAgents(group_map))


@pytest.mark.parametrize(
    "transform", [jf.GroupAgents(), jf.AgentIndicator(), jf.PadAgents(), jf.ZeroDeadAgents()]
)
def test_a_single_agent_env_is_refused(transform):
    with pytest.raises(ValueError, match="needs several agents"):
        Clock().pipe(transform)


@pytest.mark.slow
def test_transforms_mean_the_same_before_and_after_grouping():
    parts = [
        jf.ZeroDeadAgents(),
        jf.PadAgents(),
        jf.AgentIndicator(),
        jf.OnAction(jf.Delay(1)),
        jf.OnReward(jf.Smooth(0.5)),
        jf.FrameSkip(2, interpolation="linear"),
        jf.AutoReset(),
        jf.PreviousAction(concatenate=True),
        jf.FrameStack(2),
        jf.Flatten(),
    ]
    team = Team(MIXED, sizes=[(2,), (3,), (2,)], length=5, deaths={"red_1": 2})
    before, after = team.pipe(*parts, jf.GroupAgents()), team.pipe(jf.GroupAgents(), *parts)
    assert before.observation_spec == after.observation_spec
    same(roll(before, 5)[1], roll(after, 5)[1])
    jf.testing.check_env(after, num_steps=4)


@pytest.mark.slow
def test_a_stack_never_mixes_agents_with_time_through_partial_resets():
    stack = jf.FrameStack(2)
    env = Team(MIXED, length=9).pipe(jf.GroupAgents(), jf.OnEntry("red", jf.Chain(), out="raw"))
    env = env.pipe(jf.OnEntry("red", stack), jf.OnEntry("raw", jf.FrameStack(1))).vectorize(2)
    start = jf.reset_where(env, KEY, *roll(env, 2)[0][:2], [True, False])
    same(start[1].observation["red"][..., 0], [[[0, 0], [200, 200]], [[1, 2], [201, 202]]])
    _, steps = roll(env, 4)
    first = np.repeat(steps.first[..., None], 2, -1)
    same(stack.offline(steps.observation["raw"][:, :, :, 0], first), steps.observation["red"])


@pytest.mark.slow
def test_statistics_pool_a_groups_members():
    env = Team(MIXED).pipe(jf.GroupAgents(), jf.AutoReset(), jf.Normalize(), jf.NormalizeReward(0))
    env = env.vectorize(2)
    state, _ = env.step(KEY, env.init(KEY)[0], {"red": [[1, 3], [5, 7]], "blue": [[0], [0]]})
    observations, rewards = jf.get_statistics(state)
    same(observations["red"][:3], ([100.5] * 2, [10_000.25] * 2, 8), 1e-6)
    same((observations["world"].count, rewards["red"][:3]), (4, (4, 5, 4)), 1e-6)


def test_chunks_and_random_streams_in_a_group():
    env = Team(MIXED, length=9).pipe(jf.GroupAgents(), jf.ActionChunk(3), jf.Noise(1.0))
    assert jf.member_spec(env.action_spec["red"]) == jf.Box(-9, 9, (3,))
    steps = play(env, {"red": [[[1, 2, 3], [4, 5, 6]]], "blue": [[[0, 0, 1]]]})
    same(steps.reward, {"red": [[6, 15]], "blue": [[1]]})
    noise = steps.observation["red"][0] - np.array([[3], [203]])
    assert np.abs(noise[0] - noise[1]).min() > 1e-3


def test_indicator_on_an_unbounded_observation_and_by_type():
    team = Team(MIXED, sizes=[(1,)] * 3)
    start = team.pipe(jf.AgentIndicator()).init(KEY)[1].observation
    same((start["blue_0"], start["world"]), ([100, 0, 1, 0], [0, 0, 0]))
    same(team.pipe(jf.AgentIndicator("type", 2)).init(KEY)[1].observation["red_1"], [200, 2, 0])


@pytest.mark.parametrize(("high", "value"), [([1, 255], 1), ([-3, -3], 1), ([5, np.inf], 5)])
def test_the_default_value_is_inside_the_spec(high, value):
    env = Team(MIXED, high=high).pipe(jf.AgentIndicator()).pipe(jf.AutoReset()).vectorize(1)
    same(env.init(KEY)[1].observation["red_0"][0, 2:], [value, 0, 0])
    same(env.observation_spec["red_0"].high[2:], [value] * 3)


class Peer(pettingzoo.ParallelEnv):
    def __init__(self, observations):
        self.possible_agents, self.observations = MIXED, observations
        self.metadata, self.render_mode = {}, None

    def observation_space(self, agent):
        return spaces.Box(0, 255, self.observations[agent].shape, np.uint8)

    def action_space(self, agent):
        return spaces.Discrete(1)

    def reset(self, seed=None, options=None):
        self.agents = list(MIXED)
        return {a: np.array(self.observations[a]) for a in MIXED}, {a: {} for a in MIXED}


@pytest.mark.parametrize("shape", [(2,), (2, 3), (2, 3, 2)])
@pytest.mark.parametrize("by", ["agent", "type"])
def test_the_indicator_agrees_with_supersuit(shape, by):
    env = Team(MIXED, sizes=[shape] * 3).pipe(jf.Cast(np.uint8))
    peer = supersuit.agent_indicator_v0(Peer(env.init(KEY)[1].observation), by == "type")
    theirs, ours = peer.reset()[0], env.pipe(jf.AgentIndicator(by)).init(KEY)[1].observation
    same({agent: ours[agent] for agent in MIXED}, dict(theirs))
    if len(shape) == 2:
        channels_first = env.pipe(jf.AgentIndicator(by, channel_axis=0)).init(KEY)[1].observation
        same(channels_first["red_1"], np.moveaxis(theirs["red_1"], -1, 0))


def test_padding_agrees_with_supersuit():
    env = Team(MIXED, sizes=[(1, 3), (2, 2), (2, 1)]).pipe(jf.Scale(1, 1), jf.Cast(np.uint8))
    theirs = supersuit.pad_observations_v0(Peer(env.init(KEY)[1].observation)).reset()[0]
    ours = env.pipe(jf.PadAgents()).init(KEY)[1].observation
    same({agent: ours[agent] for agent in MIXED}, dict(theirs))


def test_padding_gives_masks_and_drops_padded_actions():
    sizes = [(1,), (3,), (2,)]
    team = Team(MIXED, sizes=sizes, actions=[jf.Discrete(n) for (n,) in sizes])
    env = team.pipe(jf.PadAgents(observation_mask=True), jf.GroupAgents({"all": MIXED}))
    step = jax.tree.map(lambda x: x[0], play(env, {"all": [[2, 2, 1]]}))
    real = [[1, 0, 0], [1, 1, 1], [1, 1, 0]]
    values = [[1, 0, 0], [101, 101, 101], [201, 201, 0]]
    same(step.observation["all"], {"observation": values, "mask": real})
    same((step.action_mask["all"], step.reward["all"]), (real, [0, 2, 1]))
    jf.testing.check_env(env, num_steps=3)

    env = Team(MIXED, actions=[jf.Box(1, 2, size) for size in sizes]).pipe(jf.PadAgents())
    steps = play(env, dict.fromkeys(MIXED, np.ones((1, 3))))
    same(steps.reward, {"red_0": [1], "blue_0": [3], "red_1": [2]})
    same(steps.action_mask["red_1"], [[1, 1, 0]])


def test_the_dead_are_silent_until_the_reset():
    env = Team(MIXED, length=4, deaths={"blue_0": 2}).pipe(jf.AutoReset(), jf.ZeroDeadAgents())
    steps = play(env, {agent: [1] * 5 for agent in MIXED})
    same(steps.observation["blue_0"][:, 0], [101, 0, 0, 100, 101])
    same(steps.reward["blue_0"], [1, 1, 0, 0, 1])
    same(
        (steps.final_observation["blue_0"][3], steps.final_observation["red_0"][3]),
        ([0, 0], [4, 4]),
    )


def test_the_dead_are_silent_one_step_before_supersuits():
    class Dying(Peer):
        def step(self, actions):
            self.t += 1
            seen = {a: np.full(2, 100 * MIXED.index(a) + self.t, np.uint8) for a in self.agents}
            dies = {a: a == "blue_0" and self.t == 2 for a in self.agents}
            self.agents = [a for a in self.agents if not dies[a]]
            return seen, actions, dies, dict.fromkeys(dies, False), {a: {} for a in dies}

    raw = Dying(dict.fromkeys(MIXED, np.zeros(2)))
    peer, raw.t = supersuit.black_death_v3(raw), 0
    peer.reset()
    theirs = [peer.step(dict.fromkeys(MIXED, 1)) for _ in range(4)]
    env = Team(MIXED, length=9, deaths={"blue_0": 2}).pipe(jf.ZeroDeadAgents())
    ours = play(env, {agent: [1] * 4 for agent in MIXED})
    for agent in MIXED:
        same(ours.reward[agent], [step[1][agent] for step in theirs])
        differs = ours.observation[agent][:, 0] != [step[0][agent][0] for step in theirs]
        same(differs, [0, agent == "blue_0", 0, 0])


@pytest.mark.parametrize(
    ("order", "values", "flags"),
    [
        ("agent_major", [0, 3, 1, 4, 2, 5], [1, 0] * 3),
        ("env_major", [0, 1, 2, 3, 4, 5], [1, 1, 1, 0, 0, 0]),
    ],
)
def test_actors(order, values, flags):
    x = np.arange(6).reshape(2, 3)
    flat = jf.to_actors({"x": x, "done": [True, False]}, 3, order=order)
    same(flat, {"x": values, "done": flags})
    same(jf.from_actors(flat["x"], 3, order=order), x)
    world = jf.to_actors(x, 3, order=order, per_env=True)
    same(jf.from_actors(world, 3, order=order, per_env=True), x)
    with pytest.raises(ValueError, match="per_env=True"):
        jf.to_actors(x, 2)


def out_for_a_while(timestep, t, action):
    flags = {"a_0": (t == 2) | (t == 3) | timestep.done, "a_1": timestep.done}
    return timestep._replace(info={"agent_done": flags})


def paid(key, timestep, _):
    return {"a_0": 1.0, "a_1": 1.0}


def test_an_agent_may_come_back():
    env = Team(["a_0", "a_1"], length=5).pipe(jf.Rewrite(out_for_a_while), jf.ZeroDeadAgents())
    steps = roll(env.pipe(jf.AutoReset()), 5, policy=paid)[1]
    same(steps.next_observation["a_0"][:, 0], [1, 0, 0, 4, 5])
    same(steps.reward["a_0"], [1, 1, 0, 1, 1])


@pytest.mark.parametrize("length", [1, 3])
def test_the_dead_are_silent_alike_before_and_after_a_trial(length):
    team, zero = Team(["a_0", "a_1"], length=length, deaths={"a_0": 2}), jf.ZeroDeadAgents()
    before, after = (
        roll(team.pipe(*order, jf.AutoReset()), 8, policy=paid)[1]
        for order in ([zero, jf.Trial(2)], [jf.Trial(2), zero])
    )
    same(after._replace(info=None), before._replace(info=None))


@pytest.mark.parametrize("beneath", [[odd.Join(2)], [jf.Trial(2), jf.FrameSkip(2)]], ids=repr)
def test_the_dead_cannot_be_told_where_a_start_is_hidden(beneath):
    with pytest.raises(ValueError, match=r"cannot see where .*\(2\) starts an episode"):
        Team(["a_0", "a_1"]).pipe(*beneath, jf.ZeroDeadAgents())


@pytest.mark.parametrize("order", ["agent_major", "env_major"])
def test_actors_of_a_whole_trajectory(order):
    """All axes are as long, so that no shape tells time from envs."""
    x = jnp.arange(54).reshape(3, 3, 3, 2)
    tree = {"x": x, "flag": x[..., 0, 0] % 4 == 0}
    for per_env in (False, True):
        flat = jf.to_actors(tree, 3, 1, order=order, per_env=per_env)
        same(
            flat, jax.vmap(partial(jf.to_actors, num_agents=3, order=order, per_env=per_env))(tree)
        )
        same(jf.from_actors(flat["x"], 3, 1, order=order, per_env=per_env), x)
    with pytest.raises(ValueError, match="axis=-1 is out of range"):
        jf.to_actors(x, 3, -1)
    with pytest.raises(ValueError, match=r"shape \(3,\), not .* from axis=1 on"):
        jf.to_actors(jnp.zeros(3), 3, 1)
    env = Team(["a_0", "a_1", "a_2"]).pipe(jf.GroupAgents(), jf.FrameStack(2)).vectorize(3)
    with pytest.raises(TypeError, match=r"tree.observation is compact"):
        jf.to_actors(jf.rollout(env, None, KEY, 3, compact=True)[1], 3, 1)


def test_one_value_serves_the_rewards_of_all_agents():
    team = Team(["a_0", "b_0", "a_1"])
    for transforms in ([], [jf.GroupAgents()], [jf.GroupAgents({"all": team.agents})]):
        env = team.pipe(*transforms, jf.TimeLimit(2), jf.AutoReset()).vectorize(3)
        steps = jf.rollout(env, None, KEY, 3)[1]
        gae = partial(jf.advantages, steps, discount=0.5, trace_decay=0.9)
        central = jax.random.normal(KEY, (2, 3, 3))
        spread = [
            jax.tree.map(lambda r, x=x: jnp.broadcast_to(x.T, r.T.shape).T, steps.reward)
            for x in central
        ]
        same(gae(*central), gae(*spread))
    same(gae(*(x["all"] for x in spread)), gae(*spread))
    steps = jf.rollout(team.pipe(jf.GroupAgents()).vectorize(3), None, KEY, 3)[1]
    with pytest.raises(ValueError, match="Pass a value for each reward"):
        jf.advantages(steps, *jnp.zeros((2, 3, 3, 2)), discount=0.5, trace_decay=0.9)
