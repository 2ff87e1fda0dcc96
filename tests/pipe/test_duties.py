"""A user's layer that misses a duty is right by construction, or refused when the pipe is built."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from jaxframes.core.timestep import map_observations
from tests import odd_transforms as odd
from tests.envs import KEY, Clock, roll, same


class Edit(jf.StepTransform):
    """Applies `in_step` to each step's timestep, and `at_start` to the first."""

    def __init__(self, in_step, at_start=None):
        self.in_step, self.at_start = in_step, at_start or in_step

    def start(self, env, timestep, key):
        return None, self.at_start(timestep)

    def on_timestep(self, env, state, timestep, action, key):
        return None, self.in_step(timestep)


class Total(jf.StreamTransform):
    def init(self, x, *, key=None):
        return x, x

    def step(self, state, x, first=False, *, key=None):
        return state + x, state + x


def doubled(timestep):
    return timestep._replace(observation=2 * timestep.observation)


def unchanged(timestep):
    return timestep


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([jf.AutoReset(), Total()], "only its first episode would start properly"),
        ([jf.AutoReset(), jf.Chain(jf.Scale(2.0), Total())], "only its first episode"),
        ([jf.AutoReset(), jf.OnAction(Total())], "only its first episode"),
        ([jf.AutoReset(), odd.Progress()], "only its first episode"),
        ([jf.AutoReset(), Edit(doubled)], "changes observation but not final_observation"),
        ([Edit(doubled, unchanged)], "of each step, but not the first"),
        ([Edit(lambda x: odd.showing(x, x.observation[None]))], "Return its spec"),
        ([Edit(lambda x: x._replace(info=x.info | {"a": 1}), unchanged)], r"adds \['a'\] to info"),
        ([jf.AutoReset(), Edit(lambda x: x._replace(terminated=x.reward > 1))], "or ends its env"),
    ],
)
def test_it_is_refused(transforms, message):
    with pytest.raises(ValueError, match=message):
        Clock().pipe(transforms)


class Count(jf.StepTransform):
    """Adds 100 for each step so far, and never looks for a start."""

    def start(self, env, timestep, key):
        return jnp.float32(0), timestep

    def on_timestep(self, env, count, timestep, action, key):
        count += timestep.valid.astype(count.dtype)
        return count, map_observations(lambda x: x + 100 * count, timestep)


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("transform", [Count(), odd.Calibrated(), odd.Bias(0, 1)], ids=repr)
def test_a_state_that_would_outlast_a_reset_is_refused_with_both_fixes(transform, mode):
    with pytest.raises(ValueError, match=r"To forget at each episode.*To last across episodes"):
        Clock(2).pipe(jf.AutoReset(mode=mode), transform)


class ForgettingCount(Count):
    def on_timestep(self, env, count, timestep, action, key):
        count, shown = super().on_timestep(env, count, timestep, action, key)
        return jnp.where(timestep.first, 0, count), timestep._replace(
            observation=jnp.where(timestep.first, timestep.observation, shown.observation),
            final_observation=jnp.where(
                timestep.valid, shown.final_observation, timestep.observation
            ),
        )


class LastingCount(jf.Lasting, Count):
    def restart(self, env, key, count):
        inner, timestep = env.init(key)
        return (inner, count), timestep


@pytest.mark.every_jax
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_each_fix_does_what_it_says(mode):
    def steps(*transforms):
        return roll(Clock(2).pipe(transforms), 6)[1]

    reset = jf.AutoReset(mode=mode)
    same(steps(reset, ForgettingCount()), steps(Count(), reset))
    lasting = steps(LastingCount(), reset)
    same(lasting.next_observation[lasting.valid][:4], [101, 202, 301, 402])


def test_a_transform_that_acts_at_each_start_is_refused_over_an_env_that_resets_itself():
    with pytest.raises(ValueError, match="the env beneath resets by itself"):
        jf.Pipe(Clock()._replace(reset_mode="same_step"), [jf.TimeLimit(2)])


def test_the_final_observation_follows_before_a_reset():
    same(roll(Clock(2).pipe(Edit(doubled), jf.AutoReset()), 3)[1].next_observation, [2, 4, 2])


def test_a_reset_step_pays_nothing():
    bonus = Edit(lambda x: x._replace(reward=jnp.ones(())), unchanged)
    same(roll(Clock(2).pipe(jf.AutoReset(mode="next_step"), bonus), 4)[1].reward, [1, 1, 0, 1])


def test_a_layer_may_use_an_axis_that_is_bound_later():
    mean = Edit(lambda x: x._replace(reward=jax.lax.pmean(x.reward, "seeds")), unchanged)
    env = Clock().pipe(jf.AutoReset(), mean)
    run = jax.vmap(lambda key: env.step(key, env.init(key)[0], 0.0)[1].reward, axis_name="seeds")
    same(run(jax.random.split(KEY)), [1, 1])


IMAGES = Clock(view=lambda t: {"image": jnp.zeros((6, 6, 3)) + t.astype(float)})


@pytest.mark.parametrize(
    "transforms",
    [
        [jf.FrameStack(4), jf.Resize(3)],
        [jf.FrameStack(4), jf.AutoReset(), jf.Map(lambda x: x / 255), jf.Crop(0, 0, 2, 2)],
        [jf.OnEntry("image", jf.FrameStack(4), jf.Grayscale(), jf.Resize(3))],
        [jf.Grayscale(), jf.FrameStack(3, axis=-1), jf.Grayscale()],
    ],
)
def test_no_image_operation_runs_along_time(transforms):
    with pytest.raises(ValueError, match="would act along time"):
        IMAGES.pipe(transforms)


@pytest.mark.parametrize(
    ("transforms", "shape"),
    [
        ([jf.FrameStack(4), jf.Resize(2, axes=(1, 2))], (4, 2, 2, 3)),
        ([jf.FrameStack(4, axis=-1, concatenate=True), jf.Resize(2)], (2, 2, 12)),
        ([jf.FrameStack(4), jf.MoveAxis(0, -1), jf.Resize(2)], (2, 2, 3, 4)),
    ],
)
def test_one_along_the_images_own_axes_may_follow_a_stack(transforms, shape):
    assert IMAGES.pipe(transforms).observation_spec["image"].shape == shape


def test_bounds_that_an_action_stream_leaves_are_not_trusted():
    env = Clock(action_spec=jf.Box(-1, 1, ()))
    for fit in jf.ClipAction(), jf.RescaleAction():
        with pytest.raises(ValueError, match=r"which OnAction\(Scale\(10.0\)\) may leave"):
            env.pipe(jf.OnAction(jf.Scale(10.0)), fit)
    env.pipe(jf.OnAction(jf.Smooth(0.5), jf.Noise(0.1)), jf.ClipAction())
    scaled = env.pipe(jf.OnAction(jf.Scale(10.0), spec=jf.Box(-0.1, 0.1, ())), jf.ClipAction())
    assert scaled.step(KEY, scaled.init(KEY)[0], 5.0)[1].info["action"] == 1


WEIGHT = 1.0


def test_a_new_pipe_sees_what_its_functions_now_read(monkeypatch):
    config, settings, table, traces = {"a": 1}, types.SimpleNamespace(b=1.0), np.ones(1, "f"), []

    def weight():
        return WEIGHT * config["a"] * settings.b * table[0]

    def shaped(timestep, state, action):
        traces.append(None)
        return timestep._replace(reward=weight() * timestep.reward)

    def reward(transform=None):
        env = Clock().pipe(transform or jf.Rewrite(shaped))
        return env.step(KEY, env.init(KEY)[0], 0.0)[1].reward

    kept = jf.Rewrite(shaped)
    assert reward() == 1
    for expected, config["a"] in (-1, -1), (-2, -2):
        assert reward() == reward(kept) == expected
    settings.b, table[0] = 2.0, 3.0
    monkeypatch.setitem(globals(), "WEIGHT", 0.5)
    assert reward() == -6
    first, second = (jax.tree.structure(Clock().pipe(jf.Rewrite(shaped))) for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Clock().vectorize(10**9), "num_envs=1000000000 is out of range"),
        (lambda: LARGE.vectorize(10**7), "num_envs=10000000 would take 2.4 TiB"),
        (lambda: jf.Replay(LARGE, 10**8), "capacity=100000000 would take"),
        (lambda: jf.Replay(Clock(), 10**9), "capacity=1000000000 is out of range"),
        (lambda: jf.evaluate(Clock(), None, KEY, 10**9), "num_episodes=1000000000 is out of range"),
        (lambda: Clock().pipe(jf.Levels({"length": np.broadcast_to(1, 10**10)})), r"len\(table"),
    ],
)
def test_a_size_beyond_any_machine_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


LARGE = Clock(view=lambda t: jnp.zeros((256, 256)))
