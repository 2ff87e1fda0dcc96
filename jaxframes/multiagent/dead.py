"""Silences agents that have left the episode."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.core.env import Env
from jaxframes.core.specs import widened_all
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform
from jaxframes.core.trees import PyTree, get_entry, zero_where, zeros_like
from jaxframes.multiagent.members import agents_of


class ZeroDeadAgents(Transform):
    """Zeroes an agent's observation from the step in which it dies, and its reward after that.

    An agent is dead from its `info["agent_done"]` to the episode's end. A flag that comes with
    a truncation is no death, so the last observation stays for bootstrapping.

    >>> env = jf.from_jaxmarl("SMAX").pipe(jf.ZeroDeadAgents(), jf.GroupAgents())
    """

    def check(self, env: Env) -> None:
        agents_of(env, self)
        jax.eval_shape(lambda: self.init(env, jax.random.key(0)))

    def observation_spec(self, env: Env) -> PyTree:
        spec = env.observation_spec
        names = env.groups or agents_of(env, self)
        return {**spec, **{name: widened_all(spec[name], "zero", 0) for name in names}}

    def init(self, env: Env, key: jax.Array) -> tuple[Any, TimeStep]:
        inner, timestep = env.init(key)
        return (inner, zeros_like(get_entry(timestep.info, ("agent_done",)))), timestep

    def step(self, env: Env, key: jax.Array, state: Any, action: PyTree) -> tuple[Any, TimeStep]:
        inner, timestep = env.step(key, state[0], action)
        was_dead = zero_where(~timestep.valid, state[1])
        dies = zero_where(timestep.truncated & ~timestep.terminated, timestep.info["agent_done"])
        dead = jax.tree.map(jnp.logical_or, was_dead, dies)
        still_dead = zero_where(timestep.first, dead)

        def zeroed(flags: dict[str, jax.Array], tree: PyTree) -> PyTree:
            if not isinstance(tree, dict):  # A team's one reward.
                return tree
            return {**tree, **{name: zero_where(flags[name], tree[name]) for name in flags}}

        return (inner, still_dead), timestep._replace(
            observation=zeroed(still_dead, timestep.observation),
            final_observation=zeroed(dead, timestep.final_observation),
            reward=zeroed(was_dead, timestep.reward),
        )
