"""Transforms of actions and rewards, and the filters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, play, same


@pytest.mark.parametrize("outside", [False, True])
def test_an_action_delay_forgets_the_old_episode(outside):
    parts = [jf.OnAction(jf.Delay(2, padding=0)), jf.AutoReset()]
    env = Clock(4).pipe(*(parts[::-1] if outside else parts))
    same(play(env, [1, 2, 3, 4, 7, 8, 9]).info["action"], [0, 0, 1, 2, 0, 0, 7])


def test_a_delay_counts_the_steps_at_its_place():
    delay, skip = jf.OnAction(jf.Delay(1, padding=0)), jf.FrameSkip(2, substeps=True)
    for parts, expected in [((delay, skip), [0, 5, 5, 7]), ((skip, delay), [0, 0, 5, 5])]:
        same(play(Clock().pipe(*parts), [5, 7]).info["substeps"].info["action"].ravel(), expected)


def test_a_reset_step_advances_no_stream_and_pays_nothing():
    streams = jf.OnAction(jf.Delay(1, padding=0)), jf.OnReward(jf.Scale(1, 5), jf.Delay(1, -1))
    steps = play(Clock(2).pipe(jf.AutoReset(mode="next_step"), *streams), [1, 2, 3, 4, 5])
    same((steps.info["action"], steps.reward), ([0, 1, 0, 0, 4], [-1, 12, 0, -1, 12]))


def test_nothing_sticks_across_a_reset():
    for default, expected in [(None, [1, 1, 3, 3]), (7, [7, 7, 7, 7])]:
        env = Clock(2).pipe(jf.AutoReset(), jf.OnAction(jf.Sticky(1.0, default=default)))
        same(play(env, [1, 2, 3, 4]).info["action"], expected)


def test_actions_stick_at_the_given_rate():
    actions = np.tile(np.arange(40.0)[:, None], (1, 200))
    ran = play(Clock().pipe(jf.OnAction(jf.Sticky(0.25))).vectorize(200), actions).info["action"]
    stuck = ran[1:] != actions[1:]
    assert abs(stuck.mean() - 0.25) < 0.02
    same(ran[1:][stuck], ran[:-1][stuck])


def test_smooth():
    xs, first = [4.0, 8.0, 0.0, 6.0], [1, 0, 0, 1]
    same(jf.Smooth(0.5).offline(xs, first), [4, 6, 3, 6])
    same(jf.Smooth(max_change=1, initial=0).offline(xs, first), [1, 2, 1, 1])


@pytest.mark.parametrize(("distribution", "std"), [("normal", 1), ("uniform", 3**-0.5)])
def test_noise_has_its_scale_and_is_independent_across_leaves(distribution, std):
    x = {"a": jnp.zeros((4000, 2)), "b": jnp.zeros((4000, 2))}
    _, y = jf.Noise([1.0, 0.1], distribution=distribution).init(x, key=KEY)
    same(y["a"].std(axis=0) / np.float32([std, 0.1 * std]), [1, 1], 0.03)
    assert abs(np.corrcoef(y["a"][:, 0], y["b"][:, 0])[0, 1]) < 0.05


def test_clip_and_rescale_read_the_inner_spec_and_leave_discrete_entries():
    env = Clock(action_spec={"a": jf.Box([0, -4], [2, 4]), "b": jf.Discrete(9)})
    env = env.pipe(jf.RescaleAction(-1, 1), jf.ClipAction())
    ran = play(env, {"a": [[0, 0.5], [-7, 7]], "b": [8, 3]}).info["action"]
    same(ran, {"a": [[1, 2], [0, 4]], "b": [8, 3]})


def test_on_action_can_change_the_spec():
    torques = jf.OnAction(jf.Map(lambda i: jnp.array([-2.0, 0.0, 2.0])[i]), spec=jf.Discrete(3))
    same(play(Clock().pipe(torques), [2, 0]).info["action"], [2, -2])


@pytest.mark.parametrize(
    ("mode", "seen", "final"),
    [
        ("same_step", [[0, 5], [0, 0], [0, 7]], [[0, 5], [5, 6], [0, 7]]),
        ("next_step", [[0, 5], [5, 6], [0, 0]], [[0, 5], [5, 6], [0, 0]]),
    ],
)
def test_a_stack_of_previous_actions(mode, seen, final):
    env = Clock(2).pipe(jf.AutoReset(mode=mode), jf.PreviousAction(), jf.FrameStack(2))
    steps = play(env, [5, 6, 7])
    same(steps.observation["previous_action"], seen)
    same(steps.final_observation["previous_action"], final)


def test_rewrite_shapes_rewards_ends_episodes_and_renders():
    def rewrite(timestep, t, action):
        picture = jnp.full((2, 2), t, jnp.uint8)
        return timestep._replace(observation=picture, reward=1 - action, terminated=t == 2)

    env = Clock().pipe(jf.EpisodeStats(), jf.Rewrite(rewrite), jf.AutoReset())
    steps = play(env, [3, 5, 7])
    same((steps.reward, steps.terminated), ([-2, -4, -6], [0, 1, 0]))
    same((steps.observation[:, 0, 0], steps.final_observation[:, 0, 0]), ([1, 0, 1], [1, 2, 1]))
    assert env.observation_spec == jf.Box(0, 255, (2, 2), np.uint8)
    assert Dice().pipe(jf.Rewrite(lambda step, *_: step)).observation_spec == jf.Box(0, 1, ())
    jf.testing.check_env(env)


@pytest.mark.slow
def test_hyper_parameters_sweep_under_one_vmap():
    def run(p):
        env = Dice((2,), terminate=p / 4).pipe(
            jf.TimeLimit((8 * p).astype(int)),
            jf.OnAction(jf.Sticky(p), jf.Smooth(p, max_change=p)),
            jf.RescaleAction(-p, p),
            jf.FrameSkip(2, discount=p, interpolation="linear", initial_action=p),
            jf.AutoReset(),
            jf.Chain(jf.Noise(p), jf.Scale(p, p), jf.Clip(0, p), jf.FrameStack(2, padding=p)),
            jf.Normalize(clip=4 * p),
            jf.NormalizeReward(p),
        )
        return jf.rollout(env.vectorize(3), None, KEY, 6)[1]

    values = jnp.array([0.25, 0.75])
    swept, alone = jax.jit(jax.vmap(run))(values), jax.jit(run)
    for i, value in enumerate(values):
        same(jax.tree.map(lambda x, i=i: x[i], swept), alone(value), 1e-4)
    assert not np.allclose(swept.reward[0], swept.reward[1])


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize(
    "parts",
    [
        lambda reset: (
            jf.EpisodeStats(),
            jf.TimeLimit(5),
            jf.NoopReset(2),
            jf.RescaleAction(0, 1),
            jf.ClipAction(),
            jf.ActionChunk(2),
            reset,
        ),
        lambda reset: (
            jf.FrameSkip((2, 3), interpolation="linear", max_pool=2, substeps=True),
            reset,
            jf.Normalize(),
            jf.NormalizeReward(0.9),
            jf.FrameStack(2),
        ),
        lambda reset: (
            reset,
            jf.Chain(jf.Delay((0, 2)), jf.Noise(0.1), jf.Sticky(0.5)),
            jf.PreviousAction(),
            jf.OnAction(jf.Smooth(0.5)),
            jf.OnReward(jf.Noise(1), jf.Clip(0, 1)),
        ),
    ],
)
@pytest.mark.slow
def test_every_transform_keeps_the_contract(parts, mode):
    jf.testing.check_env(Dice((2,)).pipe(*parts(jf.AutoReset(mode=mode))).vectorize(2))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_smoothing_gets_there_in_16_bits(dtype):
    ys = jf.Smooth(0.01).offline(jnp.full(2000, 2, dtype).at[0].set(1), np.arange(2000) == 0)
    assert ys.dtype == dtype and ys[-1] == 2


def test_a_tuple_of_scales_is_not_guessed_to_be_one_array_or_one_for_each_entry():
    pair = jnp.zeros(2), jnp.zeros(2)
    with pytest.raises(ValueError, match="is a tuple as long as the value"):
        jf.Noise((0.0, 1.0)).init(pair, key=KEY)
    by_entry = jf.Noise((jnp.array(0.0), jnp.array(1.0))).init(pair, key=KEY)[1]
    by_element = jf.Chain(jf.Noise([0.0, 1.0])).init(pair, key=KEY)[1]
    same(np.array(by_entry) != 0, [[0, 0], [1, 1]])
    same(np.array(by_element) != 0, [[0, 1], [0, 1]])
    same(jf.Noise((0.0, 1.0)).init(pair[0], key=KEY)[1] != 0, [0, 1])
