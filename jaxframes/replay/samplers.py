"""Chooses the steps that draws start from, uniformly or by priority."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import indexed, select
from jaxframes.base.unroll import search_sorted
from jaxframes.replay.priorities import Priorities, Stretch
from jaxframes.replay.store import SLOTS, Row, View, wrapped

NUM_CANDIDATES = 32  # For each sequence that must lie within an episode.


class Draws(NamedTuple):
    env: jax.Array
    slot: jax.Array
    found: jax.Array
    bits: jax.Array  # Random, and independent of the step that was drawn.
    probability: Any = None


def num_transitions(view: View, n_step: Any) -> jax.Array:
    """For each env, how many of its oldest steps have `n_step` after them, or their ending."""
    head = view.head
    num_open = jnp.where(head.has_start, head.age, jnp.maximum(head.age - view.reach, 0))
    unfinished = jnp.where(head.is_last, 0, jnp.minimum(num_open, n_step - 1))
    return jnp.maximum(view.num_held - unfinished, 0)


def num_sequences(view: View, length: int) -> jax.Array:
    """For each env, how many of its oldest steps begin `length` rows."""
    if length == 1:
        return view.num_held
    too_new = view.wrapped(view.head.rank - view.rows_back(length - 1).rank)
    return jnp.maximum(view.num_held - too_new, 0)


def has_any(view: View, counts: jax.Array) -> jax.Array:
    return _stretch(view, counts).total > 0 if view.state.priorities else counts.any()


def among_oldest(view: View, counts: jax.Array, key: jax.Array, size: int) -> Draws:
    """Draws from each env's `counts` oldest steps."""
    if view.state.priorities:
        return _by_priority(_stretch(view, counts), key, size)
    ends = jnp.cumsum(counts)
    total = jnp.maximum(ends[-1], 1).astype(jnp.uint32)
    # One word modulo a large total would favour low numbers. A second one evens that out.
    bits = jax.random.bits(key, (2, size), jnp.uint32)
    number, shift = (bits % total).astype(jnp.int32)
    number = wrapped(number + shift, ends[-1])
    env = search_sorted(ends, number + 1)
    rank = number + (view.head.rank - view.num_held + counts - ends)[env]
    return Draws(env, view.link(SLOTS, env, rank), jnp.full(size, ends[-1] > 0), bits[1])


def within_episodes(view: View, length: int, key: jax.Array, size: int) -> Draws:
    """Draws from the steps whose episodes have `length` rows from them on."""

    def from_all_rows() -> Draws:
        tree = Priorities.over(weights_within_episodes(view, length), jnp.ones((), jnp.float32))
        zeros = jnp.zeros(view.num_envs, jnp.int32)
        return _by_priority(Stretch(tree, zeros, zeros + view.length, view.length), key, size)

    if view.state.priorities:  # Only a pass over all rows gives each draw's probability.
        return from_all_rows()
    key, first_key = jax.random.split(key)
    tried = among_oldest(view, num_sequences(view, length), first_key, size * NUM_CANDIDATES)
    fits = _rows_left(view, tried.env, tried.slot, view.row(tried.env, tried.slot)) >= length
    fits = (fits & tried.found).reshape(size, NUM_CANDIDATES)
    chosen = jnp.arange(size) * NUM_CANDIDATES + fits.argmax(axis=1)
    quick, has_one = indexed(tried, chosen), fits.any(axis=1)
    return jax.lax.cond(
        has_one.all(),
        lambda: quick,
        lambda: select(has_one, quick, from_all_rows()._replace(probability=None)),
    )


def weights_within_episodes(view: View, length: int) -> jax.Array:
    """For each row, its priority or 1 if it starts such a sequence, and otherwise 0."""

    def fitting(head: jax.Array, words: jax.Array, links: jax.Array) -> jax.Array:
        alone = view.state._replace(head=head[None], rows=words[:, None], links=links[None])
        own, rows, env = View(alone, view.reach), Row.unpacked(words), jnp.zeros((), jnp.int32)
        slots = jnp.arange(view.length, dtype=jnp.int32)
        return own.holds(env, rows) & (_rows_left(own, env, slots, rows) >= length)

    # Env by env, so that a sharded batch does this on its own devices.
    state, trees = view.state, view.state.priorities
    fits = jax.vmap(fitting, (0, 1, 0))(state.head, state.rows, state.links)
    return jnp.where(fits, trees.leaves(view.length) if trees else jnp.float32(1), 0)


def _rows_left(view: View, env: jax.Array, slot: jax.Array, row: Row) -> jax.Array:
    """From this row up to its episode's last step, with any idle ones between."""
    last = view.link(SLOTS, env, row.rank + view.steps_left(env, row)[0] - 1)
    return wrapped(last - slot, view.length) + 1


def _stretch(view: View, counts: jax.Array) -> Stretch:
    assert view.state.priorities
    oldest = view.wrapped(view.head.rank - view.num_held)
    first, last = (view.each_link(SLOTS, rank) for rank in (oldest, oldest + counts - 1))
    num_rows = jnp.where(counts > 0, (last - first) % view.length + 1, 0)
    return Stretch(view.state.priorities, first, num_rows, view.length)


def _by_priority(stretch: Stretch, key: jax.Array, size: int) -> Draws:
    key, bits_key = jax.random.split(key)
    (env, slot), found = stretch.draw(key, size), jnp.full(size, stretch.total > 0)
    probability = jnp.where(found, stretch.tree.of(env, slot) / stretch.total, jnp.nan)
    return Draws(env, slot, found, jax.random.bits(bits_key, (size,), jnp.uint32), probability)
