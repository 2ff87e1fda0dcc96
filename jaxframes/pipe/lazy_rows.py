"""Computes a function only for the flagged rows of a batch, and writes those into place."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import select
from jaxframes.internals import jaxprs

Arrays = list[jax.Array]
WORD = 32  # Flags that are counted at once.
MANY_OPERATIONS = 1000


class Batched(NamedTuple):
    """A function of one row's operands, under any number of `vmap`s."""

    fn: Callable[..., Arrays]
    lazy_fn: Callable[..., Arrays]  # The same, as it is best computed for only a few rows.
    jaxpr: jaxprs.Jaxpr  # That of `fn`, which may leave out the last operands.
    sizes: tuple[int, ...]  # Of the `vmap`s, the outermost first.
    axes: tuple[tuple[bool, ...], ...]  # For each operand, which of those it has.

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def varies(self) -> list[bool]:
        """For each operand, whether it may differ between rows."""
        return [any(has) for has in self.axes]

    def under_vmap(self, size: int, is_batched: Sequence[bool]) -> "Batched":
        axes = tuple((has, *own) for has, own in zip(is_batched, self.axes, strict=True))
        return self._replace(sizes=(size, *self.sizes), axes=axes)

    def on_all_rows(self, operands: Arrays) -> Arrays:
        fn = self.fn
        for level, size in reversed(list(enumerate(self.sizes))):
            fn = jax.vmap(fn, tuple(0 if has[level] else None for has in self.axes), axis_size=size)
        return fn(*operands)


def for_every_row(batch: Batched, operands: Arrays, flags: jax.Array, old: Arrays) -> Arrays:
    return select(flags, batch.on_all_rows(operands), old)


def for_flagged_rows(
    batch: Batched, operands: Arrays, flags: jax.Array, old: Arrays, *, chunk: int, flat: bool
) -> Arrays:
    """What `for_every_row` gives, `chunk` rows at a time. `flat` writes each as a vector."""
    if not batch.sizes:
        # Inside shard_map, the select gives both branches one type.
        fresh = functools.partial(for_every_row, batch, operands, flags)
        return jax.lax.cond(flags, fresh, lambda same: same, steady_carry(fresh, old))
    queue, count = _queue(flags.ravel(), batch.size + chunk)
    axes = tuple(0 if varies else None for varies in batch.varies)
    shared = _shared_results(batch, operands)

    def laid_out(x: jax.Array, lead: int) -> jax.Array:
        rows, shape = math.prod(x.shape[:lead]), x.shape[lead:]
        return x.reshape(rows, *((math.prod(shape),) if flat and shape else shape))

    def write_chunk(i: jax.Array, arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
        rows = jax.lax.dynamic_slice_in_dim(queue, i * chunk, chunk, allow_negative_indices=False)
        places = jnp.unravel_index(rows, batch.sizes)  # It clips those that only pad.
        chosen = [_rows_of(x, places, has) for x, has in zip(operands, batch.axes, strict=True)]
        fresh = jax.vmap(batch.lazy_fn, axes, axis_size=chunk)(*chosen)
        return {at: _with_rows(x, rows, laid_out(fresh[at], 1)) for at, x in arrays.items()}

    arrays = {at: laid_out(x, flags.ndim) for at, x in enumerate(old) if at not in shared}
    arrays = steady_carry(functools.partial(write_chunk, count), arrays)
    passes = jax.lax.div(count + (chunk - 1), jnp.int32(chunk))
    arrays = jax.lax.fori_loop(jnp.int32(0), passes, write_chunk, arrays)
    return [
        select(flags, shared[at], x) if at in shared else arrays[at].reshape(x.shape)
        for at, x in enumerate(old)
    ]


def _shared_results(batch: Batched, operands: Arrays) -> dict[int, jax.Array]:
    """By place, the results that are the same for all rows, such as a clock's 0.

    A select of those fuses with its neighbours, where a scatter would be two more kernels.
    """
    if batch.jaxpr.effects or len(jaxprs.primitives_in(batch.jaxpr)) > MANY_OPERATIONS:
        return {}  # A print would run once more, and a long start hardly notices its scatters.
    places, shared = range(len(batch.jaxpr.outvars)), {}
    for at in places:
        needed, used = jaxprs.pruned(batch.jaxpr, [i == at for i in places])
        if not any(itertools.compress(batch.varies, used)):
            (shared[at],) = jaxprs.run(needed, *itertools.compress(operands, used))
    return jax.tree.map(lambda x: jax.lax.broadcast(x, batch.sizes), shared)


def _queue(flags: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """The flagged rows' indices, padded with distinct ones out of range, and their count."""
    size, lanes = len(flags), jnp.arange(WORD, dtype=jnp.uint32)[None]
    bits = jnp.pad(flags, (0, -size % WORD)).reshape(-1, WORD)
    # Counting bits spares a cumulative sum over all rows, at which a CPU is slow.
    words = (bits.astype(jnp.uint32) << lanes).sum(1, keepdims=True, dtype=jnp.uint32)
    ends = jax.lax.cumsum(jax.lax.population_count(words))
    queue, rows = size + jnp.arange(length, dtype=jnp.int32), jnp.arange(bits.size, dtype=jnp.int32)
    dropped = length + rows.astype(jnp.uint32).reshape(bits.shape)
    places = jnp.where(bits, ends - jax.lax.population_count(words >> lanes), dropped)
    return _with_rows(queue, places.ravel(), rows), ends[-1, 0].astype(jnp.int32)


def _rows_of(x: Any, places: Sequence[jax.Array], has: tuple[bool, ...]) -> jax.Array:
    index = tuple(place for place, is_own in zip(places, has, strict=True) if is_own)
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False) if index else x


def _with_rows(x: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
    """No two `rows` are equal, or a GPU's deterministic mode would have to sort the elements."""
    return x.at[rows].set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)
