"""Describes what gives a saved state its meaning, so that another pipe cannot restore it."""

import dataclasses
import enum
import inspect
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree, nodes
from jaxframes.data.trajectory import Trajectory
from jaxframes.multiagent.group import GroupAgents
from jaxframes.pipe.on_observation import keeps_raw, keeps_raw_rewards
from jaxframes.pipe.pipe import Pipe
from jaxframes.replay.store import ReplayState
from jaxframes.streams.window import Window
from jaxframes.transforms.auto_reset import AutoReset
from jaxframes.transforms.trial import Trial

Description = dict[str, Any]  # Integers and strings, by dotted path.
# A run may change its strategy. The other two are described by their effect.
LEFT_OUT: dict[str, Any] = {
    "strategy": (AutoReset, Trial),
    "keep_raw": Module,
    "group_map": GroupAgents,
}


def describe_run(pipe: Pipe, state: PyTree) -> Description:
    description = {"env": type(pipe.env.backend or pipe.env).__name__}
    description |= _settings("transforms", pipe.transforms)
    description |= _settings("groups", pipe.groups if pipe.transforms else None)
    description |= _settings("time_axis", [steps.time_axis for steps in nodes(state, Trajectory)])
    if nodes(state, ReplayState):  # It stores the values from before these transforms.
        raw = (i for i, x in enumerate(pipe.transforms) if keeps_raw(x) or keeps_raw_rewards(x))
        description |= _settings("transforms", {f"{i}.keep_raw": True for i in raw})
    return description


def require_same_run(saved: Description, present: Description) -> None:
    def listed(one: Description, other: Description) -> str:
        own = [f"{place}={value!r}" for place, value in one.items() if other.get(place) != value]
        return ", ".join(own[:6]) + (", ..." if own[6:] else "") or "nothing"

    if saved != present:
        raise ValueError(
            f"checkpoint is of another pipe. It has {listed(saved, present)} where this one has "
            f"{listed(present, saved)}. Build the pipe that saved it, and pass like= if more than "
            "its state was saved."
        )


def _settings(place: str, value: object) -> Iterator[tuple[str, Any]]:
    """The discrete values within `value`. Floats, arrays and functions may change in a run."""
    parts: Any = ()
    if isinstance(value, Module):
        yield place, type(value).__name__
        parts = _attributes(value).items()
    elif isinstance(value, type):
        yield place, value.__name__
    elif isinstance(value, enum.Enum | np.dtype):
        yield place, value.name
    elif isinstance(value, int | str | np.integer | np.bool_):
        yield place, value.item() if isinstance(value, np.generic) else value
    elif isinstance(value, bytes | Set):
        yield place, str(value if isinstance(value, bytes) else sorted(map(str, value)))
    elif isinstance(value, Mapping | tuple | list):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    elif dataclasses.is_dataclass(value):
        parts = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    for name, part in parts:
        yield from _settings(f"{place}.{name}", part)


def _attributes(module: Module) -> dict[str, Any]:
    """The arguments that it keeps, and whatever else a user's own class sets.

    Our other attributes follow from those, and may change between versions.
    """
    ours = [x for x in type(module).__mro__ if x.__module__.startswith("jaxframes.")]
    names = [*inspect.signature(type(module).__init__).parameters]
    if type(module) not in ours:
        names += [x for x in module.__getstate__() if not any(hasattr(base, x) for base in ours)]
    free = {"_layout", *module.leaf_fields}
    free |= {name for name, owner in LEFT_OUT.items() if isinstance(module, owner)}
    attributes = {name: getattr(module, name, None) for name in names if name not in free}
    if isinstance(module, Window):  # "zeros" is a number, and so may change.
        repeats = isinstance(module.padding, str) and module.padding == "repeat"
        attributes["padding"] = "repeat" if repeats else None
    return attributes
