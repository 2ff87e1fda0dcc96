"""Assertions that name the leaf at fault."""

from typing import Any

import chex
import jax
import numpy as np

from jaxframes.base.trees import PyTree, key_bits, leaf_name
from jaxframes.core.specs import Spec


def expect(holds: Any, fault: str) -> None:
    if not np.all(holds):
        raise AssertionError(fault)


def named_leaves(root: str, tree: PyTree) -> dict[str, Any]:
    return {leaf_name(root, path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def same_form(root: str, a: PyTree, b: PyTree, in_a: str, in_b: str) -> None:
    first, second = (
        {name: f"{x.dtype}{list(x.shape)}" for name, x in named_leaves(root, tree).items()}
        for tree in (a, b)
    )
    for name in first | second:
        one, other = first.get(name, "missing"), second.get(name, "missing")
        expect(one == other, f"{name} is {one} {in_a}, but {other} {in_b}.")
    structures = jax.tree.structure(a), jax.tree.structure(b)
    expect(structures[0] == structures[1], f"{root} differs in its containers: {structures}.")


def same_values(actual: PyTree, expected: PyTree, fault: str) -> None:
    """Asserts equal values, but for the rounding that differs between compiled programs."""
    narrow = any(getattr(x, "itemsize", 4) == 2 for x in jax.tree.leaves(expected))
    trees, tolerance = jax.tree.map(numbers, (actual, expected)), 2e-2 if narrow else 1e-4
    try:
        chex.assert_trees_all_equal_shapes(*trees)
        chex.assert_trees_all_close(*trees, rtol=tolerance, atol=tolerance / 10)
    except AssertionError as error:
        raise AssertionError(f"{fault}\n{error}") from None


def within_bounds(leaf: jax.Array, spec: Spec) -> bool:
    value, low, high = map(numbers, (leaf, spec.low, spec.high))
    slack = 1e-5 * np.abs(value)  # Bounds and values are rounded by different code.
    return not np.any((value + slack < low) | (value - slack > high))


def numbers(leaf: Any) -> np.ndarray:
    return np.asarray(key_bits(leaf)).astype(np.float64)
