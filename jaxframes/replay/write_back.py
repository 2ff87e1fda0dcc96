"""Gives steps that were drawn new priorities or extras."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_array, as_arrays
from jaxframes.core.specs import conform, describe
from jaxframes.replay.priorities import MAX_TOTAL
from jaxframes.replay.sequences import is_joined
from jaxframes.replay.store import ReplayState, View


def _checked_index(index: Any) -> jax.Array:
    if not jnp.issubdtype((array := as_array(index)).dtype, jnp.integer):
        raise ValueError(f"index is {describe(array)}. Pass a batch's index.")
    return array.astype(jnp.int32)


def checked_priorities(index: Any, priorities: Any, capacity: int) -> tuple[jax.Array, jax.Array]:
    index, values = _checked_index(index), jnp.asarray(priorities, jnp.float32)
    if index.shape != values.shape:
        raise ValueError(
            f"index is {describe(index)}, and priorities is {describe(values)}. Pass a batch's "
            "index, and one priority for each draw."
        )
    if not checks.is_traced(priorities):
        checks.number("priorities", priorities, 0, MAX_TOTAL / capacity)
    return index.ravel(), values.ravel()


def checked_extras(
    index: Any, extras: PyTree, example: PyTree, most: int
) -> tuple[jax.Array, PyTree]:
    """The index as `[draws]`, and the extras as `[draws, steps, ...]`."""
    if not jax.tree.leaves(example):
        raise ValueError("extras=None, so this Replay stores none. Pass an example to Replay.")
    index, one = _checked_index(index), jax.tree.leaves(example)[0]
    shape = jnp.shape(next(iter(jax.tree.leaves(as_arrays(extras))), 0))
    has_steps = len(shape) == index.ndim + 1 + one.ndim
    steps = shape[index.ndim] if has_steps else 1
    if not 0 < steps <= most:
        raise ValueError(f"extras has sequences of {steps} steps. Pass 1 to {most}, as were drawn.")
    extras = conform("extras", extras, example, index.shape + ((steps,) if has_steps else ()))
    return index.ravel(), jax.tree.map(
        lambda x, one: x.reshape(index.size, steps, *one.shape), extras, example
    )


def with_priorities(
    view: View, index: jax.Array, priorities: jax.Array, exponent: Any, capacity: int
) -> ReplayState:
    assert view.state.priorities
    values = priorities ** jnp.asarray(exponent, jnp.float32)
    # Only a priority of 0 is never drawn, though 0 ** 0 is 1 and a small power may underflow.
    values = jnp.where(priorities == 0, 0, jnp.maximum(values, 1e-30))
    most = MAX_TOTAL / capacity
    is_fine = (priorities >= 0) & (jnp.maximum(priorities, values) <= most)
    is_fine = checks.guarded(
        is_fine,
        (~is_fine & (index >= 0)).any(),
        "priorities has a value that is negative or not finite, or is above "
        f"{most:.0e}. Pass the absolute error, and check the loss for NaNs.",
    )
    env, slot, is_there = view.located(index)
    kept = is_fine & is_there & view.holds(env, view.row(env, slot))
    return view.state._replace(priorities=view.state.priorities.updated(env, slot, values, kept))


def with_extras(view: View, index: jax.Array, extras: PyTree) -> ReplayState:
    """`extras` are `[draws, steps, ...]`. Of several for one row, the last counts."""
    length = jax.tree.leaves(extras)[0].shape[1]
    ahead = jnp.arange(length, dtype=jnp.int32)[None]
    env, slots, kept = view.located(index[:, None], ahead)
    kept &= is_joined(view, env, slots, kept)
    rows = jnp.where(kept, slots * view.num_envs + env, view.num_envs * view.length).ravel()
    # A scatter may mix the values that meet in one place.
    order = jnp.argsort(rows, stable=True)
    is_last = jnp.append(jnp.diff(rows[order]) != 0, True)
    counts = kept.ravel() & is_last.at[order].set(is_last, unique_indices=True)
    beyond = view.length + jnp.arange(len(rows), dtype=jnp.int32)
    at = jnp.where(counts, rows // view.num_envs, beyond), rows % view.num_envs

    def write(ring: jax.Array, values: jax.Array) -> jax.Array:
        return ring.at[at].set(jax.lax.collapse(values, 0, 2), mode="drop", unique_indices=True)

    written = jax.tree.map(write, view.state.columns["extras"], extras)
    return view.state._replace(columns=view.state.columns | {"extras": written})
