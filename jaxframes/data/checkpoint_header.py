"""Describes a pipe in a checkpoint's header, and tells whether a pipe fits such a description."""

import dataclasses
import enum
import inspect
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree, by_path, nodes
from jaxframes.data.trajectory import Trajectory
from jaxframes.multiagent.group import GroupAgents, default_group_map
from jaxframes.pipe.on_observation import keeps_raw, keeps_raw_rewards
from jaxframes.pipe.pipe import Pipe
from jaxframes.transforms.auto_reset import AutoReset

# In our own transforms a run may change the first two. Groups are compared apart.
UNCOMPARED = ("strategy", "keep_raw", "group_map")
ANY = "any"  # A float, an array or a function.


def describe_pipe(pipe: Pipe) -> dict[str, Any]:
    return {
        "layers": [type(pipe.env.backend or pipe.env).__name__, *map(_setting, pipe.transforms)],
        "groups": _groups(pipe.groups if pipe.transforms else None),
    }


def fits(header: dict[str, Any], pipe: Pipe) -> bool:
    present = describe_pipe(pipe)
    saved_groups = header["groups"] if "groups" in header else _implied_groups(header, pipe)
    return (
        header["layers"][0] == present["layers"][0]
        and any(_agrees(way, pipe.transforms) for way in _readings(header["layers"][1:]))
        and saved_groups in (present["groups"], ANY)
    )


def settings_of(pipe: Pipe, state: PyTree) -> dict[str, Any]:
    """What gives a state its meaning beyond `describe_pipe`, by place."""
    settings = dict(_settings("transforms", pipe.transforms))
    for i, steps in enumerate(nodes(state, Trajectory)):
        settings[f"time_axis of trajectory {i}"] = steps.time_axis
    if any(path[-2:] == ("slots", "unbroken") for path in by_path(state)):  # It holds a replay.
        raw = [i for i, x in enumerate(pipe.transforms) if keeps_raw(x) or keeps_raw_rewards(x)]
        settings["the transforms with keep_raw=True, whose inputs replay stores,"] = raw
    return settings


def require_same_settings(saved: dict[str, Any], pipe: Pipe, like: PyTree) -> None:
    for name, value in settings_of(pipe, like).items():
        if saved.get(name, value) != value:
            raise ValueError(
                f"checkpoint is of another pipe. It has {name} as {saved[name]!r}, but here that "
                f"is {value!r}. Build the pipe that saved it."
            )


def _settings(place: str, value: object, is_own: bool = False) -> Iterator[tuple[str, Any]]:
    """The static values in a user's own transforms. Floats, arrays and functions may change."""
    parts: Any = ()
    if isinstance(value, Module):
        is_own = not type(value).__module__.startswith("jaxframes.")
        free = {"_layout", "keep_raw", *value.leaf_fields}
        free |= {"strategy"} if isinstance(value, AutoReset) else set()
        free |= {"group_map"} if isinstance(value, GroupAgents) else set()
        parts = [(name, x) for name, x in value.__getstate__().items() if name not in free]
    elif is_own and isinstance(value, enum.Enum | type | np.dtype):
        yield place, value.__name__ if isinstance(value, type) else value.name
    elif isinstance(value, Mapping | tuple | list):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        if is_own and not isinstance(value, Mapping):
            yield f"the length of {place}", len(value)
    elif dataclasses.is_dataclass(value):
        parts = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif is_own and isinstance(value, int | str | bytes | np.integer | np.bool_ | Set | None):
        yield place, str(sorted(map(str, value)) if isinstance(value, Set) else value)
    for name, part in parts:
        yield from _settings(f"{place}.{name}", part, is_own)


def _readings(layers: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """The saved transforms, and each way in which today's code would have listed them."""
    yield layers
    # `atari_preprocessing` once turned frames gray after the skip, and resized them linearly.
    # None of these has a state, so only the header differs.
    names = [layer["class"] for layer in layers]
    for i in range(len(layers)):
        if names[i : i + 4] == ["FrameSkip", "Grayscale", "Resize", "FrameStack"]:
            skip, gray, resize = layers[i : i + 3]
            start = i - (i > 0 and names[i - 1] == "NoopReset")
            preset = [gray, *layers[start:i], skip, resize | {"method": "area"}]
            yield [*layers[:start], *preset, *layers[i + 3 :]]


def _groups(groups: Any) -> list[Any] | None:
    return groups and sorted([str(name), list(map(str, agents))] for name, agents in groups.items())


def _implied_groups(header: dict[str, Any], pipe: Pipe) -> Any:
    """The groups of a header that does not list them."""
    for layer in header["layers"][1:]:
        if layer["class"] == "GroupAgents":
            return _groups(dict(layer.get("group_map", default_group_map(pipe.agents or ()))))
    return ANY


def _arguments(module: Module) -> list[inspect.Parameter]:
    """The arguments that the module keeps, and that may decide its structure."""
    return [
        parameter
        for name, parameter in inspect.signature(type(module).__init__).parameters.items()
        if hasattr(module, name) and name not in (*UNCOMPARED, *module.leaf_fields)
    ]


def _setting(value: object) -> Any:
    """A value as JSON. For a transform, that is its class and its arguments that are not None."""
    if isinstance(value, tuple | list | dict):
        return list(map(_setting, value.items() if isinstance(value, dict) else value))
    if not isinstance(value, Module):
        return value if isinstance(value, int | str | None) else ANY
    settings = {one.name: _setting(getattr(value, one.name)) for one in _arguments(value)}
    return {"class": type(value).__name__} | {k: v for k, v in settings.items() if v is not None}


def _agrees(saved: Any, value: object) -> bool:
    if isinstance(value, Module) and isinstance(saved, dict):
        # An argument that was not saved was None, or the transform has gained it since.
        return saved["class"] == type(value).__name__ and all(
            _agrees(saved.get(one.name), getattr(value, one.name))
            for one in _arguments(value)
            if one.name in saved or one.default is None
        )
    if isinstance(value, tuple | list | dict) and isinstance(saved, list):
        items = list(value.items() if isinstance(value, dict) else value)
        return len(saved) == len(items) and all(map(_agrees, saved, items))
    one, other = (0 if x == "zeros" else x for x in (saved, _setting(value)))
    numbers = [x for x in (one, other) if x == ANY or isinstance(x, int | None)]
    return bool(one == other) or (len(numbers) == 2 and ANY in numbers)
