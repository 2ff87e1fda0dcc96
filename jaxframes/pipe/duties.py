"""Refuses a layer that would give wrong values where it stands, when the pipe is built."""

import itertools
from collections.abc import Iterator

import jax

from jaxframes.base.module import modules_in
from jaxframes.base.ownership import package_of
from jaxframes.base.trees import Path, by_path
from jaxframes.core.capabilities import OnImages
from jaxframes.core.specs import describe, shapes_of
from jaxframes.core.stream import Part
from jaxframes.core.timestep import FLAGS, RAW
from jaxframes.internals.paths import within
from jaxframes.pipe.effects import BOUNDARIES, DECISION, Effects
from jaxframes.pipe.layer import AnyTransform, Layer, layers_in

BEFORE_RESET = "or put it before AutoReset"
KEEP_THE_REST = "Return timestep._replace(...), which keeps the other fields"
RESTART = (
    f"To forget at each episode, restart it with jnp.where(timestep.first, ...), {BEFORE_RESET}. "
    "To last across episodes, subclass jf.Lasting and put it before AutoReset, or for running "
    "statistics subclass jf.Normalizer or jf.Pooled"
)
# What a same-step reset replaces.
REPLACED: dict[Path, str] = {
    ("step", "observation"): "timestep.observation",
    ("step", "action_mask"): "timestep.action_mask",
    ("step", "info", RAW): f"info[{RAW!r}]",
    ("step", "state"): "the env's new state",
}


class MissedDuty(ValueError, AssertionError):
    """A transform's own fault: a bad argument to `pipe`, and a failure of `check_transform`."""


def require_duties_done(entry: AnyTransform, layer: Layer) -> None:
    if all(package_of(type(x)) == "jaxframes" for x in modules_in(entry)):
        return  # Our own are known to do them, and tracing takes time.
    for fault, fix in itertools.chain(_faults(layer), _faults_after_reset(entry, layer)):
        raise MissedDuty(f"{entry!r} {fault}. {fix}.")


def _faults(layer: Layer) -> Iterator[tuple[str, str]]:
    """Each way in which a layer's starts and steps disagree, with its fix."""
    effects, declared = layer.effects, shapes_of(layer.observation_spec)
    shown, given = (shapes_of(x[1].observation) for x in (layer.start_shapes, layer.inner_shapes))
    if shown != declared and given == shapes_of(layer.inner.observation_spec):
        fault = f"starts with the observation {describe(shown)}, but declares {describe(declared)}"
        yield fault, "Return its spec from observation_spec(env), or a stream's output_spec"
    if _maps_only_steps(effects):
        yield "changes the observation of each step, but not the first", "Change it in start too"
    first, later = ({at[0] for at in run.at("info")} for run in (effects.init, effects.step))
    if entries := sorted(later - first, key=str):
        yield f"adds {entries} to info in steps alone", "Add zeros of the same shape in start"
    if entries := sorted(first - later, key=str):
        yield f"drops {entries} from info in steps alone", KEEP_THE_REST
    if effects.init.at("action_mask").keys() != effects.step.at("action_mask").keys():
        yield "gives other action masks at a start than in a step", KEEP_THE_REST


def _faults_after_reset(entry: AnyTransform, layer: Layer) -> Iterator[tuple[str, str]]:
    if not (mode := layer.inner.reset_mode):
        return
    effects, reads = layer.effects, layer.effects.step.reads
    for flag in ("first", "valid") if mode == "next_step" else ("first",):
        if ("step", flag) not in reads(flag):
            yield f"loses the {flag} flag that AutoReset set", f"{KEEP_THE_REST}, {BEFORE_RESET}"
    finals = [("final_observation", *at) for at in effects.step.at("final_observation")]
    # Statistics that take in both observations may reach a final one that is still its own.
    finals = [at for at in finals if all(x[1] != "final_observation" for x in reads(*at))]
    for at in [("reward",), ("terminated",), ("truncated",), *finals] * (mode == "same_step"):
        for name in (REPLACED[x] for x in REPLACED if any(within(y, x) for y in reads(*at))):
            fault = f"computes {at[0]} from {name}, which at an ending is the next episode's"
            yield fault, f"Read timestep.final_observation instead, {BEFORE_RESET}"
    if _decides_timing(effects):
        yield "steps, restarts or ends its env after the reset", "Put it before AutoReset"
    if mode == "same_step" and effects.forgets_final_observation:
        yield "changes observation but not final_observation", f"Change both, {BEFORE_RESET}"
    keeps_final_mask = "final_action_mask" in layer.inner_shapes[1].info
    keeps_final_mask &= effects.passes("info", "final_action_mask")
    if keeps_final_mask and not effects.passes("action_mask"):
        fault = "changes action_mask but not info['final_action_mask']"
        yield fault, f"Change both, {BEFORE_RESET}"
    leaks = effects.memory and effects.leaks_into([*DECISION, ("reward",)])
    # A count for `info` may go on, but a sum of rewards that never restarts is no episode's return.
    kept = effects.needed_fields(effects.memory)
    leaks = leaks or ("reward" in kept and not kept & BOUNDARIES)
    if entry.stage != "statistics" and (leaks or effects.starts_apart):
        yield "stands after AutoReset, where only its first episode would start properly", RESTART


def require_restart_fits(layer: Layer) -> None:
    """Raises unless a `Lasting` transform's `restart` gives the shapes that its `init` does."""
    run, given = layer.effects.run, layer.effects.given
    first, later = jax.eval_shape(lambda x: (run("init", x), run("restart", x)), given)
    for part in first:
        if jax.tree.flatten(first[part]) != jax.tree.flatten(later[part]):
            raise ValueError(
                f"{layer.transform!r} gives the {'state' if part == 'own' else part} "
                f"{describe(first[part])} from init, but {describe(later[part])} from restart. "
                "Return the same structure, shapes and dtypes from both."
            )


def _maps_only_steps(effects: Effects) -> bool:
    """Whether a layer maps each step's observation by itself, and shows the first as it is."""
    return effects.in_step and any(
        flow.copies == {None}
        and flow.reads == {("step", "observation", *at)}
        and effects.init.copies(("observation", *at), ("start", "observation", *at))
        for at, flow in effects.step.at("observation").items()
    )


def _decides_timing(effects: Effects) -> bool:
    """Whether a layer does what only one before the reset can. One that shows starts may end."""
    flags = effects.step.reads("terminated") | effects.step.reads("truncated")
    ends = effects.passes("first") and any(at[1] not in FLAGS for at in flags)
    return ends or effects.restarts or effects.num_substeps > 1 or effects.steps_at_start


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
        if within(part.path + at, stack.path) and axis % rank in [x % rank for x in stream.axes]:
            raise ValueError(
                f"{stream!r} would act along time, which {stack.stream!r} has put on axis {axis} "
                f"of {leaf.shape}. Put it before the stack, or pass it the image's axes."
            )
    return axis >= 0 or [*map(len, shapes[0])] == [*map(len, shapes[1])]
