"""Runs a policy in an env, as one scan."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.tracing import scan
from jaxframes.base.trees import PyTree
from jaxframes.base.unroll import scan_unrolled_on_gpu
from jaxframes.core.env import Env, State, as_pipe, batch_shape
from jaxframes.core.policy import Policy, decide, random_policy
from jaxframes.core.timestep import RAW, TimeStep, map_nested
from jaxframes.data.compact import FrameRecorder
from jaxframes.data.env_states import recorded_states, reporting_states
from jaxframes.data.flatten_substeps import partial_records
from jaxframes.data.progress import progress_bar
from jaxframes.data.trajectory import FIELDS, Field, Trajectory
from jaxframes.pipe.masked import step_where
from jaxframes.pipe.pipe import Pipe, checked_state
from jaxframes.pipe.report import split_report
from jaxframes.pipe.state import PipeState
from jaxframes.transforms.substeps import without_state

DEFAULT_RECORD: tuple[Field, ...] = tuple(name for name in FIELDS if name != "env_state")
# Unrolling saves a GPU launches. Where the batch's state is large, it would only take more memory.
UNROLL_ON_GPU, MAX_UNROLLED_ELEMENTS = 2, 2**22


class Carry(NamedTuple, Generic[State]):
    """Where a rollout stopped, and the next one starts. The first is `Carry(*env.init(key))`."""

    state: State
    timestep: TimeStep
    policy_state: PyTree = None


def rollout(
    env: Env[State],
    policy: Policy | Callable[[jax.Array, TimeStep, PyTree, State], PyTree] | None,
    key: jax.Array,
    num_steps: int,
    *,
    start: Carry[State] | tuple[State, TimeStep] | None = None,
    policy_state: PyTree = None,
    record: Field | Iterable[Field] = DEFAULT_RECORD,
    compact: bool = False,
    progress: bool = False,
    unroll: int | bool | None = None,
    pass_state: bool = False,
) -> tuple[Carry[State], Trajectory]:
    """Collects a rollout of `num_steps` steps in one `lax.scan`. Jit it, or its caller.

    Without `AutoReset` each env is held at its end, and its later steps are not `valid`.

    Args:
        env: Any env or pipe, vectorized or not.
        policy: `policy(key, timestep, policy_state)` gives the actions of the whole batch, or a
            `PolicyOutput`. None samples legal actions.
        key: A random key.
        num_steps: How many steps.
        start: The `Carry` that an earlier rollout returned, or the pair from `env.init`.
        policy_state: The policy's first state. It replaces the one in `start`. A recurrent policy
            restarts its own state where `timestep.first` is true.
        record: The `Trajectory` fields to keep; the rest are None and cost nothing. By default,
            all but "env_state".
        compact: Keep one frame a step instead of each stack. `observation` is then rebuilt by
            index, as `observation[t, env]` or `observation.take(flat)`. `next_observation` is
            left out unless `record` is given and names it.
        progress: Show a tqdm bar, also under `jit`.
        unroll: How many steps each pass of the loop holds, as for `lax.scan`. More compile more
            slowly. By default a GPU gets two where steps are small, and all else one.
        pass_state: Give the policy the env's state as a fourth argument, to search from.

    Returns:
        The `Carry` where it stopped, and the `Trajectory`.

    Raises:
        ValueError: If the policy's action does not fit the spec, or `compact` cannot rebuild the
            observations exactly.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.FrameStack(4)).vectorize(8)
    >>> carry, trajectory = jf.rollout(env, None, key, 20)
    >>> trajectory.observation.shape
    (20, 8, 4, 4)
    """
    num_steps = checks.count("num_steps", num_steps)
    if isinstance(unroll, bool):
        unroll = num_steps if unroll else 1
    unroll = None if unroll is None else checks.count("unroll", unroll)
    listed = [record] if isinstance(record, str) else record
    names = {checks.choice("record", name, FIELDS) for name in listed}
    names |= {"raw_observation"} if "info" in names else set()
    if compact and record is DEFAULT_RECORD:
        names.remove("next_observation")
    pipe = as_pipe(env)
    act: Any = random_policy(pipe) if policy is None else checks.function("policy", policy)
    pass_state = checks.flag("pass_state", pass_state) and policy is not None
    init_key, key = jax.random.split(checks.key(key))

    carry = Carry(*(env.init(init_key) if start is None else _checked_start(start)))
    if policy_state is not None:
        carry = carry._replace(policy_state=policy_state)
    if not isinstance(env, Pipe):
        carry = carry._replace(state=PipeState(carry.state, (), ()))
    own_report = split_report(checked_state(pipe, carry.state).env)[1]  # From another tool.
    if "env_state" in names:
        carry = Carry(*reporting_states(pipe, *carry[:2]), carry.policy_state)

    show = progress_bar(num_steps) if checks.flag("progress", progress) else None
    if show and unroll is None:
        unroll = 1  # Calls to the host from within one pass may come in any order.

    def as_given(carry: Carry) -> Carry:
        state = carry.state
        state = state if own_report else state._replace(env=split_report(state.env)[0])
        timestep = map_nested(without_state, carry.timestep)
        return Carry(state if isinstance(env, Pipe) else state.env, timestep, carry.policy_state)

    def step(loop: tuple[Carry, PyTree], now: Any) -> tuple[Any, dict[str, Any]]:
        (carry, rows), (key, t) = loop, now
        state, before, policy_state = carry
        rows = recorder and recorder.written(rows, state, before, t)
        if show:
            show(t + 1)
        policy_key, env_key = jax.random.split(key)
        given = as_given(carry)
        inputs = policy_key, given.timestep, policy_state, *[given.state] * pass_state
        action, extras, policy_state = decide(act, inputs, pipe.action_spec, batch_shape(pipe))
        if own_report and (goes_on := state.env.report.goes_on) is not None:
            state, after = step_where(pipe, env_key, state, before, action, goes_on)
        elif pipe.reset_mode is None:
            mask = ~before.done | before.first  # After reset_where, both are true.
            state, after = step_where(pipe, env_key, state, before, action, mask)
        else:
            state, after = pipe.step(env_key, state, action)
        fields = {
            **after._asdict(),
            "observation": None if recorder else before.observation,
            "first": before.first,
            "action_mask": before.action_mask,
            "action": action,
            "extras": extras,
            "next_observation": after.final_observation,
            **(recorded_states(state, after) if "env_state" in names else {}),
            "raw_observation": before.info.get(RAW),
        }
        return (Carry(state, after, policy_state), rows), {name: fields[name] for name in names}

    is_compact = compact and "observation" in names
    recorder = FrameRecorder(pipe, carry.state, num_steps) if is_compact else None
    inputs = jax.random.split(key, num_steps), jnp.arange(num_steps, dtype=jnp.uint32)
    rows = recorder and recorder.unwritten(*carry[:2])
    (end, rows), fields = _loop(unroll, carry)(step, (carry, rows), inputs)
    fields |= {"observation": recorder.observations(rows)} if recorder else {}
    steps = Trajectory(batched=bool(pipe.num_envs), partial=partial_records(pipe), **fields)
    return as_given(end), steps


def _loop(unroll: int | None, start: Carry) -> Callable[..., Any]:
    if unroll is not None:
        return functools.partial(scan, unroll=unroll)
    is_small = sum(map(np.size, jax.tree.leaves(start[:2]))) <= MAX_UNROLLED_ELEMENTS
    return functools.partial(scan_unrolled_on_gpu, most=UNROLL_ON_GPU) if is_small else scan


def _checked_start(start: Any) -> Any:
    if not (isinstance(start, tuple) and len(start) in (2, 3) and isinstance(start[1], TimeStep)):
        raise TypeError(
            f"start is a {type(start).__name__}. Pass the first value that rollout returned, or "
            "the (state, timestep) from env.init."
        )
    return start
