"""Our own `jit` compiles once for each pipe that is built, and never serves an old setting."""

import contextlib
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

import jaxframes as jf
from tests import odd_transforms
from tests.envs import KEY, Clock, DrawnSlope, same, standing


@contextlib.contextmanager
def compilations():
    names = []

    def note(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


class Settings:
    gain = 1.0


class Gain:
    def __call__(self, x):
        return Settings.gain * x


class Amplified(jf.StreamTransform):
    def init(self, x, *, key=None):
        return None, Settings.gain * x

    def step(self, state, x, first=False, *, key=None):
        return self.init(x)


class Loud(Clock):
    def step(self, key, t, action):
        t, timestep = super().step(key, t, action)
        return t, jf.TimeStep.transition(
            Settings.gain * timestep.observation, 0, info=timestep.info
        )


def amplified(x):
    return Settings.gain * x


def from_elsewhere(x):
    return getattr(odd_transforms, "GAIN", 1.0) * x


def steep(key, params):
    return params | {"slope": jnp.float32(Settings.gain)}


def stepped(env):
    state, _ = env.init(KEY)
    return env.step(KEY, state, jnp.zeros((env.num_envs,) if env.num_envs else ()))[1]


def replayed(env):
    replay = jf.Replay(env.pipe(jf.AutoReset(), jf.FrameStack(1, keep_raw=True), KEPT), 8)
    timestep = stepped(env.pipe(jf.AutoReset(), jf.FrameStack(1, keep_raw=True)))
    return replay.sample(replay.add(replay.init(timestep), 0.0, timestep), KEY, 1).observation


KEPT, KEPT_ENV, KEPT_PIPE = jf.Map(amplified), Loud(), Loud().pipe(jf.AutoReset())
SWEEPS = {
    "a function": lambda: stepped(Clock().pipe(jf.Map(amplified))).observation,
    "a callable object": lambda: stepped(Clock().pipe(jf.Map(Gain()))).observation,
    "a partial": lambda: stepped(Clock().pipe(jf.Map(functools.partial(amplified)))).observation,
    "another file": lambda: stepped(Clock().pipe(jf.Map(from_elsewhere))).observation,
    "a transform's class": lambda: stepped(Clock().pipe(Amplified())).observation,
    "an env's class": lambda: stepped(Loud().pipe(jf.AutoReset())).observation,
    "a transform that was kept": lambda: stepped(Clock().pipe(KEPT)).observation,
    "an env that was kept": lambda: stepped(KEPT_ENV.pipe(jf.AutoReset())).observation,
    "a pipe that was kept": lambda: stepped(KEPT_PIPE.vectorize(1)).observation,
    "a randomizer": lambda: stepped(DrawnSlope(steep)).reward,
    "stored data": lambda: jf.Map(amplified).offline([1.0], [1]),
    "a draw from stored data": lambda: jf.offline_at(jf.Map(amplified), [1.0], [1], [0]),
    "a draw from replay": lambda: replayed(Clock()),
}


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.every_jax)])
@pytest.mark.parametrize("case", SWEEPS)
def test_what_is_built_anew_reads_the_present_setting(case, jit, monkeypatch):
    for gain in 2.0, 3.0:
        monkeypatch.setattr(Settings, "gain", gain)
        monkeypatch.setattr(odd_transforms, "GAIN", gain, raising=False)
        run = jax.jit(lambda: SWEEPS[case]()) if jit else SWEEPS[case]
        same(np.ravel(run()), [gain])


def test_as_an_argument_a_pipe_follows_jaxs_rule(monkeypatch):
    def pipe():
        return Clock().pipe(jf.Map(amplified))

    assert jax.tree.structure(pipe()) == jax.tree.structure(pipe())
    for gain in 2.0, 3.0:
        monkeypatch.setattr(Settings, "gain", gain)
        assert jax.jit(lambda env: stepped(env).observation)(pipe()) == gain


def step_loop():
    env = Loud(3).pipe(jf.Map(amplified), jf.AutoReset(), jf.FrameStack(2)).vectorize(2)
    state, _ = env.init(KEY)
    return lambda: env.step(KEY, state, jnp.zeros(2))


def curriculum_loop():
    env = Loud(3).pipe(jf.AutoReset())
    state, lengths = env.init(KEY)[0], iter(np.arange(3, 9, dtype=np.int32))
    return lambda: env.with_params({"length": next(lengths)}).step(KEY, state, 0.0)


def masked_loop():
    env = Loud(3)
    state, timestep = env.init(KEY)
    return lambda: jf.reset_where(env, KEY, *jf.step_where(env, KEY, state, timestep, 0.0, 1), 1)


def export_loop():
    env = jf.to_gymnax(Loud(3).pipe(jf.Map(amplified)))
    state = env.reset(KEY)[1]
    return lambda: env.step(KEY, state, 0.0)


def loader_loop():
    stream = jf.Chain(jf.Map(amplified), jf.FrameStack(2))
    return lambda: jf.offline_at(stream, np.arange(4.0), np.arange(4) == 0, np.array([1, 2]))


@pytest.mark.parametrize(
    "make", [step_loop, curriculum_loop, masked_loop, export_loop, loader_loop]
)
def test_a_python_loop_compiles_in_its_first_pass_alone(make):
    call = make()
    with compilations() as first:
        call()
    with compilations() as later:
        call(), call()
    assert first and not later


@pytest.mark.third_party
@pytest.mark.every_jax
def test_built_in_transforms_over_gymnaxs_env_compile_nothing_when_built_again():
    def run():
        env = jf.from_gymnax("Pendulum-v1").pipe(
            jf.FrameSkip(2, interpolation="linear"),
            jf.AutoReset(),
            jf.Normalize(),
            jf.FrameStack(3),
        )
        env = env.vectorize(5)
        env.step(KEY, env.init(KEY)[0], jnp.zeros((5, 1)))

    with compilations() as first:
        run()
    with compilations() as again:
        run()
    assert first and not again


@pytest.mark.every_jax
def test_a_dropped_pipe_frees_its_users_code_and_its_programs():
    def used(gain):
        table = np.full(1, gain, np.float32)
        env = Clock(2).pipe(jf.Map(lambda x: table[0] * x), jf.AutoReset()).vectorize(2)
        same(stepped(env).observation, [gain] * 2)
        return weakref.ref(table)

    used(0)
    gc.collect()
    before = len(get_backend().live_executables())
    tables = [used(gain) for gain in range(1, 6)]
    gc.collect()
    assert [table() for table in tables] == [None] * 5
    assert len(get_backend().live_executables()) == before


class Config(dict):
    """As OmegaConf's is for `???`."""

    def __getitem__(self, name):
        if name == "unset":
            raise LookupError("Missing mandatory value")
        return super().__getitem__(name)


def test_an_attribute_may_hold_what_cannot_be_read(tmp_path):
    class Configured(Clock):
        def __init__(self, config, log):
            super().__init__(config["length"])
            self.config, self.log = config, log

    with open(tmp_path / "log", "w") as log:
        pass
    env = Configured(Config(length=2, unset="???"), log).pipe(jf.AutoReset())
    same(jf.rollout(env, standing, KEY, 2)[1].done, [False, True])
