"""A rough count of a traced program's work, to choose between two ways of running it."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from jaxframes.base.programs import CALLS, UNCHANGED, inner_programs
from jaxframes.base.tracing import jit_is_off, traced_with_closure
from jaxframes.base.trees import Tree

# What an element of a result costs on a CPU, in additions. Any other operation counts as one.
WEIGHTS = dict.fromkeys((*UNCHANGED, "broadcast_in_dim", "reshape", "squeeze", "iota"), 0)
WEIGHTS |= dict.fromkeys(("random_wrap", "random_unwrap", "pvary", "convert_element_type"), 0)
WEIGHTS |= dict.fromkeys(("gather", "dynamic_slice", "cumsum", "cummax", "div", "rem", "sqrt"), 4)
WEIGHTS |= dict.fromkeys(("exp", "log", "log1p", "pow", "sin", "cos", "tanh", "erf_inv"), 10)
WEIGHTS |= dict.fromkeys(("random_bits", "random_fold_in", "random_split", "threefry2x32"), 50)
WEIGHTS |= {"sort": 100}
GUESSED_PASSES = 16  # Of a loop whose length depends on the data.


def work_in(program: Any, is_batched: Sequence[bool] | None = None) -> float:
    """A jaxpr's work for each env, in additions. What follows from no flagged input is free."""
    program = getattr(program, "jaxpr", program)
    flags = [True] * len(program.invars) if is_batched is None else is_batched
    batched, total = set(itertools.compress(program.invars, flags)), 0.0
    for equation in program.eqns:
        reads = [not isinstance(x, Literal) and x in batched for x in equation.invars]
        if any(reads):
            batched.update(equation.outvars)
            total += _work_in_equation(equation, reads)
    return total


def _work_in_equation(equation: JaxprEqn, reads: list[bool]) -> float:
    name, programs = equation.primitive.name, inner_programs(equation)
    if name in CALLS:
        return work_in(programs[0], reads)
    if programs and not name.startswith(("scatter", "reduce")):
        # Under `vmap` every branch runs, but only one of those for each back end is compiled.
        combined: Any = max if equation.params.get("branches_platforms") else sum
        passes = GUESSED_PASSES if name == "while" else equation.params.get("length", 1)
        return passes * combined(map(work_in, programs))
    results, first = _size(equation.outvars[:1]), _size(equation.invars[:1])
    if name in ("dot_general", "conv_general_dilated"):
        # For a product of matrices, this is the count of its multiplications.
        return math.sqrt(results * first * _size(equation.invars[1:]))
    return first if name.startswith(("reduce", "arg")) else WEIGHTS.get(name, 1) * results


def _size(atoms: Sequence[Any]) -> int:
    return sum(math.prod(getattr(x.aval, "shape", ())) for x in atoms)


def measured(fn: Callable[[], Tree]) -> tuple[Tree, Callable[[], float]]:
    """`fn()`, which is traced only once, and a function that gives its work."""
    if jit_is_off():
        return fn(), float
    jitted = jax.jit(fn, inline=True)
    return jitted(), lambda: work_of(jitted)


def work_of(fn: Callable[[], object]) -> float:
    return 0 if jit_is_off() else work_in(traced_with_closure(fn)[0])
