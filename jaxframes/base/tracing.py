"""Learns what a function does by tracing it, so that its author need not declare it."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters.partial_eval import dce_jaxpr

from jaxframes.base.programs import inner_programs
from jaxframes.base.static import fingerprint
from jaxframes.base.trees import PyTree, Tree


def jit_is_off() -> bool:
    return jax.config.values["jax_disable_jit"]


def depends_on(fn: Callable[..., PyTree], tested: PyTree, *others: PyTree) -> bool:
    """Whether `fn(tested, *others)` is computed from `tested`. Shapes will do as arguments."""
    program = jax.make_jaxpr(fn)(tested, *others).jaxpr
    _, used = dce_jaxpr(program, [True] * len(program.outvars))
    return any(used[: len(jax.tree.leaves(tested))])


def inputs_needed(fn: Callable[..., tuple[PyTree, PyTree]], *inputs: PyTree) -> PyTree:
    """A flag for each input leaf: whether the second result needs it, now or in any later call.

    The first result is the next call's first input.
    """
    program, num_carried = jax.make_jaxpr(fn)(*inputs).jaxpr, len(jax.tree.leaves(inputs[0]))
    wanted = [i >= num_carried for i in range(len(program.outvars))]
    while True:
        _, used = dce_jaxpr(program, wanted)
        if used[:num_carried] == wanted[:num_carried]:
            return jax.tree.structure(inputs).unflatten(used)
        wanted[:num_carried] = used[:num_carried]


def constant_result(fn: Callable[..., jax.Array], *shapes: PyTree) -> int | None:
    """The integer that `fn` returns whatever its arguments, or None if it depends on them."""
    program = jax.make_jaxpr(fn)(*shapes)
    needed, used = dce_jaxpr(program.jaxpr, [True])
    if any(used):
        return None
    with jax.core.eval_context():  # Also while a caller is being traced.
        return int(jax.core.eval_jaxpr(needed, program.consts)[0])


def same_result(a: Callable[..., jax.Array], b: Callable[..., jax.Array], *shapes: PyTree) -> bool:
    """Whether two functions give one constant, or compute their result in one way."""

    def essence(fn: Callable[..., jax.Array]) -> Hashable:
        closed = jax.make_jaxpr(fn)(*shapes)
        program = closed.jaxpr.replace(
            constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
        )
        needed, used = dce_jaxpr(program, [True])
        consts = list(itertools.compress(closed.consts, used))
        inputs = tuple(used[len(closed.consts) :])
        if any(inputs) or any(x.primitive.name == "opaque" for x in needed.eqns):
            return str(needed), inputs, fingerprint(consts)
        with jax.core.eval_context():  # Also while a caller is being traced.
            return fingerprint(jnp.asarray(jax.core.eval_jaxpr(needed, (), *consts)[0]))

    return essence(a) == essence(b)


def without_side_effects(fn: Callable[..., Any], reason: str) -> Callable[..., Any]:
    """`fn`, for calls whose result may be thrown away. It is traced once, however often called."""
    jitted = jax.jit(fn, inline=True)

    def call(*args: PyTree) -> Any:
        # Tracing would break the Python branches that people add when they debug without jit.
        if not jit_is_off():
            refuse_side_effects(jax.make_jaxpr(jitted)(*args), reason)
        return jitted(*args)

    return call


def refuse_side_effects(program: Any, reason: str) -> None:
    if any("IOEffect" in type(effect).__name__ for effect in program.effects):
        raise ValueError(
            f"The env has side effects (io_callback), but {reason}, and they would happen too "
            "often. Keep the env pure, and log with jax.debug.callback."
        )


def traced_with_closure(fn: Callable[[], Tree]) -> tuple[Any, list[jax.Array], Tree]:
    """A jaxpr of `fn()` whose inputs are what it closes over, those values, and its shapes."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
    program = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
    needed, used = dce_jaxpr(program, [True] * len(program.outvars))
    return needed, list(itertools.compress(closed.consts, used)), shapes


_exit = Primitive("exit")
_exit.multiple_results = True
_exit.def_abstract_eval(lambda *_, structure: [])


def exit_with(value: PyTree) -> None:
    """Marks the place where `until_exit` stops, outside any loop, branch or `jit`."""
    leaves, structure = jax.tree.flatten(value)
    _exit.bind(*leaves, structure=structure)


def until_exit(fn: Callable[[], object]) -> PyTree:
    """Runs `fn` up to its `exit_with`, and returns what that was given."""
    closed = jax.make_jaxpr(fn)()
    end, mark = next((i, x) for i, x in enumerate(closed.eqns) if x.primitive is _exit)
    head = closed.jaxpr.replace(eqns=closed.eqns[:end], outvars=mark.invars)
    return mark.params["structure"].unflatten(jax.core.eval_jaxpr(head, closed.consts))


def silently(fn: Callable[[], Tree], reason: str) -> Tree:
    """`fn()`, without its prints and logs, and without whatever else its result does not need."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)()
    quiet = _without_effects(program.jaxpr)
    needed, _ = dce_jaxpr(quiet, [True] * len(quiet.outvars), instantiate=True)
    if "io_callback" in _operations(needed):
        raise ValueError(
            f"A transform takes an action from an io_callback, but {reason}, so it would be called "
            "twice. Call it in the policy."
        )
    if _operations(needed) & {"get", "swap", "freeze"}:
        raise ValueError(
            f"A transform passes an action through a jax.Ref, but {reason}, which drops writes. "
            "Write it with x.at[...].set, or do it in the policy."
        )
    results = jax.core.eval_jaxpr(needed, program.consts)
    return jax.tree.structure(shapes).unflatten(results)


def _without_effects(program: Any) -> Any:
    if not getattr(program, "effects", None):
        return program
    if hasattr(program, "map_jaxpr") and program.jaxpr is not program:
        return program.map_jaxpr(_without_effects)
    equations = [
        x.replace(effects=set(), params=jax.tree.map(_without_effects, x.params))
        if x.effects
        else x
        for x in program.eqns
        if x.outvars
    ]
    return program.replace(eqns=equations, effects=set())


def _operations(program: Any) -> set[str]:
    inner = (_operations(x) for equation in program.eqns for x in inner_programs(equation))
    return {equation.primitive.name for equation in program.eqns}.union(*inner)


def _varying(aval: Any) -> frozenset[Any]:
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma  # The name before jax 0.10.


def steady_carry(body: Callable[[PyTree], PyTree], carry: Tree) -> Tree:
    """A loop's first carry, marked as varying over the mesh axes that `body` makes it vary over.

    Inside `jax.shard_map`, a counter that starts as a constant would otherwise change its type.
    """
    while jax.sharding.get_abstract_mesh().manual_axes:
        leaves, structure = jax.tree.flatten(carry)
        pairs = zip(leaves, jax.make_jaxpr(body)(carry).out_avals, strict=True)
        missing = [tuple(_varying(new) - _varying(jax.typeof(old))) for old, new in pairs]
        if not any(missing):
            break
        pairs = zip(leaves, missing, strict=True)
        carry = structure.unflatten(jax.lax.pcast(x, axes, to="varying") for x, axes in pairs)
    return carry


def scan(
    body: Callable[..., Any], carry: PyTree, xs: PyTree = None, **options: Any
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, which also runs inside a user's `jax.shard_map`."""
    carry = steady_carry(lambda carry: body(carry, jax.tree.map(lambda x: x[0], xs))[0], carry)
    return jax.lax.scan(body, carry, xs, **options)
