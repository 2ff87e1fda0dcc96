"""Gymnasium's and SuperSuit's wrappers, run live beside ours."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
import supersuit
from gymnasium import spaces, wrappers

import jaxframes as jf
from tests.envs import KEY, play, same

RNG = np.random.default_rng(0)
VECTORS = RNG.uniform(-4, 4, (13, 3)).astype(np.float32)
RAMP = np.add.outer(np.arange(12) * 9, np.arange(16) * 6)
IMAGES = (RAMP[..., None] + RNG.integers(0, 50, (13, 1, 1, 3))).astype(np.uint8)
ACTIONS = RNG.uniform(-3, 3, (12, 2)).astype(np.float32)


def bounds(frames):
    return (0, 255) if frames.dtype == np.uint8 else (-4, 4)


class Theirs(gymnasium.Env):
    """Shows the frames in turn, and pays for its action."""

    action_space = spaces.Box(-2, 2, (2,), np.float32)

    def __init__(self, frames):
        self.frames = frames
        self.observation_space = spaces.Box(*bounds(frames), frames.shape[1:], frames.dtype)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.frames[0], {}

    def step(self, action):
        self.t += 1
        return self.frames[self.t], float(action[0] + 2 * action[1]), self.t == 12, False, {}


class Ours(jf.Env):
    action_spec = jf.Box(-2, 2, (2,))

    def __init__(self, frames):
        self.frames = frames
        self.observation_spec = jf.Box(*bounds(frames), frames.shape[1:], frames.dtype)

    def init(self, key):
        return 0, jf.TimeStep.start(self.frames[0])

    def step(self, key, t, action):
        reward = action[0] + 2 * action[1]
        return t + 1, jf.TimeStep.transition(jnp.asarray(self.frames)[t + 1], reward, t == 11)


def both(frames, wrap, transform):
    """Each side's observations and rewards over one episode."""
    peer, env = wrap(Theirs(frames)), Ours(frames).pipe(transform)
    state, step = env.init(KEY)
    theirs, ours = [(peer.reset()[0], 0.0, False, False)], [step]
    for action in ACTIONS:
        theirs.append(peer.step(action)[:4])
        state, step = env.step(KEY, state, action)
        ours.append(step)
        if step.done:
            break
    ours = [(x.observation, x.reward, x.terminated, x.truncated) for x in ours]
    return [tuple(map(np.array, zip(*rows, strict=True))) for rows in (ours, theirs)]


def double(x):
    return 2 * x


EXACT = [
    (lambda e: wrappers.DelayObservation(e, 2), jf.Delay(2, padding="zeros")),
    (lambda e: supersuit.delay_observations_v0(e, 2), jf.Delay(2, padding="zeros")),
    (lambda e: wrappers.TimeLimit(e, 5), jf.TimeLimit(5)),
    (lambda e: supersuit.frame_skip_v0(e, 5), jf.FrameSkip(5)),
    (lambda e: wrappers.MaxAndSkipObservation(e, 4), jf.FrameSkip(4, max_pool=2)),
    (wrappers.ClipAction, jf.ClipAction()),
    (supersuit.clip_actions_v0, jf.ClipAction()),
    (lambda e: wrappers.RescaleAction(e, np.float32(-3), np.float32(5)), jf.RescaleAction(-3, 5)),
    (lambda e: wrappers.ClipReward(e, -1, 2), jf.OnReward(jf.Clip(-1, 2))),
    (lambda e: supersuit.clip_reward_v0(e, -1, 2), jf.OnReward(jf.Clip(-1, 2))),
    (lambda e: wrappers.TransformReward(e, double), jf.OnReward(jf.Scale(2))),
    (lambda e: wrappers.TransformAction(e, double, None), jf.OnAction(jf.Map(double))),
    (lambda e: wrappers.TransformObservation(e, double, None), jf.Map(double)),
    (lambda e: wrappers.RescaleObservation(e, np.float32(0), np.float32(1)), jf.Scale(1 / 8, 0.5)),
    (supersuit.normalize_obs_v0, jf.Scale(1 / 8, 0.5)),
    (lambda e: wrappers.DtypeObservation(e, np.int32), jf.Cast(np.int32)),
    (lambda e: supersuit.dtype_v0(e, np.float16), jf.Cast(np.float16)),
]


@pytest.mark.parametrize(("wrap", "transform"), EXACT)
def test_on_vectors(wrap, transform):
    same(*both(VECTORS, wrap, transform), 1e-5)


@pytest.mark.parametrize(
    ("wrap", "transform", "levels"),
    [
        (wrappers.FlattenObservation, jf.Flatten(), 0),
        (supersuit.flatten_v0, jf.Flatten(), 0),
        # They round down, and we round to the nearest.
        (wrappers.GrayscaleObservation, jf.Grayscale(), 1),
        (supersuit.color_reduction_v0, jf.Grayscale(weights=(0.299, 0.587, 0.114)), 1),
        # OpenCV averages over a box and jax.image over a triangle, which differs at the border.
        (lambda e: wrappers.ResizeObservation(e, (6, 8)), jf.Resize((6, 8)), 4),
        (lambda e: supersuit.resize_v1(e, 32, 24, False), jf.Resize((24, 32), method="nearest"), 0),
    ],
)
def test_on_images(wrap, transform, levels):
    ours, theirs = (side[0] for side in both(IMAGES, wrap, transform))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert np.abs(ours.astype(int) - theirs).max() <= levels


def test_normalizers_agree_once_gymnasiums_prior_has_faded():
    ours, theirs = both(VECTORS, wrappers.NormalizeObservation, jf.Normalize())
    same(ours[0][3:], theirs[0][3:], 1e-3)
    # Gymnasium drops the running return on the terminating step, so leave that one out.
    ours, theirs = both(
        VECTORS, lambda e: wrappers.NormalizeReward(e, 0.9), jf.NormalizeReward(0.9)
    )
    same(ours[1][3:-1], theirs[1][3:-1], 1e-3)


def test_the_running_return_restarts_with_us_and_not_with_gymnasium():
    peer = wrappers.NormalizeReward(wrappers.TimeLimit(Theirs(VECTORS), 1), 0.9)
    peer.reset()
    assert peer.step(ACTIONS[0])[3]
    peer.reset()
    assert peer.discounted_reward != 0
    env = Ours(VECTORS).pipe(jf.TimeLimit(1), jf.AutoReset(), jf.NormalizeReward(0.9))
    state, _ = env.step(KEY, env.init(KEY)[0], ACTIONS[0])
    assert state.transforms[-1].discounted_return == 0


def test_after_an_early_end_we_pool_the_last_frames_and_gymnasium_stale_ones():
    ours, theirs = both(
        VECTORS, lambda e: wrappers.MaxAndSkipObservation(e, 5), jf.FrameSkip(5, max_pool=2)
    )
    same((ours[0][-1], theirs[0][-1]), (VECTORS[11:13].max(0), VECTORS[9:11].max(0)))


def test_episode_statistics():
    peer = wrappers.RecordEpisodeStatistics(Theirs(VECTORS))
    peer.reset()
    theirs = [peer.step(action)[4] for action in ACTIONS][-1]["episode"]
    ours = play(Ours(VECTORS).pipe(jf.EpisodeStats()), ACTIONS).info
    same((ours["episode_return"][-1], ours["episode_length"][-1]), (theirs["r"], theirs["l"]), 1e-5)


def test_sticky_actions_stick_as_often_as_the_peers():
    env = Ours(VECTORS).pipe(jf.OnAction(jf.Sticky(0.4))).vectorize(200)
    state, ours = env.init(KEY)[0], []
    for t, action in enumerate(ACTIONS):
        state, step = env.step(jnp.uint32([0, t]), state, np.tile(action, (200, 1)))
        ours.append(step.reward)
    for peer in (
        wrappers.StickyAction(Theirs(VECTORS), 0.4),
        supersuit.sticky_actions_v0(Theirs(VECTORS), 0.4),
    ):
        theirs = []
        for seed in range(200):
            peer.unwrapped.np_random = np.random.default_rng(seed)
            peer.reset(seed=seed)
            theirs.append([peer.step(action)[1] for action in ACTIONS])
        rates = [np.mean(np.diff(x, axis=0) == 0) for x in (np.array(ours), np.transpose(theirs))]
        assert abs(rates[0] - rates[1]) < 0.04


class Console(Theirs):
    """`Theirs`, with the few emulator calls that `AtariPreprocessing` makes."""

    action_space = spaces.Discrete(1)
    _frameskip = 1
    ale = property(lambda self: self)

    def get_action_meanings(self):
        return ["NOOP"]

    def lives(self):
        return 1

    def getScreenGrayscale(self, out):
        out[:] = np.rint(self.frames[self.t] @ [0.2989, 0.587, 0.114])

    def step(self, action):
        return super().step([1, 0])


def test_atari_preprocessing():
    frames = RNG.integers(0, 256, IMAGES.shape, np.uint8)
    peer = wrappers.AtariPreprocessing(Console(frames), 0, 3, screen_size=(8, 6))
    peer = wrappers.FrameStackObservation(peer, 2)
    peer.reset()
    stacks, rewards = map(np.array, zip(*(peer.step(0)[:2] for _ in range(3)), strict=True))
    parts = jf.atari_preprocessing(max_noops=0, skip=3, size=(6, 8), num_frames=2)
    ours = play(Ours(frames).pipe(parts), [[1, 0]] * 3)
    same(ours.reward, rewards)
    assert ours.observation.shape == stacks.shape
    assert np.abs(ours.observation.astype(int) - stacks).max() <= 1


@pytest.mark.parametrize(
    ("most", "ours", "theirs"), [(4, range(1, 5), range(1, 5)), (12, range(1, 12), range(12))]
)
def test_idle_starts_stop_short_of_an_ending_where_gymnasium_starts_again(most, ours, theirs):
    console = Console(IMAGES)
    console.np_random = np.random.default_rng(0)
    peer, times = wrappers.AtariPreprocessing(console, most), set()
    for _ in range(200):
        peer.reset()
        times.add(console.t)
    state, _ = Ours(IMAGES).pipe(jf.NoopReset(most)).vectorize(200).init(KEY)
    assert (set(state.env.tolist()), times) == (set(ours), set(theirs))
