"""Arguments from Hydra, ml_collections and NumPy give what plain ones do."""

import collections

import jax
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Slope, same


def wrapped(value):
    if isinstance(value, dict):
        return collections.UserDict({name: wrapped(x) for name, x in value.items()})
    return collections.UserList(map(wrapped, value)) if isinstance(value, list) else value


def by_hydra(value):
    return pytest.importorskip("omegaconf").OmegaConf.create(value)


def by_ml_collections(value):
    return pytest.importorskip("ml_collections").ConfigDict({"value": value}).value


CONFIGS = [
    wrapped,
    *(pytest.param(x, marks=pytest.mark.integration) for x in (by_hydra, by_ml_collections)),
]
CALLS = [
    (jf.Delay, [0, 2]),
    (jf.FrameSkip, [2, 4]),
    (jf.Resize, [4, 6]),
    (jf.Scale, [1.0, 2.0]),
    (jf.Noise, {"imu": 0.1, "goal": None}),
    (jf.Noise, {"imu": [0.1, 0.2]}),
    (jf.GroupAgents, {"team": ["a", "b"]}),
    (jf.Levels, {"length": 2, "slope": [1.0, 2.0], "wind": 0.0}),
    (jf.Discrete, [2, 3]),
    (lambda x: jf.Box(0, 1, x), [2, 3]),
    (lambda x: jf.FrameStack(2, padding=x), [0.0, 1.0]),
    (lambda x: jf.OnEntry(x, jf.Flatten()), ["arm", "joints"]),
    (lambda x: jf.EpisodeStats(sum_info=x), ["cost", ["metrics", "success"]]),
    (lambda x: jf.Perturb(max, every=x), [2, 5]),
    (lambda x: jf.atari_preprocessing(size=x), [8, 6]),
    (lambda x: jf.freeze(jf.Normalize(), x), {"mean": [0, 1], "variance": [1, 4]}),
    (lambda x: Slope().with_params(x), {"length": 2, "slope": 3.0, "wind": 0.0}),
    (lambda x: Slope().vectorize(2, params=x), {"length": 2, "slope": [1.0, 2.0], "wind": 0.0}),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_any_sequence_or_mapping(config):
    for make, value in CALLS:
        given, expected = make(config(value)), make(value)
        assert repr(given) == repr(expected)
        assert jax.tree.structure(given) == jax.tree.structure(expected)
        assert all(map(np.array_equal, jax.tree.leaves(given), jax.tree.leaves(expected)))


def test_a_users_own_class_keeps_its_config():
    class Own(jf.StepTransform):
        def __init__(self, config):
            self.kind = type(config)

    assert Own(wrapped({})).kind is collections.UserDict


@pytest.mark.parametrize("fifty", [np.int64(50), np.uint8(50), np.array(50), jax.numpy.int32(50)])
def test_any_integer_as_a_time_limit(fifty):
    params = jf.from_gymnax("Pendulum-v1").params.replace(max_steps_in_episode=fifty)
    assert jf.from_gymnax("Pendulum-v1", params).pipe(jf.AutoReset(stagger=True)).time_limit == 50


def test_a_numpy_integer_as_an_entry_or_a_choice():
    same(jf.OnEntry(np.int64(1), jf.Scale(2.0)).init((1.0, 1.0))[1], (1, 2))
    export = jf.to_gymnax(Clock(), step_values=np.int64(5))
    assert len(export.step(KEY, export.reset(KEY)[1], 0.0)) == 5
