"""Draws a later observation of each transition's episode, for hindsight and contrastive learners.

No slot says where its episode ends, so the flags after it are searched, a stretch at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import PyTree, Tree, select
from jaxframes.replay.observations import Observations
from jaxframes.replay.samplers import Draws
from jaxframes.replay.store import View

STRETCH = 64  # Slots that one pass reads for each draw. Their places fit a byte, which is fast.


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


def _stretch(
    view: View, env: jax.Array, time: jax.Array, *flags: jax.Array
) -> tuple[jax.Array, ...]:
    """The time of a stretch's first slot, and its flags. It starts early at the ring's end."""
    size, slot = min(STRETCH, view.length), view.slot(time)
    start = jnp.minimum(slot, view.length - size)

    def read(flags: jax.Array) -> jax.Array:
        def one(*at: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(flags, at, (1, size), allow_negative_indices=False)[0]

        return jax.vmap(one)(env, start)

    return time + start - slot, *map(read, flags)


def _until(body: Callable[[Any], Any], *loop: Any) -> Any:
    """Runs while any of the first part of `loop` is true."""
    return jax.lax.while_loop(lambda loop: loop[0].any(), body, steady_carry(body, loop))


def _next_break(view: View, draws: Draws) -> jax.Array:
    """The time of the first later slot that is a start or no step, or else of none yet."""
    slots, size = view.state.slots, min(STRETCH, view.length)
    places = jnp.arange(size, dtype=jnp.uint8)[None]

    def advance(loop: Any) -> Any:
        goes_on, time = loop
        origin, first, valid = _stretch(view, draws.env, time, slots.first, slots.valid)
        is_break = (first | ~valid) & (places >= (time - origin).astype(jnp.uint8)[:, None])
        place = jnp.where(is_break, places, size).min(axis=1)
        time = jnp.where(goes_on, jnp.minimum(origin + place.astype(jnp.int32), view.filled), time)
        return goes_on & (place == size) & (time < view.filled), time

    return _until(advance, draws.found, draws.time + 1)[1]


def _over_idle_steps(view: View, draws: Draws, fold: Callable[..., Tree], total: Tree) -> Tree:
    """Folds `(times, is_step)`, each `[draws, stretch]`, over the rest of each episode."""
    slots = view.state.slots

    def advance(loop: Any) -> Any:
        goes_on, time, total = loop
        flags = slots.valid, slots.first, slots.terminated, slots.truncated
        origin, valid, *ends = _stretch(view, draws.env, time, *flags)
        times = origin[:, None] + jnp.arange(valid.shape[1], dtype=jnp.int32)[None]
        is_new = goes_on[:, None] & (times >= time[:, None]) & (times < view.filled)
        last = jnp.where(is_new & (ends[0] | ends[1] | ends[2]), times, view.length).min(axis=1)
        total, time = (
            fold(total, times, is_new & valid & (times <= last[:, None])),
            times[:, -1] + 1,
        )
        return goes_on & (last == view.length) & (time < view.filled), time, total

    return _until(advance, draws.found, draws.time + 1, total)[2]


def _offsets(bits: jax.Array, count: jax.Array, future: Any) -> jax.Array:
    if isinstance(future, str):
        return (
            count if future == "final" else 1 + (bits % count.astype(bits.dtype)).astype(jnp.int32)
        )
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
        end = gap - 1 + (stop.valid[:, 0]).astype(jnp.int32)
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

        offset, is_lost = choose(*_over_idle_steps(view, draws, extent, (zeros, time)))
        ranks = offset[:, None] - lags
        return (
            offset,
            is_lost,
            _over_idle_steps(view, draws, locate, (zeros, time[:, None] + ranks))[1],
        )

    gap = _next_break(view, draws)
    stop = view.steps_after(env, gap - 1, 1)
    is_idle = (
        ~(stop.first | stop.terminated | stop.truncated)[:, 0] & (gap < view.filled) & draws.found
    )
    offset, is_lost, times = jax.lax.cond(is_idle.any(), over_idle_steps, in_a_row)
    checks.warn_if(
        (is_lost & draws.found).any(),
        "Some episodes have lost their final frames, so their futures stop a step short. Pass "
        "keep_terminal=True, and a min_episode_length that suits the episodes.",
    )

    def looking_back(lags: jax.Array) -> jax.Array:
        return jnp.take_along_axis(times, lags, axis=1, mode="clip")

    slots, finals = view.state.slots, view.state.finals
    frame, number = view.at((slots.frame, slots.final_number), env, times[:, 0])
    final = jax.tree.map(lambda ring: ring[env, number % finals.room], finals.frames)
    age = view.at(slots.age, env, times[:, 0] - 1) + 1
    observation = observations.at(env, looking_back, age, select(number >= 0, final, frame))
    fields = batch._asdict() | {"valid": batch.valid & (offset > 0)}
    return TransitionsWithFuture(**fields, future_observation=observation, future_offset=offset)
