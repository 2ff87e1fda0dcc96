"""Each lowered operation on each dtype, with edge values, beside JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from jaxframes.deploy.onnx.comparison import runner
from jaxframes.deploy.onnx.control import CONTROL
from jaxframes.deploy.onnx.lowering import TABLES
from jaxframes.deploy.onnx.model import to_model
from jaxframes.deploy.onnx.rewrites import REWRITES
from jaxframes.internals.jaxprs import CALLS, INDICES, MOVES, UNCHANGED
from tests.deploy.lowered import ALL, CASES, COLUMNS, NEWER, ROWS, drawn, indices, mismatches
from tests.deploy.robots import in_tract
from tests.sweeps import sweep

pytestmark = pytest.mark.third_party


def test_each_lowering_has_a_case_that_reaches_it():
    assert {*CASES, *NEWER} == {name for table in (*TABLES, REWRITES, CONTROL) for name in table}
    for name, case in CASES.items():
        x = jax.ShapeDtypeStruct(
            (ROWS, COLUMNS), "float32" if "float32" in case.dtypes else "int32"
        )
        program = str(jax.make_jaxpr(case.fn)(x, x, jax.ShapeDtypeStruct(x.shape, "int32")))
        # Some versions of JAX write these in other operations.
        assert f"= {name}" in program or name in ("log2", "exp2"), name


REFUSED = """
    addupdate after_all all_gather all_to_all approx_top_k axis_index bessel_i0e bessel_i1e call
    cholesky_update clz complex conj create_token cumlogsumexp custom_lin dce_sink digamma eig
    eigh erf_inv eval_jaxpr fft freeze get hessenberg householder_product igamma igamma_grad_a
    igammac imag lgamma lu_pivots_to_permutation mulhi new_ref ormqr pmax pmin polygamma
    population_count ppermute psum psum_invariant qr ragged_all_to_all random_bits
    random_fold_in random_gamma random_seed random_split raw_bits real reduce reduce_precision
    reduce_window reduce_xor regularized_incomplete_beta rng_bit_generator rng_uniform
    scatter-sub schur select_and_gather_add select_and_scatter select_and_scatter_add shift_left
    shift_right_arithmetic shift_right_logical stage svd swap symmetric_product threefry2x32
    tridiagonal tridiagonal_solve xla_pmap zeta
"""


def test_each_of_jaxs_primitives_has_a_rule_or_is_known_to_be_refused():
    modules = jax.lax, jax.lax.linalg, jax.extend.core.primitives
    found = (x for module in modules for x in vars(module).values())
    public = {x.name for x in found if isinstance(x, jax.extend.core.Primitive)}
    lowered = {*CALLS, *UNCHANGED, *MOVES, *INDICES, *CONTROL, *REWRITES}.union(*TABLES)
    constants = {"iota", "empty2"}  # They have no inputs.
    assert len(public) > 150 and not lowered & {*REFUSED.split()}
    assert public - lowered - constants - {*REFUSED.split()} == set()


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = x
    return jax.freeze(ref)


@pytest.mark.parametrize(
    ("fn", "fix"), [(through_a_ref, "no mutable arrays"), (jax.lax.lgamma, "Approximate it")]
)
def test_a_refusal_gives_its_fix(fn, fix):
    with pytest.raises(ValueError, match=fix):
        to_model(lambda x: {"y": fn(x["x"])}, {"x": jax.ShapeDtypeStruct((2,), "float32")})


def in_onnxruntime(model, folder):
    return runner(model)


def outside(x):
    """NumPy and the runtimes share no bfloat16."""
    return x.astype("float32") if x.dtype == jnp.bfloat16 else x


def check(names, dtype, load=in_onnxruntime, folder=None, floor=0):
    """All the cases share one program and one graph, since compiling takes most of the time."""

    def results(inputs):
        made = {}
        for name in names:
            x, y = (inputs[f"{x}{CASES[name].sums:d}"].astype(dtype) for x in "xy")
            leaves = jax.tree.leaves(CASES[name].fn(x, y, inputs["i"]))
            if load is in_tract:  # It cannot hand out an int64 that a cast made.
                parts = (
                    [x.astype("int32"), x.astype(float)] if x.dtype == "int64" else x
                    for x in leaves
                )
                leaves = jax.tree.leaves(list(parts))
            made |= {f"{name}.{n}": outside(leaf) for n, leaf in enumerate(leaves)}
        return made

    def draw():
        floats = {f"{x}{n}": drawn(jnp.dtype(dtype), rng, n) for x in "xy" for n in (0, 1)}
        return jax.tree.map(outside, floats) | {"i": indices(rng)}

    rng, compiled = np.random.default_rng(0), jax.jit(results)
    model = to_model(results, jax.eval_shape(lambda x: x, draw()))
    onnx.checker.check_model(model, full_check=True)
    run, faults = load(model, folder), {}
    for _ in range(40):
        expected = compiled(inputs := draw())
        for label, actual in run(inputs).items():
            name = label.split(".")[0]
            given = [inputs[f"{x}{CASES[name].sums:d}"] for x in "xy"]
            if found := mismatches(name, jnp.dtype(dtype), actual, expected[label], given, floor):
                faults.setdefault(label, *found)
    assert not faults, "\n".join(f"{label} {text}" for label, text in faults.items())


# onnxruntime has no kernels for these in float64.
NO_DOUBLES = {"erf", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh"}
NO_DOUBLES |= {"conv_general_dilated", *{"asinpi", "acospi", "atanpi", "atan2pi"} & CASES.keys()}


def cases_for(dtype):
    lacking = NO_DOUBLES if dtype == "float64" else ()
    return [name for name, case in CASES.items() if dtype in case.dtypes and name not in lacking]


MARKS = {"float32": []} | dict.fromkeys(["int32", "bfloat16"], pytest.mark.every_jax)


@pytest.mark.parametrize(
    "dtype", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in ALL]
)
def test_under_onnxruntime(dtype):
    with jax.enable_x64("64" in dtype):  # Its sine and cosine are only so near to their zeros.
        check(cases_for(dtype), dtype, floor=1e-15 * (dtype == "float64"))


@pytest.mark.integration
@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", sweep([name for name in ALL if name != "bfloat16"], every=4)
)  # tract has none.
def test_under_tract(dtype, tmp_path):
    with jax.enable_x64("64" in dtype):
        # It rounds no float64, and takes an int64 that a cast made to floats by way of int32.
        # A float64's bits are such an int64, and it never finishes loading them.
        wide = ["round", "convert_element_type", "bitcast_convert_type", "nextafter"]
        # Its optimizer may drop a cast that it still needs, if other int64 cases share the graph.
        alone = ["convert_element_type"] * (dtype == "int64")
        apart = ["erf", *alone] + wide * (dtype == "float64")
        check([name for name in cases_for(dtype) if name not in apart], dtype, in_tract, tmp_path)
        if alone:
            check(alone, dtype, in_tract, tmp_path)
        if "erf" in cases_for(dtype):  # Its error does not shrink toward 0.
            check(["erf"], dtype, in_tract, tmp_path, floor=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(NO_DOUBLES))
def test_what_the_runtime_lacks_is_refused(name):
    with jax.enable_x64(), pytest.raises(ValueError, match=r"cannot run.*'the controller: "):
        check([name], "float64")


def test_a_wrong_lowering_fails(monkeypatch):
    monkeypatch.setitem(REWRITES, "sign", lambda x: jnp.where(x < 0, -1.0, 1.0 * (x > 0)))
    with pytest.raises(AssertionError, match=r"sign: .* differ"):
        check(["sign"], "float32")
