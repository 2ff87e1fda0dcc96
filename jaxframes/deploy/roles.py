"""Decides what becomes of each of a pipe's layers in a controller."""

import enum

from jaxframes.base.trees import Path, nodes
from jaxframes.core.statistics import Pooled, is_learning
from jaxframes.core.timestep import FLAGS
from jaxframes.pipe.effects import Effects
from jaxframes.pipe.layer import AnyTransform, Layer
from jaxframes.pipe.pipe import Pipe, each_layer
from jaxframes.pipe.sim_only import is_sim_only, on_robot, sim_only_parts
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
    """Works inward from the policy, with the parts of a timestep that the layers above need."""
    roles: list[Role] = []
    wanted: set[Path] = {("observation",), ("action_mask",)}
    for entry, layer in each_layer(pipe)[::-1]:
        is_flawed = bool(sim_only_parts(entry))
        effects = (Layer(layer.inner, on_robot(entry)) if is_flawed else layer).effects
        role = _role(entry, effects, wanted, beneath_sensor=Role.SENSOR in roles)
        if role in (Role.KEPT, Role.SENSOR):
            needs = effects.needs([*wanted, ("step", "action")] if role is Role.KEPT else ())
            if ("key",) in needs and effects.in_step:
                raise ValueError(
                    f"env has {entry!r}, which is random. Wrap the random transform in "
                    "SimOnly(...), so that it acts in the simulator alone."
                )
            wanted = {at for at in needs if at[0] not in FLAGS}  # On a robot no episode ends.
        roles.append(Role.SIM_ONLY if is_flawed and role is Role.PASSIVE else role)
    return roles[::-1]


def _role(entry: AnyTransform, effects: Effects, wanted: set[Path], beneath_sensor: bool) -> Role:
    if is_sim_only(entry):
        return Role.SIM_ONLY
    if entry.stage == "reset" or isinstance(entry, EpisodicLife) or _only_sets_up(effects):
        return Role.RESET
    if effects.edits_backend(effects.init) or effects.edits_backend(effects.step):
        raise ValueError(
            f"env has {entry!r}, which changes the simulator's state or parameters, as no "
            "controller can. Wrap it in SimOnly(...)."
        )
    changed = {place[0] for place in wanted if not effects.passes(*place)}
    if isinstance(entry, Rewrite) and "observation" in changed:
        return Role.SENSOR
    if effects.in_step and effects.passes_action and not (changed or effects.edits_layers):
        is_hidden = beneath_sensor and not effects.passes("observation")
        return Role.BENEATH if is_hidden else Role.PASSIVE
    # Statistics that are not `Pooled` cannot be frozen at all.
    if is_learning(effects.layer.transform) or (
        entry.stage == "statistics" and not nodes(entry, Pooled)
    ):
        raise ValueError(
            f"env has the live normaliser {entry!r}, whose statistics would go on changing on the "
            "robot. Pass jf.freeze(env, jf.get_statistics(state))."
        )
    return Role.KEPT


def _only_sets_up(effects: Effects) -> bool:
    """Whether all that it does is to move the simulator to another start."""
    moves = effects.init.calls["step"] > 0 or effects.edits_backend(effects.init)
    shows = effects.step.copies(("observation",), ("step", "observation"))
    steps = effects.num_steps == 1 and effects.passes_action
    return moves and shows and steps and not effects.edits_backend(effects.step)
