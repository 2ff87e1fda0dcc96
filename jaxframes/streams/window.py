"""Streams whose output is made of their recent inputs."""

import abc
from collections.abc import Callable, Iterator, Sequence
from types import UnionType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxframes.base import checks
from jaxframes.base.module import honour_overrides
from jaxframes.base.trees import PyTree, align, as_arrays, is_number_list, repeated
from jaxframes.core.specs import Spec, widened
from jaxframes.core.stream import Part, StreamTransform, same_form
from jaxframes.core.transform import Key
from jaxframes.internals.tracers import Tracer
from jaxframes.streams import slots
from jaxframes.streams.ring import History, Ring, size_of, start_history, with_frames
from jaxframes.streams.time_axis import episode_age, take_along_time

Padding = Literal["repeat", "zeros"] | ArrayLike | Sequence[float]


class Window(StreamTransform):
    """A function of the last few values, which compact rollouts and replay store once each.

    A subclass gives `lags` and `combine`. It gets the buffer that is tuned for each back
    end, and never sees a value of an earlier episode: until there are enough, they are padded.

    Attributes:
        lags: How many steps back each slot lies. 0 is the present value.
        padding: "repeat" (the episode's first value), "zeros", a number, or an array that
            broadcasts to a value.

    >>> class WithChange(jf.Window):
    ...     lags = (0, 1)
    ...
    ...     def combine(self, window):
    ...         return jnp.stack([window[0], window[0] - window[1]])
    ...
    ...     def newest(self, output):
    ...         return output[0]
    >>> WithChange().offline([1, 3, 10], first=[1, 0, 1]).tolist()
    [[1, 0], [3, 2], [10, 0]]
    """

    takes_pytrees = True
    leaf_fields = ("_fill",)
    static_fields = ("lags",)

    lags: Sequence[int]
    # A number is a leaf, so that it can be swept, and a name is static.
    _fill: Any = None
    _named_padding: Any = "repeat"

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        honour_overrides(cls, Window, ("newest",), ("combine", "lags", "slot_axis"))
        if "combine" in vars(cls) and "output_spec" not in vars(cls):
            cls.output_spec = StreamTransform.output_spec  # type: ignore[method-assign]

    @property
    def padding(self) -> Padding:
        return self._named_padding or self._fill

    @padding.setter
    def padding(self, padding: Padding) -> None:
        self._fill = padding_value(padding)
        self._named_padding = padding if isinstance(padding, str) else None

    @abc.abstractmethod
    def combine(self, window: jax.Array) -> PyTree:
        """The output for one array's values at `lags`, which are stacked on `slot_axis`."""

    def newest(self, output: PyTree) -> jax.Array:
        """The value at lag 0, read back out of `combine`'s output.

        `Replay` sees only outputs, so without this it stores them whole, and warns.
        """
        raise NotImplementedError

    def slot_axis(self, shape: tuple[int, ...]) -> int:
        """Where the slots go among the axes of a value of this shape. By default, first."""
        return 0

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        return self._start(x, lags_of(self))

    def step(
        self, state: PyTree, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        return self._advance(state, x, None, checks.flags("first", first, ()), key)[:2]

    def step_with_final(
        self, state: Any, x: Any, final_x: Any, first: ArrayLike, key: Key
    ) -> tuple[PyTree, PyTree, PyTree]:
        return self._advance(state, x, final_x, first, key)

    def run_offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        ahead = int(next_xs is not None)

        def back(lags: jax.Array) -> PyTree:
            offsets = -jnp.maximum(lags - ahead, 0)
            return take_along_time(xs, offsets, time_axis, range(1 - span(self), 1))

        return rebuilt(self, back, episode_age(first, time_axis) + ahead, newest=next_xs)

    def storage_parts(self, state: PyTree, spec: PyTree) -> Iterator[Part]:
        yield Part(self, ring=state, reach=span(self) - 1)

    def _start(self, x: PyTree, lags: np.ndarray | jax.Array) -> tuple[History, PyTree]:
        x = as_arrays(x)
        ring, lags = start_history(x, span(self)), jnp.asarray(lags, jnp.int32)
        # Below an AutoReset this runs at every step, and a broadcast fuses where a gather does not.
        return ring, _outputs(self, repeated(x, len(lags)), lags > 0)

    def _advance(
        self, state: Any, x: Any, final_x: Any, first: Any, key: Key
    ) -> tuple[PyTree, PyTree, PyTree]:
        return self._push(state, x, final_x, first, lags_of(self), lags_of(self))

    def _push(
        self,
        old: History,
        x: PyTree,
        final_x: PyTree,
        first: jax.Array,
        old_lags: np.ndarray | jax.Array,
        lags: np.ndarray | jax.Array,
    ) -> tuple[History, PyTree, PyTree]:
        """`step_with_final`. At an episode's start, `lags` may differ from `old_lags`."""
        self._require_state(old, History)
        if size_of(old) != span(self):
            raise ValueError(
                f"state holds {size_of(old)} values, but {self!r} keeps {span(self)}. Pass a state "
                "from this transform's own init."
            )
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), old.frames)
        ring = old.advanced()
        write_and_read, cursor, back = slots.shift_and_read, None, old_lags
        if isinstance(ring, Ring):
            # One clamped read is two to three times faster than a select against the first frame.
            back = jnp.minimum(jnp.asarray(old_lags, jnp.int32), ring.age)
            write_and_read, cursor = slots.write_and_read, ring.cursor
        indices = ring.indices(back)
        old_lags, lags = jnp.asarray(old_lags, jnp.int32), jnp.asarray(lags, jnp.int32)
        age = jnp.where(first, 0, ring.age)

        def push(frames: Any, x: jax.Array, final_x: jax.Array | None = None) -> tuple[Any, ...]:
            axis = self.slot_axis(x.shape)
            step = slots.Push(jnp.asarray(frames), cursor, x, first, indices, final_x)
            frames, window, final = write_and_read(step, axis)
            if final is not None:
                final = self.combine(_padded(self, final, old_lags > ring.age, axis))
            return frames, self.combine(_padded(self, window, lags > age, axis)), final

        finals = [] if final_x is None else [final_x]
        results = jax.tree.map(push, old.frames, same_form(x, like), *finals)
        frames, y, final_y = (
            jax.tree.map(lambda _, result, i=i: result[i], like, results) for i in range(3)
        )
        return with_frames(ring, frames)._replace(age=age), y, final_y

    def _require_state(self, state: Any, kind: type | UnionType) -> None:
        if not isinstance(state, kind):
            raise TypeError(
                f"state is a {type(state).__name__} that {self!r} did not make. Pass the first "
                "value that its init or step returned."
            )


def lags_of(window: Window) -> np.ndarray:
    given = getattr(window, "lags", None)
    lags = np.asarray(given)
    if lags.ndim != 1 or lags.dtype.kind not in "iu" or not lags.size or lags.min() < 0:
        raise ValueError(
            f"{type(window).__name__}.lags is {given!r}. Set it to how many steps back each slot "
            "lies, such as (2, 1, 0)."
        )
    checks.count("lags", lags.max(), low=0, high=checks.MAX_WINDOW)
    return lags


def span(window: Window) -> int:
    """How many values the window keeps."""
    return int(lags_of(window).max()) + 1


def knows_newest(window: Window) -> bool:
    return type(window).newest is not Window.newest


def rebuilt(
    window: Window, back: Callable[[jax.Array], PyTree], age: jax.Array, newest: PyTree = None
) -> PyTree:
    """The window's outputs, from any store of its inputs.

    Args:
        window: The transform.
        back: Given lags `[*age.shape, slots]`, returns the inputs from that many steps ago.
        age: For each output, the steps since its episode's start.
        newest: Stands in for the input at lag 0.
    """
    lags = jnp.asarray(lags_of(window), jnp.int32)
    lags = jnp.broadcast_to(lags, (*age.shape, len(lags)))
    frames = back(jnp.minimum(lags, age[..., None]))
    if newest is not None:
        newest = jax.tree.map(lambda x: jnp.expand_dims(x, age.ndim), newest)
        frames = jax.tree.map(
            lambda x, older: jnp.where(align(lags == 0, older), x, older), newest, frames
        )
    return _outputs(window, frames, lags > age[..., None])


def _outputs(window: Window, frames: PyTree, is_padding: jax.Array) -> PyTree:
    """The outputs for `frames`, whose leaves begin with the axes of `is_padding`."""
    lead, combine = is_padding.ndim - 1, window.combine
    for _ in range(lead):
        combine = jax.vmap(combine)

    def output(leaf: jax.Array) -> PyTree:
        axis = lead + window.slot_axis(leaf.shape[lead + 1 :])
        return combine(_padded(window, jnp.moveaxis(leaf, lead, axis), is_padding, axis))

    return jax.tree.map(output, frames)


def _padded(window: Window, frames: jax.Array, is_padding: jax.Array, axis: int) -> jax.Array:
    if (value := padding_value(window.padding)) is None:
        return frames
    fill, lead = checks.fill("padding", value, frames.dtype), is_padding.ndim - 1
    if fill.ndim:
        shape = frames.shape[lead:axis] + frames.shape[axis + 1 :]
        checks.broadcasts("padding", fill, shape)
        fill = jnp.expand_dims(jnp.broadcast_to(fill, shape), (*range(lead), axis))
    return jnp.where(slots.along(is_padding, axis, frames.ndim), fill, frames)


def padded_spec(window: Window, spec: Spec) -> Spec:
    value = padding_value(window.padding)
    return spec if value is None else widened(spec, "padding", value)


def padding_value(padding: Padding) -> Any:
    """The number or the array to pad with, or None to repeat a frame."""
    if isinstance(padding, str) and padding in ("repeat", "zeros"):
        return None if padding == "repeat" else 0
    listed = list(padding) if isinstance(padding, tuple) else padding
    if isinstance(padding, Tracer):
        return padding
    if is_number_list(listed) or isinstance(
        padding, int | float | np.number | np.ndarray | jax.Array
    ):
        array = np.array(padding)
        return array if array.ndim else array.item()
    raise ValueError(
        f"padding={padding!r:.80} is unknown. Pass 'repeat', 'zeros', a number or an array. For an "
        "array in each entry, use OnEntry."
    )
