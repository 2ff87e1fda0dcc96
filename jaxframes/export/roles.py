"""Decides what becomes of each of a pipe's layers in a controller."""

import enum
from typing import Any

import jax

from jaxframes.base.tracing import same_leaves
from jaxframes.base.trees import PyTree, nodes
from jaxframes.core.layer import Layer, stand_in, start_shapes
from jaxframes.core.pipe import Pipe
from jaxframes.core.sim_only import is_sim_only, on_robot
from jaxframes.core.specs import shapes_of
from jaxframes.core.statistics import Pooled, is_learning
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform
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
    observations, actions = _changes(layer, real)
    if not (observations or actions):
        return Role.SIM_ONLY if any(_changes(layer, layer.transform)) else Role.PASSIVE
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


def _changes(layer: Layer, transform: Transform) -> tuple[bool, bool]:
    """Whether `transform`, in the place of `layer`, changes observations, and whether actions."""
    found = []

    def probe(state: PyTree, given: TimeStep, action: PyTree) -> None:
        sent: list[PyTree] = []
        env = stand_in(layer.inner, state, given, lambda _, action: sent.append(action))
        started, opening = transform.init(env, jax.random.key(0))
        _, shown = transform.step(env, jax.random.key(0), started, action)
        found.append(
            not same_leaves([opening.observation, shown.observation], [given.observation] * 2)
        )
        found.append(not same_leaves(sent, [action]))

    jax.eval_shape(probe, *start_shapes(layer.inner), shapes_of(layer.action_spec))
    return found[0], found[1]
