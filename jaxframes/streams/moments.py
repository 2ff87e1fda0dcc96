"""A running mean and variance that stay accurate in float32."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxframes.base import checks
from jaxframes.base.ownership import package_of
from jaxframes.base.precision import compensated_add, float_parts, is_wide_integer
from jaxframes.base.trees import PyTree
from jaxframes.core.statistics import Pool, Pooled
from jaxframes.streams.blow_ups import judged
from jaxframes.streams.stateless import float_dtype
from jaxframes.streams.statistics import Statistics, as_statistics, completed, foreign_parts


class Unstated(float):
    """A default, as against the same number from a user."""


USUAL_CLIP = Unstated(10.0)
HEADROOM = 2.0**16  # So that a sum of large squares does not overflow.


class ByMoments(Pooled):
    """What `Normalize` and `NormalizeReward` share."""

    _passes_integers = False  # As brax does, with its statistics.

    def __init__(
        self,
        *,
        epsilon: float = 1e-8,
        clip: float | None = USUAL_CLIP,
        max_magnitude: float = math.inf,
        keep_raw: bool = False,
    ) -> None:
        self.keep_raw = checks.flag("keep_raw", keep_raw)
        self.epsilon = checks.number("epsilon", epsilon, 0)
        self.clip = None if clip is None else checks.number("clip", clip, 0)
        self.max_magnitude = checks.number("max_magnitude", max_magnitude, 0)
        self._is_clip_stated = not isinstance(clip, Unstated)

    def _limits(self) -> dict[str, ArrayLike]:
        limits = {name: getattr(self, name) for name in ("epsilon", "clip", "max_magnitude")}
        return {name: value for name, value in limits.items() if value is not None}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Statistics:
        for name, value in self._limits().items():
            checks.broadcasts(name, value, shape)
        dtype = np.float64 if dtype == np.float64 else np.float32
        return completed(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), count=0)

    def update(self, statistics: Statistics, samples: jax.Array, pool: Pool) -> Statistics:
        # The parallel update of Chan et al. (1979). A bad element is left out by itself.
        old, rest = statistics, None
        if is_wide_integer(samples.dtype):
            samples, rest = float_parts(samples)
        samples = samples.astype(old.mean.dtype)
        num_samples = pool.sum(jnp.ones(len(samples), samples.dtype))
        old, limit, added, shift = judged(old, samples, pool, num_samples, self.max_magnitude)

        def total(values: jax.Array) -> jax.Array:
            return pool.sum(jnp.where(jnp.abs(samples) <= limit[None], values, 0))

        # This pass takes out the rounding of `shift`, which a large mean makes large.
        residuals = samples - old.mean[None] - old.rounding[0][None] - shift[None]
        residuals = residuals if rest is None else residuals + rest.astype(residuals.dtype)
        bias = total(residuals) / jnp.maximum(added, 1)
        spread = total((residuals / HEADROOM) ** 2) / jnp.maximum(added, 1) * HEADROOM**2
        rough, shift, spread = shift, shift + bias, jnp.maximum(spread - bias**2, 0)

        count, count_rounding = compensated_add(old.count, old.rounding[2], num_samples)
        counts, counts_rounding = compensated_add(old.counts, old.rounding[3], added)
        new_share, old_share = (n / jnp.maximum(counts, 1) for n in (added, old.counts))
        mean, mean_rounding = compensated_add(old.mean, old.rounding[0], new_share * shift)
        if rest is not None:  # What the first of these shifts rounded away.
            mean, mean_rounding = compensated_add(
                mean, mean_rounding, new_share * (bias - (shift - rough))
            )
        change = new_share * (spread - old.variance + old_share * shift**2)
        variance, variance_rounding = compensated_add(old.variance, old.rounding[1], change)
        rounding = mean_rounding, variance_rounding, count_rounding, counts_rounding
        return Statistics(mean, variance, count, rounding, counts)

    def fitted_statistics(self, given: PyTree, empty: PyTree) -> PyTree:
        """Those of a channel, say, hold for each of its pixels."""

        def fitted(one: Any, like: Statistics) -> Any:
            shape, needed = jnp.shape(one.mean), like.mean.shape
            pairs = zip(shape[::-1], needed[::-1], strict=False)
            if len(shape) > len(needed) or any(a not in (1, b) for a, b in pairs):
                return one
            return jax.tree.map(lambda x, y: jnp.broadcast_to(x, y.shape), one, like)

        if jax.tree.structure(given) != jax.tree.structure(empty):
            return given
        return jax.tree.map(fitted, given, empty, is_leaf=lambda x: isinstance(x, Statistics))

    def frozen(self, statistics: PyTree) -> Self:
        if not (foreign := foreign_parts(statistics)):
            return super().frozen(as_statistics(statistics))
        if not self._is_clip_stated:
            raise ValueError(
                f"statistics with a 'std' or a 'var' are another library's, but {self!r} does not "
                "say how that clips. Pass clip=None for brax, Gymnasium or LeRobot, and "
                "Stable-Baselines3's own limit, which by default is clip=10."
            )
        # Each variance becomes the square of its owner's divisor, to which nothing is added.
        theirs = self._replace(statistics=as_statistics(statistics, epsilon=self.epsilon))
        is_braxs = any(package_of(type(part)) == "brax" for part in foreign)
        return theirs._replace(epsilon=0.0, _passes_integers=is_braxs)

    def _going_on_from(self, statistics: PyTree) -> Self:
        return self._replace(_saved=as_statistics(statistics, counted=True))

    def _scaled(self, x: jax.Array, centred: jax.Array, statistics: Statistics) -> jax.Array:
        mean, variance = (jnp.broadcast_to(one, x.shape) for one in statistics[:2])
        # Rounding leaves a constant a little variance.
        is_constant = variance <= jnp.minimum((2e-6 * mean) ** 2, self.epsilon)
        scale = jax.lax.rsqrt(jnp.where(is_constant, 1, variance + self.epsilon))
        y = centred.astype(scale.dtype) * scale
        if self.clip is not None:
            y = jnp.clip(y, -self.clip, self.clip)
        return y.astype(float_dtype(x.dtype))
