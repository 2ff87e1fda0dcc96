"""Random pipes against the plain Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxframes as jf
from tests import reference
from tests.envs import KEY, Dice, play, roll, same
from tests.odd_transforms import Seniority
from tests.platforms import as_on
from tests.sweeps import examples

STARTS = ["Levels", "StartFrom", "Trial", "Seniority"]
PADDINGS = st.sampled_from(["repeat", "zeros", 3])


class Walk(jf.Env):
    action_spec = jf.Box(-99, 99, ())
    leaf_fields = ("params",)

    def __init__(self, shape, dtype):
        self.params = {"start": 0, "length": 1, "limit": 1}
        self.observation_spec = jf.Box(0, 100, shape, dtype)

    def observe(self, t, x):
        spec = self.observation_spec
        pattern = jnp.arange(spec.low.size).reshape(spec.shape)
        return ((self.params["start"] + 7 * t + x + pattern) % 101).astype(spec.dtype)

    def init(self, key):
        return (0, 0), jf.TimeStep.start(self.observe(0, 0))

    def step(self, key, state, action):
        move = jnp.round(action).astype(int)
        t, x = state[0] + 1, state[1] + move
        flags = x >= self.params["limit"], t >= self.params["length"]
        return (t, x), jf.TimeStep.transition(self.observe(t, x), t + move, *flags)


@st.composite
def stack_options(draw, rank):
    concatenate = rank > 0 and draw(st.booleans())
    axes = rank + 1 - concatenate
    return {
        "num_frames": draw(st.integers(1, 5)),
        "axis": draw(st.integers(-axes, axes - 1)),
        "concatenate": concatenate,
        "padding": draw(PADDINGS),
        "stride": draw(st.integers(1, 3)),
        "newest_first": draw(st.booleans()),
    }


@st.composite
def layers(draw, rank, starts):
    """Pairs of a reference wrapper's name and its options, and where the reset goes."""
    names = ["FrameStack", "FrameSkip", "TimeLimit", "Delay", "ActionDelay", "RewardDelay", "Clip"]
    names += ["Hold", "Perturb"]
    more = draw(st.lists(st.sampled_from(names), max_size=3))
    chosen = draw(st.permutations(names[:2] + more + starts))
    drawn, ramps = [], False
    for name in chosen:
        options = {"num_steps": draw(st.integers(1, 4))}
        if name == "FrameStack":
            options = draw(stack_options(rank))
            rank += not options["concatenate"]
        elif name == "FrameSkip":
            # One ramp only: between multiples of 12 its values stay whole.
            interpolation = None if ramps else draw(st.sampled_from(["linear", None]))
            ramps |= interpolation is not None
            options |= {
                "interpolation": interpolation,
                "max_pool": draw(st.integers(1, options["num_steps"])),
                "discount": draw(st.sampled_from([1.0, 0.5])),
            }
        elif name == "Delay":
            options |= {"padding": draw(PADDINGS), "capacity": draw(st.sampled_from([None, 6]))}
        elif name == "Clip":
            options = {"low": 10, "high": 90}
        elif name == "Levels":
            options = {"limits": [30, 1, 150, 12, 60]}
        elif name == "BlendChunks":
            options = {"n": options["num_steps"], "decay": draw(st.sampled_from([0.7, 0, -0.7]))}
        elif name == "LastFinite":
            drawn.append(("Dropouts", {}))
            options = {"initial": 5}
        drawn.append((name, options))
    timing = [i for i, (name, _) in enumerate(drawn) if name in ("FrameSkip", "TimeLimit", *STARTS)]
    return drawn, draw(st.integers(timing[-1] + 1, len(drawn)))


def with_dropouts(x):
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return jnp.select(
        [x.astype(int) % 4 == 2, x.astype(int) % 4 == 3], [x * jnp.nan, x + jnp.inf], x
    )


def ours(name, options, env):
    if name == "Levels":
        table = env.params | {"limit": options["limits"]}
        return jf.Levels(
            table, advance=lambda key, i, last: (i + 1 + last.terminated.astype(int)) % 5
        )
    if name == "StartFrom":
        return jf.StartFrom(
            lambda key, state: (0, state[1] + options["num_steps"]),
            observe=lambda state: env.observe(*state),
        )
    if name == "Dropouts":
        return jf.Map(with_dropouts)
    if name == "BlendChunks":
        chunks = jf.Map(lambda action: action + 12.0 * jnp.arange(options["n"], dtype=float))
        return (
            jf.OnAction(jf.Map(lambda mean: jnp.floor(mean + 0.37))),
            jf.BlendChunks(**options),
            jf.OnAction(chunks, spec=env.action_spec),
        )
    if name == "Trial":
        return jf.Trial(options["num_steps"])
    if name == "Seniority":
        return Seniority()
    if name == "ActionDelay":
        return jf.OnAction(jf.Delay(**options, padding="zeros"))
    if name == "RewardDelay":
        return jf.OnReward(jf.Delay(**options))
    if name == "Perturb":
        return jf.Perturb(lambda key, state: (state[0], state[1] + 5), options["num_steps"])
    return getattr(jf, name)(**options)


@pytest.mark.parametrize(
    ("mode", "strategy"),
    [
        ("same_step", "masked"),
        pytest.param("same_step", "lazy", marks=pytest.mark.slow),
        pytest.param("same_step", "cached", marks=pytest.mark.slow),
        pytest.param("next_step", "masked", marks=pytest.mark.every_jax),
        pytest.param("next_step", "lazy", marks=pytest.mark.slow),
        pytest.param(None, None, marks=pytest.mark.every_jax),
    ],
)
@examples(10)
@given(data=st.data())
def test_random_pipes_agree_with_a_python_loop(mode, strategy, data):
    check_a_random_pipe(mode, strategy, data)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@examples(10)
@given(data=st.data())
def test_random_pipes_agree_on_each_back_ends_path(platform, data):
    with as_on(platform):
        check_a_random_pipe(data.draw(st.sampled_from(["same_step", "next_step"])), "lazy", data)


@pytest.mark.parametrize(
    ("mode", "strategy"),
    [
        pytest.param("same_step", "masked", marks=pytest.mark.every_jax),
        pytest.param("same_step", "lazy", marks=pytest.mark.slow),
        pytest.param("next_step", "masked", marks=pytest.mark.slow),
        pytest.param("next_step", "lazy", marks=pytest.mark.slow),
    ],
)
@examples(8)
@given(data=st.data())
def test_random_pipes_that_choose_their_starts_agree_with_a_python_loop(mode, strategy, data):
    names = data.draw(st.permutations(STARTS))
    check_a_random_pipe(mode, strategy, data, names[data.draw(st.integers(0, 2)) :])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step", None])
@examples(6)
@given(data=st.data())
def test_random_pipes_that_blend_and_guard_agree_with_a_python_loop(mode, data):
    check_a_random_pipe(mode, "masked", data, ["BlendChunks", "LastFinite"])


def check_a_random_pipe(mode, strategy, data, starts=()):
    shape = data.draw(st.sampled_from([(), (3,), (5, 7), (2, 1, 2)]))
    dtype = data.draw(st.sampled_from([np.float32, np.uint8, np.int32, np.float16]))
    drawn, reset_at = data.draw(layers(len(shape), list(starts)))
    size, rng = data.draw(st.sampled_from([9, 1, 40])), np.random.default_rng(len(drawn))
    # Lengths 1 to 9 put an ending on every sub-step, and make episodes shorter than the stack.
    lengths = np.resize([9, 1, 2, 3, 4, 5, 6, 7, 8, 30], size)
    params = {"start": np.arange(size), "length": lengths, "limit": rng.integers(1, 200, size)}
    actions = 12.0 * rng.integers(-1, 3, (16, size))

    if "BlendChunks" in starts:  # Its whole moves would put a ramp beneath it on halves.
        drawn = [(x, y | {"interpolation": None} if x == "FrameSkip" else y) for x, y in drawn]
    bare = Walk(shape, dtype)
    # Levels choose the limit, and `observe` knows only the shared parameters.
    for name, param in {"Levels": "limit", "StartFrom": "start"}.items():
        params[param] = bare.params[param] if name in starts else params[param]
    transforms = [ours(*layer, bare) for layer in drawn]
    if mode:
        transforms.insert(reset_at, jf.AutoReset(mode=mode, strategy=strategy))
    flat = [one for x in transforms for one in (x if isinstance(x, tuple) else [x])]
    env = bare.pipe(*flat).vectorize(size, params=params)

    def policy(key, timestep, t):
        return jf.PolicyOutput(jnp.asarray(actions)[t], policy_state=t + 1)

    trajectory = jax.device_get(roll(env, len(actions), policy=policy, policy_state=0)[1])
    assert trajectory.observation.dtype == dtype
    assert trajectory.observation.shape[2:] == env.observation_spec.shape
    for i in range(size):
        plain = reference.Walk(
            *(np.broadcast_to(x, size)[i] for x in params.values()), shape, dtype
        )
        for name, options in drawn:
            plain = getattr(reference, name)(plain, **options)
        expected = reference.run(plain, actions[:, i], mode)
        same({name: getattr(trajectory, name)[:, i] for name in expected}, expected, 1e-6)


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("strategy", ["masked", "lazy"])
@pytest.mark.slow
def test_each_env_of_a_batch_equals_that_env_alone(mode, strategy):
    single = Dice((2,)).pipe(
        jf.OnAction(jf.Sticky(0.3), jf.Delay((0, 2))),
        jf.FrameSkip((2, 3), interpolation="linear"),
        jf.AutoReset(mode=mode, strategy=strategy),
        jf.Noise(0.1),
        jf.FrameStack(3),
    )
    batch, actions = single.vectorize(5), np.random.default_rng(0).uniform(-1, 1, (8, 5, 2))
    state, _ = batch.init(KEY)
    alone = [single.init(key)[0] for key in jax.random.split(KEY, 5)]
    endings = 0
    for key, action in zip(jax.random.split(jax.random.key(1), 8), actions, strict=True):
        state, timestep = batch.step(key, state, action)
        endings += int(timestep.done.sum())
        for i, own_key in enumerate(jax.random.split(key, 5)):
            alone[i], expected = single.step(own_key, alone[i], action[i])
            same(jax.tree.map(lambda x, i=i: np.asarray(x)[i], timestep), expected, 1e-6)
    assert 5 < endings < 35


@examples(25)
@given(data=st.data())
@pytest.mark.every_jax
def test_offline_equals_online_in_any_layout(data):
    shape = data.draw(st.sampled_from([(), (3,), (2, 3, 2)]))
    options = data.draw(stack_options(len(shape)))
    batch = data.draw(st.sampled_from([(), (3,), (2, 3)]))
    steps, time_axis = data.draw(st.sampled_from([12, 1, 2])), data.draw(st.integers(0, len(batch)))
    rng = np.random.default_rng(data.draw(st.integers(0, 9)))
    xs, next_xs = rng.integers(0, 255, (2, steps, *batch, *shape), np.uint8)
    first = rng.random((steps, *batch)) < data.draw(st.sampled_from([0.3, 0.0, 1.0]))

    stack = jf.FrameStack(**options)
    xs_in, first_in, next_in = (np.moveaxis(x, 0, time_axis) for x in (xs, first, next_xs))
    stacks = np.moveaxis(stack.offline(xs_in, first_in, time_axis=time_axis), time_axis, 0)
    nexts = stack.offline_next(xs_in, first_in, next_in, time_axis=time_axis)
    assert stacks.dtype == nexts.dtype == np.uint8
    step = jax.jit(stack.step)
    for env in np.ndindex(batch):
        plain, state = reference.FrameStack(None, **options, seen=[]), None
        for t in range(steps):
            plain.seen = [] if first[t][env] else plain.seen
            state = stack.init(xs[t][env])[0] if t == 0 else state
            state, online = step(state, xs[t][env], first[t][env] | (t == 0))
            same(stacks[t][env], plain.start(xs[t][env]))
            same(stacks[t][env], online)
            same(
                np.moveaxis(nexts, time_axis, 0)[t][env], step(state, next_xs[t][env], np.False_)[1]
            )


class Change(jf.StreamTransform):
    """A user's own stream, written for one array."""

    def init(self, x, *, key=None):
        return x, jnp.zeros_like(x)

    def step(self, state, x, first=False, *, key=None):
        return x, x - jnp.where(first, x, state)


def frozen_normalize():
    state, _ = Dice((4, 4, 3)).pipe(jf.Normalize()).vectorize(9).init(KEY)
    return jf.freeze(jf.Normalize(clip=2.0), jf.get_statistics(state))


def on_entries():
    return jf.Chain(
        jf.Map(lambda x: {"a": x[0], "b": {"c": x[1]}}),
        jf.OnEntry(("b", "c"), jf.Delay(1), jf.FrameStack(2), out="history"),
        Change(),
    )


STREAMS = {
    "stack": lambda: jf.FrameStack(3, stride=2, padding=-1),
    "delay": lambda: jf.Delay(2),
    "slow": lambda: jf.Chain(jf.Hold(2), jf.Delay(1, [0.5, 0.25, 0], capacity=3)),
    "interpolate": lambda: jf.Interpolate(3, "minimum_jerk"),
    "smooth": lambda: jf.Smooth(0.5, max_change=0.25, initial=0.5),
    "finite": lambda: jf.Chain(jf.Map(lambda x: jnp.log(x - 0.5)), jf.LastFinite(-1)),
    "numbers": lambda: jf.Chain(
        jf.Clip(0.25, 0.75), jf.Scale(-64, 65), jf.Cast("uint8"), jf.Flatten()
    ),
    "pixels": lambda: jf.Chain(
        jf.Crop(1, 0, 3, 4), jf.Resize(2), jf.MoveAxis(), jf.Grayscale(axis=0)
    ),
    "frozen": frozen_normalize,
    "entries": on_entries,
    "own": Change,
}


def with_every_stream():
    """Each stream's output beside the raw observation, so that one program serves them all."""
    parts = (jf.OnEntry("raw", make(), out=name) for name, make in STREAMS.items())
    return Dice((4, 4, 3)).pipe(jf.AutoReset(), jf.Map(lambda x: {"raw": x}), *parts)


@pytest.fixture(scope="module")
def streamed():
    return roll(with_every_stream().vectorize(3), 12)[1]


@pytest.mark.slow
def test_every_stream_keeps_the_contract():
    jf.testing.check_env(with_every_stream())


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.every_jax
def test_a_stream_gives_the_same_in_an_env_alone_and_offline(name, streamed):
    def entry(name):
        fields = "observation", "next_observation"
        return streamed._replace(**{field: getattr(streamed, field)[name] for field in fields})

    stream, raw, piped = STREAMS[name](), entry("raw"), entry(name)
    assert raw.first[1:].any()
    # XLA rounds fused multiply-adds and folded square roots differently in each program.
    tolerance = 1e-6 if name in ("interpolate", "pixels", "frozen") else 0
    same(stream.offline(raw.observation, raw.first), piped.observation, tolerance)
    raw, piped = raw.batch_major(), piped.batch_major()
    successors = stream.offline_next(raw.observation, raw.first, raw.next_observation, time_axis=1)
    same(successors, piped.next_observation, tolerance)

    state, step = stream.init(raw.observation[0, 0])[0], jax.jit(stream.step)
    for t in range(12):
        state, y = step(state, raw.observation[0, t], raw.first[0, t])
        same(y, jax.tree.map(lambda x, t=t: x[0, t], piped.observation), tolerance)


def test_keys_are_independent_across_steps_and_resets():
    env = Dice(terminate=0.3).pipe(jf.FrameSkip(4, substeps=True), jf.AutoReset()).vectorize(200)
    steps = play(env, np.zeros((20, 200, 2)))
    starts, finals = steps.observation[steps.first], steps.final_observation[steps.first]
    assert abs(starts.mean() - 0.5) < 0.02
    assert not np.any(starts == finals)
    substeps = steps.info["substeps"]
    draws = np.concatenate([starts, substeps.observation[substeps.valid]])
    assert len(np.unique(draws)) > 0.995 * len(draws)
