import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxframes as jf
from tests import saved_states
from tests.envs import KEY, Clock, Dice, Team, same


def read(name):
    return serialization.msgpack_restore((saved_states.FOLDER / f"{name}.msgpack").read_bytes())


@pytest.mark.parametrize("name", saved_states.PIPES)
def test_a_released_checkpoint_goes_on_like_an_unbroken_run(name):
    env = saved_states.PIPES[name]()
    restored = saved_states.run(env, jf.from_checkpoint(env, read(name)), range(3, 8))[1]
    same(tuple(restored), tuple(saved_states.run(env, env.init(KEY)[0], range(1, 8))[1][2:]), 1e-6)


@pytest.mark.third_party
def test_a_released_replay_buffer_opens():
    env, replay, buffer = saved_states.filled_replay()
    restored = jf.from_checkpoint(env, read("replay"), like=buffer)
    same(replay.sample(restored, KEY, 20), replay.sample(buffer, KEY, 20))


def test_a_released_carry_and_compact_trajectory_open():
    env, (carry, steps) = saved_states.compact_rollout()
    restored = jf.from_checkpoint(env, read("rollout"), like=(carry, steps))
    same(restored[0], carry, 1e-6)
    same(
        (restored[1].observation[:], restored[1].extras),
        (steps.observation[:], jnp.arange(5)),
        1e-6,
    )


def test_two_leaves_with_one_name_are_refused():
    with pytest.raises(ValueError, match=r"two leaves at 'a\.b'"):
        jf.to_checkpoint(Clock(), {"a.b": 1, "a": {"b": 2}})


def through_orbax(folder, tree, like=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder, like)


@pytest.mark.third_party
@pytest.mark.parametrize("pooled", [[], [jf.Normalize(), jf.NormalizeReward(0.9)]])
def test_a_plain_state_goes_through_flax_and_orbax_bit_for_bit(pooled, tmp_path):
    env = Dice((2,)).pipe(jf.FrameSkip(2, interpolation="linear"), jf.AutoReset(), jf.Scale(2))
    env = env.pipe(*pooled, jf.FrameStack(3)).vectorize(3)
    blank = env.init(KEY)[0]
    state = env.step(jax.random.key(1), blank, jnp.ones((3, 2)))[0]
    for restored in (
        serialization.from_bytes(blank, serialization.to_bytes(state)),
        through_orbax(tmp_path / "state", state, blank),
    ):
        same(env.step(KEY, restored, jnp.eye(3, 2)), env.step(KEY, state, jnp.eye(3, 2)))


class Keyed(Clock):
    """A backend whose state holds a typed key and an empty array."""

    def init(self, key):
        return {"key": key, "contacts": jnp.zeros((0, 3))}, super().init(key)[1]

    def step(self, key, state, action):
        key, draw = jax.random.split(state["key"])
        return state | {"key": key}, super().step(key, jax.random.randint(draw, (), 0, 99), action)[
            1
        ]


@pytest.mark.third_party
def test_the_helper_takes_typed_keys_and_empty_arrays(tmp_path):
    env = Keyed().pipe(jf.FrameStack(2)).vectorize(2)
    state = env.step(KEY, env.init(KEY)[0], [0, 0])[0]
    saved = jf.to_checkpoint(env, state)
    for loaded in (
        serialization.msgpack_restore(serialization.to_bytes(saved)),
        through_orbax(tmp_path / "state", saved),
    ):
        restored = jf.from_checkpoint(env, loaded)
        same(env.step(KEY, restored, [0, 0])[1], env.step(KEY, state, [0, 0])[1])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: saved_states.clock(jf.AutoReset(), jf.FrameStack(2, stride=2)), "another pipe"),
        (lambda: saved_states.clock(jf.AutoReset(), jf.Delay(2)), "another pipe"),
        (lambda: saved_states.clock(jf.FrameStack(3), jf.AutoReset()), "another pipe"),
        (lambda: Clock().pipe(jf.AutoReset(), jf.FrameStack(3)), r"env as int32\[2\]"),
    ],
)
def test_restoring_into_a_different_pipe_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        jf.from_checkpoint(other(), read("stack"))


def moved(saving, reading):
    return jf.from_checkpoint(reading, jf.to_checkpoint(saving, saving.init(KEY)[0]))


def grouped(agents, members=None):
    return Team(agents).pipe(jf.GroupAgents(members and {"agent": list(members)}))


def stacked(**options):
    return Clock().pipe(jf.FrameStack(2, **options))


def copied(**options):
    return Dice().pipe(jf.Map(lambda x: {"a": x}), jf.OnEntry("a", jf.Delay(1), **options))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (grouped("ab", "ab"), grouped("ab", "ba")),
        (grouped("ab"), grouped("ab", "ba")),
        (grouped("ab"), grouped("ba")),
        (stacked(), stacked(padding=0.0)),
        (copied(), copied(out="b")),
    ],
)
def test_a_setting_that_changes_the_states_meaning_is_another_pipe(one, other):
    for pair in ((one, other), (other, one)):
        with pytest.raises(ValueError, match="another pipe"):
            moved(*pair)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (grouped("ab"), grouped("ab", "ab")),
        (stacked(padding=0), stacked(padding=0.0)),
        (stacked(padding=0), stacked(padding="zeros")),
        (Dice().pipe(jf.Normalize()), Dice().pipe(jf.Normalize(clip=5))),
    ],
)
def test_the_same_pipe_written_another_way_fits(one, other):
    same(moved(one, other), one.init(KEY)[0])
    same(moved(other, one), other.init(KEY)[0])


def test_a_released_header_implies_its_groups():
    regrouped = jf.GroupAgents({"a": ["a_1", "a_0"]})
    env = saved_states.PIPES["agents"]()
    env = env.env.pipe(env.transforms[0], regrouped, *env.transforms[2:])
    with pytest.raises(ValueError, match="another pipe"):
        jf.from_checkpoint(env, read("agents"))


@pytest.mark.parametrize(
    "value", [np.int64(3_000_000_000), 3_000_000_000, 1_798_761_600.25, np.uint64([2**63, 1])]
)
def test_a_wide_number_beside_the_state_is_kept(value):
    env = stacked()
    saved = env.init(KEY)[0], value
    data = serialization.msgpack_serialize(jf.to_checkpoint(env, saved))
    for like in (saved, (saved[0], value * 0)):
        assert jf.from_checkpoint(env, data, like=like)[1].tolist() == np.asarray(value).tolist()


def test_a_key_keeps_its_kind():
    env, key = Keyed().pipe(jf.FrameStack(2)), jax.random.key(3, impl="rbg")
    assert jf.from_checkpoint(env, jf.to_checkpoint(env, env.init(key)[0])).env["key"] == key
