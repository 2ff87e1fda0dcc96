import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from scipy.stats import chisquare

import jaxframes as jf
from tests.envs import KEY, Cliff, DrawnSlope, Slope, fails_when_run, roll, same, standing, windy

TABLE = Slope().params | {"slope": jnp.array([10.0, 20.0, 30.0])}


def in_turn(key, level, timestep):
    return (level + 1) % 3


def run(env, num_steps):
    return jax.device_get(roll(env, num_steps, policy=standing)[1])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_an_episode_starts_steps_and_reports_on_one_row(mode):
    env = Slope().pipe(jf.FrameStack(2), jf.Levels(TABLE), jf.AutoReset(mode=mode)).vectorize(6)
    steps = run(env, 9)
    slope = 10.0 * (steps.info["level"][steps.valid] + 1)
    assert set(slope) == {10, 20, 30}
    same(steps.reward[steps.valid], slope)
    for stacks in steps.observation, steps.next_observation:
        same(stacks[steps.valid][..., 2], np.stack([slope, slope], -1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights",
    [
        None,
        [0, 3, 0, 1, 6, 0],
        np.array([True, False, True, True, False, False]),
        jnp.array([1, 2, 3, 4, 5, 0], jnp.bfloat16),
        jnp.array([3e38, 3e38, 0, 1e38, 3e38, 2e38]),
        jnp.array([1.0, 2, 3, 0, 2, 1]) * 1e-36,
        np.exp([700, 701, 0, 699, 700, 700]) * [1, 1, 0, 1, 1, 1],
        np.exp([-200, -201, -np.inf, -199, -200, -200]),
    ],
    ids=["even", "integers", "flags", "narrow", "huge", "tiny", "above float32", "below float32"],
)
def test_draws_pass_a_chi_squared_test(weights):
    levels = jf.Levels(Slope(1).params | {"slope": range(6)}, weights=weights)
    if getattr(weights, "dtype", None) == jnp.float32:
        levels = levels._replace(weights=weights)  # As a learner does, past the constructor.
    drawn = run(Slope(1).pipe(levels, jf.AutoReset()).vectorize(2000), 4).info["level"]
    shares = np.ones(6) if weights is None else np.asarray(weights).astype(float)
    shares, seen = shares / shares.sum(), np.bincount(drawn.ravel(), minlength=6)
    assert not seen[shares == 0].any()
    assert chisquare(seen[shares > 0], drawn.size * shares[shares > 0]).pvalue > 0.001
    # One episode's level says nothing of the next's.
    assert abs((drawn[1:] == drawn[:-1]).mean() - (shares**2).sum()) < 0.025


@pytest.mark.slow
def test_no_row_of_weight_zero_is_drawn_from_a_large_table():
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=100_000) * (rng.random(100_000) < 0.01)
    levels = jf.Levels(Slope().params | {"slope": np.arange(100_000)}, weights=weights)
    state, _ = Slope().pipe(levels).vectorize(500_000).init(KEY)
    assert (weights[state.transforms[0].level] > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_lazy_and_sharded_resets_equal_masked_ones(mode):
    def wander(key, level, timestep):
        return jax.random.randint(key, (), 0, level + 2) % 3

    def steps(levels, strategy, **options):
        start = jf.StartFrom(lambda key, s: s | {"x": 9 * s["x"]}, observe=Slope().observe)
        reset = jf.AutoReset(mode=mode, strategy=strategy)
        return run(Slope(3).pipe(start, jf.Trial(2), levels, reset).vectorize(40, **options), 12)

    for levels in jf.Levels(TABLE, weights=[1, 2, 3]), jf.Levels(TABLE, advance=wander):
        masked = steps(levels, "masked")
        assert set(masked.info["level"][-1]) == {0, 1, 2}
        same(steps(levels, "lazy", sharding=Mesh(jax.devices(), "envs")), masked, 1e-6)


def test_advance_sees_the_last_timestep_of_the_layers_beneath():
    def by_return(key, level, timestep):
        return timestep.info["episode_return"].astype(int) // 20 % 3

    transforms = jf.EpisodeStats(), jf.Levels(TABLE, advance=by_return), jf.OnReward(jf.Scale(0.0))
    steps = run(Slope().pipe(*transforms, jf.AutoReset()), 8)
    assert steps.info["level"].tolist() == [0, 0, 1, 1, 2, 2, 0, 0]


def test_reset_where_moves_on_only_from_an_episode_that_took_a_step():
    env = Slope().pipe(jf.Levels(TABLE, advance=in_turn), jf.AutoReset()).vectorize(2)
    carry = env.step(KEY, env.init(KEY)[0], jnp.zeros(2))
    for _ in range(2):
        carry = jf.reset_where(env, KEY, *carry, [True, False])
        assert carry[1].observation[:, 2].tolist() == [20, 10]
        assert env.backend_params(carry[0])["slope"].tolist() == [20, 10]


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_what_the_table_leaves_alone_stays_the_envs(traced):
    def shown(make, table):
        def start(table):
            env = make(jf.Levels(table, advance=in_turn))
            state, timestep = env.step(KEY, env.init(KEY)[0], jnp.zeros(2))
            params = env.backend_params(state)
            return timestep.observation[:, 2:], params["slope"], params["wind"]

        seen, slope, wind = (jax.jit(start) if traced else start)(table)
        same(seen, np.stack([slope, np.broadcast_to(wind, 2)], 1))
        return seen

    def per_env(levels):
        return Slope().pipe(levels).vectorize(2, params=Slope().params | {"wind": [1.0, 2.0]})

    def drawn(levels):
        return DrawnSlope(windy).pipe(levels).vectorize(2)

    same(shown(per_env, TABLE), [[10, 1], [10, 2]])
    slope, wind = shown(drawn, TABLE).T
    assert (slope == 10).all() and (wind > 100).all() and wind[0] != wind[1]
    same(shown(drawn, TABLE | {"wind": 7.0}), [[10, 7], [10, 7]])


def test_a_transform_above_reads_the_row_and_may_replace_it():
    class Steeper(jf.Transform):
        def step(self, env, key, state, action):
            params = env.backend_params(state[0])
            steeper = env.with_params(params | {"slope": params["slope"] + 1})
            return super().step(steeper, key, state, action)

    env = Slope().pipe(jf.Levels(TABLE, advance=in_turn), Steeper(), jf.AutoReset())
    assert run(env, 4).reward.tolist() == [11, 11, 21, 21]


def test_new_weights_and_a_new_table_need_no_new_compilation():
    traces = []

    def make(table, weights):
        return Slope().pipe(jf.Levels(table, weights=weights), jf.AutoReset()).vectorize(2)

    @jax.jit
    def shown(env):
        traces.append(None)
        return jf.rollout(env, standing, KEY, 1)[1].next_observation[0, 0, 2:]

    same(shown(make(TABLE, [1, 0, 0])), [10, 0])
    same(shown(make(TABLE, np.array([0, 0, 0.5]))), [30, 0])
    same(shown(make(TABLE | {"slope": [4, 5, 6], "wind": 3.0}, jnp.eye(3)[1])), [5, 3])
    assert len(traces) == 1


def test_a_shared_float_for_a_whole_number_is_kept_when_the_pipe_is_an_argument():
    env = Slope()._replace(params=Slope().params | {"wind": 0})
    env = env.pipe(jf.Levels(TABLE | {"wind": 2.5}))
    assert jax.jit(lambda env: env.init(KEY)[1].observation[3])(env) == 2.5


@pytest.mark.slow
def test_a_sweep_over_weights():
    def reward(weights):
        env = Slope().pipe(jf.Levels(TABLE, weights=weights), jf.AutoReset(strategy="lazy"))
        return jf.rollout(env.vectorize(2), standing, KEY, 3)[1].reward.mean()

    same(jax.jit(jax.vmap(reward))(jnp.eye(3)), [10, 20, 30])


def test_the_gradient_reaches_the_row_that_ran():
    def reward(env):
        return env.step(KEY, env.init(KEY)[0], 0.1)[1].reward

    def on_table(gains):
        return reward(Cliff().pipe(jf.Levels(Cliff().params | {"gain": gains}, weights=[0, 1])))

    plain = jax.jit(jax.grad(lambda gain: reward(Cliff(gain=gain))))(0.5)
    same(jax.jit(jax.grad(on_table))(jnp.array([0.3, 0.5])), [0, plain], 1e-6)


@pytest.mark.parametrize("asked", [3, -1, np.uint32(2**32 - 1)])
def test_a_level_out_of_range_raises(asked):
    levels = jf.Levels(Slope(1).params | {"slope": TABLE["slope"]}, advance=lambda *_: asked)
    with fails_when_run("outside the 3 that there are"):
        jax.block_until_ready(run(Slope(1).pipe(levels, jf.AutoReset()).vectorize(2), 2))


def test_a_level_that_no_episode_reaches_is_no_fault():
    levels = jf.Levels(TABLE, advance=lambda key, level, last: jnp.where(last.done, 1, 99))
    assert run(Slope().pipe(levels, jf.AutoReset()), 3).info["level"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("bad", [[0.0, 0, 0], [1.0, -1, 1], [1, np.nan, 1], [1, np.inf, 1]])
def test_bad_weights_raise_also_if_traced(bad):
    with pytest.raises(ValueError, match="give no chances"):
        jf.Levels(TABLE, weights=bad)
    with fails_when_run("bad weights"):
        jax.block_until_ready(first_step_by(jnp.array(bad)))


@jax.jit
def first_step_by(weights):
    env = Slope().pipe(jf.Levels(TABLE, weights=weights))
    return env.step(KEY, env.init(KEY)[0], 0.0)[1]


@pytest.mark.slow
@pytest.mark.third_party
def test_specs_and_the_time_limit_hold_on_every_row():
    env = jf.from_gymnax("Pendulum-v1")
    fast = env.pipe(jf.Levels(env.params.replace(max_speed=[4, 16], max_steps_in_episode=50)))
    assert (fast.observation_spec.high[2], fast.time_limit) == (16, 50)
    uneven = jf.Levels(env.params.replace(max_steps_in_episode=[300, 2]), weights=[0, 1])
    assert env.pipe(uneven).time_limit is None
    assert env.pipe(jf.TimeLimit(250), uneven).time_limit == 250
    assert roll(env.pipe(uneven), 2)[1].truncated.tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"weights": [1, 0, 2]}, {"advance": in_turn}])
def test_it_keeps_the_contract(options):
    jf.testing.check_transform(jf.Levels(TABLE, **options), Slope())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Slope().pipe(jf.Levels({"slope": [1, 2]})), "Start from env.params"),
        (lambda: Slope().pipe(jf.Levels(Slope().params)), "no leaf with a leading axis"),
        (lambda: Slope().pipe(jf.Levels(TABLE | {"wind": [1, 2]})), "these numbers of rows"),
        (lambda: Slope().pipe(jf.Levels(TABLE | {"wind": np.ones((3, 2))})), r"\['wind'\] has sh"),
        (lambda: Slope().pipe(jf.Levels(TABLE | {"slope": []})), r"has shape \(0,\)"),
        (lambda: Slope().pipe(jf.Levels(TABLE, weights=[1, 2])), "there are 3 levels"),
        (lambda: Slope().pipe(jf.Levels(TABLE, advance=lambda *_: 1.0)), "Return one integer"),
        (lambda: Slope()._replace(params=None).pipe(jf.Levels(TABLE)), "env.params is None"),
        (lambda: Slope().pipe(jf.Levels(TABLE), jf.Levels(TABLE)), "twice"),
        (lambda: Slope().pipe(jf.AutoReset(), jf.Levels(TABLE)), "wrong order"),
        (lambda: Slope().pipe(jf.Levels(TABLE), jf.AutoReset(strategy="cached")), "Levels"),
        (lambda: Slope().pipe(jf.Levels(TABLE)).with_params(Slope().params), "chooses them"),
        (lambda: Slope().pipe(jf.Levels(TABLE)).vectorize(3, params=TABLE), "chooses it too"),
        (lambda: Slope().vectorize(3, params=TABLE).pipe(jf.Levels(TABLE)), "chooses it too"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "transform", [jf.Levels(TABLE), jf.Trial(2), jf.StartFrom(lambda key, state: state)], ids=repr
)
def test_a_host_env_is_refused(transform):
    with pytest.raises(ValueError, match=r"runs on the host.*where it starts"):
        jf.from_gymnasium(gymnasium.make_vec("CartPole-v1", 2)).pipe(transform)
