"""Transforms of images."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxframes.base import checks
from jaxframes.base.precision import as_float, integer_means, is_wide_integer
from jaxframes.core.capabilities import OnImages
from jaxframes.core.specs import Box, Spec, numpy_for, rearranged
from jaxframes.streams.stateless import Stateless


def _pair(name: str, value: Any) -> tuple[int, int]:
    if np.ndim(value) != 1 or len(value) != 2:
        raise ValueError(f"{name}={value!r:.80} is not a pair. Pass one for height and width.")
    return checks.integer(name, value[0]), checks.integer(name, value[1])


def _image_axes(axes: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, int]:
    rows, columns = (checks.axis("axes", axis, len(shape), shape) for axis in axes)
    if rows == columns:
        raise ValueError(f"axes={axes} names one axis twice. Pass those of height and width.")
    return rows, columns


def _area_shares(old: int, new: int) -> np.ndarray:
    """`[old, new]`: the share of each new pixel that each old one covers."""
    # In units of 1 / (old * new) all edges are whole, so pixels that only touch share exactly 0.
    starts, new_starts = np.arange(old)[:, None] * new, np.arange(new)[None] * old
    overlap = np.minimum(starts + new, new_starts + old) - np.maximum(starts, new_starts)
    return np.maximum(overlap, 0) / old


def _linear_shares(old: int, new: int) -> np.ndarray:
    """The same for the triangle that `jax.image.resize` uses, but in 64 bits."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    shares = np.maximum(1 - abs(centres[None] - np.arange(old)[:, None]) / max(old / new, 1), 0)
    return shares / shares.sum(axis=0)


def _finite(y: jax.Array) -> jax.Array:
    return jnp.clip(y, jnp.finfo(y.dtype).min, jnp.finfo(y.dtype).max)


class _Blend(Stateless, OnImages):
    """Makes each output a weighted mean of inputs, in their dtype and within their bounds."""

    @staticmethod
    def _narrowed(y: jax.Array, dtype: DTypeLike) -> jax.Array:
        return (y if jnp.issubdtype(dtype, jnp.floating) else jnp.round(y)).astype(dtype)

    def _spec(self, spec: Spec) -> Spec:
        xp = numpy_for(spec.low, spec.high)
        return Box(xp.min(spec.low), xp.max(spec.high), super()._spec(spec).shape, spec.dtype)


class Grayscale(_Blend):
    """Turns RGB into luminance, in the same dtype. Integers are rounded.

    Args:
        axis: The axis of the three channels.
        keepdims: Keep that axis, with one channel.
        weights: Those of red, green and blue. The default is Gymnasium's, after ITU-R BT.709.

    >>> jf.Grayscale()(jnp.full((1, 2, 3), 255, jnp.uint8)).tolist()
    [[255, 255]]
    """

    def __init__(
        self,
        *,
        axis: int = -1,
        keepdims: bool = False,
        weights: Sequence[float] = (0.2125, 0.7154, 0.0721),
    ) -> None:
        self.axis = checks.integer("axis", axis)
        self.keepdims = checks.flag("keepdims", keepdims)
        self.weights = tuple(np.ravel(checks.number("weights", weights, 0, 1)).tolist())
        if len(self.weights) != 3 or abs(sum(self.weights) - 1) > 1e-3:
            raise ValueError(f"weights={weights!r:.80} is not a mean. Pass three that sum to 1.")

    @property
    def axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.axis,)

    def _apply(self, x: jax.Array) -> jax.Array:
        axis = checks.axis("axis", self.axis, x.ndim, x.shape)
        if x.shape[axis] != 3:
            raise ValueError(
                f"Grayscale needs three channels on axis={self.axis}, but the value has shape "
                f"{x.shape}. Pass the channel axis, or pick the image with OnEntry."
            )
        if is_wide_integer(x.dtype):
            y = integer_means(x, {axis: numpy_for(self.weights).array(self.weights)[:, None]})
            return y if self.keepdims else y.squeeze(axis)
        wide = as_float(x)
        channels = (jax.lax.index_in_dim(wide, i, axis, self.keepdims) for i in range(3))
        # Zero times an infinity would be NaN.
        terms = [jnp.where(w == 0, 0, c) * w for c, w in zip(channels, self.weights, strict=True)]
        y = sum(terms[1:], terms[0])
        if x.dtype == wide.dtype:  # Rounding must not take a mean of finite values to infinity.
            y = jnp.where(jnp.isfinite(jnp.stack(terms)).all(axis=0), _finite(y), y)
        return self._narrowed(y, x.dtype)


class Resize(_Blend):
    """Resizes an image, in the same dtype. Integers are rounded.

    An infinity or a NaN, as in a depth image, reaches only the outputs that cover it.

    Args:
        size: `(height, width)`, or one number for both.
        method: "linear" or "nearest", as in `jax.image.resize`. "area" gives the mean of what each
            output pixel covers, as Gymnasium does when it shrinks an image.
        axes: Those of height and width.

    >>> jf.Resize((2, 3))(jnp.zeros((8, 8, 3), jnp.uint8)).shape
    (2, 3, 3)
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        method: Literal["linear", "nearest", "area"] = "linear",
        axes: Sequence[int] = (0, 1),
    ) -> None:
        sides = _pair("size", size if np.ndim(size) else (size, size))
        self.size = tuple(checks.count("size", side) for side in sides)
        self.method = checks.choice("method", method, ("linear", "nearest", "area"))
        self.axes = _pair("axes", axes)

    def _apply(self, x: jax.Array) -> jax.Array:
        sizes = dict(zip(_image_axes(self.axes, x.shape), self.size, strict=True))
        shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]

        def resize(image: jax.Array) -> jax.Array:
            image = as_float(image)
            if self.method != "area":
                return jax.image.resize(image, shape, self.method)
            for axis, size in sizes.items():
                shares = _area_shares(image.shape[axis], size).astype(image.dtype)
                averaged = jnp.tensordot(image, shares, (axis, 0), precision="highest")
                image = jnp.moveaxis(averaged, -1, axis)
            return image

        if self.method == "nearest":
            return jax.image.resize(x, shape, "nearest")
        if is_wide_integer(x.dtype):
            shares_of = _area_shares if self.method == "area" else _linear_shares
            return integer_means(x, {at: shares_of(x.shape[at], n) for at, n in sizes.items()})
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return self._narrowed(resize(x), x.dtype)
        # The resize is a matrix product, in which zero times an infinity would spoil every output.
        y = _finite(resize(jnp.where(jnp.isfinite(x), x, 0)))
        too_high, too_low = resize(~(x < jnp.inf)) > 0, resize(~(x > -jnp.inf)) > 0
        y = jnp.where(too_high, jnp.inf, jnp.where(too_low, -jnp.inf, y))
        return jnp.where(too_high & too_low, np.nan, y).astype(x.dtype)


class Crop(Stateless, OnImages):
    """Cuts a rectangle out of each image.

    Args:
        top: Its first row.
        left: Its first column.
        height: The number of rows.
        width: The number of columns.
        axes: The image's axes of height and width.

    Raises:
        ValueError: If the rectangle reaches outside the image.

    >>> jf.Crop(top=1, left=0, height=1, width=2)([[1, 2, 3], [4, 5, 6]]).tolist()
    [[4, 5]]
    """

    def __init__(
        self, top: int, left: int, height: int, width: int, *, axes: Sequence[int] = (0, 1)
    ) -> None:
        self.top, self.left = checks.count("top", top, low=0), checks.count("left", left, low=0)
        self.height, self.width = checks.count("height", height), checks.count("width", width)
        self.axes = _pair("axes", axes)

    def _apply(self, x: Any) -> Any:
        rows, columns = _image_axes(self.axes, x.shape)
        bottom, right = self.top + self.height, self.left + self.width
        if bottom > x.shape[rows] or right > x.shape[columns]:
            raise ValueError(
                f"{self!r} reaches row {bottom} and column {right} of an image that is "
                f"{x.shape[rows]} by {x.shape[columns]}. Lower top, left, height or width."
            )
        cuts = {rows: slice(self.top, bottom), columns: slice(self.left, right)}
        return x[tuple(cuts.get(axis, slice(None)) for axis in range(x.ndim))]

    def _spec(self, spec: Spec) -> Spec:
        return rearranged(lambda _, bound: self._apply(bound), spec)


class MoveAxis(Stateless):
    """Moves an axis. The default turns channels last into channels first.

    Args:
        source: The axis to move, within one env's value.
        destination: Where it goes.

    >>> jf.MoveAxis()(jnp.zeros((8, 8, 3))).shape
    (3, 8, 8)
    """

    def __init__(self, source: int = -1, destination: int = 0) -> None:
        self.source = checks.integer("source", source)
        self.destination = checks.integer("destination", destination)

    def _apply(self, x: Any, xp: ModuleType = jnp) -> Any:
        source = checks.axis("source", self.source, x.ndim, x.shape)
        return xp.moveaxis(x, source, checks.axis("destination", self.destination, x.ndim, x.shape))

    def _spec(self, spec: Spec) -> Spec:
        return rearranged(lambda xp, bound: self._apply(bound, xp), spec)
