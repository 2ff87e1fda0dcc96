"""Uniform draws, from stores that are too large or too sparse to build."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxframes.replay import samplers
from tests.envs import KEY


def drawn(num_envs, filled, size, can_draw=lambda env, time: time == time):
    def draw():
        view = SimpleNamespace(num_envs=num_envs, filled=jnp.int32(filled))
        return samplers.uniformly(view, can_draw, KEY, size, 1)

    return jax.device_get(jax.jit(draw)())


@pytest.mark.parametrize(("num_envs", "filled"), [(3, 2**29 + 1), (1, 2**31 - 1), (5, 7)])
def test_each_slot_is_as_likely_also_where_32_bits_do_not_divide_among_them(num_envs, filled):
    draws = drawn(num_envs, filled, 30_000)
    assert draws.found.all() and 0 <= draws.time.min() <= draws.time.max() < filled - 1
    sixths = draws.time.astype(np.int64) * 6 // (filled - 1)
    counts = np.bincount(sixths * num_envs + draws.env, minlength=6 * num_envs)
    chi_squared, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(("one_in", "is_whole"), [(100, True), (1000, False)])
def test_rare_slots_are_found_and_the_rest_is_flagged(one_in, is_whole):
    draws = drawn(2, 10_001, 200, lambda env, time: time % one_in == 7)
    assert draws.found.any() and draws.found.all() == is_whole
    np.testing.assert_array_equal(draws.time % one_in == 7, draws.found)
