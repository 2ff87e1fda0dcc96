"""Specs: the shape, dtype and bounds of one env's observations and actions."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxframes.base import checks
from jaxframes.base.precision import as_float
from jaxframes.base.static import fingerprint
from jaxframes.base.trees import Numbers, PyTree, Tree, as_array, detached, leaf_name


def numpy_for(*values: Any) -> ModuleType:
    """NumPy while bounds are concrete, so that they stay so under jit; else `jax.numpy`."""
    return jnp if checks.is_traced(values) else np


class Spec:
    """An observation or action space, `Box` or `Discrete`. A spec is a leaf of a pytree."""

    shape: tuple[int, ...]
    dtype: np.dtype
    low: Any
    high: Any

    def contains(self, value: object) -> jax.Array:
        """Whether `value` has this shape and lies within the bounds."""
        value = jnp.asarray(value)
        if value.shape != self.shape:
            return jnp.asarray(False)
        return jnp.all((self.low <= value) & (value <= self.high))

    def sample(self, key: jax.Array) -> jax.Array:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec) or type(other) is not type(self):
            return False
        return fingerprint((self.low, self.high)) == fingerprint((other.low, other.high))

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))


class Box(Spec):
    """A continuous observation or action space: arrays with inclusive bounds.

    Args:
        low: The lower bound: a number or an array.
        high: The upper bound.
        shape: By default, that of the bounds.
        dtype: The arrays' dtype.

    Raises:
        ValueError: If the bounds are out of order or do not fit the shape.

    >>> jf.Box(-1.0, 1.0, (2,))
    Box(-1.0, 1.0, (2,), float32)
    """

    def __init__(
        self,
        low: Any = -math.inf,
        high: Any = math.inf,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        xp = numpy_for(low, high)
        low, high = xp.asarray(low), xp.asarray(high)
        shape = np.broadcast_shapes(low.shape, high.shape) if shape is None else shape
        self.shape = tuple(checks.count("shape", size, low=0) for size in np.atleast_1d(shape))
        self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
        self.low, self.high = self._bound("low", low, xp), self._bound("high", high, xp)
        if xp is np and np.any(self.low > self.high):
            raise ValueError(f"low={low} is above high={high}. Swap them.")

    def _bound(self, name: str, bound: Any, xp: ModuleType) -> Any:
        checks.broadcasts(name, bound, self.shape)
        if not jnp.issubdtype(self.dtype, jnp.inexact) and bound.dtype != self.dtype:
            limits = np.iinfo(np.uint8 if self.dtype == bool else self.dtype)
            top = np.asarray(1 if self.dtype == bool else limits.max, self.dtype)
            if jnp.issubdtype(bound.dtype, jnp.integer):
                own = np.iinfo(bound.dtype)
                ends = np.array([max(limits.min, own.min), min(int(top), own.max)], bound.dtype)
                bound = xp.clip(bound, *ends)
            else:  # As floats the limits of wide integers round up, and would wrap around.
                bound = xp.maximum(bound.astype(float), limits.min)
                inside = bound < float(top)
                bound = xp.where(inside, xp.where(inside, bound, 0).astype(self.dtype), top)
        with np.errstate(over="ignore"):
            return xp.broadcast_to(bound.astype(self.dtype), self.shape)

    def sample(self, key: jax.Array) -> jax.Array:
        """Uniform between finite bounds, and a clipped normal draw where one is infinite."""
        low, high = jnp.asarray(self.low), jnp.asarray(self.high)
        if self.dtype == bool:
            return jax.random.bernoulli(key, shape=self.shape) & high | low
        if jnp.issubdtype(self.dtype, jnp.integer):
            unsigned = np.dtype(f"uint{8 * self.dtype.itemsize}")
            bits = jax.random.bits(key, self.shape, np.promote_types(unsigned, np.uint32))
            span = (high - low).astype(unsigned).astype(bits.dtype) + 1  # 0 for the whole range
            return low + jnp.where(span == 0, bits, bits % span).astype(self.dtype)
        fraction = jax.random.uniform(key, self.shape, jnp.float32, 1e-6, 1 - 1e-6)
        low, high = as_float(low), as_float(high)
        share = fraction.astype(low.dtype)
        if not checks.is_traced(self.low, self.high) and np.isfinite([self.low, self.high]).all():
            return jnp.clip(low * (1 - share) + high * share, low, high).astype(self.dtype)
        # No arithmetic on an infinite bound: jax_debug_nans would stop at the discarded NaN.
        bounded = jnp.isfinite(low) & jnp.isfinite(high)
        uniform = jnp.where(bounded, low, 0) * (1 - share) + jnp.where(bounded, high, 0) * share
        normal = jax.scipy.special.ndtri(fraction).astype(low.dtype)
        return jnp.clip(jnp.where(bounded, uniform, normal), low, high).astype(self.dtype)

    def __repr__(self) -> str:
        def show(bound: Any) -> str:
            if checks.is_traced(bound):
                return "traced"
            uniform = np.unique(bound).size == 1
            return str(bound.flat[0]) if uniform else np.array2string(bound, threshold=6)

        return f"Box({show(self.low)}, {show(self.high)}, {self.shape}, {self.dtype})"


class Discrete(Spec):
    """A discrete or multi-discrete space: integers from 0 to `n - 1`, or arrays of them.

    Args:
        n: The number of choices, or a list with one for each element.
        shape: The shape of one value.
        dtype: An integer dtype.

    Attributes:
        n: An int, or an array of this shape if the counts differ.

    >>> bool(jf.Discrete(3).contains(2)), bool(jf.Discrete([2, 3]).contains([2, 2]))
    (True, False)
    """

    is_guess = False  # Whether it comes from recorded integers with gaps, which may be amounts.

    def __init__(self, n: Any, shape: Sequence[int] = (), dtype: Any = np.int32) -> None:
        distinct = [n] if checks.is_traced(n) or np.ndim(n) == 0 else np.unique(n)
        most = max((checks.count("n", count) for count in distinct), default=0)
        if not jnp.issubdtype(dtype, jnp.integer):
            raise ValueError(f"dtype={dtype!r} is not an integer type. Use one, or use a Box.")
        if most == 0:
            raise ValueError(f"n={n!r:.80} is empty. Pass one count, or one for each element.")
        counts = np.asarray(n).astype(int)
        vars(self).update(vars(Box(0, counts - 1, shape if np.size(shape) else None, dtype)))
        self.n: Any = most if len(distinct) == 1 else np.broadcast_to(counts, self.shape)
        # The axes, counted from the end, that a chunk of actions has and its mask lacks.
        self.chunk_axes: tuple[int, ...] = ()

    @property
    def max_n(self) -> int:
        """The largest count: the length of the last axis of a mask, and of a one-hot value."""
        return int(np.max(self.n))

    @property
    def choices(self) -> np.ndarray:
        """The mask, `[..., max_n]`, that is true for each choice that an element has."""
        return np.arange(self.max_n) <= self.high[..., None]

    def sample(self, key: jax.Array, mask: Any = None) -> jax.Array:
        """A uniform draw among the choices that `mask`, of shape `[..., max_n]`, allows."""
        if mask is None:
            return jax.random.randint(key, self.shape, 0, self.n, self.dtype)
        logits = jnp.where(mask, 0.0, -jnp.inf)
        # The mask holds all along the axes that it lacks.
        lacking: Sequence[int] = range(logits.ndim - 1, len(self.shape))
        if len(lacking) == len(self.chunk_axes):
            lacking = [len(self.shape) + axis for axis in self.chunk_axes]
        logits = jnp.expand_dims(logits, lacking)
        if np.ndim(self.n):
            logits = jnp.where(self.choices, logits, -jnp.inf)
        return jax.random.categorical(key, logits, shape=self.shape).astype(self.dtype)

    def __repr__(self) -> str:
        if np.ndim(self.n):
            return f"Discrete({np.array2string(self.n, threshold=12, separator=', ')})"
        return f"Discrete({self.n}, {self.shape})" if self.shape else f"Discrete({self.n})"


def discrete_like(spec: Discrete, n: Numbers, shape: Sequence[int]) -> Discrete:
    new = Discrete(n, shape, spec.dtype)
    new.chunk_axes = spec.chunk_axes
    return new


def with_bounds(spec: Spec, low: Any, high: Any) -> Spec:
    """A spec shaped like `low`, which stays `Discrete` if the bounds allow it."""
    if (
        isinstance(spec, Discrete)
        and not checks.is_traced(low, high)
        and np.all(low == 0)
        and np.isin(high, np.asarray(spec.n) - 1).all()
    ):
        return discrete_like(spec, high.astype(int) + 1 if np.ndim(spec.n) else spec.n, low.shape)
    return Box(low, high, low.shape, spec.dtype)


def rearranged(fn: Any, *specs: Spec) -> Spec:
    """The spec of `fn(xp, *values)`, for a function that only moves elements around."""
    lows, highs = [spec.low for spec in specs], [spec.high for spec in specs]
    xp = numpy_for(lows, highs)
    return with_bounds(specs[0], fn(xp, *lows), fn(xp, *highs))


def unstacked_specs(spec: PyTree) -> list[PyTree]:
    """The spec at each index of the leading axis."""
    size = jax.tree.leaves(spec)[0].shape[0]
    return [
        jax.tree.map(lambda leaf, i=i: rearranged(lambda _, x: x[i], leaf), spec)
        for i in range(size)
    ]


def stacked_specs(specs: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: rearranged(lambda xp, *xs: xp.stack(xs), *leaves), *specs)


def unbounded_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: Box(shape=leaf.shape, dtype=leaf.dtype), tree)


def shapes_of(spec: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), spec)


def describe(tree: PyTree) -> str:
    """Shapes and dtypes in brief, as in `{'pixels': uint8[84, 84]}`."""
    named = jax.tree.map(lambda x: f"<{x.dtype}{[*x.shape]}>" if hasattr(x, "shape") else x, tree)
    return repr(named).replace("'<", "").replace(">'", "")


def printed_by_shapes(kind: type[Tree]) -> type[Tree]:
    """For a state's named tuple. A notebook's last line would otherwise pour out every frame."""

    def shown(state: Any) -> str:
        fields = (f"{name}={describe(x)}" for name, x in state._asdict().items())
        return f"{kind.__name__}({', '.join(fields)})"

    kind.__repr__ = shown  # type: ignore[method-assign]
    return kind


def widened(spec: Spec, name: str, value: object) -> Spec:
    """A spec whose bounds also hold `value`."""
    xp = numpy_for(spec.low, spec.high, value)
    checks.fill(name, value, spec.dtype)
    checks.broadcasts(name, xp.asarray(value), spec.shape)
    value = xp.asarray(value).astype(spec.dtype)
    return with_bounds(spec, xp.fmin(spec.low, value), xp.fmax(spec.high, value))


def widened_all(spec: PyTree, name: str, value: PyTree) -> PyTree:
    """The same for a pytree, and a `value` for all its leaves, for each, or None."""
    if value is None:
        return spec
    return checks.map_with(lambda leaf, one: widened(leaf, name, one), spec, name, value)


def declared_or_inferred(name: str, declared: PyTree, inferred: PyTree) -> PyTree:
    """The spec that a user declared, if any, once it agrees with the inferred one."""
    if declared is not None and shapes_of(declared) != shapes_of(inferred):
        raise ValueError(
            f"{name}={declared} does not match the function's output. Pass the shapes and dtypes "
            f"of {inferred}."
        )
    return inferred if declared is None else declared


def neutral(spec: PyTree) -> PyTree:
    """The legal value nearest to zero."""

    def nearest(leaf: Spec) -> jax.Array:
        xp = numpy_for(leaf.low, leaf.high)  # Outside jit, each of JAX's operations is compiled.
        zeros = xp.zeros(leaf.shape, leaf.dtype)
        return jnp.asarray(xp.minimum(xp.maximum(zeros, leaf.low), leaf.high), leaf.dtype)

    return jax.tree.map(nearest, spec)


def conform(name: str, value: PyTree, spec: PyTree, batch: tuple[int, ...] = ()) -> PyTree:
    """Returns `value` as arrays of the spec's dtypes, or raises if it has another form."""
    paths, structure = jax.tree.flatten_with_path(spec)
    try:
        given = structure.flatten_up_to(value)
        arrays = [jnp.asarray(detached(leaf)) for leaf in given]
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} has the structure {jax.tree.structure(value)}. Pass {describe(spec)}."
        ) from error
    leaves = []
    for (path, leaf_spec), raw, array in zip(paths, given, arrays, strict=True):
        where, shape = leaf_name(name, path), batch + leaf_spec.shape
        if array.shape == () and shape == (1,) and not batch and jax.typeof(array).weak_type:
            array = array.reshape(shape)
        if array.shape != shape:
            envs = f", one for each of {batch[0]} envs" if len(batch) == 1 else ""
            raise ValueError(f"{where} has shape {array.shape}. Pass shape {shape}{envs}.")
        # By the given dtype, since jnp.asarray narrows NumPy's int64 without a check.
        dtype = getattr(raw, "dtype", array.dtype)
        if dtype != leaf_spec.dtype and not jnp.issubdtype(leaf_spec.dtype, jnp.inexact):
            if checks.is_traced(raw) and jnp.issubdtype(array.dtype, jnp.inexact):
                raise ValueError(f"{where} has dtype {array.dtype}. Pass {leaf_spec.dtype} values.")
            array = checks.fill(where, raw, leaf_spec.dtype).reshape(shape)
        leaves.append(as_array(array, leaf_spec.dtype))
    return structure.unflatten(leaves)
