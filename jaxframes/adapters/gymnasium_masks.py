"""Gymnasium's forms of action masks, as ours."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.adapters.gymnasium_info import of_env
from jaxframes.base.trees import PyTree
from jaxframes.core.specs import Discrete

MASK = "action_mask"
AS_AN_ENTRY = f"To have it as a plain entry, name it in info={{{MASK!r}: example}}."


def read_masks(info: Mapping[str, Any], spaces: PyTree, spec: PyTree, ended: np.ndarray) -> PyTree:
    """The batch's masks. An env that has `ended` need not give one, and then all is legal."""
    given = info.get(MASK)
    is_given = info.get(f"_{MASK}", np.full(len(ended), given is not None))
    if not (is_given | ended).all():
        raise ValueError(
            f"vector_env gave info[{MASK!r}] at its first reset, but now an env lacks it. Give one "
            f"with each observation that is acted on. {AS_AN_ENTRY}"
        )
    is_plain = isinstance(spec, Discrete) and getattr(given, "dtype", object) != np.dtype(object)
    if is_plain and given.shape[1:] == spec.choices.shape and is_given.all():  # type: ignore[union-attr]
        return given.astype(bool) & spec.choices  # type: ignore[union-attr]
    rows = [_one(of_env(info, i).get(MASK), spaces, spec) for i in range(len(ended))]
    return jax.tree.map(lambda *masks: np.stack(masks), *rows)


def _one(mask: Any, space: Any, spec: PyTree) -> PyTree:
    if isinstance(space, dict):
        mask = {} if mask is None else mask
        if not isinstance(mask, Mapping) or not mask.keys() <= space.keys():
            raise _misfit(mask, space)
        return {name: _one(mask.get(name), part, spec[name]) for name, part in space.items()}
    if isinstance(space, tuple):
        if isinstance(mask, Mapping):  # As `to_gymnasium` gives it.
            mask = [mask.get(str(i)) for i in range(len(space))]
        if mask is not None and len(mask) != len(space):
            raise _misfit(mask, space)
        return tuple(map(_one, [None] * len(space) if mask is None else mask, space, spec))
    if not isinstance(spec, Discrete):
        if mask is None:
            return None
        raise ValueError(
            f"vector_env gives a mask for the actions {space}, but masks are for choices that "
            f"count from 0. Wrap each env so that its actions do. {AS_AN_ENTRY}"
        )
    return spec.choices if mask is None else _choices(mask, space, spec)


def _choices(mask: Any, space: Any, spec: Discrete) -> np.ndarray:
    flat, legal = np.array(list(_numbers(mask))), spec.choices.copy()
    if type(space).__name__ == "MultiBinary" and flat.size == spec.high.size:
        # Each says which value its bit must have, or 2 for either.
        return flat.reshape(*spec.shape, 1) != np.array([1, 0]).reshape(*[1] * len(spec.shape), 2)
    if flat.size == legal.size:
        return flat.reshape(legal.shape).astype(bool) & legal
    if flat.size != legal.sum():  # One run for each element, as long as its count.
        raise _misfit(mask, space)
    legal[spec.choices] = flat
    return legal


def _numbers(nested: Any) -> Any:
    if isinstance(nested, tuple | list) or getattr(nested, "dtype", None) == np.dtype(object):
        for part in nested:
            yield from _numbers(part)
    else:
        yield from np.ravel(nested)


def _misfit(mask: Any, space: Any) -> ValueError:
    return ValueError(
        f"vector_env's info[{MASK!r}] holds {mask!r:.80}, which does not fit the actions {space}. "
        f"Give what that space's sample(mask=...) takes. {AS_AN_ENTRY}"
    )
