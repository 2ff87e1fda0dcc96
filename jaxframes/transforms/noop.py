"""Random starts for deterministic games."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.keys import draws_repeat, rekeyed
from jaxframes.base.tracing import scan, without_side_effects
from jaxframes.base.trees import PyTree, select
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep, decision_fields
from jaxframes.core.transform import Pair, Transform
from jaxframes.transforms.masks import warn_if_masked


class NoopReset(Transform):
    """Starts each episode after 1 to `max_steps` idle steps (Mnih et al., 2015).

    It stops short of a step that would end the episode. A start costs `max_steps` steps, so use
    it with `AutoReset(strategy="lazy")`.

    Args:
        max_steps: The most idle steps.
        action: The idle action. By default, the legal one nearest to zero.

    >>> state, _ = jf.from_gymnax("Pendulum-v1").pipe(jf.NoopReset(5)).init(key)
    >>> 1 <= int(state.env.time) <= 5
    True
    """

    stage = "timing"
    leaf_fields = ("action",)

    def __init__(self, max_steps: int = 30, *, action: PyTree = None) -> None:
        self.max_steps = checks.count("max_steps", max_steps, high=checks.MAX_WINDOW)
        self.action = action

    def attributes(self, env: Env) -> dict[str, Any]:
        return {"draws_each_episode": True}

    def check(self, env: Env) -> None:
        self._idle_action(env)
        if self.action is None:
            warn_if_masked(env, self)

    def _idle_action(self, env: Env) -> PyTree:
        if self.action is None:
            return neutral(env.action_spec)
        return checks.fill_like("action", self.action, env.action_spec)

    def init(self, env: Env, key: chex.PRNGKey) -> tuple[Pair, TimeStep]:
        start_key, length_key, steps_key = jax.random.split(key, 3)
        length = jax.random.randint(length_key, (), 1, self.max_steps + 1, jnp.int32)
        state, start = env.init(start_key)
        action = self._idle_action(env)

        def step(state: PyTree, index: jax.Array) -> tuple[PyTree, dict[str, Any], jax.Array]:
            state, timestep = env.step(jax.random.fold_in(steps_key, index), state, action)
            return state, decision_fields(timestep._replace(first=start.first)), timestep.done

        attempt = without_side_effects(step, "NoopReset tries steps that it then takes back")
        # The last step is replayed for its observation, so that the scan renders nothing.
        replays = draws_repeat((key, state))

        def idle(carry: Any, index: jax.Array) -> tuple[Any, None]:
            old, state, taken = carry
            new, fields, done = attempt(state, index)
            going = (state if replays else fields, new, taken + 1)
            held = old, rekeyed(state, jax.random.fold_in(length_key, index)), taken
            return select(~done & (index < length) & (taken == index), going, held), None

        carry = state if replays else decision_fields(start), state, jnp.zeros((), jnp.int32)
        (kept, state, taken), _ = scan(idle, carry, jnp.arange(self.max_steps, dtype=jnp.int32))
        last = attempt(kept, jnp.maximum(taken - 1, 0))[1] if replays else kept
        fields = select(taken > 0, last, decision_fields(start))
        return (state, None), start._replace(final_observation=fields["observation"], **fields)
