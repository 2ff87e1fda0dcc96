"""Keeps MuJoCo Warp's contacts out of the state, since they belong to the batch and to no one env.

No select can choose them by env. Warp finds them anew in each call, so it is lent blank ones.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, Tree, leaf_name, map_nodes, nodes, zeros_like
from jaxframes.core.specs import shapes_of
from jaxframes.internals.dataflow import BlankBuffers
from jaxframes.internals.primitives import primitive

USE_SENSORS = "Add a contact sensor to the model, and read data.sensordata"
TOO_MANY_CONTACTS = 0b1100  # The bits of `overflow` for the broad and the narrow phase.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LeftOut:
    like: jax.ShapeDtypeStruct

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This state lacks the contacts that MuJoCo Warp's batch shares. {USE_SENSORS}. Call "
            "mjx only in a jf.Adapter, or in the function of a Rewrite, a Perturb or a StartFrom."
        )


def _warp(name: str) -> Any:
    """A name from Warp's types, which are loaded wherever there is such data."""
    return getattr(sys.modules.get("mujoco.mjx.warp.types"), name, ())


def without_contacts(tree: Tree) -> Tree:
    """`tree` in new containers, and with only the arrays that are one env's."""

    def stripped(data: Any) -> Any:
        shared = (x for x in _warp("DATA_NON_VMAP") if hasattr(getattr(data, x), "dtype"))
        return data.replace(**{name: LeftOut(shapes_of(getattr(data, name))) for name in shared})

    return map_nodes(stripped, tree, _warp("DataWarp"))


def call_with_blanks(owner: str, fn: Callable[[Any], Tree], tree: PyTree) -> Tree:
    """`fn(tree)` without contacts, for a function that may call mjx but may not read them."""
    if not (shapes := [x.like for x in nodes(tree, LeftOut)]):
        return fn(without_contacts(tree))  # For its new containers.

    def with_constants(data: Any) -> Any:
        row, column = jnp.divmod(jnp.arange(data.cdof_tri_row.size, dtype="int32"), data.nvmax_pad)
        return data.replace(cdof_tri_row=row, cdof_tri_col=column)

    def call(blanks: list[jax.Array]) -> Tree:
        arrays = iter(blanks)
        whole = map_nodes(lambda _: next(arrays), tree, LeftOut)
        return without_contacts(fn(map_nodes(with_constants, whole, _warp("DataWarp"))))

    flow = BlankBuffers(call, shapes)
    if any(type(effect).__name__ == "FfiEffect" for effect in flow.jaxpr.effects):
        raise ValueError(
            f"{owner} uses MuJoCo Warp's renderer, which draws a whole batch and no single env. "
            "Observe the state instead, as with Playground's vision=False."
        )
    if any(result.reads & flow.sources for result in flow.flows.values()):
        raise ValueError(f"{owner} reads the contacts of MuJoCo Warp's whole batch. {USE_SENSORS}.")
    return call(zeros_like(shapes))


def checked_step(owner: str, step: Callable[..., Any], key: jax.Array, *inputs: PyTree) -> Any:
    """`step(key, state, action, params)`, or an error where Warp would give wrong values."""
    state, action, params = inputs
    if nodes(state, LeftOut):
        named = {leaf_name("params", at): x for at, x in jax.tree.leaves_with_path(params)}
        traced = {name: x for name, x in named.items() if checks.is_traced(x)}
        free = tuple((x, _warp("_BATCH_DIM")["Model"].get(x.split(".")[-1], True)) for x in traced)
        _check(*traced.values(), *jax.tree.leaves((state, action)), may_vary=free)
    state, timestep = call_with_blanks(owner, lambda x: step(key, x, action, params), state)
    for data in (x for x in nodes(state, _warp("DataWarp")) if x.naconmax):
        fix = f"MuJoCo Warp dropped contacts. Raise naconmax={data.naconmax}, which all envs share."
        timestep = checks.guarded(timestep, (data.overflow & TOO_MANY_CONTACTS).any(), fix)
    return state, timestep


def _batching_rule(inputs: Any, axes: Any, *, may_vary: Any) -> tuple[list[Any], list[Any]]:
    """Warp joins all `vmap`s into one, and would deal an outer one's values out to the envs."""
    varies = tuple((x, axis is not None) for (x, _), axis in zip(may_vary, axes, strict=False))
    for name in (x for x, does in varies if does and (x, False) in may_vary):
        raise ValueError(
            f"MuJoCo Warp cannot vary {name} in this way. It takes one value for all envs or, for "
            "most fields, one for each. Pass those to vectorize, or use impl='jax'."
        )
    return _check(*inputs, may_vary=may_vary if set(axes) == {None} else varies), []


def _no_derivative(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("MuJoCo Warp has no derivative. Use impl='jax', or jax.lax.stop_gradient.")


_check = primitive(
    "warp", lambda *_, **k: ([], set()), _batching_rule, _no_derivative, compute=lambda *_, **k: []
)
