"""Migrates a checkpoint of format 1, which version 0.1.0 wrote, to format 2.

Its header has `layers`: the env's class, then each transform's class and arguments. Later files add
`groups`, `keys`, `wide` numbers, the `settings` of users' transforms, and a `checksum`.
"""

import inspect
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.base import checks
from jaxframes.base.module import Module
from jaxframes.multiagent.group import default_group_map
from jaxframes.pipe.pipe import Pipe
from jaxframes.upgrade.exports import with_reset_moved
from jaxframes.upgrade.replay import with_indices, with_replay_states
from jaxframes.upgrade.rings import with_queues, with_row_numbers
from jaxframes.upgrade.sums import with_counts, with_limits, with_rounding, with_wide_filters
from jaxframes.upgrade.trials import with_trial_entries

Header = dict[str, Any]
Leaves = dict[str, Any]
Entries = Iterator[tuple[str, Any]]  # Of format 2's description. None stands for no entry.
ANY = "any"  # Format 1's word for a float, an array or a function.
UNRECORDED = "strategy", "keep_raw", "group_map"
FIRST_ATARI = ["FrameSkip", "Grayscale", "Resize", "FrameStack"]
RAW_TRANSFORMS = "the transforms with keep_raw=True, whose inputs replay stores,"
MIGRATIONS: Any = with_queues, with_trial_entries, with_wide_filters, with_limits, with_counts
MIGRATIONS += with_rounding, with_row_numbers, with_replay_states, with_indices


def verified(header: Header, leaves: Leaves) -> Leaves:
    """The leaves as they were saved. It raises if they fail the checksum, where there is one."""
    # Either entry marks a header with a checksum, in case the damage is to the other's name.
    if not {"checksum", "unchecked"} & header.keys():
        return leaves
    if not all(checks.is_at_hand(x) or name in header["unchecked"] for name, x in leaves.items()):
        return leaves
    if header["checksum"] == _checksum(header, leaves):
        return leaves
    # Python numbers were narrowed where they fit, and orbax widens them to suit a newer target.
    narrowed = {
        name: x if name in header["wide"] else x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        for name, x in leaves.items()
    }
    if header["checksum"] != _checksum(header, narrowed):
        raise ValueError("The checksum does not match.")
    return narrowed


def _checksum(header: Header, leaves: Leaves) -> str:
    total = zlib.crc32(json.dumps({k: x for k, x in header.items() if k != "checksum"}).encode())
    for name, leaf in sorted(leaves.items()):
        total = zlib.crc32(f"{name} {leaf.dtype.name} {leaf.shape}".encode(), total)
        if name not in header["unchecked"]:
            total = zlib.crc32(np.ascontiguousarray(leaf).view(np.uint8).data, total)
    return f"{total:08x}"


def migrate_leaves(leaves: Leaves, expected: Leaves, pipe: Pipe) -> Leaves:
    """Format 2's leaves, named and shaped as those `expected`. Any that already are stay."""
    leaves = with_reset_moved(leaves, expected, pipe)
    for migration in MIGRATIONS:
        leaves = migration(leaves, expected)
    return leaves


def migrate(
    header: Header, leaves: Leaves, pipe: Pipe, present: Header, expected: Leaves
) -> tuple[Header, Leaves]:
    """Format 2's header and leaves.

    Format 1 recorded fewer settings. Those that it lacks are taken from `pipe`, whose description
    is `present`, since nothing speaks against them.
    """
    env, *layers = header["layers"]
    description = present | {"env": env}
    description |= _arguments("transforms", _in_order_of(pipe, layers), pipe.transforms)
    description |= _groups(header, pipe, present)
    description |= _settings(header.get("settings", {}), pipe, present)
    leaves, keys = migrate_leaves(leaves, expected, pipe), header.get("keys", {})
    entries = {
        name: {"key": keys.get(name), "host": name in header.get("wide", ())} for name in leaves
    }
    described = {place: value for place, value in description.items() if value is not None}
    return {"format": 2, "pipe": described, "leaves": entries}, leaves


def _in_order_of(pipe: Pipe, layers: list[Any]) -> list[Any]:
    """The first `atari_preprocessing` turned frames gray after the skip, and resized them linearly.

    None of those has a state, so its files go on in the present one.
    """
    saved, present = [x["class"] for x in layers], [type(x).__name__ for x in pipe.transforms]
    for i in range(len(layers)):
        if saved != present and saved[i : i + 4] == FIRST_ATARI:
            skip, gray, resize = layers[i : i + 3]
            noops = [x | {"max_pool": 2} for x in layers[i - 1 : i] if x["class"] == "NoopReset"]
            preset = [gray, *noops, skip, resize | {"method": "area"}]
            return [*layers[: i - len(noops)], *preset, *layers[i + 3 :]]
    return layers


def _arguments(place: str, saved: Any, value: Any) -> Entries:
    """Where an entry of `layers` differs from the `value` that now stands at its place."""
    if isinstance(saved, dict):
        yield place, saved["class"]
        if type(value).__name__ == saved["class"]:
            for name, parameter in inspect.signature(type(value).__init__).parameters.items():
                now, default = getattr(value, name, None), parameter.default
                # One that was not saved was None, or has been gained since and had its default.
                is_implied = now is not None and isinstance(default, int | str | None)
                if (name in saved or is_implied) and name not in (*UNRECORDED, *value.leaf_fields):
                    yield from _arguments(f"{place}.{name}", saved.get(name, default), now)
    elif isinstance(saved, list) and isinstance(value, dict | tuple | list):
        then = _by_key(saved) if isinstance(value, dict) else dict(enumerate(saved))
        parts = value if isinstance(value, dict) else dict(enumerate(value))
        for key in then | parts:
            yield from _arguments(f"{place}.{key}", then.get(key), parts.get(key))
    elif not _may_stand_for(saved, value):
        yield place, "None" if saved is None else saved


def _by_key(pairs: list[Any]) -> dict[Any, Any]:
    return {tuple(key) if isinstance(key, list) else key: value for key, value in pairs}


def _may_stand_for(saved: Any, value: Any) -> bool:
    """Whether they are equal, or are numbers of which one is a float and so free to change."""
    saved, value = (0 if isinstance(x, str) and x == "zeros" else x for x in (saved, value))
    if isinstance(value, Module | dict | tuple | list) or isinstance(saved, list):
        return False
    if isinstance(value, int | str | None):
        return saved == value or (saved == ANY and not isinstance(value, str))
    return saved == ANY or not isinstance(saved, str)


def _groups(header: Header, pipe: Pipe, present: Header) -> Entries:
    grouping = [x for x in header["layers"][1:] if x["class"] == "GroupAgents"]
    if "groups" in header:
        groups = dict(header["groups"] or ())
    elif grouping:
        groups = dict(grouping[0].get("group_map", default_group_map(pipe.agents or ())))
    else:
        return
    yield from ((place, None) for place in present if place.startswith("groups."))
    for name, members in groups.items():
        for i, member in enumerate(members):
            now = present.get(place := f"groups.{name}.{i}")
            yield place, now if str(now) == str(member) else member


def _settings(settings: dict[str, Any], pipe: Pipe, present: Header) -> Entries:
    """Format 1 kept the static attributes of users' transforms as text."""
    for name, saved in settings.items():
        if name == RAW_TRANSFORMS:
            yield from ((place, None) for place in present if place.endswith(".keep_raw"))
            yield from ((f"transforms.{i}.keep_raw", True) for i in saved)
        elif name.startswith("time_axis"):
            yield f"time_axis.{name.split()[-1]}", saved
        elif name in present:
            if str(present[name]) != saved:
                yield name, None if saved == "None" else saved
        elif name.startswith("transforms.") and saved != "None" and _is_none(pipe, name):
            yield name, saved


def _is_none(value: Any, place: str) -> bool:
    for name in place.split("."):
        if isinstance(value, Mapping | tuple | list):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            value = {str(key): item for key, item in items}.get(name, ANY)
        else:
            value = getattr(value, name, ANY)
    return value is None
