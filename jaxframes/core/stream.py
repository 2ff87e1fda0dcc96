"""Transforms of a sequence of values, which need no env."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.core import checks
from jaxframes.core.module import Module, Static, compiled
from jaxframes.core.specs import conform, shapes_of, unbounded_like
from jaxframes.core.transform import Stage
from jaxframes.core.trees import PyTree, as_arrays, leaf_name, nodes

Key = jax.Array | None


class StreamTransform(Module):
    """Maps a sequence of values: in a pipe, in your own loop, or on stored data.

    A subclass gives `init` and `step`, for one env. Where `first` is true, `step` must give
    what `init` would.

    Attributes:
        stochastic: True if it needs `key`. Otherwise it is given None.
        takes_pytrees: By default a pipe applies it to each array of a pytree apart. If True,
            it is given the whole pytree.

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
    takes_pytrees: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        """Starts an episode with the value `x`, and returns `(state, y)`."""

    @abc.abstractmethod
    def step(
        self, state: PyTree, x: PyTree, first: Any = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        """Takes the next value, and returns `(state, y)`."""

    def output_spec(self, spec: PyTree) -> PyTree:
        """The spec of `y`, given that of `x`. By default it is inferred, without bounds."""

        def first_output(x: PyTree) -> PyTree:
            return self.init(x, key=jax.random.key(0) if self.stochastic else None)[1]

        return unbounded_like(jax.eval_shape(first_output, shapes_of(spec)))

    def offline(self, xs: PyTree, first: Any, *, time_axis: int = 0) -> PyTree:
        """What `step` gives along stored data. The first stored step counts as a start.

        Args:
            xs: The values. Every leaf's shape begins with that of `first`.
            first: Where episodes start, with a time axis and any batch axes.
            time_axis: The axis of `first` that is time; 1 for batch-major data.
        """
        xs, first, time_axis = self._check_stored(xs, first, time_axis)
        return _run_offline(self, xs, first, None, Static(time_axis))

    def offline_next(
        self, xs: PyTree, first: Any, next_xs: PyTree, *, time_axis: int = 0
    ) -> PyTree:
        """The output for each transition's successor `next_xs`, also at an episode's end."""
        xs, first, time_axis = self._check_stored(xs, first, time_axis)
        next_xs = as_arrays(next_xs)
        if shapes_of(next_xs) != shapes_of(xs):
            raise ValueError(
                f"next_xs is {shapes_of(next_xs)}, but xs is {shapes_of(xs)}. Pass one successor "
                "for each value, of the same dtype."
            )
        return _run_offline(self, xs, first, next_xs, Static(time_axis))

    def _check_stored(self, xs: PyTree, first: Any, time_axis: int) -> tuple[Any, jax.Array, int]:
        if self.stochastic:
            raise ValueError(f"{self!r} is random, so it cannot run offline. Store its outputs.")
        if any(pooled.statistics is None for pooled in nodes(self, Pooled)):
            raise ValueError(
                f"{self!r} has running statistics, so it cannot run offline. Use "
                "jf.freeze(transform, statistics) first."
            )
        return check_stored(xs, first, time_axis)

    # The rest is how pipes and containers drive a stream. The defaults suit any subclass.

    def _offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        """`offline`, or `offline_next` if `next_xs` is given, on checked input."""
        stream = self._on_pytrees()

        def advance(state: PyTree, inputs: Any) -> tuple[PyTree, PyTree]:
            x, restart, next_x = inputs
            state, y = stream.step(state, x, restart)
            return state, y if next_x is None else stream.step(state, next_x, jnp.asarray(False))[1]

        def run(xs: PyTree, first: jax.Array, next_xs: PyTree) -> PyTree:
            state, _ = stream.init(jax.tree.map(lambda x: x[0], xs))
            return jax.lax.scan(advance, state, (xs, first.at[0].set(True), next_xs))[1]

        for axis in range(first.ndim - 1):
            # Innermost is the first batch axis, which stands before or after time.
            position = axis + (axis >= time_axis)
            run = jax.vmap(run, position, position)
        return run(xs, first, next_xs)

    def _step_with_final(
        self, state: PyTree, x: PyTree, final_x: PyTree, first: jax.Array, key: Key
    ) -> tuple[PyTree, PyTree, PyTree]:
        """`step`, and also the output had the episode gone on to `final_x`."""
        _, final_y = self.step(state, final_x, jnp.asarray(False), key=key)
        return *self.step(state, x, first, key=key), final_y

    def _on_pytrees(self) -> "StreamTransform":
        from jaxframes.core.containers import EachLeaf  # Containers are streams themselves.

        return self if self.takes_pytrees else EachLeaf(self)

    def _on_members(self) -> "StreamTransform":
        """The same, for a value with a leading agent axis."""
        from jaxframes.core.containers import EachMember

        return EachMember(self._on_pytrees())

    def _on_agents(self, grouped: frozenset[Any]) -> tuple["StreamTransform", frozenset[Any]]:
        """The same, for a dict by agent or group. `grouped` names entries with an agent axis."""
        from jaxframes.core.containers import EachAgent

        return EachAgent(self._on_pytrees(), grouped), grouped


class Pooled(Module):
    """A transform with running statistics, which all envs of a batch share."""

    statistics: PyTree = None
    # Set by the pipe: the named axes to sum over, and whether this env's samples count.
    _pool_axes: tuple[Any, ...] = ()
    _counted: Any = True

    def __repr__(self) -> str:
        return super().__repr__() if self.statistics is None else f"frozen {super().__repr__()}"


@compiled
def _run_offline(
    stream: StreamTransform, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: Static
) -> PyTree:
    return stream._offline(xs, first, next_xs, time_axis.value)


def check_stored(xs: PyTree, first: Any, time_axis: int) -> tuple[PyTree, jax.Array, int]:
    xs, first = as_arrays(xs), checks.flags("first", first)
    time_axis = checks.integer("time_axis", time_axis)
    time_axis = checks.axis("time_axis", time_axis, first.ndim, first.shape)
    for path, leaf in jax.tree.leaves_with_path(xs):
        if leaf.shape[: first.ndim] != first.shape:
            raise ValueError(
                f"first has shape {first.shape}, but {leaf_name('xs', path)} has shape "
                f"{leaf.shape}. Pass one flag for each stored value, with its time and batch axes."
            )
    if first.shape[time_axis] == 0:
        raise ValueError(f"first has shape {first.shape}, with no steps. Pass at least one.")
    return xs, first, time_axis


def same_form(x: PyTree, like: PyTree) -> PyTree:
    """`x` in the dtypes of the stream's first value, or an error if it is of another form."""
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
