"""Each kind of operation, run by onnxruntime beside JAX."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import jaxframes as jf
from jaxframes.deploy.onnx import operations
from jaxframes.deploy.onnx.model import to_model
from tests.deploy.robots import Plant, mixing
from tests.envs import KEY, Clock, same

pytestmark = pytest.mark.third_party


def network(module, inputs):
    def make():
        params = jax.jit(module.init)(KEY, *inputs(jnp.zeros((4, 6))))
        return lambda x, i: module.apply(params, *inputs(x))

    return make


def functions(*names, of=lambda x: x):
    found = [getattr(nn, name, None) or getattr(jnp, name) for name in names]
    return plain(lambda x, i: [fn(of(x)) for fn in found])


def plain(fn):
    return lambda: fn


# Functions of floats [4, 6] and of integers [3] from -8 to 8.
CASES = {
    "activations": functions("gelu", "elu", "swish", "softplus", "softmax", "log_softmax", "selu"),
    "elementwise": functions("sin", "arctan", "expm1", "sign", "ceil", "round", "cbrt", "exp2"),
    "positive": functions("log1p", "sqrt", "log2", "reciprocal", of=lambda x: abs(x) + 1e-3),
    "reductions": functions("sum", "prod", "max", "argmin", "std", "cumsum", "sort", "argsort"),
    "angles": plain(lambda x, i: (jnp.arctan2(x, x[::-1]), x % 0.7, x // 0.7, abs(x) ** x)),
    "integers": plain(lambda x, i: (i // 3, i % 3, i & 5, ~i, i**2, abs(i), (i > 0).any())),
    "bytes": plain(lambda x, i: ((200 * x).astype("uint8").max(0), i.astype("uint8") + 250)),
    "moves": plain(lambda x, i: (jnp.pad(x.T[::-2], 1), jnp.roll(x, 2, 1), jnp.tile(x[0], 2))),
    "gathers": plain(lambda x, i: (x[i], x[:, i[0]], x[i, i], x.take(i, 1, fill_value=7))),
    "scatters": plain(lambda x, i: (x.at[i[0]].set(1), x.at[:, i].add(x[:, :3]), x.at[i].max(0))),
    "slices": plain(
        lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, i[:2], (2, 3)), i[1:])
    ),
    "products": plain(lambda x, i: (jnp.einsum("ab,cb,ad->dc", x, x, x), x[0] @ x[1])),
    "branches": plain(lambda x, i: lax.switch(i[0], [jnp.sin, jnp.cos, lambda x: x], x)),
    "loops": plain(lambda x, i: lax.scan(lambda c, r: (c * r + 1, c), x[0], x, reverse=True)),
    "top": plain(lambda x, i: (lax.top_k(x, 2), nn.one_hot(i, 4), lax.cummax(x, 1))),
    "resize": plain(lambda x, i: [jax.image.resize(x, (3, 9), m) for m in ("linear", "nearest")]),
    "pools": plain(lambda x, i: [f(x[..., None], (2, 2)) for f in (nn.max_pool, nn.avg_pool)]),
    "dense": network(nn.Sequential([nn.Dense(5), nn.LayerNorm()]), lambda x: [x.ravel()]),
    "conv": network(nn.Conv(4, (3, 2), 2), lambda x: [x.reshape(4, 3, 2)]),
    "transposed": network(nn.ConvTranspose(2, (2, 2), (2, 2)), lambda x: [x.reshape(4, 3, 2)]),
    "attention": network(nn.MultiHeadDotProductAttention(2), lambda x: [x]),
    "gru": network(nn.GRUCell(6), lambda x: (x[1], x[0])),
    "lstm": network(nn.OptimizedLSTMCell(6), lambda x: ((x[1], x[2]), x[0])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_operations(name):
    fn, rng = CASES[name](), np.random.default_rng(0)

    def named(inputs):
        return {f"y{n:02}": y for n, y in enumerate(jax.tree.leaves(fn(inputs["x"], inputs["i"])))}

    shapes = {
        "x": jax.ShapeDtypeStruct((4, 6), "float32"),
        "i": jax.ShapeDtypeStruct((3,), "int32"),
    }
    model = to_model(named, shapes, always=("x", "i"))
    session, named = onnxruntime.InferenceSession(model.SerializeToString()), jax.jit(named)
    for _ in range(20):
        inputs = {"x": rng.standard_normal((4, 6), "float32"), "i": rng.integers(-8, 9, 3, "int32")}
        expected = list(named(inputs).values())
        actual = session.run(None, inputs)
        assert [y.dtype for y in actual] == [y.dtype for y in expected]
        same(tuple(actual), tuple(expected), 1e-5)


@pytest.mark.slow
def test_pixels(tmp_path):
    env = Clock(view=lambda t: jnp.full((12, 10, 3), t, jnp.uint8)).pipe(
        jf.FrameSkip(3, max_pool=2),
        jf.Grayscale(),
        jf.Resize(6),
        jf.FrameStack(2),
        jf.Scale(1 / 255),
    )
    controller = jf.Controller(env, mixing(env.action_spec))
    jf.to_onnx(controller, tmp_path / "robot.onnx", tolerance=1e-2)  # It compares the two itself.
    assert "uint8" in onnxruntime.InferenceSession(tmp_path / "robot.onnx").get_inputs()[0].type


READER = """
import sys
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
inputs = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs()}
inputs |= {"reading": np.float32([1, 2, 3]), "first": np.array(True)}
metadata = session.get_modelmeta().custom_metadata_map
assert "jax" not in sys.modules and "FrameSkip(2)" in metadata["layers"]
print(metadata["period"], *session.run(["command"], inputs)[0])
"""


@pytest.mark.every_jax
def test_the_file_runs_without_jax(tmp_path):
    controller = jf.Controller(Plant().pipe(jf.FrameSkip(2)), lambda _, t, __: -t.observation[1:])
    jf.to_onnx(controller, str(tmp_path / "robot.onnx"))
    printed = subprocess.check_output([sys.executable, "-c", READER, tmp_path / "robot.onnx"])
    assert printed.split() == [b"2", b"-2.0", b"-3.0"]


def spectrum(x):
    return abs(jnp.fft.fft(x))


def test_an_operation_that_cannot_be_exported_is_named_with_its_layer(tmp_path):
    pipe = Plant().pipe(jf.Map(jax.scipy.special.gammaln), jf.FrameSkip(2), jf.FrameStack(2))
    with pytest.raises(ValueError, match=r"'lgamma' in Map\(gammaln\) cannot be exported"):
        jf.to_onnx(jf.Controller(pipe, mixing(pipe.action_spec)), tmp_path / "robot.onnx")
    controller = jf.Controller(Plant(), lambda _, timestep, __: spectrum(timestep.observation[:2]))
    with pytest.raises(ValueError, match="in the policy cannot be exported"):
        jf.to_onnx(controller, tmp_path / "robot.onnx")
    assert not list(tmp_path.iterdir())


def test_a_difference_is_an_error_and_the_old_file_stays(tmp_path, monkeypatch):
    monkeypatch.setitem(operations.RULES, "tanh", operations.RULES["sin"])
    (path := tmp_path / "robot.onnx").write_text("old")
    with pytest.raises(ValueError, match="command differs from the controller's"):
        jf.to_onnx(jf.Controller(Plant(), mixing(Plant().action_spec)), path)
    assert path.read_text() == "old"
