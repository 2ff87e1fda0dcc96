"""Gives the states of version 0.1.0 the counts, rounding, limits and width that they lack."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import align, zeros_like
from jaxframes.pipe.state import PipeState
from jaxframes.streams.moments import Statistics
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


def with_sums(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves by dotted path."""
    migrated = dict(leaves)
    for name, like in expected.items():
        shape, dtype = np.shape(like), getattr(like, "dtype", None)
        if name in leaves:
            is_narrow = leaves[name].dtype in (np.float16, jnp.bfloat16) and dtype == np.float32
            if is_narrow and not re.search(r"\b(env|observation|frames|values)\b", name):
                migrated[name] = leaves[name].astype(dtype)  # A `Smooth`'s.
        elif re.search(r"\bafter\.\d+\b.*\.clip$", name):
            # A compact rollout's frozen `Normalize` had no limit by default.
            migrated[name] = np.full(shape, np.inf, dtype)
        elif found := re.fullmatch(r"(.*?)(counts|rounding\.3)", name):
            source = found[1] + ("count" if found[2] == "counts" else "rounding.2")
            if source in leaves:
                migrated[name] = _for_each_element(leaves[source], shape)
        elif (own := name.partition("rounding")[0]) != name and (
            f"{own}episode_length" in leaves or f"{own}num_ended" in leaves
        ):
            migrated[name] = np.zeros(shape, dtype)
    return migrated


def _for_each_element(count: Any, shape: tuple[int, ...]) -> Any:
    xp = jnp if isinstance(count, jax.Array) else np
    return xp.broadcast_to(align(xp.asarray(count), np.empty(shape)), shape).copy()
