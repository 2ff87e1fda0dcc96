"""A rough count of a traced program's work, to choose between two ways of running it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxframes.internals.jaxprs import CALLS, UNCHANGED, Equation, Jaxpr, inner_jaxprs, walk

# What an element of a result costs on a CPU, in additions. Any other operation counts as one.
WEIGHTS = dict.fromkeys((*UNCHANGED, "broadcast_in_dim", "reshape", "squeeze", "iota"), 0)
WEIGHTS |= dict.fromkeys(("random_wrap", "random_unwrap", "pvary", "convert_element_type"), 0)
WEIGHTS |= dict.fromkeys(("gather", "dynamic_slice", "cumsum", "cummax", "div", "rem", "sqrt"), 4)
WEIGHTS |= dict.fromkeys(("exp", "log", "log1p", "pow", "sin", "cos", "tanh", "erf_inv"), 10)
WEIGHTS |= dict.fromkeys(("random_bits", "random_fold_in", "random_split", "threefry2x32"), 50)
WEIGHTS |= {"sort": 100}
FOREIGN_CALL = 200_000  # About a step of MuJoCo Warp, whose kernels cannot be seen.
GUESSED_PASSES = 16  # Of a loop whose length depends on the data.


def work_in(jaxpr: Jaxpr, is_batched: Sequence[bool] | None = None) -> float:
    """A jaxpr's work for each env, in additions. What follows from no flagged input is free."""
    costs = []

    def count(equation: Equation, reads: list[bool]) -> list[bool]:
        costs.append(_work_in_equation(equation, reads) if any(reads) else 0)
        return [any(reads)] * len(equation.outvars)

    walk(
        jaxpr, itertools.repeat(True) if is_batched is None else is_batched, count, lambda _: False
    )
    return sum(costs)


def _work_in_equation(equation: Equation, reads: list[bool]) -> float:
    name, jaxprs = equation.primitive.name, inner_jaxprs(equation)
    if name == "ffi_call":
        return FOREIGN_CALL
    if name in CALLS:
        return work_in(jaxprs[0], reads)
    if jaxprs and not name.startswith(("scatter", "reduce")):
        # Under `vmap` every branch runs, but only one of those for each back end is compiled.
        combined: Any = max if equation.params.get("branches_platforms") else sum
        passes = GUESSED_PASSES if name == "while" else _known(equation.params.get("length", 1))
        return passes * combined(map(work_in, jaxprs))
    results, first = _size(equation.outvars[:1]), _size(equation.invars[:1])
    if name in ("dot_general", "conv_general_dilated"):
        # For a product of matrices, this is the count of its multiplications.
        return math.sqrt(results * first * _size(equation.invars[1:]))
    return first if name.startswith(("reduce", "arg")) else WEIGHTS.get(name, 1) * results


def _size(atoms: Sequence[Any]) -> int:
    return sum(math.prod(map(_known, getattr(x.aval, "shape", ()))) for x in atoms)


def _known(size: Any) -> int:
    """Under `jax.export` a size may be a symbol."""
    return 1 if jax.export.is_symbolic_dim(size) else size
