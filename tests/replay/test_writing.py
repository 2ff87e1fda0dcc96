"""Whole rollouts, resets by hand, writing back and resizing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, fails_when_run, same
from tests.pipe.test_sharding import four_devices
from tests.replay.test_futures import Tagged
from tests.replay.test_options import ABOVE, Squad

pytestmark = pytest.mark.third_party
EVERYTHING = [name for name in jf.Trajectory.leaf_fields if name != "env_state"]


def all_draws(replay, buffer, size=1500, **options):
    """Each transition once, by index."""
    batch = jax.device_get(replay.sample(buffer, KEY, size, **options))
    return jax.tree.map(lambda x: x[np.unique(batch.index, True)[1]], batch)


def numbering(env):
    def policy(key, timestep, t):
        action = jax.tree.map(
            lambda x: jnp.zeros(timestep.first.shape + x.shape, x.dtype) + t % 2, env.action_spec
        )
        return jf.PolicyOutput(action, extras=jnp.full(timestep.first.shape, t), policy_state=t + 1)

    return policy


def both_ways(env, replay, num_steps, **options):
    """The env's state, and the buffers of one rollout: from `extend`, and from a scan of `add`."""
    start, policy = (*env.init(KEY), 0), numbering(env)

    def one(carry, key):
        end, step = jf.rollout(env, policy, key, 1, start=carry[0], record=EVERYTHING)
        step = jax.tree.map(lambda x: x[0], step)
        return (end, replay.add(carry[1], step.action, end.timestep, extras=step.extras)), step

    first = jf.rollout(env, policy, KEY, 1, start=start)[0]
    empty = replay.init(first.timestep)
    (end, added), steps = jax.lax.scan(one, (first, empty), jax.random.split(KEY, num_steps))
    return end.state, replay.extend(empty, steps, end.timestep, **options), added


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "above", "exponent", "num_steps"),
    [("same_step", "raw", 0.5, 47), ("next_step", "bytes", None, 9), (None, "stack", 1, 12)],
)
def test_a_rollout_gives_the_buffer_that_its_steps_give(mode, above, exponent, num_steps):
    reset = [jf.AutoReset(mode=mode, final_mask=True)] if mode else []
    env = Squad().pipe(jf.GroupAgents(), *reset, *ABOVE[above](True)).vectorize(3)
    options = {"action_masks": True, "agent_done": True, "priority_exponent": exponent}
    replay = jf.Replay(env, 57, extras=0, **options)
    _, extended, added = both_ways(env, replay, num_steps)
    same(extended, added)


@pytest.fixture(scope="module")
def short():
    """Episodes of 1 to 5 steps, of which 30 were added to a ring of 12."""
    env = Tagged(1, 5).pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(2)
    replay = jf.Replay(env, 24, n_step=3, discount=0.5, extras=0, priority_exponent=1)
    carry, steps = jf.rollout(env, numbering(env), KEY, 30, policy_state=0)
    return env, replay, replay.extend(replay.init(env.init(KEY)[1]), steps, carry[1]), carry, steps


@pytest.mark.slow
def test_extended_steps_really_happened_at_any_horizon(short):
    _, replay, buffer, _, steps = short
    traced = jax.jit(lambda n, g: replay.sample(buffer, KEY, 200, n_step=n, discount=g))
    for n_step, discount in (1, 0.5), (2, 0.25), (3, 1.0):
        batch = jax.device_get(traced(n_step, discount))
        t, env = batch.extras, batch.index % 2
        last = t + sum(
            np.array([not steps.done[a : a + k, b].any() for a, b in zip(t, env, strict=True)])
            for k in range(1, n_step)
        )
        same(batch.observation, steps.observation[t, env])
        same(batch.next_observation, steps.next_observation[last, env])
        same(batch.reward, [(discount ** np.arange(n)).sum() for n in last - t + 1])
        same(batch.discount, discount ** (last - t + 1) * ~steps.terminated[last, env])
    same(replay.sample(buffer, KEY, 200, n_step=2, discount=0.25), traced(2, 0.25))
    with fails_when_run("n_step is out of range"):
        jax.block_until_ready(traced(4, 0.5))


@pytest.mark.slow
def test_a_record_may_be_batch_major_compact_or_of_one_env():
    env = Dice((2,)).pipe(jf.AutoReset(mode="next_step"), jf.FrameStack(3))
    for env in env, env.vectorize(2):  # noqa: B020
        replay, start = jf.Replay(env, 40), env.init(KEY)
        buffers = []
        for compact in False, True:
            carry, steps = jf.rollout(env, None, KEY, 15, start=start, compact=compact)
            record = steps.batch_major() if compact else steps
            buffers.append(replay.extend(replay.init(start[1]), record, carry.timestep))
        same(*buffers)
        assert len(all_draws(replay, buffers[0]).index) == steps.valid.sum()


@pytest.mark.slow
@pytest.mark.parametrize("gap", ["fresh envs", "a skipped rollout"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_rollout_that_does_not_follow_is_never_joined(gap, size):
    env = Tagged(20, 40).pipe(jf.AutoReset(), jf.FrameStack(size)).vectorize(2)
    replay = jf.Replay(env, 100, n_step=2)
    carry, steps = jf.rollout(env, None, KEY, 6)
    buffer = replay.extend(replay.init(env.init(KEY)[1]), steps, carry.timestep)
    start = None if gap == "fresh envs" else jf.rollout(env, None, KEY, 4, start=carry)[0]
    carry, steps = jf.rollout(env, None, jax.random.key(1), 6, start=start)
    buffer = replay.extend(buffer, steps, carry.timestep)
    batch = all_draws(replay, buffer)
    later = range(5) if start is None else range(10 + size - 1, 15)
    same(batch.observation[::2, -1, 1], [*range(6), *later])
    same(batch.next_observation[::2, -1, 1], [2, 3, 4, 5, 6, 6, *(t + 2 for t in later)])
    runs = replay.sample_sequences(buffer, KEY, 99, 4)
    follows = (runs.observation[:, 1:] == runs.next_observation[:, :-1]).all(axis=(2, 3))
    assert (follows | runs.first[:, 1:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("adds_start", [False, True])
def test_a_loop_that_resets_by_hand_joins_no_episodes(adds_start):
    env = Tagged(4, 4).pipe(jf.FrameStack(2))
    replay, (state, timestep) = jf.Replay(env, 30, extras=0), env.init(KEY)
    buffer = replay.init(timestep)
    for key in jax.random.split(KEY, 12):
        state, timestep = env.step(key, state, 0)
        buffer = replay.add(buffer, 0, timestep, extras=0)
        if timestep.done:
            state, timestep = env.init(key)
            buffer = replay.add(buffer, 0, timestep, extras=0) if adds_start else buffer
    batch = all_draws(replay, buffer, future="final")
    same(batch.observation[:, -1, 1], [0, 1, 2, 3, *([0, 1, 2, 3] if adds_start else [2, 3]) * 2])
    seen = np.hstack([batch.observation, batch.next_observation, batch.future_observation])
    assert (seen[..., 0] == seen[:, :1, 0]).all() and (seen[:, -1, 1] == 4).all()

    runs = jax.device_get(replay.sample_sequences(buffer, KEY, 99, 3))
    tags = np.concatenate([runs.observation, runs.next_observation], 2)[..., 0]
    assert adds_start or (tags == tags[:, :1, :1]).all()
    assert (runs.next_observation - runs.observation)[runs.valid, -1].tolist() == [[0, 1]] * (
        runs.valid.sum()
    )
    # What a learner makes of the steps that are held must not reach the next episode.
    written = replay.set_extras(buffer, runs.index, np.where(runs.valid, 1, -1))
    assert all_draws(replay, written).extras.min() >= 0


@pytest.mark.slow
def test_extras_are_written_back_to_the_steps_that_are_still_there(short):
    env, replay, buffer, carry, _ = short
    batch = all_draws(replay, buffer)
    twice = np.tile(batch.index, 2)
    written = replay.set_extras(buffer, twice, np.concatenate([0 * batch.extras, -batch.extras]))
    same(all_draws(replay, written).extras, -batch.extras)
    same(replay.set_extras(buffer, [-1], [7]), buffer)

    runs = replay.sample_sequences(buffer, KEY, 200, 5)
    carry, steps = jf.rollout(env, numbering(env), KEY, 4, start=carry)
    buffer = replay.extend(buffer, steps, carry.timestep)
    extras = all_draws(replay, buffer).extras
    written = replay.set_extras(buffer, runs.index, -runs.extras)
    same(all_draws(replay, written).extras, np.where(extras < 30, -extras, extras))


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [14, 24, 75])
def test_a_resized_buffer_goes_on_with_its_newest_steps(short, capacity):
    env, replay, buffer, carry, _ = short
    before = all_draws(replay, buffer)
    buffer = replay.set_priorities(buffer, before.index, before.extras)
    other = jf.Replay(env, capacity, n_step=3, discount=0.5, extras=0, priority_exponent=1)
    resized = other.resize(buffer)
    before, after = (all_draws(*x, future="final") for x in [(replay, buffer), (other, resized)])
    kept = np.isin(before.index, after.index)
    assert kept.all() if capacity >= 24 else kept.sum() >= 4 and kept[-4:].all()
    expected = jax.tree.map(lambda x: x[kept], before)
    same(after, expected._replace(probability=after.extras / after.extras.sum()), 1e-6)

    carry, steps = jf.rollout(env, numbering(env), KEY, 6, start=carry)
    batch = all_draws(other, other.extend(resized, steps, carry.timestep))
    new = batch.extras >= 30
    same(batch.observation[new], steps.observation[batch.extras[new] - 30, batch.index[new] % 2])
    assert new.any() and (capacity < 75 or set(before.index) < set(batch.index))


@pytest.mark.slow
def test_a_sharded_buffer_is_extended_written_to_and_resized_alike():
    def results(sharding):
        env = Dice((2,)).pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(4, sharding=sharding)
        small, large = (jf.Replay(env, n, extras=0, priority_exponent=1) for n in (40, 90))
        carry, steps = jf.rollout(env, numbering(env), KEY, 13, policy_state=0)
        buffer = small.extend(small.init(carry.timestep), steps, carry.timestep)
        runs = small.sample_sequences(buffer, KEY, 4, 2, within_episode=True)
        buffer = large.resize(small.set_extras(buffer, runs.index, -runs.extras))
        return buffer, large.sample(buffer, KEY, 9, future="uniform")

    expected, sharded = jax.device_get(results(None)), results(four_devices())
    same(sharded, expected, 1e-6)
    assert len(sharded[0].columns["extras"].sharding.device_set) == 4
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("envs",), devices=jax.devices("cpu"))):
        same(results(mesh), expected, 1e-6)


@pytest.mark.slow
def test_seeds_under_vmap_keep_nan_and_narrow_frames_apart():
    env = Clock(3, lambda t: jnp.where(t == 1, jnp.nan, t).astype("bfloat16"))
    env = env.pipe(jf.AutoReset(), jf.FrameStack(2))
    replay = jf.Replay(env, 9, min_episode_length=3)

    def run(key):
        carry, steps = jf.rollout(env, None, key, 4)
        buffer = replay.extend(replay.init(env.init(key)[1]), steps, carry.timestep)
        carry, steps = jf.rollout(env, None, key, 5, start=carry)
        return replay.sample(replay.extend(buffer, steps, carry.timestep), key, 99)

    batches = jax.vmap(run)(jax.random.split(KEY, 2))
    assert len(np.unique(batches.index)) == 9
    expected = np.array([[0, np.nan], [np.nan, 2], [2, 3]])[batches.index % 3]
    same(batches.next_observation, expected, equal_nan=True)


def of_another(env, *transforms):
    pipe = env.env.pipe(jf.AutoReset(), *transforms).vectorize(2)
    return jf.rollout(pipe, numbering(pipe), KEY, 2, policy_state=0)[1]


ERRORS = {
    r"trajectory.observation has shape \(2, 2, 3, 2\)": lambda env, replay, buffer, carry, _: (
        replay.extend(buffer, of_another(env, jf.FrameStack(3)), carry.timestep)
    ),
    r"extend needs \['next_observation'\]": lambda _, replay, buffer, carry, steps: replay.extend(
        buffer, steps._replace(next_observation=None), carry.timestep
    ),
    r"trajectory.reward gives float16": lambda _, replay, buffer, carry, steps: replay.extend(
        buffer, steps._replace(reward=steps.reward.astype("float16")), carry.timestep
    ),
    r"of the batch shape \(1,\)": lambda _, replay, buffer, carry, steps: replay.extend(
        buffer, jax.tree.map(lambda x: x[:, :1], steps), carry.timestep
    ),
    "not the one that trajectory ended on": lambda env, replay, buffer, _, steps: replay.extend(
        buffer, steps, env.init(KEY)[1]
    ),
    "trajectory is a Carry": lambda _, replay, buffer, carry, __: replay.extend(buffer, carry, 0),
    r"extras has shape \(2, 3, 4\)": lambda _, replay, buffer, *__: replay.set_extras(
        buffer, [0, 1], np.zeros((2, 3, 4), int)
    ),
    "sequences of 13 steps": lambda _, replay, buffer, *__: replay.set_extras(
        buffer, [0], np.zeros((1, 13), int)
    ),
    "stores none": lambda env, _, buffer, *__: jf.Replay(env, 24).set_extras(buffer, [0], [0]),
    "n_step=4 is out of range": lambda _, replay, buffer, *__: replay.sample(
        buffer, KEY, 1, n_step=4
    ),
    "with extras of int32": lambda env, _, buffer, *__: jf.Replay(
        env, 50, priority_exponent=1
    ).resize(buffer),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message, short):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message](*short)


class Climb(jf.Env):
    """Starts below 100, and rises by 1. Only the action of its height's parity is legal."""

    observation_spec, action_spec = jf.Box(shape=()), jf.Discrete(2)

    def __init__(self, hidden=False):
        self.hidden = hidden

    def shown(self, height):
        mask = jnp.arange(2) == height.astype(int) % 2
        return {"observation": 0.0 if self.hidden else height, "action_mask": mask}

    def init(self, key):
        height = jax.random.randint(key, (), 0, 100).astype(float)
        return height, jf.TimeStep.start(**self.shown(height))

    def step(self, key, height, action):
        return height + 1, jf.TimeStep.transition(reward=0.0, **self.shown(height + 1))


@pytest.mark.slow
@pytest.mark.parametrize("num_steps", [4, 6], ids=["at a start", "within an episode"])
@pytest.mark.parametrize("kind", ["raw", "old raw record", "hidden"])
def test_fresh_envs_are_told_apart_by_their_raw_values_and_their_masks(kind, num_steps):
    reset, raw = jf.AutoReset(final_mask=True), [jf.Normalize(keep_raw=True, clip=None)]
    env = Climb(kind == "hidden").pipe(jf.TimeLimit(4), reset, *raw * ("raw" in kind)).vectorize(8)
    replay = jf.Replay(env, 400, action_masks=True, min_episode_length=1)
    buffer = replay.init(env.init(KEY)[1])
    for key in jax.random.split(KEY):
        carry, steps = jf.rollout(env, None, key, num_steps)
        steps = steps._replace(raw_observation=None) if "old" in kind else steps
        buffer = replay.extend(buffer, steps, carry.timestep)
    statistics = {"statistics": (0.0, 1.0)} if "raw" in kind else {}
    batch = all_draws(replay, buffer, **statistics)
    assert len(batch.index) == 2 * 8 * (num_steps - ("old" in kind))
    assert batch.action_mask[np.arange(len(batch.action)), batch.action].all()
    same(batch.next_observation, batch.observation + ("raw" in kind), 1e-6)


@pytest.mark.parametrize(("num_envs", "capacity"), [(1024, 2**29), (1, 2**28 - 4)])
def test_no_gather_of_the_largest_buffers_needs_more_than_32_bits(num_envs, capacity):
    env = Climb().pipe(jf.AutoReset()).vectorize(num_envs)
    replay = jf.Replay(env, capacity, min_episode_length=1)
    buffer = jax.eval_shape(replay.init, jax.eval_shape(env.init, KEY)[1])
    text = jax.jit(lambda buffer: replay.sample(buffer, KEY, 4)).lower(buffer).as_text()
    shapes = re.findall(r"gather.*: \(tensor<([\dx]+)x\w+>,", text)
    assert max(int(size) for shape in shapes for size in shape.split("x")) * num_envs > 2**29
    assert max(int(size) for shape in shapes for size in shape.split("x")) < 2**31


def test_a_ring_beyond_32_bits_is_refused():
    with pytest.raises(ValueError, match="too many for 32-bit indices"):
        jf.Replay(Climb().pipe(jf.AutoReset()), 2**29)
