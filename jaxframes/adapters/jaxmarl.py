"""JaxMARL envs in."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxframes.adapters.base import Adapter, made_once, spec_of_space, true_spec
from jaxframes.base import checks
from jaxframes.base.optional import require
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Discrete
from jaxframes.core.timestep import TimeStep


def from_jaxmarl(name_or_env: Any, **kwargs: Any) -> Env:
    """Adapts a JaxMARL env, without its auto-reset. `kwargs` are for `jaxmarl.make`.

    Observations, actions, rewards and action masks are dicts by agent, and `env.agents` gives
    their order. The flags are the whole env's, and reaching `max_steps` is a truncation. Each
    agent's own flag is in `info["agent_done"]`. `action_mask` is None if the env has no masks.

    >>> jf.from_jaxmarl("MPE_simple_spread_v3").agents
    ('agent_0', 'agent_1', 'agent_2')
    """
    if isinstance(name_or_env, str):
        jaxmarl = require("jaxmarl", "jaxmarl")
        name = checks.env_name("JaxMARL", name_or_env, jaxmarl.registered_envs)
        return JaxMarlEnv(name, made_once(jaxmarl.make, name, **kwargs))
    checks.no_options(kwargs)
    # On the type, since wrappers forward step_env to the env inside and would be bypassed.
    if not hasattr(type(name_or_env), "step_env"):
        raise TypeError(
            f"name_or_env={name_or_env!r} is not a bare JaxMARL env. Pass a name or an unwrapped "
            "env, and use transforms for its wrappers, such as EpisodeStats for LogWrapper."
        )
    return JaxMarlEnv(type(name_or_env).__name__, name_or_env)


class JaxMarlEnv(Adapter):
    def __init__(self, name: str, backend: Any) -> None:
        self.agents = tuple(backend.agents)
        self.action_spec = {a: spec_of_space(backend.action_space(a)) for a in self.agents}
        super().__init__(name, backend)
        declared = {a: spec_of_space(backend.observation_space(a)) for a in self.agents}
        self.observation_spec = true_spec(declared, self._shapes["observation"])

    def _mask(self, state: PyTree) -> PyTree:
        if not all(isinstance(spec, Discrete) for spec in self.action_spec.values()):
            return None
        try:
            masks = self.backend.get_avail_actions(state)
        except NotImplementedError:
            return None
        return {agent: masks[agent] for agent in self.action_spec}

    def reset_backend(self, key: chex.PRNGKey, params: None) -> tuple[PyTree, PyTree, PyTree]:
        observation, state = self.backend.reset(key)
        return state, dict(observation), self._mask(state)

    def step_backend(
        self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: None
    ) -> tuple[PyTree, TimeStep]:
        observation, state, reward, dones, info = self.backend.step_env(key, state, action)
        done = jnp.asarray(dones["__all__"], bool).reshape(())
        terminated, truncated = self._ending(state, done)
        agent_done = {a: jnp.asarray(dones[a], bool).reshape(()) for a in self.action_spec}
        return state, TimeStep.transition(
            dict(observation),
            {agent: reward[agent] for agent in self.action_spec},
            terminated,
            truncated,
            action_mask=self._mask(state),
            info={**info, "agent_done": agent_done},
        )

    def _ending(self, state: PyTree, done: jax.Array) -> tuple[Any, Any]:
        """JaxMARL has one flag, so tell the time limit from the state."""
        world: Any = getattr(state, "state", state)  # SMAX with scripted enemies nests it.
        time = getattr(world, "step", getattr(world, "time", None))
        limit = getattr(self.backend, "max_steps", None)
        if time is None or limit is None:
            return done, False
        if not hasattr(world, "unit_alive"):
            return done & (time < limit), done & (time >= limit)
        # SMAX checks its limit before it counts the step, and can be won on that very step.
        allies, enemies = jnp.split(world.unit_alive, [self.backend.num_allies])
        return done & ~(allies.any() & enemies.any()), done & (time > limit)
