"""Factorisations and solves of small matrices, written out row by row."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxframes.deploy.onnx.graph import Value

MAX_ROWS = 32  # Each row adds some tens of nodes.


def _lu(a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gaussian elimination with the largest pivot: the factors, the pivots and the rows' order."""
    rows = permutation = jnp.arange(len(a), dtype=jnp.int32)
    pivots = []
    for k in range(min(a.shape)):
        pivots.append(pivot := k + jax.lax.argmax(abs(a[k:, k]), 0, jnp.int32))
        order = jnp.where(rows == k, pivot, jnp.where(rows == pivot, k, rows))
        a, permutation = (x.take(order, 0, mode="clip") for x in (a, permutation))
        shares = a[k + 1 :, k : k + 1] / jnp.where(a[k, k] == 0, 1, a[k, k])
        rest = a[k + 1 :, k + 1 :] - shares * a[k : k + 1, k + 1 :]
        a = jnp.vstack([a[: k + 1], jnp.hstack([a[k + 1 :, :k], shares, rest])])
    return a, jnp.stack(pivots), permutation


def _cholesky(a: jax.Array) -> jax.Array:
    columns, fails = [], jnp.asarray(False)
    for k in range(len(a)):
        fails |= a[0, 0] <= 0
        root = jnp.sqrt(a[:1, 0])
        below = a[1:, 0] / root
        columns.append(jnp.concatenate([jnp.zeros(k, a.dtype), root, below]))
        a = a[1:, 1:] - jnp.outer(below, below)
    return jnp.where(fails, jnp.nan, jnp.stack(columns, 1))


def _triangular_solve(
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: object,
) -> jax.Array:
    # Transposed and reversed as needed, each case is `a @ x = b` with a lower triangle.
    is_transposed = transpose_a == left_side
    way = 1 if lower != is_transposed else -1
    a, b = (a.T if is_transposed else a)[::way, ::way], (b if left_side else b.T)[::way]
    rows = []
    for k in range(len(a)):
        rows.append(b[:1] if unit_diagonal else b[:1] / a[k, k])
        b = b[1:] - a[k + 1 :, k : k + 1] * rows[-1]
    x = jnp.vstack(rows)[::way]
    return x if left_side else x.T


def _each_matrix(
    fn: Callable[..., Any], graph: Any, out: ShapedArray, *inputs: Value, **params: Any
) -> list[Value] | None:
    if inputs[0].shape[-2] > MAX_ROWS:
        return None
    fn = functools.partial(fn, **params)
    for _ in out.shape[:-2]:
        fn = jax.vmap(fn)
    return graph.call(fn, *inputs)


RULES: dict[str, Callable[..., Any]] = {
    "lu": functools.partial(_each_matrix, _lu),
    "cholesky": functools.partial(_each_matrix, _cholesky),
    "triangular_solve": functools.partial(_each_matrix, _triangular_solve),
}
