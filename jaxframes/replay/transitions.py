"""Rebuilds transitions of up to `n_step` steps from the rows that they start in."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.static import Static
from jaxframes.base.trees import PyTree, align, for_summing
from jaxframes.core.timestep import Observation
from jaxframes.replay.columns import AT_THE_END
from jaxframes.replay.observations import Observations
from jaxframes.replay.samplers import Draws
from jaxframes.replay.store import SLOTS, Row, at


class Transitions(NamedTuple, Generic[Observation]):
    """A minibatch from a replay buffer.

    A value target is `reward + discount * jnp.where(terminated, 0, value(next_observation))`.
    A field that no option asked for is None.

    Attributes:
        reward: The discounted sum over up to `n_step` steps, within one episode.
        terminated: Whether the last of those steps terminated.
        discount: `discount ** steps`, or 0 where terminated.
        valid: False where nothing could be drawn. `reward` and `discount` are then NaN.
        extras: What was added with the action.
        action_mask: The legal actions for `observation`.
        next_action_mask: Those for `next_observation`.
        agent_done: Whether each agent is out of the episode by `next_observation`.
        agent_terminated: The same, unless only a truncation ended it. Its value is then 0.
        index: Names the draw for `set_priorities` and `set_extras`, or is -1 if there was none.
        probability: With priorities, the chance of this draw, for importance weights.
        future_observation: What was observed `future_offset` steps after `observation`.
        future_offset: 1 for its successor, whatever `n_step` is. Idle steps do not count.
    """

    observation: Observation
    action: PyTree
    reward: PyTree
    next_observation: Observation
    terminated: jax.Array
    discount: jax.Array
    valid: jax.Array
    extras: PyTree = None
    action_mask: PyTree = None
    next_action_mask: PyTree = None
    agent_done: PyTree = None
    agent_terminated: PyTree = None
    index: Any = None
    probability: Any = None
    future_observation: PyTree = None
    future_offset: Any = None


def checked_horizon(n_step: Any, most: int) -> Static | jax.Array:
    if n_step is None:
        return Static(most)
    fix = f"Pass a whole number from 1 to {most}, or a larger n_step to Replay."
    if not checks.is_traced(n_step):
        if not 1 <= (whole := checks.integer("n_step", n_step)) <= most:
            raise ValueError(f"n_step={whole} is out of range. {fix}")
        return Static(whole)
    value = checks.scalar("n_step", n_step)
    fits = (value >= 1) & (value <= most) & (value == jnp.floor(value))
    return checks.guarded(value.astype(jnp.int32), ~fits, f"n_step is out of range. {fix}")


def rebuild(
    observations: Observations,
    scaled: Callable[[PyTree], PyTree],
    draws: Draws,
    row: Row,
    most: int,
    n_step: Any,
    discount: Any,
) -> Transitions:
    """`n_step` may be traced, and is at `most` that many."""
    view, env, found = observations.view, draws.env, draws.found
    ahead = jnp.arange(most, dtype=jnp.int32)[None]
    if most == 1:
        length, slots = jnp.ones_like(env), draws.slot[:, None]
        last_slot, last = draws.slot, row
    else:
        length = jnp.minimum(view.steps_left(env, row)[0], n_step)
        slots = view.link(SLOTS, env[:, None], row.rank[:, None] + ahead)
        last_slot = view.link(SLOTS, env, row.rank + length - 1)
        last = view.row(env, last_slot)

    def total(stored: jax.Array) -> jax.Array:
        rewards = for_summing(stored)
        weights = align(
            jnp.asarray(discount, rewards.dtype) ** ahead.astype(rewards.dtype), rewards
        )
        terms = jnp.where(align(ahead < length[:, None], rewards), rewards * weights, 0)
        return jnp.where(align(found, terms[:, 0]), terms.sum(axis=1), jnp.nan).astype(stored.dtype)

    columns = dict(view.state.columns)
    rewards = at(columns.pop("reward"), slots, env[:, None])
    left = jnp.asarray(discount, jnp.float32) ** (length.astype(jnp.float32) if most > 1 else 1)
    return Transitions(
        observation=observations.before(env, row),
        reward=jax.tree.map(total, scaled(rewards)),
        next_observation=observations.after(env, last),
        terminated=last.terminated,
        discount=jnp.where(found, jnp.where(last.terminated, 0, left), jnp.nan),
        valid=found,
        action_mask=at(view.state.masks, env, row.frame),
        index=jnp.where(found, view.index(env, draws.slot), -1),
        probability=draws.probability,
        **{
            name: at(column, last_slot if name in AT_THE_END else draws.slot, env)
            for name, column in columns.items()
        },
    )
