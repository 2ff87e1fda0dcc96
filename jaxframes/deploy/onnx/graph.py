"""An ONNX graph under construction, in which moving elements around costs nothing until needed.

Every element of every tensor has a number. A `View` is an array of those numbers, so a reshape, a
slice, a stack or a write at a known index only rearranges numbers. A chain of them, as in an
unrolled skip, becomes one node or none when an operation at last reads it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxframes.deploy.onnx.dtypes import held

COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "gt": "Greater",
    "le": "LessOrEqual",
    "ge": "GreaterOrEqual",
}
# onnxruntime gathers about this many single elements in the time that one Slice takes.
ELEMENTS_PER_SLICE = 128


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    ids: np.ndarray
    dtype: np.dtype  # JAX's. Its tensors have the type that holds this one.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    def reshape(self, *shape: Any) -> "View":
        return View(self.ids.reshape(*shape), self.dtype)


Value = View | np.ndarray  # An array is a constant.


@dataclasses.dataclass
class Node:
    op: str
    inputs: list[str]
    outputs: list[Tensor]
    attributes: dict[str, Any]
    layer: str


@dataclasses.dataclass
class Block:
    """A graph, or one branch of an `If`."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    made: dict[Any, list[Tensor]] = dataclasses.field(default_factory=dict)  # To reuse nodes.

    def pruned(self, wanted: Sequence[bool], used: set[str]) -> "Block":
        """Only what the `wanted` outputs need. The names that it reads are added to `used`."""
        outputs = [x for x, is_wanted in zip(self.outputs, wanted, strict=True) if is_wanted]
        used.update(x.name for x in outputs)
        nodes = []
        for node in reversed(self.nodes):
            live = [x.name in used for x in node.outputs]
            if node.op == "If" and any(live):
                branches = {name: x.pruned(live, used) for name, x in node.attributes.items()}
                kept = [x for x in node.outputs if x.name in used]
                node = dataclasses.replace(node, outputs=kept, attributes=branches)
            if any(live):
                used.update(node.inputs)
                nodes.append(node)
        return Block(nodes[::-1], outputs)


def unrepeated(array: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one."""
    for axis in range(array.ndim):
        head = array.take([0], axis) if array.shape[axis] > 1 else array
        if head is not array and (head == array).all():
            array = head
    return array


class Graph:
    def __init__(self) -> None:
        self.blocks, self.layer = [Block()], "the controller"  # Where new nodes come from.
        self.inputs: list[Tensor] = []
        self.constants: dict[str, np.ndarray] = {}
        self.flags: dict[Tensor, Tensor] = {}  # For each cast of a flag, that flag.
        self._tensors: list[Tensor] = []
        self._starts = [0]  # Of each tensor's numbers.
        self._indices: dict[str, int] = {}
        self._by_content: dict[Any, Tensor] = {}

    def new_tensor(self, shape: Sequence[int], dtype: DTypeLike, name: str | None = None) -> Tensor:
        tensor = Tensor(name or f"t{len(self._tensors)}", tuple(shape), np.dtype(dtype))
        self._indices[tensor.name] = len(self._tensors)
        self._tensors.append(tensor)
        self._starts.append(self._starts[-1] + math.prod(shape))
        return tensor

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Value:
        self.inputs.append(tensor := self.new_tensor(shape, dtype, name))
        return self.value(self.whole(self.cast(tensor, held(dtype))).ids, dtype)

    def whole(self, tensor: Tensor, dtype: DTypeLike | None = None) -> View:
        index = self._indices[tensor.name]
        ids = np.arange(*self._starts[index : index + 2], dtype=np.int32)
        return View(ids.reshape(tensor.shape), tensor.dtype if dtype is None else np.dtype(dtype))

    def spread(self, tensor: Tensor, like: Any) -> View:
        """The result of an operation on `broadcastable` inputs, with the shape and dtype given."""
        ids = self.whole(tensor).ids
        ids = ids.reshape(ids.shape[max(ids.ndim - len(like.shape), 0) :])
        return View(np.broadcast_to(ids, like.shape), like.dtype)

    def ids(self, value: Value) -> np.ndarray:
        return (value if isinstance(value, View) else self.whole(self.tensor(value))).ids

    def value(self, ids: np.ndarray, dtype: DTypeLike) -> Value:
        """The elements with these numbers: as a constant if they all are."""
        owners, array = self._owners(ids), np.empty(ids.shape, dtype)
        for owner in np.unique(owners):
            if (constant := self.constants.get(self._tensors[owner].name)) is None:
                return View(ids, np.dtype(dtype))
            array[owners == owner] = constant.ravel()[ids[owners == owner] - self._starts[owner]]
        return array

    def nodes(
        self, op: str, inputs: Sequence[Any], results: Sequence[Any], **attributes: Any
    ) -> list[Tensor]:
        """Adds a node, or finds the same one. `results` are its outputs' shapes and dtypes."""
        names = [self.tensor(x).name for x in inputs]
        key = op, *names, repr(attributes), repr(results)
        for block in self.blocks:
            if key in block.made:
                return block.made[key]
        outputs = self.blocks[-1].made[key] = [self.new_tensor(*result) for result in results]
        self.blocks[-1].nodes.append(Node(op, names, outputs, attributes, self.layer))
        return outputs

    def node(
        self, op: str, inputs: Sequence[Any], shape: Any, dtype: DTypeLike, **more: Any
    ) -> Tensor:
        return self.nodes(op, inputs, [(tuple(shape), np.dtype(dtype))], **more)[0]

    def each(self, op: str, *inputs: Any, **attributes: Any) -> Tensor:
        """An elementwise node. A number takes the type of the last tensor among `inputs`."""
        dtype = [x for x in inputs if isinstance(x, Tensor)][-1].dtype
        tensors = [x if isinstance(x, Tensor) else self.tensor(np.array(x, dtype)) for x in inputs]
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
        return self.node(
            op, tensors, shape, bool if op in COMPARISONS.values() else dtype, **attributes
        )

    def is_nan(self, x: Tensor) -> Tensor:
        if x.dtype == np.float64:  # tract takes the result of its IsNaN for a float.
            return self.each("Not", self.each("Equal", x, x))
        return self.node("IsNaN", [x], x.shape, bool)

    def cast(self, value: Value | Tensor, dtype: DTypeLike) -> Tensor:
        tensor = self.tensor(value)
        if tensor.dtype == dtype:
            return tensor
        if tensor.name in self.constants and held(dtype) == dtype:
            return self.tensor(self.constants[tensor.name].astype(dtype))
        made = self.node("Cast", [tensor], tensor.shape, dtype, to=np.dtype(dtype))
        self.flags |= {made: tensor} if tensor.dtype == bool else {}
        return made

    def transposed(self, x: Value, order: Sequence[int]) -> Value:
        if not isinstance(x, View):
            return x.transpose(order)
        moved = View(x.ids.transpose(order), x.dtype)
        long_axes = [axis for axis in order if x.shape[axis] > 1]
        if long_axes == sorted(long_axes):
            return moved
        made = self.node("Transpose", [x], moved.shape, held(x.dtype), perm=list(map(int, order)))
        return self.whole(made, x.dtype)

    @contextlib.contextmanager
    def branch(self, block: Block) -> Iterator[Block]:
        self.blocks.append(block)
        yield block
        self.blocks.pop()

    def end_block(self, values: Sequence[Value | Tensor]) -> None:
        """Sets the present block's outputs, which ONNX wants distinct and made within it."""
        block = self.blocks[-1]
        for tensor in map(self.tensor, values):
            is_own = any(tensor in node.outputs for node in block.nodes)
            if tensor in block.outputs or not is_own:
                name, tensor = tensor.name, self.new_tensor(tensor.shape, tensor.dtype)
                block.nodes.append(Node("Identity", [name], [tensor], {}, self.layer))
            block.outputs.append(tensor)

    def tensor(self, value: Value | Tensor | Sequence[int]) -> Tensor:
        """A tensor that holds `value`. A list becomes a constant of int64, as shapes are."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, View):
            return self._reshaped(self._gathered(value), value.shape)
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        array = array.astype(held(array.dtype), copy=False)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._by_content:
            self._by_content[key] = self.new_tensor(array.shape, array.dtype)
            self.constants[self._by_content[key].name] = array
        return self._by_content[key]

    def broadcastable(self, value: Value) -> Tensor:
        """A tensor that broadcasts to `value`, but for leading axes of size 1."""
        if not isinstance(value, View):
            return self.tensor(unrepeated(value))
        value = View(unrepeated(value.ids), value.dtype)
        tensor = self._gathered(value)
        if _without_leading_ones(tensor.shape) == _without_leading_ones(value.shape):
            return tensor
        return self._reshaped(tensor, value.shape)

    def _owners(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(self._starts, ids, side="right") - 1)

    def _reshaped(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape == shape:
            return tensor
        return self.node("Reshape", [tensor, shape], shape, tensor.dtype)

    def _gathered(self, view: View) -> Tensor:
        """A tensor of any shape that has the elements of `view`, in order."""
        ids, dtype = view.ids, held(view.dtype)
        if (fewer := unrepeated(ids)).size < ids.size:
            return self.node("Expand", [View(fewer, dtype), ids.shape], ids.shape, dtype)
        owners = unrepeated(self._owners(ids))
        if owners.size > 1:
            return self._joined(view, owners)
        source = self._tensors[owners.item()]
        places = (ids - self._starts[owners.item()]).astype(np.int64)
        if np.array_equal(places.ravel(), np.arange(math.prod(source.shape))):
            return source
        if ids.size < ELEMENTS_PER_SLICE or (cuts := _as_slices(places, source.shape)) is None:
            if len(source.shape) == 1 and len(runs := _long_runs(ids.ravel())) > 1:
                return self.node(
                    "Concat", [View(x, dtype) for x in runs], [ids.size], dtype, axis=0
                )
            flat = self._reshaped(source, (math.prod(source.shape),))
            return self.node("Gather", [flat, places], ids.shape, dtype)
        starts, ends, steps = zip(*((cut.start, cut.stop, cut.step) for cut in cuts), strict=True)
        inputs = source, starts, ends, tuple(range(len(cuts))), steps
        return self.node("Slice", inputs, list(map(len, cuts)), dtype)

    def _joined(self, view: View, owners: np.ndarray) -> Tensor:
        """The same, for elements of several tensors."""
        ids, dtype = view.ids, held(view.dtype)
        if owners.size in owners.shape:  # The tensors lie side by side along one axis.
            axis, cuts = (
                owners.shape.index(owners.size),
                np.flatnonzero(np.diff(owners.ravel())) + 1,
            )
            pieces = np.split(ids, cuts, axis)
            if ids.ndim == 1:  # One Concat can take a piece's runs as well.
                pieces = [run for piece in pieces for run in _long_runs(piece)]
            parts = [self.value(piece, dtype) for piece in pieces]
            return self.node("Concat", parts, ids.shape, dtype, axis=axis)
        distinct, places = np.unique(ids, return_inverse=True)
        joined = self.tensor(View(distinct, dtype))
        return self._gathered(View(self.whole(joined).ids[places].reshape(ids.shape), dtype))


def _long_runs(ids: np.ndarray) -> list[np.ndarray]:
    """Splits `ids` into runs of consecutive numbers, if slicing those beats one gather."""
    cuts = np.flatnonzero(np.diff(ids) != 1) + 1
    return np.split(ids, cuts) if len(cuts) * ELEMENTS_PER_SLICE < ids.size else [ids]


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape


def _as_slices(places: np.ndarray, shape: tuple[int, ...]) -> list[range] | None:
    """The slice along each axis that picks these flat places in this order, if there is one."""
    cuts = []
    for indices in np.unravel_index(places.ravel(), shape):
        step = int(np.gcd.reduce(indices - indices.min())) or 1
        cuts.append(range(int(indices.min()), int(indices.max()) + 1, step))
    if math.prod(map(len, cuts)) != places.size:
        return None
    picked = np.ravel_multi_index(np.ix_(*cuts), shape)
    return cuts if np.array_equal(picked.ravel(), places.ravel()) else None
