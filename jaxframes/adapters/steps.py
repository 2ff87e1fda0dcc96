"""Offline datasets in, as flat arrays with one row for each step."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.adapters.recorded_arrays import MASKS, read, read_flags, read_infos
from jaxframes.adapters.recorded_rows import Episodes, Run, recording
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
) -> Env:
    """An env made of an offline dataset's flat arrays, as D4RL, OGBench and LeRobot keep them.

    It is `from_episodes` for arrays with one row for each step. Flags or `episode_index` mark the
    episodes. Without `next_observations`, a terminated episode's last successor repeats the frame,
    and in any other the last row serves as the final observation. The arrays are copied.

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
    given = {"observations": observations, "actions": actions, "rewards": rewards}
    given |= {"next_observations": next_observations}
    fields = {name: read(name, x, copy=False) for name, x in given.items() if x is not None}
    flags = {"terminations": terminations, "truncations": truncations}
    fields |= {name: read_flags(name, x) for name, x in flags.items() if x is not None}
    fields["infos"] = read_infos("infos", {} if infos is None else infos, copy=False)
    fields["episode_index"] = None if episode_index is None else np.asarray(episode_index)
    size = _num_rows(fields)
    ends = [fields.get(name, np.zeros(size, bool)) for name in flags]
    lasts = _last_rows(dict(zip(flags, ends, strict=True)), fields["episode_index"])
    counts = np.diff(lasts, prepend=-1)

    def with_finals(values: PyTree, successors: PyTree) -> Run:
        if values is None or successors is None:
            return Run(values, counts)
        pairs = values, successors
        return Run(jax.tree.map(lambda x, y: _inserted(x, y, lasts), *pairs), counts + 1)

    seen, successors = fields["observations"], fields.get("next_observations")
    if successors is not None:
        _require_successors(seen, successors, lasts)
    masks = [fields["infos"].pop(name, None) for name in MASKS]
    steps = fields["actions"], fields.get("rewards", np.zeros(size, np.float32)), *ends
    episodes = Episodes(
        with_finals(seen, successors),
        Run(steps, counts),
        with_finals(*masks),
        Run(fields["infos"], counts),
        infos_have_starts=False,
        last_is_open=episode_index is None,
    )
    return recording(episodes, observation_spec, action_spec)


def _inserted(values: np.ndarray, successors: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    wide = values.astype(np.result_type(values, successors), copy=False)
    return np.insert(wide, lasts + 1, successors[lasts], axis=0)


def _num_rows(fields: dict[str, PyTree]) -> int:
    size = len(next(iter(jax.tree.leaves(fields.get("observations"))), ()))
    if not size or "actions" not in fields:
        raise ValueError("observations or actions has no rows. Pass at least one step.")
    for name, tree in fields.items():
        for path, x in jax.tree.leaves_with_path(tree):
            if (length := len(x) if x.ndim else 0) != size:
                raise ValueError(
                    f"{leaf_name(name, path)} has {length} rows, but observations has {size}, so "
                    f"one of them lacks row {min(length, size)}. Give each array one row for "
                    "each step."
                )
    return size


def _last_rows(flags: dict[str, np.ndarray], labels: np.ndarray | None) -> np.ndarray:
    if labels is None:
        return np.flatnonzero(np.append(np.logical_or(*flags.values())[:-1], True))
    if labels.size != len(labels):
        raise ValueError(f"episode_index has shape {labels.shape}. Give one label for each step.")
    labels = labels.ravel()
    if (is_nan := labels != labels).any():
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
