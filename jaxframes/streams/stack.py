"""Frame stacking."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree
from jaxframes.core.specs import rearranged
from jaxframes.core.stream import Part, check_stored
from jaxframes.streams.time_axis import episode_age
from jaxframes.streams.window import Padding, Window, lags_of, padded_spec


class FrameStack(Window):
    """Frame stacking, or observation history: the last few frames, in their own dtype.

    A stack never holds a frame of an earlier episode: until there are enough, it is padded.

    Args:
        num_frames: How many frames.
        axis: Where they go, counted within one env's frame.
        concatenate: Join along an existing axis, instead of making a new one.
        padding: "repeat" (the episode's first frame), "zeros", a number or an array.
        stride: Take every `stride`-th past frame.
        newest_first: Reverse the order, which is oldest first.
        keep_raw: Also put the newest frame into `info`, so that `Replay` stores single frames
            whatever stateless streams follow.

    Raises:
        ValueError: If `axis` or `padding` does not fit the frames.

    >>> stack = jf.FrameStack(3)
    >>> state, y = stack.init(5)
    >>> state, y = stack.step(state, 6)
    >>> y.tolist()
    [5, 5, 6]
    >>> stack.step(state, 9, first=True)[1].tolist()
    [9, 9, 9]
    """

    def __init__(
        self,
        num_frames: int,
        *,
        axis: int = 0,
        concatenate: bool = False,
        padding: Padding = "repeat",
        stride: int = 1,
        newest_first: bool = False,
        keep_raw: bool = False,
    ) -> None:
        self.padding = padding
        self.num_frames = checks.count("num_frames", num_frames, high=checks.MAX_WINDOW)
        self.axis = checks.integer("axis", axis)
        self.concatenate = checks.flag("concatenate", concatenate)
        self.stride = checks.count("stride", stride, high=checks.MAX_WINDOW)
        self.newest_first = checks.flag("newest_first", newest_first)
        self.keep_raw = checks.flag("keep_raw", keep_raw)
        if (size := (self.num_frames - 1) * self.stride + 1) > checks.MAX_WINDOW:
            raise ValueError(
                f"num_frames={num_frames} with stride={stride} spans {size:,} steps. Lower "
                f"either, to span at most {checks.MAX_WINDOW:,}."
            )

    @property
    def lags(self) -> np.ndarray:  # type: ignore[override]
        lags = np.arange(self.num_frames) * self.stride
        return lags if self.newest_first else lags[::-1]

    def slot_axis(self, shape: tuple[int, ...]) -> int:
        return checks.axis("axis", self.axis, len(shape) + 1 - self.concatenate, shape)

    def combine(self, window: Any) -> jax.Array:
        if not self.concatenate:
            return window
        shape, axis = window.shape, self.axis % (window.ndim - 1)
        return window.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])

    def newest(self, output: jax.Array) -> jax.Array:
        axis, slot = self.axis % output.ndim, 0 if self.newest_first else self.num_frames - 1
        if not self.concatenate:
            return jax.lax.index_in_dim(output, slot, axis, keepdims=False)
        width = output.shape[axis] // self.num_frames
        return jax.lax.slice_in_dim(output, slot * width, (slot + 1) * width, axis=axis)

    def storage_parts(self, state: PyTree, spec: PyTree) -> Iterator[Part]:
        return (x._replace(time_axis=self.axis) for x in super().storage_parts(state, spec))

    def output_spec(self, spec: PyTree) -> PyTree:
        def stack(xp: ModuleType, bound: Any) -> Any:
            frames = xp.broadcast_to(bound, (len(self.lags), *bound.shape))
            return self.combine(xp.moveaxis(frames, 0, self.slot_axis(bound.shape)))

        return jax.tree.map(lambda leaf: rearranged(stack, padded_spec(self, leaf)), spec)

    def padding_mask(self, first: Any, *, time_axis: int = 0) -> jax.Array:
        """Which slots of `offline`'s stacks are padding.

        Args:
            first: Where episodes start.
            time_axis: The axis of `first` that is time.

        Returns:
            Bools `[*first.shape, num_frames]`.

        >>> jf.FrameStack(2).padding_mask([1, 0]).tolist()
        [[True, False], [False, False]]
        """
        _, first, time_axis = check_stored((), first, time_axis)
        age = episode_age(first, time_axis)[..., None]
        return jnp.expand_dims(jnp.asarray(lags_of(self), jnp.int32), range(first.ndim)) > age
