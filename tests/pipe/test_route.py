"""What goes down the layers and what comes up, where features meet."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests import odd_transforms as odd
from tests.envs import KEY, Clock, DrawnSlope, Slope, roll, same, standing, windy

TABLE = Slope().params | {"slope": jnp.array([10.0, 20.0])}


def unit(shape=()):
    return jf.freeze(jf.Normalize(epsilon=0), (np.zeros(shape), np.ones(shape)))


class Replaying(jf.Transform):
    """A user's own reset, which puts its first start back."""

    stage = "reset"

    def attributes(self, env):
        return {"reset_mode": "same_step"}

    def init(self, env, key):
        inner, start = env.init(key)
        return (inner, (inner, start.observation)), start

    def step(self, env, key, state, action):
        inner, timestep = env.step(key, state[0], action)
        now = inner, timestep.observation
        inner, shown = jax.tree.map(lambda a, b: jnp.where(timestep.done, a, b), state[1], now)
        return (inner, state[1]), timestep._replace(observation=shown, first=timestep.done)


class StartsFirst(odd.Join):
    """Makes its start before it steps."""

    def step(self, env, key, state, action):
        fresh, start = env.init(key)
        inner, timestep = env.step(key, state[0], action)
        again = timestep.done & (state[1] + 1 < self.count)
        new = fresh, odd.showing(timestep, start.observation)._replace(terminated=False)
        inner, shown = jax.tree.map(lambda a, b: jnp.where(again, a, b), new, (inner, timestep))
        return (inner, state[1] + timestep.done.astype(int)), shown


class Delegating(jf.Transform):
    def init(self, env, key):
        return jf.Trial(2).init(env, key)

    def step(self, env, key, state, action):
        return jf.Trial(2).step(env, key, state, action)


@pytest.mark.every_jax
@pytest.mark.parametrize("join", [odd.Join(2, wipes=True), StartsFirst(2), Delegating()], ids=repr)
def test_what_lasts_and_the_report_cross_a_users_restart(join):
    env = Slope().pipe(odd.Seniority(), join, jf.AutoReset())
    steps = roll(env, 6, policy=standing, record=["reward", "env_state"])[1]
    same((steps.reward, steps.env_state["t"]), ([1, 1, 3, 3, 5, 5], [1, 2] * 3))
    same(tuple(jax.jit(lambda: jf.evaluate(env, standing, KEY, 2))()), ([4, 4], [4, 4]))


def test_gradients_cross_a_users_restart():
    def final(action, *lasting):
        env = Slope().pipe(*lasting, odd.Join(2))
        return jf.rollout(env, lambda *_: action, KEY, 4)[0].state.env["x"]

    assert jax.jit(jax.grad(lambda action: final(action, odd.Seniority())))(0.5) == 2


def test_a_users_reset_that_replays_a_start_is_scored():
    same(tuple(jf.evaluate(Slope(3).pipe(Replaying()), standing, KEY, 3)), ([3] * 3, [3] * 3))


@pytest.mark.parametrize(
    ("reset", "times"),
    [
        (jf.AutoReset(strategy="cached"), [2, 3, 2, 3]),
        (jf.AutoReset(strategy="lazy"), [2, 3, 2, 3]),
        (jf.AutoReset(mode="next_step"), [2, 3, 1, 2]),
    ],
)
def test_the_recorded_state_is_not_that_of_a_starts_own_steps(reset, times):
    env = Slope(3).pipe(odd.WarmUp(), reset).vectorize(2)
    carry, steps = roll(env, 4, policy=standing, record=["env_state"])
    same(steps.env_state["t"][:, 0], times)
    assert jax.tree.structure(carry[:2]) == jax.tree.structure(env.init(KEY))


def test_a_rollout_that_records_states_shows_its_policy_the_plain_pipe():
    env = Clock(9).pipe(jf.FrameSkip(2, substeps=True))

    def policy(key, timestep, _, state):
        assert jax.tree.structure((state, timestep)) == jax.tree.structure(env.init(KEY))
        return 0.0

    steps = roll(env, 2, policy=policy, pass_state=True, record=["env_state", "info", "valid"])[1]
    same(jf.flatten_substeps(steps).env_state, [1, 2, 3, 4])


def test_a_new_table_holds_at_once_over_what_randomize_drew():
    old, new = (DrawnSlope(windy).pipe(jf.Levels(TABLE | {"slope": [x, x]})) for x in (5, 50))
    state = old.init(KEY)[0]
    assert new.step(KEY, state, 0.0)[1].reward == new.backend_params(state)["slope"] == 50
    assert new.backend_params(state)["wind"] == old.backend_params(state)["wind"] > 100


def test_a_parameter_that_the_table_sets_for_all_rows_takes_no_value_for_each_env():
    env = Slope().pipe(jf.Levels(TABLE | {"wind": 5.0}))
    with pytest.raises(ValueError, match=r"params\['wind'\] has a value for each env"):
        env.vectorize(2, params=Slope().params | {"wind": [7.0, 8.0]})


def test_parameters_may_be_text():
    class Named(Slope):
        leaf_fields = ()

        def observe(self, state):
            return super().observe(state) * len(self.params["ground"])

    env = Named().with_params(Slope().params | {"ground": "ice"})
    for ground in "ice", "sand":
        pipe = env.pipe(jf.Levels(TABLE | {"ground": ground}, weights=[0, 1]))
        assert jax.jit(lambda env: env.init(KEY)[1].observation[2])(pipe) == 20 * len(ground)
    with pytest.raises(ValueError, match="has rows, but no numbers"):
        env.pipe(jf.Levels(TABLE | {"ground": np.array(["ice", "sand"])}))


def test_recorded_states_start_with_what_was_drawn_and_a_rewrite_sees_the_backends():
    env = DrawnSlope(windy)
    steps = roll(env, 1, policy=standing, record=["env_state", "next_observation"])[1]

    def observe(state, params):
        return Slope().with_params(params).observe(state)

    shown = jf.Rewrite(lambda timestep, state, _: timestep._replace(reward=state["t"]))
    pipe = env.pipe(jf.Levels(states=steps.env_state, observe=observe), shown)
    state, start = pipe.init(jax.random.key(7))
    same(start.observation, steps.next_observation[0])
    assert pipe.step(KEY, state, 0.0)[1].reward == 2


class Geared(Slope):
    @property
    def action_spec(self):
        return jf.Box(-self.params["slope"], self.params["slope"], ())


class Windward(jf.StepTransform):
    def on_action(self, env, state, action, key):
        return state, action + env.params["wind"]


def test_a_controller_runs_on_the_parameters_that_training_did_or_refuses():
    def command(env):
        return jf.Controller(env, lambda *_: 1.0).init(jnp.zeros(4))[1]

    assert command(Slope().pipe(Windward(), jf.Levels(TABLE | {"wind": 0.5}))) == 1.5
    assert command(Geared().pipe(jf.Levels(TABLE), jf.RescaleAction())) == 20
    for env in [
        Geared().pipe(jf.RescaleAction(), jf.Levels(TABLE)),
        Geared().pipe(jf.RescaleAction()).vectorize(2, params=TABLE),
        Slope().pipe(Windward(), jf.Levels(TABLE | {"wind": [0.0, 1.0]})),
    ]:
        with pytest.raises(ValueError, match="parameters that differ by env or by level"):
            command(env)


@pytest.mark.parametrize("flag", ["done", "valid", "truncated"])
def test_a_controller_refuses_a_policy_that_reads_the_last_episodes_ending(flag):
    def policy(key, timestep, _):
        return getattr(timestep, flag).astype(float)

    with pytest.raises(ValueError, match=r"The commands depend on timestep\.(term|valid|trunc)"):
        jf.Controller(Slope().pipe(jf.TimeLimit(2), jf.AutoReset()), policy)


def two_recorded():
    def episode(start):
        flags = {"terminations": [0, 1], "truncations": [0, 0]}
        return {
            "observations": start + np.arange(3.0),
            "actions": [0, 0],
            "rewards": [0, 0],
        } | flags

    return jf.from_episodes([episode(0), episode(5)])


def test_a_tools_own_reset_gives_what_one_at_the_end_would():
    same(jf.play_back(two_recorded().pipe(unit(), odd.Progress()))[1].reward, [1] * 4)
    same(jf.play_back(two_recorded().pipe(unit(), odd.BlankStart()))[1].observation, [0, 1, 0, 6])
    with pytest.raises(ValueError, match=r"where Progress\(\) would give other values"):
        jf.play_back(two_recorded().pipe(jf.Normalize(), odd.Progress()))


@pytest.mark.every_jax
def test_same_starts_holds_for_noise_in_a_pipe_without_a_reset():
    def last(env):
        options = {"same_starts": True, "record": "final_observation"}
        return jax.jit(lambda: jf.evaluate(env, standing, KEY, 3, **options))().final_observation

    env = Slope().pipe(unit(4), jf.Noise(1.0))
    same(last(env.vectorize(2)), last(env), 1e-6)
    env = Slope().pipe(jf.NormalizeReward(0.9), jf.Noise(1.0))  # Its reset goes before both.
    same(last(env.vectorize(2)), last(env), 1e-6)


def test_evaluation_runs_under_the_longest_time_limit():
    same(jf.evaluate(Slope().pipe(jf.TimeLimit(2**31 - 1)), standing, KEY, 1).episode_length, [2])


@pytest.mark.every_jax
def test_a_users_restart_over_two_lasting_layers_gives_each_its_own_state():
    levels = jf.Levels(seeds=3, advance=lambda key, level, _: (level + 1) % 3)
    env = Slope(1).pipe(levels, odd.Seniority(), jf.NoopReset(1), odd.Join(3), jf.AutoReset())
    with jax.debug_key_reuse():  # The relay runs that transform twice.
        steps = roll(env, 4, jax.random.key(0), standing)[1]
    same(steps.info["level"], [0, 1, 2, 0])
