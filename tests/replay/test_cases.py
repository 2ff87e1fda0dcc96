"""Replay's options, on inputs whose answers can be worked out by hand."""

import contextlib
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, Team, fails_when_run, same
from tests.pipe.test_sharding import TRAFFIC, four_devices
from tests.replay.test_replay import fill, pixels

pytestmark = pytest.mark.third_party


def run(env, replay, num_steps, buffer=None, state=None):
    """The env's state and the buffer, after steps with action 0."""
    if buffer is None:
        state, timestep = env.init(KEY)
        buffer = replay.init(timestep)
    for _ in range(num_steps):
        state, timestep = env.step(KEY, state, 0)
        buffer = replay.add(buffer, 0, timestep)
    return state, buffer


@pytest.mark.slow
def test_draws_are_scaled_by_the_statistics_of_now():
    env = Clock().pipe(jf.Normalize(keep_raw=True), jf.FrameStack(2))
    replay = jf.Replay(env, 10)
    state, buffer = run(env, replay, 4)
    batch = replay.sample(buffer, KEY, 99, statistics=jf.get_statistics(state))
    assert type(batch) is jf.Transitions
    same(np.unique(batch.observation[:, 1]), np.arange(-2, 2) / 2**0.5, 1e-6)
    with pytest.raises(ValueError, match="statistics=None, but the buffer holds raw values"):
        replay.sample(buffer, KEY, 2)
    with pytest.raises(ValueError, match=r"statistics are .* but frozen Normalize"):
        replay.sample(buffer, KEY, 2, statistics=(np.zeros(3), np.ones(3)))


@pytest.mark.slow
@pytest.mark.parametrize("live", [jf.Normalize(), jf.NormalizeReward(0.9)], ids=repr)
def test_stale_scales_are_refused_unless_they_are_meant(live):
    env = Clock().pipe(live, jf.FrameStack(2))
    with pytest.raises(ValueError, match=rf"{re.escape(repr(live))} gives.* keep_raw=True"):
        jf.Replay(env, 10)
    replay = jf.Replay(env, 10, allow_stale=True)
    buffer, _, _, steps = fill(env, replay, 3)
    same(np.unique(replay.sample(buffer, KEY, 30).reward), np.unique(steps.reward))


def masked(*transforms):
    def only_one(timestep, t, action):
        return timestep._replace(action_mask=jnp.arange(4) == t % 4)

    env = Clock(2, truncates=True, action_spec=jf.Discrete(4))
    return env.pipe(jf.Rewrite(only_one), *transforms)


def test_the_successors_mask_outlives_a_reset():
    env = masked(jf.AutoReset(final_mask=True))
    replay = jf.Replay(env, 10, action_masks=True, min_episode_length=2)
    batch = replay.sample(run(env, replay, 4)[1], KEY, 30)
    same(batch.action_mask, np.eye(4)[batch.observation.astype(int)])
    same(batch.next_action_mask, np.eye(4)[batch.observation.astype(int) + 1])
    assert batch.next_action_mask[:, 2].any()


def test_a_step_whose_mask_a_manual_reset_replaced_is_never_drawn():
    env = masked()
    replay = jf.Replay(env, 10, action_masks=True)
    state, buffer = run(env, replay, 1)
    buffer = replay.add(buffer, 0, jf.reset_where(env, KEY, *env.step(KEY, state, 0), True)[1])
    assert not replay.sample(buffer, KEY, 30).observation.any()


@pytest.fixture(scope="module")
def prioritized():
    """Steps from 0, 1, 2 and 3, and the index of each."""
    env = Clock().pipe()
    replay = jf.Replay(env, 6, priority_exponent=2.0)
    state, buffer = run(env, replay, 4)
    batch = replay.sample(buffer, KEY, 99)
    return env, replay, state, buffer, batch.index[np.unique(batch.observation, True)[1]]


def chances(replay, buffer):
    batch = replay.sample(buffer, KEY, 999)
    return dict(zip(batch.observation.tolist(), batch.probability.tolist(), strict=True))


@pytest.mark.slow
def test_a_new_step_gets_the_highest_priority_so_far(prioritized):
    env, replay, state, buffer, index = prioritized
    buffer = replay.set_priorities(buffer, index, [3, 1, 0, 2])
    buffer = replay.set_priorities(buffer, index[:1], [1])
    expected = {0: 1 / 15, 1: 1 / 15, 3: 4 / 15, 4: 9 / 15}
    assert chances(replay, run(env, replay, 1, buffer, state)[1]) == pytest.approx(expected)


@pytest.mark.parametrize("later", [6, 7, 12])
def test_an_update_of_an_overwritten_step_does_nothing(prioritized, later):
    env, replay, state, buffer, index = prioritized
    buffer = run(env, replay, later, buffer, state)[1]
    same(replay.set_priorities(buffer, index, [9, 9, 9, 9]), buffer)


@pytest.mark.slow
def test_small_priorities_survive_huge_ones(prioritized):
    _, replay, _, buffer, index = prioritized
    for priorities in ([1e15, 1e-6, 1e15, 1e15], [0, 1e-6, 2e-6, 0]):
        buffer = replay.set_priorities(buffer, index, priorities)
    assert chances(replay, buffer) == pytest.approx({1: 0.2, 2: 0.8})
    buffer = replay.set_priorities(buffer, index[3:], [1e15])  # Too new to start a sequence.
    same(np.unique(replay.sample_sequences(buffer, KEY, 99, 2).probability), [0.2, 0.8], 1e-6)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf, 3e38])
def test_a_bad_priority(prioritized, bad):
    _, replay, _, buffer, index = prioritized
    with pytest.raises(ValueError, match=re.escape(f"priorities=[{bad}, 2] is out of range")):
        replay.set_priorities(buffer, index[:2], [bad, 2])
    with fails_when_run("negative or not finite"):
        jax.block_until_ready(
            jax.jit(replay.set_priorities)(buffer, index[:2], jnp.array([bad, 2]))
        )


def test_a_state_with_options_is_saved_in_every_way(prioritized):
    env, replay, _, buffer, _ = prioritized
    like = replay.init(env.init(KEY)[1])
    same(serialization.from_bytes(like, serialization.to_bytes(buffer)), buffer)
    same(jf.from_checkpoint(env, jf.to_checkpoint(env, buffer), like=like), buffer)
    assert chances(*pickle.loads(pickle.dumps((replay, buffer)))) == chances(replay, buffer)


@pytest.mark.slow
def test_every_option_still_takes_a_frame_a_transition_and_works_in_place():
    def details(timestep, t, action):
        done = {"agent_done": {"a": timestep.done}}
        return timestep._replace(action_mask=jnp.ones(18, bool), info=done)

    env = (
        pixels()
        .env.vectorize(4)
        .pipe(
            jf.Rewrite(details),
            jf.AutoReset(final_mask=True),
            jf.NormalizeReward(0.9, keep_raw=True),
            jf.FrameStack(4),
            jf.Scale(1 / 255),
        )
    )
    options = {"action_masks": True, "agent_done": True, "priority_exponent": 0.5}
    # Just over a power of two for each env, where the trees are largest.
    replay = jf.Replay(env, 8_200, n_step=3, extras=jnp.zeros(32), **options)
    timestep = jax.eval_shape(env.init, KEY)[1]
    buffer = jax.eval_shape(replay.init, timestep)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(buffer))
    assert size / 8_200 < 1.1 * 84 * 84
    for program in (
        jax.jit(replay.add, donate_argnums=0).lower(
            buffer, jnp.zeros(4), timestep, extras=jnp.zeros((4, 32))
        ),
        jax.jit(replay.set_extras, donate_argnums=0).lower(buffer, np.arange(9), np.ones((9, 32))),
        jax.jit(replay.set_priorities, donate_argnums=0).lower(buffer, np.arange(9), np.ones(9)),
    ):
        memory = program.compile().memory_analysis()
        assert memory.alias_size_in_bytes > 0.99 * size and memory.temp_size_in_bytes < 0.02 * size


@pytest.mark.parametrize(
    ("frames", "after"),
    [
        ("uint8", jf.Map(lambda x: (x.astype(jnp.bfloat16) / 255).transpose(2, 0, 1))),
        ("int8", jf.Chain(jf.Scale(jnp.array([-1.0, 0.1, 3.0]), 0.5), jf.Flatten())),
        ("bool", jf.Chain(jf.MoveAxis(), jf.Cast(float))),
    ],
    ids=["own", "by channel", "flags"],
)
@pytest.mark.slow
def test_bytes_are_read_back_through_what_follows_the_stack(frames, after):
    def view(t):
        return ((37 * t + 101 * jnp.arange(6).reshape(2, 3)) % 3 * 70 * t).astype(frames)

    env = Clock(view=view).pipe(jf.FrameStack(3), after)
    replay = jax.jit(lambda: jf.Replay(env, 20))() if frames == "bool" else jf.Replay(env, 20)
    buffer, _, _, steps = fill(env, replay, 12)
    same(buffer.frames[0, 1:14], jax.vmap(view)(jnp.arange(13)))
    same(replay.sample_sequences(buffer, KEY, 1, 12).next_observation[0], steps.observation, 1e-6)


def test_what_cannot_be_read_back_warns_and_keep_raw_mends_it():
    def pipe(**options):
        env = Clock(view=lambda t: jnp.full(2, 20 * t, "uint8"))
        return env.pipe(jf.FrameStack(3, **options), jf.Map(lambda x: jnp.sqrt(1.0 * x)))

    with pytest.warns(UserWarning, match="3 frames for each step.* keep_raw=True"):
        jf.Replay(pipe(), 20)
    replay = jf.Replay(env := pipe(keep_raw=True), 20)
    buffer, _, _, steps = fill(env, replay, 12)
    assert (buffer.frames.shape[2:], buffer.frames.dtype) == ((2,), "uint8")
    same(replay.sample_sequences(buffer, KEY, 1, 12).next_observation[0], steps.observation, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("exponent", [None, 0.5])
def test_a_sharded_batch_keeps_its_replay_on_its_devices(exponent):
    def results(sharding):
        env = Dice((50,)).pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(8, sharding=sharding)
        replay = jf.Replay(env, 800, min_episode_length=2, priority_exponent=exponent)
        buffer = jax.jit(lambda: fill_on_device(env, replay))()
        return env, replay, buffer, replay.sample_sequences(buffer, KEY, 4, 3)

    def fill_on_device(env, replay):
        def step(carry, key):
            state, timestep = env.step(key, carry[0], jnp.zeros((8, 2)))
            return (state, replay.add(carry[1], jnp.zeros((8, 2)), timestep)), None

        state, start = env.init(KEY)
        return jax.lax.scan(step, (state, replay.init(start)), jax.random.split(KEY, 130))[0][1]

    env, replay, buffer, batch = results(four_devices())
    same((buffer, batch), results(None)[2:], 1e-6)
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("envs",), devices=jax.devices("cpu"))):
        same(results(mesh)[2:], jax.device_get((buffer, batch)), 1e-6)
    timestep = env.init(KEY)[1]
    for leaf in jax.tree.leaves((buffer, replay.init(timestep))):
        assert leaf.addressable_shards[0].data.size == (leaf.size // 4 if leaf.ndim else 1)
    add = jax.jit(replay.add).lower(buffer, jnp.zeros((8, 2)), timestep)
    assert not re.findall(TRAFFIC, add.compile().as_text())
    sample = jax.jit(replay.sample, static_argnums=2).lower(buffer, KEY, 4).compile()
    whole_store = r"\[(8,(152|456|255)|100,8)[],]"
    assert not re.findall(whole_store, sample.as_text())


class Unmask(jf.StepTransform):
    def on_timestep(self, env, state, timestep, action, key):
        return state, timestep._replace(action_mask=~timestep.action_mask)


def used(method, **options):
    env = Clock().pipe()
    replay, timestep = jf.Replay(env, 9, **options), env.init(KEY)[1]
    return method(replay, replay.init(timestep), timestep)


RAW = jf.Normalize(keep_raw=True)
ERRORS = {
    r"sequence of length=9 spans 10. Pass a capacity of at least 10": lambda: used(
        lambda replay, buffer, _: replay.sample_sequences(buffer, KEY, 1, 9)
    ),
    r"no sequence to draw": lambda: used(
        lambda replay, buffer, _: replay.sample_sequences(buffer, KEY, 1, 2), priority_exponent=1
    ),
    r"extras has shape \(3,\). Pass shape \(2,\)": lambda: used(
        lambda replay, buffer, t: replay.add(buffer, 0, t, extras=np.zeros(3)), extras=[0.0, 0.0]
    ),
    r"extras is None.* to both": lambda: used(
        lambda replay, buffer, t: replay.add(buffer, 0, t), extras=0
    ),
    r"priority_exponent=None": lambda: used(
        lambda replay, buffer, _: replay.set_priorities(buffer, [0], [1])
    ),
    r"one priority for each draw": lambda: used(
        lambda replay, buffer, _: replay.set_priorities(buffer, [0], [1, 2]), priority_exponent=1
    ),
    r"holds no raw values": lambda: used(
        lambda replay, buffer, _: replay.sample(buffer, KEY, 1, statistics=(0.0, 1.0))
    ),
    r"with priorities for 1 envs, but this Replay keeps": lambda: used(
        lambda _, buffer, t: jf.Replay(Clock(), 9).add(buffer, 0, t), priority_exponent=1
    ),
    r"the env has no action masks": lambda: jf.Replay(Clock(), 9, action_masks=True),
    r"AutoReset\(final_mask=True\)": lambda: jf.Replay(
        masked(jf.AutoReset()), 9, action_masks=True
    ),
    r"Unmask\(\) changes action_mask": lambda: jf.Replay(
        masked(jf.AutoReset(final_mask=True), Unmask()), 9, action_masks=True
    ),
    r"no info\['agent_done'\]": lambda: jf.Replay(Clock(), 9, agent_done=True),
    r"cannot apply Smooth": lambda: jf.Replay(Clock().pipe(RAW, jf.Smooth(0.5)), 9),
    r"cannot apply PreviousAction": lambda: jf.Replay(Clock().pipe(RAW, jf.PreviousAction()), 9),
    r"cannot apply AutoReset": lambda: jf.Replay(
        Clock().pipe(jf.FrameStack(2, keep_raw=True), jf.AutoReset()), 9
    ),
    r"cannot apply OnReward": lambda: jf.Replay(
        Clock().pipe(jf.NormalizeReward(0.9, keep_raw=True), jf.OnReward(jf.Scale(2))), 9
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


def test_agents_side_by_side_need_no_more_history_than_one():
    team = Team([f"a_{i}" for i in range(6)])
    env = team.pipe(jf.Normalize(keep_raw=True), jf.Chain(jf.Delay(1), jf.FrameStack(3)))
    with pytest.raises(ValueError, match="one transition spans 5"):
        jf.Replay(env, 4)


@pytest.mark.parametrize(
    ("after", "is_undone"),
    [
        (lambda x: x / jnp.maximum(x.max(), 1), False),
        (lambda x: jnp.where(x.min() > 0, 1, 2) * x.astype(int), False),
        (lambda x: jnp.pad(x[..., np.arange(128)[::-1]] / 2, 1), True),
    ],
    ids=["by its maximum", "by a branch", "moved and padded"],
)
@pytest.mark.slow
def test_only_a_map_of_each_element_alone_is_undone(after, is_undone):
    env = Clock(view=lambda t: jnp.full((128, 128), t + 1, "uint8"))
    env = env.pipe(jf.FrameStack(4), jf.Map(after))
    with contextlib.nullcontext() if is_undone else pytest.warns(UserWarning, match="4 frames"):
        replay = jf.Replay(env, 5)
    buffer, _, _, steps = fill(env, replay, 4)
    drawn = np.asarray(replay.sample(buffer, KEY, 9).next_observation)
    assert all(any(np.allclose(x, y) for y in steps.observation) for x in drawn)


def test_a_priority_of_zero_is_never_drawn_whatever_the_exponent(prioritized):
    _, replay, _, buffer, index = prioritized
    even = replay._replace(priority_exponent=0.0)
    drawn = chances(even, even.set_priorities(buffer, index, [0, 1, 5, 0]))
    assert drawn == pytest.approx({1: 0.5, 2: 0.5})
    assert [*chances(replay, replay.set_priorities(buffer, index, [0, 1e-30, 0, 0]))] == [1]


@pytest.mark.parametrize("before", [5, 3])
def test_priorities_find_their_steps_after_the_count_wraps(prioritized, before):
    env, replay, *_ = prioritized
    state, buffer = run(env, replay, 0)
    buffer = buffer._replace(num_added=jnp.int32(2**30 // 6 * 6 - before))
    state, buffer = run(env, replay, 4, buffer, state)
    batch = replay.sample(buffer, KEY, 99)
    buffer = run(env, replay, 2, buffer, state)[1]
    drawn = chances(replay, replay.set_priorities(buffer, batch.index, 1 + batch.observation))
    assert buffer.num_added == 6 - before
    assert drawn == pytest.approx(dict(enumerate(np.array([1, 4, 9, 16, 1, 1]) / 32)))


@pytest.mark.slow
@pytest.mark.parametrize("exponent", [None, 1])
def test_a_rare_long_episode_is_always_found(exponent):
    lengths = [3] * 150 + [5] + [3] * 150
    rows = [
        {"observations": np.arange(n + 1.0) + 10 * n, "actions": [0] * n, "rewards": [0] * n}
        | {"terminations": np.arange(n) == n - 1, "truncations": [0] * n}
        for n in lengths
    ]
    env = jf.from_episodes(rows)
    replay = jf.Replay(env, 1000, min_episode_length=3, priority_exponent=exponent)
    buffer = replay.fill(env)
    batch = replay.sample_sequences(buffer, KEY, 2000, 4, within_episode=True)
    assert batch.valid.all() and set(batch.observation[:, 0].tolist()) == {50, 51}
    assert abs(batch.observation[:, 0].mean() - 50.5) < 0.04
    assert exponent is None or (batch.probability == 0.5).all()
    assert [bool(replay.can_sample(buffer, n, within_episode=True)) for n in (5, 6)] == [1, 0]
