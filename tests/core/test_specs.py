import jax
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY


@pytest.mark.parametrize(
    ("spec", "distinct"),
    [
        (jf.Box(-1, 1, (2,)), 900),
        (jf.Box([0, -np.inf], np.inf), 600),
        (jf.Box(-100, 100, (2,), np.int8), 190),
        (jf.Box(shape=(2,), dtype=np.int32), 900),
        (jf.Box(shape=(2,), dtype=np.uint8), 230),
        (jf.Box(shape=(2,), dtype=bool), 2),
        (jf.Discrete(3, (2,)), 3),
    ],
)
def test_samples_are_legal_and_varied(spec, distinct):
    samples = jax.jit(jax.vmap(spec.sample))(jax.random.split(KEY, 500))
    assert samples.dtype == spec.dtype and jax.vmap(spec.contains)(samples).all()
    assert len(np.unique(samples)) >= distinct


def test_infinite_bounds_become_an_integer_types_limits():
    spec = jf.Box(shape=(), dtype=np.int32)
    assert (spec.low, spec.high) == (-(2**31), 2**31 - 1)


def test_contains_checks_shape_and_bounds():
    spec = jf.Box(0, 1, (2,))
    assert [bool(spec.contains(x)) for x in ([0.0, 1.0], [0.0, 1.5], [0.5])] == [True, False, False]
