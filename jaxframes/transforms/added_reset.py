"""Gives a pipe that has no reset the one that a tool needs."""

from jaxframes.core.env import ResetMode
from jaxframes.core.statistics import is_learning
from jaxframes.core.transform import Transform
from jaxframes.pipe.layer import AnyTransform, Layer
from jaxframes.pipe.on_observation import keeps_raw
from jaxframes.pipe.order import reset_place
from jaxframes.pipe.pipe import Pipe, with_transforms
from jaxframes.transforms.auto_reset import AutoReset


def with_reset(pipe: Pipe, mode: ResetMode = "same_step", *, same_draws: bool = False) -> Pipe:
    """The pipe with its own reset, or one that gives what an `AutoReset` at its end would.

    Live normalizers need the reset before them, and stacks are faster so. The random transforms
    after such normalizers then draw with other keys, which `same_draws` refuses.
    """
    if pipe.reset_mode:
        return pipe
    reset, place = AutoReset(mode=mode), reset_place(pipe.transforms)
    layer, later = Layer(pipe.layers[place], reset), []
    for entry in pipe.transforms[place:]:
        layer = Layer(layer, entry)
        later.append((entry, layer.effects))
    misfits = [
        x for x, effects in later if x.stage != "statistics" and not effects.is_same_after_a_reset
    ]
    random = [x for x, effects in later if effects.draws]
    if (misfits or random) and not any(is_learning(x) or keeps_raw(x) for x, _ in later):
        return pipe.pipe(reset)
    for entry in misfits + (random if same_draws else []):
        raise ValueError(
            f"env has no AutoReset, and one would stand before the normalisers, where {entry!r} "
            "would give other values. Move that before them, or add AutoReset yourself."
        )
    return before_reset(pipe, reset)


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
