"""One pipe under each of JAX's other ways to run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, roll, same

RBG = jax.random.key(0, impl="rbg")


def long_pipe(env, strategy="masked", mode="same_step"):
    return env.pipe(
        jf.EpisodeStats(),
        jf.NoopReset(2),
        jf.OnAction(jf.Delay((0, 1))),
        jf.FrameSkip(3, interpolation="linear", max_pool=2, substeps=True),
        jf.AutoReset(strategy=strategy, mode=mode),
        jf.Normalize(),
        jf.NormalizeReward(0.9),
        jf.FrameStack(2),
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: long_pipe(Dice((2,))).vectorize(2),
        pytest.param(lambda: long_pipe(Dice((2,)), "lazy").vectorize(2), marks=pytest.mark.slow),
        lambda: Clock(4).pipe(jf.FrameSkip(2), jf.AutoReset(strategy="lazy"), jf.FrameStack(2)),
        lambda: Clock(4).pipe(jf.ActionChunk(3), jf.Normalize(), jf.FrameStack(2)),
    ],
)
@pytest.mark.every_jax
def test_inside_a_users_shard_map(make):
    env, keys = make(), jax.random.split(KEY, 4)
    mesh, envs = Mesh(np.array(jax.devices("cpu")), ("envs",)), PartitionSpec("envs")

    def run(keys):
        _, steps = jf.rollout(env, None, keys[0], 4, compact=True)
        return jax.tree.map(lambda x: x[None], (steps.observation[:], steps.reward, steps.done))

    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=envs, out_specs=envs))(keys)
    same(jax.tree.map(lambda x: x[3:], jax.device_get(sharded)), jax.jit(run)(keys[3:]), 1e-4)


class KeepsItsKey(Dice):
    def init(self, key):
        return key, super().init(key)[1]

    def step(self, key, state, action):
        state, key = jax.random.split(state)
        return state, super().step(key, None, action)[1]


@pytest.mark.parametrize("reset", [[], [jf.AutoReset()]])
@pytest.mark.parametrize("kind", [Dice, KeepsItsKey])
@pytest.mark.slow
def test_with_rbg_keys_a_skip_reports_the_substeps_that_it_ran(kind, reset):
    env = kind().pipe(jf.FrameSkip(4, max_pool=2, substeps=True), *reset).vectorize(32)
    steps = jax.device_get(roll(env, 3, RBG)[1])
    inner, valid = steps.info["substeps"], steps.valid
    ran = inner.valid.sum(-1)
    assert set(ran[valid]) == {1, 2, 3, 4}
    same(steps.reward[valid], inner.reward.sum(-1)[valid], 1e-5)
    same(inner.done.sum(-1)[valid], steps.done[valid])
    assert steps.done[valid & (ran < 4)].all()
    last_two = np.maximum(ran[..., None] - [1, 2], 0)
    pooled = np.take_along_axis(inner.observation, last_two, -1).max(-1)
    same(steps.next_observation[valid], pooled[valid])


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [jf.FrameSkip((1, 3), substeps=True), jf.AutoReset()],
        [jf.FrameSkip(3, substeps=True)],
        [jf.AutoReset(mode="next_step")],
        [jf.NoopReset(3), jf.AutoReset()],
    ],
    ids=repr,
)
@pytest.mark.slow
def test_with_rbg_keys_a_held_env_does_not_make_the_others_repeat_their_draws(parts):
    # The first env ends at every step, and the other never does.
    chances = {"terminate": jnp.array([1.0, 0.0]), "truncate": 0.0}
    steps = roll(KeepsItsKey().pipe(*parts).vectorize(2, params=chances), 6, RBG)[1]
    seen = steps.info.get("substeps", steps)
    draws = np.asarray(seen.observation)[:, 1][np.asarray(seen.valid)[:, 1]]
    assert len(np.unique(draws)) == len(draws) >= 6


def test_with_rbg_keys_idle_starts_show_the_state_that_they_reach():
    state, timestep = Dice().pipe(jf.NoopReset(5)).vectorize(16).init(RBG)
    same(timestep.observation, state.env)


@pytest.mark.every_jax
def test_with_rbg_keys_lazy_resets_equal_masked_ones():
    def run(strategy):
        return roll(Dice().pipe(jf.AutoReset(strategy=strategy)).vectorize(64), 4, RBG)[1]

    with pytest.warns(UserWarning, match="It runs as 'masked'"):
        same(run("lazy"), run("masked"))


@pytest.mark.slow
def test_bfloat16():
    narrow = jf.Cast(jnp.bfloat16)
    env = long_pipe(Dice((2,)).pipe(narrow, jf.OnReward(narrow))).vectorize(3)
    steps, wide = roll(env, 4)[1], roll(long_pipe(Dice((2,))).vectorize(3), 4)[1]
    assert steps.observation.dtype == steps.reward.dtype == jnp.bfloat16
    same((steps.observation, steps.reward), (wide.observation, wide.reward), 0.1)


def test_a_rewrites_reward_takes_the_default_type_in_64_bit_mode():
    with jax.enable_x64():
        narrow = jf.Rewrite(lambda step, *_: step._replace(reward=jnp.float32(2)))
        steps = roll(Clock().pipe(narrow, jf.FrameSkip(2), jf.AutoReset()), 2)[1]
        assert steps.reward.dtype == np.float64 and steps.reward.tolist() == [4, 4]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Clock(2).pipe(jf.FrameSkip(1), jf.AutoReset(), jf.FrameStack(2)),
        lambda: Clock(3).pipe(jf.ActionChunk(2, max_pool=2, substeps=True)),
        pytest.param(lambda: long_pipe(Dice(), "lazy", "next_step"), marks=pytest.mark.slow),
    ],
)
@pytest.mark.every_jax
def test_without_jit_and_with_nan_checks(make):
    env = make()
    expected = roll(env, 2)[1]
    with jax.disable_jit(), jax.debug_nans():
        same(jf.rollout(env, None, KEY, 2)[1], expected, 1e-4)


@pytest.mark.parametrize("bounds", [(), (0.0,), (-np.inf, 0.0), ([0, -np.inf], [1, np.inf])])
def test_an_unbounded_sample_makes_no_nan_on_the_way(bounds):
    with jax.debug_nans():
        assert jf.Box(*bounds).contains(jf.Box(*bounds).sample(KEY))


@pytest.mark.parametrize(
    "stream",
    [
        jf.Chain(jf.Smooth(0.5), jf.Interpolate(2)),
        jf.Smooth(0.5),
        jf.Sticky(0.5),
        jf.Interpolate(2),
        jf.Normalize(),
        jf.Delay(1),
    ],
    ids=repr,
)
def test_a_streams_state_can_be_donated(stream):
    x = {"a": (shared := jnp.ones(3)), "b": shared}
    state, y = stream.init(x, key=KEY)
    jax.jit(lambda state: stream.step(state, x, key=KEY), donate_argnums=0)(state)
    state, y = stream.step(stream.init(x, key=KEY)[0], x, key=KEY)
    jax.jit(lambda state: stream.step(state, x, key=KEY), donate_argnums=0)(state)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((x, y)))
