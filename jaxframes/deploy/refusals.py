"""The layers with which a controller would not give the commands that training gave."""

from collections.abc import Hashable

from jaxframes.base.static import fingerprint
from jaxframes.base.trees import Path, by_path
from jaxframes.core.lasting import Lasting
from jaxframes.core.statistics import has_own_statistics, is_learning
from jaxframes.internals.queries import reduced
from jaxframes.pipe.effects import DECISION, SENT, Effects
from jaxframes.pipe.layer import AnyTransform, Layer


def check_reset(entry: AnyTransform, effects: Effects) -> None:
    """A layer that restarts episodes is left out, so it may do nothing else that matters."""
    if effects.layer.transform.keeps_observations:
        return
    if not _only_restarts(effects) or (effects.num_steps > 1 and entry.stage != "reset"):
        raise ValueError(
            f"env has {entry!r}, which restarts episodes and also changes observations or actions. "
            "Move that change into a transform of its own."
        )


def check_kept(
    entry: AnyTransform, effects: Effects, wanted: set[Path], left_out: list[Layer]
) -> None:
    """`left_out` are the layers above it that only start episodes."""
    if has_own_statistics(entry) or is_learning(effects.layer.transform):
        raise ValueError(
            f"env has the live normalizer {entry!r}, whose statistics would go on changing on the "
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
    if carries_over(effects, [*wanted, SENT]):
        raise ValueError(
            f"env has {entry!r}, which carries state from one episode into the next, but a "
            "controller forgets everything at a start. Keep that state out of observations and "
            "actions, or wrap it in SimOnly(...)."
        )
    if effects.layer.reset_mode and misses_starts(effects):
        raise ValueError(
            f"env has {entry!r} after AutoReset, where its init runs once, but a controller runs "
            "it at every start. Move it before AutoReset, or restart it where timestep.first."
        )
    shows_action = "action" in effects.needed_fields(wanted)
    starts_apart = bool(needs & {"own", "first"}) or shows_action or misses_starts(effects)
    keeps_start = "own" in needs and any(at[1] == "observation" for at in effects.init.reads("own"))
    for above in left_out:
        if above.transform.stage == "reset":
            continue
        its = above.effects
        joins = its.restarts and not (its.passes("terminated") and its.passes("truncated"))
        if (
            (joins and (starts_apart or effects.num_steps > 1))
            or (its.steps_at_start and starts_apart)
            or (its.changes_backend(its.init) and keeps_start)
        ):
            raise ValueError(
                f"env has {above.transform!r}, which restarts or runs {entry!r} where a robot "
                f"would not. Move it before {entry!r}, or wrap it in SimOnly(...)."
            )


def misses_starts(effects: Effects) -> bool:
    """Whether a layer shows or sends other values after a reset than it would after `init`."""
    return effects.leaks_into(DECISION) or effects.starts_apart


def carries_over(effects: Effects, places: list[Path]) -> bool:
    """Whether these results depend on what an earlier episode left, or on there being one."""
    if not isinstance(effects.layer.transform, Lasting):
        return False
    needed = {*places, *(at for at in effects.needs(places) if at[0] == "own")} - {SENT}

    def making(hook: str, place: Path) -> Hashable:
        return fingerprint(reduced(lambda x: by_path(effects.run(hook, x))[place], effects.given))

    return any(
        any(source[:2] == ("given", "own") for source in effects.init.reads(*at))
        or making("init", at) != making("restart", at)
        for at in [(*at, *rest) for at in needed for rest in effects.init.at(*at)]
    )


def _only_restarts(effects: Effects) -> bool:
    """Whether a layer sends the given action, and shows only observations of the env beneath."""
    sent, shown = effects.step.at(*SENT).items(), effects.step.at("observation").items()
    has_blanks = effects.layer.reset_mode == "next_step"  # Such a reset also chooses among blanks.
    return (
        all(("given", "action", *at) in flow.copies for at, flow in sent)
        and effects.init.copies(("observation",), ("start", "observation"))
        and all(("step", "observation", *at) in flow.copies for at, flow in shown)
        and (has_blanks or all(None not in flow.copies for _, flow in shown))
    )
