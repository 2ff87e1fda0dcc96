"""Notes the variables that a user's functions read, which `jit` would take for constant."""

import dis
import functools
import hashlib
import itertools
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax

from jaxframes.base.static import MAX_DEPTH, fingerprint

LIBRARIES = ("jaxframes", "jax", "flax", "numpy")
# A variable that is only added to is a log, and no setting.
WRITES = {"append", "extend", "add", "put", "write"}
OBJECT_DEPTH = 4  # A closure may hold anything, so look less far into it.


def outside_reads(modules: Iterable[Any]) -> str | None:
    """A digest of what these modules' functions and methods read now, if they read anything."""
    seen: set[types.FunctionType] = set()
    reads = tuple(x for module in modules for fn in _functions_of(module) for x in _reads(fn, seen))
    return hashlib.sha1(repr((hash(reads), reads)).encode()).hexdigest() if reads else None


def _functions_of(module: Any) -> Iterator[Any]:
    own_classes = (x for x in type(module).__mro__ if _is_users(x))
    yield from vars(module).values()
    yield from (method for kind in own_classes for method in vars(kind).values())


def _is_users(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] not in (*LIBRARIES, "builtins", "abc", "typing")


def _reads(fn: Any, seen: set[types.FunctionType]) -> Iterator[Hashable]:
    while isinstance(fn, functools.partial | types.MethodType | property):
        fn = getattr(fn, "func", None) or getattr(fn, "__func__", None) or fn.fget  # type: ignore[union-attr]
    if not isinstance(fn, types.FunctionType) or fn in seen or not _is_users(fn):
        return
    seen.add(fn)
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    enclosed = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    for is_global, name, attribute in _loads(fn.__code__):
        value = (fn.__globals__ if is_global else enclosed).get(name)
        if isinstance(value, types.ModuleType | type):  # Either may hold settings.
            value = vars(value).get(attribute)
        if isinstance(value, types.FunctionType):
            is_helper = not is_global or value.__globals__ is fn.__globals__
            yield from (value.__code__, *_reads(value, seen)) if is_helper else ()
        elif value is not None and not isinstance(value, types.ModuleType | jax.core.Tracer):
            yield name, fingerprint(value, MAX_DEPTH - OBJECT_DEPTH)


@functools.lru_cache(maxsize=4096)
def _loads(code: types.CodeType) -> tuple[tuple[bool, str, str], ...]:
    """For each variable from outside: whether it is global, its name, and any attribute read."""
    loads = [
        (
            load.opname == "LOAD_GLOBAL",
            load.argval,
            then.argval if "ATTR" in then.opname or "METHOD" in then.opname else "",
        )
        for load, then in itertools.pairwise(dis.get_instructions(code))
        if load.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
    ]
    loads += [
        x for inner in code.co_consts if isinstance(inner, types.CodeType) for x in _loads(inner)
    ]
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    written = {x.argval for x in dis.get_instructions(code) if x.opname in stores}
    return tuple(dict.fromkeys(x for x in loads if x[1] not in written and x[2] not in WRITES))
