"""check_transform, on transforms broken on purpose."""

import jax
import jax.numpy as jnp
import pytest

import jaxframes as jf
from tests.envs import Clock, Team
from tests.odd_transforms import Join

SPEC = jf.Box(-1, 1, (2,))


class Total(jf.StreamTransform):
    """A running sum, which restarts by `restart(first, x, total)`."""

    def __init__(self, restart=jnp.where):
        self.restart = restart

    def init(self, x, *, key=None):
        return x, x

    def step(self, state, x, first=False, *, key=None):
        total = self.restart(first, x, state + x)
        return total, total


def ignoring(first, x, total):
    return total


class FastButWrong(Total):
    def run_offline(self, xs, first, next_xs, time_axis):
        return jnp.cumsum(xs, time_axis)


class Bounded(Total):
    def output_spec(self, spec):
        return spec


class WrongEnd(jf.Window):
    lags = (1, 0)

    def combine(self, window):
        return window

    def newest(self, output):
        return output[0]


class Growing(Total):
    def init(self, x, *, key=None):
        return x[:1], x


STREAMS = {
    "lets a value cross": Total(ignoring),
    "lets a NaN cross": Total(lambda first, x, total: x + jnp.where(first, 0.0, 1.0) * (total - x)),
    r"other values after step\(first=True\)": Total(lambda first, x, y: jnp.where(first, 0, y)),
    "offline differs": FastButWrong(),
    "outside its output_spec": Bounded(),
    "newest does not give": WrongEnd(),
    r"state is float32\[1\] from init": Growing(),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", STREAMS)
def test_a_streams_fault_is_named(message):
    with pytest.raises(AssertionError, match=message):
        jf.testing.check_transform(STREAMS[message], SPEC)


@pytest.mark.parametrize("attach", [jf.Chain, jf.OnAction, jf.OnReward])
@pytest.mark.slow
def test_check_env_names_a_stream_that_ignores_first(attach):
    with pytest.raises(AssertionError, match=r"Total\(restart=ignoring\).* lets a value cross"):
        jf.testing.check_env(Clock().pipe(attach(Total(ignoring)), jf.AutoReset()), num_steps=1)


class Spent(jf.StepTransform):
    """Shows `count(state, action)`, and restarts that at `origin`."""

    def __init__(self, count, origin):
        self.count, self.origin = count, origin

    def start(self, env, timestep, key):
        return 0.0, timestep._replace(info={"spent": 0.0})

    def on_timestep(self, env, state, timestep, action, key):
        spent = self.count(state, action)
        state = spent if self.origin is None else jnp.where(timestep.first, self.origin, spent)
        return state, timestep._replace(info={"spent": spent})


class OnlyTheObservation(jf.StepTransform):
    def on_timestep(self, env, state, timestep, action, key):
        return state, timestep._replace(observation=-timestep.observation)


TRANSFORMS = {
    "lets a value cross": Spent(lambda total, action: total + action, None),
    "other values after a reset than after init": Spent(lambda total, _: total + 1, 1.0),
    "changes the observation of each step, but not the first": OnlyTheObservation(),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", TRANSFORMS)
def test_an_env_transforms_fault_is_named(message):
    with pytest.raises(AssertionError, match=message):
        jf.testing.check_transform(TRANSFORMS[message], Clock())


@pytest.mark.parametrize(
    "stream",
    [Total(), jf.FrameStack(3, axis=-1), jf.Delay((0, 2)), jf.Sticky(0.5), jf.Normalize()],
    ids=repr,
)
@pytest.mark.slow
def test_a_sound_stream_passes(stream):
    assert jf.testing.check_transform(stream, {"a": SPEC, "b": jf.Box()}) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        jf.OnAction(jf.Smooth(0.5), jf.Sticky(0.5), jf.Delay((0, 2))),
        jf.OnReward(jf.Delay(1), jf.Noise(0.1)),
        jf.Chain(jf.Delay((0, 1)), jf.Normalize(), jf.Interpolate(2)),
        jf.EpisodeStats(),
        jf.NormalizeReward(0.9),
        jf.PreviousAction(),
        jf.RescaleAction(),
        jf.TimeLimit(2),
        jf.FrameSkip((1, 3), interpolation="linear"),
        jf.AutoReset(strategy="lazy"),
        jf.GroupAgents(),
        jf.AgentIndicator(),
        jf.PadAgents(),
        jf.ZeroDeadAgents(),
    ],
    ids=repr,
)
def test_built_in_transforms_pass(transform):
    env = Team(["a_0", "a_1"], deaths={"a_0": 2})
    assert jf.testing.check_transform(transform, env, key=jax.random.key(1)) is None


def test_an_env_that_cannot_try_it_is_refused():
    for given in (SPEC, Clock().vectorize(2), Clock().pipe(jf.AutoReset())):
        with pytest.raises(ValueError, match="single env without AutoReset"):
            jf.testing.check_transform(jf.EpisodeStats(), given)


@pytest.mark.slow
def test_a_transform_that_joins_episodes_passes():
    assert jf.testing.check_transform(Join(3), Clock(2)) is None
