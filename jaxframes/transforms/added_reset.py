"""Gives a pipe that has no reset the one that a tool needs."""

from jaxframes.base.trees import Path
from jaxframes.core.env import ResetMode
from jaxframes.core.statistics import is_learning
from jaxframes.core.transform import Transform
from jaxframes.pipe.effects import DECISION, Effects
from jaxframes.pipe.layer import AnyTransform, Layer
from jaxframes.pipe.on_observation import keeps_raw
from jaxframes.pipe.order import reset_place
from jaxframes.pipe.pipe import Pipe, with_transforms
from jaxframes.transforms.auto_reset import AutoReset

OUTCOME: list[Path] = [("reward",), ("info",), ("terminated",), ("truncated",)]


def with_reset(pipe: Pipe, mode: ResetMode = "same_step") -> Pipe:
    """The pipe with its own reset, or one that gives what an `AutoReset` at its end would.

    Live normalizers need the reset before them, and stacks are faster so. The random transforms
    after such normalizers then draw with other keys.
    """
    if pipe.reset_mode:
        return pipe
    reset, place = AutoReset(mode=mode), reset_place(pipe.transforms)
    layer, later = Layer(pipe.layers[place], reset), []
    for entry in pipe.transforms[place:]:
        layer = Layer(layer, entry)
        later.append((entry, layer.effects))
    misfits = [x for x, its in later if x.stage != "statistics" and not is_same_after_a_reset(its)]
    results = [*DECISION, *OUTCOME, ("state",), ("step", "state")]
    draws = any("key" in its.needed_fields(results) for _, its in later)
    if (misfits or draws) and not any(is_learning(x) or keeps_raw(x) for x, _ in later):
        return with_transforms(pipe, (*pipe.transforms, reset))
    for entry in misfits:
        raise ValueError(
            f"env has no AutoReset, and one would stand before the normalizers, where {entry!r} "
            "would give other values. Move that before them, or add AutoReset yourself."
        )
    return before_reset(pipe, reset)


def is_same_after_a_reset(effects: Effects) -> bool:
    """Whether a layer gives the same values after a reset as before one, but for its draws."""
    if not (effects.in_step and effects.passes("terminated") and effects.passes("truncated")):
        return False
    leaks = effects.leaks_into(DECISION + OUTCOME) or effects.starts_apart
    return not (leaks or effects.forgets_final_observation)


def with_plain_reset(pipe: Pipe) -> Pipe:
    """The pipe, whose `AutoReset` neither cuts an episode short nor replays a start."""

    def plain(entry: AnyTransform) -> AnyTransform:
        if not isinstance(entry, AutoReset) or not (entry.stagger or entry.strategy == "cached"):
            return entry
        strategy = "auto" if entry.strategy == "cached" else entry.strategy
        return entry._replace(stagger=False, strategy=strategy)

    return with_transforms(pipe, list(map(plain, pipe.transforms)))


def before_reset(pipe: Pipe, transform: Transform) -> Pipe:
    place, own = reset_place(pipe.transforms), pipe.transforms
    return with_transforms(pipe, (*own[:place], transform, *own[place:]))
