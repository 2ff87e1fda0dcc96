"""The layers with which a controller would not give the commands that training gave."""

from jaxframes.base.trees import Path, nodes
from jaxframes.core.statistics import Pooled, is_learning
from jaxframes.pipe.effects import Effects
from jaxframes.pipe.layer import AnyTransform, Layer

SIM_ONLY = "Wrap it in SimOnly(...), so that it acts in the simulator alone."


def check_simulator(entry: AnyTransform, effects: Effects) -> None:
    if effects.edits_backend(effects.init) or effects.edits_backend(effects.step):
        raise ValueError(
            f"env has {entry!r}, which changes the simulator's state or parameters, as no "
            f"controller can. {SIM_ONLY}"
        )


def check_reset(entry: AnyTransform, effects: Effects) -> None:
    """A layer that restarts episodes is left out, so it may do nothing else that matters."""
    if effects.layer.transform.keeps_observations:
        return
    sent = effects.step.at("step", "action").items()
    acts = not all(("given", "action", *at) in flow.copies for at, flow in sent)
    shows = effects.init.copies(("observation",), ("start", "observation")) and all(
        ("step", "observation", *at) in flow.copies
        # A next-step reset also chooses among blanks.
        and (None not in flow.copies or effects.layer.reset_mode == "next_step")
        for at, flow in effects.step.at("observation").items()
    )
    if acts or not shows or (effects.num_steps > 1 and entry.stage != "reset"):
        raise ValueError(
            f"env has {entry!r}, which restarts episodes and also changes observations or actions. "
            "Move that change into a transform of its own."
        )


def check_kept(
    entry: AnyTransform, effects: Effects, wanted: set[Path], left_out: list[Layer]
) -> None:
    """`left_out` are the layers above it that only start episodes."""
    # Statistics that are not `Pooled` cannot be frozen at all.
    is_live = entry.stage == "statistics" and not nodes(entry, Pooled)
    if is_live or is_learning(effects.layer.transform):
        raise ValueError(
            f"env has the live normaliser {entry!r}, whose statistics would go on changing on the "
            "robot. Pass jf.freeze(env, jf.get_statistics(state))."
        )
    needs = {at[0] for at in effects.needs([*wanted, ("step", "action")])}
    if "key" in needs and effects.in_step:
        raise ValueError(
            f"env has {entry!r}, which is random. Wrap the random transform in SimOnly(...), so "
            "that it acts in the simulator alone."
        )
    if effects.carries_over([*wanted, ("step", "action")]):
        raise ValueError(
            f"env has {entry!r}, which carries state from one episode into the next, but a "
            "controller forgets everything at a start. Keep that state out of observations and "
            "actions, or wrap it in SimOnly(...)."
        )
    if effects.layer.reset_mode and effects.misses_starts:
        raise ValueError(
            f"env has {entry!r} after AutoReset, where its init runs once, but a controller runs "
            "it at every start. Move it before AutoReset, or restart it where timestep.first."
        )
    shows_action = any(at[0] == "action" for at in effects.needs(wanted))
    starts_apart = bool(needs & {"own", "first"}) or shows_action or effects.misses_starts
    keeps_start = "own" in needs and any(at[1] == "observation" for at in effects.init.reads("own"))
    for above in left_out:
        if above.transform.stage == "reset":
            continue
        its = above.effects
        joins = its.restarts and not (its.passes("terminated") and its.passes("truncated"))
        if (
            (joins and (starts_apart or effects.num_steps > 1))
            or (its.init.calls["step"] and starts_apart)
            or (its.edits_backend(its.init) and keeps_start)
        ):
            raise ValueError(
                f"env has {above.transform!r}, which restarts or runs {entry!r} where a robot "
                f"would not. Move it before {entry!r}, or wrap it in SimOnly(...)."
            )
