"""Refuses a layer that would give wrong values where it stands, when the pipe is built."""

from typing import NoReturn

import jax

from jaxframes.base.dataflow import within
from jaxframes.base.module import modules_in
from jaxframes.base.trees import Path, by_path
from jaxframes.core.capabilities import OnImages
from jaxframes.core.specs import describe, shapes_of
from jaxframes.core.stream import Part
from jaxframes.core.transform import StepTransform
from jaxframes.pipe.layer import AnyTransform, Layer, layers_in

BEFORE_RESET = "or put it before AutoReset"


class MissedDuty(ValueError):
    """A transform's own fault, which `check_transform` reports as such."""


def _is_ours(entry: AnyTransform) -> bool:
    """The library's own transforms are known to do their duties, and tracing takes time."""
    return all(type(x).__module__.startswith("jaxframes.") for x in modules_in(entry))


def with_restarts(entry: AnyTransform, layer: Layer) -> AnyTransform:
    """`entry`, made to start anew at each reset beneath it, if it would show an old episode.

    State that reaches the reward may be meant to last, as an exploration bonus is, and is refused.
    """
    is_plain = isinstance(entry, StepTransform) and type(entry).step is StepTransform.step
    if not (is_plain and layer.inner.reset_mode) or entry.stage:
        return entry
    if type(entry).__module__.startswith("jaxframes."):  # A user's stream in it must mend itself.
        return entry
    effects = layer.effects
    needs_restarts = effects.carries_on_after_a_reset and "own" not in effects.needed_fields(
        [("reward",)]
    )
    return entry._replace(_is_restarted=True) if needs_restarts else entry


def require_duties_done(entry: AnyTransform, layer: Layer) -> None:
    if _is_ours(entry):
        return

    def refuse(fault: str, fix: str) -> NoReturn:
        raise MissedDuty(f"{entry!r} {fault}. {fix}.")

    effects, declared = layer.effects, shapes_of(layer.observation_spec)
    shown, given = (shapes_of(x[1].observation) for x in (layer.start_shapes, layer.inner_shapes))
    if shown != declared and given == shapes_of(layer.inner.observation_spec):
        fault = f"starts with the observation {describe(shown)}, but declares {describe(declared)}"
        refuse(fault, "Return its spec from observation_spec(env), or a stream's output_spec")
    if effects.changes_observation_only_in_steps:
        refuse("changes the observation of each step, but not the first", "Change it in start too")
    if entries := effects.entries_missing_at_start:
        refuse(f"adds {entries} to info in steps alone", "Add zeros of the same shape in start")
    if not layer.inner.reset_mode:
        return
    if effects.decides_timing:
        refuse("steps, restarts or ends its env after the reset", "Put it before AutoReset")
    if layer.reset_mode == "same_step" and effects.forgets_final_observation:
        refuse("changes observation but not final_observation", f"Change both, {BEFORE_RESET}")
    if effects.forgets_final_mask:
        fault = "changes action_mask but not info['final_action_mask']"
        refuse(fault, f"Change both, {BEFORE_RESET}")
    if entry.stage != "statistics" and effects.carries_on_after_a_reset:
        refuse(
            "stands after AutoReset, where only its first episode would start properly",
            f"Restart it with jnp.where(first, ...), {BEFORE_RESET}. For state that is to outlast "
            "episodes, make it Lasting",
        )


def require_image_axes(entry: AnyTransform, layer: Layer) -> None:
    """Raises for an image operation along the axis on which a stack has laid out time."""
    if not layer.stream or not any(isinstance(x, OnImages) for x in modules_in(entry)):
        return
    stacks: dict[Path, Part] = {}
    for one in reversed(list(layers_in(layer))):
        if not (stream := one.stream):
            continue
        for part in stream.storage_parts(one.start_shapes[0][1], one.inner.observation_spec):
            for at in [x for x in stacks if within(x, part.path) or within(part.path, x)]:
                if not _keeps_time_axis(part, stacks[at]):
                    del stacks[at]
            if part.time_axis is not None:
                stacks[part.path] = part


def _keeps_time_axis(part: Part, stack: Part) -> bool:
    stream, axis = part.stream, stack.time_axis
    if stream is None or part.spec is None or axis is None:
        return stream is not None and part.ring is None
    shapes = [
        [x.shape for x in jax.tree.leaves(y)] for y in (part.spec, stream.output_spec(part.spec))
    ]
    if not isinstance(stream, OnImages):
        return shapes[0] == shapes[1]
    for at, leaf in by_path(part.spec).items():
        rank = len(leaf.shape)
        if within(part.path + at, stack.path) and axis % rank in [
            x % rank for x in stream.image_axes
        ]:
            raise ValueError(
                f"{stream!r} would act along time, which {stack.stream!r} has put on axis {axis} "
                f"of {leaf.shape}. Put it before the stack, or pass it the image's axes."
            )
    return axis >= 0 or [*map(len, shapes[0])] == [*map(len, shapes[1])]
