"""Jitter, curricula, bias, slow sensors, pushes and staggered starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, Team, fails_when_run, play, roll, same


def lags(delay):
    """How old each observation is, `[time, envs]`, once there is enough past."""
    seen = play(Clock().pipe(delay).vectorize(300), np.zeros((12, 300))).observation
    return (np.arange(1, 13)[:, None] - seen)[4:]


@pytest.mark.parametrize("capacity", [None, 6])
@pytest.mark.slow
def test_jitter_is_drawn_each_step_and_latency_each_episode(capacity):
    steady, jitter = (
        lags(jf.Delay((1, 3), resample=r, capacity=capacity)) for r in ("episode", "step")
    )
    assert (steady == steady[0]).all() and set(steady[0]) == {1, 2, 3}
    same(np.bincount(jitter.astype(int).ravel()) / jitter.size, [0, 1 / 3, 1 / 3, 1 / 3], 0.03)
    assert abs((jitter[1:] == jitter[:-1]).mean() - 1 / 3) < 0.04


@pytest.mark.slow
def test_a_curriculum_compiles_once():
    traces = []

    def make(longest, scale):
        flaws = jf.Delay((0, longest), capacity=4), jf.Noise(scale)
        return Clock().pipe(jf.AutoReset(), *map(jf.SimOnly, flaws)).vectorize(200)

    def errors(env):
        traces.append(env)
        return 8 - jf.rollout(env, None, KEY, 8)[0].timestep.observation

    given_the_env, building_it = jax.jit(errors), jax.jit(lambda *stage: errors(make(*stage)))
    for run in (lambda *stage: given_the_env(make(*stage)), building_it):
        traces.clear()
        for longest, scale in [(0, 0.0), (2, 0.01), (4, 0.05)]:
            error = np.asarray(run(longest, scale))
            assert set(error.round()) == set(range(longest + 1))
            same((error - error.round()).std(), scale, 0.2 * scale)
        assert len(traces) == 1


def test_a_delay_beyond_its_capacity():
    with pytest.raises(ValueError, match=r"\(0, 5\) is beyond capacity=3.* at least 5"):
        jf.Delay((0, 5), capacity=3)
    with pytest.raises(TypeError, match="Pass capacity="):
        jax.jit(jf.Delay)(2)
    run = jax.jit(lambda n: jf.Delay(n, capacity=2).offline([1, 2, 3, 4], [1, 0, 0, 0]))
    same(run(1), [1, 1, 2, 3])
    with fails_when_run("num_steps does not fit capacity=2"):
        jax.block_until_ready(run(3))


def test_a_default_pose_as_padding():
    pose = Clock(2, action_spec=jf.Box(-9, 9, (2,))).pipe(
        jf.OnAction(jf.Delay(1, padding=jnp.array([7.0, 8.0]))), jf.AutoReset()
    )
    same(play(pose, np.ones((3, 2))).info["action"], [[7, 8], [1, 1], [7, 8]])
    stacks = jf.FrameStack(2, axis=1, padding=[7, 8]).offline([[1, 2], [3, 4]], [1, 0])
    same(stacks, [[[7, 1], [8, 2]], [[1, 3], [2, 4]]])
    with pytest.raises(ValueError, match=r"padding has shape \(3,\)"):
        Dice((2,)).pipe(jf.Delay(1, padding=[1, 2, 3]))


def test_a_bias_lasts_an_episode_to_its_final_observation():
    env = Clock(3, lambda t: {"a": t.astype(float), "b": t})
    env = env.pipe(jf.AutoReset(), jf.Noise({"a": 0.5, "b": None}, resample="episode"))
    final = play(env.vectorize(500), np.zeros((6, 500))).final_observation
    same(final["b"][:, 0], [1, 2, 3, 1, 2, 3])
    bias = (final["a"] - final["b"]).reshape(2, 3, 500)
    same(bias, np.repeat(bias[:, :1], 3, 1), 1e-6)
    assert abs(bias.std() - 0.5) < 0.03 and abs(np.corrcoef(bias[:, 0])[0, 1]) < 0.15
    with pytest.raises(ValueError, match=r"scale=\{'c': 1.0\} does not fit"):
        env.pipe(jf.Noise({"c": 1}))


def test_pushes_come_at_their_intervals_in_each_episode():
    env = Clock(24).pipe(jf.AutoReset(), jf.Perturb(lambda key, t: t + 10, every=2))
    same(play(env, [0.0] * 7).final_observation, [1, 12, 13, 24, 1, 12, 13])
    env = Clock().pipe(jf.Perturb(lambda key, t: t + 10, every=(2, 4))).vectorize(50)
    pushed = np.diff(play(env, np.zeros((30, 50))).observation, axis=0, prepend=0) > 1
    gaps = np.concatenate([np.diff(one.nonzero()[0], prepend=-1) for one in pushed.T])
    assert set(gaps) == {2, 3, 4}
    with pytest.raises(ValueError, match=r"the state that fn returns has shape \(2,\)"):
        Clock().pipe(jf.Perturb(lambda key, t: jnp.stack([t, t])))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_only_the_first_episode_is_staggered(mode):
    reset = jf.AutoReset(mode=mode, stagger=True)
    env = Clock().pipe(jf.TimeLimit(8), jf.FrameSkip(2), jf.EpisodeStats(), reset).vectorize(2000)
    # As an argument, the pipe's limit is traced.
    steps = jax.device_get(jax.jit(lambda env: jf.rollout(env, None, KEY, 14)[1])(env))
    done, lengths = np.asarray(steps.done), steps.info["episode_length"]
    firsts = done & (done.cumsum(0) == 1)
    same(np.bincount(lengths[firsts]) / 2000, [0, 0.25, 0.25, 0.25, 0.25], 0.03)
    assert set(lengths[done & ~firsts]) == {4} and not steps.terminated.any()
    with pytest.raises(ValueError, match=r"stagger=True .* TimeLimit"):
        Clock().pipe(reset)


def test_the_previous_action_goes_into_a_chosen_entry():
    env = Clock(view=lambda t: {"actor": {"x": jnp.ones(1)}, "critic": jnp.ones(1)})
    added, joined = (
        play(env.pipe(one), [5.0]).observation
        for one in (
            jf.PreviousAction(("actor", "a")),
            jf.PreviousAction("critic", concatenate=True),
        )
    )
    same(added, {"actor": {"x": [[1]], "a": [5]}, "critic": [[1]]})
    same(joined, {"actor": {"x": [[1]]}, "critic": [[1, 5]]})


def test_freezing_a_channel_that_never_varied_leaves_its_scale():
    env = Clock(view=lambda t: jnp.array([t, 3], float)).pipe(jf.Normalize())
    statistics = jf.get_statistics(roll(env, 5)[0])
    assert jf.freeze(jf.Normalize(), statistics).init([0.0, 3.25])[1][1] == 0.25


def test_a_final_mask_is_padded_and_grouped_as_the_mask_is():
    def masked(timestep, t, action):
        masks = {"a_0": jnp.arange(2) == t % 2, "a_1": jnp.arange(3) == t % 3}
        return timestep._replace(action_mask=masks)

    team = Team(["a_0", "a_1"], actions=[jf.Discrete(2), jf.Discrete(3)], length=2)
    env = team.pipe(
        jf.Rewrite(masked), jf.AutoReset(final_mask=True), jf.PadAgents(), jf.GroupAgents()
    )
    steps = play(env, {"a": np.zeros((2, 2), int)})
    same(steps.action_mask["a"][1], [[1, 0, 0], [1, 0, 0]])
    same(steps.info["final_action_mask"]["a"][1], [[1, 0, 0], [0, 0, 1]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        jf.Hold(3),
        jf.Delay((0, 2), resample="step"),
        jf.Delay((1, 2), [0.0, 1.0], capacity=4),
        jf.Noise(0.1, resample="episode"),
        jf.SimOnly(jf.Perturb(lambda key, x: x / 2, every=(1, 3))),
    ],
    ids=repr,
)
def test_they_keep_the_contract(transform):
    jf.testing.check_transform(transform, Dice((2,)))
