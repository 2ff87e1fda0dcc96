"""Writes and reads the slots of one env's small array, in the way that suits the back end.

Each env has its own indices, so under `vmap` indexing becomes a scatter or a gather. A CPU or GPU
does those well on whole frames. A TPU keeps the env axis in its vector lanes, and must first
transpose and pad the array, so there slots are chosen by selects, as they are for pictures on a
GPU. No way does arithmetic on a frame, so all give the same bits, whatever the other slots hold.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.platforms import by_platform
from jaxframes.base.trees import align

# Cursors and clamped lags are always in range, so XLA need not check them.
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

# Selects cost slots times outputs, and a program in proportion to the slots. These are the most
# slots for which they are used: on a TPU, and elsewhere when a gather would be slow.
MAX_SELECTED_ON_TPU = 128
MAX_SELECTED = 8
# A frame this small is cheaper to fuse with its neighbours than to move by a kernel of its own.
MAX_FUSED_ELEMENTS = 64
MIN_PICTURE = 32 * 32


class Push(NamedTuple):
    """One step of a ring. `indices` are the slots to read if the episode goes on."""

    frames: jax.Array
    cursor: Any  # None for a queue.
    x: jax.Array
    first: jax.Array
    indices: Any
    final_x: jax.Array | None


Pushed = tuple[Any, ...]  # The new frames, the window, and the final window or None.


def along(values: jax.Array, axis: int, ndim: int) -> jax.Array:
    """Reshapes a value for each slot, with any leading axes, to broadcast with slots on `axis`."""
    lead = values.ndim - 1
    return jnp.expand_dims(values, [i for i in range(lead, ndim) if i != axis])


def _scatter(frames: jax.Array, cursor: jax.Array, x: jax.Array) -> jax.Array:
    return frames.at[cursor].set(x, unique_indices=True, indices_are_sorted=True, **IN_BOUNDS)


def _overwrite(frames: jax.Array, cursor: jax.Array, x: jax.Array) -> jax.Array:
    slots = jnp.arange(len(frames), dtype=cursor.dtype)
    return jnp.where(align(slots == cursor, frames), x[None], frames)


def _gather(frames: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    return jnp.moveaxis(frames.at[indices.astype(jnp.uint32)].get(**IN_BOUNDS), 0, axis)


def _select(frames: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    shape = (*frames.shape[1 : axis + 1], len(indices), *frames.shape[axis + 1 :])
    frame_axes = [i for i in range(len(shape)) if i != axis]
    choices = (jax.lax.broadcast_in_dim(frame, shape, frame_axes) for frame in jnp.unstack(frames))
    return jax.lax.select_n(jax.lax.broadcast_in_dim(indices, shape, [axis]), *choices)


def _with_frame(window: jax.Array, where: jax.Array, x: jax.Array | None, axis: int) -> Any:
    if x is None:
        return None
    return jnp.where(along(where, axis, window.ndim), jnp.expand_dims(x, axis), window)


def _write_then_read(
    push: Push, axis: int, write: Callable[..., Any], read: Callable[..., Any]
) -> Pushed:
    """The new ring still holds the old episode, so the write can be done in place."""
    frames = write(push.frames, push.cursor, push.x)
    window = read(frames, jnp.where(push.first, push.cursor, push.indices), axis)
    if push.final_x is None:
        return frames, window, None
    past = read(frames, push.indices, axis)
    return frames, window, _with_frame(past, push.indices == push.cursor, push.final_x, axis)


def _read_while_writing(push: Push, axis: int) -> Pushed:
    """Reads only the old ring, so that a TPU makes the ring and the window in one pass."""
    past, is_newest = _select(push.frames, push.indices, axis), push.indices == push.cursor
    return (
        _overwrite(push.frames, push.cursor, push.x),
        _with_frame(past, is_newest | push.first, push.x, axis),
        _with_frame(past, is_newest, push.final_x, axis),
    )


def _on_tpu(push: Push, axis: int) -> Pushed:
    if len(push.frames) <= MAX_SELECTED:
        frames, *windows = _read_while_writing(push, 0)
    else:
        frames, *windows = _write_then_read(push, 0, _overwrite, _select)
    if len(push.indices) > 1:
        # Or XLA moves the transpose into the selects, which parts them from the write.
        windows = [jax.lax.optimization_barrier(window) for window in windows]
    return frames, *jax.tree.map(lambda window: jnp.moveaxis(window, 0, axis), windows)


def _fuses(frames: jax.Array, num_read: int) -> bool:
    """Whether this is one small value of a few, such as an action within a skip."""
    small = math.prod(frames.shape[1:]) <= MAX_FUSED_ELEMENTS
    return num_read == 1 and small and len(frames) <= MAX_SELECTED


def _is_picture(shape: tuple[int, ...], num_slots: int) -> bool:
    """Whether these frames may well go to a convolution, for which a GPU wants the slots innermost.

    Selects give whichever order their reader asks for. What a gather gives must be transposed.
    """
    return len(shape) > 1 and math.prod(shape) >= MIN_PICTURE and num_slots <= MAX_SELECTED


def gathered(back: Callable[[jax.Array], jax.Array], lags: jax.Array) -> jax.Array:
    """`back(lags)`, for a function that gathers frames `[*lags.shape, ...]` from a store."""
    frames, axis, size = back(lags), lags.ndim - 1, lags.shape[-1]
    if size == 1 or not _is_picture(frames.shape[lags.ndim :], size):
        return frames

    def slot_by_slot() -> jax.Array:
        each = [jnp.broadcast_to(back(lag), frames.shape) for lag in jnp.split(lags, size, -1)]
        return jax.lax.select_n(jax.lax.broadcasted_iota(jnp.int32, frames.shape, axis), *each)

    return by_platform(cpu=lambda: frames, gpu=slot_by_slot, tpu=lambda: frames)


def write_and_read(push: Push, axis: int) -> Pushed:
    """Writes `x` at `cursor`, and reads windows that have their slots on `axis`."""
    size = len(push.frames)
    # A gather copies whole frames, and would need a transpose after it to interleave them.
    interleaves = math.prod(push.frames.shape[1 : axis + 1]) > 1 and size <= MAX_SELECTED
    way = functools.partial(_write_then_read, axis=axis)
    cpu = gpu = tpu = functools.partial(
        way, write=_scatter, read=_select if interleaves else _gather
    )
    if _fuses(push.frames, len(push.indices)):
        gpu = functools.partial(_read_while_writing, axis=axis)
    elif len(push.indices) > 1 and _is_picture(push.x.shape, size):
        gpu = functools.partial(way, write=_scatter, read=_select)
    if size <= MAX_SELECTED_ON_TPU:
        tpu = functools.partial(_on_tpu, axis=axis)
    return by_platform(push, cpu=cpu, gpu=gpu, tpu=tpu)


def _shift_by_joining(frames: jax.Array, x: jax.Array, first: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.where(first, x[None], frames[1:]), x[None]])


def _shift_by_padding(frames: jax.Array, x: jax.Array, first: jax.Array) -> jax.Array:
    older = jnp.pad(frames[1:], [(0, 1)] + [(0, 0)] * x.ndim)
    is_new = first | (np.arange(len(frames)) == len(frames) - 1)
    return jnp.where(align(is_new, older), x[None], older)


def shift_and_read(push: Push, axis: int) -> Pushed:
    """`write_and_read` for a queue, whose newest frame is its last."""

    def shifted(x: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A CPU makes a concatenation in one kernel. A GPU fuses a padding with its neighbours.
        ways = {"cpu": _shift_by_joining, "gpu": _shift_by_padding, "tpu": _shift_by_padding}
        frames = by_platform(push.frames, x, first, **ways)
        return frames, jnp.moveaxis(read(frames, push.indices), 0, axis)

    final = None if push.final_x is None else shifted(push.final_x, jnp.asarray(False))[1]
    return *shifted(push.x, push.first), final


def read(frames: jax.Array, indices: Any) -> jax.Array:
    """`frames[indices]`, for one index or a vector of them."""
    if not isinstance(indices, jax.Array):
        each = [frames[i] for i in np.ravel(indices).tolist()]  # XLA joins neighbouring slices.
        return jnp.stack(each).reshape(np.shape(indices) + frames.shape[1:])
    flat = jnp.atleast_1d(indices)
    gather, select = (functools.partial(way, axis=0) for way in (_gather, _select))
    gpu = select if _fuses(frames, len(flat)) else gather
    tpu = select if len(frames) <= MAX_SELECTED_ON_TPU else gather
    values = by_platform(frames, flat, cpu=gather, gpu=gpu, tpu=tpu)
    return values.reshape(indices.shape + frames.shape[1:])
