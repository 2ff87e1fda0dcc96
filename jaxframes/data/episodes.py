"""Cuts a rollout's record into episodes, in Minari's form."""

from typing import Any

import jax
import numpy as np

from jaxframes.base.trees import PyTree, indexed, is_key
from jaxframes.core.timestep import PLAYER, TimeStep
from jaxframes.transforms.auto_reset import FINAL_MASK, FINAL_PLAYER

EPISODE_FIELDS = "observations", "actions", "rewards", "terminations", "truncations"


def episodes_of(fields: dict[str, PyTree], time_axis: int) -> list[dict[str, PyTree]]:
    """`fields` are those of a `Trajectory`, with whole observations."""
    is_single = fields["valid"].ndim == 1
    # A record does not say who made a game's first move.
    left_out = (
        (PLAYER, FINAL_PLAYER)
        if getattr(fields["reward"], "ndim", 0) > fields["valid"].ndim
        else ()
    )
    info = {
        name: x
        for name, x in (fields["info"] or {}).items()
        if not (name in left_out or isinstance(x, TimeStep) or any(map(is_key, jax.tree.leaves(x))))
    }
    by_env = jax.tree.map(
        lambda x: np.asarray(x)[None] if is_single else np.asarray(x).swapaxes(time_axis, 1),
        fields | {"info": info},
    )
    episodes = []
    for env in range(len(by_env["valid"])):
        steps = jax.tree.map(lambda x, env=env: x[env], by_env)
        times = np.flatnonzero(steps["valid"])
        for run in np.split(times, np.flatnonzero(steps["first"][times]))[1:]:
            if len(ends := np.flatnonzero(steps["terminated"][run] | steps["truncated"][run])):
                episodes.append(_episode(steps, run[: ends[0] + 1]))
    return episodes


def _episode(steps: dict[str, PyTree], times: np.ndarray) -> dict[str, Any]:
    def with_final(values: PyTree, finals: PyTree, row: int) -> PyTree:
        return jax.tree.map(lambda x, y: np.concatenate([x[times], y[row, None]]), values, finals)

    last, names = times[-1], ("action", "reward", "terminated", "truncated")
    seen = with_final(steps["observation"], steps["next_observation"], last)
    rest = (indexed(steps[name], times) for name in names)
    infos = jax.tree.map(lambda x: np.insert(x[times], 0, 0, axis=0), steps["info"])
    infos.pop(FINAL_MASK, None)
    if (masks := steps["action_mask"]) is not None:
        if FINAL_MASK in steps["info"]:
            infos["action_mask"] = with_final(masks, steps["info"][FINAL_MASK], last)
        elif last + 1 < len(steps["first"]) and not (steps["first"] & steps["valid"])[last + 1]:
            infos["action_mask"] = with_final(masks, masks, last + 1)
        else:  # A reset replaced the final observation's.
            infos["action_mask"] = indexed(masks, times)
    episode = dict(zip(EPISODE_FIELDS, (seen, *rest), strict=True))
    return episode | ({"infos": infos} if infos else {})
