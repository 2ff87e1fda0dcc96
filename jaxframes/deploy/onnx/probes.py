"""The readings on which a file is tried: ordinary ones, and those of a sensor that has failed."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import PyTree
from jaxframes.core.specs import Box, Spec
from jaxframes.deploy.onnx.dtypes import is_float

DECISIONS, MAX_TICKS = 64, 4096  # Of the ordinary run.
ORDINARY = "ordinary readings"
LARGE = 30, 1e3, 1e10, 1e30, np.finfo(np.float64).max  # The last stands for each dtype's largest.
ODD = ["lower bounds", "upper bounds", 0, *LARGE, *(-x for x in LARGE), np.inf, -np.inf, np.nan]
SHARES = 0, 0, 0.5, 1  # Of the elements that are odd. One of them always is.


class Probe(NamedTuple):
    reading: PyTree
    first: bool
    kind: str  # What its episode's readings hold, for a message.
    may_overflow: bool = False


def probes(spec: PyTree, period: int, rng: np.random.Generator) -> Iterator[Probe]:
    def ordinary() -> PyTree:
        return jax.tree.map(lambda leaf: _random(leaf, rng), spec)

    # Restarts at the end of a decision, straight after a start, and within a decision.
    starts = 0, 2 * period, 2 * period + 1, 4 * period + 2
    for t in range(max(min(DECISIONS * period, MAX_TICKS), 6 * period)):
        yield Probe(ordinary(), t in starts, ORDINARY)

    for odd, (i, share) in itertools.product(ODD, enumerate(SHARES)):
        kind = f"readings with {odd if isinstance(odd, str) else _name(odd)}"
        values = jax.tree.map(lambda leaf, odd=odd: _odd(leaf, odd), spec)
        sizes = np.concatenate([abs(x.astype(float)).ravel() for x in jax.tree.leaves(values)])
        may_overflow = bool(np.any(np.isfinite(sizes) & (sizes >= 1e3)))
        # Odd for a decision, from the start or just after it, and then ordinary again.
        for t in range(2 * period + 1):
            is_odd = i % 2 <= t <= period
            reading = _mixed(ordinary(), values, share, rng) if is_odd else ordinary()
            yield Probe(reading, t == 0, kind, may_overflow)


def _name(odd: float) -> str:
    return (
        f"the {'largest' if odd > 0 else 'lowest'} number" if abs(odd) == LARGE[-1] else f"{odd:g}"
    )


def _random(spec: Spec, rng: np.random.Generator) -> np.ndarray:
    low, high = np.asarray(spec.low, float), np.asarray(spec.high, float)
    # Some envs give the largest float as a bound, where any arithmetic overflows.
    centre, reach = np.clip(0, low, high), np.where(high / 2 - low / 2 < 5e4, np.inf, 3)
    low, high = np.maximum(low, centre - reach), np.minimum(high, centre + reach)
    if is_float(spec.dtype):
        return np.asarray(rng.uniform(low, high), spec.dtype)
    return np.asarray(np.floor(rng.uniform(low, high + 1)), spec.dtype)


def _odd(spec: Spec, odd: str | float) -> np.ndarray:
    """That value, or the nearest that the dtype has."""
    if isinstance(odd, str):
        return np.asarray(spec.low if odd == ODD[0] else spec.high)
    if not is_float(spec.dtype):
        odd = np.nan_to_num(odd, nan=-1)
    elif np.isfinite(odd):
        odd = np.clip(odd, *(float(jnp.finfo(spec.dtype).max) * np.array([-1, 1])))
    return Box(odd, odd, spec.shape, spec.dtype).low


def _mixed(ordinary: PyTree, odd: PyTree, share: float, rng: np.random.Generator) -> PyTree:
    def mix(ordinary: np.ndarray, odd: np.ndarray) -> np.ndarray:
        draws = rng.random(ordinary.shape)
        return np.where(draws <= max(share, np.min(draws, initial=1)), odd, ordinary)

    return jax.tree.map(mix, ordinary, odd)
