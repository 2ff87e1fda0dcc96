"""Stream transforms made of others: in sequence, on one entry, and side by side."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxframes.base.trees import (
    Entry,
    Path,
    PyTree,
    as_arrays,
    as_path,
    by_path,
    get_entry,
    new_buffers,
    new_containers,
    set_entry,
)
from jaxframes.core.stream import Part, StreamTransform, require_key
from jaxframes.core.transform import Key, Pair

# Runs one stream: `(stream, key, state, *values) -> (state, *outputs)`.
Run = Callable[..., tuple[PyTree, ...]]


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

    @abc.abstractmethod
    def _each(self, run: Run, key: Key, state: PyTree, *values: PyTree) -> PyTree:
        """Takes `values` through the parts. At a start, `state` is None."""

    def init(self, x: PyTree, *, key: Key = None) -> Pair:
        state, y = self._each(lambda one, key, _, x: one.init(x, key=key), key, None, as_arrays(x))
        return new_buffers(state), y

    def step(self, state: PyTree, x: PyTree, first: ArrayLike = False, *, key: Key = None) -> Pair:
        x = as_arrays(x)
        state, y = self._each(lambda one, key, *xs: one.step(*xs, first, key=key), key, state, x)
        return new_buffers(state), y

    def step_with_final(
        self, state: PyTree, x: PyTree, final_x: PyTree, first: jax.Array, key: Key
    ) -> tuple[PyTree, PyTree, PyTree]:
        inputs = state, x, final_x
        return self._each(lambda one, key, *xs: one.step_with_final(*xs, first, key), key, *inputs)

    def run_offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        def run(one: StreamTransform, _: Key, state: None, x: PyTree, *next_x: PyTree) -> PyTree:
            # The next part needs this one's outputs for both.
            return state, *(one.run_offline(x, first, y, time_axis) for y in (None, *next_x))

        return self._each(run, None, None, xs, *[next_xs] * (next_xs is not None))[-1]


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
                    f"transforms holds {transform!r:.80}, which is not a StreamTransform. Pass "
                    "instances such as FrameStack(4); other transforms go straight in the pipe."
                )
        self.transforms = transforms
        self._inherit(transforms)

    def _each(self, run: Run, key: Key, state: PyTree, *values: PyTree) -> PyTree:
        parts = list(map(on_pytrees, self.transforms))
        states = [None] * len(parts) if state is None else list(state)
        for i, (part, part_key) in enumerate(zip(parts, self._keys(parts, key), strict=True)):
            states[i], *outputs = run(part, part_key, *new_containers((states[i], *values)))
            values = tuple(outputs)
        return tuple(states), *values

    def output_spec(self, spec: PyTree) -> PyTree:
        for transform in self.transforms:
            spec = on_pytrees(transform).output_spec(spec)
        return spec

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

    def __init__(self, entry: Entry, *transforms: StreamTransform, out: Any = None) -> None:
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

    def _each(self, run: Run, key: Key, state: PyTree, *values: PyTree) -> PyTree:
        entries = (get_entry(x, self._source) for x in values)
        state, *outputs = run(Chain(*self.transforms), key, state, *entries)
        return state, *(set_entry(x, self._target, y) for x, y in zip(values, outputs, strict=True))

    def output_spec(self, spec: PyTree) -> PyTree:
        made = Chain(*self.transforms).output_spec(get_entry(spec, self._source))
        return set_entry(spec, self._target, made)

    def storage_parts(self, state: PyTree, spec: PyTree) -> Iterator[Part]:
        if self._target != self._source:
            yield Part(None, self._target)
        parts = Chain(*self.transforms).storage_parts(state, get_entry(spec, self._source))
        yield from _below(self._target, parts)


class EachLeaf(Container):
    """Runs one stream on each leaf of a value, each with its own state and key."""

    def __init__(self, transform: StreamTransform) -> None:
        self.transform = transform
        self._inherit([transform])

    def _split(self, x: PyTree) -> tuple[Any, list[StreamTransform]]:
        """The tree structure whose leaves are the parts of `x`, and the stream for each."""
        structure = jax.tree.structure(x)
        return structure, [self.transform] * structure.num_leaves

    def _each(self, run: Run, key: Key, state: PyTree, *values: PyTree) -> PyTree:
        structure, parts = self._split(values[0])
        states = [None] * len(parts) if state is None else structure.flatten_up_to(state)
        columns = self._keys(parts, key), states, *map(structure.flatten_up_to, values)
        return tuple(map(structure.unflatten, zip(*map(run, parts, *columns), strict=True)))

    def output_spec(self, spec: PyTree) -> PyTree:
        structure, parts = self._split(spec)
        pairs = zip(parts, structure.flatten_up_to(spec), strict=True)
        return structure.unflatten([part.output_spec(entry) for part, entry in pairs])

    def storage_parts(self, state: PyTree, spec: PyTree) -> Iterator[Part]:
        structure, parts = self._split(spec)
        places = by_path(structure.unflatten(range(len(parts))))
        columns = places, parts, structure.flatten_up_to(state), structure.flatten_up_to(spec)
        for place, part, own, entry in zip(*columns, strict=True):
            yield from _below(place, part.storage_parts(own, entry))

    def __repr__(self) -> str:
        return repr(self.transform)


def on_pytrees(stream: StreamTransform) -> StreamTransform:
    return stream if stream.takes_pytrees else EachLeaf(stream)


def _below(path: Path, parts: Iterator[Part]) -> Iterator[Part]:
    return (part._replace(path=path + part.path) for part in parts)
