"""Options that change an env's observation leave it inside its spec."""

from importlib.metadata import version

import jax
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, roll

pytestmark = pytest.mark.integration


def require_inside(env):
    seen = roll(env.pipe(jf.AutoReset()).vectorize(24), 80, record="observation")[1].observation
    for spec, x in zip(*map(jax.tree.leaves, (env.observation_spec, seen)), strict=True):
        assert ((spec.low <= x) & (x <= spec.high)).all()


@pytest.mark.parametrize(
    ("name", "view"),
    [
        ("DoorKey-5x5", "categorical"),
        ("KeyCorridorS3R1", "categorical_first_person"),
        ("KeyCorridorS3R1", "symbolic"),
    ],
)
def test_navix(name, view):
    import navix

    env = jf.from_navix(f"Navix-{name}-v0", observation_fn=getattr(navix.observations, view))
    require_inside(env)
    state, start = env.pipe(jf.OneHot()).init(KEY)
    raw, shown = np.asarray(state.env.observation), np.asarray(start.observation)
    assert (shown.sum(-1) == 1).all()
    is_odd = (raw < 0) | (raw > 10)
    assert is_odd.any() or not version("navix").startswith("0.")  # Later ones mend some.
    assert (shown.argmax(-1) == np.where(is_odd, navix.entities.EntityIds.WALL, raw)).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [("overcooked_v2", {"observation_type": "featurized"}), ("SMAX", {"walls_cause_death": False})],
)
def test_jaxmarl(name, options):
    require_inside(jf.from_jaxmarl(name, **options))


@pytest.mark.integration
@pytest.mark.parametrize("shape", [(2, 5), (2, 2)])
def test_a_board_of_two_rows_has_one_mask_over_its_cells(shape):
    from jumanji.environments.logic.minesweeper import Minesweeper, generator

    env = jf.from_jumanji(Minesweeper(generator.UniformSamplingGenerator(*shape, num_mines=1)))
    assert env.action_spec.n == shape[0] * shape[1]
