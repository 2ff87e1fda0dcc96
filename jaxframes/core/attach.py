"""Turns what a pipe is given into layers, with streams attached to the observations."""

from typing import Any

import jax

from jaxframes.base import checks
from jaxframes.base.trees import PyTree
from jaxframes.core.agents import on_agents
from jaxframes.core.containers import on_pytrees
from jaxframes.core.env import Env
from jaxframes.core.layer import Layer, grouped_entries
from jaxframes.core.statistics import Pooled, with_sample_axes
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import RAW, RAW_FINAL, TimeStep, with_info
from jaxframes.core.transform import STAGES, Key, StepTransform, Transform

AnyTransform = Transform | StreamTransform


def attached(transform: AnyTransform, env: Env) -> Transform:
    """The transform of `env` that an entry of a pipe stands for."""
    if isinstance(transform, StreamTransform):
        return OnObservation(transform)
    if isinstance(transform, Pooled) and env.groups:
        return with_sample_axes(transform, grouped_entries(env))
    return transform


def check_order(transforms: tuple[AnyTransform, ...]) -> None:
    """Raises unless these are transforms, in an order that is right at episode boundaries."""
    for transform in transforms:
        if not isinstance(transform, AnyTransform):
            raise TypeError(
                f"transforms holds {transform!r}, which is not a transform. Pass instances, such "
                "as AutoReset(), and wrap a function in Map(fn)."
            )
    staged = [transform for transform in transforms if transform.stage is not None]
    ranks = [STAGES.index(checks.choice("stage", one.stage, STAGES)) for one in staged]
    if ranks.count(STAGES.index("reset")) > 1:
        raise ValueError(f"transforms={transforms!r} resets twice. Keep one AutoReset.")
    if ranks != sorted(ranks):
        ordered = iter(sorted(staged, key=lambda transform: STAGES.index(transform.stage)))
        fixed = [one if one.stage is None else next(ordered) for one in transforms]
        raise ValueError(
            f"transforms={transforms!r} is in the wrong order. Those that decide when the env "
            "steps come first, then AutoReset, then running statistics: use "
            f"pipe({', '.join(map(repr, fixed))})."
        )


def observation_stream(layer: Layer) -> StreamTransform | None:
    """The stream that a layer runs on observations, if it was made of one."""
    transform = layer.transform
    return transform.stream(layer.inner) if isinstance(transform, OnObservation) else None


def keeps_raw(tree: PyTree) -> bool:
    """Whether a stream in `tree` asks for the observations from before it."""
    found = jax.tree.leaves(tree, is_leaf=lambda node: getattr(node, "keep_raw", False) is True)
    return any(isinstance(node, StreamTransform) for node in found)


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
        return {
            "draws_each_episode": env.draws_each_episode or self.stochastic,
            "grouped_entries": on_agents(self.transform, grouped_entries(env))[1],
        }

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[PyTree, TimeStep]:
        state, y = self.stream(env).init(timestep.observation, key=key)
        return state, self._showing(timestep, y, y)

    def on_timestep(
        self, env: Env, state: PyTree, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[PyTree, TimeStep]:
        stream, x, first = self.stream(env), timestep.observation, timestep.first
        if env.reset_mode == "same_step":
            final_x = timestep.final_observation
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
