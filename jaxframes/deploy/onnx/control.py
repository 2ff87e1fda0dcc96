"""The JAX primitives that hold programs. A branch becomes an `If`, and a loop is unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxframes.base.trees import is_key
from jaxframes.deploy.onnx.dtypes import held
from jaxframes.deploy.onnx.graph import Block, Node, Value, View
from jaxframes.internals.jaxprs import scan_parts

MAX_PASSES = 4096  # Of a `while` loop, which might never end.


def _platform(graph: Any, equation: Any, inputs: list[Value]) -> list[Value]:
    platforms = enumerate(equation.params["platforms"])
    return [np.array(next(i for i, x in platforms if x is None or "cpu" in x), np.int32)]


def _cond(graph: Any, equation: Any, inputs: list[Value]) -> Sequence[Value]:
    results = [x.aval for x in equation.outvars]
    return _choose(graph, equation.params["branches"], inputs[0], inputs[1:], results)


def _choose(
    graph: Any, branches: Any, index: Value, inputs: list[Value], results: Any
) -> Sequence[Value]:
    if len(branches) == 1:
        return graph.nested(branches[0], inputs)
    if not isinstance(index, View):
        return graph.nested(branches[int(index)], inputs)
    (is_last,) = graph.call(lambda i: i == len(branches) - 1, index)
    condition = graph.flags.get(graph.broadcastable(index)) if len(branches) == 2 else None
    condition = condition or graph.broadcastable(is_last)
    plain = [i for i, like in enumerate(results) if like.size and not is_key(like)]
    blocks, values = {}, {}
    for name, ways in {"then_branch": branches[-1:], "else_branch": branches[:-1]}.items():
        with graph.branch(Block()) as blocks[name]:
            values[name] = _choose(graph, ways, index, inputs, results)

    # Results that hold the same elements share an output. All are flat, as a state is.
    content = {i: tuple(graph.ids(x[i]).tobytes() for x in values.values()) for i in plain}
    distinct = {key: i for i, key in content.items()}
    for name, block in blocks.items():
        with graph.branch(block):
            graph.end_block([values[name][i].reshape(-1) for i in distinct.values()])
    outputs = {
        key: graph.new_tensor([results[i].size], held(results[i].dtype))
        for key, i in distinct.items()
    }
    node = Node("If", [condition.name], [*outputs.values()], blocks, graph.layer)
    graph.blocks[-1].nodes.append(node)

    def result(i: int, like: Any) -> Value:
        if i in content:
            return graph.whole(outputs[content[i]], like.dtype).reshape(like.shape)
        if is_key(like):
            return graph.unsupported("cond", [], [like], [like])[0]
        return np.zeros(like.shape, like.dtype)

    return [result(i, like) for i, like in enumerate(results)]


def _scan(graph: Any, equation: Any, inputs: list[Any]) -> list[Value]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    fixed, carry, xs = scan_parts(equation, inputs)
    order = -1 if equation.params["reverse"] else 1
    results, num_carried = [x.aval for x in equation.outvars], len(carry)
    rows = []
    for t in range(length)[::order]:
        row = [View(x.ids[t, ...], x.dtype) if isinstance(x, View) else x[t, ...] for x in xs]
        outputs = graph.nested(body, [*fixed, *carry, *row])
        carry = outputs[:num_carried]
        rows.append(outputs[num_carried:])
    stacked = [
        graph.value(
            np.array([graph.ids(row[i]) for row in rows[::order]], np.int32).reshape(x.shape),
            x.dtype,
        )
        for i, x in enumerate(results[num_carried:])
    ]
    return [*carry, *stacked]


def _while(graph: Any, equation: Any, inputs: list[Value]) -> list[Value] | None:
    """Unrolls it, if no input of the graph decides when it ends."""
    params = equation.params
    a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = inputs[b:]
    for _ in range(MAX_PASSES):
        (goes_on,) = graph.nested(params["cond_jaxpr"], [*inputs[:a], *carry])
        if isinstance(goes_on, View) or goes_on.any() != goes_on.all():  # By vmap, several.
            break
        if not goes_on.any():
            return carry
        carry = graph.nested(params["body_jaxpr"], [*inputs[a:b], *carry])
    return None


def _linear_solve(graph: Any, equation: Any, inputs: list[Value]) -> list[Value]:
    """Of its four programs, all but one serve only gradients."""
    lengths = equation.params["const_lengths"]
    fixed = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return graph.nested(equation.params["jaxprs"].solve, [*fixed, *inputs[sum(lengths) :]])


CONTROL: dict[str, Callable[..., Sequence[Value] | None]] = {
    "platform_index": _platform,
    "guard": lambda *_: [np.False_],  # A file cannot raise.
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "custom_linear_solve": _linear_solve,
}
