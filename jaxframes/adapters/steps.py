"""Offline datasets in, as flat arrays with one row for each step."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.adapters.recorded_arrays import MASKS, read, read_infos, read_steps
from jaxframes.adapters.recorded_rows import Episodes, LastRow, Run, recording
from jaxframes.base.stored import converted
from jaxframes.base.trees import PyTree, leaf_name
from jaxframes.core.env import Env


def from_steps(
    observations: PyTree,
    actions: PyTree,
    *,
    rewards: PyTree = None,
    terminations: Any = None,
    truncations: Any = None,
    episode_index: Any = None,
    next_observations: PyTree = None,
    infos: Mapping[str, Any] | None = None,
    observation_spec: PyTree = None,
    action_spec: PyTree = None,
    last_row: LastRow = None,
) -> Env:
    """An env made of an offline dataset's flat arrays, as D4RL, OGBench and LeRobot keep them.

    It is `from_episodes` for arrays with one row for each step. Flags or `episode_index` mark the
    episodes. Without `next_observations`, they have no final observations. The arrays are copied.

    Args:
        observations: What each step was taken from.
        actions: Each step's action.
        rewards: By default 0.
        terminations: Whether the step ended its episode for good.
        truncations: Whether the episode was cut short there. Rows after the last flag are an
            episode that is still open.
        episode_index: A label for each row's episode. An ending with no flag is a truncation.
        next_observations: Each step's successor.
        infos: Numeric entries reach each step's `info`. "action_mask" is the mask of each row's
            observation, and "final_action_mask" that of its `next_observations`.
        observation_spec: As for `from_episodes`.
        action_spec: Likewise.
        last_row: Likewise.

    Returns:
        A single env, for `play_back`, `Replay.fill` and `Controller`.

    Raises:
        ValueError: If nothing marks the episodes, or the arrays do not fit one another. The
            message names the array and the row.

    >>> recorded = jf.from_steps([1.0, 2.0, 3.0, 7.0, 8.0], [0] * 5, episode_index=[0, 0, 0, 1, 1])
    >>> jf.play_back(recorded)[1].next_observation.tolist()
    [2.0, 3.0, 8.0]
    """
    if terminations is None and truncations is None and episode_index is None:
        raise ValueError(
            "Nothing marks where episodes end. Pass terminations, truncations or episode_index."
        )
    seen = read("observations", observations, observation_spec, copy=False)
    successors = read("next_observations", next_observations, observation_spec, copy=False)
    flags = {"terminations": terminations, "truncations": truncations}
    given = {"actions": actions, "rewards": rewards} | flags
    steps = read_steps("", given, action_spec, copy=False)
    entries = read_infos("infos", infos, copy=False)
    labels = None if episode_index is None else converted(episode_index)
    others = {"next_observations": successors, "infos": entries, "episode_index": labels}
    _require_same_rows(seen, steps | others)
    lasts = _last_rows({name: steps[name] for name in flags}, labels)
    counts = np.diff(lasts, prepend=-1)

    def with_finals(values: PyTree, successors: PyTree) -> Run:
        if values is None or successors is None:
            return Run(values, counts)
        pairs = values, successors
        return Run(jax.tree.map(lambda x, y: _inserted(x, y, lasts), *pairs), counts + 1)

    if successors is not None:
        _require_successors(seen, successors, lasts)
    masks = [entries.pop(name, None) for name in MASKS]
    episodes = Episodes(
        with_finals(seen, successors),
        Run(tuple(steps.values()), counts),
        with_finals(*masks),
        Run(entries, counts),
        infos_have_starts=False,
        last_is_open=episode_index is None,
    )
    return recording(episodes, observation_spec, action_spec, last_row)


def _inserted(values: np.ndarray, successors: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    wide = values.astype(np.result_type(values, successors), copy=False)
    return np.insert(wide, lasts + 1, successors[lasts], axis=0)


def _require_same_rows(seen: PyTree, others: dict[str, PyTree]) -> None:
    size = len(next(iter(jax.tree.leaves(seen)), ()))
    for name, tree in ({"observations": seen} | others).items():
        for path, x in jax.tree.leaves_with_path(tree):
            if (length := len(x) if x.ndim else 0) != size:
                raise ValueError(
                    f"{leaf_name(name, path)} has {length} rows, but observations has {size}, so "
                    f"one of them lacks row {min(length, size)}. Give each array one row for "
                    "each step."
                )


def _last_rows(flags: dict[str, np.ndarray], labels: np.ndarray | None) -> np.ndarray:
    if labels is None:
        return np.flatnonzero(np.append(np.logical_or(*flags.values())[:-1], True))
    if labels.size != len(labels):
        raise ValueError(f"episode_index has shape {labels.shape}. Give one label for each step.")
    labels = labels.ravel()
    if (is_nan := (labels != labels) | (labels == np.array(None))).any():
        raise ValueError(f"episode_index is NaN in row {is_nan.argmax()}. Label every row.")
    is_last = np.append(labels[1:] != labels[:-1], True)
    firsts = np.flatnonzero(np.roll(is_last, 1))
    if len(again := np.delete(firsts, np.unique(labels[firsts], return_index=True)[1])):
        raise ValueError(
            f"episode_index comes back to episode {labels[again[0]]} in row {again[0]}. Sort the "
            "rows by episode and then by time."
        )
    for name, flag in flags.items():
        if (is_early := flag & ~is_last).any():
            raise ValueError(
                f"{name} ends an episode in row {is_early.argmax()}, but episode_index goes on. "
                "Clear the flags that only mark a success, or leave episode_index out."
            )
    return np.flatnonzero(is_last)


def _require_successors(seen: PyTree, successors: PyTree, lasts: np.ndarray) -> None:
    """A gap that no flag marks would let stacks and returns run across it."""
    if jax.tree.map(np.shape, seen) != jax.tree.map(np.shape, successors):
        raise ValueError(
            f"next_observations has the shapes {jax.tree.map(np.shape, successors)}. Give it those "
            f"of observations, {jax.tree.map(np.shape, seen)}."
        )
    for (path, x), y in zip(
        jax.tree.leaves_with_path(seen), jax.tree.leaves(successors), strict=True
    ):
        differs = (x[1:] != y[:-1]).any(axis=tuple(range(1, x.ndim)))
        differs[lasts[:-1]] = False
        rows = np.flatnonzero(differs)
        is_near = np.isclose(x[rows + 1], y[rows], 1e-5, 1e-7, equal_nan=True)
        if len(rows := rows[~is_near.all(axis=tuple(range(1, x.ndim)))]):
            raise ValueError(
                f"{leaf_name('next_observations', path)} in row {rows[0]} is not the next row's "
                "observation, but no episode ends there. Mark that row in truncations."
            )
