"""Makes, prunes, runs and reads jaxprs. `walk` is the one interpreter."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

Jaxpr: TypeAlias = Any  # Open or closed, which JAX's versions tell apart differently.
Equation: TypeAlias = JaxprEqn
Value = TypeVar("Value")

# Primitives that run one inner jaxpr on their own inputs, and those that return their inputs.
CALLS = {"jit", "closed_call", "core_call", "remat2"}
CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
UNCHANGED = {"copy", "stop_gradient", "optimization_barrier", "name", "device_put"}
UNCHANGED |= {"layout_constraint", "sharding_constraint"}
# These only move elements. So do those in INDICES, if the inputs that it names are constant.
MOVES = {"reshape", "squeeze", "broadcast_in_dim", "slice", "concatenate", "split", "pad", "rev"}
MOVES |= {"stack", "unstack", "tile"}
INDICES = {"select_n": slice(0, 1), "gather": slice(1, 2), "scatter": slice(1, 2)}
INDICES |= {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Jaxpr, list[Any], Any]:
    """The jaxpr of `fn(*args)`, the constants that are its first inputs, and the output shapes."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    return closed.jaxpr.replace(constvars=[], invars=inputs), list(closed.consts), shapes


def pruned(jaxpr: Jaxpr, wanted: Sequence[bool] | None = None) -> tuple[Jaxpr, list[bool]]:
    """The part of `jaxpr` that computes the wanted results, and a flag for each input it keeps."""
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars) if wanted is None else wanted)


def trace_needed(fn: Callable[[], Any]) -> tuple[Jaxpr, list[Any], Any]:
    """`trace(fn)` without the equations and the constants that its result does not need."""
    jaxpr, consts, shapes = trace(fn)
    needed, used = pruned(jaxpr)
    return needed, list(itertools.compress(consts, used)), shapes


def run(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, (), *inputs)


def walk(
    jaxpr: Jaxpr,
    inputs: Iterable[Value],
    rule: Callable[[Equation, list[Value]], Sequence[Value]],
    constant: Callable[[Any], Value],
) -> list[Value]:
    """Interprets `jaxpr` on values of any kind, and returns those of its results.

    `rule(equation, inputs)` gives an equation's results, and `constant(array)` a constant's value.
    """
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.constvars, map(constant, consts), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=False))  # They may repeat without end.

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, Literal)
        return constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else known[atom]

    for equation in jaxpr.eqns:
        results = rule(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def inner_jaxprs(equation: Equation) -> list[Jaxpr]:
    return [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation of `jaxpr`, also those within its calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def primitives_in(jaxpr: Jaxpr) -> list[str]:
    return [equation.primitive.name for equation in equations(jaxpr)]


def has_unseen_memory(equation: Equation) -> bool:
    """Whether an equation's results may come from a `jax.Ref` or from the host."""
    has_ref = any(isinstance(x.aval, jax.ref.AbstractRef) for x in equation.invars)
    return has_ref or equation.primitive.name == "io_callback"


def scan_parts(scan: Equation, inputs: list[Value]) -> tuple[list[Value], ...]:
    """Splits a scan's inputs into its constants, its carry, and those that it runs along."""
    # JAX's versions describe the carry differently. What is scanned over has one more axis.
    body = scan.params["jaxpr"]
    sides: Any = (scan.invars, body.in_avals), (scan.outvars, body.out_avals)
    end, carried = (sum(map(lambda a, b: a.aval.ndim == b.ndim, *side)) for side in sides)
    return inputs[: end - carried], inputs[end - carried : end], inputs[end:]


def evaluated(equation: Equation, inputs: list[Any]) -> list[Any]:
    results = equation.primitive.bind(*map(jnp.asarray, inputs), **equation.params)
    return results if equation.primitive.multiple_results else [results]
