"""Warns of transforms that run actions which the policy did not choose for that step."""

import warnings

from jaxframes.core.env import Env
from jaxframes.core.transform import Transform
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.layer import Layer


def warn_if_masked(env: Env, transform: Transform) -> None:
    if _mask_varies(env):
        warnings.warn(
            f"{transform!r} runs actions in steps that they were not chosen for, so it can run "
            "one that the env's action mask forbids. Remove it, unless the env tolerates those.",
            stacklevel=7,
        )


def _mask_varies(env: Env) -> bool:
    """A constant mask that a transform adds, as for padding, forbids nothing that was legal."""
    if start_shapes(env)[1].action_mask is None:
        return False
    if not isinstance(env, Layer):
        return True
    return env.effects.makes_masks or _mask_varies(env.inner)
