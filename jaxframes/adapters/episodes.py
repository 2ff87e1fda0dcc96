"""Recorded episodes in, as Minari or anyone else keeps them."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.adapters.gymnasium_spaces import space_tree, to_spec
from jaxframes.base.trees import PyTree, leaf_name
from jaxframes.core.env import Env
from jaxframes.core.specs import Box, Discrete, Spec, describe
from jaxframes.data.recording import Recording, Rows, first_rows
from jaxframes.data.trajectory import EPISODE_FIELDS


def from_episodes(
    episodes: Iterable[Any], *, observation_spec: PyTree = None, action_spec: PyTree = None
) -> Env:
    """An env made of recorded episodes, for `play_back`, `Replay.fill` and `Controller`.

    An episode is a mapping or an object with `observations` (one more than the rest), `actions`,
    `rewards`, `terminations` and `truncations`. Each is an array along time, a dict or a tuple of
    those, or a list of steps. All are read once, and kept on the device. An episode whose flags
    are all false is truncated at its end, unless it is the last, which stays open.

    Args:
        episodes: A Minari data set, or any iterable of episodes.
        observation_spec: By default a Minari data set's, and otherwise without bounds.
        action_spec: Likewise. But integers from 0 up are `Discrete`, as far as the largest
            recorded one, so pass it if the data may lack the last choice.

    Returns:
        A single env. By itself it starts a random episode, and ignores its actions.

    Raises:
        ValueError: If there are no episodes, or one does not fit itself or the others. The message
            names that episode.

    >>> episode = {"observations": [0.0, 1.0, 2.0], "actions": [1, 0], "rewards": [0, 1]}
    >>> episode |= {"terminations": [0, 1], "truncations": [0, 0]}
    >>> jf.from_episodes([episode]).action_spec
    Discrete(2)
    """
    if isinstance(episodes, Mapping) or hasattr(episodes, "rewards"):
        raise TypeError(
            f"episodes is one {type(episodes).__name__}. Pass a list of episodes, such as "
            "[episode] or list(file.values())."
        )
    read = [_read(i, episode) for i, episode in enumerate(episodes)]
    if not read:
        raise ValueError("episodes holds no episodes. Pass at least one.")
    for i, episode in enumerate(read):
        if _form(episode) != _form(read[0]):
            raise ValueError(
                f"Episode {i} has steps of the shapes {_form(episode)}, but episode 0 has "
                f"{_form(read[0])}. Give all episodes the same entries and shapes."
            )
    lengths = np.array([len(episode.terminated) for episode in read])
    starts = first_rows(lengths)
    rows = Rows(
        jax.tree.map(lambda *xs: np.concatenate(xs), *(x.observation for x in read)),
        *jax.tree.map(_with_blank_starts, *(x[1:] for x in read)),
    )
    rows.truncated[starts[1:-1] - 1] |= ~rows.terminated[starts[1:-1] - 1]

    given = {"observation": observation_spec, "action": action_spec}
    specs = {name: _spec(name, episodes, spec, getattr(rows, name)) for name, spec in given.items()}
    rewards = jax.tree.map(lambda x: Box(shape=x.shape[1:], dtype=float), rows.reward)
    is_step = np.isin(np.arange(starts[-1]), starts, invert=True)

    def fitted(name: str, spec: PyTree) -> PyTree:
        def fit(path: Any, leaf: Spec, x: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                held = x.astype(leaf.dtype, copy=False)
            if held is x and not isinstance(leaf, Discrete):
                return x
            fits = np.isfinite(held) == np.isfinite(x) if held.dtype.kind in "fV" else held == x
            fits &= (leaf.low <= x) & (x <= leaf.high) if isinstance(leaf, Discrete) else True
            if (
                bad := ~fits.reshape(len(x), -1).all(1) & (is_step | (name == "observation"))
            ).any():
                raise ValueError(
                    f"Episode {np.searchsorted(starts, bad.argmax(), 'right') - 1} has {x[bad][0]} "
                    f"in its {leaf_name(name + 's', path)}, which {leaf} cannot hold. Pass a spec "
                    "that can, scale it, or turn on jax_enable_x64."
                )
            return held

        return jax.tree.map_with_path(fit, spec, getattr(rows, name))

    fields = {name: fitted(name, spec) for name, spec in (specs | {"reward": rewards}).items()}
    return Recording(rows._replace(**fields), lengths, *specs.values())


def _along_time(value: Any) -> PyTree:
    if isinstance(value, Mapping):  # Also a group of h5py's.
        return {name: _along_time(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple) and value and all(map(np.isscalar, value)):
        return np.array(value)
    if isinstance(value, list) and value:  # One for each step.
        first = value[0]
        if isinstance(first, Mapping):
            names = dict.fromkeys(name for step in value for name in step)
            return {name: _along_time([step[name] for step in value]) for name in names}
        if isinstance(first, list) or (type(first) is tuple and all(map(np.isscalar, first))):
            return np.array(value)
        return jax.tree.map(lambda *steps: np.array(steps), *value)
    if isinstance(value, list) or jax.tree_util.all_leaves([value]):
        return np.asarray(value)
    return jax.tree.map(_along_time, value, is_leaf=lambda node: node is not value)


def _read(i: int, episode: Any) -> Rows:
    fields: list[Any] = []
    for name in EPISODE_FIELDS:
        value = episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)
        if value is None:
            raise ValueError(f"Episode {i} has no {name!r}. Give it all of {list(EPISODE_FIELDS)}.")
        try:
            fields.append(_along_time(value))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"Episode {i}'s {name} differ from step to step. Give all the same entries "
                "and shapes."
            ) from error
    rows = Rows(*fields)
    steps = len(np.atleast_1d(rows.terminated))
    for name, tree in zip(EPISODE_FIELDS, rows, strict=True):
        _require_fit(i, name, tree, steps)
    for name, flags in zip(EPISODE_FIELDS[3:], rows[3:], strict=True):
        if np.ndim(flags) != 1 or not ((flags == 0) | (flags == 1)).all():
            raise ValueError(f"Episode {i}'s {name} are {flags}. Give one 0 or 1 for each step.")
        if flags[:-1].any():
            raise ValueError(
                f"Episode {i}'s {name} end it at step {flags.argmax()}, but it has {steps} steps. "
                "Split it there."
            )
    return rows._replace(terminated=rows.terminated != 0, truncated=rows.truncated != 0)


def _require_fit(i: int, field: str, tree: PyTree, steps: int) -> None:
    length = steps + (field == "observations")
    for path, x in jax.tree.leaves_with_path(tree):
        name = f"Episode {i}'s {leaf_name(field, path)}"
        if x.dtype.kind not in "biufV":
            raise ValueError(f"{name} hold {x.dtype}, not numbers. Encode them, or leave them out.")
        if not steps:
            raise ValueError(f"{name} are of an episode with no steps. Leave that out.")
        if x.shape[:1] == (length,):
            continue
        if type(tree) is tuple and len(tree) == length:
            fix = "A tuple holds the parts of each step, so pass a list if these are the steps."
        elif x.shape[:1] == (steps,):
            fix = "Add the last observation, or drop the last step."
        else:
            fix = "Give them that."
        raise ValueError(
            f"{name} have the shape {x.shape}, but its terminations have length {steps}, which "
            f"calls for a length of {length}. {fix}"
        )


def _form(episode: Rows) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(dict(zip(EPISODE_FIELDS[:3], episode, strict=False)))
    return {jax.tree_util.keystr(path): x.shape[1:] for path, x in leaves}


def _with_blank_starts(*episodes: np.ndarray) -> np.ndarray:
    starts = np.cumsum([0, *map(len, episodes[:-1])])
    return np.insert(np.concatenate(episodes), starts, 0, axis=0)


def _spec(name: str, source: Any, given: PyTree, rows: PyTree) -> PyTree:
    def inferred(x: np.ndarray) -> Spec:
        if name == "action" and x.dtype.kind in "iu" and 0 <= x.min() <= x.max() < 2**31 - 1:
            return Discrete(int(x.max()) + 1, x.shape[1:], x.dtype)
        return Box(shape=x.shape[1:], dtype=x.dtype)

    if given is None and (space := getattr(source, f"{name}_space", None)) is not None:
        given = jax.tree.map(to_spec, space_tree(space))
    if given is None:
        return jax.tree.map(inferred, rows)
    one = jax.tree.map(lambda x: x[0], rows)
    if jax.tree.map(lambda x: getattr(x, "shape", None), given) != jax.tree.map(np.shape, one):
        raise ValueError(f"{name}_spec={given}, but the episodes hold {describe(one)}. Pass that.")
    return given
