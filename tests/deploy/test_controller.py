"""A controller on the bare env, and its ONNX file, against the pipe's own rollout."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxframes as jf
from tests import odd_transforms as odd
from tests.deploy.robots import (
    Faulty,
    Plant,
    check_drive,
    episodes,
    frozen,
    in_jax,
    in_onnxruntime,
    in_tract,
    mixing,
)
from tests.envs import KEY, same
from tests.sweeps import examples
from tests.test_own_transforms import ActionCost, Motion, Push, ToUnitRange


class Servo(jf.StepTransform):
    """A user's feedback loop: each command depends on the latest reading."""

    def start(self, env, timestep, key):
        return jax.tree.leaves(timestep.observation)[0].ravel()[-2:], timestep

    def on_action(self, env, position, target, key):
        return position, target - 0.3 * position

    def on_timestep(self, env, state, timestep, action, key):
        return self.start(env, timestep, key)


def check(pipe, folder, policy=None, policy_state=None, trained=None, sensor=None):
    """`trained` is the same with its simulated flaws, if it has any."""
    policy = policy or mixing(pipe.action_spec)
    controller = jf.Controller(trained or pipe, policy, policy_state=policy_state)
    logged = episodes(pipe, policy, policy_state)
    readings, first, commands = check_drive(in_jax(controller), pipe.env, logged, sensor)
    same(controller.offline(readings, first), commands, 1e-5)
    jf.to_onnx(controller, folder / "robot.onnx")
    tick = in_onnxruntime(folder / "robot.onnx", pipe.env.action_spec)
    check_drive(tick, pipe.env, logged, sensor)
    return controller


SIZES = st.integers(2, 3)
ANYWHERE = st.one_of(
    st.builds(jf.FrameStack, SIZES, stride=st.integers(1, 2), padding=st.just("repeat") | SIZES),
    st.builds(jf.Delay, SIZES),
    st.builds(jf.Hold, SIZES),
    st.builds(Motion, SIZES),
    st.builds(jf.OnAction, st.builds(jf.Delay, SIZES, st.just([0.5, -0.5]))),
    st.just(jf.OnAction(jf.Smooth(0.5, max_change=0.3))),
    st.sampled_from([Servo(), ActionCost(), jf.Clip(-1, 1), jf.EpisodeStats(), jf.ClipAction()]),
    st.just(jf.LastFinite()),
)
TIMING = st.one_of(
    st.builds(jf.FrameSkip, SIZES, interpolation=st.sampled_from(["linear", "minimum_jerk", None])),
    st.builds(jf.FrameSkip, SIZES, max_pool=st.just(2)),
    st.just(jf.TimeLimit(4)),
)


@pytest.mark.slow
@examples(12)
@given(
    below=st.lists(ANYWHERE, min_size=1, max_size=2),
    timing=st.lists(TIMING, min_size=1, max_size=2),
    mode=st.sampled_from(["same_step", "next_step"]),
    scale=st.sampled_from([jf.Normalize(clip=3.0), jf.NormalizeReward(0.9), ToUnitRange()]),
    above=st.lists(ANYWHERE | st.just(jf.PreviousAction()), min_size=1, max_size=2, unique_by=type),
)
def test_random_pipes(tmp_path_factory, below, timing, mode, scale, above):
    pipe = Plant().pipe(*below, *timing, jf.AutoReset(mode=mode), scale, *above)
    check(frozen(pipe), tmp_path_factory.mktemp("onnx"))


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [False, True])
@examples(6)
@given(
    below=st.lists(ANYWHERE, min_size=1, max_size=2),
    timing=TIMING,
    above=ANYWHERE,
    last=st.sampled_from([[jf.BlendChunks(3, decay=0.5)], [jf.PreviousAction()], []]),
)
def test_random_pipes_on_bad_readings(tmp_path_factory, guarded, below, timing, above, last):
    first = [jf.LastFinite()] * guarded
    pipe = Faulty().pipe(*first, *below, timing, jf.AutoReset(), above, *last)
    controller = jf.Controller(pipe, policy := mixing(pipe.action_spec))
    jf.to_onnx(controller, path := tmp_path_factory.mktemp("onnx") / "robot.onnx")
    logged = episodes(pipe, policy)
    for tick in in_jax(controller), in_onnxruntime(path, pipe.env.action_spec):
        readings, _, commands = check_drive(tick, pipe.env, logged)
        assert np.isnan(readings).any() and np.isinf(readings).any()
        assert np.isfinite(commands).all() or not guarded


@pytest.mark.integration
@pytest.mark.parametrize(
    "layers",
    [
        [jf.Hold(2), jf.FrameSkip(2, max_pool=2), jf.Clip(-1, 1), jf.FrameStack(2, padding=3)],
        [jf.LastFinite(), Servo(), jf.FrameSkip(3, interpolation="linear"), jf.BlendChunks(3)],
        [jf.Scale(99.0), jf.Cast("uint8"), jf.Delay(2), jf.Scale(0.01), jf.ActionChunk(2)],
    ],
)
def test_bad_readings_under_tract(layers, tmp_path):
    pipe = Faulty().pipe(*layers, jf.AutoReset())
    policy, path = mixing(pipe.action_spec), tmp_path / "robot.onnx"
    jf.to_onnx(jf.Controller(pipe, policy), path)
    tick = in_onnxruntime(path, pipe.env.action_spec, in_tract(onnx.load(path), tmp_path))
    check_drive(tick, pipe.env, episodes(pipe, policy))


def denoising(noise, timestep, _):
    """Three steps of a sampler that draws at each."""

    def step(chunk, draw):
        pull = jnp.tanh(timestep.observation[None, :2] - chunk)
        return chunk + 0.5 * pull + 0.1 * draw, None

    return jax.lax.scan(step, noise[0], noise[1:])[0]


@pytest.mark.every_jax
@pytest.mark.parametrize("chunks", [jf.ActionChunk(2), jf.BlendChunks(2)], ids=repr)
def test_a_policy_that_samples(chunks, tmp_path):
    controller = jf.Controller(Plant().pipe(chunks), denoising, noise_shape=(4, 2, 2))
    jf.to_onnx(controller, tmp_path / "robot.onnx")
    rng, first = np.random.default_rng(0), np.arange(9) % 5 == 0
    readings = rng.standard_normal((9, 3), np.float32)
    noise, other = rng.standard_normal((2, 9, 4, 2, 2), np.float32)

    def from_the_file(noise):
        tick = in_onnxruntime(tmp_path / "robot.onnx", Plant().action_spec)
        return np.stack(
            [tick(x, at, noise=z) for x, at, z in zip(readings, first, noise, strict=True)]
        )

    commands = from_the_file(noise)
    same(commands, controller.offline(readings, first, noise=noise), 1e-5)
    same(commands[0], denoising(noise[0], jf.TimeStep.start(readings[0]), None)[0], 1e-5)
    assert (commands != from_the_file(other)).all()
    drawn = jax.random.normal(KEY, (4, 2, 2))
    same(controller.init(readings[0], key=KEY), controller.init(readings[0], noise=drawn))


@pytest.mark.slow
def test_one_that_samples_keeps_a_streams_contract():
    controller = jf.Controller(Plant().pipe(jf.BlendChunks(2)), denoising, noise_shape=(4, 2, 2))
    jf.testing.check_transform(controller, jf.Box(-1, 1, (3,)))


@pytest.mark.every_jax
def test_simulated_flaws_are_left_out(tmp_path):
    def pipe(flaw):
        return Plant().pipe(
            jf.OnAction(flaw(jf.Delay((0, 2))), jf.Smooth(0.5)),
            jf.SimOnly(jf.Perturb(lambda key, state: state)),
            jf.FrameSkip(4, interpolation="linear"),
            flaw(jf.Noise(0.01)),
            jf.PreviousAction(concatenate=True),
            jf.AutoReset(),
            jf.Normalize(),
            jf.NormalizeReward(0.9),
            jf.FrameStack(5),
        )

    statistics = (jnp.arange(5.0) / 9, jnp.ones(5) / 2), (0.0, 1.0)
    clean, flawed = (jf.freeze(pipe(f), statistics) for f in (lambda _: jf.Chain(), jf.SimOnly))
    controller = check(clean, tmp_path, trained=flawed.vectorize(8))
    assert controller.period == 4
    assert [" ".join(line.split()) for line in str(controller).splitlines()] == [
        "Controller(period=4)",
        "reading float32[3]",
        "OnAction(SimOnly(Delay((0, 2))), Smooth(weight=0.5)) kept, without its SimOnly parts",
        "SimOnly(Perturb(<lambda>)) left out: simulator only",
        "FrameSkip(4, interpolation='linear') kept",
        "SimOnly(Noise(0.01)) left out: simulator only",
        "PreviousAction(concatenate=True) kept",
        "AutoReset() left out: resets only",
        "frozen Normalize() kept",
        "frozen NormalizeReward(0.9) left out: rewards, endings or logs only",
        "FrameStack(5) kept",
        "command float32[2]",
    ]


@pytest.mark.slow
def test_feedback_beneath_a_skip_beneath_a_chunk(tmp_path):
    pipe = Plant().pipe(Servo(), jf.FrameSkip(2), jf.ActionChunk(3), jf.AutoReset())
    assert check(pipe, tmp_path).period == 6


@pytest.mark.slow
def test_a_recurrent_policy_with_discrete_actions(tmp_path):
    def policy(key, timestep, memory):
        memory = jnp.tanh(jnp.where(timestep.first, 1.0, memory[::-1]) + timestep.observation)
        return jf.PolicyOutput(memory.argmax(), policy_state=memory)

    plant = Plant(action_spec=jf.Discrete(3), motors=lambda a: jnp.eye(3)[a, :2])
    check(plant.pipe(jf.FrameSkip(2), jf.AutoReset()), tmp_path, policy, jnp.ones(3))


@pytest.mark.slow
def test_a_sensor_and_a_critics_entry(tmp_path):
    def sense(timestep, state, action):
        return timestep._replace(observation={"actor": state["x"][:2] * 2, "critic": state["log"]})

    pipe = Plant().pipe(
        jf.Rewrite(sense),
        jf.FrameSkip(3),
        jf.PreviousAction("actor", concatenate=True),
        jf.AutoReset(),
        jf.FrameStack(2),
    )

    def policy(key, timestep, _):
        actor = timestep._replace(observation=timestep.observation["actor"])
        return mixing(pipe.action_spec)(key, actor, None)

    controller = check(pipe, tmp_path, policy, sensor=lambda x: {"actor": x[:2] * 2})
    assert "reading['critic']" in str(controller) and "the sensor" in str(controller)
    with pytest.raises(ValueError, match=r"reading\['actor'\] is missing"):
        controller.init({"critic": jnp.zeros((17, 2))})


@pytest.mark.slow
def test_groups(tmp_path):
    plant = Plant(
        lambda x: {"arm_0": x[:2], "arm_1": x[1:]},
        dict.fromkeys(["arm_0", "arm_1"], jf.Box(-2, 2, ())),
        lambda a: jnp.stack([a["arm_0"], a["arm_1"]]),
        agents=("arm_0", "arm_1"),
    )
    ramp = jf.FrameSkip(2, interpolation="linear")
    pipe = plant.pipe(jf.AgentIndicator(), jf.GroupAgents(), ramp, jf.AutoReset(), jf.FrameStack(2))
    check(pipe, tmp_path)


@pytest.mark.every_jax
def test_it_serialises_with_jax_export():
    pipe = Plant().pipe(jf.FrameSkip(2, interpolation="linear"), jf.AutoReset(), jf.FrameStack(2))
    policy = mixing(pipe.action_spec)
    controller = jf.Controller(pipe, policy)
    state = jax.tree.map(jnp.zeros_like, controller.init(jnp.zeros(3))[0])
    exported = jax.export.export(jax.jit(controller.step))(state, jnp.zeros(3), np.True_)
    step = jax.jit(jax.export.deserialize(exported.serialize()).call)

    def tick(reading, first):
        nonlocal state
        state, command = step(state, reading, np.bool_(first))
        return command

    check_drive(tick, pipe.env, episodes(pipe, policy))


@pytest.mark.slow
def test_it_keeps_a_streams_contract():
    pipe = Plant().pipe(Servo(), jf.FrameSkip(3), jf.FrameStack(2))
    jf.testing.check_transform(jf.Controller(pipe, mixing(pipe.action_spec)), jf.Box(-1, 1, (3,)))


def built(*transforms, policy=None):
    pipe = Plant().pipe(*transforms)
    return jf.Controller(pipe, policy or mixing(pipe.action_spec))


def sampling(key, timestep, _):
    return jax.random.normal(key, (2,))


def noisy():
    return jf.Controller(Plant(), lambda noise, *_: noise, noise_shape=2)


class Shove(Push):
    def step(self, env, key, state, action):
        inner, timestep = env.step(key, env.with_backend_state(state[0], {}), 2 * action)
        return (inner, state[1]), timestep


ERRORS = {
    r"Noise\(0.1\), which is random. Wrap .* SimOnly": lambda: built(jf.Noise(0.1)),
    r"OnAction\(Sticky\(0.5\)\), which is random": lambda: built(jf.OnAction(jf.Sticky(0.5))),
    r"no fixed number of steps.*FrameSkip\(\(1, 3\)\)": lambda: built(jf.FrameSkip((1, 3))),
    r"live normalizer Normalize\(\).*jf.freeze": lambda: built(jf.Normalize()),
    r"SimOnly\(FrameStack\(2\)\) changes the observation's shape": lambda: built(
        jf.SimOnly(jf.FrameStack(2))
    ),
    r"transform=0.1 is not a transform": lambda: jf.SimOnly(0.1),
    r"policy=.*sampling.* uses its key": lambda: built(policy=sampling),
    r"sampling.* uses its key.*noise_shape=": lambda: jf.Controller(
        Plant(), sampling, noise_shape=2
    ),
    r"pass either noise= of shape \(2,\), or key=": lambda: noisy().init(jnp.zeros(3)),
    r"noise has shape \(3,\). Pass shape \(2,\)": lambda: noisy().init([0, 0, 0], noise=[0, 0, 0]),
    r"noise is given, but noise_shape=None": lambda: built().init(jnp.zeros(3), noise=0.0),
    r"reading has shape \(4,\). Pass shape \(3,\)": lambda: built().init(jnp.zeros(4)),
    r"depend on timestep.reward": lambda: built(policy=lambda _, t, __: jnp.full(2, t.reward)),
    r"Shove\(1\), which changes the simulator's state": lambda: built(Shove(1)),
    r"policy_state=None, but the policy returns a state": lambda: built(
        policy=lambda *_: jf.PolicyOutput(jnp.zeros(2), policy_state=1)
    ),
    r"state has the structure": lambda: built(jf.FrameStack(2)).step({}, jnp.zeros(3)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()


@pytest.mark.every_jax
def test_a_mark_changes_nothing_in_training():
    flaws = jf.OnAction(jf.Delay((0, 2))), jf.Noise(0.1)
    plain, marked = Plant().pipe(*flaws), Plant().pipe(*map(jf.SimOnly, flaws))
    same(*(env.step(KEY, env.init(KEY)[0], jnp.ones(2)) for env in (plain, marked)))


def first_command(*transforms, reading=None, read=lambda x: x):
    controller = built(*transforms, policy=lambda _, t, __: read(t.observation).ravel()[-2:])
    return controller, controller.init(jnp.ones(3) if reading is None else reading)[1]


def test_a_change_made_only_in_init_is_kept():
    controller, command = first_command(odd.BlankStart(), jf.FrameSkip(4), jf.AutoReset())
    same(command, [0, 0])
    assert [line.split(None, 1) for line in str(controller).splitlines()[2:4]] == [
        ["BlankStart()", "kept"],
        ["FrameSkip(4)", "kept"],
    ]


def test_an_entry_that_a_sensor_passes_on_keeps_the_layers_beneath():
    sensor, actor = odd.with_critic()[0], operator.itemgetter("actor")
    for beneath in [jf.Scale(10.0)], [jf.Scale(10.0), jf.FrameStack(2)]:
        reading = {"actor": jnp.ones(3)}
        controller, command = first_command(*beneath, sensor, reading=reading, read=actor)
        same(command, [10, 10])
        assert "left out" not in str(controller)


@pytest.mark.every_jax
def test_an_entry_made_of_several_is_read_as_those(tmp_path):
    plant = Plant(lambda x: {"a": x[:1], "b": x[1:]})
    pipe = plant.pipe(jf.Flatten(), jf.Delay(1), *odd.with_critic(), jf.AutoReset())
    check(pipe, tmp_path, sensor=lambda x: {"actor": plant.view(x)})


class Recalibrated(odd.Calibrated):
    def on_timestep(self, env, zero, timestep, action, key):
        new = jnp.where(timestep.first, timestep.observation, zero)
        final = timestep.final_observation - zero
        return new, timestep._replace(
            observation=timestep.observation - new, final_observation=final
        )


@pytest.mark.slow
def test_a_step_transform_after_the_reset_restarts_on_the_robot_too(tmp_path):
    check(Plant().pipe(jf.AutoReset(), Recalibrated()), tmp_path)


class Doubling(jf.AutoReset):
    def step(self, env, key, state, action):
        state, timestep = super().step(env, key, state, action)
        return state, odd.showing(timestep, 2 * timestep.observation)


class Logging(jf.AutoReset):
    def step(self, env, key, state, action):
        state, timestep = super().step(env, key, state, action)
        return state, timestep._replace(reward=2 * timestep.reward)


@pytest.mark.parametrize(
    "starts",
    [
        [odd.Join(2)],
        [jf.NoopReset(2, max_pool=2)],
        [Logging()],
        [Logging(mode="next_step")],
        [jf.AutoReset(), jf.EpisodicLife(lambda timestep: timestep.observation[0])],
    ],
    ids=repr,
)
def test_what_only_starts_episodes_is_left_out(starts):
    table = str(built(jf.Scale(2), *starts, jf.FrameStack(2)))
    assert table.count("left out: resets only") == len(starts)


REFUSED = {
    r"BlankStart\(\) stands after AutoReset": [jf.AutoReset(), odd.BlankStart()],
    r"Join\(2\), which restarts or runs FrameStack": [jf.FrameStack(2), odd.Join(2)],
    r"NoopReset.*, which restarts or runs PreviousAction": [jf.PreviousAction(), jf.NoopReset(2)],
    r"Doubling\(\), which restarts episodes and also changes": [Doubling()],
    r"Noise\(0.1\), which is random": [jf.Noise(0.1), *odd.with_critic()],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_robot_would_do_otherwise_is_refused(message):
    with pytest.raises(ValueError, match=message):
        built(*REFUSED[message])
