"""Reads levels that are seeds or stored states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_arrays, indexed, is_key, leaf_name
from jaxframes.pipe.warp import without_contacts
from jaxframes.transforms.start_from import StartFrom


def checked_seeds(seeds: Any) -> int | jax.Array:
    """A count, or an array of 32-bit integers that give the keys which the seeds would."""
    is_jax = checks.is_traced(seeds) or is_key(seeds)
    given: Any = jnp.asarray(seeds) if is_jax else np.asarray(seeds)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"seeds={seeds!r:.80} is not of integers. Pass a count, or an array.")
    if given.ndim == 0:
        return checks.count("seeds", seeds)
    if given.ndim != 1 or not given.size:
        raise ValueError(f"seeds has shape {given.shape}. Pass one integer for each level.")
    if checks.is_traced(given):
        return given
    for dtype in jax.dtypes.canonicalize_dtype(int), jax.dtypes.canonicalize_dtype(np.uint64):
        if (given.astype(dtype) == given).all():
            return jax.device_put(given.astype(dtype))
    raise ValueError(
        f"seeds has values from {given.min()} to {given.max()}, which JAX would narrow to the "
        "same keys as others. Pass seeds from 0 to 2**32 - 1, or turn on jax_enable_x64."
    )


def checked_states(states: PyTree) -> PyTree:
    with jax.ensure_compile_time_eval():
        states = as_arrays(without_contacts(states))
    sizes = {leaf_name("states", at): x.shape[:1] for at, x in jax.tree.leaves_with_path(states)}
    if len(set(sizes.values())) != 1 or {(), (0,)} & set(sizes.values()):
        examples = {size: name for name, size in reversed(sizes.items())}
        found = ", ".join(f"{name} has {[*size, 'no'][0]} rows" for size, name in examples.items())
        raise ValueError(
            f"states is no bank: {found or 'it has no arrays'}. Give every leaf a leading axis "
            "with one row for each level, as jax.vmap of a reset does."
        )
    return states


class StoredStart(StartFrom):
    """Moves a start to one row of a bank."""

    _origin = "a row of states"

    def __init__(self, states: PyTree, row: Any, observe: Any) -> None:
        super().__init__(jax.tree_util.Partial(_row_of, states, row), observe=observe)

    def __repr__(self) -> str:
        return "Levels(states=...)"


def _row_of(states: PyTree, row: jax.Array, key: jax.Array, fresh: PyTree) -> PyTree:
    return indexed(states, row)
