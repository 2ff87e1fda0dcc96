"""The circular buffer behind every transform that looks back."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.core import checks
from jaxframes.core.specs import Spec, widened
from jaxframes.core.stream import Key, StreamTransform, same_form
from jaxframes.core.trees import PyTree, align, as_arrays, repeated

# Cursors and clamped lags are always in range, so XLA need not check them.
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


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

    def push(self, x: PyTree, first: jax.Array) -> "Ring":
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), self.frames)
        cursor = jnp.where(self.cursor == self.size - 1, 0, self.cursor + 1)
        frames = jax.tree.map(
            lambda slots, frame: (
                jnp.asarray(slots)
                .at[cursor]
                .set(frame, unique_indices=True, indices_are_sorted=True, **IN_BOUNDS)
            ),
            self.frames,
            same_form(x, like),
        )
        return Ring(frames, cursor, jnp.where(first, 0, jnp.minimum(self.age + 1, self.size - 1)))

    def back(self, lags: Any) -> PyTree:
        """The frames from `lags` steps ago."""
        slots = self.cursor - lags
        slots = jnp.where(slots < 0, slots + self.size, slots)
        return jax.tree.map(lambda a: jnp.asarray(a).at[slots].get(**IN_BOUNDS), self.frames)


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

    @abc.abstractmethod
    def _arrange(self, frames: Any, lead: int) -> Any:
        """Turns `[*lead axes, slots, ...]` into the output."""

    @property
    def _size(self) -> int:
        return int(self._lags.max()) + 1

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        x = as_arrays(x)
        ring = Ring.start(x, self._size)
        # Below an AutoReset this runs at every step, and a broadcast fuses where a gather does not.
        return ring, self._read(lambda lags: repeated(x, len(lags)), ring.age)

    def step(
        self, state: PyTree, x: PyTree, first: Any = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        ring = state.push(x, checks.flags("first", first, ()))
        return ring, self._read(ring.back, ring.age)

    def _step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        ring, y = self.step(state, x, first)
        # The new ring still holds the old episode. Reading the old ring would force a copy.
        return ring, y, self._read(ring.back, state.age + 1, newest=final_x)

    def _read(
        self,
        back: Callable[[jax.Array], PyTree],
        age: jax.Array,
        newest: PyTree = None,
        lags: Any = None,
    ) -> PyTree:
        """The output, from any store. `back(lags)` gives its frames, `[*age.shape, slots, ...]`.

        `newest` stands in for the frame at lag 0.
        """
        lags = jnp.asarray(self._lags if lags is None else lags, jnp.int32)
        lags = jnp.broadcast_to(lags, age.shape + lags.shape)
        # One clamped read is two to three times faster than a select against the first frame.
        frames = back(jnp.minimum(lags, age[..., None]))

        def finish(slots: jax.Array, latest: jax.Array | None = None) -> jax.Array:
            if latest is not None:
                slots = jnp.where(align(lags == 0, slots), jnp.expand_dims(latest, age.ndim), slots)
            if self._fill is not None:
                fill = checks.fill("padding", self._fill, slots.dtype)
                slots = jnp.where(align(lags > age[..., None], slots), fill, slots)
            return self._arrange(slots, age.ndim)

        return jax.tree.map(finish, frames, *([] if newest is None else [newest]))

    def _offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        ahead = int(next_xs is not None)

        def back(lags: jax.Array) -> PyTree:
            return take_along_time(xs, -jnp.maximum(lags - ahead, 0), time_axis)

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


def episode_age(first: jax.Array, time_axis: int) -> jax.Array:
    """Steps since the latest start. The first stored step counts as one."""
    time = jax.lax.broadcasted_iota(jnp.int32, first.shape, time_axis)
    return time - jax.lax.cummax(jnp.where(first, time, 0), time_axis)


def take_along_time(xs: PyTree, offsets: jax.Array, time_axis: int) -> PyTree:
    """For each stored step, the values at `offsets[..., slot]` steps from it.

    It is one gather of whole rows in the data's own layout, so nothing is transposed.
    """
    shape = offsets.shape[:-1]
    size, stride = int(np.prod(shape)), int(np.prod(shape[time_axis + 1 :]))
    rows = jnp.arange(size, dtype=jnp.int32).reshape(*shape, 1) + offsets * stride
    return jax.tree.map(
        lambda x: x.reshape(size, *x.shape[len(shape) :]).at[rows].get(**IN_BOUNDS), xs
    )
