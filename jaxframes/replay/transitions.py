"""Rebuilds transitions of up to `n_step` steps from the slots that they start in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, align, for_summing
from jaxframes.replay.columns import AT_THE_END
from jaxframes.replay.observations import Observations
from jaxframes.replay.samplers import Draws
from jaxframes.replay.store import Slot, View


class Transitions(NamedTuple):
    """A minibatch. A target is `reward + discount * value(next_observation)`.

    Attributes:
        reward: The discounted sum over up to `n_step` steps, within one episode.
        terminated: Whether the last of those steps terminated.
        discount: `discount ** steps`, or 0 where terminated.
        valid: False where nothing could be drawn. `reward` and `discount` are then NaN.
    """

    observation: PyTree
    action: PyTree
    reward: PyTree
    next_observation: PyTree
    terminated: jax.Array
    discount: jax.Array
    valid: jax.Array


# A second record, since programs unpack the first into its seven fields.
class TransitionsWithOptions(NamedTuple):
    """`Transitions`, and what replay's options add. An option that is off gives None.

    Attributes:
        extras: What was added with the action.
        action_mask: The legal actions for `observation`.
        next_action_mask: Those for `next_observation`.
        agent_done: Whether each agent is out of the episode by `next_observation`.
        agent_terminated: The same, unless only a truncation ended it. Its value is then 0.
        index: Names the draw for `set_priorities`, or is -1 where not `valid`.
        probability: The chance of this draw, for importance weights.
    """

    observation: PyTree
    action: PyTree
    reward: PyTree
    next_observation: PyTree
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


def _in_episode(steps: Slot) -> jax.Array:
    """Which of these steps come no later than the first ending among them."""
    ends = (steps.terminated | steps.truncated | steps.first).astype(jnp.int32)
    return jnp.cumsum(ends, axis=1) == ends


def can_draw(view: View, n_step: int, env: jax.Array, time: jax.Array) -> jax.Array:
    steps = view.steps_after(env, time, n_step)
    is_whole = ~_in_episode(steps) | (steps.valid & view.has_successor(env, steps))
    return view.has_past(env, time) & is_whole.all(axis=1)


def rebuild(
    observations: Observations,
    scaled: Callable[[PyTree], PyTree],
    draws: Draws,
    n_step: int,
    discount: float | jax.Array,
) -> Transitions | TransitionsWithOptions:
    view, (env, time, found, index, probability) = observations.view, draws
    slots, steps = view.state.slots, view.steps_after(env, time, n_step)
    runs = _in_episode(steps)
    length = jnp.sum(runs, axis=1, dtype=jnp.int32)
    end = time + length

    def total(stored: jax.Array) -> jax.Array:
        rewards = for_summing(stored)
        weights = discount ** jnp.arange(n_step, dtype=rewards.dtype)[None]
        terms = jnp.where(align(runs, rewards), rewards * align(weights, rewards), 0)
        return jnp.where(align(found, terms[:, 0]), terms.sum(axis=1), jnp.nan).astype(stored.dtype)

    terminated = view.at(slots.terminated, env, end)
    age, next_age = view.at(slots.age, env, time), view.at(slots.age, env, end - 1) + 1
    left = jnp.where(terminated, 0, discount ** length.astype(jnp.float32))
    batch = Transitions(
        observation=observations.at(env, lambda lags: time[:, None] - lags, age),
        action=view.at(slots.action, env, time + 1),
        reward=jax.tree.map(total, scaled(steps.reward)),
        next_observation=observations.at(
            env, lambda lags: end[:, None] - lags, next_age, view.successor(env, end)
        ),
        terminated=terminated,
        discount=jnp.where(found, left, jnp.nan),
        valid=found,
    )
    if not (view.columns or view.priorities):
        return batch
    times = {"action_mask": time, "extras": time + 1} | dict.fromkeys(AT_THE_END, end)
    columns = {name: view.at(x, env, times[name]) for name, x in view.columns.items()}
    return TransitionsWithOptions(
        **batch._asdict(), **columns, index=index, probability=probability
    )
