"""A running mean and variance that stay accurate in float32."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxframes.base import checks
from jaxframes.base.precision import float_parts, is_wide_integer
from jaxframes.base.trees import PyTree, as_arrays, is_number_list, nodes
from jaxframes.core.statistics import Pool, Pooled
from jaxframes.streams.stateless import float_dtype


class Statistics(NamedTuple):
    """The running statistics of one array.

    Attributes:
        mean: Over all samples so far, with the shape of one.
        variance: Likewise.
        count: The number of samples, as a float.
        rounding: What rounding has dropped from the mean, the variance and the count. Without it
            a float32 mean stops moving after about 2**24 samples.
    """

    mean: jax.Array
    variance: jax.Array
    count: Any = 1.0
    rounding: Any = None


class ByMoments(Pooled):
    """What `Normalize` and `NormalizeReward` share."""

    def __init__(
        self,
        *,
        epsilon: float = 1e-8,
        clip: float | None = None,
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
        # The parallel update of Chan et al. (1979). A sample with a bad element is left out whole.
        old, rest = statistics, None
        if is_wide_integer(samples.dtype):
            samples, rest = float_parts(samples)
        samples = samples.astype(old.mean.dtype)
        in_range = jnp.abs(samples) <= self.max_magnitude
        total = pool.where(jnp.all(in_range, axis=range(1, samples.ndim))).sum

        added = total(jnp.ones(len(samples), old.mean.dtype))
        offsets = samples - old.mean[None] - old.rounding[0][None]
        shift = total(offsets) / jnp.maximum(added, 1)
        # A second pass takes out the first one's rounding, which a large mean makes large.
        residuals = offsets - shift[None]
        residuals = residuals if rest is None else residuals + rest.astype(residuals.dtype)
        bias, spread = (total(x) / jnp.maximum(added, 1) for x in (residuals, residuals**2))
        rough, shift, spread = shift, shift + bias, jnp.maximum(spread - bias**2, 0)

        count, count_rounding = _add(old.count, old.rounding[2], added)
        new_share, old_share = (n / jnp.maximum(count, 1) for n in (added, old.count))
        mean, mean_rounding = _add(old.mean, old.rounding[0], new_share * shift)
        if rest is not None:  # What the first of these shifts rounded away.
            mean, mean_rounding = _add(mean, mean_rounding, new_share * (bias - (shift - rough)))
        change = new_share * (spread - old.variance + old_share * shift**2)
        variance, variance_rounding = _add(old.variance, old.rounding[1], change)
        return Statistics(mean, variance, count, (mean_rounding, variance_rounding, count_rounding))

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


def _add(total: jax.Array, dropped: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A compensated sum, by Knuth's two-sum."""
    change = change + dropped
    new = total + change
    taken = new - total
    return new, (total - (new - taken)) + (change - taken)


def _completed(mean: jax.Array, variance: jax.Array, count: Any) -> Statistics:
    fields = mean, variance, jnp.asarray(count, mean.dtype)
    return Statistics(*fields, rounding=tuple(map(jnp.zeros_like, fields)))


def as_statistics(given: Any, counted: bool = False) -> PyTree:
    """A pytree of `Statistics`, also from means and variances as other libraries keep them.

    If `counted`, they must say how many samples they are of.
    """
    if isinstance(given, Statistics):
        return _from_moments(*given[:3]) if given.rounding is None else given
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
