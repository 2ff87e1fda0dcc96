"""Running statistics, which all envs of a batch share."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

from jaxframes.base.configs import plain
from jaxframes.base.keys import key_for_final
from jaxframes.base.module import Module
from jaxframes.base.reductions import over_axes
from jaxframes.base.trees import (
    PyTree,
    Tree,
    align,
    as_arrays,
    map_nodes,
    new_buffers,
    new_containers,
    nodes,
    select,
)
from jaxframes.core.specs import describe


class Shared(NamedTuple):
    """Marks a part of a layer's state that has no env axis. In a stored state it is empty."""

    value: PyTree = None


def take_shared(tree: PyTree) -> tuple[PyTree, tuple[PyTree, ...]]:
    """Returns `tree` with each `Shared` emptied, and what they held."""
    values = tuple(node.value for node in nodes(tree, Shared))
    return map_nodes(lambda _: Shared(), tree, Shared), values


def put_shared(tree: Tree, values: tuple[PyTree, ...]) -> Tree:
    remaining = iter(values)
    return map_nodes(lambda _: Shared(next(remaining)), tree, Shared)


class Pool(NamedTuple):
    """Reduces values `[n, ...]`, one for each sample, over the real samples of the whole batch."""

    real: jax.Array
    axis_names: tuple[Any, ...]

    def sum(self, values: jax.Array) -> jax.Array:
        """Their sum, which is 0 if no sample is real."""
        return over_axes(jnp.sum, self._or(values, 0), self.axis_names)

    def max(self, values: jax.Array) -> jax.Array:
        """Their maximum as a float, which is -inf if no sample is real."""
        values = values if jnp.issubdtype(values.dtype, jnp.floating) else values.astype(float)
        return over_axes(jnp.max, self._or(values, -jnp.inf), self.axis_names)

    def where(self, kept: jax.Array) -> "Pool":
        """The pool of only the samples where `kept`, of shape `[n]`, is true."""
        return self._replace(real=self.real & kept)

    def _or(self, values: jax.Array, otherwise: float) -> jax.Array:
        return jnp.where(align(self.real, values), values, otherwise)


class Pooled(Module):
    """Mixed into a transform, gives it running statistics that pool the batch and can be frozen.

    A subclass gives `empty`, `update` and `apply`, each for one array. The transform calls the
    other three methods on pytrees, and keeps what they return in its state. For observations,
    `Normalizer` does that. No reset clears the statistics, and a group's members share them.

    Attributes:
        statistics: Those that `freeze` gave it, or None while it learns.
        keep_raw: Whether `info` also has the values from before it, for `Replay` to store.
    """

    stage: Any = "statistics"
    statistics: PyTree = None
    keep_raw: bool = False
    _saved: PyTree = None  # What it starts from, in place of empty statistics.
    # Set by the pipe: the named axes of the batch, and whether this env's samples count.
    _pool_axes: tuple[Any, ...] = ()
    _counted: Any = True
    # The entries whose leading axis holds several samples; True for the whole value.
    _grouped: frozenset[Any] | bool = False

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> PyTree:
        """The statistics of no samples, for an array of this shape and dtype."""

    @abc.abstractmethod
    def update(self, statistics: PyTree, samples: jax.Array, pool: Pool) -> PyTree:
        """The statistics with this step's `samples`, `[n, ...]`. Reduce them only with `pool`."""

    @abc.abstractmethod
    def apply(self, statistics: PyTree, x: jax.Array) -> jax.Array:
        """The output for `x`."""

    def start_statistics(self, x: PyTree) -> Shared:
        """The first state, for values shaped like `x`."""
        empty = as_arrays(self._map(lambda lead, a: self.empty(a.shape[lead:], a.dtype), x))
        given = self._saved if self.statistics is None else self.statistics
        if given is None:
            return Shared(new_buffers(empty))
        fitted = self.fitted_statistics(given := as_arrays(given), empty)
        if jax.tree.map(jnp.shape, fitted) != jax.tree.map(jnp.shape, empty):
            raise ValueError(
                f"statistics are {describe(given)}, but {self!r} is given {describe(x)}. "
                "Pass the statistics of the same transforms."
            )
        return Shared(new_buffers(fitted if self.statistics is None else given))

    def fitted_statistics(self, given: PyTree, empty: PyTree) -> PyTree:
        """`given` in the shapes of `empty`, for a subclass whose statistics can broadcast."""
        return given

    def add_samples(self, state: Shared, values: Sequence[PyTree], real: Sequence[Any]) -> Shared:
        """The state after each of `values` whose flag in `real` is true. Frozen, it is kept."""
        if self.statistics is not None:
            return state
        counted = jnp.stack(real) & self._counted

        def update(lead: int, x: jax.Array, old: PyTree, *more: jax.Array) -> PyTree:
            samples = jax.lax.stop_gradient(jnp.stack([x, *more]).reshape(-1, *x.shape[lead:]))
            # Not `jnp.repeat`, which jax 0.9 refuses under an explicit mesh.
            flags = jnp.broadcast_to(counted[:, None], (len(counted), len(samples) // len(counted)))
            pool = Pool(flags.ravel(), self._pool_axes)
            return self.update(new_containers(old), samples, pool)

        return Shared(self._map(update, values[0], state.value, *values[1:]))

    def apply_statistics(self, state: Shared, x: PyTree) -> PyTree:
        """`apply` for each array of `x`."""

        def apply(lead: int, x: jax.Array, statistics: PyTree) -> jax.Array:
            return (jax.vmap(self.apply, (None, 0)) if lead else self.apply)(statistics, x)

        known = state.value if self.statistics is None else as_arrays(self.statistics)
        return self._map(apply, x, known)

    def frozen(self, statistics: PyTree) -> Self:
        """A copy that applies `statistics`. Override it to accept them in other forms."""
        return self._replace(statistics=statistics)

    def counting_where(self, flag: ArrayLike) -> Self:
        """A copy that also leaves this env's samples out unless `flag` is true."""
        return self._replace(_counted=self._counted & flag)

    def _map(self, fn: Callable[..., Any], x: PyTree, *others: PyTree) -> PyTree:
        """Maps `fn(number of leading sample axes, leaf, ...)` over the arrays of `x`."""

        def call(path: KeyPath, *leaves: Any) -> Any:
            if isinstance(self._grouped, bool):
                return fn(int(self._grouped), *leaves)
            return fn(int(bool(path) and getattr(path[0], "key", None) in self._grouped), *leaves)

        return jax.tree.map_with_path(call, x, *others)

    def _going_on_from(self, statistics: PyTree) -> Self:
        return self._replace(_saved=self.frozen(statistics).statistics)

    def _as_call(self) -> str:
        return super()._as_call() if self.statistics is None else f"frozen {super()._as_call()}"


def pooling(tree: Tree, axis_names: tuple[Any, ...], counted: ArrayLike) -> Tree:
    """Tells each `Pooled` in `tree` its batch, and whether this env's samples count."""
    return map_nodes(lambda x: x._replace(_pool_axes=axis_names, _counted=counted), tree, Pooled)


def with_sample_axes(pooled: Pooled, entries: frozenset[Any] | bool) -> Any:
    """`pooled`, for a value whose `entries` (True for all of it) hold a sample at each index."""
    return pooled._replace(_grouped=entries)


def with_statistics(tree: Tree, statistics: PyTree, *, learning: bool = False) -> Tree:
    """`tree` with its `Pooled` nodes frozen to these, in order, or going on from them."""
    entries = iter(one_for_each(statistics, len(nodes(tree, Pooled))))
    hook = "_going_on_from" if learning else "frozen"
    return map_nodes(lambda pooled: getattr(pooled, hook)(next(entries)), tree, Pooled)


def one_for_each(statistics: PyTree, needed: int) -> tuple[PyTree, ...]:
    """What a user gave as `statistics`, as a tuple with an entry for each of `needed`."""
    statistics = plain(statistics)
    entries = tuple(statistics) if type(statistics) in (tuple, list) else (statistics,)
    if needed == 1 and len(entries) > 1:  # One entry that is itself a tuple.
        entries = (statistics,)
    if len(entries) != needed:
        raise ValueError(
            f"statistics has {len(entries)} entries, and there are {needed} normalizers. Pass what "
            "get_statistics gave, with one entry for each."
        )
    return entries


def is_learning(tree: PyTree) -> bool:
    """Whether `tree` holds running statistics that are not frozen."""
    return any(pooled.statistics is None for pooled in nodes(tree, Pooled))


def has_own_statistics(transform: Any) -> bool:
    """Whether a transform, or one within it, keeps running statistics that are not `Pooled`."""
    is_own = getattr(transform, "stage", None) == "statistics" and not nodes(transform, Pooled)
    return is_own or any(map(has_own_statistics, getattr(transform, "transforms", ())))


def refuse_own_statistics(transforms: Sequence[Any], consequence: str) -> None:
    for transform in filter(has_own_statistics, transforms):
        raise ValueError(
            f"{transform!r} has stage='statistics', but keeps them in its own state, where "
            f"{consequence}. Make it a subclass of jf.Normalizer or jf.Pooled."
        )


def step_counting_final(
    stream: Any, state: PyTree, x: PyTree, final_x: PyTree, first: jax.Array, key: Any
) -> tuple[PyTree, PyTree, PyTree]:
    """`step_with_final` from `step` alone. Each real value counts once, before either output."""

    final_key = key_for_final(key)

    def step_final(state: PyTree, counted: ArrayLike) -> tuple[PyTree, PyTree]:
        counting = map_nodes(lambda x: x.counting_where(counted), stream, Pooled)
        return counting.step(*new_containers((state, final_x)), jnp.asarray(False), key=final_key)

    def with_statistics_of(other: PyTree) -> PyTree:
        return put_shared(state, take_shared(other)[1])

    new, y = stream.step(with_statistics_of(step_final(state, first)[0]), x, first, key=key)
    final_y = step_final(with_statistics_of(new), False)[1]
    return new, y, final_y if key is None else select(first, final_y, y)
