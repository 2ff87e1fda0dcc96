"""Jits a module's methods, so that a loop in a notebook does not compile at every call.

A user's function may read a setting that changes between the runs of a sweep. So a module that
holds a user's code shares its programs only with its own copies, and they are freed with it.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxframes.base.module import Module, Programs, join_arrays, programs_of, split_arrays
from jaxframes.base.ownership import holds_users_code
from jaxframes.base.static import Static

Function = TypeVar("Function", bound=Callable[..., Any])
MAX_PROGRAMS = 256  # A module's Python numbers are static, so a sweep over one makes many.
# The programs of the outermost call, which also serve the modules that it traces.
_outermost = contextvars.ContextVar[Programs]("outermost")


def compiled(method: Function) -> Function:
    """Jits a function of a module. Its Python numbers stay so, as they would without this."""

    @functools.wraps(method)
    def call(module: Module, *args: Any) -> Any:
        programs, (layout, arrays) = _outermost.get(programs_of(module)), split_arrays(module)
        if (jitted := programs.get((method, layout))) is None:
            if len(programs) >= MAX_PROGRAMS:
                programs.clear()
            make: Any = _jitted if holds_users_code(layout) else _shared
            jitted = programs[method, layout] = make(method, layout)
        token = _outermost.set(programs)
        try:
            return jitted(arrays, args)
        finally:
            _outermost.reset(token)

    return cast(Function, call)


def _jitted(method: Callable[..., Any], layout: Static) -> Callable[..., Any]:
    # The layout is no argument, since JAX's caches would then keep the module alive.
    def run(arrays: list[Any], args: Any) -> Any:
        return method(join_arrays(layout, arrays), *args)

    run.__name__ = method.__name__
    return jax.jit(run)


_shared = functools.lru_cache(MAX_PROGRAMS)(_jitted)
