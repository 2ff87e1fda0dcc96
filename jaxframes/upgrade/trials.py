"""Gives the trials and games of version 0.1.0 the entries and the state that they have gained."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

ENDS = "terminated", "truncated"


def with_trial_entries(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves by dotted path. Returns that were not kept are NaN, and those still to come are 0."""
    migrated = dict(leaves)
    for name in expected.keys() - leaves.keys():
        shape, dtype = np.shape(expected[name]), getattr(expected[name], "dtype", None)
        # The count was the whole state.
        if (own := re.fullmatch(r"(.*)\.(num_ended|returns)(\..*)?", name)) and own[1] in leaves:
            migrated.pop(own[1], None)
            count = np.asarray(leaves[own[1]])
            migrated[name] = count if own[2] == "num_ended" else _returns(count, shape, dtype)
        elif entry := re.fullmatch(
            r"(.*info\.)(episode_terminated|returns_by_episode)(\..*)?", name
        ):
            if f"{entry[1]}episode_done" not in leaves:
                continue
            if entry[2] == "returns_by_episode":
                migrated[name] = np.full(shape, np.nan, dtype)
            else:  # Only the trial's last episode left a record of how it ended.
                last = leaves.get(entry[1].removesuffix("info.") + "terminated", False)
                migrated[name] = np.asarray(leaves[f"{entry[1]}episode_done"]).astype(bool) & last
        elif (own := re.fullmatch(r"(.*)\.endings\..*", name)) and f"{own[1]}.truncated" in leaves:
            migrated[name] = np.zeros(shape, dtype)  # An `Opponent`'s, above a trial.
        elif name.endswith("info.final_player") and (player := name[:-12] + "player") in leaves:
            # Who saw a game's last observation was lost, if a reset replaced it.
            flags = (leaves.get(name.removesuffix("info.final_player") + x, True) for x in ENDS)
            migrated[name] = np.where(np.logical_or(*flags), -1, leaves[player]).astype(dtype)
    return migrated


def _returns(num_ended: np.ndarray, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    episodes = np.arange(shape[num_ended.ndim])
    has_begun = episodes <= num_ended[..., None]
    has_begun = has_begun.reshape(has_begun.shape + (1,) * (len(shape) - has_begun.ndim))
    return np.where(has_begun, np.nan, np.zeros(shape)).astype(dtype)
