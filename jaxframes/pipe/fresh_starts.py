"""Gives the envs that ended a new start: masked, lazily, or in whichever way is faster.

It is a JAX primitive, so that it sees the whole batch under any `vmap`, and has the masked
derivative at any order. A `custom_jvp` would be dropped from a scan that is differentiated twice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxframes.base.dataflow import Dataflow
from jaxframes.base.keys import EnvKey, can_derive
from jaxframes.base.platforms import by_platform
from jaxframes.base.tracing import (
    jit_is_off,
    refuse_side_effects,
    steady_carry,
    traced_with_closure,
)
from jaxframes.base.trees import Tree, repeated, select
from jaxframes.pipe.lazy_rows import Arrays, Batched, for_every_row, for_flagged_rows
from jaxframes.pipe.start_plan import StartPlan, Strategy, lazy_plan


def with_fresh_starts(
    start: Callable[[], Tree],
    ended: jax.Array,
    current: Tree,
    strategy: Strategy,
    step_work: Callable[[], float],
    key_origin: EnvKey | None = None,
) -> Tree:
    """`select(ended, start(), current)` for one env. `step_work` gives the cost of its step."""
    if jit_is_off():  # Tracing would break the Python branches that people add when they debug.
        return select(ended, start(), current)
    program, operands, shapes = traced_with_closure(start)
    batch, operands = _one_row(program, operands, key_origin)
    # Only a select promotes, where a start has other dtypes than a step.
    is_alike = jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), shapes, current)
    plan = lazy_plan(program, strategy if jax.tree.all(is_alike) else "masked", step_work)
    if not (plan and plan.is_forced):
        refuse_side_effects(program, "a masked reset starts an episode at every step")
    old, structure = jax.tree.flatten(current)
    masked = functools.partial(for_every_row, batch, operands, ended)
    if plan is None:
        return structure.unflatten(masked(old))
    old = steady_carry(masked, old)  # Inside shard_map, it then has the result's type.
    return structure.unflatten(_restart.bind(*operands, ended, *old, batch=batch, plan=plan))


def _one_row(program: Any, operands: Arrays, origin: EnvKey | None) -> tuple[Batched, Arrays]:
    """A lazy start derives its env's key again, so that XLA can drop those of the other envs."""
    size, places = len(operands), [i for i, x in enumerate(operands) if origin and x is origin.own]

    @functools.partial(jax.jit, inline=True)  # So that it is traced once.
    def start(*given: jax.Array) -> Arrays:
        return jax.core.eval_jaxpr(program, (), *given[:size])

    def with_own_key(*given: jax.Array) -> Arrays:
        key = jax.random.fold_in(*given[size:])
        return start(*(key if i in places else x for i, x in enumerate(given)))

    lazily: Callable[..., Arrays] = start
    if places and origin and can_derive(origin):
        lazily, operands = with_own_key, [*operands, origin.batch_key, origin.number]
    return Batched(start, lazily, program, (), ((),) * len(operands)), operands


def _parts(inputs: Sequence[Any], batch: Batched) -> tuple[list[Any], Any, list[Any]]:
    """The start's operands, the flag, and the values of an env that goes on."""
    size = len(batch.axes)
    return list(inputs[:size]), inputs[size], list(inputs[size + 1 :])


def _results(*types: Any, batch: Batched, plan: StartPlan) -> tuple[list[Any], Any]:
    return _parts(types, batch)[2], batch.program.effects


def _computed(*inputs: jax.Array, batch: Batched, plan: StartPlan) -> Arrays:
    @functools.cache  # So that back ends which agree share one trace.
    def way(chunks: tuple[int, ...], flat: bool) -> Callable[..., Arrays]:
        if not chunks:
            return functools.partial(for_every_row, batch)
        return functools.partial(for_flagged_rows, batch, chunks=chunks, flat=flat)

    # A CPU computes an observation more slowly into a flat row. To scatter into anything else, a
    # TPU pads it many times over.
    on_cpu, elsewhere = plan.chunks(batch)
    cpu, other = way(on_cpu, False), way(elsewhere, bool(elsewhere and batch.sizes))
    return by_platform(*_parts(inputs, batch), cpu=cpu, gpu=other, tpu=other)


def _under_vmap(
    _: object, inputs: Arrays, axes: Sequence[int | None], *, batch: Batched, plan: StartPlan
) -> tuple[Arrays, list[Any]]:
    """Each `vmap` joins the batch, so that the envs of all of them share the chunks."""
    if all(axis is None for axis in axes):
        return (new := _restart.bind(*inputs, batch=batch, plan=plan)), [None] * len(new)
    refuse_side_effects(batch.program, "a lazy reset starts whole chunks of envs")
    inputs = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(inputs, axes, strict=True)
    ]
    axes = [None if axis is None else 0 for axis in axes]
    mapped = inputs[axes.index(0)]
    if any(
        jax.typeof(mapped).sharding.spec[:1]
    ):  # Rows cannot be gathered across an explicit mesh.
        new = jax.vmap(lambda *x: for_every_row(batch, *_parts(x, batch)), tuple(axes))(*inputs)
        return new, [0] * len(new)
    size = len(batch.axes)
    rest = [
        repeated(x, len(mapped)) if axis is None else x
        for x, axis in zip(inputs[size:], axes[size:], strict=True)
    ]
    wider = batch.under_vmap(len(mapped), [axis == 0 for axis in axes[:size]])
    new = _restart.bind(*inputs[:size], *rest, batch=wider, plan=plan)
    return new, [0] * len(new)


def _with_change(
    inputs: Arrays, tangents: Sequence[Any], *, batch: Batched, plan: StartPlan
) -> tuple[Arrays, list[Any]]:
    """The masked derivative. A loop whose length depends on the data has none in reverse mode."""
    (operands, ended, old), (changes, _, old_changes) = (
        _parts(inputs, batch),
        _parts(tangents, batch),
    )
    if moving := {i: change for i, change in enumerate(changes) if not _is_zero(change)}:
        fresh, fresh_changes = _start_and_change(batch.on_all_rows, operands, moving)
        new = select(ended, fresh, old)
    else:  # As for a policy's gradient: the start itself can stay lazy.
        new, fresh_changes = _restart.bind(*inputs, batch=batch, plan=plan), [None] * len(old)

    def chosen(x: jax.Array, fresh: jax.Array | None, old: Any) -> Any:
        if fresh is None and _is_zero(old):
            return ad.Zero(jax.typeof(x).to_tangent_aval())
        zeros = jnp.zeros_like(x)
        return select(ended, zeros if fresh is None else fresh, zeros if _is_zero(old) else old)

    return new, list(map(chosen, new, fresh_changes, old_changes))


def _is_zero(change: Any) -> bool:
    return isinstance(change, ad.Zero) or change.dtype == jax.dtypes.float0


def _start_and_change(
    start: Callable[[Arrays], Arrays], operands: Arrays, moving: dict[int, jax.Array]
) -> tuple[Arrays, list[Any]]:
    """`jax.jvp`, with None for a change that is always zero: 0 times an infinite slope is NaN."""

    def moved(some: dict[int, jax.Array]) -> Arrays:
        return start([some.get(i, x) for i, x in enumerate(operands)])

    def forward(changes: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        return jax.jvp(moved, ({i: operands[i] for i in changes},), (changes,))

    (fresh, changes), flow = forward(moving), Dataflow(forward, moving)
    return fresh, [x if flow.reads(1, i) else None for i, x in enumerate(changes)]


_restart = Primitive("fresh_starts")
_restart.multiple_results = True
_restart.def_impl(_computed)
_restart.def_effectful_abstract_eval(_results)
mlir.register_lowering(_restart, mlir.lower_fun(_computed))
batching.fancy_primitive_batchers[_restart] = _under_vmap
ad.primitive_jvps[_restart] = _with_change
