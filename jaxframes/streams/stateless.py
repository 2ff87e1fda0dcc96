"""Transforms of each value by itself."""

import abc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxframes.base import checks
from jaxframes.base.precision import as_float, float_parts, is_wide_integer
from jaxframes.base.trees import (
    Entries,
    Numbers,
    PyTree,
    as_arrays,
    as_paths,
    get_entry,
    new_containers,
)
from jaxframes.core.specs import (
    Box,
    Spec,
    declared_or_inferred,
    numpy_for,
    rearranged,
    shapes_of,
    unbounded_like,
    with_bounds,
)
from jaxframes.core.stream import Part, StreamTransform
from jaxframes.core.transform import Key


class Stateless(StreamTransform[None]):
    """A function of one value, so episode boundaries do not matter. It can also be called."""

    takes_pytrees = True
    leafwise = True

    @abc.abstractmethod
    def _apply(self, x: Any) -> Any: ...

    def _spec(self, spec: Any) -> Any:
        return unbounded_like(jax.eval_shape(lambda x: as_arrays(self._apply(x)), shapes_of(spec)))

    def __call__(self, x: PyTree) -> PyTree:
        return (
            jax.tree.map(self._apply, as_arrays(x)) if self.leafwise else self._apply(as_arrays(x))
        )

    def init(self, x: PyTree, *, key: Key = None) -> tuple[None, PyTree]:
        return None, self(x)

    def step(
        self, state: None, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[None, PyTree]:
        return None, self(x)

    def output_spec(self, spec: PyTree) -> PyTree:
        return jax.tree.map(self._spec, spec) if self.leafwise else self._spec(spec)

    def run_offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        apply = self.__call__
        for _ in range(first.ndim):
            apply = jax.vmap(apply)
        return apply(xs if next_xs is None else next_xs)

    def storage_parts(self, state: None, spec: PyTree) -> Iterator[Part]:
        yield Part(
            self, on_leaf=lambda path: self if self.leafwise or not path else None, spec=spec
        )


class Map(Stateless):
    """Applies a function to each array. Shapes and dtypes are inferred; bounds are not.

    Args:
        fn: A pure function of one env's array.
        leafwise: If False, `fn` is given the whole pytree.
        spec: The spec of what `fn` returns, if its bounds matter.

    >>> jf.Map(lambda x: x[::2])([1, 2, 3]).tolist()
    [1, 3]
    """

    def __init__(
        self, fn: Callable[[Any], Any], *, leafwise: bool = True, spec: PyTree = None
    ) -> None:
        self.fn = checks.function("fn", fn)
        self.leafwise = checks.flag("leafwise", leafwise)
        self.spec = spec

    def _apply(self, x: Any) -> Any:
        return self.fn(new_containers(x))

    def _spec(self, spec: Any) -> Any:
        return declared_or_inferred("spec", self.spec, super()._spec(spec))


class Clip(Stateless):
    """Limits values to `[low, high]`, in their own dtype.

    Args:
        low: A number, an array, or None for no bound.
        high: Likewise.

    Raises:
        ValueError: If `low` is above `high`, or the dtype has no value between them.

    >>> jf.Clip(0, 5)([-1, 3, 9]).tolist()
    [0, 3, 5]
    """

    def __init__(self, low: Numbers | None = None, high: Numbers | None = None) -> None:
        self.low = -np.inf if low is None else checks.exact_number("low", low)
        self.high = np.inf if high is None else checks.exact_number("high", high)
        Box(self.low, self.high)  # Refuses crossed bounds.

    def _limits(self, like: Any) -> Box:
        if jnp.issubdtype(like.dtype, jnp.floating):
            return Box(self.low, self.high, like.shape, like.dtype)
        xp = numpy_for(self.low, self.high)
        low, high = (
            bound if jnp.issubdtype(jnp.result_type(bound), jnp.integer) else inward(bound)
            for bound, inward in ((self.low, xp.ceil), (self.high, xp.floor))
        )
        limits = Box(low, high, like.shape, like.dtype)
        if xp is np and np.any((limits.low < low) | (limits.high > high)):
            raise ValueError(
                f"{self!r} leaves no value that {like.dtype} can hold. Put a Cast before it."
            )
        return limits

    def _apply(self, x: jax.Array) -> jax.Array:
        limits = self._limits(x)
        return jnp.clip(x, limits.low, limits.high)

    def _spec(self, spec: Spec) -> Spec:
        limits = self._limits(spec)
        xp = numpy_for(spec.low, spec.high, limits.low, limits.high)
        low, high = (xp.clip(bound, limits.low, limits.high) for bound in (spec.low, spec.high))
        return with_bounds(spec, xp.asarray(low), xp.asarray(high))


def float_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float32)


def broadcast_like(name: str, value: object, like: Any) -> jax.Array:
    """A hyper-parameter, in the shape and dtype of `like`."""
    checks.broadcasts(name, value, like.shape)
    return jnp.broadcast_to(jnp.asarray(value).astype(like.dtype), like.shape)


class Scale(Stateless):
    """Gives `x * factor + offset`. Integers become float32.

    Args:
        factor: A number, or an array that broadcasts to the value.
        offset: Likewise.

    >>> jf.Scale(0.5, offset=1)([0, 4]).tolist()
    [1.0, 3.0]
    """

    def __init__(self, factor: Numbers, offset: Numbers = 0.0) -> None:
        self.factor = checks.number("factor", factor)
        self.offset = checks.number("offset", offset)

    def _apply(self, x: jax.Array) -> jax.Array:
        wide, rest = float_parts(x) if is_wide_integer(x.dtype) else (as_float(x), None)
        factor = broadcast_like("factor", self.factor, wide)
        y = wide * factor + broadcast_like("offset", self.offset, wide)
        return (y if rest is None else y + rest * factor).astype(float_dtype(x.dtype))

    def _spec(self, spec: Spec) -> Spec:
        rounded = super()._spec(spec).dtype
        dtype = np.promote_types(rounded, np.float32) if rounded.kind == "f" else np.float32
        xp = numpy_for(spec.low, spec.high, self.factor, self.offset)
        factor, offset = (
            xp.broadcast_to(xp.asarray(x).astype(dtype), spec.shape)
            for x in (self.factor, self.offset)
        )
        with np.errstate(over="ignore"):
            a, b = (
                xp.where(factor == 0, 0, bound.astype(dtype)) * factor + offset
                for bound in (spec.low, spec.high)
            )
        return Box(xp.minimum(a, b), xp.maximum(a, b), spec.shape, rounded)


class Cast(Stateless):
    """Changes the dtype, as `astype` does.

    Args:
        dtype: The new dtype.

    >>> jf.Cast(jnp.uint8)([1.0, 2.0]).dtype.name
    'uint8'
    """

    def __init__(self, dtype: DTypeLike) -> None:
        try:
            self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
        except TypeError as error:
            raise TypeError(
                f"dtype={dtype!r:.80} is unknown. Pass one such as jnp.float32."
            ) from error

    def _apply(self, x: jax.Array) -> jax.Array:
        return x.astype(self.dtype)

    def _spec(self, spec: Spec) -> Spec:
        limits = Box(shape=spec.shape, dtype=self.dtype)
        if jnp.issubdtype(self.dtype, jnp.floating):
            return Box(spec.low, spec.high, spec.shape, self.dtype)
        if self.dtype == bool or checks.is_traced(spec.low, spec.high):
            return limits
        wraps = np.any(spec.low < limits.low) or np.any(spec.high > limits.high)
        return limits if wraps else Box(spec.low, spec.high, spec.shape, self.dtype)


_WRAPS = (
    "Flatten joins uint32 and signed entries as int32, and a value or a spec's bound does not fit "
    "that. Put a Cast before it."
)


def _may_wrap(own: np.dtype, common: np.dtype) -> bool:
    return own == np.uint32 and common == np.int32


class Flatten(Stateless):
    """Joins an array or a whole pytree into one vector, of the leaves' common dtype.

    Leaves go in JAX's order (a dict's by sorted key), each in row-major order. With several
    agents, each one's observation is flattened apart.

    Args:
        entries: Only these entries, in this order. A tuple names a nested one.

    >>> jf.Flatten()({"b": [3, 4], "a": 1}).tolist()
    [1, 3, 4]
    """

    leafwise = False

    def __init__(self, entries: Entries | None = None) -> None:
        self.entries = None if entries is None else as_paths("entries", entries)

    def _leaves(self, tree: PyTree) -> tuple[list[Any], Any]:
        leaves = jax.tree.leaves([get_entry(tree, path) for path in self.entries or [()]])
        with jax.numpy_dtype_promotion("standard"):
            return leaves, jnp.result_type(*(leaf.dtype for leaf in leaves))

    def _apply(self, x: PyTree) -> jax.Array:
        leaves, dtype = self._leaves(x)
        joined = jnp.concatenate([leaf.ravel().astype(dtype) for leaf in leaves])
        for leaf in (leaf for leaf in leaves if _may_wrap(leaf.dtype, dtype)):
            joined = checks.guarded(joined, (leaf.astype(dtype) < 0).any(), _WRAPS)
        return joined

    def _spec(self, spec: PyTree) -> Spec:
        leaves, dtype = self._leaves(spec)
        for leaf in (leaf for leaf in leaves if _may_wrap(leaf.dtype, dtype)):
            if not checks.is_traced(leaf.high) and np.any(leaf.high.astype(dtype) < 0):
                raise ValueError(_WRAPS)
        boxes = [Box(leaf.low, leaf.high, leaf.shape, dtype) for leaf in leaves]
        return rearranged(lambda xp, *bounds: xp.concatenate([b.ravel() for b in bounds]), *boxes)
