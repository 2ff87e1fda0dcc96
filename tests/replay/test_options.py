"""Sequences, priorities, masks, agents and raw values, against a record of what happened."""

import collections
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxframes as jf
from tests.envs import KEY, same
from tests.sweeps import examples
from tests.test_own_transforms import Double, Motion, ToUnitRange

pytestmark = pytest.mark.third_party
AGENTS, NUM_ENVS, NUM_STEPS, LENGTH = ("a_0", "a_1"), 3, 83, 24
ONE_AGENT = {"pixels": jf.Box(0, 255, (2, 3), "uint8"), "speed": jf.Box(0, 1, (2,))}


class Squad(jf.Env):
    """Everything is a new draw: two agents' pixels and speeds, masks, deaths and both endings."""

    agents = AGENTS
    observation_spec = dict.fromkeys(AGENTS, ONE_AGENT)
    action_spec = dict.fromkeys(AGENTS, jf.Discrete(5))

    def init(self, key):
        step = self.step(key, None, None)[1]
        fields = {name: getattr(step, name) for name in ("reward", "action_mask", "info")}
        return None, jf.TimeStep.start(step.observation, **fields)

    def step(self, key, state, action):
        rows = dict(zip(AGENTS, (draws := jax.random.uniform(key, (3, 15))), strict=False))

        def each(fn):
            return jax.tree.map(fn, rows)

        terminated, truncated = draws[2, :2] < 0.12
        return None, jf.TimeStep.transition(
            each(
                lambda x: {"pixels": (256 * x[:6]).astype("uint8").reshape(2, 3), "speed": x[6:8]}
            ),
            each(lambda x: x[8]),
            terminated,
            truncated,
            action_mask=each(lambda x: x[9:14] < 0.5),
            info={"agent_done": each(lambda x: terminated | truncated | (x[14] < 0.1))},
        )


def on_each(grouped, entry, *streams):
    return [jf.OnEntry((name, entry), *streams) for name in (["a"] if grouped else AGENTS)]


ABOVE = {
    "stack": lambda _: [jf.FrameStack(3)],
    "bytes": lambda grouped: [
        jf.FrameStack(2, stride=2, padding=7),
        *on_each(grouped, "pixels", jf.MoveAxis(0, -1), jf.Scale(1 / 255)),
    ],
    "raw": lambda _: [
        jf.Normalize(keep_raw=True),
        jf.NormalizeReward(0.9, clip=1.0, keep_raw=True),
        jf.FrameStack(3, padding="zeros"),
    ],
    "raw stacks": lambda _: [jf.FrameStack(2), RawRange(), jf.Delay(1), Motion(1), Double()],
}


class RawRange(ToUnitRange):
    keep_raw = True


def record(env, replay, idle):
    """The env's state, the buffer, and for each step the timestep before it, its action and it."""

    def step(carry, t):
        state, before, buffer = carry
        key, idle_key = jax.random.split(jax.random.fold_in(KEY, t))
        action = jax.tree.map(
            lambda x: jax.random.randint(key, (NUM_ENVS, *x.shape), 0, 5), env.action_spec
        )
        if idle:
            steps, resets = jax.random.uniform(idle_key, (2, NUM_ENVS)) > jnp.array(
                [[0.15], [0.95]]
            )
            state, after = jf.step_where(env, key, state, before, action, steps)
            state, after = jf.reset_where(env, idle_key, state, after, resets)
        else:
            state, after = env.step(key, state, action)
        extras = {"t": jnp.full(NUM_ENVS, t), "env": jnp.arange(NUM_ENVS)}
        buffer = replay and replay.add(buffer, action, after, extras=extras)
        return (state, after, buffer), (before, action, after)

    def run():
        state, start = env.init(KEY)
        return jax.lax.scan(
            step, (state, start, replay and replay.init(start)), np.arange(NUM_STEPS)
        )

    (state, _, buffer), history = jax.jit(run)()
    return state, buffer, jax.device_get(history)


def at(tree, *index):
    return jax.tree.map(lambda x: x[index], tree)


def deaths(before, after):
    """Which agents are dead after each step, in a plain loop."""
    rows, dead = [], jax.tree.map(lambda x: np.zeros_like(x[0]), after.info["agent_done"])
    for t in range(NUM_STEPS):
        counts = after.terminated[t] | ~after.truncated[t]
        dead = jax.tree.map(
            lambda was, now, t=t, counts=counts: (
                (now[t].T & after.valid[t] & (counts | was.T & ~before.first[t])).T
            ),
            dead,
            after.info["agent_done"],
        )
        rows.append(dead)
    return jax.tree.map(lambda *x: np.stack(x), *rows)


def follows(names, weights):
    """Asserts by a chi-squared test that the draws are in proportion to their `weights`."""
    counts, weight = collections.Counter(names), dict(zip(names, weights, strict=True))
    expected = len(names) * np.array(list(weight.values())) / sum(weight.values())
    assert len(counts) > 10
    assert ((np.array([counts[x] for x in weight]) - expected) ** 2 / expected).sum() < 2 * len(
        counts
    )
    return set(counts), np.array(weights) / sum(weight.values())


def check(mode, above, grouped, idle, n_step, exponent, length):
    reset = jf.AutoReset(mode=mode, final_mask=True)
    env = Squad().pipe(*[jf.GroupAgents()] * grouped, reset, *ABOVE[above](grouped))
    env = env.vectorize(NUM_ENVS)
    options = {"action_masks": True, "agent_done": True, "priority_exponent": exponent}
    with warnings.catch_warnings(action="error", category=UserWarning):
        replay = jf.Replay(
            env,
            NUM_ENVS * LENGTH,
            n_step=n_step,
            discount=0.5,
            min_episode_length=1,
            extras={"t": 0, "env": 0},
            **options,
        )
    state, buffer, (before, actions, after) = record(env, replay, idle)
    if statistics := jf.get_statistics(state) or None:
        before, actions, after = record(jf.freeze(env, statistics), None, idle)[2]
    dead = deaths(before, after)

    def priority(t, env):
        return 1.0 + (7 * t + env) % 5

    def drawn(sample, *sizes):
        """A batch after each step that can be drawn has been given its priority."""
        batch = sample(buffer, KEY, 5000, *sizes, statistics=statistics)
        t, env = (np.asarray(batch.extras[x]).reshape(5000, -1)[:, 0] for x in ("t", "env"))
        if exponent is not None:
            updated = replay.set_priorities(buffer, batch.index, priority(t, env))
            batch = sample(updated, jax.random.key(1), 5000, *sizes, statistics=statistics)
            t, env = (np.asarray(batch.extras[x]).reshape(5000, -1)[:, 0] for x in ("t", "env"))
        names, chances = follows(
            list(zip(t, env, strict=True)), priority(t, env) ** (exponent or 0)
        )
        if exponent is not None:
            same(batch.probability / chances, np.ones(5000), 1e-5)
        assert after.valid[t, env].all() and t.min() >= NUM_STEPS - LENGTH
        inner = range(NUM_STEPS - LENGTH, NUM_STEPS - max(n_step + 4 * idle, length))
        assert names >= {(t, env) for t, env in np.argwhere(after.valid) if t in inner}
        return jax.device_get(batch), t, env

    batch, t, env = drawn(replay.sample)
    ends, runs = after.terminated | after.truncated | after.first, []
    for begin, one in zip(t, env, strict=True):
        times = begin + np.flatnonzero(after.valid[begin:, one])[:n_step]
        runs.append([x for x in times if not ends[begin:x, one].any()])
    last, count = np.array([(times[-1], len(times)) for times in runs]).T
    reward = jax.tree.map(
        lambda x: np.array(
            [0.5 ** np.arange(len(i)) @ x[i, e] for i, e in zip(runs, env, strict=True)]
        ),
        after.reward,
    )
    start, end = at(before, t, env), at(after, last, env)
    assert batch.valid.all() and end.valid.all()
    same(
        (batch.observation, batch.next_observation),
        (start.observation, end.final_observation),
        2e-6,
    )
    same((batch.action, batch.reward), (at(actions, t, env), reward), 1e-6)
    same(batch.discount, 0.5**count * ~end.terminated)
    same(batch.action_mask, start.action_mask)
    same(batch.next_action_mask, end.info["final_action_mask"])
    same(batch.agent_terminated, at(dead, last, env))
    same(batch.agent_done, jax.tree.map(np.logical_or, at(dead, last, env), end.info["agent_done"]))

    batch, t, env = drawn(replay.sample_sequences, length)
    t, env = t[:, None] + np.arange(length), env[:, None]
    start, end = at(before, t, env), at(after, t, env)
    assert isinstance(batch, jf.Trajectory) and batch.time_axis == 1
    same((batch.extras["t"], batch.action), (t, at(actions, t, env)))
    same((batch.observation, batch.reward), (start.observation, end.reward), 2e-6)
    same((batch.first, batch.action_mask), (start.first, start.action_mask))
    same(
        (batch.valid, batch.terminated, batch.truncated), (end.valid, end.terminated, end.truncated)
    )
    ours = batch.next_observation, batch.next_action_mask, batch.agent_terminated
    real = end.final_observation, end.info["final_action_mask"], at(dead, t, env)
    same(at(ours, end.valid), at(real, end.valid), 2e-6)
    if above in ("stack", "bytes", "raw"):
        frames = buffer.frames["a" if grouped else "a_0"]["pixels"]
        assert (frames.dtype, frames.shape[2:]) == ("uint8", (*[2] * grouped, 2, 3))


@pytest.mark.parametrize(
    "case",
    [
        ("same_step", "bytes", True, True, 2, None, 5),
        ("next_step", "raw", False, False, 3, 0.5, 4),
        pytest.param(("same_step", "raw stacks", True, True, 2, 1.0, 3), marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_draw_really_happened(case):
    check(*case)


@pytest.mark.slow
@examples(8)
@given(
    st.sampled_from(["same_step", "next_step"]),
    st.sampled_from(list(ABOVE)),
    st.booleans(),
    st.booleans(),
    st.integers(1, 3),
    st.sampled_from([0.7, None, 2.0]),
    st.integers(1, 8),
)
def test_random_options(mode, above, grouped, idle, n_step, exponent, length):
    check(mode, above, grouped, idle, n_step, exponent, length)
