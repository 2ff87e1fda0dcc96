"""Bad input fails early, and the message has the argument, its value and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from jaxframes.base.optional import require
from tests.envs import KEY, Clock, Dice

COUNTS = [
    (jf.FrameStack, "num_frames"),
    (lambda n: jf.FrameStack(2, stride=n), "stride"),
    (jf.FrameSkip, "num_steps"),
    (lambda n: jf.FrameSkip((1, n)), "num_steps"),
    (lambda n: jf.FrameSkip(4, max_pool=n), "max_pool"),
    (jf.Interpolate, "num_steps"),
    (lambda n: jf.interpolate(0, 1, n), "num_steps"),
    (jf.ActionChunk, "num_steps"),
    (jf.NoopReset, "max_steps"),
    (lambda n: jf.future_window([1], [1], n), "num_steps"),
    (jf.TimeLimit, "num_steps"),
    (Clock().vectorize, "num_envs"),
    (lambda n: jf.rollout(Clock(), None, KEY, n), "num_steps"),
]


@pytest.mark.parametrize(("build", "name"), COUNTS)
def test_counts(build, name):
    for value in (0, -1, 2.5, True, "4", None):
        with pytest.raises(ValueError, match=rf"{name}={value!r} .* Pass an integer"):
            build(value)


@pytest.mark.parametrize(("build", "name"), [*COUNTS[:10], (jf.Delay, "num_steps")])
def test_the_stated_limit(build, name):
    with pytest.raises(ValueError, match=f"{name}=65537 is out of range"):
        build(65_537)


def seeing(dtype, shape=(2,)):
    return Clock(view=lambda t: jnp.full(shape, t, dtype))


def step(env, action):
    return jax.jit(env.step)(KEY, env.init(KEY)[0], action)


def second_frame(first, second):
    stack = jf.FrameStack(2)
    return jax.jit(stack.step)(stack.init(first)[0], second)


DISCRETE = Clock(action_spec=jf.Discrete(2))
PAIR = Clock(view=lambda t: {"a": t, "b": t})
CASES = {
    r"padding='edge' is unknown. Pass 'repeat'": lambda: jf.FrameStack(2, padding="edge"),
    r"padding=None is unknown": lambda: jf.Delay(2, None),
    r"axis=2 .* \(2,\). Pass an axis from -2 to 1": lambda: seeing(int).pipe(
        jf.FrameStack(2, axis=2)
    ),
    r"axis=0 .* A scalar has no axis": lambda: jf.FrameStack(2, concatenate=True).init(1.0),
    r"stride=40000 spans 80,001": lambda: jf.FrameStack(3, stride=40_000),
    r"padding=-1 .* uint8. Pass a value": lambda: seeing("uint8").pipe(
        jf.FrameStack(2, padding=-1)
    ),
    r"padding=0.5 .* int32": lambda: jf.FrameStack(2, padding=0.5).init(1),
    r"padding=nan .* int32": lambda: jf.Delay(1, np.nan).offline([1], [1]),
    r"padding=1000000.0 .* float16": lambda: seeing("float16").pipe(jf.FrameStack(2, padding=1e6)),
    r"padding=2 .* bool": lambda: seeing(bool).pipe(jf.Delay(2, 2)),
    r"action has shape \(3,\). Pass shape \(2,\)": lambda: step(Dice().pipe(), np.zeros(3)),
    r"\(3, 2\). Pass shape \(4, 2\), one for each of 4": lambda: step(
        Dice().vectorize(4), np.zeros((3, 2))
    ),
    r"action has dtype float32. Pass int32": lambda: step(DISCRETE.pipe(), np.float32(0.5)),
    r"action=0.5 does not fit the dtype int32": lambda: DISCRETE.pipe().step(
        KEY, DISCRETE.pipe().init(KEY)[0], 0.5
    ),
    r"action has the structure .* Pass float32\[2\]": lambda: step(Dice().pipe(), {"a": 1}),
    r"x has shape \(1,\). Pass shape \(2,\)": lambda: second_frame(np.zeros(2), np.zeros(1)),
    r"x has the structure": lambda: second_frame({"a": 1}, {"b": 1}),
    r"x has dtype float32, but the first value had uint8": lambda: second_frame(
        np.uint8(1), np.float32(1)
    ),
    r"first has shape \(2,\).* jax.vmap": lambda: jf.FrameStack(2).step(
        jf.FrameStack(2).init(1)[0], 1, [0, 1]
    ),
    r"interpolation='linear' .* discrete .* entries=": lambda: DISCRETE.pipe(
        jf.FrameSkip(2, interpolation="linear")
    ),
    r"interpolation='cubic' is unknown.*minimum_jerk": lambda: jf.FrameSkip(
        2, interpolation="cubic"
    ),
    r"initial_action=0 .* Pass interpolation=": lambda: jf.FrameSkip(2, initial_action=0),
    r"no entry 'score'.*'action', 'opening'": lambda: Clock().pipe(
        jf.FrameSkip(2, sum_info="score")
    ),
    r"use pipe\(FrameSkip\(2\), FrameStack\(2\), AutoReset\(\)\)": lambda: (
        Clock().pipe(jf.AutoReset(), jf.FrameStack(2)).pipe(jf.FrameSkip(2))
    ),
    r"use pipe\(AutoReset\(\), OnEntry": lambda: PAIR.pipe(
        jf.OnEntry("a", jf.Normalize()), jf.AutoReset()
    ),
    r"resets twice": lambda: Clock().pipe(jf.AutoReset(), jf.AutoReset()),
    r"not a transform. Pass instances": lambda: Clock().pipe(jf.AutoReset),
    r"not a StreamTransform": lambda: jf.OnAction(jf.ClipAction()),
    r"NormalizeReward\(discount\)": lambda: jf.OnReward(jf.Normalize()),
    r"float32\[2\], but the env takes float32\[\]": lambda: Clock().pipe(
        jf.OnAction(jf.FrameStack(2))
    ),
    r"mode='later' is unknown.*next_step": lambda: jf.AutoReset(mode="later"),
    r"'cartpole' is not a gymnax env.*\['CartPole-v1'": lambda: jf.from_gymnax("cartpole"),
    r"key=0, which is not one random key": lambda: Clock().pipe().init(0),
    r"key has shape \(2,\)": lambda: Clock().vectorize(2).init(jax.random.split(KEY)),
    r"already vectorized over 2": lambda: Clock().vectorize(2).vectorize(3),
    r"params\['length'\] has shape \(3,\). Pass \(2,\)": lambda: Clock().vectorize(
        2, params={"length": [1, 2, 3]}
    ),
    r"state has a leaf of shape \(3,\)": lambda: (
        Clock().vectorize(2).step(KEY, Clock().vectorize(3).init(KEY)[0], [0, 0])
    ),
    r"mask has shape \(\). Pass one flag per env": lambda: jf.reset_where(
        Clock().vectorize(2), KEY, None, None, True
    ),
    r"mask=\[0, 2\] is not made of flags": lambda: jf.reset_where(
        Clock().vectorize(2), KEY, None, None, [0, 2]
    ),
    r"probability=1.5 .* \[0, 1\]": lambda: jf.Sticky(1.5),
    r"probability=nan": lambda: jf.Sticky(np.nan),
    r"num_steps=-1 .* from 0": lambda: jf.Delay(-1),
    r"num_steps=\(3, 1\) is not a range": lambda: jf.Delay((3, 1)),
    r"RescaleAction .* unbounded": lambda: Clock(action_spec=jf.Box(shape=())).pipe(
        jf.RescaleAction()
    ),
    r"needs continuous actions": lambda: DISCRETE.pipe(jf.ClipAction()),
    r"three channels on axis=-1.*\(4, 4\)": lambda: seeing("uint8", (4, 4)).pipe(jf.Grayscale()),
    r"reaches row 5": lambda: seeing("uint8", (4, 4)).pipe(jf.Crop(2, 0, 3, 3)),
    r"no entry 'c'. Choose one of \['a', 'b'\]": lambda: PAIR.pipe(jf.OnEntry("c", jf.Delay(1))),
    r"Noise\(0.1\) needs floating-point.*Cast": lambda: seeing("uint8").pipe(jf.Noise(0.1)),
    r"low=2.0 is above high=1.0": lambda: jf.Clip(2, 1),
    r"first has shape \(2,\), but xs has shape \(3,\)": lambda: jf.FrameStack(2).offline(
        [1, 2, 3], [1, 0]
    ),
    r"time_axis=1 .* from -1 to 0": lambda: jf.FrameStack(2).offline([1, 2], [1, 0], time_axis=1),
    r"next_xs is": lambda: jf.FrameStack(2).offline_next([1, 2], [1, 0], [1]),
    r"is random, so it cannot run offline": lambda: jf.Chain(jf.Noise(1)).offline([1.0], [1]),
    r"jf.freeze": lambda: jf.Chain(jf.Normalize()).offline([1.0], [1]),
    r"record='rewards' is unknown": lambda: jf.rollout(Clock(), None, KEY, 1, record=["rewards"]),
    r"Adapt it first": lambda: jf.rollout("CartPole-v1", None, KEY, 1),
    r"Run: pip install something": lambda: require("not_installed.envs", "something"),
}


@pytest.mark.parametrize("message", CASES)
def test_message(message):
    with pytest.raises((ValueError, TypeError, ImportError), match=message):
        CASES[message]()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("reset", "init"), ("observation_space", "observation_spec"), ("action_space", "action_spec")],
)
def test_another_librarys_name_leads_to_ours(theirs, ours):
    for env in Clock(), Clock().vectorize(2):
        with pytest.raises(AttributeError, match=rf"has no {theirs}\. Use .*env\.{ours}"):
            getattr(env, theirs)
    assert getattr(Clock()._replace(**{theirs: 7}), theirs) == 7
