import contextlib
import dataclasses
import enum
import functools
import json
import pickle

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


@pytest.mark.every_jax
@pytest.mark.third_party
def test_a_released_replay_buffer_opens():
    env, replay, buffer = saved_states.filled_replay()
    restored = jf.from_checkpoint(env, read("replay"), like=buffer)
    ours, fresh = (jax.device_get(replay.sample(x, KEY, 200)) for x in (restored, buffer))
    rows = (ours.index[:, None] == fresh.index[None]).argmax(axis=1)
    same(ours, jax.tree.map(lambda x: x[rows], fresh))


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


@pytest.mark.slow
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
    env = saved_states.PIPES["ramps"]()
    target, released = jf.to_checkpoint(env, env.init(KEY)[0]), read("ramps")
    for loaded in (
        serialization.from_bytes(target, serialization.msgpack_serialize(released)),
        through_orbax(tmp_path / "state", released, target),
    ):
        same(jf.from_checkpoint(env, loaded), jf.from_checkpoint(env, released))


def test_a_released_ring_is_never_taken_for_a_queue(tmp_path):
    env, released = saved_states.PIPES["stack"](), read("stack")
    target = jf.to_checkpoint(env, env.init(KEY)[0])
    with pytest.raises(ValueError, match="values"):
        serialization.from_bytes(target, serialization.msgpack_serialize(released))
    loaded = through_orbax(tmp_path / "state", released)
    same(jf.from_checkpoint(env, loaded), saved_states.run(env, env.init(KEY)[0], range(1, 3))[0])


def test_the_header_has_fixed_keys():
    env = Clock().pipe(Own("sum"), jf.OnAction(jf.Delay((0, 2), padding=0)))
    header = json.loads(jf.to_checkpoint(env, {"n": 3})["header"].tobytes())
    assert header.pop("checksum") and header == {
        "format": 3,
        "version": jf.__version__,
        "pipe": {
            "env": "Clock",
            "transforms.0": "Own",
            "transforms.0.strategy": "sum",
            "transforms.1": "OnAction",
            "transforms.1.transforms.0": "Delay",
            "transforms.1.transforms.0.num_steps.0": 0,
            "transforms.1.transforms.0.num_steps.1": 2,
            "transforms.1.transforms.0.resample": "episode",
        },
        "leaves": {"n": {"dtype": "int64", "host": True, "value": 3}},
    }


def test_a_later_format_is_refused_by_its_number():
    later = {"header": np.frombuffer(b'{"format": 4, "version": "0.9.0"}', np.uint8)}
    with pytest.raises(ValueError, match=r"format 4, .* Upgrade jaxframes to 0\.9\.0\.$"):
        jf.from_checkpoint(Clock(), later)


def test_another_pipe_is_told_by_the_setting_that_differs():
    message = r"has transforms\.0\.stride=1 where this one has transforms\.0\.stride=2\."
    with pytest.raises(ValueError, match=message):
        moved(stacked(), stacked(stride=2))


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


@pytest.mark.third_party
@pytest.mark.every_jax
@pytest.mark.parametrize("target", [lambda tree: tree, abstract], ids=["arrays", "shapes"])
def test_orbax_restores_into_a_fresh_runs_target(target, tmp_path):
    env = Keyed().pipe(jf.FrameStack(2))
    later = [21.3, 2**31 + 5, 21.3, jnp.float32(0.7), -np.inf, True, np.int64(2**40), 21.3]
    fresh = [0.0, 0, 0, 0, 0.0, False, np.int64(0), jnp.float32(0)]
    saved = jf.to_checkpoint(env, (env.init(KEY)[0], later))
    like = env.init(jax.random.key(1))[0], fresh
    read = through_orbax(tmp_path / "run", saved, target(jf.to_checkpoint(env, like)))
    state, numbers = jf.from_checkpoint(env, read, like=like)
    assert numbers == later and state.env["key"] == KEY


@pytest.mark.third_party
def test_a_target_that_loses_digits_is_told_from_damage(tmp_path):
    saved, like = jf.to_checkpoint(Clock(), np.array([0.1, 0.2])), np.zeros(2, np.float32)
    read = through_orbax(tmp_path / "run", saved, jf.to_checkpoint(Clock(), like))
    with pytest.raises(ValueError, match=r"saved as float64\. Give orbax a target"):
        jf.from_checkpoint(Clock(), read, like=like)


@pytest.mark.third_party
@pytest.mark.every_jax
def test_a_bare_state_opens_however_it_was_saved(tmp_path):
    env = Dice((2,)).pipe(jf.AutoReset(), jf.Normalize(keep_raw=True), jf.FrameStack(3))

    def run(seed, steps):
        state, timestep = env.init(jax.random.key(seed))
        odd = jnp.array([np.nan, np.inf, seed], jnp.bfloat16)
        return {"header": state, "leaves": jf.Replay(env, 10).init(timestep), "n": (steps, odd)}

    saved, like = run(1, 2**40), run(2, 0)
    data = serialization.to_bytes(saved)
    for form in (
        data,
        bytearray(data),
        serialization.msgpack_restore(data),
        through_orbax(tmp_path / "run", saved),
        pickle.loads(pickle.dumps(saved)),
    ):
        same(jf.from_checkpoint(env, form, like=like), saved, equal_nan=True)
    with pytest.raises(ValueError, match=r"another tree than like.*'n\.1'"):
        jf.from_checkpoint(env, data, like=like | {"n": (0,)})
    with pytest.raises(ValueError, match="is damaged"):
        jf.from_checkpoint(env, data[:-1], like=like)
    with pytest.raises(ValueError, match="saved bare, pass like="):
        jf.from_checkpoint(env, serialization.to_bytes(saved["header"]))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


def test_a_pickle_is_never_loaded():
    with pytest.raises(ValueError, match=r"is a pickle.*upgrade\.unpickle"):
        jf.from_checkpoint(Clock(), pickle.dumps(Trap()), like=0)


@pytest.mark.parametrize("leaf", [jax.nn.relu, "adam", np.array(["a"]), 2**70])
def test_a_leaf_that_is_no_array_is_named(leaf):
    tree = {"network": [jnp.zeros(2), leaf]}
    with pytest.raises(TypeError, match=r"state\['network'\]\[1\] is .*eqx\.filter"):
        jf.to_checkpoint(Clock(), tree)
    with pytest.raises(TypeError, match=r"like\['network'\]\[1\] is "):
        jf.from_checkpoint(Clock(), jf.to_checkpoint(Clock(), 0), like=tree)


def with_sharding(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


@pytest.mark.every_jax
@pytest.mark.parametrize("explicit", [False, True])
def test_arrays_land_on_the_shardings_of_like(explicit):
    mesh = jax.make_mesh((2,), ("envs",), devices=jax.devices()[:2])
    with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
        env = Dice().pipe(jf.AutoReset(), jf.Normalize(keep_raw=True)).vectorize(4, sharding=mesh)
        state, timestep = env.init(KEY)
        like = state, jf.Replay(env, 40).init(timestep)
        data, alone = (serialization.to_bytes(jf.to_checkpoint(env, x)) for x in (like, state))
        for restored, fresh in (
            (jf.from_checkpoint(env, data, like=like), like),
            (jf.from_checkpoint(env, data, like=jax.tree.map(with_sharding, like)), like),
            (jf.from_checkpoint(env, serialization.to_bytes(like), like=like), like),
            (jf.from_checkpoint(env, alone), state),
        ):
            same(restored, fresh)
            for a, b in zip(jax.tree.leaves(restored), jax.tree.leaves(fresh), strict=True):
                assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
        assert len(like[1].frames.sharding.device_set) == 2
        same(env.step(KEY, restored, jnp.zeros((4, 2))), env.step(KEY, state, jnp.zeros((4, 2))))


def test_donating_a_restored_state_leaves_the_checkpoint_whole():
    env, counts = stacked(), np.arange(3.0)
    like = env.init(KEY)[0], np.zeros(3)
    saved = jf.to_checkpoint(env, (like[0], counts))
    counts += 1
    state, numbers = jf.from_checkpoint(env, saved, like=like)
    assert not any(x.committed for x in jax.tree.leaves(state))
    jax.jit(env.step, donate_argnums=1)(KEY, state, 0.0)
    numbers += 1
    same(jf.from_checkpoint(env, saved, like=like), (env.init(KEY)[0], [0, 1, 2]))


def test_a_checkpoint_of_the_other_float_width_names_the_mode():
    env = jf.from_gymnax("Pendulum-v1").pipe(jf.EpisodeStats())
    narrow = jf.to_checkpoint(env, env.init(KEY)[0])
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        wide_env = jf.from_gymnax("Pendulum-v1").pipe(jf.EpisodeStats())
        wide = jax.device_get(jf.to_checkpoint(wide_env, wide_env.init(KEY)[0]))
        with pytest.raises(ValueError, match="saved with jax_enable_x64=False"):
            jf.from_checkpoint(wide_env, narrow)
    with pytest.raises(ValueError, match="saved with jax_enable_x64=True"):
        jf.from_checkpoint(env, wide)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_shapes_alone_give_the_target_of_a_run_with_a_key(impl):
    env = Clock().pipe(jf.AutoReset())
    run = {"state": env.init(KEY)[0], "key": jax.random.key(0, impl=impl)}
    real, abstract = (jf.to_checkpoint(env, x) for x in (run, jax.eval_shape(lambda: run)))
    forms = (jax.tree.map(lambda x: (x.shape, x.dtype), x) for x in (real, abstract))
    assert next(forms) == next(forms)
