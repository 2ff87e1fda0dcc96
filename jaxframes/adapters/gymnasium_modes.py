"""Finds out when a vector env resets, and holds it to that."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxframes.base.ownership import package_of
from jaxframes.core.env import ResetMode

MODES: dict[str, ResetMode] = {"NextStep": "next_step", "SameStep": "same_step"}


def is_from(env: Any, package: str) -> bool:
    return any(package_of(kind) == package for kind in type(env).__mro__)


def _declared_mode(env: Any) -> Any:
    """Envs of one class write their modes into one metadata dict, so an attribute comes first."""
    shared = env.metadata.get("autoreset_mode")
    while env is not env.unwrapped:
        # Gymnasium's own wrappers only pass on the mode beneath them.
        if not type(env).step.__module__.startswith("gymnasium."):
            return vars(env).get("autoreset_mode", shared)
        env = env.env
    if shared != env.metadata.get("autoreset_mode"):
        return shared
    return getattr(env, "autoreset_mode", shared)


def reset_mode_of(env: Any) -> ResetMode:
    mode = _declared_mode(env)
    if (name := getattr(mode, "value", mode)) not in MODES:
        raise ValueError(
            f"vector_env has autoreset_mode={name!r}. Make it with one of {list(MODES)}, and say "
            "which in its metadata['autoreset_mode']."
        )
    return MODES[name]


def require_mode(mode: ResetMode, info: Mapping[str, Any], done: np.ndarray) -> None:
    if done.any() and ("final_obs" in info) != (mode == "same_step"):
        raise ValueError(
            f"vector_env says that it resets in {mode.replace('_', '-')} mode, but its info has "
            f"{'no ' * (mode == 'same_step')}'final_obs' at an ending. Give its outermost wrapper "
            "the true autoreset_mode, or make it with autoreset_mode='NextStep'."
        )


def require_new_games(before: np.ndarray, after: np.ndarray, ended: np.ndarray) -> None:
    """ALE does not tell its options, so this one shows only at the first lost life."""
    if (ended & (before == after)).any():
        raise ValueError(
            "vector_env ended an episode but did not reset, as ALE does with life_loss_info=True. "
            "Leave that out, and put EpisodicLife(lambda t: t.info['lives']) into the pipe."
        )
