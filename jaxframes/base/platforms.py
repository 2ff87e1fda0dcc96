"""Lets each back end have its own way to compute one result."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxframes.base.trees import Tree
from jaxframes.internals.tracers import row_major


def by_platform(
    *args: Any, cpu: Callable[..., Any], gpu: Callable[..., Any], tpu: Callable[..., Any]
) -> Any:
    """Calls the function for the platform that the program is lowered for.

    The choice is made at lowering, not at tracing, so it also holds for exported programs and for
    a CPU beside an accelerator. No branch is left in the compiled program.
    """
    # Each branch is traced and differentiated, so one that repeats the default is left out.
    special = {name: way for name, way in {"cpu": cpu, "tpu": tpu}.items() if way is not gpu}
    return jax.lax.platform_dependent(*args, default=gpu, **special) if special else gpu(*args)


def tpu_or(tpu: Callable[..., Any], other: Callable[..., Any], *args: Any) -> Any:
    """`tpu(*args)` on a TPU, and `other(*args)` elsewhere."""
    return by_platform(*args, cpu=other, gpu=other, tpu=tpu)


def computed_once(tree: Tree) -> Tree:
    """Keeps a CPU from working these arrays out again inside each kernel that reads them."""

    def as_it_is() -> Tree:
        return tree

    # One barrier for each, so that XLA can still drop those that nothing reads.
    on_cpu = functools.partial(jax.tree.map, jax.lax.optimization_barrier, tree)
    return by_platform(cpu=on_cpu, gpu=as_it_is, tpu=as_it_is)


def in_rows(tree: Tree) -> Tree:
    """Keeps arrays that are gathered from in row-major order.

    A TPU would keep the env axis innermost, and transpose the whole array for each gather.
    """
    return tpu_or(lambda: jax.tree.map(row_major, tree), lambda: tree)
