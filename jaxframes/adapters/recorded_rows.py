"""Lays out episodes that were read as a recording's rows, in the dtypes of their specs."""

from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxframes.adapters.recorded_arrays import with_parts
from jaxframes.base import checks
from jaxframes.base.stored import require_resolved
from jaxframes.base.trees import PyTree, indexed, leaf_name
from jaxframes.core.specs import Box, Discrete, Spec, describe
from jaxframes.data.recording import Recording, Rows, first_rows

LastRow = Literal["observation", "step"] | None


class Run(NamedTuple):
    """A field of all episodes, end to end, and how many rows each episode has in it."""

    values: PyTree
    counts: np.ndarray


class Episodes(NamedTuple):
    """`steps` are `(actions, rewards, terminations, truncations)`.

    An episode has as many observations and masks as steps, or one more. `infos` are for steps, or
    if `infos_have_starts` for observations.
    """

    observations: Run
    steps: Run
    masks: Run
    infos: Run
    infos_have_starts: bool
    last_is_open: bool


def recording(
    episodes: Episodes, observation_spec: PyTree, action_spec: PyTree, last_row: LastRow
) -> Recording:
    terminated, truncated = episodes.steps.values[2:]
    counts, lasts = episodes.steps.counts, np.cumsum(episodes.steps.counts) - 1
    terminates, is_cut = terminated[lasts], truncated[lasts]
    lacks_successor = (episodes.observations.counts == counts) & ~terminates
    if last_row is None:
        _require_no_reward(episodes.steps.values[1], lasts, lacks_successor)
    elif checks.choice("last_row", last_row, ("observation", "step")) == "step":
        lacks_successor[:] = False
    lengths = counts - lacks_successor
    closed = slice(-1 if episodes.last_is_open else None)
    is_cut[closed] |= ~terminates[closed]
    numbers = np.flatnonzero(lengths)
    if not len(numbers):
        raise ValueError("No episode has a step with a successor. Pass longer episodes.")
    lengths = lengths[numbers]
    starts = first_rows(lengths)
    episode = np.repeat(numbers.astype(np.int32), lengths + 1)
    times = np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1], lengths + 1)

    def laid_out(run: Run, for_steps: bool = False) -> PyTree:
        """A row for each observation. A missing last one repeats, and a start has no step."""
        sources = np.clip(times - for_steps, 0, (run.counts - 1)[episode])
        sources += (np.cumsum(run.counts) - run.counts)[episode]
        rows = jax.tree.map(lambda x: x.take(sources, axis=0), run.values)
        for x in jax.tree.leaves(rows) if for_steps else ():
            x[starts[:-1]] = 0
        return rows

    rows = Rows(
        with_parts(laid_out(episodes.observations), observation_spec),
        *laid_out(episodes.steps, for_steps=True),
    )
    rows = rows._replace(
        reward=np.zeros(len(times), np.float32) if rows.reward is None else rows.reward,
        action=with_parts(rows.action, action_spec),
        action_mask=jax.tree.map(lambda x: x != 0, laid_out(episodes.masks)),
        info=laid_out(episodes.infos, for_steps=not episodes.infos_have_starts),
    )
    rows.truncated[starts[1:] - 1] = is_cut[numbers]
    is_unknown = (episodes.masks.counts[numbers] == lengths) & ~terminates[numbers]
    for mask in jax.tree.leaves(rows.action_mask):
        mask[starts[1:][is_unknown] - 1] = True

    def fitted(name: str, spec: PyTree, values: PyTree) -> PyTree:
        def fit(path: Any, leaf: Spec, x: np.ndarray) -> np.ndarray:
            held, fits = _cast(x, leaf)
            if (bad := ~fits & (is_real := (times > 0) | (name == "observations"))).any():
                raise ValueError(
                    f"Episode {episode[bad.argmax()]} has {x[bad][0]} in its "
                    f"{leaf_name(name, path)}, which {leaf} cannot hold. Pass a spec that can, "
                    "scale it, leave it out, or turn on jax_enable_x64."
                )
            if x.dtype != held.dtype == np.float32:
                require_resolved(leaf_name(name, path), x[is_real])
            return held

        return jax.tree.map_with_path(fit, spec, values)

    observation_spec = _spec("observation", observation_spec, rows.observation)
    action_spec = _spec(
        "action", _with_masks(rows) if action_spec is None else action_spec, rows.action
    )
    _require_masks_fit(rows.action_mask, action_spec)
    rewards = jax.tree.map(lambda x: Box(shape=x.shape[1:], dtype=float), rows.reward)
    rows = rows._replace(
        observation=fitted("observations", observation_spec, rows.observation),
        action=fitted("actions", action_spec, rows.action),
        reward=fitted("rewards", rewards, rows.reward),
        info=fitted("infos", _spec("info", None, rows.info), rows.info),
    )
    lacks_masks = rows.action_mask is not None and bool(is_unknown.any())
    return Recording(rows, lengths, observation_spec, action_spec, lacks_masks)


def _require_no_reward(rewards: PyTree, lasts: np.ndarray, is_dropped: np.ndarray) -> None:
    for x in jax.tree.leaves(rewards):
        for i in np.flatnonzero(x[lasts].reshape(len(lasts), -1).any(axis=1) & is_dropped):
            raise ValueError(
                f"Episode {i} has the reward {x[lasts[i]]} in its last row, and no successor of "
                "that. Pass last_row='step' to keep the step, or last_row='observation' to drop "
                "it. If the episode ended for good, mark that in terminations."
            )


def _cast(x: np.ndarray, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """`x` in the spec's dtype, and for each row whether that holds it."""
    if x.dtype == spec.dtype and not isinstance(spec, Discrete):
        return x, np.ones(len(x), bool)
    held, fits = checks.narrowed(x, spec.dtype)
    fits &= (spec.low <= x) & (x <= spec.high) if isinstance(spec, Discrete) else True
    return held, np.asarray(fits.reshape(len(x), -1).all(axis=1))


def _with_masks(rows: Rows) -> PyTree:
    """A mask says how many choices there are, though the data may lack the last."""

    def choices(x: np.ndarray, mask: np.ndarray) -> Spec:
        dtype = x.dtype if x.dtype.kind in "iu" else np.int32
        return Discrete(mask.shape[-1] if mask.ndim > 1 else 1, x.shape[1:], dtype)

    fits = jax.tree.structure(rows.action) == jax.tree.structure(rows.action_mask)
    return jax.tree.map(choices, rows.action, rows.action_mask) if fits else None


def _require_masks_fit(masks: PyTree, spec: PyTree) -> None:
    needed = jax.tree.map(lambda x: x.choices.shape if isinstance(x, Discrete) else None, spec)
    if masks is not None and jax.tree.map(lambda x: x.shape[1:], masks) != needed:
        one = indexed(masks, 0)
        raise ValueError(
            f"infos['action_mask'] holds {describe(one)}, which is no mask of the actions {spec}. "
            "Give a flag for each choice, or give that entry another name."
        )


def _spec(name: str, given: PyTree, rows: PyTree) -> PyTree:
    def inferred(x: np.ndarray) -> Spec:
        if name == "action" and x.dtype.kind in "iu" and 0 <= x.min() <= x.max() < 2**31 - 1:
            spec = Discrete(int(x.max()) + 1, x.shape[1:], x.dtype)
            spec.is_guess = len(np.unique(x)) < spec.n
            return spec
        return Box(shape=x.shape[1:], dtype=x.dtype)

    if given is None:
        return jax.tree.map(inferred, rows)
    one = indexed(rows, 0)
    if jax.tree.map(lambda x: getattr(x, "shape", None), given) != jax.tree.map(np.shape, one):
        raise ValueError(f"{name}_spec={given}, but the episodes hold {describe(one)}. Pass that.")
    return given
