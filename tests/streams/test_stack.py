import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import supersuit

import jaxframes as jf
from tests.envs import KEY, Clock, play, roll, same


def online(stream, xs, first=None):
    state, y = stream.init(xs[0])
    ys = [y]
    for t, x in enumerate(xs[1:], 1):
        state, y = stream.step(state, x, first=bool(first and first[t]))
        ys.append(y)
    return np.array(ys)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[5, 5, 5], [5, 5, 6]]),
        ({"padding": "zeros"}, [[0, 0, 5], [0, 5, 6]]),
        ({"padding": -1, "newest_first": True}, [[5, -1, -1], [6, 5, -1]]),
    ],
)
def test_padding(options, expected):
    same(online(jf.FrameStack(3, **options), [5, 6]), expected)


def test_size_one():
    same(jf.FrameStack(1).init([7, 8])[1], [[7, 8]])
    same(jf.FrameStack(1, concatenate=True).init([7, 8])[1], [7, 8])


def test_final_stack_is_the_old_episodes():
    frames = jnp.array([[[1, 2]], [[3, 4]]])
    env = Clock(1, lambda t: frames[t]).pipe(jf.AutoReset(), jf.FrameStack(2, concatenate=True))
    steps = play(env, [0.0])
    same(steps.final_observation[0], [[1, 2], [3, 4]])
    same(steps.observation[0], [[1, 2], [1, 2]])


def test_partial_reset_leaves_the_other_env_alone():
    stack = jf.FrameStack(3)
    state, _ = jax.vmap(stack.init)(jnp.array([1, 4]))
    for x in ([2, 5], [3, 6]):
        state, _ = jax.vmap(stack.step)(state, jnp.array(x))
    same(
        jax.vmap(stack.step)(state, jnp.array([9, 7]), jnp.array([1, 0]))[1], [[9, 9, 9], [5, 6, 7]]
    )


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ((jf.Flatten(), jf.FrameStack(2, concatenate=True)), [1, 10, 2, 20]),
        ((jf.FrameStack(2), jf.Flatten()), [1, 2, 10, 20]),
        ((jf.Flatten(), jf.FrameStack(2, concatenate=True, newest_first=True)), [2, 20, 1, 10]),
    ],
)
def test_history_order(parts, expected):
    same(jf.Chain(*parts).offline({"a": [1, 2], "b": [10, 20]}, [1, 0])[1], expected)


def test_offline_restarts_at_each_episode_and_masks_its_padding():
    stack, first = jf.FrameStack(3), [1, 0, 0, 1, 0]
    expected = [[1, 1, 1], [1, 1, 2], [1, 2, 3], [11, 11, 11], [11, 11, 12]]
    same(stack.offline([1, 2, 3, 11, 12], first), expected)
    same(stack.padding_mask(first), [[1, 1, 0], [1, 0, 0], [0, 0, 0], [1, 1, 0], [1, 0, 0]])


def test_each_leaf_keeps_its_dtype():
    frame = {"a": np.uint8([1]), "b": (np.True_, jnp.ones(2, jnp.bfloat16))}
    stack = jf.FrameStack(2, padding="zeros")
    _, y = stack.step(stack.init(frame)[0], frame)
    assert [leaf.dtype.name for leaf in jax.tree.leaves(y)] == ["uint8", "bool", "bfloat16"]


def test_spec_holds_the_padding():
    assert jf.FrameStack(2, padding=0).output_spec(jf.Box(1, 2, ())) == jf.Box(0, 2, (2,))
    assert jf.FrameStack(2).output_spec(jf.Discrete(3)) == jf.Discrete(3, (2,))
    assert jf.FrameStack(2, padding=-1).output_spec(jf.Discrete(3)) == jf.Box(-1, 2, (2,), "int32")


def test_the_largest_window_works():
    _, y = jf.FrameStack(65_536, padding=0).init(np.uint8(3))
    assert y.shape == (65_536,) and int(y.sum()) == int(y[-1]) == 3


@pytest.mark.third_party
@pytest.mark.parametrize(("name", "axis"), [("CartPole-v1", -1), ("Breakout-MinAtar", -3)])
@pytest.mark.parametrize("padding", ["repeat", "zeros", 7])
@pytest.mark.slow
def test_offline_equals_online_on_real_envs(name, axis, padding):
    env = jf.from_gymnax(name).pipe(jf.AutoReset()).vectorize(3)
    stacks = {
        str(a): jf.FrameStack(5, axis=a, concatenate=True, padding=padding) for a in {-1, axis}
    }
    env = env.pipe(jf.Map(lambda x: {"raw": x}))
    env = env.pipe(*(jf.OnEntry("raw", stack, out=name) for name, stack in stacks.items()))
    _, steps = roll(env, 100)
    assert steps.done.sum() > 5
    raw, raw_next = steps.observation["raw"], steps.next_observation["raw"]
    for name, stack in stacks.items():
        same(stack.offline(raw, steps.first), steps.observation[name])
        same(stack.offline_next(raw, steps.first, raw_next), steps.next_observation[name])


class Frames(gymnasium.Env):
    """Random frames, in episodes of 1 to 6 steps, which it also keeps."""

    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, shape):
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8, seed=0)
        self.frames, self.first, self.episodes = [], [], 0

    def show(self, first):
        self.frames.append(self.observation_space.sample())
        self.first.append(first)
        return self.frames[-1]

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.left = self.episodes % 6 + 1
        return self.show(True), {}

    def step(self, action):
        self.left -= 1
        return self.show(False), 0.0, self.left == 0, False, {}


def gymnasium_stack(padding):
    return lambda env: gymnasium.wrappers.FrameStackObservation(env, 4, padding_type=padding)


@pytest.mark.parametrize("shape", [(3,), (4, 5), (4, 5, 3)])
@pytest.mark.parametrize(
    ("wrap", "padding", "channels_last"),
    [
        (gymnasium_stack("reset"), "repeat", False),
        (gymnasium_stack("zero"), "zeros", False),
        (lambda env: supersuit.frame_stack_v1(env, 4), "zeros", True),
        (lambda env: supersuit.frame_stack_v2(env, 4), "repeat", True),
    ],
)
def test_peers_agree(shape, wrap, padding, channels_last):
    raw = Frames(shape)
    peer, theirs = wrap(raw), []
    for _ in range(7):
        theirs.append(np.array(peer.reset()[0]))
        while raw.left:
            theirs.append(np.array(peer.step(0)[0]))
    layout = {"axis": -1, "concatenate": len(shape) != 2} if channels_last else {}
    same(
        online(jf.FrameStack(4, padding=padding, **layout), raw.frames, raw.first), np.array(theirs)
    )


def test_delay_draws_one_lag_for_each_env_and_episode():
    env = Clock(8).pipe(jf.AutoReset(), jf.Delay((1, 3), padding=-1)).vectorize(60)
    finals = play(env, np.zeros((16, 60))).final_observation.reshape(2, 8, 60)
    lags = 8 - finals[:, -1]
    assert set(lags.ravel()) == {1, 2, 3} and np.any(lags[0] != lags[1])
    same(finals, np.maximum(np.arange(1, 9)[None, :, None] - lags[:, None], -1))
    with pytest.raises(ValueError, match="key=None"):
        jf.Delay((1, 3)).init(0.0)
    assert jf.Delay(range(1, 4)).init(1.0, key=KEY)[1] == 1
