"""Every back end's way to compute a result gives the bits of the plain loop."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from jaxframes.streams import ring, slots
from tests import reference
from tests.envs import KEY, Cliff, Clock, play, roll, same
from tests.platforms import PLATFORMS, as_on

pytestmark = pytest.mark.slow
STACK = {"axis": 0, "concatenate": False, "padding": "repeat", "stride": 1, "newest_first": False}
# Sizes on both sides of each threshold between two ways.
WINDOWS = {
    "one": ("FrameStack", STACK | {"num_frames": 1}),
    "few": ("FrameStack", STACK | {"num_frames": 4}),
    "interleaved": ("FrameStack", STACK | {"num_frames": 3, "axis": -1, "padding": "zeros"}),
    "joined": ("FrameStack", STACK | {"num_frames": 8, "axis": 1, "concatenate": True}),
    "deep": ("FrameStack", STACK | {"num_frames": 9, "axis": -1, "newest_first": True}),
    "sparse": ("FrameStack", STACK | {"num_frames": 3, "stride": 65, "padding": 3}),
    "short delay": ("Delay", {"num_steps": 2, "padding": "zeros"}),
    "long delay": ("Delay", {"num_steps": 11, "padding": "repeat"}),
}
LENGTHS, NUM_STEPS = [1, 2, 3, 5, 14, 140], 150


def awkward_frames():
    """Any arithmetic on these would show. Episodes leave them behind in stale slots."""
    frames = np.random.default_rng(0).normal(size=(141, 2, 3)).astype(np.float32)
    frames[1::3, 0] = np.nan, np.inf, -0.0
    frames[2::3, 1, 0] = np.uint32(0x7FC01234).view(np.float32)
    return frames


FRAMES = awkward_frames()


class PlainFrames:
    def __init__(self, length):
        self.length = length

    def reset(self, x=0):
        self.t = 0
        return FRAMES[0]

    def step(self, action):
        self.t += 1
        return FRAMES[self.t], 1, self.t >= self.length, False


def same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(*(np.frombuffer(x.tobytes(), np.uint8) for x in (a, b)))


def plain_run(name, length):
    kind, options = WINDOWS[name]
    plain = getattr(reference, kind)(PlainFrames(length), **options)
    return reference.run(plain, range(NUM_STEPS), "same_step")


def windows_pipe(names):
    windows = {name: getattr(jf, WINDOWS[name][0])(**WINDOWS[name][1]) for name in names}
    env = Clock(view=lambda t: {"raw": jnp.asarray(FRAMES)[t]}).pipe(
        jf.AutoReset(), *(jf.OnEntry("raw", window, out=name) for name, window in windows.items())
    )
    return env.vectorize(len(LENGTHS), params={"length": LENGTHS}), windows


@pytest.fixture(scope="module", params=PLATFORMS)
def platform(request):
    with as_on(request.param), mock.patch.object(slots, "MIN_PICTURE", FRAMES[0].size):
        yield request.param


@pytest.fixture(params=["ring", "queue"])
def buffers(request):
    """These frames are small enough for a queue, so the ring's ways must be asked for."""
    with mock.patch.object(ring, "MAX_SHIFTED", 0 if request.param == "ring" else ring.MAX_SHIFTED):
        jax.clear_caches()
        yield
    jax.clear_caches()


def test_windows_online_and_offline(platform, buffers):
    env, windows = windows_pipe(WINDOWS)
    end, steps = jax.device_get(roll(env, NUM_STEPS))
    raw = steps.observation["raw"], steps.first
    for (name, window), state in zip(windows.items(), end.state.transforms[1:], strict=True):
        online = steps.observation[name], steps.next_observation[name]
        for i, length in enumerate(LENGTHS):
            plain = plain_run(name, length)
            same_bits([x[:, i] for x in online], [plain["observation"], plain["next_observation"]])
        offline = window.offline(*raw), window.offline_next(*raw, steps.next_observation["raw"])
        same_bits(offline, online)

        # One state, whatever wrote it: a queue is oldest first, and a ring has t in slot t % size.
        history = getattr(state[0], "ring", state[0])
        inputs = np.concatenate([raw[0], end.timestep.observation["raw"][None]])
        size = history.frames.shape[1]
        if isinstance(history, ring.Queue):
            back = np.minimum(np.arange(size)[::-1], history.age[:, None])
            same_bits(history.frames, inputs[-1 - back, np.arange(len(LENGTHS))[:, None]])
            continue
        same(history.cursor, [NUM_STEPS % size] * len(LENGTHS))
        same_bits(history.frames, np.roll(inputs[-size:], NUM_STEPS + 1, axis=0).swapaxes(0, 1))


def test_compact_rollouts_of_narrow_and_wide_windows(platform, buffers):
    env, _ = windows_pipe(["few", "interleaved", "sparse"])
    start, _ = roll(env, 7, record=())
    compact = roll(env, NUM_STEPS - 7, start=start, compact=True)[1].observation
    for name, stacks in jax.jit(lambda compact: compact[:])(compact).items():
        if name != "raw":
            plain = [plain_run(name, length)["observation"][7:] for length in LENGTHS]
            same_bits(stacks, np.stack(plain, 1))


def test_a_short_delay_of_one_number(platform, buffers):
    xs, first = FRAMES[:12, 0, :].ravel(), np.arange(36) % 7 == 0
    delay = jf.Delay(2, padding="zeros")
    _, ys = jax.lax.scan(lambda state, x: delay.step(state, *x), delay.init(xs[0])[0], (xs, first))
    same_bits(ys, np.where(np.arange(36) % 7 < 2, 0, np.roll(xs, 2)))


def test_unrolled_loops_along_time(platform):
    env = Clock(5).pipe(jf.AutoReset(), jf.Smooth(0.5))
    _, steps = roll(env, 32)
    same(steps.observation, np.resize([0, 0.5, 1.25, 2.125, 3.0625], 32))
    same(jf.Smooth(0.5).offline(np.arange(32.0) % 5, steps.first), steps.observation)
    zeros, left = np.zeros(32), np.minimum(5 - np.arange(32) % 5, 32 - np.arange(32))
    same(jf.advantages(steps, zeros, zeros, discount=0.5, trace_decay=1), 2 - 2 * 0.5**left)


def test_noop_starts(platform):
    env = Clock(5).pipe(jf.NoopReset(6)).vectorize(200)
    assert set(np.asarray(env.init(KEY)[1].observation)) == {1, 2, 3, 4}


def test_draws_by_priority(platform):
    env = Clock(99).pipe(jf.AutoReset()).vectorize(3)
    replay, action = jf.Replay(env, 24, priority_exponent=1), np.zeros(3)
    state, timestep = env.init(KEY)
    buffer = replay.init(timestep)
    for _ in range(4):
        state, timestep = env.step(KEY, state, action)
        buffer = replay.add(buffer, action, timestep)
    batch = replay.sample(buffer, KEY, 3000)
    batch = replay.sample(replay.set_priorities(buffer, batch.index, batch.observation), KEY, 3000)
    assert np.abs(np.bincount(np.int32(batch.observation)) / 3000 - np.arange(4) / 6).max() < 0.03
    same(batch.probability, batch.observation / 18, 1e-6)


def test_future_windows(platform):
    first = np.arange(60) % 47 % 6 == 0
    ends = [next(u for u in range(t + 1, 61) if u == 60 or first[u]) for t in range(60)]
    for length in (4, 40):
        rows = [np.minimum(t + np.arange(length), end - 1) for t, end in enumerate(ends)]
        same_bits(jf.future_window(FRAMES[:60], first, length)[0], FRAMES[np.array(rows)])


def test_replay(platform):
    env, _ = windows_pipe(["few"])
    replay, action = jf.Replay(env, 60), np.zeros(len(LENGTHS))
    state, timestep = env.init(KEY)
    buffer = replay.init(timestep)
    for _ in range(12):
        state, timestep = env.step(KEY, state, action)
        buffer = replay.add(buffer, action, timestep)
    drawn = {x.tobytes() for x in np.asarray(replay.sample(buffer, KEY, 99).observation["few"])}
    assert len(drawn) > 5
    assert drawn <= {x.tobytes() for x in plain_run("few", 140)["observation"][:12]}


@pytest.mark.parametrize("name", ["few", "interleaved", "deep", "short delay"])
def test_a_gradient_counts_each_use_of_a_frame_and_ignores_stale_nans(platform, buffers, name):
    kind, options = WINDOWS[name]
    window, first = getattr(jf, kind)(**options), np.arange(20) == 6
    xs = np.where(np.arange(20) < 6, np.nan, 1).astype(np.float32)[:, None, None] * np.ones((2, 3))

    def total(xs):
        state, _ = window.init(xs[0])
        _, ys = jax.lax.scan(lambda state, x: window.step(state, *x), state, (xs, first))
        return jnp.sum(ys[6:] ** 2)

    plain = getattr(reference, kind)(None, **options, seen=[])
    used = np.ravel([plain.start(np.full((2, 3), t)) for t in range(6, 20)])
    expected = 2 * np.bincount(used, minlength=20) / 6 * (np.arange(20) >= 6)
    gradient = jax.jit(jax.vmap(jax.grad(total)))(np.float32([xs, xs]))
    same(gradient, np.broadcast_to(expected[:, None, None], (2, 20, 2, 3)))


@pytest.mark.parametrize(("skip", "pool"), [(4, 1), (7, 3), (10, 1)])
def test_skips(platform, skip, pool):
    options = {"interpolation": None, "max_pool": pool, "discount": 0.5}
    lengths = np.arange(1, 2 * skip + 2)
    env = Clock(view=lambda t: (7 * t + jnp.arange(3)) % 101).pipe(
        jf.FrameSkip(skip, **options), jf.AutoReset()
    )
    _, steps = roll(env.vectorize(len(lengths), params={"length": lengths}), 5)
    for i, length in enumerate(lengths):
        plain = reference.Walk(0, length, 1, (3,), np.int32)
        plain = reference.FrameSkip(plain, num_steps=skip, **options)
        expected = reference.run(plain, [0] * 5, "same_step")
        for field in ("observation", "next_observation", "first"):
            same_bits(np.asarray(getattr(steps, field))[:, i], expected[field])
        ran = np.asarray(steps.info["num_substeps"][:, i])
        same(steps.reward[:, i], 2 - 2 * 0.5**ran)
        assert ran[0] == min(length, skip)


def test_chunks_and_ramps_pick_each_substeps_action(platform):
    for length in (3, 9, 130):
        chunk = np.arange(length, dtype=np.float32)
        env = Clock(length - 1).pipe(jf.ActionChunk(length, substeps=True))
        ran = play(env, chunk[None]).info["substeps"].info["action"][0]
        same(ran, np.minimum(chunk, length - 2))
    skip = jf.FrameSkip(4, interpolation="linear", substeps=True)
    same(play(Clock().pipe(skip), [1, 5]).info["substeps"].info["action"][1], [2, 3, 4, 5])


def test_the_gradient_of_a_pooled_skip_is_that_of_the_plain_loop(platform):
    def plain(action, length):
        env = Cliff(length)
        state, steps = env.init(KEY)[0], []
        for _ in range(min(length, 6)):
            state, timestep = env.step(KEY, state, action)
            steps.append(timestep)
        return sum(x.reward for x in steps) + jnp.stack([x.observation for x in steps[-3:]]).max()

    def ours(action, length):
        env = Cliff(length).pipe(jf.FrameSkip(6, max_pool=3))
        timestep = env.step(KEY, env.init(KEY)[0], action)[1]
        return timestep.reward + timestep.observation

    lengths = range(1, 8)
    expected = [jax.grad(plain)(0.3, length) for length in lengths]
    same(jax.jit(jax.vmap(jax.grad(ours), (None, 0)))(0.3, jnp.array(lengths)), expected, 1e-4)
