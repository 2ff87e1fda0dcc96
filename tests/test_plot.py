import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxframes as jf
from jaxframes import plot
from tests.envs import Clock, roll, same

plt.switch_backend("agg")


@pytest.fixture(scope="module")
def steps():
    env = Clock(view=lambda t: jnp.full((2, 2), t)).pipe(
        jf.FrameSkip(2, interpolation="linear", substeps=True), jf.AutoReset(), jf.FrameStack(2)
    )
    fields = [
        "observation",
        "next_observation",
        "first",
        "action",
        "info",
        "valid",
        "terminated",
        "truncated",
    ]
    yield roll(env.vectorize(2, params={"length": [3, 8]}), 4, compact=True, record=fields)[1]
    plt.close("all")


@pytest.mark.slow
def test_film_strip_shows_the_padding_after_a_reset(steps):
    images = [image.get_array() for image in plot.film_strip(steps).axes[0].images]
    assert [np.array_equal(image, images[0]) for image in images] == [1, 1, 1, 0] * 2


def test_actions_leave_out_substeps_that_did_not_run(steps):
    commanded, executed = (patch.get_data().values for patch in plot.actions(steps).axes[0].patches)
    same(commanded, steps.action[:, 0])
    same(np.isnan(executed), [0, 0, 0, 1] * 2)


def test_episodes_mark_endings_and_padding(steps):
    same(plot.episodes(steps).axes[0].images[0].get_array(), [[0, 0, 1, 3] * 2, [0] * 7 + [1]])


def test_animation(steps, tmp_path):
    from PIL import Image

    plot.animation(steps, 1, stack_axis=0).save(tmp_path / "run.gif", writer="pillow")
    with Image.open(tmp_path / "run.gif") as animation:
        assert animation.n_frames == 4
    with pytest.raises(ValueError, match="env_index=2"):
        plot.animation(steps, 2)


def test_actions_with_gaps_are_refused():
    env = Clock().pipe(jf.FrameSkip(2, interpolation="linear"), jf.FrameSkip(2))
    with pytest.raises(ValueError, match="only the end of each step"):
        plot.actions(roll(env, 2)[1])


def test_an_ending_from_above_the_skip_is_drawn():
    env = Clock().pipe(jf.FrameSkip(2, substeps=True), jf.TimeLimit(2), jf.AutoReset())
    (image,) = plot.episodes(roll(env, 3)[1]).axes[0].images
    assert image.get_array().tolist() == [[0, 0, 0, 2, 0, 0]]


def test_colours_keep_their_shades():
    env = Clock(view=lambda t: jnp.full((2, 2, 3), 20 + 50 * t, jnp.uint8))
    film = jf.plot.animation(roll(env, 2)[1])
    film.to_jshtml()
    assert film._fig.axes[0].images[0].get_array().max() * 255 == pytest.approx(120)
