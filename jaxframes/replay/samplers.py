"""Chooses the slots to draw from, uniformly or by priority, among those that can be rebuilt."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.tracing import steady_carry
from jaxframes.replay.priorities import Priorities, Stretch
from jaxframes.replay.store import View

# The draws that are still missing after this many batches of proposals are returned as not valid.
MAX_TRIES = 256
CanDraw = Callable[[jax.Array, jax.Array], jax.Array]  # Of envs and times.


class Draws(NamedTuple):
    env: jax.Array
    time: jax.Array  # Of the slot that the first step was taken from.
    found: jax.Array
    index: Any = None
    probability: Any = None


def uniformly(view: View, can_draw: CanDraw, key: jax.Array, size: int, steps: int) -> Draws:
    """Among the slots that have at least `steps` more after them."""

    span, num_envs = jnp.maximum(view.filled - steps, 0), jnp.uint32(view.num_envs)
    count = span.astype(jnp.uint32) * num_envs

    def propose(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        # One word for each. Every slot gets as many words, and the few left over are rejected.
        words = jax.random.bits(key, (size,), jnp.uint32)
        number = jnp.minimum(words // (jnp.uint32(2**32 - 1) // jnp.maximum(count, 1)), count)
        time, env = jnp.divmod(number, num_envs)
        return env.astype(jnp.int32), time.astype(jnp.int32)

    def fits(env: jax.Array, time: jax.Array) -> jax.Array:
        return can_draw(env, time) & (time < span)

    return _by_rejection(propose, fits, key, size, span > 0)[0]


def by_priority(
    view: View, can_draw: CanDraw, key: jax.Array, size: int, steps: int, reach: int
) -> Draws:
    """The same, but for the oldest `reach` slots once their past is being overwritten."""
    tree = view.priorities
    has_lapped = view.state.is_full & (view.state.num_added != view.length)
    oldest = jnp.where(has_lapped, reach, 0).astype(jnp.int32)
    count = jnp.maximum(view.filled - steps - oldest, 0)
    stretch = Stretch(tree, view.slot(oldest), count, view.length)

    def propose(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        env, slot = stretch.draw(key, size)
        return env, view.time(slot)

    def has_mass(env: jax.Array, time: jax.Array) -> jax.Array:
        return can_draw(env, time) & (tree.of(env, view.slot(time)) > 0)

    (env, time, found, _, _), accepted = _by_rejection(
        propose, has_mass, key, size, stretch.total > 0
    )
    number = (view.state.num_added - view.filled + time) & _number_bits(view)
    # Lost final frames, and idle steps within `n_step`, are all that make `accepted` less than 1.
    probability = tree.of(env, view.slot(time)) / (stretch.total * accepted)
    index = jnp.where(found, number * view.num_envs + env, -1)
    return Draws(env, time, found, index, jnp.where(found, probability, jnp.nan))


def with_priorities(view: View, index: jax.Array, values: jax.Array, kept: jax.Array) -> Priorities:
    """The trees with `values` for those of the `kept` draws whose slots still hold them."""
    number, env = jnp.divmod(index, view.num_envs)
    age = (view.state.num_added - 1 - number) & _number_bits(view)
    kept &= (index >= 0) & (age > 0) & (age < view.filled)
    return view.priorities.updated(env, view.slot(view.filled - 1 - age), values, kept)


def _number_bits(view: View) -> int:
    """An index holds as many low bits of a step's number as fit. Those survive its wrapping."""
    return 2 ** (31 - (view.num_envs - 1).bit_length()) - 1


def _by_rejection(
    propose: Callable[[jax.Array, int], tuple[jax.Array, jax.Array]],
    can_draw: CanDraw,
    key: jax.Array,
    size: int,
    has_any: jax.Array,
) -> tuple[Draws, jax.Array]:
    """Also gives the share of proposals that could be drawn. The buffer's size costs nothing."""
    # With some to spare, one pass is usually enough. Each makes a GPU wait for its host.
    num_proposed = size + size // 8 + 16

    def try_again(carry: Any) -> Any:
        tries, accepted, chosen = carry
        drawn = propose(jax.random.fold_in(key, tries), num_proposed)
        fits = can_draw(*drawn)
        counts = accepted + jnp.cumsum(fits, dtype=jnp.int32)
        places = chosen.at[jnp.where(fits, counts - 1, size)]
        return tries + 1, counts[-1], places.set(jnp.stack(drawn, 1), mode="drop")

    zero = jnp.zeros((), jnp.int32)
    tries, accepted, chosen = jax.lax.while_loop(
        lambda carry: (carry[0] < MAX_TRIES) & (carry[1] < size) & has_any,
        try_again,
        steady_carry(try_again, (zero, zero, jnp.zeros((size, 2), jnp.int32))),
    )
    found = jnp.arange(size, dtype=jnp.int32) < accepted
    share = accepted.astype(jnp.float32) / (tries.astype(jnp.float32) * num_proposed)
    return Draws(chosen[:, 0], chosen[:, 1], found), share
