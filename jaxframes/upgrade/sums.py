"""Gives the states of version 0.1.0 the counts, rounding, limits and width that they lack."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import align, zeros_like
from jaxframes.pipe.state import PipeState
from jaxframes.streams.statistics import Statistics
from jaxframes.transforms.episode import EpisodeSums, EpisodeTotals


def statistics(mean: Any, variance: Any, count: Any, rounding: Any) -> Statistics:
    """What a pickled `Statistics` now is. All its elements had one count."""
    if rounding is None:
        return Statistics(mean, variance, count)
    counts, dropped = (_for_each_element(x, np.shape(mean)) for x in (count, rounding[2]))
    return Statistics(mean, variance, count, (*rounding, dropped), counts)


def pipe_state(env: Any, transforms: tuple[Any, ...], statistics: Any) -> PipeState:
    """What a pickled `PipeState` now is."""

    def own(state: Any) -> Any:
        if not isinstance(state, EpisodeTotals):
            return state
        return EpisodeSums(*state, (), (zeros_like(state.episode_return), ()))

    return PipeState(env, tuple(map(own, transforms)), statistics)


# These take leaves by dotted path.


def with_wide_filters(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """A `Smooth` of 16-bit values kept its state in 16 bits."""
    return leaves | {
        name: leaf.astype(np.float32)
        for name, leaf in leaves.items()
        if leaf.dtype in (np.float16, jnp.bfloat16)
        and getattr(expected.get(name), "dtype", None) == np.float32
        and not re.search(r"\b(env|observation|frames|values)\b", name)
    }


def with_limits(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """A compact rollout's frozen `Normalize` had no limit by default."""
    return leaves | {
        name: np.full(np.shape(expected[name]), np.inf, getattr(expected[name], "dtype", None))
        for name in expected.keys() - leaves.keys()
        if re.search(r"\bafter\.\d+\b.*\.clip$", name)
    }


def with_counts(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """All the elements of running statistics shared one count."""
    sources = {
        name: found[1] + ("count" if found[2] == "counts" else "rounding.2")
        for name in expected.keys() - leaves.keys()
        if (found := re.fullmatch(r"(.*?)(counts|rounding\.3)", name))
    }
    return leaves | {
        name: _for_each_element(leaves[source], np.shape(expected[name]))
        for name, source in sources.items()
        if source in leaves
    }


def with_rounding(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """The sums of `EpisodeStats` and `Trial` kept no record of what rounding dropped."""
    return leaves | {
        name: np.zeros(np.shape(expected[name]), expected[name].dtype)
        for name in expected.keys() - leaves.keys()
        if (own := name.partition("rounding")[0]) != name
        and (f"{own}episode_length" in leaves or f"{own}num_ended" in leaves)
    }


def _for_each_element(count: Any, shape: tuple[int, ...]) -> Any:
    xp = jnp if isinstance(count, jax.Array) else np
    return xp.broadcast_to(align(xp.asarray(count), np.empty(shape)), shape).copy()
