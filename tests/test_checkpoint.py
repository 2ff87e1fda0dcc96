import jax
import jax.numpy as jnp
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


def test_a_group_in_another_order_is_another_pipe():
    one, other = (Team("ab").pipe(jf.GroupAgents({"g": list(order)})) for order in ("ab", "ba"))
    with pytest.raises(ValueError, match="another pipe"):
        jf.from_checkpoint(other, jf.to_checkpoint(one, one.init(KEY)[0]))
