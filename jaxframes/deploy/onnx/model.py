"""Turns a JAX function of named arrays into an ONNX model."""

import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxframes.base.optional import require
from jaxframes.deploy.onnx import linear
from jaxframes.deploy.onnx.control import MAX_PASSES
from jaxframes.deploy.onnx.graph import Block, Tensor
from jaxframes.deploy.onnx.lowering import UNSUPPORTED, Lowering

# The oldest with every operator that is used, so that older runtimes can read the file.
OPSET, IR_VERSION = 18, 8
NEXT = "next_"  # An output with this before an input's name is that input in the next call.
FIXES = {
    "eigh?|qr|svd|schur": "ONNX has no such decomposition. Use solve, inv or cholesky.",
    ".*gamma.*|bessel.*|erf_inv|zeta": "Approximate it, as by a polynomial or a table.",
    "new_ref|get|swap|freeze": "The file has no mutable arrays. Write it with x.at[...].set.",
}


def onnx_module() -> ModuleType:
    return require("onnx", "onnx onnxruntime")


def to_model(
    fn: Callable[[dict[str, jax.Array]], dict[str, jax.Array]],
    inputs: dict[str, jax.ShapeDtypeStruct],
    always: tuple[str, ...] = (),
    graph: Lowering | None = None,
) -> Any:
    """The model of `fn`. Inputs that no result needs are left out, unless named in `always`."""
    graph, onnx = graph or Lowering(), onnx_module()
    values = [graph.input(name, x.shape, x.dtype) for name, x in inputs.items()]
    names = list(jax.eval_shape(fn, inputs))  # Sorted, as the leaves of the result are.
    results = graph.call(lambda *xs: fn(dict(zip(inputs, xs, strict=True))), *values)
    graph.end_block([graph.cast(x, x.dtype) for x in results])

    used: set[str] = set()
    while True:
        wanted = [not x.startswith(NEXT) or x.removeprefix(NEXT) in used for x in names]
        size, block = len(used), graph.blocks[0].pruned(wanted, used)
        if len(used) == size:
            break
    for node in _all_nodes(block):
        if node.op == UNSUPPORTED:
            raise ValueError(_refusal(node.layer, **node.attributes))

    kept = (name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted)
    renamed = {tensor.name: name for tensor, name in zip(block.outputs, kept, strict=True)}
    taken = [x for x in graph.inputs if x.name in (*used, *always)]
    for x in (*taken, *block.outputs):
        if x.dtype.kind not in "biuf" or x.dtype.name.startswith("float8"):
            raise ValueError(
                f"{renamed.get(x.name, x.name)} has dtype {x.dtype}, which onnxruntime cannot pass "
                "to or from NumPy. Make it float32 in the env, and cast it inside the pipe."
            )
    main = _graph(onnx, block, renamed)
    main.input.extend(_info(onnx, x, {}) for x in taken)
    main.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x, order="C"), name)
        for name, x in graph.constants.items()
        if name in used
    )
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model(main, opset_imports=opsets, ir_version=IR_VERSION)


def _refusal(layer: str, name: str, inputs: str) -> str:
    fixes = (fix for pattern, fix in FIXES.items() if re.fullmatch(pattern, name))
    fix = next(fixes, "Write it with other operations or dtypes, or use jax.export.")
    if re.search("random|rng|threefry", name) or "key<" in inputs:
        fix = "The file takes no random key. To sample, give Controller a noise_shape."
    elif name == "while":
        fix = f"Give the loop a constant number of passes, below {MAX_PASSES}, as with fori_loop."
    elif name in linear.RULES:
        fix = f"It takes real matrices of up to {linear.MAX_ROWS} rows."
    return f"The operation {name!r} in {layer} cannot be exported to ONNX, on {inputs}. {fix}"


def _all_nodes(block: Block) -> Iterator[Any]:
    for node in block.nodes:
        yield node
        for branch in node.attributes.values() if node.op == "If" else ():
            yield from _all_nodes(branch)


def _info(onnx: ModuleType, tensor: Tensor, renamed: dict[str, str]) -> Any:
    kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return onnx.helper.make_tensor_value_info(
        renamed.get(tensor.name, tensor.name), kind, tensor.shape
    )


def _graph(onnx: ModuleType, block: Block, renamed: dict[str, str]) -> Any:
    def attribute(value: object) -> Any:
        if isinstance(value, Block):
            return _graph(onnx, value, renamed)
        return onnx.helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    nodes = [
        onnx.helper.make_node(
            node.op,
            [renamed.get(name, name) for name in node.inputs],
            [renamed.get(x.name, x.name) for x in node.outputs],
            name=f"{node.layer}: {node.outputs[0].name}",  # A runtime's errors quote it.
            **{name: attribute(value) for name, value in node.attributes.items()},
        )
        for node in block.nodes
    ]
    return onnx.helper.make_graph(
        nodes, "controller", [], [_info(onnx, x, renamed) for x in block.outputs]
    )
