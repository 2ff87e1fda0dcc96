"""Random pipes of agents, dicts, ranges, sticky actions and chunks, against a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxframes as jf
from tests import reference_team as plain
from tests.envs import KEY, same
from tests.sweeps import examples

NUM_STEPS, LENGTHS = 14, [1, 2, 5, 9]
SEEN = {"x": jf.Box(shape=(2,)), "t": jf.Box()}


class Movers(jf.Env):
    agents = plain.AGENTS
    observation_spec = dict.fromkeys(agents, SEEN)
    action_spec = dict.fromkeys(agents, jf.Box(0, 1e6))
    leaf_fields = ("params",)

    def __init__(self):
        self.params = {"start": 0.0, "length": 1.0}

    def shown(self, t, moved):
        return {
            agent: {"x": jnp.stack([self.params["start"] + i + moved[i], -moved[i]]), "t": t}
            for i, agent in enumerate(self.agents)
        }

    def init(self, key):
        state, rewards = (jnp.zeros(()), jnp.zeros(3)), dict.fromkeys(self.agents, 0.0)
        return state, jf.TimeStep.start(self.shown(*state), reward=rewards)

    def step(self, key, state, action):
        state = state[0] + 1, state[1] + jnp.stack([action[agent] for agent in self.agents])
        ends = state[0] >= self.params["length"]
        return state, jf.TimeStep.transition(self.shown(*state), action, truncated=ends)


def run(env, actions):
    """Each step's timestep and the delays in force after it, and draws from a replay of them."""
    replay = jf.Replay(env, 10 * len(LENGTHS), min_episode_length=1)

    def delays(state):
        drawn = state.transforms[2]
        return jnp.stack([drawn[agent].delay for agent in plain.AGENTS], -1)

    def step(carry, inputs):
        state, timestep = env.step(inputs[0], carry[0], inputs[1])
        return (state, replay.add(carry[1], inputs[1], timestep)), (timestep, delays(state))

    state, start = env.init(KEY)
    inputs = jax.random.split(KEY, NUM_STEPS), actions
    (_, buffer), steps = jax.lax.scan(step, (state, replay.init(start)), inputs)
    return delays(state), *steps, replay.sample(buffer, KEY, 60)


def at(tree, *index):
    return jax.tree.map(lambda x: x[index], tree)


@pytest.mark.third_party
@pytest.mark.slow
@pytest.mark.parametrize("loop", ["chunk", "range"])
@examples(4)
@given(
    longest=st.integers(2, 3),
    probability=st.sampled_from([0.5, 1.0, 0.0]),
    delay=st.sampled_from([(0, 2), (1, 1), (1, 3)]),
    depth=st.sampled_from([3, 1, 2]),
    strategy=st.sampled_from(["masked", "lazy"]),
)
def test_random_teams_agree_with_a_python_loop(loop, longest, probability, delay, depth, strategy):
    chunks = loop == "chunk"
    env = Movers().pipe(
        jf.OnAction(jf.Sticky(probability)),
        jf.ActionChunk(longest, substeps=True)
        if chunks
        else jf.FrameSkip((1, longest), substeps=True),
        jf.Delay(delay),
        jf.AutoReset(strategy=strategy),
        jf.GroupAgents(),
        jf.FrameStack(depth),
    )
    starts = 1000.0 * np.arange(len(LENGTHS))
    env = env.vectorize(len(LENGTHS), params={"start": starts, "length": np.float32(LENGTHS)})
    # All differ, so a reward tells whether its action stuck, and an action names its transition.
    shape = NUM_STEPS, len(LENGTHS), 3, longest if chunks else 1
    chosen = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    given_actions = chosen if chunks else chosen[..., 0]
    actions = {group: given_actions[:, :, members] for group, members in plain.GROUPS.items()}
    first_delays, steps, delays, batch = jax.device_get(jax.jit(run)(env, actions))
    assert set(np.unique(delays)) <= set(range(delay[0], delay[1] + 1))

    transitions = {}
    for i, length in enumerate(LENGTHS):
        episode = plain.Episode(starts[i], length, first_delays[i], depth)
        for t in range(NUM_STEPS):
            step, before = at(steps, t, i), episode.observation
            inner = step.info["substeps"]
            paid = np.stack(
                [inner.reward[g][:, k] for g, k in (("red", 0), ("blue", 0), ("red", 1))]
            )
            offered = np.broadcast_to(chosen[t, i], (3, longest)).T
            sticks = offered != paid.T if probability == 0.5 else [probability] * longest
            ran = episode.step(offered if chunks else offered[: inner.valid.sum()], sticks)
            reward, final = plain.grouped(ran.sum(0)), episode.observation
            ends = episode.t == length
            if ends:
                episode = plain.Episode(starts[i], length, delays[t, i], depth)
            same(
                (step.observation, step.final_observation, step.reward, step.first, step.truncated),
                (episode.observation, final, reward, ends, ends),
            )
            assert step.info["num_substeps"] == len(ran)
            transitions[chosen[t, i, 1, 0]] = before, reward, final

    assert batch.valid.all()
    for n, action in enumerate(batch.action["blue"]):
        drawn = at((batch.observation, batch.reward, batch.next_observation), n)
        same(drawn, transitions[action.flat[0]])
