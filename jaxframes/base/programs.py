"""What all that reads a jaxpr needs to know of its operations."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxframes.base.trees import Tree

# Operations that run one inner program on their own inputs, and those that return their inputs.
CALLS = {"jit", "closed_call", "core_call", "remat2"}
CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
UNCHANGED = {"copy", "stop_gradient", "optimization_barrier", "name", "device_put"}
UNCHANGED |= {"layout_constraint", "sharding_constraint"}
# These only move elements. So do those in INDICES, if the inputs that it names are constant.
MOVES = {"reshape", "squeeze", "broadcast_in_dim", "slice", "concatenate", "split", "pad", "rev"}
MOVES |= {"stack", "unstack", "tile"}
INDICES = {"select_n": slice(0, 1), "gather": slice(1, 2), "scatter": slice(1, 2)}
INDICES |= {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}


def inner_programs(equation: JaxprEqn) -> list[Jaxpr]:
    return [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]


def has_unseen_memory(equation: JaxprEqn) -> bool:
    """Whether its results may come from a `jax.Ref` or from the host, besides from its inputs."""
    has_ref = any(isinstance(x.aval, jax.ref.AbstractRef) for x in equation.invars)
    return has_ref or equation.primitive.name == "io_callback"


def follows_from(program: Any, inputs: Sequence[bool]) -> list[bool]:
    """For each result, whether it may depend on one of the flagged inputs."""
    program = getattr(program, "jaxpr", program)
    flagged = set(itertools.compress(program.invars, inputs))

    def read(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(x, Literal) and x in flagged for x in atoms]

    for equation in program.eqns:
        if any(flags := read(equation.invars)) or has_unseen_memory(equation):
            is_call = equation.primitive.name in CALLS and not has_unseen_memory(equation)
            results = follows_from(inner_programs(equation)[0], flags) if is_call else None
            flagged.update(itertools.compress(equation.outvars, results or itertools.repeat(True)))
    return read(program.outvars)


def scan_parts(equation: JaxprEqn, inputs: list[Tree]) -> tuple[list[Tree], list[Tree], list[Tree]]:
    """A scan's inputs, as those that stay, the carry, and those that it runs along."""
    # JAX's versions describe the carry differently. What is scanned over has one more axis.
    body = equation.params["jaxpr"]
    sides: Any = (equation.invars, body.in_avals), (equation.outvars, body.out_avals)
    end, carried = (sum(map(lambda a, b: a.aval.ndim == b.ndim, *side)) for side in sides)
    return inputs[: end - carried], inputs[end - carried : end], inputs[end:]


def value_of(atom: Any, known: Mapping[Any, Tree]) -> Tree | np.ndarray:
    dtype = atom.aval.dtype
    return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else known[atom]


def evaluated(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    results = equation.primitive.bind(*map(jnp.asarray, inputs), **equation.params)
    return results if equation.primitive.multiple_results else [results]
