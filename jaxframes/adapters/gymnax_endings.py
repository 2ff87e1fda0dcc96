"""Tells a termination from a time limit in a gymnax env, whose step gives one flag."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxframes.adapters.foreign import NO_LIMIT, as_flag, copied, defined_in, ends_by_a_counter
from jaxframes.base.trees import PyTree
from jaxframes.internals.queries import depends_on

LIBRARIES = ("gymnax", "craftax")
LIMIT_NAMES = ("max_timesteps", "max_steps_in_episode", "max_episode_length")
INNER_LIMIT = "max_num_steps_per_episodes"  # Octax's, on the env inside its gymnax wrapper.
CLOCK_NAMES = ("time", "timestep")
Terminated = Callable[[PyTree, PyTree], Any]


class Limit(NamedTuple):
    """A time limit, and its name in the parameters or on the env itself."""

    steps: Any = None
    parameter: str | None = None
    attribute: str | None = None


def _is_third_party(env: Any) -> bool:
    hooks = "step_env", "is_terminal", "is_terminated"
    return any(overrides(env, name) for name in hooks)


def overrides(env: Any, method: str) -> bool:
    return defined_in(env, method) not in (None, *LIBRARIES)


def started(env: Any, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
    """The first observation and state. An env's own `reset` may pass `reset_env` more."""
    return (env.reset if overrides(env, "reset") else env.reset_env)(key, params)


def find_limit(env: Any, params: PyTree) -> Limit:
    for name in filter(functools.partial(hasattr, params), LIMIT_NAMES):
        owner = next((x for x in type(params).__mro__ if name in vars(x)), type(params))
        # gymnax's base record has a limit of 1, which an env with a limit elsewhere inherits.
        inherited = owner.__module__ == "gymnax.environments.environment"
        if not (inherited and getattr(env.default_params, name) == 1):
            return Limit(getattr(params, name), parameter=name)
    own = next((name for name in LIMIT_NAMES if name in vars(env)), None)
    return Limit(vars(env)[own], attribute=own) if own else Limit()


def limited_parts(env: Any) -> dict[str, Any]:
    """The attributes of a wrapper that are envs with a time limit of their own."""
    return {name: x for name, x in vars(env).items() if INNER_LIMIT in getattr(x, "__dict__", ())}


def _clock_name(state: PyTree) -> str | None:
    return next((name for name in CLOCK_NAMES if hasattr(state, name)), None)


class Step(NamedTuple):
    """One call of `step_env`."""

    env: Any
    params: PyTree
    inputs: tuple[Any, PyTree, PyTree]  # The key, the state and the action.
    new: PyTree
    done: jax.Array
    info: dict[str, Any]

    def at_limit(self) -> jax.Array:
        limit, clock = find_limit(self.env, self.params), _clock_name(self.new)
        if hasattr(self.env, "is_truncated") and defined_in(self.env, "is_truncated") != "gymnax":
            return as_flag(self.env.is_truncated(self.new, self.params))
        if limit.steps is None or clock is None:
            return as_flag(False)
        reached = as_flag(getattr(self.new, clock) >= limit.steps)
        # gymnax 1.x ends an episode there by itself. Before that, only `done` did.
        is_enforced = limit.parameter and hasattr(self.env, "is_truncated")
        return reached if is_enforced else reached & self.done

    def ends_without_limit(self) -> jax.Array:
        """What `done` would have been. XLA merges this with the real step."""
        env, params, limit = self.env, self.params, find_limit(self.env, self.params)
        lifted = {at: copied(x, **{INNER_LIMIT: NO_LIMIT}) for at, x in limited_parts(env).items()}
        env = copied(env, **lifted) if lifted else env
        if limit.parameter:
            params = params.replace(**{limit.parameter: NO_LIMIT})
        elif limit.attribute:
            env = copied(env, **{limit.attribute: NO_LIMIT})
        return as_flag(env.step_env(jax.random.clone(self.inputs[0]), *self.inputs[1:], params)[3])

    def done_reads(self, parameter: str, clock: str) -> tuple[bool, bool]:
        """Whether `done` depends on this field of the parameters, and on this one of the state."""
        key, state, action = self.inputs

        def done(steps: Any, time: Any) -> Any:
            params = self.params.replace(**{parameter: steps})
            return self.env.step_env(key, state.replace(**{clock: time}), action, params)[3]

        steps, time = getattr(self.params, parameter), getattr(state, clock)
        return depends_on(done, steps, time), depends_on(lambda t, s: done(s, t), time, steps)

    @property
    def has_own_flags(self) -> bool:
        return _is_third_party(self.env) and {"terminated", "truncated"} <= set(self.info)

    @property
    def may_hide_limit(self) -> bool:
        """Whether `done` may hold a time limit that we cannot lift."""
        if not _is_third_party(self.env) or self.has_own_flags or limited_parts(self.env):
            return False
        limit, clock = find_limit(self.env, self.params), _clock_name(self.new)
        if limit.steps is None or clock is None:
            return True
        if limit.parameter is None:
            return False
        reads_limit, reads_clock = self.done_reads(limit.parameter, clock)
        return reads_clock and not reads_limit


def end_flags(step: Step, is_terminated: Terminated | None) -> tuple[jax.Array, jax.Array]:
    """`(terminated, truncated)`."""
    done = step.done
    if is_terminated or limited_parts(step.env):
        ends = is_terminated(step.new, step.params) if is_terminated else step.ends_without_limit()
        terminated = done & as_flag(ends)
        return terminated, step.at_limit() | (done & ~terminated)
    if step.has_own_flags:
        said, truncated = as_flag(step.info["terminated"]), as_flag(step.info["truncated"])
        # Some count their limit as a termination too.
        return (said | done) & ~truncated | said & step.ends_without_limit(), truncated
    truncated = step.at_limit()
    if hasattr(step.env, "is_truncated") and not _is_third_party(step.env):
        return done, truncated  # gymnax 1.x keeps the limit out of `done`.
    if step.may_hide_limit:
        return done & ~truncated, truncated
    return done & (~truncated | step.ends_without_limit()), truncated


def require_known_endings(env: Any, params: PyTree, action: PyTree) -> None:
    def look(key: jax.Array, action: PyTree) -> None:
        _, state = started(env, jax.random.clone(key), params)
        _, new, _, done, info = env.step_env(key, state, action, params)

        def step(given: PyTree) -> PyTree:
            _, new, _, done, _ = env.step_env(given[1], given[0], given[2], params)
            return (new,), done

        if Step(env, params, (key, state, action), new, done, info).may_hide_limit and (
            ends_by_a_counter(step, (state, key, action))
        ):
            raise ValueError(
                f"{type(env).__name__} gives one flag, which reads a count of its steps, and has "
                "no limit that can be lifted. To tell a true end from a time limit, pass "
                "terminated=fn(state, params)."
            )

    if _is_third_party(env):
        jax.eval_shape(look, jax.random.key(0), action)
