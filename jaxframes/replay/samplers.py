"""Chooses the slots to draw from, uniformly or by priority, among those that can be rebuilt."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.tracing import steady_carry
from jaxframes.replay.priorities import Priorities, Stretch
from jaxframes.replay.store import View

# A draw that still fails after this many tries is returned as not valid.
MAX_TRIES = 256
CanDraw = Callable[[jax.Array, jax.Array], jax.Array]  # Of envs and times.


class Draws(NamedTuple):
    env: jax.Array
    time: jax.Array  # Of the slot that the first step was taken from.
    found: jax.Array
    index: Any = None
    probability: Any = None


def uniformly(
    view: View, can_draw: CanDraw, key: jax.Array, size: int, steps: int, tries: int = MAX_TRIES
) -> Draws:
    """Among the slots that have at least `steps` more after them."""

    def propose(key: jax.Array) -> tuple[jax.Array, ...]:
        limits = jnp.stack([view.num_envs, view.filled - steps])[None]
        return tuple(jax.random.randint(key, (size, 2), 0, limits, jnp.int32).T)

    return _by_rejection(propose, can_draw, key, size, view.filled > steps, tries)[0]


def by_priority(
    view: View,
    can_draw: CanDraw,
    key: jax.Array,
    size: int,
    steps: int,
    reach: int,
    tries: int = MAX_TRIES,
) -> Draws:
    """The same, but for the oldest `reach` slots once their past is being overwritten."""
    tree = view.priorities
    has_lapped = view.state.is_full & (view.state.num_added != view.length)
    oldest = jnp.where(has_lapped, reach, 0).astype(jnp.int32)
    count = jnp.maximum(view.filled - steps - oldest, 0)
    stretch = Stretch(tree, view.slot(oldest), count, view.length)

    def propose(key: jax.Array) -> tuple[jax.Array, ...]:
        env, slot = stretch.draw(key, size)
        return env, view.time(slot)

    def has_mass(env: jax.Array, time: jax.Array) -> jax.Array:
        return can_draw(env, time) & (tree.of(env, view.slot(time)) > 0)

    (env, time, found, _, _), accepted = _by_rejection(
        propose, has_mass, key, size, stretch.total > 0, tries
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
    propose: Callable[[jax.Array], Any],
    can_draw: CanDraw,
    key: jax.Array,
    size: int,
    has_any: jax.Array,
    max_tries: int,
) -> tuple[Draws, jax.Array]:
    """Also gives the share of proposals that could be drawn. The buffer's size costs nothing."""

    # One array holds envs and times, and -1 for neither: each that a loop carries costs launches.
    def try_again(carry: Any) -> Any:
        tries, accepted, chosen = carry
        drawn = propose(jax.random.fold_in(key, tries))
        fits = can_draw(*drawn)
        chosen = jnp.where((chosen < 0) & fits[None], jnp.stack(drawn), chosen)
        return tries + 1, accepted + fits.sum(dtype=jnp.int32), chosen

    zero = jnp.zeros((), jnp.int32)
    tries, accepted, chosen = jax.lax.while_loop(
        lambda carry: (carry[0] < max_tries) & (carry[2] < 0).any() & has_any,
        try_again,
        steady_carry(try_again, (zero, zero, jnp.full((2, size), -1, jnp.int32))),
    )
    (env, time), proposed = jnp.maximum(chosen, 0), (tries * size).astype(jnp.float32)
    return Draws(env, time, chosen[0] >= 0), accepted.astype(jnp.float32) / proposed
