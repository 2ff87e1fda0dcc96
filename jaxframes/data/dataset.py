"""Tools for a stored dataset that is too large to transform all at once."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.compiled import compiled
from jaxframes.base.meshes import split_as
from jaxframes.base.module import sharing_programs
from jaxframes.base.static import Static
from jaxframes.base.stored import read, require_resolved
from jaxframes.base.tracing import scan
from jaxframes.base.trees import Numbers, PyTree, Tree, as_arrays, indexed, leaf_name
from jaxframes.core.specs import Box
from jaxframes.core.statistics import Pool, is_learning
from jaxframes.core.stream import StreamTransform, check_stored, reach_of, require_leading
from jaxframes.pipe.containers import Chain
from jaxframes.streams.normalize import Normalizer

CHUNK_ELEMENTS = 2**22  # How much of a dataset is on the device at a time.
MAX_UNROLLED = 8


@compiled
def last_outputs(stream: StreamTransform, xs: PyTree, first: jax.Array) -> PyTree:
    """The last output of each snippet. They are `[time, samples, ...]`, and cover its reach."""

    def run(xs: PyTree, first: jax.Array) -> PyTree:
        state, y = stream.init(indexed(xs, 0))
        if len(first) > 2:
            state, _ = scan(
                lambda state, inputs: (stream.step(state, *inputs)[0], None),
                state,
                indexed((xs, first), slice(1, -1)),
                unroll=len(first) <= MAX_UNROLLED,
            )
        return stream.step(state, *indexed((xs, first), -1))[1] if len(first) > 1 else y

    return jax.vmap(run, 1)(xs, jnp.asarray(first))


@compiled
def _reach(stream: StreamTransform, spec: Static) -> Static:
    """Compiled only so that a data loader does not trace the stream again for each minibatch."""
    return Static(reach_of(stream, spec.value))


def offline_at(
    transform: StreamTransform,
    xs: PyTree,
    first: Numbers,
    indices: Any,
    *,
    time_axis: int = 0,
    next_xs: PyTree = None,
) -> PyTree:
    """What `transform.offline` gives at `indices`, without working out the rest.

    It reads only the values that those outputs depend on. Outside `jit`, the data stays on the
    host, so it may be memory-mapped, or h5py's or zarr's.

    Args:
        transform: Windows, such as a stack or a delay, and streams without memory.
        xs: The values. Every leaf's shape begins with that of `first`.
        first: Where episodes start, with a time axis and any batch axes.
        indices: Integers of any shape that index the flattened `first`, or a tuple with such an
            array for each of its axes.
        time_axis: The axis of `first` that is time.
        next_xs: Each value's successor, to get what `offline_next` gives instead.

    Returns:
        The outputs, whose leaves begin with the shape of `indices`.

    Raises:
        ValueError: If an output depends on the whole past, as for `Smooth`, or an index is out of
            range. A traced one is clipped.

    >>> jf.offline_at(jf.FrameStack(2), [1, 2, 3, 7], [1, 0, 0, 1], [3, 2]).tolist()
    [[7, 7], [2, 3]]
    """
    xp, xs, first, axis = _opened(xs, first, time_axis, indices, next_xs)
    stream = sharing_programs(Chain(transform), transform)
    one = jax.tree.map(lambda x: Box(shape=x.shape[first.ndim :], dtype=x.dtype), xs)
    if is_learning(stream) or (reach := _reach(stream, Static(one)).value) is None:
        raise ValueError(
            f"transform={transform!r} is random, is still learning, or remembers the whole past. "
            "Pass windows, frozen normalizers and streams without state, or use its offline."
        )
    shape, chosen = _coordinates(xp, indices, first.shape)
    times = chosen[axis][None] - xp.arange(reach, -1, -1, dtype=chosen[axis].dtype)[:, None]
    places = [xp.maximum(times, 0) if i == axis else at[None] for i, at in enumerate(chosen)]

    snippets, starts = _read(xp, xs, places), _starts(xp, first, places) | (times <= 0)
    if next_xs is not None:
        following = _read(xp, _stored("next_xs", next_xs, first.shape), [at[None] for at in chosen])
        snippets = jax.tree.map(lambda *parts: jnp.concatenate(parts), snippets, following)
        starts = jnp.concatenate([starts, jnp.zeros_like(starts[:1])])
    outputs = last_outputs(stream, snippets, starts)
    return jax.tree.map(lambda y: y.reshape(shape + y.shape[1:]), outputs)


def windows_at(
    xs: PyTree, first: Numbers, time_axis: int, num_steps: int, indices: Any
) -> tuple[PyTree, jax.Array]:
    """`future_window` at `indices` or at all, with each window's last value as its padding."""
    xp, xs, first, axis = _opened(xs, first, time_axis, indices)
    indices = xp.arange(math.prod(first.shape)).reshape(first.shape) if indices is None else indices
    shape, chosen = _coordinates(xp, indices, first.shape)
    now, ahead = chosen[axis][:, None], xp.arange(num_steps, dtype=chosen[axis].dtype)[None]

    def places(times: Any) -> list[Any]:
        return [times if i == axis else at[:, None] for i, at in enumerate(chosen)]

    starts = _starts(xp, first, places(xp.minimum(now + ahead, first.shape[axis] - 1)))
    is_beyond = starts | (now + ahead >= first.shape[axis])
    padded = xp.cumsum(is_beyond & (ahead > 0), axis=1) > 0
    left = (~padded).sum(axis=1, keepdims=True, dtype=ahead.dtype) - 1
    both = _read(xp, xs, places(now + xp.minimum(ahead, left)), 1), jnp.asarray(padded)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), both)


def _opened(
    xs: PyTree, first: Numbers, time_axis: int, *others: Any
) -> tuple[ModuleType, PyTree, Any, int]:
    """The array library, and the three checked. Unless something is traced, it is NumPy."""
    xp = jnp if checks.is_traced(xs, first, *others) else np
    flags = read("first", first, lazily=xp is np)
    flags = xp.asarray(flags) if isinstance(flags, np.ndarray | jax.Array | tuple) else flags
    axis = checks.axis("time_axis", checks.integer("time_axis", time_axis), flags.ndim, flags.shape)
    whole = check_stored(xs, flags, axis)[0] if xp is jnp else _stored("xs", xs, flags.shape)
    return xp, whole, flags, axis


@jax.ensure_compile_time_eval()  # So that NumPy can read the flags, also within a caller's jit.
def _starts(xp: ModuleType, first: Any, places: Sequence[Any]) -> Any:
    take = _gathered if xp is jnp else _read_on_host
    return xp.asarray(checks.flags("first", take(first, places)))


def _read(xp: ModuleType, xs: PyTree, places: Sequence[Any], time_axis: int = 0) -> PyTree:
    """The values at `places`, which have two axes."""
    if xp is jnp:
        return _gathered(xs, places)
    values = jax.tree.map(lambda x: _read_on_host(x, places), xs)
    require_resolved("xs", values, 2, time_axis)
    return as_arrays(values)


def _gathered(xs: Tree, places: Sequence[Any]) -> Tree:
    return split_as(0, lambda xs, at: jax.tree.map(lambda x: jnp.asarray(x)[*at], xs), xs, places)


def _read_on_host(x: Any, places: Sequence[Any]) -> Any:
    if isinstance(x, np.ndarray | jax.Array):
        return _gathered(x, places) if isinstance(x, jax.Array) else x[*places]
    rows, inverse = np.unique(places[0], return_inverse=True)  # h5py takes one sorted list.
    return x[rows][inverse.reshape(places[0].shape), *places[1:]]


def fit_statistics(normalizer: Normalizer, xs: PyTree, valid: Numbers | None = None) -> PyTree:
    """Fits normalization statistics to a dataset, as if `normalizer` had seen each value once.

    The data goes to the device in chunks, so it may be memory-mapped.

    Args:
        normalizer: `Normalize()`, or your own.
        xs: The values. By default each leaf's first axis counts them.
        valid: Flags for the values that count. Its shape gives all the leading axes, so pass it for
            data with both time and env axes.

    Returns:
        A normalizer's entry of `get_statistics`, for `freeze` or a pipe's `init`.

    Raises:
        ValueError: If no value counts, or `valid` does not fit `xs`.

    >>> statistics = jf.fit_statistics(jf.Normalize(), [[1.0, 0.0], [3.0, 4.0]])
    >>> jf.freeze(jf.Normalize(), statistics).init([3.0, 0.0])[1].round(3).tolist()
    [1.0, -1.0]
    """
    if not isinstance(normalizer, Normalizer):
        raise TypeError(f"normalizer={normalizer!r:.80} keeps no statistics. Pass jf.Normalize().")
    xs = _stored("xs", xs, ())
    if valid is None:
        valid = np.broadcast_to(True, jax.tree.leaves(xs)[0].shape[:1])
    flags = _stored("valid", valid, ())
    nothing = ValueError(f"xs has no values that count, of {flags.shape}. Pass at least one.")
    if not flags.shape or 0 in flags.shape:
        raise nothing

    @jax.ensure_compile_time_eval()
    def fit(path: Any, x: Any) -> PyTree:
        shape, length = x.shape[len(flags.shape) :], flags.shape[0]
        size = min(length, max(1, CHUNK_ELEMENTS // max(math.prod(x.shape[1:]), 1)))
        statistics = as_arrays(normalizer.empty(shape, jax.dtypes.canonicalize_dtype(x.dtype)))
        has_any = False
        for start in range(0, length, size):
            real = np.asarray(checks.flags("valid", np.asarray(flags[start : start + size])))
            if not len(samples := np.asarray(x[start : start + size])[real]):
                continue
            require_resolved(leaf_name("xs", path), samples)
            # All of one size, so that it compiles once.
            rows, has_any = np.arange(size * math.prod(flags.shape[1:])), True
            padded = as_arrays(samples.take(rows, axis=0, mode="clip"))
            # Waiting keeps the chunks from piling up in the device's queue.
            statistics = jax.block_until_ready(
                _updated(normalizer, statistics, padded, rows < len(samples))
            )
        if not has_any:
            raise nothing
        return statistics

    return jax.tree.map_with_path(fit, _stored("xs", xs, flags.shape, "valid"))


@compiled
def _updated(normalizer: Normalizer, statistics: PyTree, samples: jax.Array, real: Any) -> PyTree:
    return normalizer.update(statistics, samples, Pool(real, ()))


def _stored(name: str, xs: PyTree, lead: tuple[int, ...], flags: str = "first") -> PyTree:
    """`xs` as arrays that are left where they are, each with these leading axes."""
    xs = read(name, xs, lazily=True)
    require_leading(name, xs, flags, lead)
    return xs


def _coordinates(xp: ModuleType, indices: Any, sizes: tuple[int, ...]) -> tuple[Any, list[Any]]:
    """The shape of `indices`, and their flat positions along each axis."""
    limits = sizes if isinstance(indices, tuple) else (math.prod(sizes),)
    given = [xp.asarray(x) for x in (indices if isinstance(indices, tuple) else [indices])]
    if len(given) != len(limits) or not all(
        x.dtype.kind in "iu" and (checks.is_traced(x) or ((-n <= x) & (x < n)).all())
        for x, n in zip(given, limits, strict=True)
    ):
        raise ValueError(
            f"indices={indices!r:.80} do not index first, of shape {sizes}. Pass integers below "
            f"{math.prod(sizes)}, or a tuple with integers for each axis."
        )
    given = xp.broadcast_arrays(*(x.astype(int) for x in given))
    flat = [xp.clip(x, -n, n - 1).ravel() % n for x, n in zip(given, limits, strict=True)]
    return given[0].shape, flat if isinstance(indices, tuple) else [*xp.unravel_index(*flat, sizes)]
