"""Generalized advantage estimation (Schulman et al., 2016)."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import Numbers, PyTree, align, as_arrays, for_summing
from jaxframes.base.unroll import scan_unrolled_on_gpu
from jaxframes.core.specs import describe
from jaxframes.data.trajectory import Trajectory, require_axes


def advantages(
    trajectory: Trajectory,
    values: PyTree,
    next_values: PyTree,
    *,
    discount: Numbers,
    trace_decay: Numbers,
) -> PyTree:
    """Generalized advantage estimation (GAE). Add `values` to the result for the value targets.

    A truncated step bootstraps from its true successor, and a terminated one from nothing. No
    estimate reaches into another episode. A step that is not `valid` gets 0 and is passed over.

    Args:
        trajectory: A rollout's record, or sequences from replay.
        values: The value of each `observation`, shaped like the reward. A team's one reward also
            serves values with an agent axis, or by agent. One value for the env also serves
            rewards by agent, and a bare array the only group. All agents have the env's endings.
        next_values: The value of each `next_observation`.
        discount: One number, or one for each step, shaped like the flags. Those may be negative,
            where the next value is a rival's.
        trace_decay: The estimator's lambda: 0 gives one-step errors, and 1 whole returns. With
            one for each step, step t's multiplies the advantage of step t + 1.

    Returns:
        The estimates, shaped like `values` or like rewards by agent, in at least float32.

    Raises:
        ValueError: If the values do not fit the rewards, a needed field was not recorded, or the
            trajectory has another axis, as from `vmap` over seeds.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.TimeLimit(2), jf.AutoReset())
    >>> _, steps = jf.rollout(env, None, key, 4)
    >>> jf.advantages(steps, jnp.zeros(4), jnp.zeros(4), discount=0.5, trace_decay=1).tolist()
    [1.5, 1.0, 1.5, 1.0]
    """
    require_axes(trajectory, "advantages", "reward", "terminated", "truncated", "valid")
    discount = checks.number("discount", discount, 0 if jnp.isscalar(discount) else -1, 1)
    trace_decay = checks.number("trace_decay", trace_decay, 0, 1)
    for name, factor in {"discount": discount, "trace_decay": trace_decay}.items():
        if jnp.shape(factor) not in ((), trajectory.valid.shape):
            raise ValueError(
                f"{name} has shape {jnp.shape(factor)}. Pass one number, or one for each step, of "
                f"shape {trajectory.valid.shape}."
            )
    values, next_values = (_by_agent(trajectory, x) for x in (values, next_values))
    _require_fit(trajectory.reward, values, next_values)
    # After `reset_where`, an episode starts although none has ended.
    first = jnp.zeros_like(trajectory.valid) if trajectory.first is None else trajectory.first

    def estimate(reward: jax.Array, value: jax.Array, next_value: jax.Array) -> jax.Array:
        dtype = for_summing(value if jnp.issubdtype(value.dtype, jnp.floating) else reward).dtype
        gamma, decay = (
            align(jnp.broadcast_to(jnp.asarray(x, dtype), trajectory.valid.shape), value)
            for x in (discount, trace_decay)
        )
        # Selects and not products, since a value that does not count may be NaN.
        future = jnp.where(align(trajectory.terminated, value), 0, next_value.astype(dtype))
        errors = align(reward.astype(dtype), value) + gamma * future - value.astype(dtype)

        def step(later: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
            error, factor, done, valid, starts = now
            total = jnp.where(valid, error + factor * jnp.where(done, 0, later), later)
            return jnp.where(starts, 0, total), jnp.where(valid, total, 0)

        flags = (align(x, value) for x in (trajectory.done, trajectory.valid, first))
        rows = [jnp.moveaxis(x, trajectory.time_axis, 0) for x in (errors, gamma * decay, *flags)]
        zero = jnp.zeros_like(rows[0][0])
        _, totals = scan_unrolled_on_gpu(step, zero, rows, most=16, reverse=True)
        return jnp.moveaxis(totals, 0, trajectory.time_axis)

    def for_reward(reward: jax.Array, *both: PyTree) -> PyTree:
        return jax.tree.map(lambda *pair: estimate(reward, *pair), *both)

    return jax.tree.map(for_reward, trajectory.reward, values, next_values)


def _by_agent(trajectory: Trajectory, values: PyTree) -> PyTree:
    """`values`, with one array repeated for the agents that it serves."""
    values, rewards = as_arrays(values), trajectory.reward
    if not (isinstance(rewards, dict) and isinstance(values, jax.Array)):
        return values
    if values.shape == trajectory.valid.shape:
        return jax.tree.map(lambda x: jnp.broadcast_to(align(values, x), x.shape), rewards)
    return dict.fromkeys(rewards, values) if len(rewards) == 1 else values


def _require_fit(rewards: PyTree, values: PyTree, next_values: PyTree) -> None:
    if jax.tree.map(jnp.shape, values) != jax.tree.map(jnp.shape, next_values):
        raise ValueError(
            f"next_values is {describe(next_values)}, but values is {describe(values)}. Pass the "
            "value of each step's next_observation."
        )
    try:
        spread = jax.tree.broadcast(rewards, values)
        fits = jax.tree.all(jax.tree.map(lambda r, v: v.shape[: r.ndim] == r.shape, spread, values))
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(
            f"values is {describe(values)}, but the reward is {describe(rewards)}. Pass a value "
            "for each reward."
        )
