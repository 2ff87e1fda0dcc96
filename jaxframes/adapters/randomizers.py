"""Accepts the randomizers that Playground and brax write for a whole batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxframes.adapters.base import Randomize
from jaxframes.base.keys import legacy_key
from jaxframes.base.trees import PyTree, new_containers


@dataclasses.dataclass(frozen=True)
class _BatchOfOne:
    fn: Callable[[PyTree, jax.Array], tuple[PyTree, PyTree]]

    def __call__(self, key: jax.Array, model: PyTree) -> PyTree:
        batched, axes = self.fn(model, legacy_key(key)[None])

        def only(axis: int | None, part: PyTree) -> PyTree:
            return part if axis is None else jax.tree.map(lambda x: x.squeeze(axis), part)

        return jax.tree.map(only, axes, batched, is_leaf=lambda axis: axis is None)


def for_one_env(randomize: Callable[..., Any], model: PyTree) -> Randomize:
    """`randomize` as `fn(key, model) -> model`. Its form is told from the call that works."""
    for form in (randomize, _BatchOfOne(randomize)):
        try:
            drawn = jax.eval_shape(lambda form=form: form(jax.random.key(0), new_containers(model)))
        except (AttributeError, TypeError, ValueError):
            continue
        if jax.tree.structure(drawn) == jax.tree.structure(model):
            return form
    return randomize  # It fits neither, and the adapter's own call shows why.
