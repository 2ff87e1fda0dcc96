"""Keeps each env's steps on the device that runs that env."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxframes.base.module import join_arrays, split_arrays
from jaxframes.base.trees import PyTree

Method = Callable[..., PyTree]


def sharded(*, by_env: bool) -> Callable[[Method], Method]:
    """For a module with a `sharding`. `by_env` says that the method's results have an env axis."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(module: Any, *args: PyTree) -> PyTree:
            if (sharding := module.sharding) is None:
                return method(module, *args)

            layout, arrays = split_arrays(module)

            def spec(x: Any) -> PartitionSpec:
                return sharding.spec if by_env and x.ndim else PartitionSpec()

            def placed(arrays: PyTree, *args: PyTree) -> PyTree:
                return jax.tree.map(
                    lambda x: jax.lax.with_sharding_constraint(x, sharding.update(spec=spec(x))),
                    method(join_arrays(layout, arrays), *args),
                )

            if not jax.sharding.get_abstract_mesh().explicit_axes:
                return placed(arrays, *args)
            # Under jax.set_mesh with explicit axes, each gather would need its own annotation.
            automatic = functools.partial(jax.sharding.auto_axes, placed)
            shapes = jax.eval_shape(automatic(out_sharding=PartitionSpec()), arrays, *args)
            return automatic(out_sharding=jax.tree.map(spec, shapes))(arrays, *args)

        return call

    return decorate
