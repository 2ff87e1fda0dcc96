"""Warns of transforms that run actions which the policy did not choose for that step."""

import warnings

import jax

from jaxframes.base.tracing import depends_on
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.layer import innermost, start_shapes
from jaxframes.core.specs import shapes_of
from jaxframes.core.transform import Transform


def warn_if_masked(env: Env, transform: Transform) -> None:
    state, start = start_shapes(env)
    if start.action_mask is None:
        return

    def next_mask(inputs: PyTree) -> PyTree:
        return env.step(*inputs)[1].action_mask

    # A constant mask that a transform adds, as for padding, forbids nothing that was once legal.
    inputs = jax.random.key(0), state, shapes_of(env.action_spec)
    backend_mask = start_shapes(innermost(env, state)[0])[1].action_mask
    if backend_mask is not None or depends_on(next_mask, inputs):
        warnings.warn(
            f"{transform!r} runs actions in steps that they were not chosen for, so it can run "
            "one that the env's action mask forbids. Remove it, unless the env tolerates those.",
            stacklevel=5,
        )
