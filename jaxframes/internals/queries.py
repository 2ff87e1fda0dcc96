"""Learns what a function does by tracing it. Shapes will do as its arguments."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from jaxframes.internals.jaxprs import primitives_in, pruned, run, trace
from jaxframes.internals.tracers import eval_context


def depends_on(fn: Callable[..., Any], tested: Any, *others: Any) -> bool:
    """Whether `fn(tested, *others)` is computed from `tested`."""
    jaxpr, consts, _ = trace(fn, tested, *others)
    return any(pruned(jaxpr)[1][len(consts) :][: len(jax.tree.leaves(tested))])


def inputs_needed(fn: Callable[..., tuple[Any, Any]], *inputs: Any) -> Any:
    """A flag for each input leaf: whether the second result needs it, now or in any later call.

    The first result is the next call's first input.
    """
    (jaxpr, consts, _), num_carried = trace(fn, *inputs), len(jax.tree.leaves(inputs[0]))
    wanted = [i >= num_carried for i in range(len(jaxpr.outvars))]
    while True:
        used = pruned(jaxpr, wanted)[1][len(consts) :]
        if used[:num_carried] == wanted[:num_carried]:
            return jax.tree.structure(inputs).unflatten(used)
        wanted[:num_carried] = used[:num_carried]


def reduced(fn: Callable[..., jax.Array], *inputs: Any) -> Any:
    """The array that `fn` gives whatever its inputs, or else a tuple of how it is computed."""
    jaxpr, consts, _ = trace(fn, *inputs)
    needed, used = pruned(jaxpr)
    used, consts = used[len(consts) :], list(itertools.compress(consts, used))
    if any(used) or "opaque" in primitives_in(needed):
        return str(needed), used, consts
    with eval_context():
        return jax.numpy.asarray(run(needed, *consts)[0])
