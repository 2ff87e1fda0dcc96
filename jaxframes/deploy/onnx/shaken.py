"""A graph that rounds at random, to measure how far rounding alone can move each result.

XLA and a runtime sum in different orders, and only one may fuse a product with a sum. Mostly that
moves the last digit, but it can also tip a rounding to bytes, a comparison or an overflow.
"""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxframes.deploy.onnx.dtypes import is_float
from jaxframes.deploy.onnx.graph import Value, View
from jaxframes.deploy.onnx.lowering import Lowering
from jaxframes.deploy.onnx.operations import FUNCTIONS

INEXACT = {"add", "add_any", "sub", "mul", "div", "pow", "tanh", *FUNCTIONS}
INEXACT |= {"reduce_sum", "reduce_prod", "cumsum", "scatter-add", "scatter-mul"}
INEXACT |= {"dot_general", "conv_general_dilated"}
LAST_PLACES = 4
HEADROOM = 1e4  # A sum this near to the largest float may have overflowed on its way.


class Shaken(Lowering):
    """It moves what goes into and out of each inexact operation by a few last places.

    While the input `overflows` is true, a result that overflows becomes the input `overflow`.
    """

    def __init__(self, tolerance: float) -> None:
        super().__init__()
        self.tolerance, self.seeds = tolerance, itertools.count(1)
        self.overflows = self.tensor(self.input("overflows", (), bool))
        self.overflow = self.tensor(self.input("overflow", (), np.float32))

    def _operation(self, equation: Any, inputs: list[Any]) -> list[Value] | None:
        if equation.primitive.name not in INEXACT:
            return super()._operation(equation, inputs)
        results = super()._operation(equation, list(map(self._shake, inputs)))
        return results and [self._overflowed(self._shake(x)) for x in results]

    def _shake(self, x: Value) -> Value:
        if not (isinstance(x, View) and is_float(x.dtype)):
            return x
        size = min(LAST_PLACES * float(jnp.finfo(x.dtype).eps), self.tolerance)
        tensor = self.broadcastable(x)
        seed = float(next(self.seeds))
        factor = self.each("RandomUniformLike", tensor, low=1 - size, high=1 + size, seed=seed)
        return self.spread(self.each("Mul", tensor, factor), x)

    def _overflowed(self, x: Value) -> Value:
        if not (isinstance(x, View) and is_float(x.dtype)):
            return x
        tensor, limit = self.broadcastable(x), float(jnp.finfo(x.dtype).max) / HEADROOM
        is_safe = self.each("Less", self.each("Abs", tensor), limit)
        is_kept = self.each("Or", is_safe, self.each("Not", self.overflows))
        return self.spread(
            self.each("Where", is_kept, tensor, self.cast(self.overflow, tensor.dtype)), x
        )
