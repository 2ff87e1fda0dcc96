"""Stream transforms made of others: in sequence, on one entry, and side by side."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxframes.core.specs import member_specs, stacked_specs
from jaxframes.core.stream import Key, StreamTransform, require_key
from jaxframes.core.trees import PyTree, as_arrays, as_path, get_entry, set_entry


class Container(StreamTransform):
    """Holds streams, and is as random and as late in the order as they are."""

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
        parts = [transform._on_pytrees() for transform in self.transforms]
        return list(zip(parts, self._keys(parts, key), strict=True))

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        states = []
        for part, part_key in self._parts(key):
            state, x = part.init(x, key=part_key)
            states.append(state)
        return tuple(states), x

    def step(
        self, state: PyTree, x: PyTree, first: Any = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        states = list(state)
        for i, (part, part_key) in enumerate(self._parts(key)):
            states[i], x = part.step(state[i], x, first, key=part_key)
        return tuple(states), x

    def output_spec(self, spec: PyTree) -> PyTree:
        for transform in self.transforms:
            spec = transform._on_pytrees().output_spec(spec)
        return spec

    def _step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        states = list(state)
        for i, (part, part_key) in enumerate(self._parts(key)):
            states[i], x, final_x = part._step_with_final(state[i], x, final_x, first, part_key)
        return tuple(states), x, final_x

    def _offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        for part in self.transforms:
            if next_xs is not None:
                next_xs = part._offline(xs, first, next_xs, time_axis)
            xs = part._offline(xs, first, None, time_axis)
        return xs if next_xs is None else next_xs

    def _on_members(self) -> "Chain":
        return Chain(*(transform._on_members() for transform in self.transforms))

    def _on_agents(self, grouped: frozenset[Any]) -> tuple[StreamTransform, frozenset[Any]]:
        parts = []
        for transform in self.transforms:
            part, grouped = transform._on_agents(grouped)
            parts.append(part)
        return Chain(*parts), grouped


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

    def _step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        state, y, final_y = self._chain._step_with_final(
            state, self._read(x), self._read(final_x), first, key
        )
        return state, set_entry(x, self._target, y), set_entry(final_x, self._target, final_y)

    def _offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        ys = self._chain._offline(self._read(xs), first, self._read(next_xs), time_axis)
        return set_entry(xs if next_xs is None else next_xs, self._target, ys)

    def _on_members(self) -> "OnEntry":
        return self._replace(transforms=self._chain._on_members().transforms)

    def _on_agents(self, grouped: frozenset[Any]) -> tuple[StreamTransform, frozenset[Any]]:
        if self._source[0] in grouped:
            return self._on_members(), grouped | {self._target[0]}
        return self, grouped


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

    def _step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        return self._map(
            lambda part, key, x, final, state: part._step_with_final(state, x, final, first, key),
            key,
            x,
            final_x,
            state,
        )

    def __repr__(self) -> str:
        return repr(self.transform)


class EachAgent(EachLeaf):
    """Takes each agent's or group's entry as one part."""

    def __init__(self, transform: StreamTransform, grouped: frozenset[Any]) -> None:
        super().__init__(transform)
        self.grouped = grouped

    def _split(self, x: PyTree) -> tuple[Any, list[StreamTransform]]:
        if not isinstance(x, dict):  # A team's one reward.
            return jax.tree.structure(0), [self.transform]
        entries, structure = jax.tree.flatten_with_path(x, is_leaf=lambda node: node is not x)
        return structure, [
            self.transform._on_members() if path[0].key in self.grouped else self.transform
            for path, _ in entries
        ]


class EachMember(EachLeaf):
    """Treats a group's leading axis as a batch axis."""

    def _map(self, fn: Callable[..., Any], key: Key, x: PyTree, *others: PyTree) -> Any:
        size = jax.tree.leaves(x)[0].shape[0]
        keys = jax.random.split(require_key(self, key), size) if self.stochastic else None
        return jax.vmap(lambda *args: fn(self.transform, *args))(keys, x, *others)

    def output_spec(self, spec: PyTree) -> PyTree:
        return stacked_specs([self.transform.output_spec(one) for one in member_specs(spec)])
