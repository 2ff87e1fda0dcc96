"""On random pipes of odd transforms, each tool agrees with the rollout or names a layer."""

import collections
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests import odd_transforms as odd
from tests.envs import KEY, roll, same
from tests.test_own_transforms import Double, DoubledStack

NUM_STEPS = 24


def moved(xp, x, command):
    return 0.7 * x + xp.sin(x[::-1] + command)


class Track(jf.Env):
    """The same in every episode. `x` sums up all commands, and idle steps pay nothing."""

    observation_spec, action_spec = jf.Box(shape=(2,)), jf.Box(-2, 2, (2,))

    def __init__(self, length):
        self.length = length

    def init(self, key):
        x = jnp.array([0.3, -0.2])
        return {"t": 0, "x": x}, jf.TimeStep.start(x)

    def step(self, key, state, action):
        t, x = state["t"] + 1, moved(jnp, state["x"], action)
        reward = jnp.where((action == 0).all(), 0, t)
        return {"t": t, "x": x}, jf.TimeStep.transition(x, reward, False, t >= self.length)


STREAMS = [
    lambda: jf.FrameStack(2),
    lambda: jf.FrameStack(3, padding="zeros"),
    lambda: odd.MyDelay(1),
    lambda: odd.Negated(2),
    lambda: DoubledStack(2),
    lambda: jf.Scale(3.0, 0.5),
    lambda: jf.Smooth(0.5),
    Double,
]
ANYWHERE = [*STREAMS, odd.BlankStart, odd.Bias, odd.Calibrated, lambda: jf.OnAction(jf.Smooth(0.5))]
TIMING = [odd.with_critic, odd.with_critic, odd.Twice, lambda: jf.FrameSkip(2)]
STARTS = [lambda: odd.Join(2), lambda: odd.Join(3, wipes=True), odd.WarmUp, list]


def random_pipe(rng, mode):
    def some(makers, most):
        return [makers[i]() for i in rng.integers(len(makers), size=rng.integers(most + 1))]

    below = [*some(ANYWHERE, 2), *some(TIMING, 1), STARTS[rng.integers(len(STARTS))]()]
    below = [below[i] for i in rng.permutation(len(below))]
    above = [*some(ANYWHERE, 1), STREAMS[rng.integers(len(STREAMS))]()]
    listed = (x if isinstance(x, list) else [x] for x in (*below, jf.AutoReset(mode=mode), *above))
    return Track(int(rng.integers(3, 6))).pipe([one for group in listed for one in group])


def num_joined(pipe):
    return max(getattr(x, "count", getattr(x, "n", 1)) for x in pipe.transforms)


def policy(key, timestep, _):
    x = timestep.observation.ravel()
    return 0.1 + jnp.tanh(np.random.default_rng(0).normal(0, 0.3, (2, len(x))).astype("f") @ x)


def compact(pipe, steps):
    ours = roll(pipe, NUM_STEPS, policy=policy, compact=True)[1].observation
    same(jax.jit(lambda ours: ours[:])(ours), steps.observation, 1e-5)


def replay(pipe, steps):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Replay cannot read single frames")
        store = jf.Replay(pipe, NUM_STEPS + 1, min_episode_length=1, extras=0)

    def step(carry, t):
        state, timestep = pipe.step(KEY, carry[0], jnp.asarray(steps.action)[t])
        return (state, store.add(carry[1], jnp.zeros(2), timestep, extras=t)), None

    def drawn():
        state, start = pipe.init(KEY)
        buffer = jax.lax.scan(step, (state, store.init(start)), jnp.arange(NUM_STEPS))[0][1]
        return store.sample(buffer, KEY, 200)

    batch = jax.device_get(jax.jit(drawn)())
    assert set(batch.extras) == set(np.flatnonzero(steps.valid))
    for name in ("observation", "next_observation", "reward"):
        same(getattr(batch, name), getattr(steps, name)[batch.extras], 1e-4)


def offline_at(pipe, steps):
    """The streams at the pipe's end, on a record of what they were given."""
    depth = max(i for i, x in enumerate(pipe.transforms, 1) if isinstance(x, jf.Transform))
    before, stream = pipe.env.pipe(pipe.transforms[:depth]), jf.Chain(*pipe.transforms[depth:])

    def acting(key, timestep, t):
        return jf.PolicyOutput(jnp.asarray(steps.action)[t], policy_state=t + 1)

    raw, rows = roll(before, NUM_STEPS, policy=acting, policy_state=0)[1], np.arange(NUM_STEPS)
    same(jf.offline_at(stream, raw.observation, raw.first, rows), steps.observation, 1e-4)


def evaluate(pipe, steps):
    returns = np.diff(np.cumsum(steps.reward)[steps.done], prepend=0)
    scores = jax.jit(lambda: jf.evaluate(pipe, policy, KEY, len(returns)))()
    same(scores.episode_return, returns)
    joined = num_joined(pipe)
    same(scores.episode_length, [joined * pipe.env.length] * len(returns))


def controller(pipe, steps, folder):
    """In closed loop, each of the bare env's episodes ends in the state that training reached."""
    robot, bare = jf.Controller(pipe, policy), pipe.env
    jf.to_onnx(robot, folder / "robot.onnx")  # It raises unless the file agrees.
    joined = num_joined(pipe)
    start, state = jax.device_get(pipe.init(KEY)[0].env), robot.init(named(robot, np.zeros(2)))[0]
    trained = np.asarray(steps.env_state["x"])[steps.done]
    for end in trained[:2]:
        for episode in range(joined):
            x = start["x"]
            for t in range(start["t"], bare.length):
                state, command = robot.step(
                    state, named(robot, x), episode == 0 and t == start["t"]
                )
                x = moved(np, x, np.asarray(command))
        same(x, end, 1e-4)


def named(robot, x):
    return {"actor": x} if isinstance(robot.reading_spec, dict) else x


def followed(steps, observation, step):
    """`step(action)` gives an export's observation, reward and ending."""
    for t in range(NUM_STEPS):
        same(np.ravel(observation), steps.observation[t].ravel(), 1e-4)
        observation, reward, done = step(steps.action[t])
        same((np.ravel(reward), np.ravel(done)), ([steps.reward[t]], [steps.done[t]]))


def to_gymnax(pipe, steps):
    export = jf.to_gymnax(pipe, step_values=5, log_episodes=True)
    (observation, state), stepped, logged = export.reset(KEY), jax.jit(export.step), []

    def step(action):
        nonlocal state
        observation, state, reward, done, info = stepped(KEY, state, action)
        logged.extend([info["returned_episode_returns"]] * int(done))
        return observation, reward, done

    followed(steps, observation, step)
    same(np.array(logged), np.diff(np.cumsum(steps.reward)[steps.done], prepend=0))


def to_gymnasium(pipe, steps):
    export = jf.to_gymnasium(pipe.vectorize(1))

    def step(action):
        observation, reward, terminated, truncated, _ = export.step(action[None])
        return observation, reward, terminated | truncated

    followed(steps, export.reset(seed=0)[0], step)


def to_brax(pipe, steps):
    export = jf.to_brax(pipe)
    batch = export.wrap_env_fn(export)
    state, stepped = jax.jit(batch.reset)(jax.random.PRNGKey(0)[None]), jax.jit(batch.step)

    def step(action):
        nonlocal state
        state = stepped(state, action[None])
        return state.obs, state.reward, state.done

    followed(steps, state.obs, step)


def tally(seed, mode, num_pipes, folder):
    """How often each tool refused."""
    tools = {x.__name__: x for x in (compact, replay, offline_at, evaluate, to_gymnasium)}
    tools["controller"] = lambda *given: controller(*given, folder)
    tools |= {"to_gymnax": to_gymnax, "to_brax": to_brax} if mode == "same_step" else {}
    rng, refusals = np.random.default_rng(seed), collections.Counter()
    record = [*jf.Trajectory.leaf_fields]
    for _ in range(num_pipes):
        pipe = random_pipe(rng, mode)
        steps = jax.device_get(roll(pipe, NUM_STEPS, policy=policy, record=record)[1])
        assert steps.done.any()
        for name, tool in tools.items():
            try:
                tool(pipe, steps)
            except Exception as error:
                error.add_note(f"{name} on\n{pipe}")
                names_a_layer = any(repr(x) in str(error) for x in pipe.transforms)
                if not (isinstance(error, ValueError) and names_a_layer):
                    raise
                refusals[name] += 1
    return refusals


# Of 12 pipes. The other tools refuse none.
REFUSALS = {
    (9, "same_step"): {"compact": 4, "replay": 4, "offline_at": 3, "controller": 5},
    (10, "next_step"): {"compact": 1, "replay": 1, "offline_at": 5, "controller": 4},
}


@pytest.mark.integration
@pytest.mark.parametrize(("seed", "mode"), REFUSALS)
def test_each_tool_agrees_with_the_rollout_or_names_a_layer(seed, mode, tmp_path):
    assert tally(seed, mode, 12, tmp_path) == REFUSALS[seed, mode]


class PaidTrack(Track):
    def __init__(self):
        self.length, self.params = 3, {"pay": 1.0}

    def step(self, key, state, action):
        state, timestep = super().step(key, state, action)
        return state, timestep._replace(reward=self.params["pay"] * timestep.reward)


@pytest.mark.integration
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("case", ["stack first", "trial", "user's"])
def test_every_tool_serves_a_pipe_that_chooses_its_starts(case, mode, tmp_path):
    levels = jf.Levels({"pay": [2, 3, 5]}, advance=lambda key, level, _: (level + 1) % 3)
    start = jf.StartFrom(lambda key, state: state | {"x": -state["x"]}, observe=lambda s: s["x"])
    reset, stack = jf.AutoReset(mode=mode, strategy="lazy"), jf.FrameStack(2)
    tools = [compact, replay, to_gymnasium, lambda *given: controller(*given, tmp_path)]
    tools += [to_brax] * (mode == "same_step")
    if case != "user's":  # It adds to the rewards, and these report the env's own.
        tools += [evaluate, *[to_gymnax] * (mode == "same_step")]
    pipe = PaidTrack().pipe(
        {
            "stack first": [stack, start, levels, reset],
            "trial": [start, jf.Trial(2), levels, reset, stack],
            "user's": [odd.Seniority(), levels, jf.Trial(2), reset, stack],
        }[case]
    )
    record = [*jf.Trajectory.leaf_fields]
    steps = jax.device_get(roll(pipe, NUM_STEPS, policy=policy, record=record)[1])
    for tool in tools:
        tool(pipe, steps)
