import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import LogWrapper

import jaxframes as jf
from tests.envs import KEY, play, roll, same
from tests.sweeps import sweep

pytestmark = pytest.mark.third_party
SIX_VALUES = hasattr(gymnax.environments.environment.Environment, "is_truncated")
# One downloads its data. In gymnax 0.0.9 the other's own step fails: its reset mixes up fields.
LEFT_OUT = ["MNISTBandit-bsuite"] + ([] if SIX_VALUES else ["SimpleBandit-bsuite"])
NAMES = [name for name in gymnax.registered_envs if name not in LEFT_OUT]
QUICK = ["CartPole-v1", "Catch-bsuite", "DiscountingChain-bsuite", "Breakout-MinAtar"]
EVERY_ENV = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NAMES]


@pytest.mark.parametrize("name", EVERY_ENV)
@pytest.mark.every_jax
def test_transitions_are_the_backends_for_the_same_keys(name):
    raw, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=12)
    env = jf.from_gymnax(name, params).pipe(jf.AutoReset())
    (state, timestep), (observation, raw_state) = env.init(KEY), raw.reset(KEY, params)
    same(timestep.observation, observation, 1e-6)
    endings, spec, sample = 0, env.observation_spec, jax.jit(env.action_spec.sample)
    for key in jax.random.split(KEY, 30):
        action = sample(key)
        # From our state, so that rounding does not add up in a chaotic env.
        observation, raw_state, reward, *flags, info = raw.step(key, state.env, action, params)
        state, timestep = env.step(key, state, action)
        same((timestep.observation, timestep.reward), (observation, reward.reshape(())), 1e-5)
        same(timestep.done, np.any(flags))
        assert spec.contains(timestep.final_observation)
        if SIX_VALUES:
            same((timestep.terminated, timestep.truncated), tuple(flags))
            same(timestep.final_observation, info["final_observation"], 1e-5)
        if name != "DeepSea-bsuite":  # Its own step carries two counters across resets.
            same(state.env, raw_state, 1e-5)
        endings += int(timestep.done)
    assert endings >= 2


@pytest.mark.parametrize("name", sweep(NAMES, every=5))
@pytest.mark.slow
def test_the_contract(name):
    jf.testing.check_env(jf.from_gymnax(name))


def test_a_transform_free_pipe_is_step_env():
    raw, params = gymnax.make("MountainCarContinuous-v0")
    env = jf.from_gymnax(raw).pipe()
    state, _ = env.init(KEY)
    observation, raw_state, reward, *_ = raw.step_env(KEY, state.env, jnp.array([0.5]), params)
    state, timestep = env.step(KEY, state, 0.5)
    same((state.env, timestep.observation, timestep.reward), (raw_state, observation, reward), 1e-6)
    assert env.backend is raw


@pytest.mark.parametrize(
    ("name", "limit", "terminated"),
    [
        ("CartPole-v1", 2, False),
        ("Breakout-MinAtar", 2, False),
        ("Pong-misc", 2, False),
        ("DiscountingChain-bsuite", 2, False),
        ("Catch-bsuite", 9, True),
    ],
)
def test_the_time_limit_is_a_truncation(name, limit, terminated):
    params = jf.from_gymnax(name).params.replace(max_steps_in_episode=limit)
    steps = play(jf.from_gymnax(name, params), [0] * limit)
    assert not steps.done[:-1].any()
    assert (steps.terminated[-1], steps.truncated[-1]) == (terminated, True)


@pytest.mark.every_jax
def test_parameters_differ_for_each_env_and_each_episode():
    def draw(key, params):
        return params.replace(g=jax.random.uniform(key, minval=5, maxval=15))

    env = jf.from_gymnax("Pendulum-v1", randomize=draw)
    params = env.params.replace(max_steps_in_episode=np.array([2, 3]))
    batch = env.pipe(jf.AutoReset(strategy="lazy")).vectorize(2, params=params)
    _, steps = roll(batch, 6, record=["env_state", "truncated", "action"])
    same(steps.truncated.T, [[0, 1] * 3, [0, 0, 1] * 2])
    assert list(steps.env_state.drawn) == ["g"] and len(np.unique(steps.env_state.drawn["g"])) == 5
    before, after = (jax.tree.map(lambda x, t=t: x[t, 1], steps.env_state) for t in (3, 4))
    drawn = env.params.replace(g=before.drawn["g"])
    same(after.state, env.backend.step_env(KEY, before.state, steps.action[4, 1], drawn)[1], 1e-5)
    with pytest.raises(ValueError, match="cached"):
        env.pipe(jf.AutoReset(strategy="cached"))


def test_an_env_made_again_has_the_same_structure():
    def structure(size):
        return jax.tree.structure(jf.from_gymnax(gymnax.make("DeepSea-bsuite", size=size)).pipe())

    assert structure(4) == structure(4) != structure(5)


@pytest.mark.slow
def test_64_bit_mode():
    with jax.enable_x64():
        env = jf.from_gymnax("Pendulum-v1").pipe(jf.FrameSkip(2, interpolation="linear"))
        jf.testing.check_env(env.pipe(jf.AutoReset(), jf.FrameStack(2)), num_steps=3)


def test_an_env_whose_step_would_be_bypassed_is_refused():
    raw = gymnax.make("CartPole-v1")[0]
    with pytest.raises(TypeError, match="EpisodeStats for LogWrapper"):
        jf.from_gymnax(LogWrapper(raw))
    with pytest.raises(TypeError, match="overrides step"):
        jf.from_gymnax(type("Mine", (type(raw),), {"step": lambda *_: None})())


@pytest.mark.integration
def test_craftax():
    env = jf.from_gymnax("Craftax-Classic-Symbolic-v1")
    raw, params = env.backend, env.params.replace(max_timesteps=3)
    env = jf.from_gymnax(raw, params)
    state, timestep = env.init(KEY)
    same(timestep.observation, raw.reset(KEY, params)[0], 1e-6)
    for key in jax.random.split(KEY, 3):
        observation, _, reward, done, _ = raw.step(key, state, 2, params)
        state, timestep = env.step(key, state, 2)
        same(
            (timestep.observation, timestep.reward, timestep.done),
            (observation, reward, done),
            1e-6,
        )
    assert timestep.truncated and not timestep.terminated
    assert env.observation_spec.contains(2 * timestep.observation)  # It declares [0, 1] untruly.
    dying = state.replace(player_health=0 * state.player_health, timestep=0 * state.timestep)
    timestep = env.step(KEY, dying, 0)[1]
    assert timestep.terminated and not timestep.truncated


@pytest.mark.third_party
def test_a_step_that_adds_only_a_reset_may_be_bypassed():
    class WithLevels(type(gymnax.make("CartPole-v1")[0])):
        def reset_env(self, key, params, level):
            return super().reset_env(key, params)

        def reset(self, key, params=None, level=None):
            return self.reset_env(key, params, level)

        def step(self, key, state, action, params=None, level=None):
            raise AssertionError

    with pytest.raises(TypeError, match=r"bypass_step=True.*jf\.Adapter"):
        jf.from_gymnax(WithLevels())
    envs = jf.from_gymnax(WithLevels(), bypass_step=True), jf.from_gymnax("CartPole-v1")
    same(*(jf.rollout(env, None, KEY, 3)[1] for env in envs))
