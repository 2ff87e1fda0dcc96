"""A graph that rounds at random, to measure how far rounding alone can move each result.

XLA and a runtime sum in different orders, and only one may fuse a product with a sum. Mostly that
moves the last digit, but it can also tip a rounding to bytes, a comparison or an overflow.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.deploy.onnx import linear
from jaxframes.deploy.onnx.dtypes import is_float
from jaxframes.deploy.onnx.graph import Value, View
from jaxframes.deploy.onnx.lowering import Lowering
from jaxframes.deploy.onnx.operations import FUNCTIONS

INEXACT = {"add", "add_any", "sub", "mul", "div", "pow", "tanh", *FUNCTIONS}
INEXACT |= {"reduce_sum", "reduce_prod", "cumsum", "scatter-add", "scatter-mul"}
INEXACT |= {"dot_general", "conv_general_dilated"}
PIVOT_POWERS = {"lu": 1, "cholesky": 2}  # Of the diagonal of their result.
LAST_PLACES = 4
HEADROOM = 1e4  # A sum this near to the largest float may have overflowed on its way.


class Shaken(Lowering):
    """It moves what goes into and out of each inexact operation by a few last places.

    It has three more inputs. With `flushes`, what is below the normal floats becomes 0, as on
    JAX's CPU. With `overflows`, a result that overflows becomes `stand_in`. So does, always, the
    solution of a system that is nearly singular or not finite, on which no two libraries agree.
    """

    def __init__(self, tolerance: float) -> None:
        super().__init__()
        self.tolerance, self.seeds = tolerance, itertools.count(1)
        self.flushes, self.overflows = (self.input(x, (), bool) for x in ("flushes", "overflows"))
        self.stand_in = self.input("stand_in", (), np.float32)

    def _operation(self, equation: Any, inputs: list[Any]) -> list[Value] | None:
        if (name := equation.primitive.name) in linear.RULES:
            results = super()._operation(equation, inputs)
            edit = functools.partial(_if_solvable, PIVOT_POWERS.get(name, 0))
            return results and [self._edited(edit, x, self.stand_in, *inputs) for x in results]
        if name not in INEXACT:
            return super()._operation(equation, inputs)
        results = super()._operation(equation, list(map(self._shake, inputs)))
        switches = self.stand_in, self.flushes, self.overflows
        return results and [self._edited(_at_the_ends, self._shake(x), *switches) for x in results]

    def _edited(self, fn: Callable[..., jax.Array], x: Value, *others: Value) -> Value:
        return self.call(fn, x, *others)[0] if is_float(x.dtype) else x

    def _shake(self, x: Value) -> Value:
        if not (isinstance(x, View) and is_float(x.dtype)):
            return x
        size = min(LAST_PLACES * float(jnp.finfo(x.dtype).eps), self.tolerance)
        tensor, seed = self.broadcastable(x), float(next(self.seeds))
        factor = self.each("RandomUniformLike", tensor, low=1 - size, high=1 + size, seed=seed)
        return self.spread(self.each("Mul", tensor, factor), x)


def _if_solvable(power: int, x: jax.Array, stand_in: jax.Array, *system: jax.Array) -> jax.Array:
    pivots = jax.lax.integer_pow(abs(jnp.diagonal(x, 0, -2, -1)), power)
    is_regular = pivots.min() > 16 * float(jnp.finfo(x.dtype).eps) * pivots.max()
    is_finite = jnp.stack([jnp.isfinite(part).all() for part in system]).all()
    return jnp.where(is_regular & is_finite, x, stand_in.astype(x.dtype))


def _at_the_ends(x: jax.Array, stand_in: jax.Array, flushes: Any, overflows: Any) -> jax.Array:
    limits = jnp.finfo(x.dtype)
    x = jnp.where(flushes & (abs(x) < limits.tiny), 0, x)
    return jnp.where(
        overflows & ~(abs(x) < float(limits.max) / HEADROOM), stand_in.astype(x.dtype), x
    )
