"""Decides what becomes of each of a pipe's layers in a controller."""

import enum
from typing import Any

from jaxframes.base.tracing import same_leaves
from jaxframes.base.trees import nodes
from jaxframes.core.layer import Layer
from jaxframes.core.pipe import Pipe
from jaxframes.core.sim_only import is_sim_only, on_robot
from jaxframes.core.statistics import Pooled, is_learning
from jaxframes.core.transform import Transform
from jaxframes.data.untouched import Passage, inspect_passage
from jaxframes.transforms.lives import EpisodicLife
from jaxframes.transforms.rewrite import Rewrite


class Role(enum.Enum):
    """The values are what `print` shows."""

    KEPT = "kept"
    SENSOR = "the sensor: its output is the reading"
    SIM_ONLY = "left out: simulator only"
    RESET = "left out: resets only"
    # These two still run, and then nothing uses what they compute.
    PASSIVE = "left out: rewards, endings or logs only"
    BENEATH = "left out: beneath the sensor"


def roles_of(pipe: Pipe) -> list[Role]:
    roles: list[Role] = []
    for entry, layer in zip(pipe.transforms[::-1], pipe.layers[:0:-1], strict=True):
        roles.append(_role(entry, layer, beneath_sensor=Role.SENSOR in roles))
    return roles[::-1]


def _role(entry: Any, layer: Layer, beneath_sensor: bool) -> Role:
    if is_sim_only(entry):
        return Role.SIM_ONLY
    only_starts = getattr(type(entry), "step", None) is Transform.step
    if entry.stage == "reset" or only_starts or isinstance(entry, EpisodicLife):
        return Role.RESET
    real = on_robot(layer.transform)
    observations, actions = inspect_passage(layer, real, _changes)
    if not (observations or actions):
        in_training = inspect_passage(layer, layer.transform, _changes)
        return Role.SIM_ONLY if any(in_training) else Role.PASSIVE
    if beneath_sensor and not actions:
        return Role.BENEATH
    if isinstance(entry, Rewrite):
        return Role.SENSOR
    # Statistics that are not `Pooled` cannot be frozen at all.
    if is_learning(real) or (entry.stage == "statistics" and not nodes(entry, Pooled)):
        raise ValueError(
            f"env has the live normaliser {entry!r}, whose statistics would go on changing on the "
            "robot. Pass jf.freeze(env, jf.get_statistics(state))."
        )
    return Role.KEPT


def _changes(passage: Passage) -> tuple[bool, bool]:
    """Whether a transform changes observations, and whether actions."""
    given, opening, shown, action, sent = passage
    observations = [opening.observation, shown.observation]
    return not same_leaves(observations, [given.observation] * 2), not same_leaves(sent, [action])
