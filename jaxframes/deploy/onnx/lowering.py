"""Walks a jaxpr, works out what is constant, unrolls its scans, and adds the rest to a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxframes.base import programs
from jaxframes.base.programs import CALLS, INDICES, MOVES, UNCHANGED, evaluated, value_of
from jaxframes.base.trees import is_key
from jaxframes.deploy.onnx import indexing, operations
from jaxframes.deploy.onnx.graph import Block, Graph, Node, Value, View
from jaxframes.deploy.onnx.rewrites import REWRITES
from jaxframes.deploy.playback import SCOPE

UNSUPPORTED = "Unsupported"  # A node that is an error only if a command needs it.


class Lowering(Graph):
    def call(self, fn: Callable[..., Any], *values: Value, layer: str = "") -> list[Value]:
        """Adds what a JAX function computes, and returns the leaves of its result."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values]
        program = jax.make_jaxpr(fn)(*shapes)
        outputs = [True] * len(program.jaxpr.outvars)
        needed, _ = dce_jaxpr(program.jaxpr, outputs, instantiate=True)
        return self._run(needed, program.consts, values, layer)

    def _nested(self, program: Any, values: Sequence[Value], layer: str) -> list[Value]:
        consts = getattr(program, "consts", ())
        return self._run(getattr(program, "jaxpr", program), consts, values, layer)

    def _run(self, program: Any, consts: Any, values: Sequence[Value], layer: str) -> list[Value]:
        known = dict(zip(program.constvars, map(_constant, consts), strict=True))
        known |= zip(program.invars, values, strict=True)

        def read(atom: Any) -> Value:
            return value_of(atom, known)

        for equation in program.eqns:
            if equation.outvars:  # The rest only print or log.
                names = [part.name for part in equation.source_info.name_stack.stack]
                layers = [layer, *(x.removeprefix(SCOPE) for x in names if x.startswith(SCOPE))]
                results = self._equation(equation, list(map(read, equation.invars)), layers[-1])
                known |= zip(equation.outvars, results, strict=True)
        return list(map(read, program.outvars))

    def _equation(self, equation: Any, inputs: list[Any], layer: str) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        results = [x.aval for x in equation.outvars]
        if name in CALLS:
            return self._nested(programs.inner_programs(equation)[0], inputs, layer)
        if name in UNCHANGED:
            return inputs
        if name == "platform_index":
            platforms = enumerate(params["platforms"])
            return [np.array(next(i for i, x in platforms if x is None or "cpu" in x), np.int32)]
        if name == "cond":
            return self._cond(params["branches"], inputs[0], inputs[1:], results, layer)
        if name == "scan":
            return self._scan(equation, inputs, layer)
        if "callback" not in name and not any(isinstance(x, View) for x in inputs):
            return list(map(_constant, evaluated(equation, inputs)))
        if not any(map(is_key, [*results, *(x.aval for x in equation.invars)])):
            if not any(x.size for x in results):
                return [np.zeros(x.shape, x.dtype) for x in results]
            if (moved := self._moved(equation, inputs)) is not None:
                return moved
            if name in REWRITES:
                return self.call(lambda *xs: REWRITES[name](*xs, **params), *inputs, layer=layer)
            rule = indexing.RULES.get(name) or operations.RULES.get(name)
            if rule and (made := rule(self, results[0], *inputs, **params)) is not None:
                return made if isinstance(made, list) else [made]
        return self._unsupported(name, inputs, results, layer)

    def _unsupported(self, name: str, inputs: Any, results: Any, layer: str) -> list[Value]:
        # What an earlier one made, such as a key, is still tracked, so that the first is named.
        sources = [self.tensor(x).name for x in inputs if isinstance(x, View)]
        outputs = [self.new_tensor(x.shape, np.uint32 if is_key(x) else x.dtype) for x in results]
        self.blocks[-1].nodes.append(
            Node(UNSUPPORTED, sources, outputs, {"name": name, "layer": layer})
        )
        return list(map(self.whole, outputs))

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

    def _cond(
        self, branches: Any, index: Value, inputs: list[Value], results: Any, layer: str
    ) -> Sequence[Value]:
        if len(branches) == 1:
            return self._nested(branches[0], inputs, layer)
        if not isinstance(index, View):
            return self._nested(branches[int(index)], inputs, layer)
        (is_last,) = self.call(lambda i: i == len(branches) - 1, index)
        condition = operations.cast_source(self, index) if len(branches) == 2 else None
        condition = condition or self.broadcastable(is_last)
        plain = [i for i, like in enumerate(results) if like.size and not is_key(like)]
        blocks, values = {}, {}
        for name, ways in {"then_branch": branches[-1:], "else_branch": branches[:-1]}.items():
            with self.branch(Block()) as blocks[name]:
                values[name] = self._cond(ways, index, inputs, results, layer)

        # Results that hold the same elements share an output. All are flat, as a state is.
        content = {i: tuple(self.ids(x[i]).tobytes() for x in values.values()) for i in plain}
        distinct = {key: i for i, key in content.items()}
        for name, block in blocks.items():
            with self.branch(block):
                self.end_block([values[name][i].reshape(-1) for i in distinct.values()])
        outputs = {
            key: self.new_tensor([results[i].size], results[i].dtype) for key, i in distinct.items()
        }
        self.blocks[-1].nodes.append(Node("If", [condition.name], [*outputs.values()], blocks))

        def result(i: int, like: Any) -> Value:
            if i in content:
                return self.whole(outputs[content[i]]).reshape(like.shape)
            if is_key(like):
                return self._unsupported("a random key", [], [like], layer)[0]
            return np.zeros(like.shape, like.dtype)

        return [result(i, like) for i, like in enumerate(results)]

    def _scan(self, equation: Any, inputs: list[Any], layer: str) -> list[Value]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        fixed, carry, xs = programs.scan_parts(equation, inputs)
        order = -1 if equation.params["reverse"] else 1
        results, num_carried = [x.aval for x in equation.outvars], len(carry)
        rows = []
        for t in range(length)[::order]:
            row = [View(x.ids[t, ...], x.dtype) if isinstance(x, View) else x[t, ...] for x in xs]
            outputs = self._nested(body, [*fixed, *carry, *row], layer)
            carry = outputs[:num_carried]
            rows.append(outputs[num_carried:])
        stacked = [
            self.value(
                np.array([self.ids(row[i]) for row in rows[::order]], np.int32).reshape(x.shape),
                x.dtype,
            )
            for i, x in enumerate(results[num_carried:])
        ]
        return [*carry, *stacked]


def _constant(x: Any) -> Any:
    return x if is_key(x) else np.asarray(x)
