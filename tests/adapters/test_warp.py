"""MuJoCo Warp, against Playground's own batched steps and against plain MuJoCo's bouncing ball.

Warp builds kernels for each model, so the tests that run something share a few.
"""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax.sharding import Mesh

import jaxframes as jf
from jaxframes.pipe import fresh_starts
from tests.envs import KEY, fails_when_run, roll, same
from tests.export.test_brax import old_jax_function  # noqa: F401 (a fixture)
from tests.sweeps import EXHAUSTIVE, sweep

pytestmark = pytest.mark.integration
exhaustive = pytest.mark.skipif(not EXHAUSTIVE, reason="it compiles for long: set EXHAUSTIVE=1")
PHYSICS = "qpos", "qvel", "qacc_warmstart", "ctrl", "act", "time"


def playground(name="HopperHop", **options):
    return jf.from_playground(name, impl="warp", naconmax=256, **options)


def own_steps(backend, states, actions, num_substeps):
    """What Playground's batched step gives from each of these states, and the summed rewards."""
    own = jax.jit(jax.vmap(backend.reset))(jax.random.split(jax.random.PRNGKey(0), len(actions)))
    own = own.replace(data=own.data.replace(**{x: getattr(states.data, x) for x in PHYSICS}))
    step, total = jax.jit(jax.vmap(backend.step)), 0
    for _ in range(num_substeps):
        own = step(own, actions)
        total += own.reward
    return own, total


TASKS = [("HopperHop", "auto"), ("CartpoleBalance", "masked"), ("WalkerWalk", "lazy")]


@pytest.mark.parametrize(("name", "strategy"), sweep(TASKS, 3))
def test_a_pipe_takes_playgrounds_own_steps_across_resets(name, strategy):
    task = playground(name, episode_length=15)
    env = task.pipe(jf.FrameSkip(2), jf.AutoReset(strategy=strategy)).vectorize(3)
    (state, timestep), keys = env.init(KEY), jax.random.split(KEY, 26)
    # The first env is a step ahead, so that each reset leaves some envs alone.
    push = jnp.zeros((3, task.backend.action_size))
    state, _ = jf.step_where(env, KEY, state, timestep, push, jnp.arange(3) == 0)
    before, actions, timesteps = [], [], []
    for key in keys:
        before.append(env.backend_state(state))
        actions.append(jax.random.uniform(key, push.shape, minval=-1))
        state, timestep = env.step(key, state, actions[-1])
        timesteps.append(timestep)
    before, actions, ours = (
        jax.tree.map(lambda *x: np.concatenate(x), *x) for x in (before, actions, timesteps)
    )
    for count in 1, 2:  # An episode's last step has one sub-step.
        own, reward = own_steps(task.backend, before, actions, count)
        rows = ours.info["num_substeps"] == count
        same((ours.final_observation[rows], ours.reward[rows]), (own.obs[rows], reward[rows]), 1e-4)
    same(ours.first.reshape(-1, 3).sum(0), [3, 3, 3])
    same(ours.first, ours.info["num_substeps"] == 1)
    assert len(np.unique(ours.observation[ours.first], axis=0)) == 9
    assert name == "CartpoleBalance" or own.data._impl.nacon.sum() > 0


def test_playgrounds_action_repeat_and_a_loaded_env():
    from mujoco_playground import registry

    loaded = registry.load("HopperHop", config_overrides={"naconmax": 256, "action_repeat": 2})
    env = jf.from_playground(loaded).vectorize(3)
    state, push = env.init(KEY)[0], jnp.full((3, 4), 0.5)
    own, reward = own_steps(loaded, env.backend_state(state), push, 2)
    timestep = env.step(KEY, state, push)[1]
    assert loaded.mjx_model.impl.value == "warp"
    same((timestep.observation, timestep.reward), (own.obs, reward), 1e-4)


def test_braxs_ppo_takes_updates(old_jax_function):  # noqa: F811
    from brax.training.agents.ppo import networks, train

    env = jf.to_brax(playground().pipe(jf.FrameStack(2), jf.Flatten()))
    small = dict.fromkeys(("policy_hidden_layer_sizes", "value_hidden_layer_sizes"), (4,))
    sizes = {"num_envs": 4, "num_eval_envs": 2, "batch_size": 4, "num_minibatches": 1}
    seen = []
    train.train(
        env,
        wrap_env_fn=env.wrap_env_fn,
        num_timesteps=32,
        episode_length=3,
        unroll_length=4,
        num_evals=2,
        run_evals=EXHAUSTIVE,
        max_devices_per_host=1,
        network_factory=functools.partial(networks.make_ppo_networks, **small),
        policy_params_fn=lambda _, __, params: seen.append(jax.tree.leaves(params[1])[0]),
        **sizes,
    )
    assert np.isfinite(seen[-1]).all() and not np.array_equal(seen[0], seen[-1])


XML = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <geom name="floor" type="plane" size="1 1 1"/>
    <body><joint name="up" type="slide" axis="0 0 1"/><geom name="ball" size="0.1"/></body>
  </worldbody>
  <actuator><motor joint="up"/></actuator>
  <sensor><contact geom1="ball" geom2="floor" data="found"/></sensor>
</mujoco>
"""


class Ball(jf.Adapter):
    """A user's own env. It observes its height, its speed, and whether it touches the floor."""

    action_spec = jf.Box(-1, 1, (1,))

    def __init__(self, randomize=None, naconmax=64, **sizes):
        import mujoco
        from mujoco import mjx

        self.sizes = {"naconmax": naconmax, "njmax": 8} | sizes
        model = mujoco.MjModel.from_xml_string(XML)
        super().__init__("Ball", model, mjx.put_model(model, impl="warp"), randomize)

    def reset_backend(self, key, model):
        from mujoco import mjx

        data = mjx.make_data(self.backend, impl="warp", **self.sizes)
        data = data.replace(qpos=jax.random.uniform(key, (1,), jnp.float32, 0.1, 0.105))
        return (data := mjx.forward(model, data)), observe(data), None

    def step_backend(self, key, data, action, model):
        from mujoco import mjx

        data = mjx.step(model, data.replace(ctrl=action.astype(jnp.float32)))
        return data, jf.TimeStep.transition(observe(data), data.qpos[0])


class PlainBall(jf.Env):
    observation_spec, action_spec = jf.Box(shape=(3,)), Ball.action_spec

    def __init__(self):
        self.ball = Ball()

    def init(self, key):
        data, observation, _ = self.ball.reset_backend(key, self.ball.params)
        return data, jf.TimeStep.start(observation)

    def step(self, key, data, action):
        return self.ball.step_backend(key, data, action, self.ball.params)


def observe(data):
    return jnp.concatenate([data.qpos, data.qvel, data.sensordata])


def idle(key, timestep, _):
    return jnp.zeros((*timestep.done.shape, 1))


def with_gravity(model, gravity):
    return model.tree_replace({"opt.gravity": jnp.asarray(gravity)[..., None] * jnp.eye(3)[2]})


def assert_falls_as_in_mujoco(steps, gravity=-9.81, num_substeps=1):
    """Each recorded step, from the height and the speed that it observed."""
    import mujoco

    model = mujoco.MjModel.from_xml_string(XML)
    steps, shape = jax.device_get(steps), steps.done.shape
    for at in np.ndindex(shape):
        data = mujoco.MjData(model)
        model.opt.gravity[2] = np.broadcast_to(gravity, shape)[at]
        data.qpos, data.qvel = steps.observation[at][:2]
        mujoco.mj_step(model, data, num_substeps)
        same(steps.next_observation[at], np.r_[data.qpos, data.qvel, data.sensordata], 1e-4)
    assert set(np.unique(steps.next_observation[..., 2])) == {0, 1} and steps.first[1:].any()


@pytest.mark.parametrize("sizes", sweep([{}, {"nvmax": 1}], 2))
def test_a_users_own_env_skips_and_resets_under_another_vmap(sizes):
    layers = jf.TimeLimit(6), jf.FrameSkip(2, substeps=True), jf.AutoReset(strategy="lazy")
    env = Ball(**sizes).pipe(*layers).vectorize(3)
    run = jax.vmap(lambda key: jf.rollout(env, idle, key, 7)[1], out_axes=1)
    assert_falls_as_in_mujoco(jax.jit(run)(jax.random.split(KEY, 2)), num_substeps=2)


def test_a_lazy_reset_calls_warp_once_however_many_envs_end():
    env = Ball().pipe(jf.TimeLimit(2), jf.AutoReset()).vectorize(64)
    state, action = jax.eval_shape(env.init, KEY)[0], np.zeros((64, *env.action_spec.shape), "f")
    rows = fresh_starts.for_flagged_rows
    with mock.patch.object(fresh_starts, "for_flagged_rows", wraps=rows) as spy:
        jax.jit(env.step).lower(KEY, state, action)
    assert spy.call_args.kwargs["chunk"] == 64


def test_each_env_has_its_own_model_and_device():
    ball, gravity = Ball(), np.array([-6.0, -9, -12, -15])
    env = ball.pipe(jf.TimeLimit(6), jf.AutoReset()).vectorize(
        4, params=with_gravity(ball.params, gravity), sharding=Mesh(jax.devices()[:2], "envs")
    )
    assert_falls_as_in_mujoco(roll(env, 8, policy=idle)[1], gravity)


@exhaustive
def test_a_model_is_drawn_for_each_episode():
    def heavier(key, model):
        return with_gravity(model, jax.random.uniform(key, minval=-15, maxval=-5))

    env = Ball(heavier).pipe(jf.TimeLimit(6), jf.AutoReset()).vectorize(3)
    steps = roll(env, 12, policy=idle)[1]
    gravity = np.repeat(steps.next_observation[::6, :, 1] / 0.01, 6, axis=0)
    assert len(np.unique(gravity)) == 6
    assert_falls_as_in_mujoco(steps, gravity)


def test_levels_are_evaluated_and_resumed():
    ball, gravity = Ball(), np.array([-6.0, -12])
    env = ball.pipe(jf.TimeLimit(6), jf.Levels(with_gravity(ball.params, gravity)), jf.AutoReset())
    env = env.vectorize(4)
    carry = jax.jit(env.init)(KEY)
    saved = serialization.to_bytes(jf.to_checkpoint(env, carry))
    fields = "observation", "next_observation", "terminated", "truncated", "first", "valid", "info"
    carry = jf.from_checkpoint(env, saved, like=carry)
    steps = roll(env, 8, policy=idle, start=carry, record=fields)[1]
    assert_falls_as_in_mujoco(steps, gravity[steps.info["level"]])
    if EXHAUSTIVE:
        same(jf.evaluate(env, idle, KEY, 4).episode_length, [6] * 4)


def test_hooks_may_call_mjx_and_read_sensors():
    from mujoco import mjx

    ball = Ball()

    def sunk(key, data):
        return mjx.forward(ball.params, data.replace(qpos=jnp.array([0.09])))

    def kicked(key, data):
        return data.replace(qvel=data.qvel + 3)

    def paid_for_touch(timestep, data, action):
        return timestep._replace(reward=data.sensordata[0], info={"data": data})

    layers = jf.Perturb(kicked, every=2), jf.Rewrite(paid_for_touch), jf.TimeLimit(3)
    env = ball.pipe(jf.StartFrom(sunk, observe=observe), *layers, jf.AutoReset()).vectorize(2)
    steps = roll(env, 6, policy=idle)[1]
    same(steps.observation[::3], np.broadcast_to([0.09, 0, 1], (2, 2, 3)), 1e-6)
    same(steps.reward[:, 0], [1, 1, 0] * 2)


def test_levels_take_a_bank_from_playgrounds_own_reset():
    task = playground("HopperHop", episode_length=2)
    bank = jax.jit(jax.vmap(task.backend.reset))(jax.random.split(jax.random.PRNGKey(0), 3))
    env = task.pipe(jf.Levels(states=bank)).vectorize(5)
    state, start = env.init(KEY)
    same(start.observation, bank.obs[state.transforms[-1].level], 1e-6)


@exhaustive
def test_replay_recorded_states_and_the_controller():
    env = Ball().pipe(jf.TimeLimit(6), jf.AutoReset(), jf.FrameStack(2)).vectorize(2)
    start = env.init(KEY)
    carry, steps = roll(env, 8, policy=idle, start=start)
    replay = jf.Replay(env, 64)
    batch = replay.sample(replay.extend(replay.init(start[1]), steps, carry.timestep), KEY, 16)
    pairs = np.stack([batch.observation, batch.next_observation], 1)
    recorded = np.stack([steps.observation, steps.next_observation], 2).reshape(16, -1)
    assert all((recorded == pair.ravel()).all(1).any() for pair in pairs)

    states = roll(env, 8, policy=idle, start=start, record=("env_state",))[1].env_state
    same(states.qpos[..., 0], steps.next_observation[..., -1, 0])

    controller = jf.Controller(env, lambda key, timestep, _: timestep.observation[0, :1])
    readings = steps.observation[:2, 0, -1]
    command = controller.offline(readings, np.arange(2) == 0)[-1]
    same(command, readings[0, :1])


@exhaustive
def test_the_checker_a_single_env_and_wide_floats():
    jf.testing.check_env(Ball(), num_steps=3)
    assert roll(Ball(), 2, policy=idle)[1].valid.all()
    alone = Ball().pipe(jf.TimeLimit(6), jf.AutoReset())
    assert_falls_as_in_mujoco(roll(alone, 8, policy=idle)[1])
    with jax.enable_x64():
        env = Ball().pipe(jf.TimeLimit(6), jf.AutoReset()).vectorize(2)
        assert_falls_as_in_mujoco(roll(env, 8, policy=idle)[1])


def test_contacts_that_do_not_fit_are_an_error():
    env = Ball(naconmax=2).pipe(jf.TimeLimit(9), jf.AutoReset()).vectorize(4)
    with fails_when_run("Raise naconmax=2, which all envs share"):
        jax.block_until_ready(roll(env, 8, policy=idle))


def reads_contacts(timestep, data, action):
    return timestep._replace(reward=data._impl.contact__dist.min())


def on_contact(key, data):
    return data.replace(qvel=data.qvel * data._impl.nacon)


@pytest.mark.parametrize(
    "layer",
    [
        jf.Rewrite(reads_contacts),
        jf.Perturb(on_contact),
        jf.StartFrom(on_contact, observe=observe),
        jf.StartFrom(lambda _, data: data, observe=lambda data: observe(on_contact(0, data))),
    ],
)
def test_a_hook_that_reads_the_contacts_is_refused(layer):
    with pytest.raises(ValueError, match=r"reads the contacts .* contact sensor"):
        Ball().pipe(layer)


def traced_step(env, action=None):
    action = jnp.zeros((env.num_envs, 1)) if action is None else action
    return env.step(KEY, env.init(KEY)[0], action)[1].reward.sum()


def test_a_step_that_reads_the_last_contacts_is_refused():
    class Sticky(Ball):
        def step_backend(self, key, data, action, model):
            return super().step_backend(key, on_contact(key, data), action, model)

    with pytest.raises(ValueError, match="Ball reads the contacts"):
        Sticky()
    with pytest.raises(AttributeError, match=r"Call mjx only in a jf\.Adapter"):
        jax.eval_shape(lambda: traced_step(PlainBall().vectorize(2)))
    env = Ball().vectorize(2)
    with pytest.raises(AttributeError, match="contact sensor"):
        env.backend_state(jax.eval_shape(env.init, KEY)[0])._impl.contact__dist.min()


def test_what_warp_cannot_do_is_refused():
    ball = Ball()
    env = ball.pipe(jf.FrameSkip(2), jf.AutoReset()).vectorize(2)
    with pytest.raises(ValueError, match=r"Warp has no derivative. Use impl='jax'"):
        jax.eval_shape(jax.grad(functools.partial(traced_step, env)), jnp.zeros((2, 1)))
    jax.eval_shape(
        jax.grad(lambda x: x * traced_step(env, jax.lax.stop_gradient(x * jnp.ones((2, 1))))), 1.0
    )

    def swept(gravity):
        return traced_step(env.with_params(with_gravity(ball.params, gravity)))

    with pytest.raises(ValueError, match=r"cannot vary params.opt.gravity"):
        jax.eval_shape(jax.vmap(swept), jnp.ones(3))
    jax.eval_shape(jax.vmap(swept), jnp.ones((3, 2)))

    terrains = ball.params.replace(hfield_data=jnp.zeros((2, 0)))
    with pytest.raises(ValueError, match=r"cannot vary params.hfield_data"):
        jax.eval_shape(lambda: traced_step(ball.vectorize(2, params=terrains)))
    with pytest.raises(ValueError, match="Balance uses MuJoCo Warp's renderer"):
        playground("CartpoleBalance", vision=True, **{"vision_config.nworld": 1})


@exhaustive
def test_cached_starts_and_resets_in_the_next_step():
    cached = Ball().pipe(jf.TimeLimit(6), jf.AutoReset(strategy="cached")).vectorize(2)
    assert_falls_as_in_mujoco(steps := roll(cached, 8, policy=idle)[1])
    same(steps.observation[6], steps.observation[0])
    later = Ball().pipe(jf.TimeLimit(6), jf.AutoReset(mode="next_step")).vectorize(2)
    steps = roll(later, 9, policy=idle)[1]
    assert_falls_as_in_mujoco(jax.tree.map(lambda x: np.delete(x, 6, axis=0), steps))
