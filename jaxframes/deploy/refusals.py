"""The layers with which a controller would not give the commands that training gave."""

from jaxframes.base.trees import Path, nodes
from jaxframes.core.statistics import Pooled, is_learning
from jaxframes.pipe.effects import SENT, Effects
from jaxframes.pipe.layer import AnyTransform, Layer

SIM_ONLY = "Wrap it in SimOnly(...), so that it acts in the simulator alone."


def check_simulator(entry: AnyTransform, effects: Effects) -> None:
    if effects.changes_backend:
        raise ValueError(
            f"env has {entry!r}, which changes the simulator's state or parameters, as no "
            f"controller can. {SIM_ONLY}"
        )


def check_reset(entry: AnyTransform, effects: Effects) -> None:
    """A layer that restarts episodes is left out, so it may do nothing else that matters."""
    if effects.layer.transform.keeps_observations:
        return
    if not effects.only_restarts or (effects.num_steps > 1 and entry.stage != "reset"):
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
    needs = effects.needed_fields([*wanted, SENT])
    if "unknown" in needs:
        raise ValueError(
            f"env has {entry!r}, which passes values through a jax.Ref or the host, where a "
            "controller cannot follow them. Keep them in its state, or wrap it in SimOnly(...)."
        )
    if "key" in needs and effects.in_step:
        raise ValueError(
            f"env has {entry!r}, which is random. Wrap the random transform in SimOnly(...), so "
            "that it acts in the simulator alone."
        )
    if effects.carries_over([*wanted, SENT]):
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
    shows_action = "action" in effects.needed_fields(wanted)
    starts_apart = bool(needs & {"own", "first"}) or shows_action or effects.misses_starts
    keeps_start = "own" in needs and effects.remembers_first_observation
    for above in left_out:
        if above.transform.stage == "reset":
            continue
        its = above.effects
        joins = its.restarts and not (its.passes("terminated") and its.passes("truncated"))
        if (
            (joins and (starts_apart or effects.num_steps > 1))
            or (its.steps_at_start and starts_apart)
            or (its.changes_backend_at_start and keeps_start)
        ):
            raise ValueError(
                f"env has {above.transform!r}, which restarts or runs {entry!r} where a robot "
                f"would not. Move it before {entry!r}, or wrap it in SimOnly(...)."
            )
