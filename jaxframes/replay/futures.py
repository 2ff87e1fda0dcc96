"""Draws a later observation of each transition's episode, for hindsight and contrastive learners.

No slot says where its episode ends, so the flags after it are searched, a stretch at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import PyTree, Tree
from jaxframes.replay.observations import Observations
from jaxframes.replay.samplers import Draws
from jaxframes.replay.store import View

STRETCH = 32  # Slots that one pass reads for each draw.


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


def _search(
    view: View, draws: Draws, wanted: jax.Array, fold: Callable[..., Tree], total: Tree
) -> Tree:
    """Folds `(times, is_step)`, each `[draws, stretch]`, over the rest of the wanted episodes."""
    slots, size = view.state.slots, min(STRETCH, view.length)
    places = jnp.arange(size, dtype=jnp.int32)[None]

    def read(flags: jax.Array, start: jax.Array) -> jax.Array:
        def one(env: jax.Array, start: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(
                flags, (env, start), (1, size), allow_negative_indices=False
            )[0]

        return jax.vmap(one)(draws.env, start)

    def next_stretch(loop: Any) -> Any:
        time, goes_on, total = loop
        slot = view.slot(time)
        start = jnp.minimum(slot, view.length - size)  # A stretch stops at the ring's end.
        times = (time + start - slot)[:, None] + places
        is_new = goes_on[:, None] & (times >= time[:, None]) & (times < view.filled)
        ends = (
            read(slots.first, start) | read(slots.terminated, start) | read(slots.truncated, start)
        )
        last = jnp.where(is_new & ends, times, view.length).min(axis=1)
        is_step = is_new & read(slots.valid, start) & (times <= last[:, None])
        time = times[:, -1] + 1
        return (
            time,
            goes_on & (last == view.length) & (time < view.filled),
            fold(total, times, is_step),
        )

    loop = steady_carry(next_stretch, (draws.time + 1, wanted, total))
    return jax.lax.while_loop(lambda loop: loop[1].any(), next_stretch, loop)[2]


def _offsets(key: jax.Array, count: jax.Array, future: Any) -> jax.Array:
    if isinstance(future, str):
        return (
            count
            if future == "final"
            else jax.random.randint(key, count.shape, 1, count + 1, jnp.int32)
        )
    # The inverse of a geometric distribution's sum, up to `count`. Near 1, it is the even one.
    share, steps = jax.random.uniform(key, count.shape, jnp.float32), count.astype(jnp.float32)
    rate = jnp.log(jnp.clip(jnp.asarray(future, jnp.float32), 1e-30, 1 - 2**-24))
    drawn = jnp.log1p(share * jnp.expm1(rate * steps)) / rate
    return jnp.clip(1 + drawn.astype(jnp.int32), 1, count)


def with_future(
    batch: Any, observations: Observations, draws: Draws, key: jax.Array, future: Any, reach: int
) -> TransitionsWithFuture:
    view, env, time = observations.view, draws.env, draws.time

    def extent(total: Any, times: jax.Array, is_step: jax.Array) -> Any:
        latest = jnp.where(is_step, times, 0).max(axis=1)
        return total[0] + is_step.sum(axis=1, dtype=jnp.int32), jnp.maximum(total[1], latest)

    count, end = _search(view, draws, draws.found, extent, (jnp.zeros_like(time), time))
    has_idled, last = count != end - time, view.steps_after(env, end - 1, 1)
    is_replaced = last.first & ((last.final_number < 0) | ~view.has_successor(env, last))
    is_lost = is_replaced[:, 0] & draws.found
    checks.warn_if(
        is_lost.any(),
        "Some episodes have lost their final frames, so their futures stop a step short. Pass "
        "keep_terminal=True, and a min_episode_length that suits the episodes.",
    )
    count -= is_lost.astype(jnp.int32)
    offset = _offsets(key, jnp.maximum(count, 1), future)

    # The times of the future's frames, newest first. Only idle steps make that a search.
    ranks = offset[:, None] - jnp.arange(reach + 1, dtype=jnp.int32)[None]

    def locate(total: Any, times: jax.Array, is_step: jax.Array) -> Any:
        passed = total[0][:, None] + jnp.cumsum(is_step, axis=1, dtype=jnp.int32)
        is_it = is_step[:, None] & (passed[:, None] == ranks[..., None])
        return passed[:, -1], jnp.maximum(
            total[1], jnp.where(is_it, times[:, None], -view.length).max(axis=2)
        )

    _, times = _search(
        view, draws, has_idled, locate, (jnp.zeros_like(time), time[:, None] + ranks)
    )

    def looking_back(lags: jax.Array) -> jax.Array:
        return jnp.take_along_axis(times, lags, axis=1, mode="clip")

    age = view.at(view.state.slots.age, env, times[:, 0] - 1) + 1
    observation = observations.at(env, looking_back, age, view.successor(env, times[:, 0]))
    fields = batch._asdict() | {"valid": batch.valid & (count > 0)}
    return TransitionsWithFuture(**fields, future_observation=observation, future_offset=offset)
