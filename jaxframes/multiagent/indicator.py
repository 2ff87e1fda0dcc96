"""Tells a shared policy which agent it is."""

from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxframes.base import checks
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Box, Discrete, Spec, numpy_for, rearranged
from jaxframes.core.timestep import TimeStep, map_observations
from jaxframes.core.transform import EachTimestep, Key
from jaxframes.multiagent.group import default_group_map
from jaxframes.multiagent.members import agents_of, by_agent, map_agents


class AgentIndicator(EachTimestep):
    """Appends a one-hot of the agent to each array that it observes.

    A vector gains elements, and an image constant planes; a 2-D frame first gains a channel
    axis. A discrete scalar `x` becomes `x * count + index`, in int32 if its dtype is too narrow.

    Args:
        by: "agent", in the order of `env.agents`, or "type", as `default_group_map` names them.
        value: The hot value. By default the smallest upper bound of the agents' observations
            (255 for bytes), or 1 where that is infinite or not positive.
        channel_axis: -1 for images with channels last, 0 for channels first.

    >>> env = jf.from_jaxmarl("MPE_simple_spread_v3").pipe(jf.AgentIndicator())
    >>> env.init(key)[1].observation["agent_1"][-3:].tolist()
    [0.0, 1.0, 0.0]
    """

    leaf_fields = ("value",)

    def __init__(
        self,
        by: Literal["agent", "type"] = "agent",
        value: float | None = None,
        *,
        channel_axis: Literal[-1, 0] = -1,
    ) -> None:
        self.by = checks.choice("by", by, ("agent", "type"))
        self.value = None if value is None else checks.exact_number("value", value)
        checks.scalar("value", 0 if value is None else value)
        self.channel_axis = checks.choice("channel_axis", channel_axis, (-1, 0))

    def _indices(self, env: Env) -> tuple[dict[str, int], int]:
        agents = agents_of(env, self)
        kinds = [[a] for a in agents] if self.by == "agent" else default_group_map(agents).values()
        return {agent: i for i, members in enumerate(kinds) for agent in members}, len(kinds)

    def _upper_bounds(self, env: Env) -> dict[Any, Any]:
        """For each place in an agent's observation, the bounds of all agents there."""
        highs: dict[Any, list[Any]] = {}
        for spec in by_agent(env, env.observation_spec).values():
            for path, leaf in jax.tree.leaves_with_path(spec):
                highs.setdefault(path, []).append(_comparable(leaf.high.ravel()))
        return {path: numpy_for(parts).concatenate(parts) for path, parts in highs.items()}

    def _marked(self, env: Env, observation: PyTree) -> PyTree:
        """Works alike on values and on specs."""
        (indices, count), highs = self._indices(env), self._upper_bounds(env)
        specs = by_agent(env, env.observation_spec)

        def mark(agent: str, part: PyTree) -> PyTree:
            def mark_leaf(path: KeyPath, spec: Spec, x: Any) -> Any:
                if isinstance(spec, Discrete) and spec.shape == ():
                    joint = _joint(spec, count)
                    if isinstance(x, Spec):
                        return joint
                    return x.astype(joint.dtype) * count + indices[agent]
                value = _default_value(highs[path]) if self.value is None else self.value
                hot = checks.fill("value", value, spec.dtype)
                if not isinstance(x, Spec):
                    return self._append(
                        jnp, x, jnp.zeros(count, x.dtype).at[indices[agent]].set(hot)
                    )
                xp = numpy_for(value)
                added = Box(xp.minimum(value, 0), xp.maximum(value, 0), (count,), spec.dtype)
                return rearranged(self._append, spec, added)

            return jax.tree.map_with_path(mark_leaf, specs[agent], part)

        return map_agents(env, mark, observation)

    def _append(self, xp: ModuleType, x: Any, code: Any) -> Any:
        if x.ndim < 2:
            return xp.concatenate([x.reshape(-1), code])
        image = xp.expand_dims(x, self.channel_axis) if x.ndim == 2 else x
        image = xp.moveaxis(image, self.channel_axis, -1)
        planes = xp.broadcast_to(code, (*image.shape[:-1], len(code)))
        return xp.moveaxis(xp.concatenate([image, planes], -1), -1, self.channel_axis)

    def observation_spec(self, env: Env) -> PyTree:
        return self._marked(env, env.observation_spec)

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[None, TimeStep]:
        return None, map_observations(lambda x: self._marked(env, x), timestep)


def _comparable(bounds: Any) -> Any:
    """Bounds in a dtype that NumPy can sort. As a float, a 64-bit limit would not fit again."""
    return bounds if bounds.dtype in (np.int64, np.uint64) else bounds.astype(float)


def _joint(spec: Discrete, count: int) -> Discrete:
    """The spec of a category together with one of `count` agents."""
    if spec.n * count > 2**31 - 1:
        raise ValueError(
            f"AgentIndicator cannot join {spec} with {count} agents in 32 bits. Give it a Box."
        )
    fits = max(spec.n * count - 1, count) <= np.iinfo(spec.dtype).max
    return Discrete(spec.n * count, dtype=spec.dtype if fits else np.int32)


def _default_value(highs: Any) -> Any:
    xp, smallest = numpy_for(highs), highs.min()
    return xp.where(xp.isfinite(smallest) & (smallest > 0), smallest, 1)
