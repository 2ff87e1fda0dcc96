"""The immutable pytree that every env and transform is."""

import abc
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Self, TypeVar, cast

import jax
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def fingerprint(value: Any) -> Any:
    """A hashable snapshot, equal for values that would trace to the same program."""
    if isinstance(value, Mapping):
        return type(value), tuple((key, fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(fingerprint, value))
    if isinstance(value, functools.partial):
        return fingerprint((value.func, value.args, value.keywords))
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        return value.dtype, value.shape, np.asarray(value).tobytes()
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


@jax.tree_util.register_static
class Static:
    """Carries any value through jit as tree structure, and compares by `key`."""

    def __init__(self, value: Any, key: Hashable = None) -> None:
        self.value = value
        self.key = fingerprint(value) if key is None else key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key

    def __repr__(self) -> str:
        return repr(self.value)


def _holds_numbers(value: Any) -> bool:
    parts = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, Module))
    numbers = (Module, float, np.floating, np.ndarray, jax.Array)
    counts = (int, np.integer, np.bool_)
    return any(isinstance(part, numbers) for part in parts) and all(
        isinstance(part, numbers + counts) for part in parts
    )


class _SealAfterInit(abc.ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__call__(*args, **kwargs)
        module._seal()
        return module


class Module(metaclass=_SealAfterInit):
    """An immutable pytree, made of the attributes that `__init__` sets.

    Attributes that hold floats, arrays or other modules are leaves. The rest (counts, flags,
    names, functions) are static. `leaf_fields` and `static_fields` name the exceptions.
    """

    leaf_fields: ClassVar[tuple[str, ...]] = ()
    static_fields: ClassVar[tuple[str, ...]] = ()
    _layout: tuple[tuple[str, ...], Static]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Not register_dataclass: there, classes with equal fields have equal tree structures,
        # and jit can run one class's program for another.
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _seal(self) -> None:
        # Decided once, since JAX later puts placeholders of any type where the leaves were.
        fields = {name: value for name, value in vars(self).items() if name != "_layout"}
        leaves = tuple(
            name
            for name, value in fields.items()
            if name in self.leaf_fields
            or (name not in self.static_fields and _holds_numbers(value))
        )
        static = {name: value for name, value in fields.items() if name not in leaves}
        vars(self)["_layout"] = leaves, Static(static)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Hashable]:
        names = self._layout[0]
        return [(jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in names], self._layout

    @classmethod
    def _unflatten(cls, layout: Any, leaves: Any) -> Self:
        module = object.__new__(cls)
        names, static = layout
        vars(module).update(static.value, **dict(zip(names, leaves, strict=True)), _layout=layout)
        return module

    def _replace(self, **changes: Any) -> Self:
        module = object.__new__(type(self))
        vars(module).update(vars(self), **changes)
        module._seal()
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        if "_layout" in vars(self):
            raise AttributeError(
                f"Cannot set {name}={value!r}: a {type(self).__name__} is immutable. "
                "Build a new one."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown: list[str] = []
        for name, parameter in inspect.signature(type(self).__init__).parameters.items():
            if not hasattr(self, name):
                continue
            value = getattr(self, name)
            if parameter.kind is parameter.VAR_POSITIONAL:
                shown += map(_brief, value)
            elif parameter.default is parameter.empty:
                shown.append(_brief(value))
            elif _brief(value) != _brief(parameter.default):
                shown.append(f"{name}={_brief(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        return np.array2string(np.asarray(value), threshold=6, separator=", ")
    return value.name if isinstance(value, np.dtype) else getattr(value, "__name__", repr(value))


def split_arrays(module: Module) -> tuple[Static, list[Any]]:
    """Parts what a trace must leave alone, the structure and the Python numbers, from the rest."""
    leaves, structure = jax.tree.flatten(module)
    numbers = [leaf if isinstance(leaf, int | float) else None for leaf in leaves]
    arrays = [None if isinstance(leaf, int | float) else leaf for leaf in leaves]
    return Static((structure, numbers)), arrays


def join_arrays(layout: Static, arrays: list[Any]) -> Any:
    structure, numbers = layout.value
    return structure.unflatten(a if n is None else n for a, n in zip(arrays, numbers, strict=True))


def compiled(method: Function) -> Function:
    """Jits a module's method, so that a loop in a notebook does not compile at every call.

    The module's Python numbers stay Python numbers, as they would be without this.
    """

    def run(layout: Static, arrays: list[Any], args: Any) -> Any:
        return method(join_arrays(layout, arrays), *args)

    run.__name__ = method.__name__
    jitted = jax.jit(run)

    @functools.wraps(method)
    def call(module: Module, *args: Any) -> Any:
        return jitted(*split_arrays(module), args)

    return cast(Function, call)
