"""What the release stored opens, and goes on as it did there."""

import importlib
import json
import pickle

import jax
import numpy as np
import pytest
from flax import serialization

import jaxframes as jf
from tests import saved_additions, saved_objects
from tests.envs import KEY, Clock, same


def same_results(actual, released):
    for ours, theirs in zip(actual, released, strict=True):
        if theirs.dtype == np.uint8:
            # JAX's versions round a few resized pixels differently, with the release's code too.
            errors = np.abs(ours.astype(int) - theirs)
            assert ours.shape == theirs.shape and errors.max() <= 1 and errors.sum() <= 2
        else:
            same(ours, theirs, 1e-5)


@pytest.mark.third_party
@pytest.mark.parametrize("name", saved_objects.NAMES)
@pytest.mark.every_jax
def test_every_stored_form_gives_the_released_results(name):
    saved = serialization.msgpack_restore((saved_objects.FOLDER / f"{name}.msgpack").read_bytes())
    env, like = saved_objects.stored(name)
    checkpoint = serialization.msgpack_restore(saved["checkpoint"])
    values = [like, pickle.loads(saved["pickle"]), jf.from_checkpoint(env, checkpoint, like=like)]
    if name in saved_objects.COMPACT:
        same(serialization.from_bytes(like[0], saved["flax"]), like[0], 1e-5)
    else:
        values.append(serialization.from_bytes(like, saved["flax"]))
    for value in values:
        assert list(map(jax.typeof, jax.tree.leaves(value))) == list(
            map(jax.typeof, jax.tree.leaves(like))
        )
        same_results(saved_objects.used(name, env, value), saved["results"])
    if name in saved_objects.PICKLED_ENVS:
        old_env = pickle.loads(saved["pickled env"])
        same_results(saved_objects.used(name, old_env, like), saved["results"])


@pytest.mark.third_party
@pytest.mark.parametrize("name", saved_additions.KINDS)
@pytest.mark.every_jax
def test_every_state_that_the_second_release_added_gives_its_results(name):
    saved = serialization.msgpack_restore((saved_additions.FOLDER / f"{name}.msgpack").read_bytes())
    env, like, results, tool = saved_additions.stored(name)
    pickled = pickle.loads(saved["pickle"])
    for value in like, pickled, jf.from_checkpoint(env, saved["checkpoint"], like=like):
        assert jax.tree.structure(value) == jax.tree.structure(like)
        same_results(results(tool, value), saved["results"])
    part = saved_additions.for_flax(name, pickled)
    same(serialization.from_bytes(saved_additions.for_flax(name, like), saved["flax"]), part)
    # A `Replay` holds JAX's `ShapeDtypeStruct`, whose pickles open only in the JAX that wrote them.
    if name in saved_additions.PICKLED_TOOLS and (
        not isinstance(tool, jf.Replay) or jax.__version__.startswith("0.10.")
    ):
        same_results(results(pickle.loads(saved["pickled tool"]), pickled), saved["results"])


def test_the_released_atari_presets_states_go_on_in_todays():
    saved = serialization.msgpack_restore((saved_objects.FOLDER / "atari.msgpack").read_bytes())
    parts = jf.atari_preprocessing(max_noops=3, size=6)
    env = Clock(30, saved_objects.colours).pipe(*parts, jf.AutoReset())
    like = env.init(KEY)
    pickled = pickle.loads(saved["pickle"])
    same(jf.from_checkpoint(env, saved["checkpoint"], like=like), pickled)
    same(serialization.from_bytes(like, saved["flax"]), pickled)
    action = env.action_spec.sample(KEY)
    same(env.step(KEY, pickled[0], action)[1].observation[:3], pickled[1].observation[1:])
    other = env.env.pipe(*jf.atari_preprocessing(max_noops=3, skip=2, size=6), jf.AutoReset())
    with pytest.raises(ValueError, match="another pipe"):
        jf.from_checkpoint(other, saved["checkpoint"], like=like)


def test_released_modules_still_hold_their_classes():
    released = json.loads((saved_objects.FOLDER / "classes.json").read_text())
    missing = [
        f"{path}.{name}"
        for path, names in released.items()
        for module in [importlib.import_module(path)]
        for name in names
        if not isinstance(getattr(module, name, None), type)
    ]
    assert len(released) > 50 and missing == []


# Probes and helpers that no stored object names, and that the record of effects replaced.
REPLACED = {
    "core.attach": "attached observation_stream",
    "core.host": "Sent refuse check_transforms",
    "core.layer": "stand_in",
    "core.pipe": "sharding_of",
    "core.statistics": "going_on_from",
    "core.stream": "offline_outputs",
    "base.tracing": "same_leaves",
    "data.replay.store": "flashbax",
    "data.untouched": "untouched_entries Passage inspect_passage passes_on",
    "transforms.substeps": "most_substeps",
}


def test_the_second_releases_modules_still_import_and_hold_their_names():
    released = json.loads((saved_additions.FOLDER / "names.json").read_text())
    modules = {path: importlib.import_module(path) for path in released}
    missing = {(x, name) for x in released for name in released[x] if not hasattr(modules[x], name)}
    assert missing == {(f"jaxframes.{x}", name) for x in REPLACED for name in REPLACED[x].split()}
    assert "Layer" not in vars(modules["jaxframes.core.transform"]) and callable(jf.rollout)
