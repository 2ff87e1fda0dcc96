"""Gives the envs that ended a new start: masked, lazily, or in whichever way is faster.

A start that may be lazy is a JAX primitive, so that it sees the whole batch under any `vmap`, and
has the masked derivative at any order. A `custom_jvp` would be dropped from a scan that is
differentiated twice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.keys import EnvKey
from jaxframes.base.tracing import refuse_side_effects, steady_carry, without_side_effects
from jaxframes.base.trees import Tree, repeated, select
from jaxframes.internals import jaxprs
from jaxframes.internals.dataflow import Dataflow
from jaxframes.internals.primitives import primitive
from jaxframes.pipe.lazy_rows import Arrays, Batched, for_every_row, for_flagged_rows
from jaxframes.pipe.start_plan import StartPlan, Strategy, lazy_plan

# These look at each operation, and cannot see into a primitive.
DEBUG_MODES = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs", "jax_debug_key_reuse"
ALWAYS_STARTS = "a masked reset starts an episode at every step"


def with_fresh_starts(
    start: Callable[[], Tree],
    ended: jax.Array,
    current: Tree,
    strategy: Strategy,
    step: Callable[[], object],
    key_origin: EnvKey | None = None,
) -> Tree:
    """`select(ended, start(), current)` for one env. `step` is only traced, to weigh its cost."""
    if strategy == "masked" or any(jax.config.values[mode] for mode in DEBUG_MODES):
        return select(ended, without_side_effects(start, ALWAYS_STARTS)(), current)
    jaxpr, operands, shapes = jaxprs.trace_needed(start)
    batch, operands = _one_row(jaxpr, operands, key_origin)
    # Only a select promotes, where a start has other dtypes than a step.
    is_alike = jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), shapes, current)
    plan = lazy_plan(jaxpr, strategy, step) if jax.tree.all(is_alike) else None
    if not (plan and plan.is_forced):
        refuse_side_effects(jaxpr, ALWAYS_STARTS)
    old, structure = jax.tree.flatten(current)
    masked = functools.partial(for_every_row, batch, operands, ended)
    if plan is None:
        return structure.unflatten(masked(old))
    old = steady_carry(masked, old)  # Inside shard_map, it then has the result's type.
    return structure.unflatten(_restart(*operands, ended, *old, batch=batch, plan=plan))


def _one_row(jaxpr: Any, operands: Arrays, origin: EnvKey | None) -> tuple[Batched, Arrays]:
    """A lazy start derives its env's key again, so that XLA can drop those of the other envs."""
    size, places = len(operands), [i for i, x in enumerate(operands) if origin and x is origin.own]
    start = jax.jit(lambda *given: jaxprs.run(jaxpr, *given[:size]), inline=True)  # Traced once.

    def with_own_key(*given: jax.Array) -> Arrays:
        key = jax.random.fold_in(*given[size:])
        return start(*(key if i in places else x for i, x in enumerate(given)))

    lazily: Callable[..., Arrays] = start
    is_split_by_folding = jax.config.values["jax_threefry_partitionable"]
    if origin and places and is_split_by_folding and origin.own.dtype.name == "key<fry>":
        lazily, operands = with_own_key, [*operands, origin.batch_key, origin.number]
    return Batched(start, lazily, jaxpr, (), ((),) * len(operands)), operands


def _parts(inputs: Sequence[Any], batch: Batched) -> tuple[list[Any], Any, list[Any]]:
    """Splits the primitive's inputs into the start's operands, the flag, and the env's values."""
    size = len(batch.axes)
    return list(inputs[:size]), inputs[size], list(inputs[size + 1 :])


def _masked(*inputs: jax.Array, batch: Batched, plan: StartPlan) -> Arrays:
    return for_every_row(batch, *_parts(inputs, batch))


def _as_planned(*inputs: jax.Array, batch: Batched, plan: StartPlan, cpu: bool = False) -> Arrays:
    if not (chunk := plan.chunk(batch, on_cpu=cpu)):
        return _masked(*inputs, batch=batch, plan=plan)
    # A CPU computes an observation more slowly into a flat row. To scatter into anything else, a
    # TPU pads it many times over.
    return for_flagged_rows(batch, *_parts(inputs, batch), chunk=chunk, flat=not cpu)


def _batching_rule(
    inputs: Arrays, axes: Sequence[int | None], *, batch: Batched, plan: StartPlan
) -> tuple[Arrays, list[Any]]:
    """Each `vmap` joins the batch, so that the envs of all of them share the chunks."""
    if all(axis is None for axis in axes):
        return (new := _restart(*inputs, batch=batch, plan=plan)), [None] * len(new)
    refuse_side_effects(batch.jaxpr, "a lazy reset starts whole chunks of envs")
    pairs = zip(inputs, axes, strict=True)
    inputs = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    axes, count = [None if axis is None else 0 for axis in axes], len(batch.axes)
    mapped = jax.typeof(inputs[axes.index(0)])
    # Rows cannot be gathered across an explicit mesh, nor a symbolic batch be cut into chunks.
    if any(mapped.sharding.spec[:1]) or jax.export.is_symbolic_dim(size := mapped.shape[0]):
        new = jax.vmap(functools.partial(_masked, batch=batch, plan=plan), tuple(axes))(*inputs)
        return new, [0] * len(new)
    pairs = zip(inputs[count:], axes[count:], strict=True)
    rest = [repeated(x, size) if axis is None else x for x, axis in pairs]
    wider = batch.under_vmap(size, [axis == 0 for axis in axes[:count]])
    return (new := _restart(*inputs[:count], *rest, batch=wider, plan=plan)), [0] * len(new)


def _jvp_rule(
    inputs: Arrays, tangents: Sequence[Any], *, batch: Batched, plan: StartPlan
) -> tuple[Arrays, list[Any]]:
    """The masked derivative. A loop whose length depends on the data has none in reverse mode."""
    operands, ended, old = _parts(inputs, batch)
    operand_tangents, _, old_tangents = _parts(tangents, batch)
    if moving := {i: x for i, x in enumerate(operand_tangents) if x is not None}:
        fresh, fresh_tangents = _start_jvp(batch.on_all_rows, operands, moving)
        new = select(ended, fresh, old)
    else:  # As for a policy's gradient: the start itself can stay lazy.
        new, fresh_tangents = _restart(*inputs, batch=batch, plan=plan), [None] * len(old)

    def chosen(x: jax.Array, *both: jax.Array | None) -> Any:
        if all(one is None for one in both):
            return None
        return select(ended, *(jnp.zeros_like(x) if one is None else one for one in both))

    return new, list(map(chosen, new, fresh_tangents, old_tangents))


def _start_jvp(
    start: Callable[[Arrays], Arrays], operands: Arrays, moving: dict[int, jax.Array]
) -> tuple[Arrays, list[Any]]:
    """`jax.jvp`, with None for a tangent that is always zero: 0 times an infinite slope is NaN."""

    def moved(some: dict[int, jax.Array]) -> Arrays:
        return start([some.get(i, x) for i, x in enumerate(operands)])

    def forward(tangents: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        return jax.jvp(moved, ({i: operands[i] for i in tangents},), (tangents,))

    (fresh, tangents), flow = forward(moving), Dataflow(forward, moving)
    return fresh, [x if flow.reads(1, i) else None for i, x in enumerate(tangents)]


_restart = primitive(
    "fresh_starts",
    lambda *types, batch, plan: (_parts(types, batch)[2], batch.jaxpr.effects),
    _batching_rule,
    _jvp_rule,
    compute=_as_planned,
    on_cpu=lambda *inputs, **params: _as_planned(*inputs, **params, cpu=True),
    plainly=_masked,
)
