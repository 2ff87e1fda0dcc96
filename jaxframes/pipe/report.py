"""What comes up the layers to a tool: the bare env's state, its rewards and its episodes.

A report rides beside the bare env's state, so a transform passes it on without knowing of it, and
takes back whatever it adds in a step that is taken back. A pipe that no tool asks has none.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxframes.base.module import Module
from jaxframes.base.precision import compensated_add
from jaxframes.base.trees import PyTree, select, zero_where, zeros_like
from jaxframes.core.timestep import TimeStep


class Rounds(NamedTuple):
    """How an evaluation plays each env and each level once in a round, but for the last round."""

    num_episodes: jax.Array
    env_shift: jax.Array  # From this env's place in a whole round to that in the last.
    level_offset: jax.Array


class Count(Module):
    """Numbers the episodes that the pipe's reset starts.

    Attributes:
        reset_depth: That of the layer which resets.
        number: The present episode's. Each start adds `stride`.
        last: The number of an episode that no start may follow, if there is one.
        key: If given, an episode's keys are made of this and its number alone.
        rounds: In an evaluation.
        steps: How many the layer beneath the reset has taken in this episode.
        ended: Whether the latest step ended one.
    """

    leaf_fields = ("number", "last", "key", "rounds", "steps", "ended", "hidden")

    def __init__(
        self, reset_depth: int, first: Any, stride: int, *, last: Any = None, key: Any = None
    ) -> None:
        self.reset_depth, self.stride, self.last, self.key = reset_depth, stride, last, key
        self.rounds: Rounds | None = None
        self.number = jnp.asarray(first, jnp.int32) - stride
        self.steps, self.ended = jnp.zeros_like(self.number), jnp.zeros_like(self.number, bool)
        self.hidden = None if last is None else (self.ended, self.ended)

    @property
    def depth(self) -> int:
        """That of the layer whose episodes these are. A bare env may reset itself."""
        return max(self.reset_depth - 1, 1)

    def following(self, number: jax.Array) -> jax.Array:
        """The number of this env's episode after that one."""
        number += self.stride
        if self.rounds is None:
            return number
        is_last_round = number // self.stride == self.rounds.num_episodes // self.stride
        return number + jnp.where(is_last_round, self.rounds.env_shift, 0)

    def level_among(self, num_levels: int) -> jax.Array:
        """The last round takes evenly spaced levels, from a random one on."""
        assert self.rounds is not None
        place, total = self.number % num_levels, self.rounds.num_episodes
        stride, spare = jnp.divmod(num_levels, rest := jnp.maximum(total % num_levels, 1))
        extra = place.astype(float) * spare.astype(float) / rest.astype(float)
        spaced = jnp.minimum(place, rest - 1) * stride + jnp.minimum(
            extra.astype(spare.dtype), spare
        )
        drawn = (spaced - self.rounds.level_offset % num_levels) % num_levels
        return jnp.where(self.number < total - total % num_levels, place, drawn)

    def key_for(self, step: int | jax.Array, given: jax.Array) -> jax.Array:
        if self.key is None:
            return given
        return jax.random.fold_in(jax.random.fold_in(self.key, self.number), step)

    def after_step(self, depth: int, timestep: TimeStep) -> tuple[Self, TimeStep]:
        """The reset is not shown the last episode's ending, and so makes no start after it."""
        count, flags = self, (timestep.terminated, timestep.truncated)
        if depth == self.depth:
            count = count._replace(steps=self.steps + 1)
            if self.last is not None:
                count = count._replace(hidden=zero_where(self.number < self.last, flags))
                flags = zero_where(self.number >= self.last, flags)
        if depth == self.reset_depth:
            flags = jax.tree.map(jnp.logical_or, flags, self.hidden) if self.hidden else flags
            count = count._replace(ended=(flags[0] | flags[1]) & timestep.valid)
        return count, timestep._replace(terminated=flags[0], truncated=flags[1])


class Score(Module):
    """Sums the rewards of one layer, and counts the steps of another.

    Attributes:
        running: The return since the episode's start, what rounding has dropped, and the length.
        latest: The return and the length after the episode's latest step. A start leaves them.
    """

    leaf_fields = ("running", "latest")

    def __init__(self, no_reward: PyTree, reward_depth: int, length_depth: int) -> None:
        self.latest = no_reward, jnp.zeros((), jnp.int32)
        self.running = no_reward, *self.latest
        self.reward_depth, self.length_depth = reward_depth, length_depth

    def after_step(self, depth: int, timestep: TimeStep, shows: bool) -> Self:
        total, rounding, length = self.running
        if depth == self.reward_depth:
            total, rounding = compensated_add(total, rounding, timestep.reward)
        if depth == self.length_depth:
            length += timestep.valid.astype(length.dtype)
        latest = (total, length) if shows else self.latest
        return self._replace(running=(total, rounding, length), latest=latest)


class Report(NamedTuple):
    """What was not asked for is None.

    Attributes:
        env_state: The bare env's state after its latest step, before any reset. It stands in a
            tuple, since a state may itself be None.
        episodes: Their count.
        score: The task's own return and length. It needs `episodes`.
    """

    env_state: tuple[PyTree] | None = None
    episodes: Count | None = None
    score: Score | None = None

    def counts_at(self, depth: int) -> bool:
        return self.episodes is not None and self.episodes.depth == depth

    def for_next_episode(self) -> "Report":
        assert self.episodes is not None
        count, score = self.episodes, self.score
        return self._replace(
            episodes=count._replace(
                number=count.following(count.number), steps=zeros_like(count.steps)
            ),
            score=score and score._replace(running=zeros_like(score.running)),
        )

    def after_step(self, depth: int, timestep: TimeStep) -> tuple["Report", TimeStep]:
        """Takes in the timestep that the layer at this depth gives."""
        if self.episodes is None:
            return self, timestep
        score = self.score and self.score.after_step(depth, timestep, self.counts_at(depth))
        count, timestep = self.episodes.after_step(depth, timestep)
        report = self._replace(episodes=count, score=score)
        if depth == count.reset_depth:
            # An env that resets itself, or a reset that replays a start, calls no `init`.
            is_uncounted = timestep.first & (count.steps > 0)
            report = select(is_uncounted, report.for_next_episode(), report)
        return report, timestep


class Reported(NamedTuple):
    """Stands for `PipeState.env` while a tool runs the pipe."""

    state: PyTree
    report: Report


def split_report(env_state: PyTree) -> tuple[PyTree, Any]:
    return (*env_state,) if isinstance(env_state, Reported) else (env_state, None)


def join_report(env_state: PyTree, report: Report | None) -> PyTree:
    return env_state if report is None else Reported(env_state, report)
