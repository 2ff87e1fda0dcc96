"""Random starts for deterministic games."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.core import checks
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep, decision
from jaxframes.core.transform import Transform
from jaxframes.core.trees import PyTree, select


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

    def _idle_action(self, env: Env) -> PyTree:
        if self.action is None:
            return neutral(env.action_spec)
        return checks.fill_like("action", self.action, env.action_spec)

    def init(self, env: Env, key: jax.Array) -> tuple[Any, TimeStep]:
        start_key, length_key, steps_key = jax.random.split(key, 3)
        length = jax.random.randint(length_key, (), 1, self.max_steps + 1, jnp.int32)
        state, start = env.init(start_key)
        action = self._idle_action(env)

        def attempt(state: PyTree, index: jax.Array) -> tuple[PyTree, TimeStep]:
            return env.step(jax.random.fold_in(steps_key, index), state, action)

        def idle(carry: Any, _: None) -> tuple[Any, None]:
            _, state, index = carry
            new, timestep = attempt(state, index)
            return select(~timestep.done & (index < length), (state, new, index + 1), carry), None

        carry = state, state, jnp.zeros((), jnp.int32)
        (before, state, taken), _ = jax.lax.scan(idle, carry, length=self.max_steps)
        # Replayed for its observation, so that the scan renders nothing.
        last = attempt(before, jnp.maximum(taken - 1, 0))[1]._replace(first=start.first)
        fields = select(taken > 0, decision(last), decision(start))
        return (state, None), start._replace(final_observation=fields["observation"], **fields)
