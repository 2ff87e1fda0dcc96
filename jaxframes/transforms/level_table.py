"""Reads a table of an env's parameters, and draws its rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.static import Static
from jaxframes.base.trees import PyTree, as_array, for_summing, is_key, key_bits
from jaxframes.base.unroll import running_sums, search_sorted

NO_ROW = -1


def fitted_table(table: PyTree, params: PyTree) -> tuple[PyTree, tuple[bool, ...], int]:
    """`table` in the form of `params`, which of its leaves have rows, and how many rows."""
    if not jax.tree.leaves(params):
        raise ValueError(
            f"Levels chooses among an env's parameters, but env.params is {params!r}. Give the env "
            "parameters, or pass seeds= or states= in place of a table."
        )
    leaves, sizes, given = [], {}, checks.like_params("table", table, params)
    for name, default, leaf in given:
        leaf = np.asarray(leaf) if isinstance(leaf, list | tuple | range) else leaf
        shape, one = np.shape(leaf), np.shape(default)
        if shape != one and (shape[1:] != one or shape[:1] in ((), (0,))):
            raise ValueError(
                f"{name} has shape {shape}. Pass {one} for a value that all levels share, or that "
                "after a leading axis with a row for each."
            )
        if shape != one:
            checks.count(f"len({name})", shape[0], high=checks.MAX_COUNT)
            if not _is_number(leaf):
                raise ValueError(f"{name}={leaf!r:.80} has rows, but no numbers. Number each.")
            leaf, sizes[name] = _in_kind_of(name, leaf, default), shape[0]
        leaves.append(leaf)
    if len(set(sizes.values())) != 1:
        found = f"these numbers of rows: {sizes}" if sizes else "no leaf with a leading axis"
        raise ValueError(f"table has {found}. Give each leaf that differs one row for each level.")
    varies = tuple(name in sizes for name, *_ in given)
    return jax.tree.structure(params).unflatten(leaves), varies, max(sizes.values())


def _in_kind_of(name: str, rows: Any, default: Any) -> jax.Array:
    """Whole numbers may stand for floats, and the dtype then does not depend on how they came."""
    if is_key(rows):
        return rows
    dtype, rows = jnp.result_type(default), as_array(rows)
    # A parameter that is written as 10 may well take 9.81.
    is_wider = jnp.issubdtype(rows.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact)
    return rows if is_wider else checks.fill(name, rows, dtype)


def with_static_text(params: PyTree) -> PyTree:
    """`params`, whose leaves that are no numbers can pass through `jit`."""
    return jax.tree.map(lambda x: x if _is_number(x) else Static(x), params)


def table_leaves(params: PyTree) -> list[Any]:
    """The leaves that `with_static_text` was given."""
    leaves = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Static))
    return [x.value if isinstance(x, Static) else x for x in leaves]


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or np.asarray(leaf).dtype.kind in "biufcV"


def differs(a: Any, b: Any) -> Any:
    """A Python bool where that can be known, so that the parameter stays a Python number too."""
    if a is b or not (_is_number(a) and _is_number(b)):
        return a is not b and bool(a != b)
    a, b = key_bits(a), key_bits(b)
    if checks.is_traced(a, b):
        with jax.numpy_dtype_promotion("standard"):
            return ~jnp.array_equal(a, b, equal_nan=True)
    return not np.array_equal(a, b, equal_nan=True)


def checked_weights(weights: Any) -> jax.Array:
    fix = "Pass finite numbers, none negative and at least one above 0."
    if checks.is_traced(weights):
        weights = for_summing(jnp.asarray(weights).astype(float))
        return checks.guarded(weights, ~_are_usable(weights), f"Levels has bad weights. {fix}")
    given = np.asarray(weights)
    if given.dtype.kind not in "biufV":
        raise TypeError(f"weights={weights!r:.80} are not numbers. {fix}")
    wide = given.astype(float)
    if not (np.isfinite(wide).all() and (wide >= 0).all() and wide.any()):
        raise ValueError(f"weights={weights!r:.80} give no chances. {fix}")
    if not 1e-20 < wide.max() < 1e20:  # Only their ratios count, and float32 could lose those.
        wide /= wide.max()
    with jax.ensure_compile_time_eval():
        return jnp.asarray(wide, float)


def _are_usable(weights: jax.Array) -> jax.Array:
    return (jnp.isfinite(weights) & (weights >= 0)).all() & (weights > 0).any()


def drawn_row(key: jax.Array, weights: jax.Array | None, num_rows: int) -> jax.Array:
    """`NO_ROW` for weights that give no chances."""
    if weights is None:
        return jax.random.randint(key, (), 0, num_rows, jnp.int32)
    # Only powers of two are divided out, since XLA's reciprocal of a huge number would be 0.
    scaled = jnp.ldexp(weights, -jnp.frexp(weights.max())[1][None])
    bounds = running_sums(scaled)
    share = 1 - jax.random.uniform(key, (), bounds.dtype)
    row = search_sorted(bounds, share * bounds[-1])
    return jnp.where(_are_usable(weights), row, NO_ROW)
