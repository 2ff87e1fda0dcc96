"""A running mean and variance that stay accurate in float32."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxframes.base import checks
from jaxframes.base.precision import compensated_add, float_parts, is_wide_integer
from jaxframes.base.trees import PyTree, as_arrays, is_number_list, nodes
from jaxframes.core.statistics import Pool, Pooled
from jaxframes.streams.stateless import float_dtype


class Statistics(NamedTuple):
    """The running statistics of one array.

    Attributes:
        mean: Over all samples so far, with the shape of one.
        variance: Likewise.
        count: The number of samples, as a float. Statistics need one to go on learning.
        rounding: What rounding has dropped from the mean, the variance, the count and the counts.
            Without it a float32 mean stops moving after about 2**24 samples.
        counts: Each element's own count, which lacks the samples in which it was not finite.
    """

    mean: jax.Array
    variance: jax.Array
    count: Any = None
    rounding: Any = None
    counts: Any = None


class ByMoments(Pooled):
    """What `Normalize` and `NormalizeReward` share."""

    def __init__(
        self,
        *,
        epsilon: float = 1e-8,
        clip: float | None = 10.0,
        max_magnitude: float = 1e9,
        keep_raw: bool = False,
    ) -> None:
        self.keep_raw = checks.flag("keep_raw", keep_raw)
        self.epsilon = checks.number("epsilon", epsilon, 0)
        self.clip = None if clip is None else checks.number("clip", clip, 0)
        self.max_magnitude = checks.number("max_magnitude", max_magnitude, 0, 1e15)

    def _limits(self) -> dict[str, ArrayLike]:
        limits = {name: getattr(self, name) for name in ("epsilon", "clip", "max_magnitude")}
        return {name: value for name, value in limits.items() if value is not None}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Statistics:
        for name, value in self._limits().items():
            checks.broadcasts(name, value, shape)
        dtype = np.float64 if dtype == np.float64 else np.float32
        return _completed(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), count=0)

    def update(self, statistics: Statistics, samples: jax.Array, pool: Pool) -> Statistics:
        # The parallel update of Chan et al. (1979). A bad element is left out by itself.
        old, rest = statistics, None
        if is_wide_integer(samples.dtype):
            samples, rest = float_parts(samples)
        samples = samples.astype(old.mean.dtype)
        in_range = jnp.abs(samples) <= self.max_magnitude

        def total(values: jax.Array) -> jax.Array:
            return pool.sum(jnp.where(in_range, values, 0))

        added = total(jnp.ones_like(samples))
        offsets = samples - old.mean[None] - old.rounding[0][None]
        shift = total(offsets) / jnp.maximum(added, 1)
        # A second pass takes out the first one's rounding, which a large mean makes large.
        residuals = offsets - shift[None]
        residuals = residuals if rest is None else residuals + rest.astype(residuals.dtype)
        bias, spread = (total(x) / jnp.maximum(added, 1) for x in (residuals, residuals**2))
        rough, shift, spread = shift, shift + bias, jnp.maximum(spread - bias**2, 0)

        count, count_rounding = compensated_add(old.count, old.rounding[2], added.max(initial=0))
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
        return super().frozen(as_statistics(statistics))

    def _going_on_from(self, statistics: PyTree) -> Self:
        return self._replace(_saved=as_statistics(statistics, counted=True))

    def _scaled(
        self, x: jax.Array, centred: jax.Array, variance: jax.Array, usable: jax.Array
    ) -> jax.Array:
        scale = jnp.where(usable, jax.lax.rsqrt(variance + self.epsilon), 1)
        y = centred.astype(scale.dtype) * scale
        if self.clip is not None:
            y = jnp.clip(y, -self.clip, self.clip)
        return y.astype(float_dtype(x.dtype))


def _completed(mean: jax.Array, variance: jax.Array, count: Any) -> Statistics:
    count = jnp.asarray(count, mean.dtype)
    counts = jnp.broadcast_to(count, mean.shape)
    rounding = tuple(map(jnp.zeros_like, (mean, variance, count, counts)))
    return Statistics(mean, variance, count, rounding, counts)


def as_statistics(given: Any, counted: bool = False) -> PyTree:
    """A pytree of `Statistics`, also from means and variances as other libraries keep them.

    If `counted`, they must say how many samples they are of.
    """
    if isinstance(given, Statistics):
        if given.counts is not None:
            return given
        is_counted = counted or given.count is not None
        return _from_moments(*given[:2], _count(given._asdict()) if is_counted else 1)
    is_array = hasattr(given, "shape") or (is_number_list(given) and len(given) != 2)
    if not is_array and not nodes(given, Statistics):
        fields = given if isinstance(given, Mapping) else _attributes(given)
        name = next((name for name in ("variance", "var", "std") if name in fields), None)
        if name and "mean" in fields:
            spread = jax.tree.map(lambda x: checks.number(name, x, 0), as_arrays(fields[name]))
            variance = jax.tree.map(lambda x: x**2, spread) if name == "std" else spread
            return _from_moments(fields["mean"], variance, _count(fields) if counted else 1)
        # A pair of tuples could be two means and two variances, or two pairs of one of each.
        if type(given) in (tuple, list) and len(given) == 2 and type(given[0]) is not tuple:
            return _from_moments(given[0], given[1], _count({}) if counted else 1)
        is_array = not isinstance(given, Mapping)
    if is_array:
        raise ValueError(
            f"statistics={given!r} are not understood. Pass what get_statistics gave, or "
            "{'mean': ..., 'variance': ...}, each shaped like the observation."
        )
    return jax.tree.map(
        lambda x: as_statistics(x, counted), given, is_leaf=lambda node: node is not given
    )


def _count(fields: Mapping[str, Any]) -> Any:
    if not isinstance(
        count := fields.get("count"), int | float | np.number | np.ndarray | jax.Array
    ):
        raise ValueError(
            f"statistics have count={count!r}, so the first new samples would replace them. Pass "
            "what get_statistics gave, or jf.Statistics(mean, variance, count)."
        )
    return count


def _attributes(record: object) -> dict[str, Any]:
    names = "mean", "variance", "var", "std", "count"
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _from_moments(means: PyTree, variances: PyTree, count: Any = 1) -> PyTree:
    def one(mean: Any, variance: Any) -> Statistics:
        mean = jnp.asarray(checks.number("mean", mean), float)
        variance = jnp.asarray(checks.number("variance", variance, 0), float)
        checks.broadcasts("variance", variance, mean.shape)
        return _completed(mean, jnp.broadcast_to(variance, mean.shape), count)

    return checks.map_with(one, as_arrays(means), "variance", variances)
