"""Each stream and agent transform, on each dtype at its extremes, against NumPy in 64 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, fails_when_run, same

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
FLOATS = ["float16", "bfloat16", "float32"]
FIRST = np.array([True, False, False, False])


def extremes(dtype):
    """Four images `[4, 2, 3]` of the dtype's ends, their neighbours, and what float32 rounds."""
    if dtype == "bool":
        values = [False, True]
    elif dtype in FLOATS:
        ends = jnp.finfo(dtype)
        values = [ends.min, ends.max, ends.max, 0, 1, 1 + ends.eps, -3]
    else:
        ends = np.iinfo(dtype)
        values = [
            ends.min,
            ends.max,
            ends.max,
            ends.max - 1,
            ends.min + 1,
            min(2**24 + 1, ends.max),
        ]
    values = np.array(values, jnp.dtype(dtype))
    xs = values[np.random.default_rng(0).integers(len(values), size=(4, 4, 2, 3))]
    xs[0], xs[1] = values[1], values[0]  # The largest mean, and then the largest change.
    return xs


def earlier(xs, lag=1):
    return xs[np.maximum(np.arange(len(xs)) - lag, 0)]


def smoothed(xs, ys, limit=np.inf):
    before = np.concatenate([xs[:1], ys[:-1]])  # It goes on from its rounded output.
    return before + np.clip(0.75 * (xs - before), -limit, limit)


def halved_rows(xs, _):
    return np.einsum("tr...,rs->ts...", xs, np.array([[3, 0], [3, 1], [1, 3], [0, 3]]) / 7)


def standardized(xs, _):
    return (xs - 2.0**24) / 2


def gray(xs, _):
    return xs @ np.array([0.2125, 0.7154, 0.0721])


# Each stream, and its result from the inputs and its own outputs.
STREAMS = {
    "stack": (jf.FrameStack(2), lambda x, _: np.stack([earlier(x), x], 1)),
    "delay": (jf.Delay(1, "zeros"), lambda x, _: np.concatenate([0 * x[:1], x[:-1]])),
    "hold": (jf.Hold(2), lambda x, _: x[[0, 0, 2, 2]]),
    "sticky": (jf.Sticky(1.0), lambda x, _: x[[0] * 4]),
    "map": (jf.Map(jnp.flip), lambda x, _: x[:, ::-1, ::-1, ::-1]),
    "crop": (jf.Crop(1, 0, 2, 1), lambda x, _: x[:, 1:3, :1]),
    "move": (jf.MoveAxis(), lambda x, _: np.moveaxis(x, -1, 1)),
    "flatten": (jf.Flatten(), lambda x, _: x.reshape(4, -1)),
    "cast": (jf.Cast("float32"), lambda x, _: x),
    "clip": (jf.Clip(1, [2**24 + 1] * 3), lambda x, _: np.clip(x, 1, 2**24 + 1)),
    "shrink": (jf.Scale(2.0**-30), lambda x, _: x * 2.0**-30),
    "shift": (jf.Scale(1.0, -(2.0**24)), lambda x, _: x - 2.0**24),
    "nearest": (jf.Resize((2, 2), method="nearest"), lambda x, _: x[:, 1::2]),
    "area": (jf.Resize(1, method="area"), lambda x, _: x.mean((1, 2), keepdims=True)),
    "linear": (jf.Resize((2, 2)), halved_rows),
    "gray": (jf.Grayscale(), gray),
    "frozen": (
        jf.freeze(jf.Normalize(clip=None), (np.full((4, 2, 3), 2.0**24), 4.0)),
        standardized,
    ),
    "smooth": (jf.Smooth(0.75), smoothed),
    "limit": (jf.Smooth(0.75, max_change=1e5), lambda x, y: smoothed(x, y, 1e5)),
    "ramp": (jf.Interpolate(2), lambda x, _: np.stack([(earlier(x) + x) / 2, x], 1)),
    "noise": (jf.Noise(0.0), lambda x, _: x),
}
NEED_FLOATS = {"smooth", "limit", "ramp", "noise"}
# These add terms of either sign, so a float's rounding is that of the largest term.
SUMS = {"area", "linear", "gray", "smooth"}


def within_rounding(y, expected, scale=0):
    with np.errstate(over="ignore"):
        exact = y.astype(np.float64)
        if not jnp.issubdtype(y.dtype, jnp.floating):
            return (abs(exact - expected) <= 0.51).all()
        eps, rounded = float(jnp.finfo(y.dtype).eps), expected.astype(y.dtype).astype(np.float64)
        slack = eps * abs(expected) + 2.0**-22 * scale + float(jnp.finfo(y.dtype).tiny)
        return ((exact == rounded) | (abs(exact - expected) <= slack)).all()


def outputs(stream, xs):
    def step(state, inputs):
        return stream.step(state, *inputs, key=KEY)

    return jax.lax.scan(step, stream.init(xs[0], key=KEY)[0], (xs, FIRST))[1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_streams(dtype):
    xs = extremes(dtype)
    streams = {name: stream for name, (stream, _) in STREAMS.items()}
    for name in NEED_FLOATS if dtype not in FLOATS else ():
        with pytest.raises(ValueError, match="floating-point"):
            streams.pop(name).init(xs[0], key=KEY)
    # As arguments, so that their numbers are traced, as in a sweep.
    # Traced weights are float32, which is too coarse for the mean of 32-bit integers.
    fixed = {"gray": streams["gray"]}
    run = jax.jit(lambda given, xs: {name: outputs(x, xs) for name, x in (given | fixed).items()})
    exact, wrong = xs.astype(np.float64), []
    for name, y in jax.device_get(run(streams, xs)).items():
        expected = STREAMS[name][1](exact, y.astype(np.float64))
        spec = streams[name].output_spec(jf.Box(xs.min(), xs.max(), xs.shape[1:], xs.dtype))
        fits = (y.shape[1:], y.dtype) == (spec.shape, spec.dtype)
        fits &= ((spec.low <= y) & (y <= spec.high)).all()
        if not (fits and within_rounding(y, expected, abs(exact).max() * (name in SUMS))):
            wrong.append(name)
    assert wrong == []


class Pair(jf.Env):
    """Two agents, of which the second sees less and dies at once."""

    agents = ("a_0", "a_1")
    action_spec = dict.fromkeys(agents, jf.Discrete(2))

    def __init__(self, x, specs):
        self.x, self.observation_spec = x, specs

    def init(self, key):
        return None, jf.TimeStep.start(self.x, info={"agent_done": {"a_0": False, "a_1": False}})

    def step(self, key, state, action):
        done = {"a_0": False, "a_1": True}
        return None, jf.TimeStep.transition(self.x, 0, info={"agent_done": done})


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_agent_transforms(dtype):
    x = extremes(dtype)[:, 0, 0, 0]
    specs = {name: jf.Box(x.min(), x.max(), (n,), dtype) for name, n in [("a_0", 4), ("a_1", 2)]}
    marks = jf.AgentIndicator(), jf.PadAgents(), jf.GroupAgents(), jf.ZeroDeadAgents()
    env = Pair({"a_0": x, "a_1": x[:2]}, specs).pipe(*marks)

    def run():
        state, start = env.init(KEY)
        shown = env.step(KEY, state, {"a": [0, 0]})[1].observation["a"]
        return start.observation["a"], jf.from_actors(jf.to_actors(shown[None], 2), 2)[0]

    start, later = jax.jit(run)()
    assert start.dtype == later.dtype == x.dtype
    same(start, [[*x, x.max(), 0], [*x[:2], 0, x.max(), 0, 0]])
    same(later, [[*x, x.max(), 0], [0] * 6])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_category_and_its_agent(dtype):
    count = min(np.iinfo(dtype).max, 2**30 - 1)
    x = {"a_0": np.array(count - 1, dtype), "a_1": np.array(count - 1, dtype)}
    env = Pair(x, dict.fromkeys(x, jf.Discrete(count, dtype=dtype))).pipe(jf.AgentIndicator())
    shown = env.init(KEY)[1].observation
    same(shown, {"a_0": 2 * count - 2, "a_1": 2 * count - 1})
    assert env.observation_spec["a_1"] == jf.Discrete(2 * count, dtype=shown["a_1"].dtype)
    with pytest.raises(ValueError, match="in 32 bits"):
        Pair(x, dict.fromkeys(x, jf.Discrete(2**30 + 1))).pipe(jf.AgentIndicator())


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64"])
def test_64_bit_values_are_moved_exactly(dtype):
    with jax.enable_x64():
        top = np.finfo(dtype).max if dtype == "float64" else np.iinfo(dtype).max
        xs = np.array([[[top, top - 1]]], dtype)
        chain = jf.Chain(
            jf.Resize((1, 2), method="nearest"), jf.Clip(0), jf.FrameStack(2, padding=top)
        )
        assert chain.offline(xs, [1]).ravel().tolist() == [top, top, top, top - 1]


def test_statistics_of_integers_that_float32_rounds():
    xs = 2**28 + np.arange(8, dtype=np.int32)
    frozen = jf.freeze(jf.Normalize(), jf.fit_statistics(jf.Normalize(), xs))
    same(frozen.offline(xs, np.arange(8) == 0), (xs - xs.mean()) / xs.std(), 1e-6)


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize("resample", ["step", "episode"])
def test_narrow_noise_is_unbiased(distribution, resample):
    noise = jf.Noise(1.0, distribution=distribution, resample=resample)
    y = np.asarray(noise.init(jnp.zeros(400_000, jnp.bfloat16), key=KEY)[1], float)
    assert abs(y.mean()) < 3 * y.std() / len(y) ** 0.5
    assert y.max() > (4 if distribution == "normal" else 0.999)


def test_other_narrow_draws_are_unbiased():
    y = np.asarray(jf.Box(0, 1, (400_000,), jnp.bfloat16).sample(KEY), float)
    assert abs(y.mean() - 0.5) < 1.5e-3

    def sticks(probability, key):
        return jf.Sticky(probability).step(jnp.int32(1), 0, key=key)[1]

    rare = jax.vmap(sticks, (None, 0))
    assert 10 < jax.jit(rare)(jnp.bfloat16(1e-3), jax.random.split(KEY, 20_000)).sum() < 35


def test_two_episodes_share_no_noise():
    def across(*transforms):
        env = Clock(1).pipe(*transforms)
        timestep = env.step(KEY, env.init(KEY)[0], 0.0)[1]
        return float(timestep.final_observation - timestep.observation)

    assert across(jf.AutoReset(), jf.Noise(1.0)) != pytest.approx(1, abs=0.01)
    assert across(jf.Noise(1.0), jf.AutoReset()) != pytest.approx(1, abs=0.01)


def test_actions_are_rescaled_in_wide_floats():
    env = Clock(action_spec=jf.Box(0, 1, (), "float16")).pipe(jf.RescaleAction(-6e4, 6e4))
    same(env.step(KEY, env.init(KEY)[0], 3e4)[1].info["action"], 0.75)


def test_what_the_dtype_cannot_hold_is_refused():
    with pytest.raises(ValueError, match=r"Clip\(low=300.0.* leaves no value that uint8"):
        jf.Clip(300)(np.uint8([1]))
    mixed = {"a": np.uint32([2**32 - 1]), "b": np.int8([-1])}
    with pytest.raises(ValueError, match="uint32 and signed"):
        jf.Flatten()(mixed)
    with pytest.raises(ValueError, match="uint32 and signed"):
        Clock(view=lambda t: mixed).pipe(jf.Flatten())
    with fails_when_run("uint32 and signed"):
        jax.block_until_ready(jax.block_until_ready(jf.Flatten().offline(mixed, [1])))
    same(jf.Flatten()(mixed | {"a": np.uint32([7])}), [7, -1])


def test_one_hot_counts_past_the_end_of_a_narrow_dtype():
    spec = jf.Discrete(300, dtype="uint8")
    env = Clock().pipe(jf.Map(lambda x: jnp.uint8(3), spec=spec), jf.OneHot())
    same(env.init(KEY)[1].observation, np.eye(300)[3])
