"""A case for each operation that can be exported, and a way to run them all beside JAX."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.ad_util import add_jaxvals
from jax._src.lax import lax as private

from jaxframes.base.checks import guarded
from jaxframes.deploy.onnx import dtypes

FLOATS, INTEGERS = dtypes.FLOATS, dtypes.INTEGERS
SIGNED = (*FLOATS, *(name for name in INTEGERS if name[0] == "i"))
NUMBERS, BITS, ALL = (*FLOATS, *INTEGERS), (*INTEGERS, "bool"), (*FLOATS, *INTEGERS, "bool")
ROWS, COLUMNS = 48, 5


class Case(NamedTuple):
    """`fn(x, y, i)`, of two arrays [ROWS, COLUMNS] of one dtype, and as many wild indices."""

    dtypes: tuple[str, ...]
    fn: Callable
    rounds: bool = False  # If not, floats too must be equal.
    # Where sums overflow depends on their order, so these get no huge numbers. They do get NaN
    # and infinities, and their error is relative to their inputs.
    sums: bool = False


def of_one(kinds, *names, **more):
    return {x: Case(kinds, lambda a, b, i, x=x: getattr(lax, x)(a), **more) for x in names}


def of_two(kinds, *names, **more):
    def case(name):
        def fn(x, y):
            return (getattr(lax, name, None) or getattr(lax, f"bitwise_{name}"))(x, y)

        # A constant on either side takes another way through the lowering.
        return lambda x, y, i: [fn(x, y), fn(x, jnp.ones_like(y)), fn(jnp.zeros_like(x), y)]

    return {name: Case(kinds, case(name), **more) for name in names}


def along(kinds, *names, **more):
    def case(name):
        fn = getattr(lax, name)
        if name.startswith("cum"):
            return lambda x, y, i: [fn(x, 1), fn(x, 1, reverse=True)]
        if name.startswith("arg"):
            return lambda x, y, i: [fn(x, 1, "int32"), fn(x[:, :2], 1, "uint8")]
        return lambda x, y, i: [fn(x, [1]), fn(x[:, :2], [1]), fn(x.reshape(-1, 2, 5), [1, 2])]

    return {name: Case(kinds, case(name), **more) for name in names}


def pooled(name, kinds, **more):
    def fn(x, y, i):
        ends = {"sum": 0, "max": edges(x.dtype).min(), "min": edges(x.dtype).max()}
        if dtypes.is_float(x.dtype):
            ends |= {"max": -np.inf, "min": np.inf}
        combine = {"sum": lax.add, "max": lax.max, "min": lax.min}[name]
        return lax.reduce_window(x, np.array(ends[name], x.dtype), combine, (1, 2), (1, 2), "SAME")

    return {f"reduce_window_{name}": Case(kinds, fn, **more)}


def scattered(method):
    def fn(x, y, i):
        def write(x, y, i):
            return [getattr(x.at[i[:3]], method)(y[:3], mode=m) for m in ("drop", "clip")]

        return jax.vmap(write)(x[:2], y[:2], i[:2]), getattr(x.at[i[0, 0]], method)(y[0])

    return fn


def gathered(x, y, i):
    modes = [x.at[i[:, 0]].get(mode=mode) for mode in ("clip", "promise_in_bounds", "fill")]
    narrow = [x[0].take(i.astype(name), mode="fill", fill_value=1) for name in ("uint32", "int8")]
    return modes, narrow, x[i[:, 0], i[:, 1]], x[:, i[0, 0]]


def converted(x, y, i):
    names = [name for name in ALL if jax.dtypes.canonicalize_dtype(name) == name != "bfloat16"]
    # An optimizer may join two casts, if nothing else reads the first.
    twice = [y.astype(name).astype("float32") for name in names]
    twice += [y[::-1].astype(name).astype("int32") for name in names]
    return [x.astype(name) for name in names], twice, i.astype(x.dtype)


def small(x):
    """Finite, well-conditioned matrices [n, 4, 4]. A row exchange is needed in most."""
    parts = jnp.clip(jnp.nan_to_num(x[:, :4]), -1, 1).reshape(-1, 4, 4)[:3]
    return jnp.roll(parts + 6 * np.eye(4, dtype=x.dtype)[None], 1, 1)


def solved(x, y, i):
    a, b = jnp.roll(small(x), -1, 1), small(y)
    flags = [[bool(n >> bit & 1) for bit in range(4)] for n in (0, 1, 3, 4, 6, 7, 13)]
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    return [lax.linalg.triangular_solve(a, b, **dict(zip(names, on, strict=True))) for on in flags]


def factored(x, y, i):
    square = small(x) @ small(x).mT
    return jnp.linalg.cholesky(square), jnp.linalg.cholesky(-square)


def convolved(x, y, i):
    image, kernel = x.reshape(-1, 2, COLUMNS), jnp.nan_to_num(y[:2, :4], posinf=2, neginf=0)
    ways = [((1,), "SAME", (1,)), ((2,), [(-1, 1)], (2,))]
    return [lax.conv_general_dilated(image, kernel.reshape(2, 2, 2), *way) for way in ways]


def bitcast(x, y, i):
    """A NaN's own bits and a zero's sign are left out, as the manual says."""
    integer, x = f"int{8 * x.dtype.itemsize}", jnp.where(jnp.isnan(x), 1, jnp.where(x == 0, 0, x))
    bits = lax.bitcast_convert_type(x, integer)
    changed = bits, bits & -4096, bits + 1, ~bits, i.astype(integer)
    nan = lax.bitcast_convert_type(lax.bitcast_convert_type(y, integer), x.dtype)
    return bits, nan, [lax.bitcast_convert_type(one, x.dtype) for one in changed]


def counted(x, y, i):
    return jax.jit(lambda n: lax.fori_loop(0, n, lambda k, x: jnp.roll(x, k, 1), x))(3)


FUNCTIONS = "exp expm1 log log1p sqrt rsqrt cbrt logistic erf erfc sin cos tan asin acos atan"
FUNCTIONS += " sinh cosh tanh asinh acosh atanh"
LINEAR = "float32", "float64"
SUMS = {"rounds": True, "sums": True}
CASES = {
    **of_one(FLOATS, *FUNCTIONS.split(), rounds=True),
    **of_one(FLOATS, "floor", "ceil", "is_finite"),
    **of_one(SIGNED, "abs"),
    **of_one(NUMBERS, "neg", "sign"),
    **of_one(NUMBERS, "square", rounds=True),
    **of_two(NUMBERS, "add", "sub", "mul", "div", rounds=True),
    **of_two(NUMBERS, "rem"),
    **of_two(FLOATS, "pow", "atan2", rounds=True),
    **of_two(ALL, "max", "min", "eq", "ne", "lt", "le", "gt", "ge"),
    **of_two(BITS, "and", "or", "xor"),
    **along(NUMBERS, "reduce_sum", "reduce_prod", "cumsum", "cumprod", **SUMS),
    **along(ALL, "reduce_max", "reduce_min", "argmax", "argmin"),
    **along(NUMBERS, "cummax", "cummin"),
    **along(BITS, "reduce_and", "reduce_or"),
    **pooled("sum", NUMBERS, **SUMS),
    **pooled("max", NUMBERS),
    **pooled("min", NUMBERS),
    # JAX uses these three on floats whose zeros it has made positive.
    **{
        f"{name}_to": Case(FLOATS, lambda x, y, i, p=p: p.bind(abs(x), abs(y)))
        for name, p in {"lt": private.lt_to_p, "le": private.le_to_p, "eq": private.eq_to_p}.items()
    },
    # XLA multiplies by log(2) in the narrow type, and is then off by up to a fifth.
    **of_one(LINEAR, "exp2", rounds=True),
    "log2": Case(FLOATS, lambda x, y, i: jnp.log2(x), rounds=True),
    "not": Case(BITS, lambda x, y, i: ~x),
    "bitcast_convert_type": Case(LINEAR, bitcast),
    **of_two(LINEAR, "nextafter"),
    "add_any": Case(FLOATS, lambda x, y, i: add_jaxvals(x, y), rounds=True),
    "round": Case(FLOATS, lambda x, y, i: [lax.round(x, way) for way in lax.RoundingMethod]),
    "integer_pow": Case(NUMBERS, lambda x, y, i: [x**0, x**3, x**6], rounds=True),
    "clamp": Case(NUMBERS, lambda x, y, i: lax.clamp(y, x, y[::-1])),
    "convert_element_type": Case(ALL, converted),
    "select_n": Case(
        ALL, lambda x, y, i: [jnp.where(i > 0, x, y), lax.select_n(i % 3, x, y, x[::-1])]
    ),
    "transpose": Case(ALL, lambda x, y, i: jnp.concatenate([x.T[::-2], jnp.pad(y, 1)[1:-1].T])),
    "sort": Case(ALL, lambda x, y, i: [lax.sort((x, i)), lax.sort((x, y, i), 0, num_keys=2)]),
    "top_k": Case(NUMBERS, lambda x, y, i: lax.top_k(x, 3)),
    "dot_general": Case(ALL, lambda x, y, i: [x @ y[:3].T, jnp.einsum("ab,ab->a", x, y)], **SUMS),
    "conv_general_dilated": Case(FLOATS, convolved, **SUMS),
    "gather": Case(ALL, gathered),
    "scatter": Case(ALL, scattered("set")),
    "scatter-add": Case(NUMBERS, scattered("add"), **SUMS),
    "scatter-mul": Case(NUMBERS, scattered("multiply"), **SUMS),
    "scatter-min": Case(ALL, scattered("min")),
    "scatter-max": Case(ALL, scattered("max")),
    "dynamic_slice": Case(ALL, lambda x, y, i: lax.dynamic_slice(x, i[0, :2], (2, 3))),
    "dynamic_update_slice": Case(
        ALL, lambda x, y, i: lax.dynamic_update_slice(x, y[:2, :3], i[0, :2])
    ),
    "lu": Case(
        LINEAR, lambda x, y, i: [lax.linalg.lu(a) for a in (small(x), 0 * small(x)[0, :3])], **SUMS
    ),
    "cholesky": Case(LINEAR, factored, **SUMS),
    "triangular_solve": Case(LINEAR, solved, **SUMS),
    "custom_linear_solve": Case(
        LINEAR, lambda x, y, i: jnp.linalg.solve(small(x)[0], small(y)[0]), **SUMS
    ),
    "cond": Case(ALL, lambda x, y, i: lax.switch(i[0, 0], [lambda: x, lambda: y, lambda: x[::-1]])),
    "scan": Case(ALL, lambda x, y, i: lax.scan(lambda c, r: (r, c), y[0], x[:3], reverse=True)),
    "while": Case(ALL, counted),
    "guard": Case(ALL, lambda x, y, i: guarded(x, (i != i).any(), "It never fails.")),
    "platform_index": Case(
        ALL, lambda x, y, i: lax.platform_dependent(cpu=lambda: x, default=lambda: y)
    ),
}
NEWER = {  # Primitives of jax 0.12.
    **of_one(LINEAR, "exp2m1", rounds=True),
    **of_one(FLOATS, "log2p1", "sinpi", "cospi", "tanpi", "asinpi", "acospi", rounds=True),
    **of_one(FLOATS, "atanpi", rounds=True),
    **of_one(NUMBERS, "one_minus_square", rounds=True),
    **of_two(FLOATS, "atan2pi", rounds=True),
    # The CPU has no narrower one to compare with.
    "fma": Case(LINEAR, lambda x, y, i: [lax.fma(x, y, y[::-1]), lax.fma(x, x, -y)], **SUMS),
    "fmuladd": Case(FLOATS, lambda x, y, i: lax.fmuladd(x, y, y[::-1]), **SUMS),
    "polynomial": Case(NUMBERS, lambda x, y, i: lax.polynomial(x, [y, 2, y[::-1]]), **SUMS),
}
CASES |= {name: case for name, case in NEWER.items() if hasattr(lax, f"{name}_p")}


@functools.cache
def edges(dtype, sums=False):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtypes.is_integer(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, low + 1, high, high - 1, high // 2 + 1, 0, 1, 2, 7, -1, -7, 2**24 + 1, 2**31]
        return np.array([x for x in values if low <= x <= high], dtype)
    info, values = jnp.finfo(dtype), [0, 0.5, 1, 1.5, 2.5, np.inf]
    if not sums:
        values += [0.5 - info.eps / 4, 1 / info.eps + 1, 1e-3, 1e-15, 5, 20, 80, 200, 256, 2**31]
        values += [2**32, 2**63, 1e30, info.max]
    with np.errstate(over="ignore"):
        return np.array([np.nan, *map(float, values), *(-float(x) for x in values)]).astype(dtype)


def drawn(dtype, rng, sums=False):
    """Rows with no edge value, with a few, and with nothing else, among them rows of one."""
    shape, odd = (ROWS, COLUMNS), edges(dtype, sums)
    ordinary = rng.normal(0, 2, shape) if dtypes.is_float(dtype) else rng.integers(-9, 9, shape)
    is_odd = rng.random(shape) < rng.choice([0, 0.2, 1, 1], (ROWS, 1))
    picks = np.where(
        rng.random((ROWS, 1)) < 0.3, rng.choice(odd, (ROWS, 1)), rng.choice(odd, shape)
    )
    return np.where(is_odd, picks, ordinary.astype(dtype))


def indices(rng):
    wild = [-(2**31), 2**31 - 1, -ROWS - 1, ROWS, 256, *range(-7, 7)]
    return rng.choice(wild, (ROWS, COLUMNS)).astype(np.int32)


def mismatches(name, dtype, actual, expected, inputs, floor=0):
    """Messages for the results that differ. `floor` is an absolute error that is let pass."""
    case, actual, expected = CASES[name], np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    with np.errstate(all="ignore"):
        agrees = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        if dtypes.is_float(dtype) and dtypes.is_float(actual.dtype):
            info, ours, theirs = jnp.finfo(dtype), actual.astype(float), expected.astype(float)
            # exp and pow multiply the error of their argument by its size.
            share = case.rounds * float(info.eps) * {16: 4, 32: 64, 64: 1024}[info.bits]
            size = np.maximum(abs(theirs), 10 * case.sums)
            # XLA's CPU makes 0 of what is below the normal floats.
            gap = abs(ours - theirs)
            agrees |= np.isfinite(gap) & (gap <= share * size + max(float(info.tiny), floor))
    if agrees.all():
        return []
    shown = [x[~agrees][:4] for x in (actual, expected, *inputs) if x.shape == agrees.shape]
    return [f"{name}: {(~agrees).sum()} differ; ours, JAX's and the inputs are {shown}"]
