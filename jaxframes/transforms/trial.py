"""Joins episodes of one task, for agents that learn within a trial."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.tracing import without_side_effects
from jaxframes.base.trees import PyTree, select
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.layer import Layer, after, edit_base, innermost
from jaxframes.pipe.restarts import require_no_reset_beneath
from jaxframes.pipe.turns import decision_of, with_decision

EPISODE_DONE = "episode_done"


class Trial(Transform):
    """Shows `n` episodes as one, as RL² needs (Duan et al., 2016).

    They all run on the parameters that `randomize` drew for the first. A `Levels` after it holds
    for the whole trial, and one before it moves on with each episode. The trial ends as its last
    episode does. `info["episode_done"]` marks each episode's last step. Where another follows, that
    step's observation is the next start, and `first` is false.

    The starts within a trial are masked: each step computes one, whatever `AutoReset` does.

    Args:
        n: How many episodes. It is a leaf, so `vmap` can sweep it.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.TimeLimit(2), jf.Trial(2), jf.AutoReset())
    >>> _, steps = jf.rollout(env, None, key, 4)
    >>> steps.info["episode_done"].tolist(), steps.done.tolist()
    ([False, True, False, True], [False, False, False, True])
    """

    stage = "timing"
    leaf_fields = ("n",)
    _needs_no_watch = True

    def __init__(self, n: int) -> None:
        self.n = (checks.scalar if checks.is_traced(n) else checks.count)("n", n)

    def attributes(self, env: Env) -> dict[str, Any]:
        if not (isinstance(self.n, int) and env.time_limit):
            return {"time_limit": None}
        return {"time_limit": min(self.n * env.time_limit, 2**31 - 1)}

    def check(self, env: Env) -> None:
        require_no_reset_beneath(self, env)

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, timestep = env.init(key)
        return (inner, jnp.zeros((), jnp.int32)), with_info(timestep, episode_done=timestep.done)

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        step_key, start_key = jax.random.split(key)
        inner, timestep = env.step(step_key, state[0], action)
        num_ended = state[1] + timestep.done.astype(jnp.int32)
        again = timestep.done & (num_ended < jnp.asarray(self.n, jnp.int32))
        same_task = after(_on_same_draws(env, inner), inner)
        start = without_side_effects(
            lambda key: same_task.init(key), "a Trial starts an episode at every step"
        )
        fresh, opening = start(start_key)
        ways = (fresh, opening._replace(first=timestep.first)), (inner, timestep)
        inner, decision = select(again, *((x, decision_of(env, shown)) for x, shown in ways))
        timestep = with_decision(timestep, decision)
        return (inner, num_ended), with_info(timestep, episode_done=timestep.done)._replace(
            final_observation=timestep.observation,
            terminated=timestep.terminated & ~again,
            truncated=timestep.truncated & ~again,
        )


def _on_same_draws(env: Env, state: Pair) -> Env:
    """Only the bare env is fixed, so that a `Levels` beneath still chooses its own parameters."""
    bare, bare_state = innermost(env, state)
    if bare.params is None:
        return env
    fixed = bare.with_params(bare.backend_params(bare_state))
    return edit_base(env, lambda base: base._replace(inner=fixed))


def has_trial(env: Env) -> bool:
    return isinstance(env, Layer) and (isinstance(env.transform, Trial) or has_trial(env.inner))
