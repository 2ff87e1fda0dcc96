"""Random starts for deterministic games."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.keys import draws_repeat, rekeyed
from jaxframes.base.tracing import without_side_effects
from jaxframes.base.trees import Entries, PyTree, select
from jaxframes.base.unroll import scan_unrolled_on_gpu
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.turns import decision_of, with_decision
from jaxframes.transforms.masks import is_allowed
from jaxframes.transforms.pooling import checked_entries, with_pool


class NoopReset(Transform):
    """Starts each episode after 1 to `max_steps` idle steps (Mnih et al., 2015).

    It stops short of a step that would end the episode, or that the action mask forbids. A start
    costs `max_steps` steps.

    Args:
        max_steps: The most idle steps.
        action: The idle action. By default, the legal one nearest to zero.
        max_pool: Start with the maximum of this many last frames, as a skip that pools would.
        pool_entries: The entries of the observation to pool. The rest are the last frame's.

    >>> state, _ = jf.from_gymnax("Pendulum-v1").pipe(jf.NoopReset(5)).init(key)
    >>> 1 <= int(state.env.time) <= 5
    True
    """

    stage = "timing"
    leaf_fields = ("action",)

    def __init__(
        self,
        max_steps: int = 30,
        *,
        action: PyTree = None,
        max_pool: int = 1,
        pool_entries: Entries | None = None,
    ) -> None:
        self.max_steps = checks.count("max_steps", max_steps, high=checks.MAX_WINDOW)
        self.action = action
        self.max_pool = checks.count("max_pool", max_pool, high=checks.MAX_WINDOW)
        self.pool_entries = checked_entries(pool_entries, self.max_pool)

    def check(self, env: Env) -> None:
        self._idle_action(env)
        with_pool(self.pool_entries, env.observation_spec, env.observation_spec)

    def _idle_action(self, env: Env) -> PyTree:
        if self.action is None:
            return neutral(env.action_spec)
        return checks.fill_like("action", self.action, env.action_spec)

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        start_key, length_key, steps_key = jax.random.split(key, 3)
        length = jax.random.randint(length_key, (), 1, self.max_steps + 1, jnp.int32)
        state, start = env.init(start_key)
        action = self._idle_action(env)

        def step(state: PyTree, index: jax.Array) -> tuple[PyTree, dict[str, Any], jax.Array]:
            state, timestep = env.step(jax.random.fold_in(steps_key, index), state, action)
            return state, decision_of(env, timestep._replace(first=start.first)), timestep.done

        attempt = without_side_effects(step, "NoopReset tries steps that it then takes back")
        # The last steps are replayed for their observations, so that the scan renders nothing.
        replays, opening = draws_repeat((key, state)), decision_of(env, start)

        def allows(fields: dict[str, Any]) -> Any:
            mask = fields["action_mask"]
            return jnp.asarray(True) if mask is None else is_allowed(env.action_spec, mask, action)

        def idle(carry: Any, index: jax.Array) -> tuple[Any, None]:
            latest, state, taken, is_legal = carry
            new, fields, done = attempt(state, index)
            going = [state if replays else fields, *latest[:-1]], new, taken + 1, allows(fields)
            held = latest, rekeyed(state, jax.random.fold_in(length_key, index)), taken, is_legal
            return select(~done & is_legal & (index < length) & (taken == index), going, held), None

        latest = [state if replays else opening] * min(self.max_pool, self.max_steps + 1)
        carry = latest, state, jnp.zeros((), jnp.int32), allows(opening)
        indices = jnp.arange(self.max_steps, dtype=jnp.int32)
        (latest, state, taken, _), _ = scan_unrolled_on_gpu(idle, carry, indices, most=3)

        def shown(lag: int, kept: PyTree) -> dict[str, Any]:
            fields = attempt(kept, jnp.maximum(taken - 1 - lag, 0))[1] if replays else kept
            return select(taken > lag, fields, opening)

        frames = [shown(lag, kept) for lag, kept in enumerate(latest)]
        observations = [fields["observation"] for fields in frames]
        pool = jax.tree.map(lambda *xs: functools.reduce(jnp.maximum, xs), *observations)
        observation = with_pool(self.pool_entries, observations[0], pool)
        return (state, None), with_decision(start, frames[0] | {"observation": observation})
