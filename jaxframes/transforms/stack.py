"""Frame stacking."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.core import checks
from jaxframes.core.specs import Spec, rearranged
from jaxframes.core.stream import check_stored
from jaxframes.core.trees import PyTree
from jaxframes.transforms.ring import Window, episode_age


class FrameStack(Window):
    """The last few frames, leaf by leaf and in their own dtype.

    A stack never holds a frame of an earlier episode: until there are enough, it is padded.

    Args:
        num_frames: How many frames.
        axis: Where they go, counted within one env's frame.
        concatenate: Join along an existing axis, instead of making a new one.
        padding: "repeat" (the episode's first frame), "zeros" or a number.
        stride: Take every `stride`-th past frame.
        newest_first: Reverse the order, which is oldest first.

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
        padding: str | float = "repeat",
        stride: int = 1,
        newest_first: bool = False,
    ) -> None:
        super().__init__(padding)
        self.num_frames = checks.count("num_frames", num_frames, high=checks.MAX_WINDOW)
        self.axis = checks.integer("axis", axis)
        self.concatenate = checks.flag("concatenate", concatenate)
        self.stride = checks.count("stride", stride, high=checks.MAX_WINDOW)
        self.newest_first = checks.flag("newest_first", newest_first)
        if self._size > checks.MAX_WINDOW:
            raise ValueError(
                f"num_frames={num_frames} with stride={stride} spans {self._size:,} steps. Lower "
                f"either, to span at most {checks.MAX_WINDOW:,}."
            )

    @property
    def _lags(self) -> np.ndarray:
        lags = np.arange(self.num_frames) * self.stride
        return lags if self.newest_first else lags[::-1]

    def _axis(self, frame_shape: tuple[int, ...]) -> int:
        return checks.axis("axis", self.axis, len(frame_shape) + 1 - self.concatenate, frame_shape)

    def _joined(self, window: Any, axis: int) -> Any:
        if not self.concatenate:
            return window
        shape = window.shape
        return window.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])

    def _newest(self, stacked: jax.Array, lead: int) -> jax.Array:
        """The latest frame of a stack with `lead` batch axes."""
        axis = lead + self.axis % (stacked.ndim - lead)
        slot = 0 if self.newest_first else self.num_frames - 1
        if not self.concatenate:
            return jax.lax.index_in_dim(stacked, slot, axis, keepdims=False)
        width = stacked.shape[axis] // self.num_frames
        return jax.lax.slice_in_dim(stacked, slot * width, (slot + 1) * width, axis=axis)

    def output_spec(self, spec: PyTree) -> PyTree:
        def stack(xp: Any, bound: Any) -> Any:
            axis, frames = self._axis(bound.shape), (self.num_frames, *bound.shape)
            return self._joined(xp.moveaxis(xp.broadcast_to(bound, frames), 0, axis), axis)

        def stack_leaf(leaf: Spec) -> Spec:
            return rearranged(stack, self._padded(leaf))

        return jax.tree.map(stack_leaf, spec)

    def padding_mask(self, first: Any, *, time_axis: int = 0) -> jax.Array:
        """Which slots of `offline`'s stacks are padding, as bools `[*first.shape, num_frames]`.

        >>> jf.FrameStack(2).padding_mask([1, 0]).tolist()
        [[True, False], [False, False]]
        """
        _, first, time_axis = check_stored((), first, time_axis)
        age = episode_age(first, time_axis)[..., None]
        return jnp.expand_dims(jnp.asarray(self._lags, jnp.int32), range(first.ndim)) > age
