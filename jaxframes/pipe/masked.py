"""Resets and steps only some envs of a batch."""

from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.compiled import compiled
from jaxframes.base.keys import constant_like, rekeyed
from jaxframes.base.module import sharing_programs
from jaxframes.base.tracing import without_side_effects
from jaxframes.base.trees import Numbers, PyTree, select, zeros_like
from jaxframes.core.env import Env, State, as_pipe, batch_shape
from jaxframes.core.specs import conform, neutral
from jaxframes.core.statistics import refuse_own_statistics, with_statistics
from jaxframes.core.timestep import RAW, TimeStep, with_info
from jaxframes.pipe.layer import Layer
from jaxframes.pipe.pipe import Pipe, checked_state, start_each, step_each
from jaxframes.pipe.state import PipeState, require_same_shapes
from jaxframes.pipe.turns import decision_of, with_decision


def reset_where(
    env: Env[State], key: jax.Array, state: State, timestep: TimeStep, mask: Numbers
) -> tuple[State, TimeStep]:
    """Restarts the envs where `mask` is true.

    It replaces their state, `observation`, `first` and `action_mask`. The fields about the last
    transition stay, and running statistics are applied but not updated. A `Lasting` transform
    goes on, as at any other reset.

    Args:
        env: An env or a pipe.
        key: A random key.
        state: Its state.
        timestep: Its latest timestep.
        mask: A flag for each env.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2)).vectorize(2)
    >>> state, timestep = env.init(key)
    >>> state, timestep = env.step(key, state, [0, 1])
    >>> state, timestep = jf.reset_where(env, key, state, timestep, [True, False])
    >>> timestep.first.tolist()
    [True, False]
    """
    pipe, pipe_state, mask = _as_pipe(env, state, mask)
    new, timestep = reset_some(pipe, checks.key(key), pipe_state, timestep, mask)
    return cast(State, new if isinstance(env, Pipe) else new.env), timestep


def step_where(
    env: Env[State], key: jax.Array, state: State, timestep: TimeStep, action: PyTree, mask: Numbers
) -> tuple[State, TimeStep]:
    """Steps the envs where `mask` is true.

    An idle env keeps its state, observations, flags and `info`, with `valid` false and reward 0.
    So a loop with `mask=~timestep.done` runs each env to its end once.

    Args:
        env: An env or a pipe.
        key: A random key.
        state: Its state.
        timestep: Its latest timestep.
        action: An action for each env. An idle env's is ignored.
        mask: A flag for each env.

    >>> env = jf.from_gymnax("CartPole-v1").vectorize(2)
    >>> state, timestep = env.init(key)
    >>> state, timestep = jf.step_where(env, key, state, timestep, [0, 1], [True, False])
    >>> timestep.reward.tolist()
    [1.0, 0.0]
    """
    pipe, pipe_state, mask = _as_pipe(env, state, mask)
    action = conform("action", action, pipe.action_spec, batch_shape(pipe))
    new, timestep = _step_where(pipe, checks.key(key), pipe_state, timestep, action, mask)
    return cast(State, new if isinstance(env, Pipe) else new.env), timestep


def _as_pipe(env: Env, state: PyTree, mask: Numbers) -> tuple[Pipe, PipeState, jax.Array]:
    pipe = env if isinstance(env, Pipe) else sharing_programs(as_pipe(env), env)
    pipe.batch.require_device("it cannot step or reset only some", "Use its step and its init")
    mask = pipe.batch.placed(checks.flags("mask", mask, batch_shape(env)))
    return pipe, checked_state(pipe, state if pipe is env else PipeState(state, (), ())), mask


@compiled
def restarted(pipe: Pipe, key: jax.Array, state: PipeState) -> tuple[PipeState, TimeStep]:
    """Starts every env's next episode. The statistics stay as they are, and so does what lasts."""
    refuse_own_statistics(pipe.transforms, "a reset from outside would clear them")
    last = state if pipe.layers[-1].lasts else None
    fresh, start = start_each(with_statistics(pipe, state.statistics), key, last, {})
    return fresh._replace(statistics=state.statistics), start


@compiled
def reset_some(
    pipe: Pipe, key: jax.Array, state: PipeState, timestep: TimeStep, mask: jax.Array
) -> tuple[PipeState, TimeStep]:
    """`reset_where` on checked input. `key` may also hold a key for each env."""
    require_same_shapes(state, jax.eval_shape(pipe.init, constant_like(key))[0])
    run = without_side_effects(lambda: restarted(pipe, key, state), "reset_where starts every env")
    (fresh, start), timestep = run(), pipe.batch.placed(timestep)
    new, old = (decision_of(pipe.layers[-1], x) for x in (start, timestep))
    states, fields = select(mask, (fresh[:2], new), (state[:2], old))
    if RAW in timestep.info:
        timestep = with_info(timestep, **{RAW: select(mask, start.info[RAW], timestep.info[RAW])})
    return PipeState(states[0], states[1], state.statistics), with_decision(timestep, fields)


@compiled
def _step_where(
    pipe: Pipe, key: jax.Array, state: PipeState, last: TimeStep, action: PyTree, mask: jax.Array
) -> tuple[PipeState, TimeStep]:
    def step(env: Layer, key: jax.Array, state: PyTree, inputs: Any) -> tuple[PyTree, TimeStep]:
        action, active = inputs
        action = select(active, action, neutral(env.action_spec))
        state = _safe_state(env, state, active, constant_like(key))
        return env.step(key, select(active, state, rekeyed(state, key)), action)

    new, timestep = without_side_effects(
        lambda: step_each(pipe, state, (step, key, (action, mask), mask)),
        "step_where, or a rollout without AutoReset, also steps the envs that it holds",
    )()
    idle = last._replace(valid=jnp.zeros_like(mask), reward=zeros_like(last.reward))
    idle = pipe.batch.placed(idle)
    states, timestep = select(mask, (new[:2], timestep), (state[:2], idle))
    return PipeState(states[0], states[1], new.statistics), timestep


def _safe_state(env: Env, state: PyTree, active: jax.Array, key: jax.Array) -> PyTree:
    """Swaps an idle backend for a fresh one: a NaN in a discarded step reaches the gradient."""
    if isinstance(env, Layer):
        return _safe_state(env.inner, state[0], active, key), state[1]
    # The key is constant, so a whole batch, and a whole scan, shares one reset.
    return select(active, state, env.init(key)[0])
