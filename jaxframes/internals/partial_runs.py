"""Runs only a part of a function: up to a mark, or without its prints."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from jaxframes.internals.jaxprs import Jaxpr, primitives_in, pruned, run, trace
from jaxframes.internals.primitives import primitive

_exit = primitive("exit", lambda *_, structure: ([], set()))


def exit_with(value: Any) -> None:
    """Marks the place where `until_exit` stops, outside any loop, branch or `jit`."""
    leaves, structure = jax.tree.flatten(value)
    _exit(*leaves, structure=structure)


def until_exit(fn: Callable[[], object]) -> Any:
    """Runs `fn` up to its `exit_with`, and returns what that was given."""
    jaxpr, consts, _ = trace(fn)
    end, mark = next((i, x) for i, x in enumerate(jaxpr.eqns) if x.primitive.name == "exit")
    head = jaxpr.replace(eqns=jaxpr.eqns[:end], outvars=mark.invars)
    return mark.params["structure"].unflatten(run(head, *consts))


def silently(fn: Callable[[], Any], check: Callable[[set[str]], None]) -> Any:
    """`fn()` without its prints, logs and writes. `check` is given the primitives that are left."""
    jaxpr, consts, shapes = trace(fn)
    needed, used = pruned(_without_effects(jaxpr))
    check(set(primitives_in(needed)))
    return jax.tree.structure(shapes).unflatten(run(needed, *itertools.compress(consts, used)))


def _without_effects(jaxpr: Jaxpr) -> Jaxpr:
    if not getattr(jaxpr, "effects", None):
        return jaxpr
    if hasattr(jaxpr, "map_jaxpr") and jaxpr.jaxpr is not jaxpr:
        return jaxpr.map_jaxpr(_without_effects)
    equations = [
        x.replace(effects=set(), params=jax.tree.map(_without_effects, x.params))
        if x.effects
        else x
        for x in jaxpr.eqns
        if x.outvars
    ]
    return jaxpr.replace(eqns=equations, effects=set())
