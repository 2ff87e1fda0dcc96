"""Keeps each env's steps on the device that runs that env."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jax.tree_util import KeyPath

from jaxframes.base.compiled import compiled
from jaxframes.base.meshes import is_explicit
from jaxframes.base.module import join_arrays, split_arrays
from jaxframes.base.trees import PyTree, entry_path

Method = Callable[..., PyTree]


def compiled_on_devices(*, by_env: bool) -> Callable[[Method], Method]:
    """`compiled`, for a module with a `sharding`. With `by_env`, the method returns a buffer."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(module: Any, *args: PyTree) -> PyTree:
            if (sharding := module.sharding) is None:
                return method(module, *args)

            layout, arrays = split_arrays(module)

            def spec(path: KeyPath, x: Any) -> PartitionSpec:
                if not (by_env and x.ndim):
                    return PartitionSpec()
                is_time_major = entry_path(path)[0] in ("rows", "columns")
                return PartitionSpec(None, *sharding.spec) if is_time_major else sharding.spec

            def placed(arrays: PyTree, *args: PyTree) -> PyTree:
                result = method(join_arrays(layout, arrays), *args)
                places = jax.tree.map_with_path(lambda *x: sharding.update(spec=spec(*x)), result)
                return jax.lax.with_sharding_constraint(result, places)

            if not is_explicit():
                return placed(arrays, *args)
            # Under jax.set_mesh with explicit axes, each gather would need its own annotation.
            automatic = functools.partial(jax.sharding.auto_axes, placed)
            shapes = jax.eval_shape(automatic(out_sharding=PartitionSpec()), arrays, *args)
            return automatic(out_sharding=jax.tree.map_with_path(spec, shapes))(arrays, *args)

        return compiled(call)

    return decorate
