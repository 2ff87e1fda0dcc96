"""Rebuilds runs of consecutive rows of one env, across episode boundaries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, select, zero_where
from jaxframes.data.trajectory import FIELDS, Trajectory
from jaxframes.replay.columns import AT_THE_END
from jaxframes.replay.observations import Observations
from jaxframes.replay.samplers import Draws
from jaxframes.replay.store import Row, View, at, wrapped

ADDED = (*AT_THE_END, "index", "probability")


class Sequences(Trajectory):
    """A batch-major `Trajectory` from a replay buffer, with leaves `[sequences, steps, ...]`.

    It also has the masks, agents' flags, `index` and `probability` of `Transitions`. The last two
    are those of each sequence's first step, and have no time axis.
    """

    leaf_fields = (*FIELDS, *ADDED)
    next_action_mask: PyTree
    agent_done: PyTree
    agent_terminated: PyTree
    index: jax.Array
    probability: Any

    def __init__(self, **fields: PyTree) -> None:
        super().__init__(batched=True, time_axis=1, info={}, **fields)
        vars(self).update({name: fields.get(name) for name in ADDED})


def is_joined(view: View, env: jax.Array, slots: jax.Array, is_there: Any = True) -> jax.Array:
    """For runs of rows: true up to an episode whose start the buffer was never given."""
    rows = view.row(env, slots)
    is_break = (is_there & ~rows.has_start & (rows.age == 0)).at[:, 0].set(False)
    ahead = jnp.arange(slots.shape[1], dtype=jnp.int32)[None]
    return ahead < jnp.where(is_break, ahead, slots.shape[1]).min(axis=1, keepdims=True)


def rebuild(
    observations: Observations, scaled: Callable[[PyTree], PyTree], draws: Draws, length: int
) -> Sequences:
    view, env, found = observations.view, draws.env[:, None], draws.found
    # Past the joined rows a sequence is held at its end, as an env without a reset is.
    ahead = jnp.arange(length, dtype=jnp.int32)[None]
    joined = is_joined(view, env, wrapped(draws.slot[:, None] + ahead, view.length))
    last = joined.sum(axis=1, keepdims=True, dtype=jnp.int32) - 1
    slots = wrapped(draws.slot[:, None] + jnp.minimum(ahead, last), view.length)
    rows, columns = view.row(env, slots), at(view.state.columns, slots, env)
    valid = rows.listed & joined
    moved = rows.has_successor.astype(jnp.int32)
    held = rows._replace(frame=view.wrapped(rows.frame + moved), age=rows.age + moved)
    seen = select(joined, rows, held)
    # A step that is not valid leads to the same observation, or to a new episode's first.
    start = rows._replace(frame=view.wrapped(held.frame + 1), age=0 * rows.age)
    leaving = select(valid, rows, select(rows.restarts, start, held))
    leaving = leaving._replace(has_successor=valid & rows.has_successor)

    def each(read: Callable[..., PyTree], rows: Row, *more: jax.Array) -> PyTree:
        flat = jax.tree.map(jnp.ravel, (jnp.broadcast_to(env, slots.shape), rows, *more))
        return jax.tree.map(lambda x: x.reshape(*slots.shape, *x.shape[1:]), read(*flat))

    reward = zero_where(~valid, scaled(columns.pop("reward")))
    return Sequences(
        observation=each(observations.before, seen),
        first=rows.first & joined,
        action_mask=at(view.state.masks, env, rows.frame),
        reward=select(found, reward, jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), reward)),
        terminated=rows.terminated,
        truncated=rows.truncated,
        valid=valid & found[:, None],
        next_observation=each(observations.after, leaving, valid),
        index=jnp.where(found, view.index(draws.env, draws.slot), -1),
        probability=draws.probability,
        **columns,
    )
