"""A released replay buffer opens with every step that it could draw, though keys draw others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxframes as jf
from jaxframes.upgrade import replay as migration
from jaxframes.upgrade import unpickle
from tests import saved_additions, saved_objects, saved_replays, saved_starts, saved_states
from tests.envs import KEY, same
from tests.upgrade.test_released import read_by_orbax

pytestmark = [pytest.mark.third_party, pytest.mark.every_jax]


def read(folder, name):
    return serialization.msgpack_restore((folder / f"{name}.msgpack").read_bytes())


def opened(env, saved, like):
    """The value, which each form that it was stored in must give."""
    value = jf.from_checkpoint(env, saved["checkpoint"], like=like)
    assert list(map(jax.typeof, jax.tree.leaves(value))) == list(
        map(jax.typeof, jax.tree.leaves(like))
    )
    same(unpickle(saved["pickle"]), value)
    same(jf.from_checkpoint(env, jf.to_checkpoint(env, value), like=like), value)
    return value


def are_among(released, batch):
    """Asserts that each released draw, given as leaves, is one of a batch's."""
    theirs, ours = (
        np.hstack([np.reshape(x, (len(x), -1)).astype(float) for x in leaves])
        for leaves in (released, jax.tree.leaves(batch))
    )
    assert np.isclose(theirs[:, None], ours, 1e-5, 1e-5).all(axis=2).any(axis=1).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", saved_replays.KINDS)
def test_it_draws_all_that_it_could_and_goes_on(name):
    saved, (env, replay, run) = (
        read(saved_replays.FOLDER, f"replay_{name}"),
        saved_replays.built(name),
    )
    like = saved_replays.started(env, replay)
    carry = opened(env, saved, like)
    same(jf.from_checkpoint(env, saved["flax"], like=like), carry)
    later = run(carry, saved_replays.KINDS[name][2] + jnp.arange(4))
    for (*_, buffer), released in (carry, saved["draws"]), (later, saved["later draws"]):
        ours = saved_replays.all_draws(replay, buffer)
        if released is saved["later draws"]:
            # New terminations keep their final frames, and so push out the oldest steps sooner.
            is_old = released["terminated"] & (
                released["extras"] < 2 * saved_replays.KINDS[name][2] - 4
            )
            kept = (is_old | ~released["terminated"]) & (released["extras"] >= ours["extras"][4])
            released = {field: x[kept] for field, x in released.items()}
        rows = np.searchsorted(ours["extras"], released["extras"])
        assert len(rows) > 5
        for field, x in released.items():
            if field == "probability":
                same(ours[field][rows] / ours[field][rows].sum(), x / x.sum(), 1e-5)
            else:
                same(ours[field][rows], x, 1e-6)


def test_the_first_releases_buffer():
    saved, (env, replay, like) = read(saved_objects.FOLDER, "replay"), saved_states.filled_replay()
    buffer = opened(env, saved, like)
    same(jf.from_checkpoint(env, saved["flax"], like=like), buffer)
    are_among(saved["results"], replay.sample(buffer, KEY, 300)[:7])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raw_replay", "replay_with_options"])
def test_the_second_releases_buffers_draws_and_replays(name):
    saved, (env, like, _, replay) = read(saved_additions.FOLDER, name), saved_additions.stored(name)
    value, results = opened(env, saved, like), saved["results"]
    same(jf.from_checkpoint(env, saved["flax"], like=like[:2]), value[:2])
    # A `Replay` holds JAX's `ShapeDtypeStruct`, whose pickles open only in the JAX that wrote them.
    tools = [unpickle(saved["pickled tool"])] if jax.__version__.startswith("0.10.") else []
    for tool in replay, *tools:
        if name == "raw_replay":
            statistics = jf.get_statistics(value[0])
            are_among(results, tool.sample(value[1], KEY, 300, statistics=statistics)[:7])
            continue
        buffer = tool.set_priorities(value[0], value[1].index, jnp.arange(1.0, 5.0))
        batch = tool.sample(buffer, KEY, 300)._replace(probability=None)
        count = len(jax.tree.leaves(batch))
        are_among(results[:count], batch)
        ours = batch.index[None] == results[count - 1][:, None]
        chances = tool.sample(buffer, KEY, 300).probability[ours.argmax(axis=1)]
        same(chances / chances[0], results[count] / results[count][0], 1e-5)
        same(tuple(jax.tree.leaves(value[1:])), tuple(results[count + 1 :]))


def test_the_third_releases_filled_buffer(tmp_path):
    saved, (env, like, _) = read(saved_starts.FOLDER, "filled_replay"), saved_starts.filled_replay()
    buffer = opened(env, saved, like)
    for form in "orbax", "orbax checkpoint":
        same(
            jf.from_checkpoint(env, read_by_orbax(tmp_path / form, saved[form]), like=like), buffer
        )
    replay = jf.Replay(env, 40, n_step=2, min_episode_length=1)
    batch = replay.sample(buffer, KEY, 3000, future="uniform")
    are_among(saved["results"][:9], (batch[:7], batch[-2:]))
    runs = replay.sample_sequences(buffer, KEY, 500, 3)
    are_among(saved["results"][9:], runs._replace(index=None))
    live = jf.TimeStep.transition(batch.observation[0] + 9, 0)
    assert (
        replay.sample(replay.add(buffer, jnp.zeros(2), live), KEY, 500).next_observation.max() < 9
    )


def test_buffers_of_several_seeds_open_side_by_side():
    env, replay, _ = saved_replays.built("default")
    like = saved_replays.started(env, replay)
    saved = serialization.msgpack_restore(read(saved_replays.FOLDER, "replay_default")["flax"])
    twice = jax.tree.map(lambda x: np.stack([x, x]), (saved["2"], like[2]))
    one = jf.from_checkpoint(env, saved["2"], like=like[2])
    same(jf.from_checkpoint(env, twice[0], like=twice[1]), jax.tree.map(lambda x: [x, x], one))


def test_a_stored_draw_gains_an_index_that_updates_pass_over():
    fields = [np.arange(2.0) + i for i in range(9)]
    plain = migration.transitions(*fields[:7])
    future = migration.transitions(*fields, *[None] * 7)
    same((plain.index, future.index, future[-2:]), ([-1, -1], [-1, -1], tuple(fields[7:])))
    old = dict(zip(jf.Transitions._fields, fields[:7], strict=False))
    same(jf.from_checkpoint(saved_states.clock(), old, like=plain), plain)
