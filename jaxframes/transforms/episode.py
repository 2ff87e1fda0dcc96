"""Counts along an episode: a time limit, and returns and lengths."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.precision import compensated_add
from jaxframes.base.trees import (
    Entries,
    Path,
    PyTree,
    as_paths,
    for_summing,
    get_entry,
    is_key,
    zero_where,
    zeros_like,
)
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import Key, StepTransform
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.layer import layers_in


class TimeLimit(StepTransform[jax.Array]):
    """Truncates an episode after some steps, counted at its place in the pipe.

    Args:
        num_steps: The limit. It is a leaf, so `vmap` can sweep it.

    >>> jf.from_gymnax("CartPole-v1").pipe(jf.TimeLimit(10), jf.FrameSkip(4)).time_limit
    3
    """

    stage = "timing"
    leaf_fields = ("num_steps",)

    def __init__(self, num_steps: int) -> None:
        check = checks.scalar if checks.is_traced(num_steps) else checks.count
        self.num_steps = check("num_steps", num_steps)

    def attributes(self, env: Env) -> dict[str, Any]:
        if not isinstance(self.num_steps, int):
            return {}
        return {"time_limit": min(self.num_steps, env.time_limit or self.num_steps)}

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[jax.Array, TimeStep]:
        return jnp.zeros((), jnp.int32), timestep

    def on_timestep(
        self, env: Env, state: jax.Array, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[jax.Array, TimeStep]:
        steps = state + 1
        truncated = timestep.truncated | (steps >= jnp.asarray(self.num_steps, jnp.int32))
        return steps, timestep._replace(truncated=truncated)


class EpisodeTotals(NamedTuple):
    episode_return: PyTree
    episode_length: jax.Array


class EpisodeSums(NamedTuple):
    episode_return: PyTree
    episode_length: jax.Array
    entries: tuple[PyTree, ...]  # Those of `sum_info`.
    rounding: PyTree  # What rounding has dropped from the return and from the entries.


class EpisodeStats(StepTransform[EpisodeSums]):
    """Adds each episode's return and length: `info["episode_return"]` and `"episode_length"`.

    They are the totals so far, and so the finished episode's where `done`. They count the
    rewards and steps at this place in the pipe: put it first for the backend's own.

    Args:
        sum_info: Entries of `info` to sum too. "success" gives `info["episode_success"]`, and so
            does the nested `[("metrics", "success")]`.
        prefix: In place of "episode", as for a second `EpisodeStats` in one pipe.

    Raises:
        ValueError: When the pipe is built, if an entry is unknown, or a name is taken.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.EpisodeStats(), jf.FrameSkip(4))
    >>> state, _ = env.init(key)
    >>> int(env.step(key, state, 0)[1].info["episode_length"])
    4
    """

    def __init__(self, *, sum_info: Entries = (), prefix: str = "episode") -> None:
        if not isinstance(prefix, str) or not prefix:
            raise TypeError(f"prefix={prefix!r:.80} is no name. Pass text, such as 'trial'.")
        self.sum_info, self.prefix = as_paths("sum_info", sum_info), prefix

    @property
    def names(self) -> list[str]:
        # The entries that it adds to `info`.
        ends = "return", "length", *(path[-1] for path in self.sum_info)
        return [f"{self.prefix}_{end}" for end in ends]

    def check(self, env: Env) -> None:
        others = [x.transform for x in layers_in(env) if isinstance(x.transform, EpisodeStats)]
        if any(other.prefix == self.prefix for other in others):
            raise ValueError(
                f"The pipe has two EpisodeStats with prefix={self.prefix!r}, and the second would "
                "overwrite the first. Give one another, as EpisodeStats(prefix='scaled')."
            )
        info = start_shapes(env)[1].info if self.sum_info else {}
        require_summable(info, self.sum_info)
        if taken := [x for x in self.names[2:] if x in info or self.names.count(x) > 1]:
            raise ValueError(
                f"sum_info={self.sum_info!r} would overwrite info[{taken[0]!r}]. Pass another "
                "prefix, or sum the dict that holds the entry."
            )

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[EpisodeSums, TimeStep]:
        zeros = zeros_like(self._terms(timestep))
        sums = EpisodeSums(zeros[0], jnp.zeros((), jnp.int32), zeros[1], zeros)
        return sums, self._reported(timestep, sums)

    def on_timestep(
        self, env: Env, state: EpisodeSums, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[EpisodeSums, TimeStep]:
        totals = state.episode_return, state.entries
        totals, rounding = compensated_add(totals, state.rounding, self._terms(timestep))
        length = state.episode_length + timestep.valid.astype(jnp.int32)
        sums = EpisodeSums(totals[0], length, totals[1], rounding)
        kept = sums if env.reset_mode is None else zero_where(timestep.done, sums)
        return kept, self._reported(timestep, sums)

    def _terms(self, timestep: TimeStep) -> tuple[PyTree, tuple[PyTree, ...]]:
        entries = tuple(get_entry(timestep.info, path) for path in self.sum_info)
        return jax.tree.map(for_summing, (timestep.reward, zero_where(~timestep.valid, entries)))

    def _reported(self, timestep: TimeStep, sums: EpisodeSums) -> TimeStep:
        return with_info(timestep, **dict(zip(self.names, (*sums[:2], *sums.entries), strict=True)))


def require_summable(info: dict[str, Any], paths: tuple[Path, ...]) -> None:
    for path in paths:
        try:
            entry = get_entry(info, path)
        except ValueError as error:
            raise ValueError(f"sum_info names {path}, which info lacks. {error}") from None
        if any(map(is_key, jax.tree.leaves(entry))):
            raise ValueError(f"sum_info names {path}, which holds a random key. Leave it out.")
