"""Decides what becomes of each of a pipe's layers in a controller."""

import enum

from jaxframes.base.trees import Path
from jaxframes.deploy import refusals
from jaxframes.internals.paths import within
from jaxframes.pipe.effects import SENT, Effects
from jaxframes.pipe.layer import AnyTransform, Layer
from jaxframes.pipe.pipe import Pipe, each_layer
from jaxframes.pipe.sim_only import is_sim_only, on_robot, sim_only_parts
from jaxframes.transforms.levels import Levels
from jaxframes.transforms.lives import EpisodicLife
from jaxframes.transforms.noop import NoopReset
from jaxframes.transforms.rewrite import Rewrite
from jaxframes.transforms.start_from import StartFrom

# What one layer can take from another. On a robot no episode ends, so the flags never matter.
SEEN = ("observation", "action_mask", "reward", "info")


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
    left_out: list[Layer] = []
    for entry, layer in each_layer(pipe)[::-1]:
        is_flawed = bool(sim_only_parts(entry))
        effects = (Layer(layer.inner, on_robot(entry)) if is_flawed else layer).effects
        role = _role(entry, effects, wanted, beneath_sensor=Role.SENSOR in roles)
        if role is Role.RESET:
            # These act on the bare env, so the layers beneath them see an ordinary start.
            left_out += [] if isinstance(entry, Levels | StartFrom) else [layer]
        elif role is Role.SENSOR:
            wanted = {at for at in wanted if at[0] != "observation"} | {
                ("observation", *source)
                for at, source in passed_entries(effects).items()
                if any(within(("observation", *at), place) for place in wanted)
            }
        elif role is Role.KEPT:
            refusals.check_kept(entry, effects, wanted, left_out)
            needs = effects.needs([*wanted, SENT])
            wanted = {at for at in needs if at[0] in SEEN}
        roles.append(Role.SIM_ONLY if is_flawed and role is Role.PASSIVE else role)
    return roles[::-1]


def _role(entry: AnyTransform, effects: Effects, wanted: set[Path], beneath_sensor: bool) -> Role:
    if is_sim_only(entry):
        return Role.SIM_ONLY
    if entry.stage == "reset" or isinstance(entry, EpisodicLife | Levels) or effects.restarts:
        refusals.check_reset(entry, effects)
        return Role.RESET
    if _only_moves_the_start(entry, effects):
        return Role.RESET
    if effects.changes_backend(effects.init, effects.step):
        raise ValueError(
            f"env has {entry!r}, which changes the simulator's state or parameters, as no "
            "controller can. Wrap it in SimOnly(...), so that it acts in the simulator alone."
        )
    changed = {place[0] for place in wanted if not effects.always_passes(*place)}
    observes = not effects.always_passes("observation")
    if isinstance(entry, Rewrite) and observes and ("observation" in changed or not beneath_sensor):
        return Role.SENSOR
    if effects.in_step and effects.passes_action and not (changed or effects.edits_layers):
        return Role.BENEATH if beneath_sensor and observes else Role.PASSIVE
    return Role.KEPT


def _only_moves_the_start(entry: AnyTransform, effects: Effects) -> bool:
    shown = ("observation",)
    # NoopReset may pool its last frames, which no reading can show.
    picks = type(entry).init is NoopReset.init
    picks |= effects.init.copies(shown, ("start", *shown), ("step", *shown))
    runs_env = effects.steps_at_start or effects.init.calls["start"] != 1
    moves = effects.changes_backend(effects.init) or (picks and runs_env)
    steps = effects.num_steps == 1 and effects.passes_action and effects.passes("observation")
    return moves and steps and not effects.changes_backend(effects.step)


def passed_entries(effects: Effects) -> dict[Path, Path]:
    """For each entry of the observation that a layer only passes on, the one that it was given."""
    return {
        at: source[2:]
        for at, flow in effects.step.at("observation").items()
        for source in flow.copies
        if source and source[:2] == ("step", "observation") and len(flow.copies) == 1
    }
