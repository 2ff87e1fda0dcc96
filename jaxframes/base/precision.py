"""Arithmetic that loses nothing to narrow floats, or to integers that float32 cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxframes.base.trees import Tree

Matrix = np.ndarray | jax.Array
UNIT = 2**15  # Sums of products with weights in such units stay exact.


def as_float(x: jax.Array) -> jax.Array:
    """`x` as floats of at least 32 bits, to compute in before rounding once."""
    return x if x.dtype == np.float64 else x.astype(jnp.float32)


def is_wide_integer(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer)) and np.dtype(dtype).itemsize >= 4


def float_parts(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two floats that add up to a wide integer. The second is 0 if the first can hold it."""
    rest = jnp.where(abs(as_float(x)) < 2**24, 0, x % 256)
    return as_float(x - rest), as_float(rest)


def part_way(start: jax.Array, end: jax.Array, share: jax.Array) -> jax.Array:
    """`start + share * (end - start)`. In halves, since that difference may overflow."""
    half = start * 0.5
    return (half + share * (end * 0.5 - half)) * 2


def integer_means(x: jax.Array, weights: dict[int, Matrix]) -> jax.Array:
    """The rounded means of wide integers, by a matrix `[old, new]` for each of some axes.

    The bulk is summed as integers, where an overflow on the way does no harm. Only the remainder
    is summed in floats.
    """
    whole, rest, rough = x, jnp.zeros(x.shape, jnp.float32), as_float(x)
    for axis, matrix in weights.items():

        def mixed(values: jax.Array, matrix: Matrix, axis: int = axis) -> jax.Array:
            y = jnp.tensordot(values, matrix.astype(values.dtype), (axis, 0), precision="highest")
            return jnp.moveaxis(y, -1, axis)

        units = (matrix * UNIT).round()
        rest = mixed(rest, matrix) + mixed(as_float(whole), matrix - units / UNIT)
        rest += mixed(as_float(whole % UNIT), units / UNIT)
        carried = jnp.round(rest)
        whole = mixed(whole // UNIT, units) + carried.astype(jnp.int32).astype(x.dtype)
        rest, rough = rest - carried, mixed(rough, matrix)
    # Weights that add up to a little over 1 can pass the dtype's end.
    has_wrapped = abs(as_float(whole) - rough) > 2.0 ** (8 * x.dtype.itemsize - 2)
    return jnp.where(has_wrapped, rough.astype(x.dtype), whole)


def compensated_add(total: Tree, dropped: Tree, change: Tree) -> tuple[Tree, Tree]:
    """The new total, and what rounding has dropped from it, by Knuth's two-sum."""

    def add(total: jax.Array, dropped: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
        change = change.astype(total.dtype) + dropped
        new = total + change
        taken = new - total
        # An infinite total must stay so, and not become NaN.
        return new, jnp.where(jnp.isfinite(new), (total - (new - taken)) + (change - taken), 0)

    pairs, outer = jax.tree.map(add, total, dropped, change), jax.tree.structure(total)
    return jax.tree.transpose(outer, jax.tree.structure((0, 0)), pairs)
