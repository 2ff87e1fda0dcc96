"""What the releases stored opens, and goes on as it did there."""

import json
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxframes as jf
from jaxframes.upgrade import unpickle
from tests import saved_additions, saved_objects, saved_starts, saved_states
from tests.envs import KEY, Clock, Slope, same


def same_results(actual, released):
    for ours, theirs in zip(actual, released, strict=True):
        if theirs.dtype == np.uint8:
            # JAX's versions round a few resized pixels differently, with the release's code too.
            errors = np.abs(ours.astype(int) - theirs)
            assert ours.shape == theirs.shape and errors.max() <= 1 and errors.sum() <= 2
        else:
            same(ours, theirs, 1e-5)


@pytest.mark.third_party
@pytest.mark.parametrize("name", [x for x in saved_objects.NAMES if x != "replay"])
@pytest.mark.every_jax
def test_every_stored_form_gives_the_released_results(name, monkeypatch):
    if name in ("random", "groups"):  # There, a final observation shared the next one's noise.
        for module in "stream", "statistics":
            monkeypatch.setattr(f"jaxframes.core.{module}.key_for_final", lambda key: key)
    saved = serialization.msgpack_restore((saved_objects.FOLDER / f"{name}.msgpack").read_bytes())
    env, like = saved_objects.stored(name)
    checkpoint = serialization.msgpack_restore(saved["checkpoint"])
    values = [like, unpickle(saved["pickle"]), jf.from_checkpoint(env, checkpoint, like=like)]
    if name in saved_objects.COMPACT:
        same(jf.from_checkpoint(env, saved["flax"], like=like[0]), like[0], 1e-5)
    else:
        values.append(jf.from_checkpoint(env, saved["flax"], like=like))
    values.append(jf.from_checkpoint(env, values[1], like=like))
    for value in values:
        # A pickled Normalize still has no limit, and so no leaf for one.
        has_clip = name != "compact-frozen" or value is not values[1]
        leaves = jax.tree.leaves_with_path(like)
        expected = [x for path, x in leaves if has_clip or "clip" not in str(path[-1])]
        assert list(map(jax.typeof, jax.tree.leaves(value))) == list(map(jax.typeof, expected))
        same_results(saved_objects.used(name, env, value), saved["results"])
    if name in saved_objects.PICKLED_ENVS:
        old_env = unpickle(saved["pickled env"])
        same_results(saved_objects.used(name, old_env, like), saved["results"])


@pytest.mark.third_party
@pytest.mark.parametrize("name", [x for x in saved_additions.KINDS if "replay" not in x])
@pytest.mark.slow
def test_every_state_that_the_second_release_added_gives_its_results(name):
    saved = serialization.msgpack_restore((saved_additions.FOLDER / f"{name}.msgpack").read_bytes())
    env, like, results, tool = saved_additions.stored(name)
    pickled = unpickle(saved["pickle"])
    for value in like, pickled, jf.from_checkpoint(env, saved["checkpoint"], like=like):
        assert jax.tree.structure(value) == jax.tree.structure(like)
        same_results(results(tool, value), saved["results"])
    part = saved_additions.for_flax(name, pickled)
    same(jf.from_checkpoint(env, saved["flax"], like=saved_additions.for_flax(name, like)), part)
    if name in saved_additions.PICKLED_TOOLS:
        same_results(results(unpickle(saved["pickled tool"]), pickled), saved["results"])


def test_the_released_atari_presets_states_go_on_in_todays():
    saved = serialization.msgpack_restore((saved_objects.FOLDER / "atari.msgpack").read_bytes())
    parts = jf.atari_preprocessing(max_noops=3, size=6)
    env = Clock(30, saved_objects.colours).pipe(*parts, jf.AutoReset())
    like = env.init(KEY)
    pickled = unpickle(saved["pickle"])
    same(jf.from_checkpoint(env, saved["checkpoint"], like=like), pickled)
    same(jf.from_checkpoint(env, saved["flax"], like=like), pickled)
    action = env.action_spec.sample(KEY)
    same(env.step(KEY, pickled[0], action)[1].observation[:3], pickled[1].observation[1:])
    other = env.env.pipe(*jf.atari_preprocessing(max_noops=3, skip=2, size=6), jf.AutoReset())
    with pytest.raises(ValueError, match="another pipe"):
        jf.from_checkpoint(other, saved["checkpoint"], like=like)


def third_release(name):
    return serialization.msgpack_restore((saved_starts.FOLDER / f"{name}.msgpack").read_bytes())


def read_by_orbax(folder, files, target=None):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    with ocp.StandardCheckpointer() as checkpointer:
        tree = checkpointer.restore(folder, target)
    assert all((folder / name).read_bytes() == data for name, data in files.items())
    return tree


@pytest.mark.third_party
@pytest.mark.parametrize("name", [x for x in saved_starts.KINDS if "replay" not in x])
@pytest.mark.slow
def test_every_state_that_the_third_release_added_gives_its_results(name, tmp_path):
    saved, (env, like, use) = third_release(name), saved_starts.KINDS[name]()
    blank = jax.tree.map(lambda x: jax.numpy.zeros_like(x) if hasattr(x, "shape") else 0, like)
    forms = [
        saved["checkpoint"],
        saved["flax"],
        serialization.msgpack_restore(saved["flax"]),
        read_by_orbax(tmp_path / "bare", saved["orbax"]),
        read_by_orbax(tmp_path / "checkpoint", saved["orbax checkpoint"]),
        unpickle(saved["pickle"]),
    ]
    opened, *others = (jf.from_checkpoint(env, form, like=blank) for form in forms)
    same_results(saved_starts.results(use, opened), saved["results"])
    saved_again = jf.from_checkpoint(env, jf.to_checkpoint(env, opened), like=blank)
    # A pickle does not say which transform owns which state, so these need `from_checkpoint`.
    for value in (*others, *forms[-1:] * (name not in ("trials", "exports")), saved_again):
        same(value, opened, equal_nan=name == "trials")
    if name in saved_starts.PICKLED_ENVS:
        envs = unpickle(saved["pickled env"]), env
        same(*(saved_starts.going_on(one, opened["carry"]) for one in envs), 0, name == "trials")


@pytest.mark.slow
def test_a_released_trials_returns_are_unknown_until_its_next_episode():
    env, like, _ = saved_starts.trials()
    carry = jf.from_checkpoint(env, third_release("trials")["checkpoint"], like=like)["carry"]
    num_ended, returns, _ = carry.state.transforms[0]
    same(returns, np.where(np.arange(3) <= np.asarray(num_ended)[:, None], np.nan, 0), 0, True)
    assert np.isfinite(saved_starts.going_on(env, carry)[0].state.transforms[0].returns).all()


@pytest.mark.third_party
@pytest.mark.every_jax
def test_a_released_checkpoint_opens_into_a_fresh_runs_target(tmp_path):
    saved, (env, like, _) = third_release("levels"), saved_starts.levels()
    fresh = like | {"steps": 0, "best": 0.0, "epoch": 0}
    tree = read_by_orbax(tmp_path, saved["orbax checkpoint"], jf.to_checkpoint(env, fresh))
    same(jf.from_checkpoint(env, tree, like=fresh), like, 1e-6)


@pytest.mark.third_party
@pytest.mark.every_jax
def test_the_readmes_pipe_resumes_from_a_released_checkpoint():
    transforms = jf.Map(lambda x: x[::2]), jf.AutoReset(), jf.FrameStack(2)
    env = jf.from_gymnax("CartPole-v1").pipe(*transforms).vectorize(3)
    saved = third_release("readme")
    fresh = {"carry": jf.rollout(env, None, KEY, 1)[0], "steps": 0, "best": 0.0, "epoch": 0}
    run = jf.from_checkpoint(env, saved["checkpoint"], like=fresh)
    assert (run["steps"], run["best"], run["epoch"]) == (2**33 + 1, 21.3, 4)
    steps = saved_starts.going_on(env, run["carry"])[1]
    same_results(list(map(np.asarray, jax.tree.leaves(steps))), saved["results"][:-2])


def test_a_bare_state_opens_where_its_fields_have_changed():
    env, saved = saved_states.PIPES["stack"](), saved_objects.FOLDER / "stack.msgpack"
    saved, like = serialization.msgpack_restore(saved.read_bytes()), env.init(KEY)
    with pytest.raises(ValueError, match="field names"):
        serialization.from_bytes(like, saved["flax"])
    same(jf.from_checkpoint(env, saved["flax"], like=like), unpickle(saved["pickle"]))


@pytest.mark.third_party
@pytest.mark.parametrize(
    ("place", "transform"),
    [
        (0, saved_starts.Bonus("mean", 2)),
        (0, saved_starts.Bonus("sum", 3)),
        (0, saved_starts.Bonus(None, 2)),
        (0, saved_starts.Bonus("sum", 0)),
        (2, jf.AutoReset()),
        (2, jf.AutoReset(stagger=True, mode="next_step")),
        (3, jf.Scale(2)),
    ],
)
def test_a_released_checkpoint_is_refused_by_another_pipe(place, transform):
    entries = [saved_starts.Bonus("sum", 2), jf.TimeLimit(3), jf.AutoReset(stagger=True)]
    entries[place : place + 1] = [transform]
    with pytest.raises(ValueError, match=rf"another pipe\. It has .*transforms\.{place}"):
        jf.from_checkpoint(Slope(3).pipe(*entries), third_release("lasting")["checkpoint"])


@pytest.mark.parametrize(
    ("name", "transforms"),
    [
        ("stack", [jf.AutoReset()]),
        ("stack", [jf.AutoReset(), jf.FrameStack(3, padding=0)]),
        ("stack", [jf.AutoReset(), jf.FrameStack(3, newest_first=True)]),
        ("ramps", [jf.FrameSkip(2, interpolation=abs), jf.AutoReset(), jf.Interpolate(2)]),
        ("counts", [jf.TimeLimit(5), jf.EpisodeStats(), jf.AutoReset(stagger=True)]),
    ],
)
def test_the_first_releases_checkpoint_is_refused_by_another_pipe(name, transforms):
    saved = (saved_states.FOLDER / f"{name}.msgpack").read_bytes()
    with pytest.raises(ValueError, match=r"another pipe\. It has .*transforms"):
        jf.from_checkpoint(saved_states.clock(*transforms), saved)


def test_damage_to_a_released_checkpoint_is_called_damage():
    saved = serialization.msgpack_restore(third_release("lasting")["checkpoint"])
    saved["leaves"]["epoch"] = saved["leaves"]["epoch"] + 1
    with pytest.raises(ValueError, match="is damaged"):
        jf.from_checkpoint(Slope(), saved)


NEVER_STORED = {"Sent", "Passage", "StateInInfo", "Pushed"}  # Helpers of a trace.


def test_a_pickle_may_name_any_class_of_a_release():
    lists = saved_objects.FOLDER / "classes.json", saved_additions.FOLDER / "names.json"
    modules = [module for file in lists for module in json.loads(file.read_text()).items()]
    classes = [(path, name) for path, names in modules for name in names if name[0].isupper()]
    assert len(classes) > 200
    for path, name in classes:
        data = f"c{path}\n{name}\n.".encode()
        if name in NEVER_STORED:
            with pytest.raises(pickle.UnpicklingError, match=f"{name}, which has no successor"):
                unpickle(data)
        else:
            assert callable(unpickle(data))
