"""Sensor noise and bias."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxframes.base import checks
from jaxframes.base.precision import as_float
from jaxframes.base.trees import Numbers, PyTree, as_arrays, is_number_list, select
from jaxframes.core.specs import Box, Spec, describe, numpy_for
from jaxframes.core.stream import StreamTransform, require_key
from jaxframes.core.transform import Key
from jaxframes.streams.stateless import broadcast_like


class Noise(StreamTransform):
    """Observation or action noise: adds independent noise to each element.

    Args:
        scale: The standard deviation, or the half-width of uniform noise. It may be an array, or
            a pytree like the value, in which None leaves an entry alone.
        distribution: "normal" or "uniform".
        resample: "step" draws at each step. "episode" draws at each start, which gives a bias.

    Raises:
        ValueError: For a value that is not floating point, or that `scale` does not fit.

    >>> _, y = jf.Noise(0.1, distribution="uniform").init(jnp.zeros(3), key=key)
    >>> bool(jnp.all(abs(y) <= 0.1))
    True
    """

    stochastic = True

    def __init__(
        self,
        scale: Any,
        *,
        distribution: Literal["normal", "uniform"] = "normal",
        resample: Literal["step", "episode"] = "step",
    ) -> None:
        self._num_parts = len(scale) if isinstance(scale, tuple) and _is_numbers(scale) else None
        self.scale = jax.tree.map(
            lambda one: checks.number("scale", one, 0),
            scale,
            is_leaf=lambda node: _is_numbers(node) or scale is None,
        )
        self.distribution = checks.choice("distribution", distribution, ("normal", "uniform"))
        self.resample = checks.choice("resample", resample, ("step", "episode"))
        self.draws_each_episode = resample == "episode"

    @property
    def takes_pytrees(self) -> bool:  # type: ignore[override]
        return bool(self._num_parts) or not jax.tree_util.all_leaves([self.scale])

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        return self.step(None, x, key=key)

    def step(
        self, state: PyTree, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        x = as_arrays(x)
        leaves, structure = jax.tree.flatten(x)
        keys = structure.unflatten(jax.random.split(require_key(self, key), len(leaves)))
        # Kept unscaled, so that a curriculum's new scale acts at once.
        units = self._map(lambda _, x, key: self._unit(x, key), x, keys, otherwise=lambda _: None)
        if state is not None:
            units = select(checks.flags("first", first, ()), units, state)
        return units if self.resample == "episode" else None, self._map(_noisy, x, units)

    def _unit(self, x: jax.Array, key: jax.Array) -> jax.Array:
        checks.floating(self, x.dtype)
        wide = as_float(x).dtype  # A draw in 16 bits is biased, and has no tails.
        if self.distribution == "normal":
            unit = jax.random.normal(key, x.shape, wide)
        else:
            unit = jax.random.uniform(key, x.shape, wide, -1, 1)
        return unit.astype(x.dtype) if self.resample == "episode" else unit

    def _map(
        self, fn: Callable[..., Any], x: PyTree, *others: PyTree, otherwise: Any = lambda x: x
    ) -> PyTree:
        """`fn(scale, array, ...)` for each array of `x` that has a scale."""
        if isinstance(x, tuple) and len(x) == self._num_parts:
            raise ValueError(
                f"scale={self.scale} is a tuple as long as the value {describe(x)}. For one array "
                "that scales each entry alike, pass a list. Otherwise give each entry a jnp.array."
            )
        scales, structure = jax.tree.flatten(self.scale, is_leaf=lambda node: node is None)
        try:
            entries = [structure.flatten_up_to(tree) for tree in (x, *others)]
        except ValueError as error:
            raise ValueError(
                f"scale={self.scale!r:.80} does not fit the value {describe(x)}. Pass a scale for "
                "each entry, and None for one to leave alone. With agents, it is one agent's."
            ) from error

        def on_entry(scale: Any, entry: PyTree, *more: PyTree) -> PyTree:
            if scale is None:
                return otherwise(entry)
            return jax.tree.map(lambda *leaves: fn(scale, *leaves), entry, *more)

        return structure.unflatten(map(on_entry, scales, *entries))

    def output_spec(self, spec: PyTree) -> PyTree:
        def wider(scale: Any, leaf: Spec) -> Spec:
            xp = numpy_for(leaf.low, leaf.high, scale)
            reach = xp.broadcast_to(scale, leaf.shape).astype(float)
            low, high = leaf.low.astype(float), leaf.high.astype(float)
            if self.distribution == "normal":
                reach = xp.where(reach > 0, np.inf, reach)
            return Box(low - reach, high + reach, leaf.shape, leaf.dtype)

        super().output_spec(spec)  # Raises now for what `step` would refuse.
        return self._map(wider, spec)


def _noisy(scale: Numbers, x: jax.Array, unit: jax.Array) -> jax.Array:
    wide = as_float(x)
    return (wide + broadcast_like("scale", scale, wide) * as_float(unit)).astype(x.dtype)


def _is_numbers(value: object) -> bool:
    """Whether this is one array written as lists or tuples, and not a pytree of scales."""
    return isinstance(value, tuple | list) and is_number_list(
        [[0] if _is_numbers(part) else part for part in value]
    )
