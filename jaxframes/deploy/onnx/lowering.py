"""Walks a jaxpr, works out what is constant, and adds the rest to a graph."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np

from jaxframes.base.trees import is_key
from jaxframes.core.specs import describe
from jaxframes.deploy.onnx import bits, indexing, linear, operations, reductions
from jaxframes.deploy.onnx.control import CONTROL
from jaxframes.deploy.onnx.dtypes import SUPPORTED, held
from jaxframes.deploy.onnx.graph import Graph, Node, Value, View
from jaxframes.deploy.onnx.rewrites import REWRITES
from jaxframes.deploy.packing import SCOPE
from jaxframes.internals import jaxprs
from jaxframes.internals.jaxprs import CALLS, INDICES, MOVES, UNCHANGED, evaluated

UNSUPPORTED = "Unsupported"  # A node that is an error only if a command needs it.
TABLES = operations.RULES, reductions.RULES, indexing.RULES, linear.RULES, bits.RULES


class Lowering(Graph):
    def call(self, fn: Callable[..., Any], *values: Value) -> list[Value]:
        """Adds what a JAX function computes, and returns the leaves of its result."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values]
        jaxpr, consts, _ = jaxprs.trace(fn, *shapes)
        needed, used = jaxprs.pruned(jaxpr)
        return self.nested(needed, list(compress([*map(_constant, consts), *values], used)))

    def nested(self, jaxpr: Any, values: Sequence[Value]) -> list[Value]:
        outer = self.layer

        def rule(equation: Any, inputs: list[Value]) -> Sequence[Value]:
            names = [part.name for part in equation.source_info.name_stack.stack]
            self.layer = [outer, *(x.removeprefix(SCOPE) for x in names if x.startswith(SCOPE))][-1]
            return self._equation(equation, inputs) if equation.outvars else []  # It only prints.

        results = jaxprs.walk(jaxpr, values, rule, _constant)
        self.layer = outer
        return results

    def _equation(self, equation: Any, inputs: list[Any]) -> Sequence[Value]:
        name, results = equation.primitive.name, [x.aval for x in equation.outvars]
        if name in UNCHANGED:
            return inputs
        if name in CALLS:
            return self.nested(jaxprs.inner_jaxprs(equation)[0], inputs)
        if name == "call_hi_primitive":  # From jax 0.12, some functions stand for their own code.
            return self.call(
                lambda *xs: equation.primitive.to_lojax(*xs, **equation.params), *inputs
            )
        if name in CONTROL:
            made = CONTROL[name](self, equation, inputs)
        elif any(isinstance(x, jax.ref.AbstractRef) for x in results):
            made = None  # Worked out as a constant, it would miss what is later written to it.
        elif "callback" not in name and not any(isinstance(x, View) for x in inputs):
            made = list(map(_constant, evaluated(equation, inputs)))
        else:
            made = self._operation(equation, inputs)
        given = [x.aval for x in equation.invars]
        return self.unsupported(name, inputs, given, results) if made is None else made

    def _operation(self, equation: Any, inputs: list[Any]) -> list[Value] | None:
        name, params = equation.primitive.name, equation.params
        results = [x.aval for x in equation.outvars]
        avals = [*results, *(x.aval for x in equation.invars)]
        # A scatter with a program of its own is `x.at[i].apply(fn)`.
        if any(map(is_key, avals)) or (name == "scatter" and params["update_jaxpr"]):
            return None
        if not any(x.size for x in results):
            return [np.zeros(x.shape, x.dtype) for x in results]
        if (moved := self._moved(equation, inputs)) is not None:
            return moved
        if not {x.dtype for x in avals} <= SUPPORTED:
            return None
        if name in REWRITES:
            return self.call(lambda *xs: REWRITES[name](*xs, **params), *inputs)
        rule = next((table[name] for table in TABLES if name in table), None)
        made = rule(self, results[0], *inputs, **params) if rule else None
        return made if made is None or isinstance(made, list) else [made]

    def unsupported(self, name: str, inputs: Any, given: Any, results: Any) -> list[Value]:
        # What an earlier one made, such as a key, is still tracked, so that the first is named.
        sources = [self.tensor(x).name for x in inputs if isinstance(x, View)]
        dtypes = [np.dtype(np.uint32) if is_key(x) else x.dtype for x in results]
        outputs = [self.new_tensor(x.shape, held(d)) for x, d in zip(results, dtypes, strict=True)]
        facts = {"name": name, "inputs": ", ".join(map(describe, given))}
        self.blocks[-1].nodes.append(Node(UNSUPPORTED, sources, outputs, facts, self.layer))
        return list(map(self.whole, outputs, dtypes))

    def _moved(self, equation: Any, inputs: list[Any]) -> list[Value] | None:
        """The results of an operation that only moves elements, by running it on their numbers."""
        name, params = equation.primitive.name, equation.params
        indices = range(len(inputs))[INDICES.get(name, slice(0))]
        if name not in (*MOVES, *INDICES) or any(isinstance(inputs[i], View) for i in indices):
            return None
        ids = [x if i in indices else self.ids(x) for i, x in enumerate(inputs)]
        dtype = equation.outvars[0].aval.dtype
        if params.get("fill_value") is not None:
            params = params | {"fill_value": self.ids(np.array(params["fill_value"], dtype)).item()}
        moved = evaluated(equation.replace(params=params), ids)
        return [self.value(np.asarray(x), dtype) for x in moved]


def _constant(x: Any) -> Any:
    return x if is_key(x) else np.asarray(x)
