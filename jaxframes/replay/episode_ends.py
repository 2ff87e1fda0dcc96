"""Finds where each draw's episode ends. No slot says so, so the flags after it are searched."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import Tree
from jaxframes.replay.samplers import Draws
from jaxframes.replay.store import View

STRETCH = 64  # Slots that one pass reads for each draw. Their places fit a byte, which is fast.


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


def next_break(view: View, draws: Draws) -> jax.Array:
    """The time of the first later slot that is a start or no step, or is yet to be written."""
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


def fold_over_episodes(view: View, draws: Draws, fold: Callable[..., Tree], total: Tree) -> Tree:
    """Folds `(times, is_step)`, each `[draws, stretch]`, over the rest of each episode."""
    slots = view.state.slots

    def advance(loop: Any) -> Any:
        goes_on, time, total = loop
        flags = slots.valid, slots.first, slots.terminated, slots.truncated
        origin, valid, *ends = _stretch(view, draws.env, time, *flags)
        times = origin[:, None] + jnp.arange(valid.shape[1], dtype=jnp.int32)[None]
        is_new = goes_on[:, None] & (times >= time[:, None]) & (times < view.filled)
        last = jnp.where(is_new & (ends[0] | ends[1] | ends[2]), times, view.length).min(axis=1)
        total = fold(total, times, is_new & valid & (times <= last[:, None]))
        time = times[:, -1] + 1
        return goes_on & (last == view.length) & (time < view.filled), time, total

    return _until(advance, draws.found, draws.time + 1, total)[2]
