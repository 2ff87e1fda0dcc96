"""The statistics of the built-in normalizers, also from the forms that other libraries keep."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_arrays, is_number_list, nodes

SPREADS = "variance", "var", "std"
LEAST_STD = 1e-8  # LeRobot's divisor for an element that never varied.


class Statistics(NamedTuple):
    """The running statistics of one array.

    Attributes:
        mean: Over all samples so far, with the shape of one.
        variance: Likewise.
        count: The number of samples, as a float. Statistics need one to go on learning.
        rounding: What rounding has dropped from the mean, the variance, the count and the counts.
            Without it a float32 mean stops moving after about 2**24 samples.
        counts: Each element's count, without the samples in which it was NaN or had blown up.
    """

    mean: jax.Array
    variance: jax.Array
    count: Any = None
    rounding: Any = None
    counts: Any = None


def completed(mean: jax.Array, variance: jax.Array, count: Any) -> Statistics:
    count = jnp.asarray(count, mean.dtype)
    counts = jnp.broadcast_to(count, mean.shape)
    rounding = tuple(map(jnp.zeros_like, (mean, variance, count, counts)))
    return Statistics(mean, variance, count, rounding, counts)


def as_statistics(given: Any, counted: bool = False, epsilon: Any = None) -> PyTree:
    """A pytree of `Statistics`, also from means and variances as other libraries keep them.

    If `counted`, they must say how many samples they are of. `epsilon` is added to each variance
    that is not given as a `std`.
    """
    if isinstance(given, Statistics):
        if given.counts is not None:
            return given if epsilon is None else given._replace(variance=given.variance + epsilon)
        is_counted = counted or given.count is not None
        return _from_moments(*given[:2], _count(given._asdict()) if is_counted else 1, epsilon)
    is_array = hasattr(given, "shape") or (is_number_list(given) and len(given) != 2)
    if not is_array and not nodes(given, Statistics):
        fields, name = _record(given)
        if name:
            spread = jax.tree.map(lambda x: checks.number(name, x, 0), as_arrays(fields[name]))
            if name == "std":
                spread = jax.tree.map(lambda x: jnp.where(x == 0, LEAST_STD, x) ** 2, spread)
                epsilon = None
            return _from_moments(fields["mean"], spread, _count(fields) if counted else 1, epsilon)
        # A pair of tuples could be two means and two variances, or two pairs of one of each.
        if type(given) in (tuple, list) and len(given) == 2 and type(given[0]) is not tuple:
            return _from_moments(given[0], given[1], _count({}) if counted else 1, epsilon)
        is_array = not isinstance(given, Mapping)
    if is_array:
        raise ValueError(
            f"statistics={given!r:.80} are not understood. Pass what get_statistics gave, or "
            "{'mean': ..., 'variance': ...}, each shaped like the observation."
        )
    return jax.tree.map(
        lambda x: as_statistics(x, counted, epsilon), given, is_leaf=lambda node: node is not given
    )


def foreign_parts(given: Any) -> list[Any]:
    """The records within `given` that have a `var` or a `std`, as other libraries' do."""
    parts = jax.tree.leaves(given, is_leaf=lambda node: bool(_record(node)[1]))
    return [part for part in parts if _record(part)[1] in ("var", "std")]


def _record(given: Any) -> tuple[Mapping[str, Any], str | None]:
    """The fields of a dict or an object, and the name of its spread if it has a mean and one."""
    if hasattr(given, "shape") or nodes(given, Statistics):  # An array has methods of these names.
        return {}, None
    fields = given
    if not isinstance(given, Mapping):
        fields = {x: getattr(given, x) for x in ("mean", "count", *SPREADS) if hasattr(given, x)}
    return fields, next((name for name in SPREADS if name in fields and "mean" in fields), None)


def _count(fields: Mapping[str, Any]) -> Any:
    if not isinstance(
        count := fields.get("count"), int | float | np.number | np.ndarray | jax.Array
    ):
        raise ValueError(
            f"statistics have count={count!r}, so the first new samples would replace them. Pass "
            "what get_statistics gave, or jf.Statistics(mean, variance, count)."
        )
    return count


def _from_moments(means: PyTree, variances: PyTree, count: Any, epsilon: Any) -> PyTree:
    def one(mean: Any, variance: Any) -> Statistics:
        mean = jnp.asarray(checks.number("mean", mean), float)
        variance = jnp.asarray(checks.number("variance", variance, 0), float)
        checks.broadcasts("variance", variance, mean.shape)
        variance += 0 if epsilon is None else epsilon
        return completed(mean, jnp.broadcast_to(variance, mean.shape), count)

    return checks.map_with(one, as_arrays(means), "variance", variances)
