"""Guards around tracing: when not to trace, what a trace may not do, and loops in `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxframes.base.trees import PyTree, Tree, indexed


def jit_is_off() -> bool:
    """Tracing would then break the Python branches that people add when they debug."""
    return jax.config.values["jax_disable_jit"]


def without_side_effects(fn: Callable[..., Any], reason: str) -> Callable[..., Any]:
    """`fn`, for calls whose result may be thrown away. It is traced once, however often called."""
    jitted = jax.jit(fn, inline=True)

    def call(*args: PyTree) -> Any:
        if not jit_is_off():
            refuse_side_effects(jax.make_jaxpr(jitted)(*args), reason)
        return jitted(*args)

    return call


def refuse_side_effects(jaxpr: Any, reason: str) -> None:
    if any("IOEffect" in type(effect).__name__ for effect in jaxpr.effects):
        raise ValueError(
            f"The env has side effects (io_callback), but {reason}, and they would happen too "
            "often. Keep the env pure, and log with jax.debug.callback."
        )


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
    carry = steady_carry(lambda carry: body(carry, indexed(xs, 0))[0], carry)
    return jax.lax.scan(body, carry, xs, **options)
