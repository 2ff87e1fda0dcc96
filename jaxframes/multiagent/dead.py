"""Silences agents that have left the episode."""

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, get_entry, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.specs import widened_all
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Key, StepTransform
from jaxframes.multiagent.members import agents_of
from jaxframes.pipe.base_layer import start_shapes


class ZeroDeadAgents(StepTransform):
    """Zeroes an agent's observation from the step in which it dies, and its reward after that.

    An agent is dead from its `info["agent_done"]` to the episode's end. A flag that comes with
    a truncation is no death, so the last observation stays for bootstrapping.

    >>> env = jf.from_jaxmarl("SMAX").pipe(jf.ZeroDeadAgents(), jf.GroupAgents())
    """

    def check(self, env: Env) -> None:
        agents_of(env, self)
        get_entry(start_shapes(env)[1].info, ("agent_done",))

    def observation_spec(self, env: Env) -> PyTree:
        spec = env.observation_spec
        names = env.groups or agents_of(env, self)
        return {**spec, **{name: widened_all(spec[name], "zero", 0) for name in names}}

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[PyTree, TimeStep]:
        return zeros_like(get_entry(timestep.info, ("agent_done",))), timestep

    def on_timestep(
        self, env: Env, state: PyTree, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[PyTree, TimeStep]:
        was_dead = zero_where(~timestep.valid, state)
        dies = zero_where(timestep.truncated & ~timestep.terminated, timestep.info["agent_done"])
        dead = jax.tree.map(jnp.logical_or, was_dead, dies)
        still_dead = zero_where(timestep.first, dead)

        def zeroed(flags: dict[str, jax.Array], tree: PyTree) -> PyTree:
            if not isinstance(tree, dict):  # A team's one reward.
                return tree
            return {**tree, **{name: zero_where(flags[name], tree[name]) for name in flags}}

        return still_dead, timestep._replace(
            observation=zeroed(still_dead, timestep.observation),
            final_observation=zeroed(dead, timestep.final_observation),
            reward=zeroed(was_dead, timestep.reward),
        )
