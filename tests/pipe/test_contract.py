"""What a pipe refuses, and what it hands to the transforms in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, play, roll, same


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (jf.FrameStack(4), jf.FrameStack(2)),
        (jf.Delay((0, 4)), jf.Delay((0, 1))),
        (jf.Delay(1), jf.FrameStack(2)),
        (jf.FrameStack(2), jf.Delay(1)),
    ],
)
def test_another_transforms_state_is_refused(ours, theirs):
    state, timestep = Clock().pipe(theirs).init(KEY)
    env = Clock().pipe(ours)
    for call in (
        lambda: env.step(KEY, state, 0.0),
        lambda: jf.step_where(env, KEY, state, timestep, 0.0, True),
        lambda: jf.reset_where(env, KEY, state, timestep, True),
        lambda: jf.rollout(env, None, KEY, 2, start=(state, timestep)),
    ):
        with pytest.raises(ValueError, match="another pipe's"):
            call()
    with pytest.raises((ValueError, TypeError), match=r"its init|own init"):
        ours.step(theirs.init(1.0, key=KEY)[0], 2.0, key=KEY)


def test_a_misspelt_attribute_is_refused():
    class Misspelt(jf.Transform):
        def attributes(self, env):
            return {"timelimit": 3}

    with pytest.raises(ValueError, match=r"\['timelimit'\].*'time_limit'"):
        Clock().pipe(Misspelt())


def test_an_env_with_its_own_batch_is_refused():
    batched = type("Batched", (Clock,), {"num_envs": 4})()
    for call in (lambda: batched.pipe(jf.FrameStack(2)), lambda: batched.vectorize(2)):
        with pytest.raises(ValueError, match=r"num_envs=4.*from_gymnasium"):
            call()


def test_a_pipe_cannot_be_subclassed():
    with pytest.raises(TypeError, match="Write a Transform"):
        type("Mine", (jf.Pipe,), {})


def with_effects(calls, *methods):
    class Noisy(Clock):
        def init(self, key):
            if "init" in methods:
                io_callback(lambda: calls.append("init"), None)
            return super().init(key)

        def step(self, key, t, action):
            if "step" in methods:
                io_callback(lambda t: calls.append("step"), None, t)
            return super().step(key, t, action)

    return Noisy(3)


@pytest.mark.parametrize(
    ("method", "transforms", "size"),
    [
        ("step", [jf.FrameSkip(2), jf.AutoReset()], None),
        ("step", [jf.ActionChunk(2), jf.AutoReset()], None),
        ("step", [jf.NoopReset(2), jf.AutoReset()], None),
        ("step", [jf.AutoReset(mode="next_step")], None),
        ("step", [], None),
        ("init", [jf.AutoReset()], None),
        ("init", [jf.AutoReset(strategy="lazy")], 2),
    ],
)
def test_side_effects_that_would_repeat_are_refused(method, transforms, size):
    env = with_effects([], method).pipe(*transforms)
    with pytest.raises(ValueError, match="side effects"):
        roll(env.vectorize(size) if size else env, 2)


def test_side_effects_that_happen_once_are_kept():
    calls = []
    env = with_effects(calls, "init", "step").pipe(jf.FrameSkip(1), jf.AutoReset(strategy="lazy"))
    roll(env, 4)
    jax.effects_barrier()
    assert (calls.count("init"), calls.count("step")) == (2, 4)


class Heavier(jf.Transform):
    """Steps with twice the episode's mass, and shows that mass."""

    def step(self, env, key, state, action):
        params = env.backend_params(state[0])
        inner, timestep = env.with_params(params.replace(m=2 * params.m)).step(
            key, state[0], action
        )
        return (inner, None), timestep._replace(reward=params.m)


@pytest.mark.every_jax
@pytest.mark.third_party
def test_a_transform_reads_and_edits_the_backends_parameters():
    def draw(key, params):
        return params.replace(m=jax.random.uniform(key, minval=1.0, maxval=2.0))

    bare = jf.from_gymnax("Pendulum-v1", randomize=draw)
    lengths = bare.params.replace(l=np.float32([1, 3]))
    env = bare.pipe(jf.FrameSkip(1), jf.FrameStack(2), Heavier()).vectorize(2, params=lengths)
    state, _ = env.init(KEY)
    new, timestep = env.step(KEY, state, [[1.0], [1.0]])
    params = env.backend_params(state)
    same((timestep.reward, params.m, params.l), (state.env.drawn["m"],) * 2 + ([1, 3],))
    before, after = (jax.tree.map(lambda x: x[1], env.backend_state(one)) for one in (state, new))
    doubled = bare.params.replace(m=2 * params.m[1], l=3.0)
    same(after, bare.backend.step_env(KEY, before, jnp.ones(1), doubled)[1], 1e-6)


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_step_transform_is_given_each_key_once_and_skips_a_reset_steps_action(mode):
    class Counting(jf.StepTransform):
        stochastic = True

        def start(self, env, timestep, key):
            return (0, 0.0), timestep._replace(info={"count": 0, "draws": jnp.zeros(2)})

        def on_action(self, env, state, action, key):
            return (state[0] + 1, jax.random.uniform(key)), action

        def on_timestep(self, env, state, timestep, action, key):
            draws = jnp.stack([state[1], jax.random.uniform(key)])
            return state, timestep._replace(info={"count": state[0], "draws": draws})

    steps = play(Clock(2).pipe(jf.AutoReset(mode=mode), Counting()), [0.0] * 4)
    same(steps.info["count"], np.cumsum(steps.valid))
    assert len(np.unique(steps.info["draws"][steps.valid])) == 2 * steps.valid.sum()


def test_building_traces_each_layer_a_fixed_number_of_times():
    def calls_to_build(length):
        calls = []
        rewrite = jf.Rewrite(lambda timestep, *_: calls.append(1) or timestep)
        repr(Dice().pipe(*[rewrite, jf.Map(lambda x: calls.append(1) or x)] * length))
        return len(calls)

    short, middle, long = map(calls_to_build, (2, 6, 10))
    assert long - middle == middle - short > 0
