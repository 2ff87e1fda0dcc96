"""Silences agents that are out of the episode."""

import jax
import jax.numpy as jnp

from jaxframes.base.tracing import jit_is_off
from jaxframes.base.trees import PyTree, get_entry, select, zero_where
from jaxframes.core.env import Env
from jaxframes.core.specs import widened_all
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Key, StepTransform
from jaxframes.multiagent.members import agents_of
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.layer import layers_in
from jaxframes.transforms.trial import EPISODE_DONE, EPISODE_TERMINATED, episode_endings


def dead_agents(timestep: TimeStep, was_dead: PyTree) -> PyTree:
    """Those who are flagged as done. Envs flag every agent at a time limit, which is no death."""
    flags = jax.tree.map(lambda x: x.astype(bool), timestep.info["agent_done"])
    is_cut = timestep.truncated & ~timestep.terminated
    if endings := jax.tree.map(lambda x: x.astype(bool), episode_endings(timestep)):
        is_cut |= endings[EPISODE_DONE] & ~endings[EPISODE_TERMINATED]
    dead = select(is_cut, jax.tree.map(jnp.logical_and, flags, was_dead), flags)
    return zero_where(~timestep.valid, dead)


class ZeroDeadAgents(StepTransform):
    """Zeroes an agent's observation while it is dead, and its reward after the step of its death.

    An agent is dead while its `info["agent_done"]` is true, so it may come back. A flag that
    comes with a truncation is no death, so the last observation stays for bootstrapping.

    Raises:
        ValueError: When the pipe is built, if it cannot see where a joined episode starts.

    >>> env = jf.from_jaxmarl("SMAX").pipe(jf.ZeroDeadAgents(), jf.GroupAgents())
    """

    def check(self, env: Env) -> None:
        agents_of(env, self)
        get_entry(start_shapes(env)[1].info, ("agent_done",))
        is_seen = bool(episode_endings(start_shapes(env)[1]))
        for layer in [] if jit_is_off() else list(layers_in(env))[:-1]:
            if layer.effects.joins_episodes and not is_seen:
                raise ValueError(
                    f"{self!r} cannot see where {layer.transform!r} starts an episode, and would "
                    "zero its first observations. Put it before that transform."
                )
            is_seen &= layer.effects.num_substeps == 1 and not layer.effects.joins_episodes

    def observation_spec(self, env: Env) -> PyTree:
        spec = env.observation_spec
        names = env.groups or agents_of(env, self)
        return {**spec, **{name: widened_all(spec[name], "zero", 0) for name in names}}

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[PyTree, TimeStep]:
        return jax.tree.map(
            lambda x: jnp.zeros(x.shape, bool), timestep.info["agent_done"]
        ), timestep

    def on_timestep(
        self, env: Env, state: PyTree, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[PyTree, TimeStep]:
        dead = dead_agents(timestep, state)
        was_dead = jax.tree.map(jnp.logical_and, dead, state)
        # Within a trial, an ending shows the next episode's start as its final observation too.
        goes_on = episode_endings(timestep).get(EPISODE_DONE, False) & ~timestep.done
        dead = zero_where(goes_on, dead)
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
