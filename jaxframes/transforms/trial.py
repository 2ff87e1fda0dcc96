"""Joins episodes of one task, for agents that learn within a trial."""

from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.precision import compensated_add
from jaxframes.base.trees import PyTree, for_summing, repeated, select, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.base_layer import base_of
from jaxframes.pipe.fresh_starts import with_fresh_starts
from jaxframes.pipe.layer import Layer, as_layer, with_setup
from jaxframes.pipe.start_plan import Strategy
from jaxframes.pipe.state import base_state
from jaxframes.pipe.turns import decision_of, with_decision

EPISODE_DONE, EPISODE_TERMINATED, RETURNS = (
    "episode_done",
    "episode_terminated",
    "returns_by_episode",
)
MAX_RETURNS = 1024  # A rollout would record them all at every step.


class TrialState(NamedTuple):
    num_ended: jax.Array
    returns: PyTree
    rounding: PyTree  # What rounding has dropped from each.


class Trial(Transform):
    """For meta-RL: shows `n` episodes of one task as one, as RL² does (Duan et al., 2016).

    They all run on the parameters that `randomize` drew for the first, and on its task in gymnax's
    meta-learning envs. A `Levels` after it holds for the whole trial, and one before it moves on
    with each episode. The trial ends as its last episode does. Where another episode follows, an
    ending's observation is the next start, and `first` is false.

    `info["episode_done"]` marks each episode's last step, and `info["episode_terminated"]` a true
    end. `info["returns_by_episode"]` has each episode's return so far, and 0 for those to come.

    Args:
        n: How many episodes. It is a leaf, so `vmap` can sweep it. There is no
            "returns_by_episode" if it is traced here, or above 1,024.
        strategy: How the starts within a trial are computed, as for `AutoReset`: "auto", "masked"
            or "lazy". All give the same results.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.TimeLimit(2), jf.Trial(2), jf.AutoReset())
    >>> _, steps = jf.rollout(env, None, key, 4)
    >>> steps.info["episode_done"].tolist(), steps.done.tolist()
    ([False, True, False, True], [False, False, False, True])
    """

    stage = "timing"
    leaf_fields = ("n",)

    def __init__(self, n: int, *, strategy: Strategy = "auto") -> None:
        self.strategy = checks.choice("strategy", strategy, get_args(Strategy))
        self.n = (checks.scalar if checks.is_traced(n) else checks.count)("n", n)
        self._num_returns = self.n if isinstance(self.n, int) and self.n <= MAX_RETURNS else 0

    def attributes(self, env: Env) -> dict[str, Any]:
        if not (isinstance(self.n, int) and env.time_limit):
            return {"time_limit": None}
        return {"time_limit": min(self.n * env.time_limit, 2**31 - 1)}

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, timestep = env.init(key)
        zeros = zeros_like(jax.tree.map(for_summing, timestep.reward))
        returns = repeated(zeros, self._num_returns) if self._num_returns else None
        own = TrialState(jnp.zeros((), jnp.int32), returns, returns)
        return (inner, own), _reported(timestep, returns)

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        step_key = jax.random.fold_in(key, 0)
        once = jax.jit(lambda: env.step(step_key, state[0], action), inline=True)
        inner, timestep = once()
        num_ended, returns, rounding = state[1]
        if self._num_returns:
            is_present = jnp.arange(self._num_returns, dtype=jnp.int32) == num_ended
            added = compensated_add(returns, rounding, repeated(timestep.reward, 1))
            returns, rounding = select(is_present, added, (returns, rounding))
        num_ended += timestep.done.astype(jnp.int32)
        again = timestep.done & (num_ended < jnp.asarray(self.n, jnp.int32))
        same_task = _on_same_draws(env, inner).following(inner)

        def start() -> Pair:
            fresh, opening = same_task.init(jax.random.fold_in(key, 1))
            return fresh, decision_of(env, opening._replace(first=timestep.first))

        current = inner, decision_of(env, timestep)
        inner, decision = with_fresh_starts(start, again, current, self.strategy, once)
        timestep = _reported(with_decision(timestep, decision), returns)
        ends = {name: getattr(timestep, name) & ~again for name in ("terminated", "truncated")}
        return (inner, TrialState(num_ended, returns, rounding)), timestep._replace(**ends)


def _reported(timestep: TimeStep, returns: PyTree) -> TimeStep:
    entries = {EPISODE_DONE: timestep.done, EPISODE_TERMINATED: timestep.terminated}
    return with_info(timestep, **entries, **({} if returns is None else {RETURNS: returns}))


def _on_same_draws(env: Env, state: Pair) -> Layer:
    """Only the bare env's are kept, so that a `Levels` beneath still chooses its own."""
    if (bare := base_of(env).bare).params is None:
        return as_layer(env)
    state = base_state(state, as_layer(env).depth)[0]
    task = {x: getattr(bare.backend_state(state), x) for x in getattr(bare, "_task_fields", ())}
    return with_setup(env, drawn=bare.backend_params(state), task=task)


def episode_endings(timestep: TimeStep) -> dict[str, jax.Array]:
    """The two flags of a `Trial` beneath, or nothing. A layer of several steps must gather them."""
    names = EPISODE_DONE, EPISODE_TERMINATED
    return {x: timestep.info[x] for x in names} if all(x in timestep.info for x in names) else {}
