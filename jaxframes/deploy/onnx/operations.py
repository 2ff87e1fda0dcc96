"""The JAX primitives that act on each element, and have an ONNX operator of their own.

A rule is `rule(graph, first result's aval, *inputs, **params)`. It returns None for a case that it
does not cover. It gives JAX's values also where ONNX's specification is silent.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray as Aval

from jaxframes.deploy.onnx.casts import as_bits, convert, narrowed, widened
from jaxframes.deploy.onnx.dtypes import held, is_float, ordered
from jaxframes.deploy.onnx.graph import COMPARISONS, Graph, Tensor, Value, View

ARITHMETIC = "abs", "neg", "floor", "ceil", "add", "sub", "mul", "pow"
FUNCTIONS = ["exp", "log", "sqrt", "erf", "sin", "cos", "tan", "asin", "acos", "atan"]
FUNCTIONS += ["sinh", "cosh", "asinh", "acosh"]


def _operands(graph: Graph, inputs: tuple[Value, ...], dtype: np.dtype) -> list[Tensor]:
    return [graph.cast(graph.broadcastable(x), dtype) for x in inputs]


def _arithmetic(op: str, graph: Graph, out: Aval, *inputs: Value, **_: object) -> Value:
    operands = [widened(graph, graph.broadcastable(x), x.dtype, out.dtype) for x in inputs]
    if op == "Mul" and operands[0] == operands[1] and not is_float(out.dtype):
        minus = graph.each("Mul", graph.each("Neg", operands[0]), operands[1])
        op, operands = "Neg", [minus]  # tract cannot square an int64.
    made = graph.each(op, *operands, **({"fmod": 1} if op == "Mod" else {}))
    is_zero = [isinstance(x, np.ndarray) and not x.any() for x in inputs]
    # tract takes 0 times anything, or 0 over anything, for 0.
    if is_float(out.dtype) and op == "Mul" and any(is_zero):
        is_finite = graph.each("Less", graph.each("Abs", operands[is_zero[0]]), np.inf)
        made = graph.each("Where", graph.each("Not", is_finite), np.nan, made)
    elif is_float(out.dtype) and op in ("Div", "Mod") and is_zero[0]:
        is_nonzero = graph.each("Greater", graph.each("Abs", operands[1]), 0)
        made = graph.each("Where", is_nonzero, operands[0], np.nan)
    return graph.spread(narrowed(graph, made, out.dtype), out)


def _on_bits(op: str, graph: Graph, out: Aval, *inputs: Value) -> Value:
    """For an operator on integers that cannot overflow."""
    made = graph.each(op, *(as_bits(graph, graph.broadcastable(x), x.dtype) for x in inputs))
    return graph.spread(narrowed(graph, made, out.dtype), out)


def _compare(op: str, graph: Graph, out: Aval, a: Value, b: Value) -> Value:
    return graph.spread(graph.each(op, *_operands(graph, (a, b), ordered(a.dtype))), out)


def _not_equal(graph: Any, out: Aval, a: Value, b: Value) -> Value:
    if is_float(a.dtype) and np.array_equal(graph.ids(a), graph.ids(b)):  # That is `jnp.isnan`.
        return graph.spread(graph.is_nan(graph.broadcastable(a)), out)
    return graph.call(lambda a, b: ~jax.lax.eq(a, b), a, b)[0]


def _bitwise(op: str, graph: Graph, out: Aval, *inputs: Value) -> Value:
    if out.dtype != bool:
        return _on_bits(f"Bitwise{op}", graph, out, *inputs)
    return graph.spread(graph.each(op, *map(graph.broadcastable, inputs)), out)


def _keeping_nan(op: str, graph: Graph, out: Aval, *inputs: Value, **_: object) -> Value:
    """For an operator that a runtime may build from instructions that skip NaN."""
    operands = _operands(graph, inputs, ordered(out.dtype))
    made = graph.each(op, *operands)
    for x, operand in zip(inputs, operands, strict=True):
        if is_float(x.dtype) and (isinstance(x, View) or np.isnan(x).any()):
            made = graph.each("Where", graph.is_nan(operand), operand, made)
    made = narrowed(graph, made, out.dtype) if op == "Tanh" else graph.cast(made, held(out.dtype))
    return graph.spread(made, out)


def _divide(graph: Any, out: Aval, a: Value, b: Value) -> Value:
    if is_float(out.dtype):
        # onnxruntime's optimizer can break a graph in which 1 is divided by something.
        is_one = isinstance(a, np.ndarray) and (a == 1).all()
        return _arithmetic(
            *(("Reciprocal", graph, out, b) if is_one else ("Div", graph, out, a, b))
        )

    # A processor stops the program at a division by 0, and at one of the lowest integer by -1.
    def negates(b: jax.Array) -> jax.Array:
        return (b < 0) & (b == ~jnp.zeros_like(b))

    def mended(a: jax.Array, b: jax.Array, quotient: jax.Array) -> jax.Array:
        return jnp.where(b == 0, ~jnp.zeros_like(quotient), jnp.where(negates(b), -a, quotient))

    (divisor,) = graph.call(lambda b: jnp.where((b == 0) | negates(b), 1, b), b)
    if out.dtype == np.uint32:  # As float64, its quotients are exact enough to round down.
        ratio = graph.each("Div", *map(graph.broadcastable, (a, divisor)))
        return graph.call(mended, a, b, graph.spread(graph.each("Floor", ratio), out))[0]
    return graph.call(mended, a, b, _on_bits("Div", graph, out, a, divisor))[0]


def _remainder(graph: Any, out: Aval, a: Value, b: Value) -> Value:
    if is_float(out.dtype):
        return _arithmetic("Mod", graph, out, a, b)
    return graph.call(lambda a, b: a - jax.lax.div(a, b) * b, a, b)[0]


def _round(graph: Any, out: Aval, x: View, *, rounding_method: Any) -> Value:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return _arithmetic("Round", graph, out, x)

    def away_from_zero(x: jax.Array) -> jax.Array:
        whole = jnp.floor(abs(x))  # Adding a half first would itself round.
        return jnp.sign(x) * jnp.where(abs(x) - whole >= 0.5, whole + 1, whole)

    return graph.call(away_from_zero, x)[0]


def _select(graph: Any, out: Aval, which: View, *cases: Value) -> Value:
    if all(np.array_equal(graph.ids(cases[0]), graph.ids(case)) for case in cases[1:]):
        return cases[0]
    if which.dtype != bool:

        def chain(which: jax.Array, chosen: Any, *others: Any) -> Any:
            for i, case in enumerate(others, 1):
                chosen = jnp.where(which >= i, case, chosen)
            return chosen

        return graph.call(chain, which, *cases)[0]
    operands = _operands(graph, cases[::-1], ordered(out.dtype))
    made = graph.each("Where", graph.broadcastable(which), *operands)
    return graph.spread(graph.cast(made, held(out.dtype)), out)


def _rules(rule: Callable[..., Any], *names: str) -> dict[str, Callable[..., Any]]:
    return {name: functools.partial(rule, name.capitalize()) for name in names}


RULES: dict[str, Callable[..., Any]] = {
    **_rules(_arithmetic, *ARITHMETIC, *FUNCTIONS),
    **_rules(_bitwise, "and", "or", "xor", "not"),
    **_rules(_keeping_nan, "max", "min", "tanh"),
    **{name: functools.partial(_compare, op) for name, op in COMPARISONS.items()},
    "add_any": functools.partial(_arithmetic, "Add"),
    "ne": _not_equal,
    "div": _divide,
    "rem": _remainder,
    "round": _round,
    "convert_element_type": convert,
    "select_n": _select,
}
