"""Registers a primitive of our own with each of JAX's transformations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax._src.checkify import error_checks  # checkify has no public way to add a rule.
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


def primitive(
    name: str,
    types: Rule,
    batching_rule: Rule | None = None,
    jvp_rule: Rule | None = None,
    *,
    compute: Rule | None = None,
    on_cpu: Rule | None = None,
    plainly: Rule | None = None,
) -> Rule:
    """A function that binds a new primitive, and returns a list. Each rule takes its `**params`.

    Args:
        name: What a jaxpr shows.
        types: `(*input types) -> (result types, effects)`.
        batching_rule: `(inputs, axes) -> (results, axes)`, with None for no axis.
        jvp_rule: `(inputs, tangents) -> (results, tangents)`, with None for a zero.
        compute: `(*inputs) -> results`. It is traced when the program is lowered.
        on_cpu: A CPU's way to `compute`. Only the back end that is lowered for has its way traced.
        plainly: The same results without gathering across the batch. It is what checkify sees,
            and what runs where XLA splits the program over several devices.
    """
    new = Primitive(name)
    new.multiple_results = True
    new.def_effectful_abstract_eval(types)
    if batching_rule:
        batching.fancy_primitive_batchers[new] = lambda _, *x, **kw: batching_rule(*x, **kw)
    if jvp_rule:
        ad.primitive_jvps[new] = functools.partial(_jvp, jvp_rule)
    if compute:
        new.def_impl(compute)
        for platform, way in {None: compute, "cpu": on_cpu or compute}.items():
            mlir.register_lowering(new, functools.partial(_lowered, way, plainly or way), platform)
    if plainly:
        error_checks[new] = functools.partial(_checkified, plainly)
    return new.bind


def _jvp(rule: Rule, inputs: Any, tangents: Any, **params: Any) -> tuple[Any, list[Any]]:
    given = [None if type(x) is ad.Zero or x.dtype == jax.dtypes.float0 else x for x in tangents]
    results, tangents = rule(inputs, given, **params)
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
    return results, [zero if x is None else x for x, zero in zip(tangents, zeros, strict=True)]


def _lowered(compute: Rule, plainly: Rule, context: Any, *inputs: Any, **params: Any) -> Any:
    # Inside shard_map the context has no count of devices, and each device has its own rows.
    is_split = getattr(context.module_context.axis_context, "num_devices", 1) > 1
    return mlir.lower_fun(plainly if is_split else compute)(context, *inputs, **params)


def _checkified(plainly: Rule, *args: Any, **params: Any) -> Any:
    """Applies checkify's rule for `jit`. What comes before the inputs differs by version."""
    start = 1 + next(i for i, x in enumerate(args) if isinstance(x, frozenset))  # The checks.
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(plainly, **params)))(*args[start:]).eqns
    return error_checks[call.primitive](*args, **call.params)
