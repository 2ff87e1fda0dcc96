"""The baselines: correct plain JAX, as people write it. Its keys are split as ours are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree

Outcome = tuple[PyTree, PyTree, jax.Array, jax.Array]  # Observation, state, reward and done.


class Raw(NamedTuple):
    reset: Callable  # key -> (observation, state)
    step: Callable  # key, state, action -> (observation, state, reward, done)
    observe: Callable | None  # state -> observation


def where(mask: jax.Array, a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(mask, x, y), a, b)


def roll(stack: jax.Array, frame: jax.Array, axis: int) -> jax.Array:
    rolled = jnp.roll(stack, -1, axis)
    return rolled.at[-1].set(frame) if axis == 0 else rolled.at[..., -1].set(frame)


def concatenate(stack: jax.Array, frame: jax.Array, axis: int) -> jax.Array:
    older = stack[1:] if axis == 0 else stack[..., 1:]
    return jnp.concatenate([older, jnp.expand_dims(frame, axis)], axis)


PUSHES = {"roll": roll, "concatenate": concatenate}


def typical_skip(
    raw: Raw, key: jax.Array, state: PyTree, action: PyTree, frame: jax.Array, skip: int, pool: int
) -> Outcome:
    """Freezes the state and the observation once the episode has ended."""

    def substep(carry: PyTree, key: jax.Array) -> tuple[PyTree, None]:
        state, frames, total, done = carry
        frame, new, reward, ends = raw.step(key, state, action)
        return where(done, carry, (new, (*frames[1:], frame), total + reward, ends)), None

    # The frames that are pooled are never negative.
    carry = state, (jnp.zeros_like(frame),) * pool, jnp.zeros(()), jnp.asarray(False)
    state, frames, total, done = jax.lax.scan(substep, carry, jax.random.split(key, skip))[0]
    return jnp.maximum(*frames) if pool == 2 else frames[0], state, total, done


def expert_skip(
    raw: Raw,
    key: jax.Array,
    state: PyTree,
    action: PyTree,
    frame: jax.Array,
    skip: int,
    pool: int,
    unroll: bool = False,
) -> Outcome:
    """Written for one env, so that it renders only after the loop."""

    def substep(carry: PyTree, key: jax.Array) -> tuple[PyTree, None]:
        state, total, done = carry
        _, new, reward, ends = raw.step(key, state, action)
        return where(done, carry, (new, total + reward, ends)), None

    carry = state, jnp.zeros(()), jnp.asarray(False)
    state, total, done = jax.lax.scan(substep, carry, jax.random.split(key, skip), unroll=unroll)[0]
    return raw.observe(state), state, total, done


def delayed(raw: Raw, zero_action: jax.Array, num_steps: int) -> Raw:
    """Actions wait in a queue, which each episode starts with zeros."""

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        frame, state = raw.reset(key)
        return frame, (state, jnp.stack([zero_action] * num_steps))

    def step(key: jax.Array, carry: PyTree, action: PyTree) -> Outcome:
        state, queue = carry
        frame, state, reward, done = raw.step(key, state, queue[0])
        return frame, (state, concatenate(queue, action, 0)), reward, done

    return Raw(reset, step, lambda carry: raw.observe(carry[0]))


def ramped(raw: Raw, zero_action: jax.Array, num_steps: int) -> Raw:
    """Each `num_steps` steps go in a line from the last action to this one."""

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        frame, state = raw.reset(key)
        return frame, (state, zero_action, jnp.zeros((), jnp.int32))

    def step(key: jax.Array, carry: PyTree, action: PyTree) -> Outcome:
        state, previous, count = carry
        share = (count + 1) / num_steps
        frame, state, reward, done = raw.step(key, state, previous + share * (action - previous))
        carry = state, jnp.where(share == 1, action, previous), (count + 1) % num_steps
        return frame, carry, reward, done

    return Raw(reset, step, lambda carry: raw.observe(carry[0]))


def wrappers(
    raw: Raw,
    run_skip: Callable[..., Any],
    push: Callable[..., Any],
    *,
    skip: int = 4,
    depth: int = 4,
    axis: int = 0,
    pool: int = 1,
    one_render: bool = False,
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`init(key)` and `step(key, state, action)` of one env. The state is (env state, stack)."""

    def tiled(frame: jax.Array) -> jax.Array:
        return jnp.repeat(jnp.expand_dims(frame, axis), depth, axis)

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        frame, state = raw.reset(key)
        return state, tiled(frame)

    def step(key: jax.Array, carry: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
        (state, stack), (step_key, reset_key) = carry, jax.random.split(key)
        newest = jnp.take(stack, -1, axis)
        frame, state, reward, done = run_skip(raw, step_key, state, action, newest, skip, pool)
        start_frame, start = raw.reset(reset_key)
        state = where(done, start, state)
        if one_render:  # It selects the state and then renders, so it has no final observation.
            frame = start_frame = raw.observe(state)
        final = push(stack, frame, axis)
        return (state, jnp.where(done, tiled(start_frame), final)), (reward, done, final)

    return init, step


def merged(statistics: PyTree, samples: jax.Array, real: jax.Array) -> PyTree:
    """A running mean, variance and count, with those of `samples` that are `real`."""
    mean, variance, count = statistics
    n = real.sum()
    shift = jnp.mean(samples, 0, where=real[:, None]) - mean
    spread, share = jnp.var(samples, 0, where=real[:, None]), n / (count + n)
    variance += share * (spread - variance + (1 - share) * shift**2)
    return mean + share * shift, variance, count + n
