"""Whole functions and networks under onnxruntime, and the check that `to_onnx` makes."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.stats import norm, truncnorm

import jaxframes as jf
from jaxframes.deploy.onnx import operations
from jaxframes.deploy.onnx.model import to_model
from jaxframes.deploy.onnx.rewrites import REWRITES
from tests.deploy.robots import Plant, in_onnxruntime, mixing
from tests.envs import KEY, Clock, same
from tests.test_docs import ROOT, blocks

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


def damped_step(jacobian, error):
    return jacobian.T @ jnp.linalg.solve(jacobian @ jacobian.T + jnp.eye(len(error)), error)


# Functions of floats [4, 6] and of integers [3] from -8 to 8.
CASES = {
    "activations": functions("gelu", "elu", "swish", "softplus", "softmax", "log_softmax", "selu"),
    "elementwise": functions("sin", "arctan", "expm1", "sign", "ceil", "round", "cbrt", "exp2"),
    "positive": functions("log1p", "sqrt", "log2", "reciprocal", of=lambda x: abs(x) + 1e-3),
    "reductions": functions("sum", "prod", "max", "argmin", "std", "cumsum", "sort", "argsort"),
    "normals": plain(
        lambda x, i: (
            norm.cdf(x),
            norm.logcdf(4 * x),
            norm.ppf(nn.sigmoid(x)),
            truncnorm.cdf(x, -1, 2),
        )
    ),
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
    "solves": plain(lambda x, i: (damped_step(x, x[:, 0]), jnp.linalg.inv(x @ x.T + jnp.eye(4)))),
    "factors": plain(
        lambda x, i: (cho_solve(cho_factor(x @ x.T + jnp.eye(4)), x), jnp.linalg.det(x[:, :4]))
    ),
    "counted": plain(
        lambda x, i: [
            lax.fori_loop(0, n, lambda k, y: jnp.sin(y + k), x) for n in (3, jnp.arange(3).sum())
        ]
    ),
    "searches": plain(
        lambda x, i: (jnp.interp(x[0], x[1].sort(), x[2]), jnp.median(x, 1), jnp.lexsort(x > 0))
    ),
    "gradient": plain(lambda x, i: jax.jacobian(lambda y: jnp.sin(y.cumsum())[i].sum())(x[0])),
    "dense": network(nn.Sequential([nn.Dense(5), nn.LayerNorm()]), lambda x: [x.ravel()]),
    "conv": network(nn.Conv(4, (3, 2), 2), lambda x: [x.reshape(4, 3, 2)]),
    "transposed": network(nn.ConvTranspose(2, (2, 2), (2, 2)), lambda x: [x.reshape(4, 3, 2)]),
    "attention": network(nn.MultiHeadDotProductAttention(2), lambda x: [x]),
    "gru": network(nn.GRUCell(6), lambda x: (x[1], x[0])),
    "lstm": network(nn.OptimizedLSTMCell(6), lambda x: ((x[1], x[2]), x[0])),
}


@pytest.mark.parametrize(  # JAX's versions write a normal's functions in different operations.
    "name",
    [
        pytest.param(x, marks=getattr(pytest.mark, "every_jax" if x == "normals" else "slow"))
        for x in CASES
    ],
)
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
    jf.to_onnx(controller, tmp_path / "robot.onnx")  # It compares the two itself.
    assert "uint8" in onnxruntime.InferenceSession(tmp_path / "robot.onnx").get_inputs()[0].type

    # TensorRT takes bytes only at the edge, and casts them only to and from floats.
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "robot.onnx")).graph
    assert "elem_type: 2\n" not in f"{graph.node}{graph.value_info}"
    assert onnx.TensorProto.UINT8 not in [x.data_type for x in graph.initializer]
    kinds = {
        x.name: x.type.tensor_type.elem_type
        for x in (*graph.input, *graph.value_info, *graph.output)
    }
    ends = [(x.op_type, {kinds.get(name) for name in (*x.input, *x.output)}) for x in graph.node]
    on_bytes = [end for end in ends if onnx.TensorProto.UINT8 in end[1]]
    assert (
        on_bytes
        == [("Cast", {onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT})] * len(on_bytes)
        != []
    )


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


@pytest.mark.every_jax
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


def exported(fn, folder, *transforms, plant=None, **options):
    """The file's command for a reading, where the policy is `fn` of the observation."""

    def policy(key, timestep, _):
        return jnp.zeros(2) + fn(timestep.observation)

    controller = jf.Controller((plant or Plant()).pipe(*transforms), policy)
    jf.to_onnx(controller, folder / "robot.onnx", **options)
    return lambda x: in_onnxruntime(folder / "robot.onnx", jf.Box())(x, True)[0]


def safety_stop(x):
    return jnp.where(abs(x).max() < 2, 1, 0)


def bin_of(x):
    return jnp.clip(x[0].astype(jnp.int32), 0, 4)


def quotient(x):
    return lax.div(*x[:2].astype(jnp.int32))


def log_sigmoid(x):
    return jnp.log(jax.nn.sigmoid(x[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "reading", "command"),
    [
        (bin_of, [np.inf, 0, 0], 4),
        (safety_stop, [0.1, np.nan, 0], 0),
        (quotient, [7, 0, 0], -1),
        (quotient, [-(2**31), -1, 0], -(2**31)),
        (log_sigmoid, [-20, 0, 0], -20),
    ],
)
def test_odd_readings_give_what_jax_gives(fn, reading, command, tmp_path):
    same(exported(fn, tmp_path)(np.float32(reading)), command, 1e-6)


def bare(op):
    return lambda graph, out, x, **_: graph.spread(graph.each(op, graph.tensor(x)), out)


def bare_max(graph, out, x, axes, **_):
    return graph.whole(graph.node("ReduceMax", [x, axes], out.shape, out.dtype, keepdims=0))


def bare_cast(graph, out, x, **_):
    return graph.whole(graph.cast(x, out.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "name", "rule", "kind"),
    [
        (safety_stop, "reduce_max", bare_max, "nan"),
        (bin_of, "convert_element_type", bare_cast, "upper bounds"),
        (log_sigmoid, "logistic", bare("Sigmoid"), "-30"),
    ],
)
def test_the_check_finds_an_operation_that_is_wrong_only_on_odd_readings(
    fn, name, rule, kind, tmp_path, monkeypatch
):
    monkeypatch.setitem(operations.RULES, name, rule)
    monkeypatch.delitem(REWRITES, name, raising=False)
    with pytest.raises(ValueError, match=f"differs from the controller's on readings with {kind}"):
        exported(fn, tmp_path)
    assert not list(tmp_path.iterdir())


def run_on(module, x):
    params = jax.jit(module.init)(KEY, x)
    return lambda x: module.apply(params, x).ravel()[:2]


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8)(jnp.stack([x, x[::-1], x * x]))
        return nn.Dense(2)(nn.gelu(nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layers",
    [
        [nn.Dense(8), nn.tanh, nn.RMSNorm(), nn.Dense(2)],
        [nn.Dense(64), nn.LayerNorm(), nn.swish, nn.Dense(64), nn.relu, nn.Dense(2), jnp.sin],
        [nn.Dense(64), nn.elu, nn.Dense(9), lambda x: jnp.full(2, x.argmax())],
        [Attending()],
        [lambda x: jnp.log(nn.softmax(3 * x))],
        [lambda x: damped_step(jnp.outer(x, x[::-1]) + jnp.eye(3), x)],
        [lambda x: jnp.linalg.solve(jnp.diag(x) + 4 * jnp.eye(3) + x[0], jnp.ones(3))],
    ],
)
def test_rounding_and_overflow_do_not_keep_a_network_from_its_file(layers, tmp_path):
    network, reading = run_on(nn.Sequential(layers), jnp.zeros(3)), np.float32([0.3, -1, 2])
    same(exported(network, tmp_path)(reading), network(reading)[0], 1e-5)


@pytest.mark.slow
def test_a_pixel_may_round_the_other_way(tmp_path):
    camera = Plant(lambda x: jnp.zeros((32, 32, 3), jnp.uint8))
    steps = jf.Grayscale(keepdims=True), jf.Scale(1 / 255)
    layers = [nn.Conv(8, (3, 3), 2), nn.relu, jnp.ravel, nn.Dense(2)]
    network = run_on(nn.Sequential(layers), jnp.zeros((32, 32, 1)))
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    expected = network(steps[1](steps[0](image)))[0]
    same(exported(network, tmp_path, *steps, plant=camera)(image), expected, 1e-3)


@pytest.mark.slow
def test_rounding_is_no_excuse_for_commands_that_are_seldom_near(tmp_path):
    with pytest.raises(ValueError, match="differs from the controller's on ordinary readings"):
        exported(lambda x: jnp.sin(1e7 * jnp.tanh(x).sum() / 3), tmp_path)


REFUSALS = {
    r"'while' in the policy .* constant number": lambda x: lax.while_loop(
        lambda y: y < 1, jnp.exp, x[0]
    ),
    r"'lu' in the policy .* up to 32 rows": lambda x: jnp.linalg.det(x[0] + jnp.eye(33)),
    r"'scatter' in the policy": lambda x: x.at[1].apply(jnp.sin)[1],
    r"'convert_element_type' in the policy .* on float32": lambda x: (
        x[0].astype(jnp.float8_e5m2).astype(float)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        exported(REFUSALS[message], tmp_path)


def test_a_type_that_the_runtime_lacks_is_named(tmp_path):
    with pytest.raises(ValueError, match="reading has dtype bfloat16"):
        exported(jnp.sum, tmp_path, plant=Plant(lambda x: x.astype(jnp.bfloat16)))


def test_a_key_in_the_policys_state_is_named(tmp_path):
    def policy(_, timestep, state):
        key, own = jax.random.split(state["rng"])
        return jf.PolicyOutput(jax.random.normal(own, (2,)), policy_state={"rng": key})

    controller = jf.Controller(Plant(), policy, policy_state={"rng": KEY})
    with pytest.raises(ValueError, match=r"in policy_state.rng cannot be exported.*noise_shape"):
        jf.to_onnx(controller, tmp_path / "robot.onnx")


def test_an_error_of_the_runtime_is_explained(tmp_path, monkeypatch):
    def reads_outside(graph, out, x, **_):
        places = graph.each("Add", graph.cast(x, np.int32), 99)
        return graph.whole(graph.node("Gather", [x, places], out.shape, out.dtype))

    monkeypatch.setitem(operations.RULES, "sin", reads_outside)
    with pytest.raises(ValueError, match=r"onnxruntime cannot run the graph.*Map\(sin\): "):
        exported(jnp.sum, tmp_path, jf.Map(jnp.sin))


@pytest.mark.integration
def test_a_policy_that_brax_trained_gives_its_own_commands(tmp_path, monkeypatch):
    """The manual's lines, and then its file on readings up to 30 deviations out."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(jax), "device_put_replicated", None)
    (lines,) = (x for x in blocks(ROOT / "docs/robot.md") if "brax.onnx" in x)
    exec(lines, run := {"jax": jax, "jnp": jnp, "np": np, "jf": jf, "key": KEY})
    mean, std = run["params"][0].mean[:3], run["params"][0].std[:3]
    readings = np.float32(mean + std * np.float32([[0], [1], [30], [-30], [-2]]))
    stacks = np.hstack([readings[[0, 0, 1, 2, 3]], readings])
    theirs = 2 * run["make_policy"](run["params"], deterministic=True)(stacks, KEY)[0]
    first = np.arange(5) == 0
    same(run["trained"].offline(readings, first), theirs, 1e-5)
    tick = in_onnxruntime("brax.onnx", theirs)
    same(np.stack([*map(tick, readings, first)]), theirs, 1e-5)
