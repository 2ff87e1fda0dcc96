"""The circular buffer behind every transform that looks back."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.core import checks
from jaxframes.core.platforms import tpu_or
from jaxframes.core.specs import Spec, widened
from jaxframes.core.stream import Key, StreamTransform, same_form
from jaxframes.core.trees import PyTree, align, as_arrays, repeated
from jaxframes.transforms import slots

# A TPU selects among this many shifted copies of stored data sooner than it gathers from one.
MAX_SHIFTS = 32


class Ring(NamedTuple):
    """The latest values. A reset only sets `age` to 0: reads never look further back."""

    frames: PyTree  # [size, ...]
    cursor: jax.Array  # The slot of the newest frame.
    age: jax.Array  # Steps since the episode's start, up to size - 1.

    @classmethod
    def start(cls, x: PyTree, size: int) -> "Ring":
        return cls(repeated(x, size), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def size(self) -> int:
        return jax.tree.leaves(self.frames)[0].shape[0]

    def advanced(self) -> "Ring":
        """The cursor and the age one step later in the same episode, with the frames unwritten."""
        cursor = jnp.where(self.cursor == self.size - 1, 0, self.cursor + 1)
        return self._replace(cursor=cursor, age=jnp.minimum(self.age + 1, self.size - 1))

    def indices(self, lags: Any) -> jax.Array:
        """The slots of the frames from `lags` steps ago."""
        indices = self.cursor - lags
        return jnp.where(indices < 0, indices + self.size, indices)

    def back(self, lags: Any) -> PyTree:
        """The frames from `lags` steps ago."""
        indices = self.indices(lags)
        return jax.tree.map(lambda frames: slots.read(jnp.asarray(frames), indices), self.frames)


class Window(StreamTransform):
    """A stream whose output is some of its recent inputs."""

    takes_pytrees = True
    leaf_fields = ("_fill",)

    def __init__(self, padding: Any) -> None:
        self._fill = padding_value(padding)
        self._named_padding = padding if isinstance(padding, str) else None

    @property
    def padding(self) -> Any:
        return self._named_padding or self._fill

    @property
    @abc.abstractmethod
    def _lags(self) -> np.ndarray:
        """How many steps back each slot of the output lies."""

    def _axis(self, frame_shape: tuple[int, ...]) -> int:
        """Where the slots go among a frame's axes."""
        return 0

    @abc.abstractmethod
    def _joined(self, window: Any, axis: int) -> Any:
        """Turns an array with slots on `axis` into the output."""

    @property
    def _size(self) -> int:
        return int(self._lags.max()) + 1

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        return self._start(x, self._lags)

    def step(
        self, state: PyTree, x: PyTree, first: Any = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        return self._step_with_final(state, x, None, checks.flags("first", first, ()), key)[:2]

    def _step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        return self._advance(state, x, final_x, first, self._lags, self._lags)

    def _start(self, x: PyTree, lags: Any) -> tuple[Ring, PyTree]:
        x = as_arrays(x)
        ring, lags = Ring.start(x, self._size), jnp.asarray(lags, jnp.int32)
        # Below an AutoReset this runs at every step, and a broadcast fuses where a gather does not.
        return ring, self._output(repeated(x, len(lags)), lags > 0)

    def _advance(
        self, old: Ring, x: PyTree, final_x: PyTree, first: jax.Array, old_lags: Any, lags: Any
    ) -> tuple[Ring, PyTree, PyTree]:
        """`_step_with_final`. At an episode's start, `lags` may differ from `old_lags`."""
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), old.frames)
        old_lags, lags = jnp.asarray(old_lags, jnp.int32), jnp.asarray(lags, jnp.int32)
        ring = old.advanced()
        # One clamped read is two to three times faster than a select against the first frame.
        indices = ring.indices(jnp.minimum(old_lags, ring.age))
        age = jnp.where(first, 0, ring.age)

        def advance(frames: Any, x: jax.Array, final_x: jax.Array | None = None) -> tuple[Any, ...]:
            axis = self._axis(x.shape)
            push = slots.Push(jnp.asarray(frames), ring.cursor, x, first, indices, final_x)
            frames, window, final = slots.write_and_read(push, axis)
            if final is not None:
                final = self._finished(final, old_lags > ring.age, axis)
            return frames, self._finished(window, lags > age, axis), final

        finals = [] if final_x is None else [final_x]
        results = jax.tree.map(advance, old.frames, same_form(x, like), *finals)
        frames, y, final_y = (
            jax.tree.map(lambda _, result, i=i: result[i], like, results) for i in range(3)
        )
        return Ring(frames, ring.cursor, age), y, final_y

    def _read(
        self, back: Callable[[jax.Array], PyTree], age: jax.Array, newest: PyTree = None
    ) -> PyTree:
        """The output, from any store. `back(lags)` gives its frames, `[*age.shape, slots, ...]`.

        `newest` stands in for the frame at lag 0.
        """
        lags = jnp.broadcast_to(jnp.asarray(self._lags, jnp.int32), (*age.shape, len(self._lags)))
        frames = back(jnp.minimum(lags, age[..., None]))
        if newest is not None:
            newest = jax.tree.map(lambda x: jnp.expand_dims(x, age.ndim), newest)
            frames = jax.tree.map(
                lambda x, older: jnp.where(align(lags == 0, older), x, older), newest, frames
            )
        return self._output(frames, lags > age[..., None])

    def _output(self, frames: PyTree, is_padding: jax.Array) -> PyTree:
        """The output for `frames`, whose leaves begin with the axes of `is_padding`."""
        lead = is_padding.ndim - 1

        def finish(leaf: jax.Array) -> jax.Array:
            axis = lead + self._axis(leaf.shape[lead + 1 :])
            return self._finished(jnp.moveaxis(leaf, lead, axis), is_padding, axis)

        return jax.tree.map(finish, frames)

    def _finished(self, window: jax.Array, is_padding: jax.Array, axis: int) -> jax.Array:
        if self._fill is not None:
            fill = checks.fill("padding", self._fill, window.dtype)
            window = jnp.where(slots.along(is_padding, axis, window.ndim), fill, window)
        return self._joined(window, axis)

    def _offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        ahead = int(next_xs is not None)

        def back(lags: jax.Array) -> PyTree:
            offsets = -jnp.maximum(lags - ahead, 0)
            return take_along_time(xs, offsets, time_axis, range(1 - self._size, 1))

        return self._read(back, episode_age(first, time_axis) + ahead, newest=next_xs)

    def _padded(self, spec: Spec) -> Spec:
        return spec if self._fill is None else widened(spec, "padding", self._fill)


def padding_value(padding: Any) -> Any:
    """The number to pad with, or None to repeat a frame."""
    if isinstance(padding, str) and padding in ("repeat", "zeros"):
        return None if padding == "repeat" else 0
    if isinstance(padding, int | float | np.number | np.ndarray | jax.Array) and not jnp.ndim(
        padding
    ):
        return padding if checks.is_traced(padding) else np.asarray(padding).item()
    raise ValueError(f"padding={padding!r} is unknown. Pass 'repeat', 'zeros' or a number.")


def running_max(x: jax.Array, axis: int, reverse: bool = False) -> jax.Array:
    """`lax.cummax`, which a TPU takes many seconds to compile."""
    return tpu_or(
        lambda: jax.lax.associative_scan(jnp.maximum, x, reverse, axis),
        lambda: jax.lax.cummax(x, axis, reverse),
    )


def episode_age(first: jax.Array, time_axis: int) -> jax.Array:
    """Steps since the latest start. The first stored step counts as one."""
    time = jax.lax.broadcasted_iota(jnp.int32, first.shape, time_axis)
    return time - running_max(jnp.where(first, time, 0), time_axis)


def take_along_time(xs: PyTree, offsets: jax.Array, time_axis: int, span: range) -> PyTree:
    """For each stored step, the values `offsets[..., slot]` steps from it. All are in `span`."""
    shape = offsets.shape[:-1]
    size, stride = math.prod(shape), math.prod(shape[time_axis + 1 :])

    def gather(x: jax.Array) -> jax.Array:
        """Takes whole rows in the data's own layout, so nothing is transposed."""
        rows = jnp.arange(size, dtype=jnp.int32).reshape(*shape, 1) + offsets * stride
        return x.reshape(size, *x.shape[len(shape) :]).at[rows].get(**slots.IN_BOUNDS)

    def shift(x: jax.Array) -> jax.Array:
        frames = (jnp.expand_dims(jnp.roll(x, -offset, time_axis), len(shape)) for offset in span)
        which, *choices = jnp.broadcast_arrays(align(offsets - span.start, x[None]), *frames)
        return jax.lax.select_n(which, *choices)

    on_tpu = shift if len(span) <= MAX_SHIFTS else gather
    return jax.tree.map(lambda x: tpu_or(on_tpu, gather, x), xs)
