"""A user's own transforms, written from the manual, get all that built-in ones get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, Team, play, roll, same
from tests.replay.test_replay import fill, happened


class Motion(jf.Window):
    """The present value, and its change over each of some spans of time."""

    def __init__(self, *spans, padding="repeat"):
        self.lags, self.padding = (0, *spans), padding

    def combine(self, window):
        return jnp.concatenate([window[:1], window[:1] - window[1:]])

    def newest(self, output):
        return output[0]


class ToUnitRange(jf.Normalizer):
    """Maps the smallest and the largest value so far to 0 and 1."""

    def empty(self, shape, dtype):
        return {"low": jnp.full(shape, jnp.inf), "high": jnp.full(shape, -jnp.inf)}

    def update(self, seen, samples, pool):
        low = jnp.minimum(seen["low"], -pool.max(-samples))
        return {"low": low, "high": jnp.maximum(seen["high"], pool.max(samples))}

    def apply(self, seen, x):
        return (x - seen["low"]) / jnp.maximum(seen["high"] - seen["low"], 1e-3)


class Push(jf.Transform):
    """Moves the backend's state on by `size` at every second step of an episode."""

    def __init__(self, size):
        self.size = size

    def init(self, env, key):
        inner, timestep = env.init(key)
        return (inner, 0), timestep

    def step(self, env, key, state, action):
        inner, count = state
        pushed = env.backend_state(inner) + jnp.where(count % 2 == 1, self.size, 0)
        inner, timestep = env.step(key, env.with_backend_state(inner, pushed), action)
        return (inner, jnp.where(timestep.first, 0, count + 1)), timestep


class Double(jf.StreamTransform):
    def init(self, x, *, key=None):
        return None, 2 * x

    def step(self, state, x, first=False, *, key=None):
        return None, 2 * x


class ActionCost(jf.StepTransform):
    def on_timestep(self, env, state, timestep, action, key):
        cost = jnp.where(timestep.valid, jnp.sum(action**2), 0.0)
        return state, timestep._replace(reward=timestep.reward - cost)


class DoubledStack(jf.FrameStack):
    def init(self, x, *, key=None):
        return super().init(2 * x)

    def step(self, state, x, first=False, *, key=None):
        return super().step(state, 2 * x, first)

    def output_spec(self, spec):
        return jf.StreamTransform.output_spec(self, spec)


def frozen():
    state, _ = Dice((2,)).pipe(ToUnitRange()).vectorize(9).init(KEY)
    return jf.freeze(ToUnitRange(), jf.get_statistics(state))


@pytest.mark.parametrize(
    "transform", [Motion(1, 3), ToUnitRange(), Push(2), ActionCost()], ids=repr
)
@pytest.mark.slow
def test_they_keep_the_contract(transform):
    jf.testing.check_transform(transform, Clock(7))


def test_the_window():
    steps = play(Clock(4, lambda t: t**2).pipe(jf.AutoReset(), Motion(1, 2, padding=-1)), [0.0] * 4)
    same(steps.observation, [[1, 1, 2], [4, 3, 4], [9, 5, 8], [0, 1, 1]])
    same(steps.final_observation[-1], [16, 7, 12])


@pytest.mark.slow
def test_the_normalizer_pools_envs_and_members_and_freezes():
    env = Team(["a_0", "a_1"]).pipe(jf.GroupAgents(), jf.AutoReset(), ToUnitRange())
    (seen,) = jf.get_statistics(roll(env.vectorize(2), 4)[0])
    same(seen["a"], {"low": [0, 0], "high": [103, 103]})  # 103 is only ever a final observation.

    env = Clock().pipe(jf.AutoReset(), ToUnitRange()).vectorize(2, params={"length": [2, 5]})
    carry, steps = roll(env, 5)
    same(steps.next_observation[:, 0], [1, 1, 1 / 3, 2 / 4, 1 / 5], 1e-6)
    carry, steps = roll(jf.freeze(Clock().pipe(ToUnitRange()), jf.get_statistics(carry)), 7)
    same(steps.next_observation, np.arange(1, 8) / 5, 1e-6)
    same(jf.get_statistics(carry), ({"low": 0, "high": 5},))


def test_the_push():
    env = Clock(8).pipe(jf.EpisodeStats(), jf.AutoReset(), jf.FrameStack(2), Push(2))
    same(play(env, [0.0] * 6).final_observation[:, 1], [1, 4, 5, 8, 1, 4])


PIPES = {
    "window": lambda: [jf.AutoReset(), Motion(1, 3, padding=-1)],
    "normalizer": lambda: [jf.AutoReset(), ToUnitRange(), Motion(2)],
    "push and cost": lambda: [jf.AutoReset(), jf.FrameStack(3), Push(0.5), ActionCost()],
    "frozen after": lambda: [jf.AutoReset(), jf.Map(lambda x: x[0]), Motion(1), frozen()],
    "stateless after": lambda: [jf.AutoReset(), jf.FrameStack(3), Double()],
    "override": lambda: [jf.AutoReset(), DoubledStack(2)],
}
CHANGES_THE_STACK = ["frozen after", "stateless after"]


@pytest.mark.parametrize("name", PIPES)
@pytest.mark.slow
def test_compact_rollouts_and_checkpoints(name):
    env = Dice((2,)).pipe(*PIPES[name]()).vectorize(3)
    carry, _ = roll(env, 3)
    restored = jf.from_checkpoint(env, jf.to_checkpoint(env, carry), like=carry)
    full, compact = roll(env, 6, start=carry)[1], roll(env, 6, start=restored, compact=True)[1]
    same(compact.observation[:], full.observation, 1e-6)
    frame = {"frozen after": (), "override": (2, 2)}.get(name, (2,))
    assert compact.observation.frames.shape[2:] == frame


@pytest.mark.third_party
@pytest.mark.parametrize("name", PIPES)
@pytest.mark.slow
def test_replay(name):
    env = Dice((2,)).pipe(*PIPES[name]()).vectorize(3)
    options = {"discount": 0.5, "min_episode_length": 1}
    if name in CHANGES_THE_STACK:
        with pytest.warns(UserWarning, match="frames for each step instead of 1. Move"):
            replay = jf.Replay(env, 60, **options)
    elif name == "normalizer":
        with pytest.raises(ValueError, match="keep_raw=True"):
            jf.Replay(env, 60, **options)
        replay = jf.Replay(env, 60, allow_stale=True, **options)
    else:
        replay = jf.Replay(env, 60, **options)
    buffer, *history = fill(env, replay, 33)
    real, batch = happened(*history, 1, 0.5), jax.device_get(replay.sample(buffer, KEY, 200))
    expected = tuple(map(np.array, zip(*(real[a.tobytes()][1] for a in batch.action), strict=True)))
    same((batch.observation, batch.reward, batch.next_observation), expected[:3], 1e-6)
    if name not in (*CHANGES_THE_STACK, "override"):
        assert buffer.frames.shape[2:] == (2,)


@pytest.mark.parametrize("make", [lambda: Motion(1, 2), frozen, lambda: DoubledStack(2)])
@pytest.mark.slow
def test_offline(make):
    stream = make()
    raw, piped = (roll(Dice((2,)).pipe(jf.AutoReset(), *one), 12)[1] for one in ([], [stream]))
    assert raw.first[1:].any()
    same(stream.offline(raw.observation, raw.first), piped.observation, 1e-6)
    successors = stream.offline_next(raw.observation, raw.first, raw.next_observation)
    same(successors, piped.next_observation, 1e-6)


def test_an_override_reaches_the_final_observation():
    same(
        play(Clock(2).pipe(jf.AutoReset(), DoubledStack(2)), [0.0] * 2).final_observation[1], [2, 4]
    )

    class Halved(jf.Normalize):
        def step(self, state, x, first=False, *, key=None):
            state, y = super().step(state, x, first)
            return state, y / 2

    plain, halved = (Clock(2).pipe(jf.AutoReset(), one) for one in (jf.Normalize(), Halved()))
    same(
        *(play(env, [0.0] * 5).final_observation * k for env, k in ((plain, 1), (halved, 2))), 1e-5
    )


@pytest.mark.third_party
def test_a_window_that_cannot_be_read_back_warns_in_replay():
    class Reversed(jf.FrameStack):
        def combine(self, window):
            return window[::-1]

    with pytest.warns(UserWarning, match="3 frames for each step .* a `newest` method"):
        jf.Replay(Clock().pipe(Reversed(3)), 10)


def test_a_transform_that_hides_an_episodes_start_is_refused_after_a_stack():
    class Endless(jf.StepTransform):
        def on_timestep(self, env, state, timestep, action, key):
            return state, timestep._replace(first=timestep.first & timestep.truncated)

    with pytest.raises(ValueError, match=r"Endless\(\) comes after FrameStack"):
        roll(Clock().pipe(jf.AutoReset(), jf.FrameStack(2), Endless()), 2, compact=True)


def test_statistics_that_cannot_be_frozen_are_refused():
    own = type("Own", (Double,), {"stage": "statistics"})()
    for env in (own, Clock().pipe(own), Clock().pipe(jf.Chain(own))):
        with pytest.raises(ValueError, match="subclass of jf"):
            jf.freeze(env, ())


@pytest.mark.parametrize("lags", [(), (1, -1), (0.5,), 3])
def test_bad_lags_are_refused(lags):
    window = type("Mine", (jf.Window,), {"lags": lags, "combine": lambda self, x: x})()
    with pytest.raises(ValueError, match=r"Mine.lags is .* such as"):
        Clock().pipe(window)
