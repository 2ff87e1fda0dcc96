"""Recorded episodes in, as Minari or anyone else keeps them."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxframes.adapters.gymnasium_spaces import space_tree, to_spec
from jaxframes.adapters.recorded_arrays import MASKS, read, read_infos, read_steps
from jaxframes.adapters.recorded_rows import Episodes, LastRow, Run, recording
from jaxframes.base.trees import PyTree, leaf_name
from jaxframes.core.env import Env
from jaxframes.data.episodes import EPISODE_FIELDS

# Other formats' names for these fields, whose values a default would drop.
OTHER_NAMES = {"rewards": "rew|^r$", "terminations": "term|done", "truncations": "trunc|timeout"}


class Episode(NamedTuple):
    observations: PyTree
    steps: tuple[PyTree, ...]
    masks: PyTree
    infos: dict[str, PyTree]  # With a row for the start too.


def from_episodes(
    episodes: Iterable[Any],
    *,
    observation_spec: PyTree = None,
    action_spec: PyTree = None,
    last_row: LastRow = None,
) -> Env:
    """An env made of a dataset's episodes, for `play_back`, `Replay.fill` and `Controller`.

    An episode is a mapping or an object with `observations` and `actions`, and perhaps `rewards`,
    `terminations`, `truncations` and `infos`. Each is an array along time, a dict or a tuple of
    those, or a list of steps. All are copied, and kept on the device. An episode with no flag is
    truncated at its end, but a last one whose flags are given as false stays open.

    There is one more observation than steps. Without that one, a terminated episode's last
    successor repeats the frame. Numeric `infos`, for each step or each observation, reach
    `timestep.info`, and `infos["action_mask"]` is each observation's mask.

    Args:
        episodes: A Minari dataset, or any iterable of episodes.
        observation_spec: By default a Minari dataset's, and otherwise without bounds.
        action_spec: Likewise. But integers from 0 up are `Discrete`, as far as the largest
            recorded one, so pass it if the data may lack the last choice.
        last_row: What the last row is, in an episode that has no final observation and does not
            terminate: only that "observation", or a "step" whose successor repeats the frame. By
            default it is the observation, and a reward in it is refused.

    Returns:
        A single env. By itself it starts a random episode, and ignores its actions.

    Raises:
        ValueError: If there are no episodes, or one does not fit itself or the others. The message
            names that episode.

    >>> episode = {"observations": [0.0, 1.0, 2.0], "actions": [1, 0], "rewards": [0, 1]}
    >>> jf.from_episodes([episode]).action_spec
    Discrete(2)
    """
    if isinstance(episodes, Mapping) or hasattr(episodes, "actions"):
        raise TypeError(
            f"episodes is one {type(episodes).__name__}. Pass a list of episodes, such as "
            "[episode] or list(file.values()). Give flat arrays of many episodes to from_steps, "
            "which splits them by their terminals and timeouts."
        )
    specs = {"observation": observation_spec, "action": action_spec}
    joined = _joined([_read(i, _fields(i, x), specs) for i, x in enumerate(episodes)])
    for name, spec in specs.items():
        if spec is None and (space := getattr(episodes, f"{name}_space", None)) is not None:
            specs[name] = jax.tree.map(to_spec, space_tree(space))
    return recording(joined, specs["observation"], specs["action"], last_row)


def _fields(i: int, episode: Any) -> dict[str, Any]:
    is_mapping = hasattr(episode, "keys")
    get = episode.get if is_mapping else functools.partial(getattr, episode)
    given = {name: get(name, None) for name in (*EPISODE_FIELDS, "infos")}
    others = [x for x in map(str, episode if is_mapping else dir(episode)) if x not in given]
    for name in (name for name in EPISODE_FIELDS if given[name] is None):
        alike = [x for x in others if re.search(OTHER_NAMES.get(name, name[:3]), x)]
        if alike or name not in OTHER_NAMES:
            fix = f"Pass its {alike[0]!r} under that name" if alike else "Give it that field"
            raise ValueError(f"Episode {i} has no {name!r}. {fix}.")
    return given


def _read(i: int, given: dict[str, Any], specs: dict[str, PyTree]) -> Episode:
    owner = f"Episode {i}'s "
    seen = read(f"{owner}observations", given["observations"], specs["observation"], copy=True)
    fields = {"observations": seen} | read_steps(owner, given, specs["action"], copy=True)
    steps = len(jax.tree.leaves(fields["actions"])[0])
    fields["truncations"][-1:] |= given["terminations"] is given["truncations"] is None
    for name, tree in fields.items():
        _require_lengths(i, name, tree, steps, name == "observations")
        if name in EPISODE_FIELDS[3:] and tree[:-1].any():
            raise ValueError(
                f"Episode {i}'s {name} end it at step {tree.argmax()}, but it has {steps} steps. "
                "Split it there, or clear the flags that only mark a success."
            )
    infos = read_infos(f"{owner}infos", given["infos"], copy=True)
    masks, finals = (infos.pop(name, None) for name in MASKS)
    _require_lengths(i, "infos['action_mask']", masks, steps, True)
    if masks is not None and finals is not None:
        masks = jax.tree.map(lambda x, y: np.concatenate([x[:steps], y[-1:]]), masks, finals)

    def with_start(path: Any, x: np.ndarray) -> np.ndarray:
        _require_lengths(i, leaf_name("infos", path), x, steps, True)
        return x if len(x) > steps else np.insert(x, 0, 0, axis=0)

    observations, *rest = fields.values()
    return Episode(observations, tuple(rest), masks, jax.tree.map_with_path(with_start, infos))


def _require_lengths(i: int, field: str, tree: PyTree, steps: int, may_have_final: bool) -> None:
    allowed = {steps, steps + may_have_final}
    for path, x in jax.tree.leaves_with_path(tree):
        if len(x) not in allowed:
            fix = "Give them that."
            if type(tree) is tuple and len(tree) in allowed:
                fix = "A tuple holds the parts of each step, so pass a list if these are the steps."
            raise ValueError(
                f"Episode {i}'s {leaf_name(field, path)} have the shape {x.shape}, but its "
                f"actions have length {steps}, which calls for a length of "
                f"{' or '.join(map(str, sorted(allowed)))}. {fix}"
            )
        allowed = {len(x)}
    if type(tree) is tuple and len(tree) == steps + 1 and allowed == {steps} and may_have_final:
        raise ValueError(
            f"Episode {i}'s {field} are a tuple of one more array than it has steps. A tuple holds "
            "the parts of each step, so pass a list if these are the steps, or else a dict."
        )


def _joined(episodes: list[Episode]) -> Episodes:
    if not episodes:
        raise ValueError("episodes holds no episodes. Pass at least one.")
    examples: dict[str, PyTree] = {}
    for episode in episodes:
        examples = _with_blanks(examples, episode.infos, 1)
    episodes = [
        x._replace(infos=_with_blanks(x.infos, examples, len(x.steps[2]) + 1)) for x in episodes
    ]
    for i, episode in enumerate(episodes):
        if _form(episode) != _form(episodes[0]):
            raise ValueError(
                f"Episode {i} has steps of the shapes {_form(episode)}, but episode 0 has "
                f"{_form(episodes[0])}. Give all episodes the same entries and shapes."
            )

    def run(trees: tuple[PyTree, ...]) -> Run:
        counts = [len(next(iter(jax.tree.leaves(tree)), [0])) for tree in trees]
        return Run(jax.tree.map(lambda *xs: np.concatenate(xs), *trees), np.array(counts))

    observations, steps, masks, infos = map(run, zip(*episodes, strict=True))
    return Episodes(observations, steps, masks, infos, infos_have_starts=True, last_is_open=True)


def _with_blanks(infos: Any, others: Any, length: int) -> Any:
    """`infos`, with zeros for each entry that only the others have."""
    if infos is None:
        return jax.tree.map(lambda x: np.zeros((length, *x.shape[1:]), x.dtype), others)
    if not (isinstance(infos, dict) and isinstance(others, dict)):
        return infos
    return infos | {name: _with_blanks(infos.get(name), x, length) for name, x in others.items()}


def _form(episode: Episode) -> dict[str, Any]:
    fields = dict(zip(EPISODE_FIELDS[:3], (episode.observations, *episode.steps), strict=False))
    leaves = jax.tree.leaves_with_path(fields | {"masks": episode.masks, "infos": episode.infos})
    return {jax.tree_util.keystr(path): x.shape[1:] for path, x in leaves}
