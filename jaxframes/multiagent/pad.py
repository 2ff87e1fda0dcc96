"""Gives unlike agents one shape."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, zero_where
from jaxframes.core.env import Env
from jaxframes.core.specs import Box, Discrete, Spec, describe, discrete_like, rearranged
from jaxframes.core.timestep import TimeStep, map_observations, with_info
from jaxframes.core.transform import EachTimestep, Key
from jaxframes.multiagent.members import agents_of, by_agent, from_agents, map_agents
from jaxframes.transforms.auto_reset import FINAL_MASK


def _pad(xp: ModuleType, x: Any, shape: tuple[int, ...]) -> Any:
    widths = [(0, size - own) for size, own in zip(shape, x.shape, strict=True)]
    return xp.pad(x, widths) if widths else x


def _mask_shape(spec: Spec) -> tuple[int, ...]:
    return (*spec.shape, spec.max_n) if isinstance(spec, Discrete) else spec.shape


def _common(name: str, specs: dict[str, PyTree]) -> PyTree:
    """For each leaf, a spec of the largest shape and number of choices among the agents."""

    def kind(leaf: Spec) -> Any:
        return type(leaf), len(leaf.shape), leaf.dtype

    def largest(*leaves: Any) -> Spec:
        shape = tuple(map(max, zip(*(leaf.shape for leaf in leaves), strict=True)))
        if isinstance(leaves[0], Discrete):
            return discrete_like(leaves[0], max(leaf.max_n for leaf in leaves), shape)
        return Box(shape=shape, dtype=leaves[0].dtype)

    kinds = [jax.tree.map(kind, spec) for spec in specs.values()]
    if any(one != kinds[0] for one in kinds):
        raise ValueError(
            f"PadAgents cannot pad the {name} {describe(specs)}, which differ in more than size. "
            "Give them one structure, rank and dtype first, or give these agents their own groups."
        )
    return jax.tree.map(largest, *specs.values())


def _padded_spec(common: Spec, own: Spec) -> Spec:
    if isinstance(common, Discrete):
        return common
    return rearranged(lambda xp, bound: _pad(xp, bound, common.shape), own)


class PadAgents(EachTimestep):
    """Pads observations and actions to a common shape, so that unlike agents can share a policy.

    Observations gain zeros at the end of each axis. `action_mask` is false for padded choices
    and for padded elements of a continuous action. A padded element is dropped, and a padded
    choice runs as choice 0.

    Args:
        observation_mask: Make each agent's observation a dict of "observation" and "mask",
            which is true for its real elements.

    >>> env = jf.from_jaxmarl("MPE_simple_tag_v3").pipe(jf.PadAgents())
    >>> env.observation_spec["agent_0"].shape
    (16,)
    """

    def __init__(self, *, observation_mask: bool = False) -> None:
        self.observation_mask = checks.flag("observation_mask", observation_mask)

    def check(self, env: Env) -> None:
        agents_of(env, self)

    def _padded(self, env: Env, observation: PyTree) -> PyTree:
        """Works alike on values and on specs."""
        common = _common("observations", by_agent(env, env.observation_spec))

        def pad_leaf(spec: Spec, x: Any) -> Any:
            return _padded_spec(spec, x) if isinstance(x, Spec) else _pad(jnp, x, spec.shape)

        def mask_leaf(spec: Spec, x: Any) -> Any:
            if isinstance(x, Spec):
                return Box(shape=spec.shape, dtype=bool)
            return _pad(np, np.ones(x.shape, bool), spec.shape)

        def pad(_: str, part: PyTree) -> PyTree:
            padded = jax.tree.map(pad_leaf, common, part)
            if not self.observation_mask:
                return padded
            return {"observation": padded, "mask": jax.tree.map(mask_leaf, common, part)}

        return map_agents(env, pad, observation)

    def observation_spec(self, env: Env) -> PyTree:
        return self._padded(env, env.observation_spec)

    def action_spec(self, env: Env) -> PyTree:
        common = _common("actions", by_agent(env, env.action_spec))
        return map_agents(
            env, lambda _, own: jax.tree.map(_padded_spec, common, own), env.action_spec
        )

    def _padded_mask(self, env: Env, action_mask: PyTree) -> PyTree:
        specs = by_agent(env, env.action_spec)
        common = _common("actions", specs)
        every = jax.tree.map(lambda spec: jnp.ones(_mask_shape(spec), bool), specs)
        masks = every if action_mask is None else by_agent(env, action_mask)

        def pad_mask(spec: Spec, own: Spec, mask: jax.Array) -> jax.Array:
            if isinstance(own, Discrete) and np.ndim(own.n):
                mask = jnp.broadcast_to(mask, own.choices.shape) & own.choices
            return _pad(jnp, mask, _mask_shape(spec)[-mask.ndim :] if mask.ndim else ())

        masks = {a: jax.tree.map(pad_mask, common, specs[a], mask) for a, mask in masks.items()}
        return from_agents(env, masks)

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[None, TimeStep]:
        timestep = timestep._replace(action_mask=self._padded_mask(env, timestep.action_mask))
        if FINAL_MASK in timestep.info:
            final = zero_where(~timestep.valid, self._padded_mask(env, timestep.info[FINAL_MASK]))
            timestep = with_info(timestep, **{FINAL_MASK: final})
        return None, map_observations(lambda x: self._padded(env, x), timestep)

    def on_action(self, env: Env, state: None, action: PyTree, key: Key) -> tuple[None, PyTree]:
        def unpad(spec: Spec, x: jax.Array) -> jax.Array:
            x = x[tuple(map(slice, spec.shape))]
            return jnp.where(x <= spec.high, x, 0) if isinstance(spec, Discrete) else x

        specs = by_agent(env, env.action_spec)
        return None, map_agents(env, lambda a, x: jax.tree.map(unpad, specs[a], x), action)
