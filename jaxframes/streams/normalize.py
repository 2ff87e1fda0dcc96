"""Normalization of observations, by statistics that a whole batch shares."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxframes.base.precision import float_parts, is_wide_integer
from jaxframes.base.trees import Path, PyTree, as_arrays, get_entry
from jaxframes.core.specs import Box, Spec
from jaxframes.core.statistics import Pooled, Shared, with_sample_axes
from jaxframes.core.stream import Part, StreamTransform
from jaxframes.core.transform import Key
from jaxframes.streams.moments import ByMoments
from jaxframes.streams.stateless import float_dtype
from jaxframes.streams.statistics import Statistics


class Normalizer(Pooled, StreamTransform[Shared]):
    """A stream that learns statistics of its values, pooled over the batch, and can be frozen.

    A subclass gives `empty`, `update` and `apply`, as `Pooled` describes them. Each observation
    counts once, an episode's first and last included, and before it is itself scaled.

    >>> class ByPeak(jf.Normalizer):
    ...     def empty(self, shape, dtype):
    ...         return jnp.zeros(shape, dtype)
    ...
    ...     def update(self, peak, samples, pool):
    ...         return jnp.maximum(peak, pool.max(abs(samples)))
    ...
    ...     def apply(self, peak, x):
    ...         return x / jnp.maximum(peak, 1e-6)
    >>> state, _ = ByPeak().init(4.0)
    >>> float(ByPeak().step(state, 1.0)[1])
    0.25
    """

    takes_pytrees = True

    def init(self, x: PyTree, *, key: Key = None) -> tuple[Shared, PyTree]:
        return self.step(self.start_statistics(as_arrays(x)), x)

    def step(
        self, state: Shared, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[Shared, PyTree]:
        x = as_arrays(x)
        state = self.add_samples(state, [x], [True])
        return state, self.apply_statistics(state, x)

    def step_with_final(
        self, state: Any, x: Any, final_x: Any, first: ArrayLike, key: Key
    ) -> tuple[PyTree, PyTree, PyTree]:
        state = self.add_samples(state, [x, final_x], [True, first])
        return state, self.apply_statistics(state, x), self.apply_statistics(state, final_x)

    def storage_parts(self, state: Shared, spec: PyTree) -> Iterator[Part]:
        def on_leaf(path: Path) -> StreamTransform | None:
            if self.statistics is None:
                return None
            alone = self._replace(statistics=get_entry(self.statistics, path))
            return with_sample_axes(alone, False)

        yield Part(self, on_leaf=on_leaf)


class Normalize(ByMoments, Normalizer):
    """Observation normalization: `(x - mean) / sqrt(variance + epsilon)`, by running statistics.

    The statistics pool all envs and a group's members, and no reset clears them. Each
    observation counts once, an episode's first and last included. Integers become float32. An
    element that has never varied is centered, and not scaled. A reading that is NaN, or a million
    times its element's usual size, is left out of that element's statistics.

    Args:
        epsilon: Added to the variance.
        clip: Limit the output to `±clip`. None sets no limit.
        max_magnitude: Also leave out each reading beyond this.
        keep_raw: Also put the unscaled observations into `info`. `Replay` then stores those, and
            scales each draw by the statistics that `sample` is given.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.Normalize()).vectorize(8)
    >>> state, _ = env.init(key)
    >>> (statistics,) = jf.get_statistics(state)
    >>> statistics.mean.shape, int(statistics.count)
    ((4,), 8)
    """

    def apply(self, statistics: Statistics, x: jax.Array) -> jax.Array:
        if self._passes_integers and not jnp.issubdtype(x.dtype, jnp.inexact):
            return x.astype(float_dtype(x.dtype))
        mean, rounding = (
            jnp.broadcast_to(a, x.shape) for a in (statistics.mean, statistics.rounding[0])
        )
        if is_wide_integer(x.dtype):  # Such as a clock, whose changes float32 would round away.
            bulk, rest = (part.astype(mean.dtype) for part in float_parts(x))
            centred = bulk - mean + (rest - rounding)
        else:
            centred = x.astype(mean.dtype) - mean
        return self._scaled(x, centred, statistics)

    def output_spec(self, spec: PyTree) -> PyTree:
        def standardized(leaf: Spec) -> Spec:
            limit = jnp.inf if self.clip is None else self.clip
            return Box(-limit, limit, leaf.shape, float_dtype(leaf.dtype))

        jax.eval_shape(lambda: self.start_statistics(spec))  # Refuses frozen ones that do not fit.
        return jax.tree.map(standardized, spec)
