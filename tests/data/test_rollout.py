import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, Team, roll, same


def counting(key, timestep, count):
    return jf.PolicyOutput(
        count * 1.0, extras={"seen": timestep.observation}, policy_state=count + 1
    )


def test_fields_line_up_and_a_rollout_goes_on_from_its_carry():
    env = Clock(3).pipe(jf.AutoReset())
    carry, one = roll(env, 2, policy=counting, policy_state=0.0)
    carry, two = roll(env, 3, policy=counting, start=carry)
    steps = jax.tree.map(lambda a, b: np.concatenate([a, b]), one, two)
    same((steps.observation, steps.next_observation), ([0, 1, 2, 0, 1], [1, 2, 3, 1, 2]))
    same((steps.first, steps.done), ([1, 0, 0, 1, 0], [0, 0, 1, 0, 0]))
    same((steps.action, steps.extras["seen"]), ([0, 1, 2, 3, 4], steps.observation))


def test_a_held_env_runs_again_after_reset_where():
    env = Clock(2).vectorize(2)
    carry, steps = roll(env, 3)
    same((steps.valid[:, 0], steps.done[:, 0]), ([1, 1, 0], [0, 1, 0]))
    _, steps = roll(env, 3, start=jf.reset_where(env, KEY, *carry[:2], [1, 0]))
    same(steps.batch_major().valid, [[1, 1, 0], [0, 0, 0]])


def test_only_what_is_asked_for_is_recorded():
    _, steps = roll(Clock(), 2, record="reward")
    assert len(jax.tree.leaves(steps)) == 1 and steps.observation is None
    with pytest.raises(ValueError, match="Add them to rollout's record="):
        _ = steps.done


@pytest.mark.slow
@pytest.mark.parametrize("reset", [[], [jf.AutoReset()]])
def test_the_backends_state_is_recorded_before_any_reset(reset):
    env = (
        Clock().pipe(jf.FrameSkip(2, substeps=True), *reset).vectorize(2, params={"length": [3, 9]})
    )
    carry, steps = roll(env, 2, record=["env_state", "info", "valid"])
    same(steps.env_state, [[2, 2], [3, 4]])
    same(jf.flatten_substeps(steps).env_state[:, 0], [1, 2, 3, 3])
    assert jax.tree.structure(carry[:2]) == jax.tree.structure(env.init(KEY))


def test_first_from_done():
    done = [[0, 1, 0, 0, 1]]
    same(jf.first_from_done(done, time_axis=1), [[1, 0, 1, 0, 0]])
    same(jf.first_from_done(done, time_axis=1, mode="next_step"), [[1, 0, 0, 1, 0]])


def test_future_windows_stop_at_the_episodes_end():
    xs, first = np.array([[1, 2, 3, 11, 12], [5, 6, 7, 8, 9]]), [[1, 0, 0, 1, 0], [0, 1, 0, 0, 0]]
    windows, padded = jf.future_window(xs, first, 3, time_axis=1, padding="zeros")
    same(windows[0], [[1, 2, 3], [2, 3, 0], [3, 0, 0], [11, 12, 0], [12, 0, 0]])
    same(windows[1], [[5, 0, 0], [6, 7, 8], [7, 8, 9], [8, 9, 0], [9, 0, 0]])
    same(padded, windows == 0)


def two_entries(x):
    return {"a": x, "b": 2 * x}


def frozen_after_the_stack():
    env = Dice((2,)).pipe(jf.AutoReset(), jf.Map(two_entries), jf.FrameStack(2), jf.Normalize())
    return jf.freeze(env, jf.get_statistics(env.vectorize(5).init(KEY)[0]))


PIPES = {
    "plain": lambda: Dice((2,)).pipe(jf.AutoReset(), jf.Normalize(), jf.FrameStack(3)),
    "strided": lambda: Dice((2,)).pipe(
        jf.AutoReset(mode="next_step"),
        jf.FrameStack(3, stride=2, padding=-1, axis=-1, concatenate=True),
        jf.EpisodeStats(),
    ),
    "below_reset": lambda: Dice().pipe(jf.FrameStack(3), jf.AutoReset(), jf.Cast("float16")),
    "held": lambda: Dice(truncate=0.05).pipe(jf.FrameStack(3)),
    "entries": lambda: Dice((2,)).pipe(
        jf.AutoReset(),
        jf.Map(two_entries),
        jf.OnEntry("a", jf.FrameStack(4), jf.Flatten(), out="history"),
        jf.OnEntry("a", jf.FrameStack(2)),
        jf.OnEntry("b", jf.Normalize()),
    ),
    "frozen": frozen_after_the_stack,
    "beside": lambda: Dice((2,)).pipe(
        jf.Map(two_entries), jf.FrameStack(3), jf.TimeLimit(3), jf.AutoReset(), jf.PreviousAction()
    ),
    "rewritten": lambda: Dice((2,)).pipe(
        jf.FrameStack(2), jf.Rewrite(lambda step, *_: step._replace(reward=1)), jf.AutoReset()
    ),
    "grouped": lambda: Team(["a_0", "b_0", "a_1"], length=4).pipe(
        jf.GroupAgents(), jf.AutoReset(), jf.FrameStack(3), jf.Flatten()
    ),
}


@pytest.mark.parametrize("name", PIPES)
@pytest.mark.slow
def test_compact_rollouts_are_exact_from_mid_episode(name):
    env = PIPES[name]().vectorize(4)
    run = jax.jit(
        lambda key, start, compact: jf.rollout(env, None, key, 7, start=start, compact=compact),
        static_argnums=2,
    )
    start, _ = run(KEY, (*env.init(KEY), None), False)
    assert not start.timestep.first.all()
    full, compact = (run(jax.random.key(1), start, flag)[1] for flag in (False, True))
    order = np.random.default_rng(0).permutation(28)
    expected = jax.tree.map(lambda x: x.reshape(28, *x.shape[2:])[order], full.observation)
    same(
        jax.jit(lambda steps: steps.observation.take(order))(compact),
        expected,
        1e-6 * (name == "frozen"),
    )


@pytest.mark.slow
def test_compact_observations_index_like_the_array_and_hold_one_frame_a_step():
    env = Dice((5,)).pipe(jf.AutoReset(), jf.FrameStack(4))
    full, compact = (roll(env.vectorize(3), 9, compact=flag)[1] for flag in (False, True))
    assert compact.observation.frames.shape == (9 + 3, 3, 5) and compact.next_observation is None
    same(compact.observation[jnp.array([8, 0]), 1], full.observation[jnp.array([8, 0]), 1])
    same(compact.batch_major().observation[:], full.batch_major().observation)
    same(roll(env, 5, compact=True)[1].observation[:], roll(env, 5)[1].observation)


@pytest.mark.parametrize(
    "after",
    [
        jf.Normalize(),
        jf.Noise(0.1),
        jf.Delay(1),
        jf.FrameSkip(2),
        jf.NoopReset(2),
        jf.PreviousAction(),
    ],
)
def test_a_pipe_that_cannot_be_rebuilt_is_refused(after):
    with pytest.raises(ValueError, match=f"because {type(after).__name__}.* Move it before"):
        jf.rollout(Dice().pipe(jf.FrameStack(2), after), None, KEY, 2, compact=True)


class StateByAgent(Team):
    def init(self, key):
        t, timestep = super().init(key)
        return dict.fromkeys(self.agents, t), timestep

    def step(self, key, state, action):
        t, timestep = super().step(key, state[self.agents[0]], action)
        return dict.fromkeys(self.agents, t), timestep


def test_a_state_by_agent_is_recorded_as_it_is():
    env = StateByAgent(["a_0", "a_1"]).pipe(jf.FrameSkip(2, substeps=True), jf.GroupAgents())
    _, steps = roll(env.pipe(jf.AutoReset()), 2, record=["env_state", "info", "valid"])
    same(steps.env_state, {"a_0": [2, 3], "a_1": [2, 3]})
    same(jf.flatten_substeps(steps).env_state["a_1"], [1, 2, 3, 3])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["substeps", "substep_actions", "env_state"])
def test_an_envs_own_entry_may_have_one_of_our_names(name):
    def add(timestep, t, action):
        return timestep._replace(info=timestep.info | {name: {"a_0": t, "a_1": -t}})

    env = Team(["a_0", "a_1"], length=9).pipe(jf.Rewrite(add), jf.GroupAgents())
    _, steps = roll(env, 2, record=["env_state", "info"])
    same((steps.env_state, steps.info[name]), ([1, 2], {"a": [[1, -1], [2, -2]]}))
    assert set(steps.info) == {"agent_done", name}
    skipping = Team(["a_0", "a_1"], length=9).pipe(jf.Rewrite(add), jf.FrameSkip(2, substeps=True))
    same(jf.flatten_substeps(roll(skipping, 2)[1]).info[name]["a_0"], [1, 2, 3, 4])


def test_the_state_is_recorded_through_a_transform_that_drops_info():
    env = Clock().pipe(jf.Rewrite(lambda timestep, *_: timestep._replace(info={})))
    same(roll(env, 2, record=["env_state"])[1].env_state, [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize(("unroll", "copies"), [(None, 1), (False, 1), (np.int8(2), 2), (True, 5)])
def test_unrolling_copies_the_step_and_changes_no_value(unroll, copies):
    env = Clock(3).pipe(jf.AutoReset(), jf.FrameStack(2))
    run = jax.jit(lambda: jf.rollout(env, None, KEY, 5, unroll=unroll, compact=True)[1])
    assert f"unroll={copies}" in str(run.trace().jaxpr)
    same(run().observation[:], [[0, 0], [0, 1], [1, 2], [0, 0], [0, 1]])


@pytest.mark.parametrize(
    ("num_steps", "width", "copies"), [(6, 1, {1, 2}), (7, 1, {1}), (6, 2**22, {1})]
)
def test_by_default_only_small_steps_are_unrolled_and_the_policy_is_traced_once(
    num_steps, width, copies
):
    calls = []

    def policy(key, timestep, _):
        calls.append(None)
        return 0.0

    env = Clock(view=lambda t: jnp.full(width, t)).pipe(jf.AutoReset())
    program = jax.make_jaxpr(lambda: jf.rollout(env, policy, KEY, num_steps))()
    assert set(map(int, re.findall(r"unroll=(\d+)", str(program)))) == copies
    assert len(calls) == 1


@pytest.mark.parametrize("unroll", [0, -1, 1.5, "2", np.array([1, 2])])
def test_a_bad_unroll_is_refused(unroll):
    with pytest.raises((TypeError, ValueError), match="unroll="):
        jf.rollout(Clock(), None, KEY, 4, unroll=unroll)
