"""Draws a later observation of a transition's episode, for hindsight and contrastive learners."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, select
from jaxframes.replay.episode_ends import fold_over_episodes, next_break
from jaxframes.replay.observations import Observations
from jaxframes.replay.samplers import Draws


class TransitionsWithFuture(NamedTuple):
    """`TransitionsWithOptions`, and a later observation of the same episode.

    Attributes:
        future_observation: What was observed `future_offset` steps after `observation`.
        future_offset: 1 for its successor, whatever `n_step` is. Idle steps do not count.
    """

    observation: PyTree
    action: PyTree
    reward: PyTree
    next_observation: PyTree
    terminated: jax.Array
    discount: jax.Array
    valid: jax.Array
    future_observation: PyTree
    future_offset: jax.Array
    extras: PyTree = None
    action_mask: PyTree = None
    next_action_mask: PyTree = None
    agent_done: PyTree = None
    agent_terminated: PyTree = None
    index: Any = None
    probability: Any = None


def _offsets(bits: jax.Array, count: jax.Array, future: Any) -> jax.Array:
    if isinstance(future, str):
        evenly = 1 + (bits % count.astype(bits.dtype)).astype(jnp.int32)
        return count if future == "final" else evenly
    # The inverse of a geometric distribution's sum, up to `count`. Near 1, it is the even one.
    share, steps = (bits >> 8).astype(jnp.float32) / 2**24, count.astype(jnp.float32)
    rate = jnp.log(jnp.clip(jnp.asarray(future, jnp.float32), 1e-30, 1 - 2**-24))
    drawn = jnp.log1p(share * jnp.expm1(rate * steps)) / rate
    return jnp.clip(1 + drawn.astype(jnp.int32), 1, count)


def with_future(
    batch: Any, observations: Observations, draws: Draws, key: jax.Array, future: Any, reach: int
) -> TransitionsWithFuture:
    view, env, time = observations.view, draws.env, draws.time
    lags, zeros = jnp.arange(reach + 1, dtype=jnp.int32)[None], jnp.zeros_like(time)
    bits = jax.random.bits(key, time.shape, jnp.uint32)  # `randint` would hash three times.

    def choose(count: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The offset, or 0 if there is none, and whether the episode's final frame is lost."""
        last = view.steps_after(env, end - 1, 1)
        is_lost = (last.first & ((last.final_number < 0) | ~view.has_successor(env, last)))[:, 0]
        count -= is_lost.astype(jnp.int32)
        return jnp.minimum(_offsets(bits, jnp.maximum(count, 1), future), count), is_lost

    # Each way also gives the times of the future's frames, newest first.
    def in_a_row() -> tuple[jax.Array, ...]:
        end = gap - 1 + stop.valid[:, 0].astype(jnp.int32)
        offset, is_lost = choose(end - time, end)
        return offset, is_lost, (time + offset)[:, None] - lags

    def over_idle_steps() -> tuple[jax.Array, ...]:
        def extent(total: Any, times: jax.Array, is_step: jax.Array) -> Any:
            latest = jnp.where(is_step, times, 0).max(axis=1)
            return total[0] + is_step.sum(axis=1, dtype=jnp.int32), jnp.maximum(total[1], latest)

        def locate(total: Any, times: jax.Array, is_step: jax.Array) -> Any:
            passed = total[0][:, None] + jnp.cumsum(is_step, axis=1, dtype=jnp.int32)
            is_it = is_step[:, None] & (passed[:, None] == ranks[..., None])
            found = jnp.where(is_it, times[:, None], -view.length).max(axis=2)
            return passed[:, -1], jnp.maximum(total[1], found)

        offset, is_lost = choose(*fold_over_episodes(view, draws, extent, (zeros, time)))
        ranks = offset[:, None] - lags
        _, times = fold_over_episodes(view, draws, locate, (zeros, time[:, None] + ranks))
        return offset, is_lost, times

    gap = next_break(view, draws)
    stop = view.steps_after(env, gap - 1, 1)
    has_ended = (stop.first | stop.terminated | stop.truncated)[:, 0]
    is_idle = ~has_ended & (gap < view.filled) & draws.found
    offset, is_lost, times = jax.lax.cond(is_idle.any(), over_idle_steps, in_a_row)
    checks.warn_if(
        (is_lost & draws.found).any(),
        "Some episodes have lost their final frames, so their futures stop a step short. Pass "
        "keep_terminal=True, and a min_episode_length that suits the episodes.",
    )

    def looking_back(lags: jax.Array) -> jax.Array:
        return jnp.take_along_axis(times, lags, axis=1, mode="clip")

    slots = view.state.slots
    frame, number = view.at((slots.frame, slots.final_number), env, times[:, 0])
    final = view.state.finals.at(env, number)
    age = view.at(slots.age, env, times[:, 0] - 1) + 1
    observation = observations.at(env, looking_back, age, select(number >= 0, final, frame))
    fields = batch._asdict() | {"valid": batch.valid & (offset > 0)}
    return TransitionsWithFuture(**fields, future_observation=observation, future_offset=offset)
