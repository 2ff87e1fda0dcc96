"""Looks into other libraries' objects, and makes changed copies of them."""

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import PyTree, by_path
from jaxframes.core.specs import Box, Discrete
from jaxframes.internals.dataflow import Dataflow

NO_LIMIT = 2**31 - 1
CLOCKS = [("time",), ("timestep",), ("step",), ("steps",), ("step_count",)]


def as_flag(value: object) -> jax.Array:
    return jnp.asarray(value, bool).reshape(())


def defined_in(backend: Any, method: str) -> str | None:
    """The top-level package of the class that gives `backend` this method."""
    owner = next((base for base in type(backend).__mro__ if method in vars(base)), None)
    return None if owner is None else owner.__module__.partition(".")[0]


def refuse_bypass(backend: Any, library: str, own_methods: Iterable[str], fix: str) -> None:
    """Raises if calling `step_env` would go around a wrapper, or around these overrides."""
    if not hasattr(type(backend), "step_env"):  # On the type, since wrappers forward it.
        raise TypeError(
            f"name_or_env={backend!r:.80} is not a bare {library} env. Pass a name or an unwrapped "
            "env, and use transforms for its wrappers: EpisodeStats for LogWrapper, Flatten for "
            "FlattenObservationWrapper, OnAction(Sticky(p)) for StickyActionWrapper."
        )
    for method in own_methods:
        raise TypeError(
            f"name_or_env={backend!r:.80} overrides {method}, but its steps would be those of "
            f"step_env. {fix}, or write a jf.Adapter that calls it."
        )


def wrappers_of(backend: Any, link: str) -> list[Any]:
    """An env's wrappers from the outside in, and then the env. Each holds the next as `link`."""
    is_bare = link not in vars(backend) or backend is getattr(backend, "unwrapped", None)
    return [backend] if is_bare else [backend, *wrappers_of(vars(backend)[link], link)]


def refuse_wrappers(backend: Any, link: str = "_env") -> None:
    for layer in wrappers_of(backend, link):
        kinds = [kind.__name__ for kind in type(layer).__mro__]
        repeats = link in vars(layer) and vars(layer).get("action_repeat", 1) > 1
        if repeats or any("AutoReset" in kind or "Vmap" in kind for kind in kinds):
            raise ValueError(
                f"name_or_env is wrapped in {kinds[0]}, which batches, resets or repeats actions "
                "past an ending. Leave that out, and use vectorize, AutoReset or FrameSkip."
            )


def ends_by_a_counter(step: Callable[[PyTree], tuple[PyTree, Any]], given: PyTree) -> bool:
    """Whether the flag of `step((state, ...)) -> ((state,), done)` reads a count of the steps."""
    flow, leaves = Dataflow(step, given), by_path(given[:1])
    return any(
        ("given", *at) in flow.reads(1)
        and np.ndim(leaf) == 0
        and not flow.copies((0, *at), ("given", *at))
        and (at[-1:] in CLOCKS or flow.reads(0, *at) == {("given", *at)})
        for at, leaf in leaves.items()
    )


def copied(backend: Any, **changes: Any) -> Any:
    """A shallow copy with some attributes changed. Those that refer to it refer to the copy."""
    clone = object.__new__(type(backend))

    def rebound(value: Any) -> Any:
        if isinstance(value, types.MethodType) and value.__self__ is backend:
            return types.MethodType(value.__func__, clone)
        if isinstance(value, functools.partial):
            return functools.partial(rebound(value.func), *rebound(value.args), **value.keywords)
        if type(value) in (list, tuple):
            return type(value)(map(rebound, value))
        if type(value) is dict:
            return {name: rebound(entry) for name, entry in value.items()}
        if isinstance(value, types.FunctionType) and value.__closure__:
            return _with_cells(value, backend, clone)
        return clone if value is backend else value

    vars(clone).update(rebound(vars(backend)), **changes)
    return clone


def with_innermost(backend: Any, link: str, **changes: Any) -> Any:
    """`copied` for the env beneath all wrappers, each of which holds the next as `link`."""
    for layer in reversed(wrappers_of(backend, link)):
        changes = {link: copied(layer, **changes)}
    return changes[link]


def _with_cells(function: Any, old: Any, new: Any) -> Any:
    """A closure such as `lambda x: self.f(x)`, with another `self`."""
    holds = [
        cell != types.CellType() and cell.cell_contents is old for cell in function.__closure__
    ]
    if not any(holds):
        return function
    pairs = zip(holds, function.__closure__, strict=True)
    cells = tuple(types.CellType(new) if held else cell for held, cell in pairs)
    parts = function.__code__, function.__globals__, function.__name__, function.__defaults__
    copy = types.FunctionType(*parts, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def spec_of_space(space: Any) -> PyTree:
    """A spec from a space. Each library has its own classes, so go by their attributes."""
    parts = getattr(space, "spaces", space)
    if isinstance(parts, tuple | list):
        return tuple(map(spec_of_space, parts))
    if isinstance(parts, Mapping):
        return {name: spec_of_space(part) for name, part in parts.items()}
    for counts in ("n", "num_categories"):
        if hasattr(space, counts):
            return Discrete(getattr(space, counts), dtype=getattr(space, "dtype", np.int32))
    return Box(space.low, space.high, space.shape, space.dtype)
