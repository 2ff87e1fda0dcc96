"""Transforms of a sequence of values, which need no env."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxframes.base import checks
from jaxframes.base.compiled import compiled
from jaxframes.base.keys import key_for_final
from jaxframes.base.meshes import split_as
from jaxframes.base.module import Module, honour_overrides
from jaxframes.base.static import Static
from jaxframes.base.stored import read, require_resolved
from jaxframes.base.trees import Numbers, Path, PyTree, as_arrays, leaf_name, new_containers, select
from jaxframes.base.unroll import scan_unrolled_on_gpu
from jaxframes.core.env import State
from jaxframes.core.specs import conform, shapes_of, unbounded_like
from jaxframes.core.statistics import is_learning, step_counting_final
from jaxframes.core.transform import Key, Stage
from jaxframes.internals.queries import depends_on


class Part(NamedTuple):
    """What one stream does at one place in a value, as far as storing each frame once goes.

    Attributes:
        stream: The stream, or None where an entry is overwritten.
        path: The entry that it acts on.
        ring: If it is a window that can be rebuilt from single frames, its state.
        on_leaf: Given the path from there to one array, returns a stream without memory that does
            the same to that array alone, or None if there is no such stream.
        members: The size of a leading axis that it is mapped over, or 0.
        reach: If it has memory, how many steps back that goes, where this is bounded.
        spec: That of the value which it is given, if it has no memory.
        time_axis: If it lays frames out along an axis, that axis.
    """

    stream: "StreamTransform | None"
    path: Path = ()
    ring: PyTree = None
    on_leaf: "Callable[[Path], StreamTransform | None]" = lambda path: None
    members: int = 0
    reach: int | None = None
    spec: PyTree = None
    time_axis: int | None = None


class StreamTransform(Module, Generic[State]):
    """Maps a sequence of values: in a pipe, in your own loop, or on stored data.

    A subclass gives `init` and `step`, for one env. Where `first` is true, `step` must give
    what `init` would. Subclass `StreamTransform[MyState]` to have a type checker follow the state.

    `step_with_final`, `run_offline` and `storage_parts` follow from those two. A class may give
    faster forms of them, which a subclass loses if it overrides `init` or `step`.

    Attributes:
        stochastic: True if it needs `key`. Otherwise it is given None.
        takes_pytrees: By default a pipe applies it to each array of a pytree apart. If True,
            it is given the whole pytree.
        keep_raw: If True, a pipe puts the observations from before it into `info`, as
            "raw_observation" and "raw_final_observation". `Replay` then stores those, and applies
            this and the later streams to each draw.

    >>> class Difference(jf.StreamTransform):
    ...     def init(self, x, *, key=None):
    ...         return x, jnp.zeros_like(x)
    ...
    ...     def step(self, state, x, first=False, *, key=None):
    ...         return x, x - jnp.where(first, x, state)
    >>> Difference().offline([1, 3, 10, 15], first=[1, 0, 1, 0]).tolist()
    [0, 2, 0, 5]
    """

    stage: Stage = None
    stochastic: bool = False
    draws_each_episode: bool = False
    keep_raw: bool = False
    takes_pytrees: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        honour_overrides(cls, StreamTransform, ("step_with_final", "run_offline", "storage_parts"))

    @abc.abstractmethod
    def init(self, x: PyTree, *, key: Key = None) -> tuple[State, PyTree]:
        """Starts an episode with the value `x`, and returns `(state, y)`."""

    @abc.abstractmethod
    def step(
        self, state: State, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[State, PyTree]:
        """Takes the next value, and returns `(state, y)`."""

    def output_spec(self, spec: PyTree) -> PyTree:
        """The spec of `y`, given that of `x`. By default it is inferred, without bounds."""

        def first_output(x: PyTree) -> PyTree:
            return self.init(x, key=jax.random.key(0) if self.stochastic else None)[1]

        return unbounded_like(jax.eval_shape(first_output, shapes_of(spec)))

    def offline(self, xs: PyTree, first: Numbers, *, time_axis: int = 0) -> PyTree:
        """What `step` gives along stored data. The first stored step counts as a start.

        Args:
            xs: The values. Every leaf's shape begins with that of `first`.
            first: Where episodes start, with a time axis and any batch axes.
            time_axis: The axis of `first` that is time; 1 for batch-major data.

        Returns:
            The outputs, whose leaves begin with the shape of `first`.

        Raises:
            ValueError: If the transform is random or is still learning.
        """
        return self._on_stored(first, time_axis, xs)

    def offline_next(
        self, xs: PyTree, first: Numbers, next_xs: PyTree, *, time_axis: int = 0
    ) -> PyTree:
        """The output for each transition's successor, also at an episode's end.

        Args:
            xs: The values, as for `offline`.
            first: Where episodes start.
            next_xs: The successor of each value.
            time_axis: The axis of `first` that is time.

        Returns:
            The outputs, whose leaves begin with the shape of `first`.
        """
        return self._on_stored(first, time_axis, xs, as_arrays(read("next_xs", next_xs)))

    def _on_stored(self, first: Numbers, time_axis: int, xs: PyTree, *next_xs: PyTree) -> PyTree:
        if self.stochastic:
            raise ValueError(f"{self!r} is random, so it cannot run offline. Store its outputs.")
        if is_learning(self):
            raise ValueError(
                f"{self!r} has running statistics, so it cannot run offline. Use "
                "jf.freeze(transform, statistics) first."
            )
        xs, flags, time_axis = check_stored(xs, first, time_axis)
        if next_xs and shapes_of(*next_xs) != shapes_of(xs):
            raise ValueError(
                f"next_xs is {shapes_of(*next_xs)}, but xs is {shapes_of(xs)}. Pass one successor "
                "for each value, of the same dtype."
            )
        return _offline(self, flags, Static(time_axis), xs, *next_xs)

    def step_with_final(
        self, state: State, x: PyTree, final_x: PyTree, first: jax.Array, key: Key
    ) -> tuple[State, PyTree, PyTree]:
        """`step`, and also the output had the episode gone on to `final_x`."""
        if is_learning(self):
            return step_counting_final(self, state, x, final_x, first, key)
        _, final_y = self.step(
            new_containers(state), final_x, jnp.asarray(False), key=key_for_final(key)
        )
        state, y = self.step(state, x, first, key=key)
        return state, y, final_y if key is None else select(first, final_y, y)

    def run_offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        """`offline`, or `offline_next` if `next_xs` is given, on checked input."""

        def advance(state: PyTree, inputs: Any) -> tuple[PyTree, PyTree]:
            x, restart, next_x = inputs
            state, y = self.step(state, x, restart)
            if next_x is not None:
                _, y = self.step(new_containers(state), next_x, jnp.asarray(False))
            return state, y

        def run(xs: PyTree, first: jax.Array, next_xs: PyTree) -> PyTree:
            state, _ = self.init(jax.tree.map(lambda x: x[0], xs))
            inputs = xs, first.at[0].set(True), next_xs
            return scan_unrolled_on_gpu(advance, state, inputs, most=8)[1]

        for axis in range(first.ndim - 1):
            # Innermost is the first batch axis, which stands before or after time.
            position = axis + (axis >= time_axis)
            run = jax.vmap(run, position, position)
        return run(xs, first, next_xs)

    def storage_parts(self, state: State, spec: PyTree) -> Iterator[Part]:
        """Tells compact rollouts and replay what this does to values of `spec`, in order."""

        def output(first: jax.Array, x: PyTree) -> PyTree:
            return self.step(state, x, first)[1]

        def on_leaf(path: Path) -> StreamTransform | None:
            if path or self.stochastic or self.stage or jax.tree.leaves(state):
                return None
            if depends_on(output, np.False_, shapes_of(spec)):
                return None
            with jax.ensure_compile_time_eval():  # Draws go through `init`, so it must agree.
                x = jax.tree.map(lambda leaf: leaf.sample(jax.random.key(0)), spec)
                ys = self.init(x)[1], output(jnp.asarray(False), x)
            return self if checks.is_traced(ys) or _alike(*ys) else None

        yield Part(self, on_leaf=on_leaf)


def _alike(a: PyTree, b: PyTree) -> bool:
    ours, theirs = ([np.asarray(x, float) for x in jax.tree.leaves(tree)] for tree in (a, b))
    return all(np.allclose(x, y, equal_nan=True) for x, y in zip(ours, theirs, strict=True))


def reach_of(stream: StreamTransform, spec: PyTree) -> int | None:
    """How many earlier inputs an output can depend on, or None if that has no known bound."""
    if stream.stochastic:
        return None
    state = jax.eval_shape(lambda x: stream.init(x)[0], shapes_of(spec))
    reaches: dict[Path, int] = {(): 0}  # By entry, since those side by side do not add up.
    for part in stream.storage_parts(state, spec):
        if part.stream and part.reach is None and part.on_leaf(()) is None:
            return None
        source = part.path if part.stream else ()  # An overwritten entry may come from any other.
        reaches[part.path] = (part.reach or 0) + max(
            reach for at, reach in reaches.items() if at[: len(source)] == source[: len(at)]
        )
    return max(reaches.values())


@compiled
def _offline(
    stream: StreamTransform, first: jax.Array, time_axis: Static, *values: PyTree
) -> PyTree:
    def run(xs: PyTree, next_xs: PyTree = None) -> PyTree:
        def offline(xs: PyTree, first: jax.Array, next_xs: PyTree) -> PyTree:
            return stream.run_offline(xs, first, next_xs, time_axis.value)

        return split_as(first, offline, xs, first, next_xs)

    return run(*values) if stream.takes_pytrees else jax.tree.map(run, *values)


def check_stored(xs: PyTree, first: Numbers, time_axis: int) -> tuple[PyTree, jax.Array, int]:
    xs, first = read("xs", xs), checks.flags("first", read("first", first))
    time_axis = checks.integer("time_axis", time_axis)
    time_axis = checks.axis("time_axis", time_axis, first.ndim, first.shape)
    require_leading("xs", xs, "first", first.shape)
    if first.shape[time_axis] == 0:
        raise ValueError(f"first has shape {first.shape}, with no steps. Pass at least one.")
    require_resolved("xs", xs, first.ndim, time_axis)
    return as_arrays(xs), first, time_axis


def require_leading(name: str, xs: PyTree, flags: str, lead: tuple[int, ...]) -> None:
    for path, x in jax.tree.leaves_with_path(xs):
        if x.shape[: len(lead)] != lead:
            raise ValueError(
                f"{flags} has shape {lead}, but {leaf_name(name, path)} has shape {x.shape}. Pass "
                "one flag for each stored value, with its time and batch axes."
            )


def same_form(x: PyTree, like: PyTree) -> PyTree:
    """Returns `x` in the dtypes of the stream's first value, or raises if it has another form."""
    for (path, old), new in zip(jax.tree.leaves_with_path(like), jax.tree.leaves(x), strict=False):
        narrows = (
            checks.is_traced(new)
            and not jax.typeof(new).weak_type
            and not jnp.issubdtype(old.dtype, jnp.inexact)
            and not np.can_cast(new.dtype, old.dtype)
        )
        if narrows:
            raise ValueError(
                f"{leaf_name('x', path)} has dtype {new.dtype}, but the first value had "
                f"{old.dtype}. Cast it, or call init with the new dtype."
            )
    return conform("x", x, like)


def require_key(stream: StreamTransform, key: Key) -> jax.Array:
    if key is None:
        raise ValueError(f"key=None, but {stream!r} is random. Pass key=jax.random.key(seed).")
    return checks.key(key)
