import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from jaxframes.base.unroll import num_copies
from tests.envs import KEY, Clock, play, roll, same


def test_an_early_end_stops_one_env_and_pads_its_substeps():
    env = Clock().pipe(jf.FrameSkip(4, substeps=True), jf.AutoReset())
    step = jax.tree.map(lambda x: x[0], play(env.vectorize(2, params={"length": [2, 9]}), [[7, 8]]))
    substeps = step.info["substeps"]
    same(substeps.valid, [[1, 1, 0, 0], [1, 1, 1, 1]])
    same(substeps.reward, [[1, 1, 0, 0], [1, 1, 1, 1]])
    same(substeps.terminated, [[0, 1, 0, 0], [0, 0, 0, 0]])
    same(substeps.observation, [[1, 2, 2, 2], [1, 2, 3, 4]])
    same(step.info["substep_actions"], [[7] * 4, [8] * 4])
    same((step.reward, step.final_observation, step.observation), ([2, 4], [2, 4], [0, 4]))
    same(step.info["num_substeps"], [2, 4])


def test_info_is_the_last_steps_unless_it_is_summed():
    same(play(Clock().pipe(jf.FrameSkip(4)), [0]).info["opening"], [False])
    same(play(Clock().pipe(jf.FrameSkip(4, sum_info="opening")), [0, 0]).info["opening"], [1, 0])


def test_a_time_limit_inside_a_skip():
    steps = play(Clock().pipe(jf.TimeLimit(5), jf.FrameSkip(4)), [0, 0])
    same((steps.info["num_substeps"], steps.truncated, steps.terminated), ([4, 1], [0, 1], [0, 0]))


def test_nested_skips_count_the_backends_steps():
    steps = play(Clock(11).pipe(jf.FrameSkip(2), jf.FrameSkip(4)), [0, 0])
    same(steps.info["num_substeps"], [8, 3])


@pytest.mark.parametrize(("length", "expected"), [(1, [1, 9]), (2, [2, 9]), (9, [4, 7])])
def test_pooling_takes_the_last_frames_that_ran(length, expected):
    env = Clock(length, lambda t: jnp.stack([t, 10 - t])).pipe(jf.FrameSkip(4, max_pool=2))
    same(play(env, [0]).observation[0], expected)


@pytest.mark.parametrize("max_pool", [1, 2, 4, 6])
def test_a_pool_adds_no_step_of_the_backend(max_pool):
    calls = []

    class Counted(Clock):
        def step(self, key, t, action):
            jax.debug.callback(calls.append, t)
            return super().step(key, t, action)

    play(Counted().pipe(jf.FrameSkip(4, max_pool=max_pool)), [0])
    jax.effects_barrier()
    assert sorted(calls) == [0, 1, 2, 3]


def test_unrolling_divides_the_loop_and_spares_large_bodies():
    assert [num_copies(n, 100) for n in (0, 1, 3, 7, 8, 11, 63)] == [1, 1, 3, 7, 2, 1, 3]
    assert [num_copies(6, size) for size in (500, 1000, 1500, 6000)] == [6, 3, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_skip_that_is_all_pool_runs_without_jit(size):
    env = Clock().pipe(jf.FrameSkip(size, max_pool=size, substeps=True))
    with jax.disable_jit():
        timestep = env.step(KEY, env.init(KEY)[0], 0.0)[1]
    same(timestep.info["substeps"].observation, np.arange(size) + 1)


def test_a_pool_longer_than_the_skip_stays_within_the_call():
    env = Clock(view=lambda t: 10 - t).pipe(jf.FrameSkip(2, max_pool=5))
    same(play(env, [0, 0]).observation, [9, 7])


def test_the_ramp_restarts_after_a_reset():
    env = Clock(8).pipe(jf.FrameSkip(4, interpolation="linear", substeps=True), jf.AutoReset())
    steps = play(env, [1, 5, 9])
    same(steps.info["substep_actions"], [[1, 1, 1, 1], [2, 3, 4, 5], [9, 9, 9, 9]])
    same(steps.info["substeps"].info["action"], steps.info["substep_actions"])


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ("linear", [1, 2, 3, 3]),
        ("minimum_jerk", [4 * 106 / 1024, 2, 4 * 918 / 1024, 4 * 918 / 1024]),
        (lambda t: t**2, [0.25, 1, 2.25, 2.25]),
    ],
)
def test_curves_from_an_initial_action_to_an_early_end(curve, expected):
    env = Clock(3).pipe(jf.FrameSkip(4, interpolation=curve, initial_action=0))
    same(play(env, [4]).info["substep_actions"][0], expected, 1e-6)


@pytest.mark.parametrize("kind", ["linear", "minimum_jerk"])
def test_a_ramp_ends_exactly_and_an_unchanged_action_repeats_exactly(kind):
    a, b = np.random.default_rng(0).normal(size=(2, 500)).astype(np.float32) * [[1e3], [1e-3]]
    ramps = jf.Interpolate(7, kind).offline(np.float32([a, b, b]), [1, 0, 0])
    same(ramps[1, -1], np.float32(b))
    same(ramps[2], np.tile(np.float32(b), (7, 1)))


def test_only_named_entries_are_interpolated():
    env = Clock(action_spec={"arm": jf.Box(-9, 9, ()), "grip": jf.Discrete(2)})
    env = env.pipe(jf.FrameSkip(2, interpolation="linear", entries=["arm"]))
    ran = play(env, {"arm": [0, 4], "grip": [0, 1]}).info["substep_actions"]
    same(ran, {"arm": [[0, 0], [2, 4]], "grip": [[0, 0], [1, 1]]})


def test_bare_ramp_on_pytrees_and_broadcast_shapes():
    same(
        jf.interpolate({"a": 0}, {"a": np.array([2, 4])}, 2, True), {"a": [[0, 0], [1, 2], [2, 4]]}
    )


def test_a_random_skip_ramps_over_its_own_length():
    env = Clock().pipe(jf.FrameSkip((2, 4), interpolation="linear", initial_action=0))
    steps = play(env.vectorize(50), np.full((1, 50), 6))
    lengths = steps.info["num_substeps"][0]
    assert set(lengths) == {2, 3, 4}
    same(steps.reward[0], lengths)
    expected = 6 * np.minimum(np.arange(1, 5) / lengths[:, None], 1)
    same(steps.info["substep_actions"][0], expected, 1e-6)


def test_a_chunk_runs_in_order_and_drops_what_is_left_at_the_end():
    env = Clock(5).pipe(jf.ActionChunk(3, substeps=True, discount=0.5), jf.AutoReset())
    steps = play(env, [[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    same(steps.info["substeps"].info["action"], [[1, 2, 3], [4, 5, 5], [7, 8, 9]])
    same(steps.reward, [1.75, 1.5, 1.75])
    assert env.action_spec == jf.Box(-10, 10, (3,))


@pytest.mark.slow
def test_flatten_substeps_in_both_layouts_with_held_envs():
    env = Clock().pipe(jf.FrameSkip(2, substeps=True)).vectorize(2, params={"length": [3, 6]})
    _, trajectory = roll(env, 3)
    assert trajectory.batch_major().info["substep_actions"].shape == (2, 3, 2)
    flat = jf.flatten_substeps(trajectory.batch_major())
    same(flat.valid, [[1, 1, 1, 0, 0, 0], [1] * 6])
    same(flat.done, [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1]])
    same(flat.first, [[1, 0, 0, 0, 0, 0]] * 2)
    same(flat.next_observation[1], [1, 2, 3, 4, 5, 6])
    same(jf.flatten_substeps(trajectory).batch_major(), flat)


def test_the_largest_skip_works():
    env = Clock(70_000).pipe(jf.FrameSkip(65_536))
    same(play(env, [0, 0]).info["num_substeps"], [65_536, 4_464])


def test_noop_starts_cover_their_range_and_stop_short_of_the_end():
    for length, expected in [(99, {1, 2, 3, 4}), (3, {1, 2}), (1, {0})]:
        state, start = Clock(length).pipe(jf.NoopReset(4)).vectorize(64).init(KEY)
        assert set(state.env.tolist()) == expected
        same((start.observation, start.final_observation), (state.env, state.env))
        assert start.first.all() and not start.valid.any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_sums_do_not_stall(dtype):
    def add_cost(timestep, *_):
        return timestep._replace(info={"cost": jnp.ones((), dtype)})

    env = Clock(5000).pipe(jf.Rewrite(add_cost), jf.OnReward(jf.Cast(dtype)))
    steps = play(env.pipe(jf.FrameSkip(4000, sum_info="cost")), [0.0])
    same((steps.reward, steps.info["cost"]), ([4000], [4000]))
    assert steps.reward.dtype == steps.info["cost"].dtype == dtype
