import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import Clock, play, same

BYTES = jf.Box(0, 255, (2,), np.uint8)


@pytest.mark.parametrize(
    ("stream", "values", "spec"),
    [
        (jf.Clip(-5, 100.5), [3, 100], jf.Box(0, 100, (2,), np.uint8)),
        (jf.Clip(high=[1, 999]), [1, 200], jf.Box(0, [1, 255], dtype=np.uint8)),
        (jf.Scale(-2, 1), [-5, -399], jf.Box(-509, 1, (2,))),
        (jf.Cast(np.float32), [3, 200], jf.Box(0, 255, (2,))),
        (jf.Cast(np.int8), [3, -56], jf.Box(-128, 127, (2,), np.int8)),
        (jf.Map(lambda x: x[:1]), [3], jf.Box(0, 255, (1,), np.uint8)),
    ],
)
def test_values_and_specs(stream, values, spec):
    y = stream(np.uint8([3, 200]))
    same(y, values)
    assert stream.output_spec(BYTES) == spec and y.dtype == spec.dtype


def test_scaling_an_unbounded_spec_by_zero_gives_no_nan():
    assert jf.Scale([0, 1]).output_spec(jf.Box(shape=(2,))) == jf.Box([0, -np.inf], [0, np.inf])


def test_flatten_order_and_common_dtype():
    x = {"b": np.uint8([[1, 2], [3, 4]]), "a": 0.5}
    same(jf.Flatten()(x), [0.5, 1, 2, 3, 4])
    same(jf.Flatten(["b", "a"])(x), [1, 2, 3, 4, 0.5])
    spec = jf.Flatten().output_spec({"b": BYTES, "a": jf.Box(-1, 1, ())})
    assert spec == jf.Box([-1, 0, 0], [1, 255, 255])


def test_map_takes_each_leaf_or_the_whole():
    same(jf.Map(jnp.negative)({"a": 1, "b": 2}), {"a": -1, "b": -2})
    same(jf.Map(lambda x: x["a"] + x["b"], leafwise=False)({"a": 1, "b": 2}), 3)


def test_crop_and_move_axis():
    image = np.arange(24).reshape(2, 4, 3)
    same(jf.Crop(1, 1, 1, 2)(image), image[1:2, 1:3])
    same(jf.Crop(1, 0, 2, 2, axes=(1, 2))(image), image[:, 1:3, :2])
    same(jf.MoveAxis()(image), image.transpose(2, 0, 1))


@pytest.mark.slow
def test_atari_preprocessing():
    def flicker(t):
        return jnp.full((21, 16, 3), jnp.where(t % 2 == 1, 10 * t, 0), jnp.uint8)

    game = Clock(14, flicker, action_spec=jf.Discrete(3))
    env = game.pipe(*jf.atari_preprocessing(max_noops=1, clip_rewards=True), jf.AutoReset())
    steps = play(env, [0] * 4)
    assert env.observation_spec == jf.Box(0, 255, (4, 84, 84), np.uint8)
    same(steps.final_observation[-1, :, 40, 40], [50, 90, 130, 0])
    same((steps.observation[-1, :, 0, 0], steps.reward), ([10] * 4, [1] * 4))
    jf.testing.check_env(env, num_steps=5)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_bad_pixel_reaches_only_the_outputs_that_cover_it(bad):
    image = np.random.default_rng(0).random((8, 8), np.float32)
    clean, marked = jf.Resize(4)(image), image.copy()
    marked[3, 3] += 100
    covering = ~np.isclose(jf.Resize(4)(marked), clean)
    image[3, 3] = bad
    assert covering.sum() == 4
    np.testing.assert_allclose(jf.Resize(4)(image), np.where(covering, bad, clean), 1e-6)
    same(jf.Grayscale(weights=(1, 0, 0))([[0.5, bad, bad]]), [0.5])
