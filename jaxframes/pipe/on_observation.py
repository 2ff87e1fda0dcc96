"""Runs a stream that stands in a pipe on the observations."""

from typing import Any

import jax

from jaxframes.base.trees import PyTree, new_containers
from jaxframes.core.env import Env
from jaxframes.core.statistics import Pooled
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import RAW, RAW_FINAL, TimeStep, with_info
from jaxframes.core.transform import Key, StepTransform
from jaxframes.pipe.containers import on_pytrees
from jaxframes.pipe.per_agent import grouped_entries, on_agents


def keeps_raw(tree: PyTree) -> bool:
    """Whether a stream in `tree` asks for the observations from before it."""
    found = jax.tree.leaves(tree, is_leaf=lambda node: getattr(node, "keep_raw", False) is True)
    return any(isinstance(node, StreamTransform) for node in found)


def keeps_raw_rewards(entry: Any) -> bool:
    return isinstance(entry, Pooled) and not isinstance(entry, StreamTransform) and entry.keep_raw


class OnObservation(StepTransform):
    """What a bare stream transform in a pipe stands for."""

    def __init__(self, transform: StreamTransform) -> None:
        self.transform, self.stochastic = transform, transform.stochastic

    def stream(self, env: Env) -> StreamTransform:
        if env.agents is None:
            return on_pytrees(self.transform)
        return on_agents(self.transform, grouped_entries(env))[0]

    def observation_spec(self, env: Env) -> PyTree:
        return self.stream(env).output_spec(env.observation_spec)

    def attributes(self, env: Env) -> dict[str, Any]:
        return {"grouped_entries": on_agents(self.transform, grouped_entries(env))[1]}

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[PyTree, TimeStep]:
        state, y = self.stream(env).init(new_containers(timestep.observation), key=key)
        return state, self._showing(timestep, y, y)

    def on_timestep(
        self, env: Env, state: PyTree, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[PyTree, TimeStep]:
        stream, first = self.stream(env), timestep.first
        x, final_x = new_containers((timestep.observation, timestep.final_observation))
        if env.reset_mode == "same_step":
            state, y, final_y = stream.step_with_final(state, x, final_x, first, key)
        else:
            state, y = stream.step(state, x, first, key=key)
            final_y = y
        return state, self._showing(timestep, y, final_y)

    def _showing(self, timestep: TimeStep, y: PyTree, final_y: PyTree) -> TimeStep:
        if keeps_raw(self.transform) and RAW not in timestep.info:
            raw = {RAW: timestep.observation, RAW_FINAL: timestep.final_observation}
            timestep = with_info(timestep, **raw)
        return timestep._replace(observation=y, final_observation=final_y)
