"""Stream transforms made of others: in sequence, on one entry, and side by side."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxframes.base.trees import (
    Path,
    PyTree,
    as_arrays,
    as_path,
    entry_path,
    get_entry,
    new_buffers,
    set_entry,
)
from jaxframes.core.stream import Part, StreamTransform, offline_outputs, require_key
from jaxframes.core.transform import Key


class Container(StreamTransform):
    """Holds streams. It is stochastic if any is, and takes the stage of any that has one."""

    takes_pytrees = True

    def _inherit(self, parts: Sequence[StreamTransform]) -> None:
        self.stochastic = any(part.stochastic for part in parts)
        self.draws_each_episode = any(part.draws_each_episode for part in parts)
        self.stage = next((part.stage for part in parts if part.stage), None)

    def _keys(self, parts: Sequence[StreamTransform], key: Key) -> list[Key]:
        """A key for each random part. A lone one gets `key` itself."""
        needed = sum(part.stochastic for part in parts)
        keys = iter(jax.random.split(require_key(self, key), needed) if needed > 1 else [key])
        return [next(keys) if part.stochastic else None for part in parts]


class Chain(Container):
    """Stream transforms in sequence, left to right.

    Args:
        *transforms: The streams. With none, values pass unchanged.

    Raises:
        TypeError: If one is not a stream transform.

    >>> chain = jf.Chain(jf.Clip(0, 5), jf.FrameStack(2))
    >>> chain.offline([1, 9], first=[1, 0]).tolist()
    [[1, 1], [1, 5]]
    """

    def __init__(self, *transforms: StreamTransform) -> None:
        for transform in transforms:
            if not isinstance(transform, StreamTransform):
                raise TypeError(
                    f"transforms holds {transform!r}, which is not a StreamTransform. Pass "
                    "instances such as FrameStack(4); other transforms go straight in the pipe."
                )
        self.transforms = transforms
        self._inherit(transforms)

    def _parts(self, key: Key = None) -> list[tuple[StreamTransform, Key]]:
        parts = [on_pytrees(transform) for transform in self.transforms]
        return list(zip(parts, self._keys(parts, key), strict=True))

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        states = []
        for part, part_key in self._parts(key):
            state, x = part.init(x, key=part_key)
            states.append(state)
        return new_buffers(tuple(states)), x

    def step(
        self, state: PyTree, x: PyTree, first: Any = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        states = list(state)
        for i, (part, part_key) in enumerate(self._parts(key)):
            states[i], x = part.step(state[i], x, first, key=part_key)
        return new_buffers(tuple(states)), x

    def output_spec(self, spec: PyTree) -> PyTree:
        for transform in self.transforms:
            spec = on_pytrees(transform).output_spec(spec)
        return spec

    def step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        states = list(state)
        for i, (part, part_key) in enumerate(self._parts(key)):
            states[i], x, final_x = part.step_with_final(state[i], x, final_x, first, part_key)
        return tuple(states), x, final_x

    def run_offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        for part in self.transforms:
            if next_xs is not None:
                next_xs = offline_outputs(part, xs, first, next_xs, time_axis)
            xs = offline_outputs(part, xs, first, None, time_axis)
        return xs if next_xs is None else next_xs

    def storage_parts(self, state: PyTree, spec: PyTree) -> Iterator[Part]:
        for part, own in zip(map(on_pytrees, self.transforms), state, strict=True):
            yield from part.storage_parts(own, spec)
            spec = part.output_spec(spec)


class OnEntry(Container):
    """Applies stream transforms to one entry of a structured value.

    Args:
        entry: Its name, or a tuple of names for a nested entry.
        *transforms: Applied left to right.
        out: Write the result to this entry, and keep the original. A single name stands
            beside `entry`; a tuple is a path from the top.

    >>> history = jf.OnEntry("speed", jf.FrameStack(2), out="speeds")
    >>> _, y = history.init({"speed": 3.0, "goal": 1.0})
    >>> sorted(y), y["speeds"].tolist()
    (['goal', 'speed', 'speeds'], [3.0, 3.0])
    """

    def __init__(self, entry: Any, *transforms: StreamTransform, out: Any = None) -> None:
        self.entry, self.transforms, self.out = entry, Chain(*transforms).transforms, out
        self._source = self._target = as_path("entry", entry)
        if out is not None:
            parent = () if isinstance(out, tuple | list) else self._source[:-1]
            self._target = parent + as_path("out", out)
        self._inherit(transforms)

    @property
    def paths(self) -> tuple[Path, Path]:
        """The entry that it reads, and the one that it writes."""
        return self._source, self._target

    @property
    def _chain(self) -> Chain:
        return Chain(*self.transforms)

    def _read(self, tree: PyTree) -> PyTree:
        return None if tree is None else get_entry(tree, self._source)

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        state, y = self._chain.init(self._read(x), key=key)
        return state, set_entry(as_arrays(x), self._target, y)

    def step(
        self, state: PyTree, x: PyTree, first: Any = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        state, y = self._chain.step(state, self._read(x), first, key=key)
        return state, set_entry(as_arrays(x), self._target, y)

    def output_spec(self, spec: PyTree) -> PyTree:
        return set_entry(spec, self._target, self._chain.output_spec(self._read(spec)))

    def step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        state, y, final_y = self._chain.step_with_final(
            state, self._read(x), self._read(final_x), first, key
        )
        return state, set_entry(x, self._target, y), set_entry(final_x, self._target, final_y)

    def run_offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        ys = self._chain.run_offline(self._read(xs), first, self._read(next_xs), time_axis)
        return set_entry(xs if next_xs is None else next_xs, self._target, ys)

    def storage_parts(self, state: PyTree, spec: PyTree) -> Iterator[Part]:
        if self._target != self._source:
            yield Part(None, self._target)
        yield from _below(self._target, self._chain.storage_parts(state, self._read(spec)))


class EachLeaf(Container):
    """Runs one stream on each leaf of a value, each with its own state and key."""

    def __init__(self, transform: StreamTransform) -> None:
        self.transform = transform
        self._inherit([transform])

    def _split(self, x: PyTree) -> tuple[Any, list[StreamTransform]]:
        """The tree structure whose leaves are the parts of `x`, and the stream for each."""
        structure = jax.tree.structure(x)
        return structure, [self.transform] * structure.num_leaves

    def _map(self, fn: Callable[..., Any], key: Key, x: PyTree, *others: PyTree) -> Any:
        structure, parts = self._split(x)
        columns = [structure.flatten_up_to(tree) for tree in (x, *others)]
        results = map(fn, parts, self._keys(parts, key), *columns)
        return tuple(structure.unflatten(column) for column in zip(*results, strict=True))

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        return self._map(lambda part, key, x: part.init(x, key=key), key, as_arrays(x))

    def step(
        self, state: PyTree, x: PyTree, first: Any = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        return self._map(
            lambda part, key, x, state: part.step(state, x, first, key=key),
            key,
            as_arrays(x),
            state,
        )

    def output_spec(self, spec: PyTree) -> PyTree:
        structure, parts = self._split(spec)
        pairs = zip(parts, structure.flatten_up_to(spec), strict=True)
        return structure.unflatten([part.output_spec(entry) for part, entry in pairs])

    def step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        return self._map(
            lambda part, key, x, final, state: part.step_with_final(state, x, final, first, key),
            key,
            x,
            final_x,
            state,
        )

    def run_offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        structure, parts = self._split(xs)
        nexts = [None] * len(parts) if next_xs is None else structure.flatten_up_to(next_xs)
        columns = zip(parts, structure.flatten_up_to(xs), nexts, strict=True)
        return structure.unflatten(
            part.run_offline(x, first, next_x, time_axis) for part, x, next_x in columns
        )

    def storage_parts(self, state: PyTree, spec: PyTree) -> Iterator[Part]:
        structure, parts = self._split(spec)
        places = jax.tree.leaves_with_path(structure.unflatten(range(len(parts))))
        columns = places, parts, structure.flatten_up_to(state), structure.flatten_up_to(spec)
        for (keys, _), part, own, entry in zip(*columns, strict=True):
            yield from _below(entry_path(keys), part.storage_parts(own, entry))

    def __repr__(self) -> str:
        return repr(self.transform)


def on_pytrees(stream: StreamTransform) -> StreamTransform:
    return stream if stream.takes_pytrees else EachLeaf(stream)


def _below(path: Path, parts: Iterator[Part]) -> Iterator[Part]:
    return (part._replace(path=path + part.path) for part in parts)
