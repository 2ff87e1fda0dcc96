"""Keeps an action that an env's mask forbids from running."""

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Discrete, Spec
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.layer import Layer


def is_allowed(spec: PyTree, mask: PyTree, action: PyTree) -> jax.Array:
    """Whether every part of one env's action is. A mask speaks for a chunk's first action."""

    def allowed(leaf: Spec, mask: jax.Array | None, x: jax.Array) -> jax.Array:
        if mask is None or not isinstance(leaf, Discrete):
            return jnp.asarray(True)
        if x.ndim - len(leaf.chunk_axes) == mask.ndim - 1:
            axes = [x.ndim + axis for axis in leaf.chunk_axes]
            x = x[tuple(0 if axis in axes else slice(None) for axis in range(x.ndim))]
        mask = jnp.expand_dims(mask, range(mask.ndim - 1, x.ndim))
        return (mask & jax.nn.one_hot(x, mask.shape[-1], dtype=bool)).any(-1).all()

    specs, structure = jax.tree.flatten(spec)
    columns = specs, *map(structure.flatten_up_to, (mask, action))
    return jnp.stack(list(map(allowed, *columns))).all()


def mask_varies(env: Env) -> bool:
    """A constant mask that a transform adds, as for padding, forbids nothing that was legal."""
    if not any(isinstance(x, Discrete) for x in jax.tree.leaves(env.action_spec)):
        return False
    if start_shapes(env)[1].action_mask is None:
        return False
    if not isinstance(env, Layer) or env.depth == 1:
        return True
    # A skip only chooses among the masks that it is given.
    step, mask = env.effects.step, "action_mask"
    chooses = step.copies((mask,), ("step", mask), ("start", mask))
    return (not chooses and any(at[1] != mask for at in step.reads(mask))) or mask_varies(env.inner)
