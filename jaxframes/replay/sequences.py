"""Rebuilds runs of consecutive steps of one env, across episode boundaries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, select, zero_where
from jaxframes.data.trajectory import FIELDS, Trajectory
from jaxframes.replay.columns import AT_THE_END
from jaxframes.replay.observations import Observations, Times
from jaxframes.replay.samplers import Draws
from jaxframes.replay.store import UNJOINED, View

ADDED = (*AT_THE_END, "index", "probability")


class Sequences(Trajectory):
    """A batch-major `Trajectory` from replay, with leaves `[sequences, steps, ...]`.

    It also has the fields of `TransitionsWithOptions`, which are None for an option that is off.
    `index` and `probability` are those of each sequence's first step, and have no time axis.
    """

    leaf_fields = (*FIELDS, *ADDED)

    def __init__(self, **fields: PyTree) -> None:
        super().__init__(batched=True, time_axis=1, info={}, **fields)
        vars(self).update({name: fields.get(name) for name in ADDED})


def can_draw(view: View, length: int, env: jax.Array, time: jax.Array) -> jax.Array:
    steps = view.steps_after(env, time, length)
    is_whole = view.has_successor(env, steps) & (steps.final_number != UNJOINED)
    return view.has_past(env, time) & steps.valid[:, 0] & is_whole.all(axis=1)


def can_draw_within(view: View, length: int, env: jax.Array, time: jax.Array) -> jax.Array:
    """The same, where only the last step may end the episode, and no idle one starts another."""
    steps = view.steps_after(env, time, length)
    ends = (steps.terminated | steps.truncated | steps.first)[:, :-1].any(axis=1)
    return can_draw(view, length, env, time) & ~ends & (steps.valid | ~steps.first)[:, -1]


def rebuild(
    observations: Observations, scaled: Callable[[PyTree], PyTree], draws: Draws, length: int
) -> Sequences:
    view, (env, start, found, index, probability) = observations.view, draws
    times = start[:, None] + jnp.arange(length + 1, dtype=jnp.int32)[None]
    slots, columns = view.at(
        (view.state.slots._replace(frame=None), view.columns), env[:, None], times
    )
    before, after = (
        jax.tree.map(lambda x, part=part: x[:, part], (slots, columns))
        for part in (slice(-1), slice(1, None))
    )
    # An idle step repeats a frame, so a stack passes over its slot.
    is_new = (slots.valid | slots.first).at[:, 0].set(True)
    new_times = jnp.take_along_axis(times, jnp.argsort(~is_new, axis=1, stable=True), axis=1)
    ranks = jnp.cumsum(is_new, axis=1, dtype=jnp.int32) - 1
    rows = jnp.repeat(jnp.arange(len(env), dtype=jnp.int32), length)

    def looking_back(rank: jax.Array) -> Times:
        def at(lags: jax.Array) -> jax.Array:
            wanted = rank.reshape(-1, 1) - lags
            return new_times[rows[:, None], jnp.maximum(wanted, 0)] + jnp.minimum(wanted, 0)

        return at

    def rebuilt(rank: jax.Array, age: jax.Array, newest: PyTree = None) -> PyTree:
        flat = observations.at(env[rows], looking_back(rank), age.ravel(), newest)
        return jax.tree.map(lambda x: x.reshape(*age.shape, *x.shape[1:]), flat)

    steps: Any = after[0]
    reward = zero_where(~steps.valid, scaled(steps.reward))
    return Sequences(
        observation=rebuilt(ranks[:, :-1], before[0].age),
        first=before[0].first,
        action=steps.action,
        reward=select(found, reward, jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), reward)),
        terminated=steps.terminated,
        truncated=steps.truncated,
        valid=steps.valid & found[:, None],
        next_observation=rebuilt(
            ranks[:, 1:],
            jnp.where(steps.valid, before[0].age + 1, steps.age),
            view.successor(env[rows], times[:, 1:].ravel()),
        ),
        index=index,
        probability=probability,
        **after[1] | {"action_mask": before[1].get("action_mask")},
    )
