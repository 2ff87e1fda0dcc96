"""Migrates an exported env's state, whose added reset has moved behind its frozen normalizers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from jaxframes.core.statistics import is_learning
from jaxframes.pipe.order import reset_place
from jaxframes.pipe.pipe import Pipe

PLACE = re.compile(r"(.*\btransforms\.)(\d+)(.*)")
RESET = ".ended"  # All that an added reset keeps, and only in next-step mode.


def with_reset_moved(
    leaves: dict[str, Any], expected: Mapping[str, Any], pipe: Pipe
) -> dict[str, Any]:
    """Leaves by dotted path. The transforms that the reset has passed stand one place earlier."""
    if pipe.reset_mode or is_learning(pipe) or reset_place(pipe.transforms) == len(pipe.transforms):
        return leaves
    present, moves = _places(expected), dict[tuple[str, tuple[bool, int]], int]()
    for owner, places in _places(leaves).items():
        pairs = list(zip(places, present[owner], strict=False))
        if all(old - new in (0, 1) or is_reset for (is_reset, old), (_, new) in pairs):
            moves |= {(owner, old): new for old, (_, new) in pairs}

    def moved(found: re.Match[str]) -> str:
        owner, place, rest = found.groups()
        return f"{owner}{moves.get((owner, (rest == RESET, int(place))), place)}{rest}"

    return {PLACE.sub(moved, name): leaf for name, leaf in leaves.items()}


def _places(names: Iterable[str]) -> dict[str, list[tuple[bool, int]]]:
    """For each pipe's state among them, the places of the transforms with leaves, a reset last."""
    places = defaultdict(set)
    for found in filter(None, map(PLACE.fullmatch, names)):
        places[found[1]].add((found[3] == RESET, int(found[2])))
    return defaultdict(list, {owner: sorted(own) for owner, own in places.items()})
