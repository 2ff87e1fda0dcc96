import dataclasses
import enum
import functools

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


@pytest.mark.every_jax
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
@pytest.mark.every_jax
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


class Mode(enum.Enum):
    SUM, MEAN = "sum", "mean"


@dataclasses.dataclass(frozen=True)
class Options:
    mode: Mode
    rate: float = 0.5


class Own(jf.StepTransform):
    def __init__(self, strategy=None, hidden=None):
        self.strategy, self._kept = strategy, hidden


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("sum", "mean"),
        ("sum", None),
        (Mode.SUM, Mode.MEAN),
        (Options(Mode.SUM), Options(Mode.MEAN)),
        (jnp.float16, jnp.bfloat16),
        (np.int64(1), np.int64(2)),
        ({"a"}, {"b"}),
    ],
    ids=repr,
)
def test_another_setting_of_a_users_transform_is_refused(one, other):
    for name in ("strategy", "hidden"):
        saving, reading = (Clock().pipe(Own(**{name: x})) for x in (one, other))
        with pytest.raises(ValueError, match="another pipe"):
            moved(saving, reading)
        same(moved(saving, Clock().pipe(Own(**{name: one}))).env, 0)


def test_a_users_floats_and_our_strategy_may_change():
    one = Clock().pipe(Own(Options(Mode.SUM)), jf.AutoReset())
    other = Clock().pipe(Own(Options(Mode.SUM, 0.1)), jf.AutoReset(strategy="lazy"))
    same(moved(one, other).env, 0)


@pytest.mark.parametrize("scale", [jf.Normalize, functools.partial(jf.NormalizeReward, 0.9)])
def test_a_replay_keeps_its_meaning(scale):
    envs = [jf.freeze(Clock().pipe(scale(keep_raw=x)), (0.0, 4.0)) for x in (False, True)]
    buffers = [jf.Replay(env, 9).init(env.init(KEY)[1]) for env in envs]
    for i in range(2):
        with pytest.raises(ValueError, match="keep_raw=True"):
            jf.from_checkpoint(envs[i - 1], jf.to_checkpoint(envs[i], buffers[i]), buffers[i - 1])
        same(moved(envs[i], envs[i - 1]).env, 0)


def test_a_trajectory_keeps_its_time_axis():
    steps = jf.Trajectory(batched=True, reward=np.eye(2, k=1, dtype=np.float32))
    with pytest.raises(ValueError, match="time_axis"):
        jf.from_checkpoint(Clock(), jf.to_checkpoint(Clock(), steps), steps.batch_major())


@pytest.mark.parametrize("kind", [int, float, np.int64, lambda x: np.full(2, x)])
def test_a_count_on_the_host_can_go_on_past_32_bits(kind):
    data = serialization.msgpack_serialize(jf.to_checkpoint(Clock(), {"n": kind(2_000_000_000)}))
    count = jf.from_checkpoint(Clock(), data, like={"n": kind(0)})["n"]
    assert type(count) is type(kind(0)) and np.all(count + 500_000_001 == 2_500_000_001)


def test_damage_is_called_damage():
    env = stacked()
    state = env.init(KEY)[0]
    data = serialization.msgpack_serialize(jf.to_checkpoint(env, state))
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        if (data[bit // 8], flipped[bit // 8]) == (1, 3) and data[bit // 8 + 1] == 0x93:
            same(jf.from_checkpoint(env, bytes(flipped)), state)  # Flax's other tag for an array.
            continue
        with pytest.raises(ValueError, match="damaged"):
            jf.from_checkpoint(env, bytes(flipped))
    released = (saved_states.FOLDER / "stack.msgpack").read_bytes()
    for cut in [*(data[:size] for size in range(len(data))), released[:-1]]:
        with pytest.raises(ValueError, match="damaged"):
            jf.from_checkpoint(env, cut)


def test_a_released_checkpoint_opens_into_todays_target(tmp_path):
    env = saved_states.PIPES["stack"]()
    target, released = jf.to_checkpoint(env, env.init(KEY)[0]), read("stack")
    for loaded in (
        serialization.from_bytes(target, serialization.msgpack_serialize(released)),
        through_orbax(tmp_path / "state", released, target),
    ):
        same(jf.from_checkpoint(env, loaded), jf.from_checkpoint(env, released))
