import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, play, roll, same

pytestmark = pytest.mark.integration
LEGACY_KEY = jax.random.PRNGKey(0)


def pendulum(**options):
    return jf.from_brax("inverted_pendulum", backend="spring", **options)


def follows_the_raw_env(env, raw, num_steps):
    """Steps both until the episode ends, and returns our last timestep."""
    (state, timestep), raw_step = env.pipe().init(KEY), jax.jit(raw.step)
    same(timestep.observation, jax.jit(raw.reset)(LEGACY_KEY).obs, 1e-5)
    for _ in range(num_steps):
        action = jnp.ones(raw.action_size)
        expected = raw_step(state.env, action)
        state, timestep = env.pipe().step(KEY, state, action)
        same((timestep.final_observation, timestep.reward), (expected.obs, expected.reward), 1e-3)
        same(
            (timestep.terminated, timestep.info["metrics"]), (expected.done, expected.metrics), 1e-3
        )
        if timestep.done:
            break
    return timestep


def test_real_physics_to_the_fall():
    env = jf.from_brax("hopper", backend="spring")
    last = follows_the_raw_env(env, env.backend, 200)
    assert last.terminated and not last.truncated and "reward_forward" in last.info["metrics"]


def test_playground_with_its_time_limit():
    env = jf.from_playground("CartpoleBalance", episode_length=3)
    last = follows_the_raw_env(env, env.backend, 9)
    assert last.truncated and not last.terminated and "rng" not in last.info


def test_the_contract():
    jf.testing.check_env(pendulum(), num_steps=4)
    jf.testing.check_env(jf.from_playground("CartpoleBalance"), num_steps=4)


def test_a_created_env_keeps_its_limit_and_loses_its_auto_reset():
    from brax import envs

    steps = play(jf.from_brax(envs.create("fast", episode_length=2)), np.ones((2, 1)))
    same((steps.terminated, steps.truncated), ([0, 0], [0, 1]))
    assert steps.final_observation[1, 0] > 0
    for options in ({"batch_size": 2}, {"action_repeat": 2}):
        with pytest.raises(ValueError, match="vectorize, AutoReset or FrameSkip"):
            jf.from_brax(envs.create("fast", **options))


def test_physics_differ_for_each_env_and_episode_and_the_viewer_plays_every_substep():
    from brax.io import html

    def draw(key, sys):
        return sys.replace(gravity=sys.gravity * jax.random.uniform(key, minval=0.5, maxval=2))

    env = pendulum(randomize=draw)
    gear = env.params.actuator.gear
    params = env.params.tree_replace({"actuator.gear": jnp.stack([gear, 0 * gear])})
    batch = env.pipe(jf.FrameSkip(3, substeps=True), jf.AutoReset()).vectorize(2, params=params)
    fields = ["env_state", "info", "valid"]
    _, steps = roll(batch, 8, policy=lambda *_: jnp.ones((2, 1)), record=fields)
    flat = jf.flatten_substeps(steps)
    assert flat.done[:, 0].sum() >= 2 and not flat.done[:, 1].any()
    assert list(flat.env_state.drawn) == ["gravity"]
    assert len(np.unique(flat.env_state.drawn["gravity"][:, 0, 2])) > 2

    physics = jax.device_get(flat.env_state.state.pipeline_state)
    frames = [
        jax.tree.map(lambda x, t=t: x[t, 0], physics) for t in np.flatnonzero(flat.valid[:, 0])
    ]
    assert len(frames) == steps.info["num_substeps"][:, 0].sum()
    assert max(abs(frame.q[1]) for frame in frames) > 0.2  # The fall.
    assert len(html.render(env.params, frames)) > len(html.render(env.params, frames[:1]))


def test_rbg_keys_go_in_and_out():
    key = jax.random.key(0, impl="rbg")
    env = jf.from_brax("fast").pipe(jf.FrameSkip(2), jf.AutoReset())
    assert env.step(key, env.init(key)[0], [1.0])[1].info["num_substeps"] == 2
    export = jf.to_brax(env)
    assert export.step(export.reset(key), jnp.ones(1)).obs[0] > 0


def test_playgrounds_action_repeat_is_a_skip_with_the_same_stored_state():
    once, env = (
        jf.from_playground("PendulumSwingup", episode_length=6, action_repeat=n) for n in (1, 4)
    )
    start = once.init(KEY)
    state, _ = jf.from_checkpoint(
        env, jf.to_checkpoint(once, start), like=jax.eval_shape(env.init, KEY)
    )
    state, timestep = env.step(KEY, state, [0.5])
    assert jax.tree.structure((state, timestep)) == jax.tree.structure(start)
    same((state.env.data.time, jf.to_brax(env).dt), (4 * env.backend.dt,) * 2, 1e-5)
    assert env.time_limit == 2


@pytest.mark.parametrize(
    "bind", [lambda f, env: f.__get__(env), functools.partial, lambda f, env: lambda: f(env)]
)
def test_each_envs_parameters_reach_a_method_that_it_stored(bind):
    from brax.envs.fast import Fast

    class Geared(Fast):
        def __init__(self):
            super().__init__()
            self.sys, self._get_reward = {"gain": 1.0}, bind(Geared._dense_reward, self)

        def _dense_reward(self):
            return jnp.float32(self.sys["gain"])

        def step(self, state, action):
            return super().step(state, action).replace(reward=self._get_reward())

    env = jf.from_brax(Geared()).vectorize(2, params={"gain": jnp.array([2.0, 3.0])})
    same(roll(env, 1)[1].reward, [[2, 3]])


def test_playgrounds_own_randomizer_draws_for_each_env_and_episode():
    """Go1's model is a download, so its randomizer is given one with the same numbering."""
    import mujoco
    from mujoco import mjx
    from mujoco_playground._src.locomotion.go1.randomize import domain_randomize

    legs = "".join(f'<body pos="{i} 0 0"><joint/><geom size=".1"/></body>' for i in range(12))
    xml = f'<mujoco><worldbody><body><freejoint/><geom size="1"/>{legs}</body></worldbody></mujoco>'

    class Robot(type(jf.from_playground("CartpoleBalance").backend)):
        def __init__(self):
            super().__init__(swing_up=False, sparse=False, config_overrides={"impl": "jax"})
            self._mjx_model = mjx.put_model(mujoco.MjModel.from_xml_string(xml), impl="jax")

        action_size = 1

        def reset(self, rng):
            from mujoco_playground import State

            return State(None, self.mjx_model.geom_friction[0, :1], 0.0, 0.0, {}, {})

        def step(self, state, action):
            return self.reset(None)

    env = jf.from_playground(Robot(), randomize=domain_randomize)
    _, steps = roll(env.pipe(jf.TimeLimit(2), jf.AutoReset()).vectorize(8), 4)
    friction = np.asarray(steps.observation[..., 0])
    same(friction[::2], friction[1::2])
    assert len(np.unique(friction)) == 16 and 0.4 <= friction.min() < friction.max() <= 1


def test_freezing_with_braxs_own_statistics():
    from brax.training.acme import running_statistics

    batch = {"state": jax.random.normal(KEY, (50, 3)) * 3 + 1}
    one = {"state": batch["state"][0]}
    theirs = running_statistics.update(running_statistics.init_state(one), batch)
    ours = jf.freeze(jf.Normalize(clip=None), theirs)
    same(ours.init(one)[1], running_statistics.normalize(one, theirs), 1e-5)


def test_the_default_reset_has_the_values_and_the_gradients_of_a_masked_one():
    bare = jf.from_brax("inverted_pendulum", backend="spring")

    def run(weights, mass, **reset):
        inertia = bare.params.link.inertia
        link = bare.params.link.replace(inertia=inertia.replace(mass=inertia.mass * mass))
        env = bare.with_params(bare.params.replace(link=link))
        env = env.pipe(jf.TimeLimit(3), jf.AutoReset(stagger=True, **reset)).vectorize(64)

        def policy(key, timestep, _):
            return jnp.tanh(timestep.observation @ weights)

        steps = jf.rollout(env, policy, KEY, 5)[1]
        return jnp.sum(steps.next_observation**2), (steps.observation, steps.done)

    def with_gradient(**reset):
        graded = jax.value_and_grad(functools.partial(run, **reset), (0, 1), has_aux=True)
        return jax.jit(graded)(jnp.full((4, 1), 0.3), 1.5)

    assert "popcnt" in jax.jit(run).lower(jnp.zeros((4, 1)), 1.0).as_text()  # It is lazy.
    default = with_gradient()
    assert all(jnp.all(x != 0) for x in default[1])
    same(default, with_gradient(strategy="masked"), 1e-3)


def test_a_users_wrapper_is_not_taken_off_for_its_name():
    from brax import envs

    class ShapingAutoResetWrapper(envs.Wrapper):
        pass

    with pytest.raises(ValueError, match="wrapped in ShapingAutoResetWrapper"):
        jf.from_brax(ShapingAutoResetWrapper(envs.get_environment("fast")))
