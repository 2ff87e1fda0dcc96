"""The immutable pytree that every env and transform is."""

import abc
import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import jax
import numpy as np

from jaxframes.base.configs import taking_configs
from jaxframes.base.static import Static, fingerprint
from jaxframes.base.trees import Tree, is_key, nodes
from jaxframes.internals.tracers import Tracer

BOOKKEEPING = "_layout", "_programs"


class Programs(dict[Hashable, Callable[..., Any]]):
    """The jitted methods of one construction of a module. Tree structures ignore them."""

    is_cache = True

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Programs, ()


def programs_of(module: "Module") -> Programs:
    return module._programs  # noqa: SLF001


def _holds_numbers(value: object) -> bool:
    parts = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, Module))
    numbers = (Module, float, np.floating, np.ndarray, jax.Array)
    counts = (int, np.integer, np.bool_)
    return any(isinstance(part, numbers) for part in parts) and all(
        isinstance(part, numbers + counts) for part in parts
    )


def _sealed(module: Any) -> Any:
    """Sorts a module's attributes into leaves and static values, and makes it immutable."""
    # Decided once, since JAX later puts placeholders of any type where the leaves were.
    fields = {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}
    leaves = tuple(
        name
        for name, value in fields.items()
        if name in module.leaf_fields
        or (name not in module.static_fields and _holds_numbers(value))
    )
    static = {name: value for name, value in fields.items() if name not in leaves}
    carried = static | {"_programs": programs_of(module)}
    vars(module)["_layout"] = leaves, Static(carried, fingerprint(static))
    return module


def assembled(kind: type[Tree], attributes: dict[str, Any]) -> Tree:
    """A module with these attributes, made without its `__init__`."""
    vars(module := object.__new__(kind)).update(attributes)
    return _sealed(module)


class _SealAfterInit(abc.ABCMeta):
    if not TYPE_CHECKING:  # A type checker would take these for each class's constructor.

        def __call__(cls, *args: object, **kwargs: object) -> Any:
            try:
                return _sealed(super().__call__(*args, **kwargs))
            except (TypeError, ValueError) as error:
                is_wrapper = hasattr(cls, "stage") and "env" not in cls.__signature__.parameters
                if is_wrapper and any(hasattr(x, "vectorize") or hasattr(x, "reset") for x in args):
                    fix = f"A transform wraps no env. Write env.pipe({cls.__name__}(...))."
                elif not (fix := vars(cls).get("_usage")):  # A subclass may take others.
                    raise
                raise TypeError(f"{cls.__name__} does not take these arguments. {fix}") from error

        @property
        def __signature__(cls) -> inspect.Signature:
            has_init = cls.__init__ is not object.__init__
            return inspect.signature(functools.partial(cls.__init__, 0) if has_init else lambda: 0)


class Module(metaclass=_SealAfterInit):
    """An immutable pytree, made of the attributes that `__init__` sets.

    Attributes that hold floats, arrays or other modules are leaves. The rest (counts, flags,
    names, functions) are static. `leaf_fields` and `static_fields` name the exceptions.
    """

    leaf_fields: ClassVar[tuple[str, ...]] = ()
    static_fields: ClassVar[tuple[str, ...]] = ()
    _layout: tuple[tuple[str, ...], Static]
    _sim_only = False

    @functools.cached_property
    def _programs(self) -> "Programs":
        """A copy shares them with its original, and a module that is built anew has none yet."""
        return Programs()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        # A user's own class, or an adapter's backend, may want its config as it is.
        if re.match(r"jaxframes\.(?!adapters)", cls.__module__) and "__init__" in vars(cls):
            setattr(cls, "__init__", taking_configs(cls.__init__))  # noqa: B010 (hidden from jedi)
        # Not register_dataclass: there, classes with equal fields have equal tree structures,
        # and jit can run one class's program for another.
        jax.tree_util.register_pytree_with_keys(cls, cls._with_keys, cls._unflatten, cls._flatten)

    def _flatten(self) -> tuple[list[Any], Hashable]:
        return [vars(self)[name] for name in self._layout[0]], self._layout

    def _with_keys(self) -> tuple[list[tuple[Any, Any]], Hashable]:
        keys = map(jax.tree_util.GetAttrKey, self._layout[0])
        return list(zip(keys, self._flatten()[0], strict=True)), self._layout

    @classmethod
    def _unflatten(cls, layout: Any, leaves: Any) -> Self:
        module = object.__new__(cls)
        names, static = layout
        vars(module).update(static.value, **dict(zip(names, leaves, strict=True)), _layout=layout)
        return module

    def _replace(self, **changes: object) -> Self:
        return assembled(type(self), self.__getstate__() | changes)

    def __getstate__(self) -> dict[str, Any]:
        """The attributes that `__init__` set, without any that were cached later."""
        leaves, static = self._layout
        kept = {*leaves, *static.value, "_layout"}
        return {name: value for name, value in vars(self).items() if name in kept}

    def __setattr__(self, name: str, value: object) -> None:
        if "_layout" in vars(self):
            raise AttributeError(
                f"Cannot set {name}={value!r}: a {type(self).__name__} is immutable. "
                "Build a new one."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"SimOnly({self._as_call()})" if self._sim_only else self._as_call()

    def _as_call(self) -> str:
        """The call that would build it."""
        shown: list[str] = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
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


def modules_in(tree: Any) -> Iterator[Module]:
    """Every module in `tree`, those within others too."""
    for module in nodes(tree, Module):
        yield module
        yield from modules_in([getattr(module, name) for name in vars(module)["_layout"][0]])


def honour_overrides(
    cls: type, base: type, shortcuts: tuple[str, ...], hooks: tuple[str, ...] = ("init", "step")
) -> None:
    """Resets to `base`'s each of the `shortcuts` that was written for other `hooks`.

    A shortcut assumes what the hooks of its own class do, so it would bypass an override.
    """
    for name in shortcuts:
        owner = next(parent for parent in cls.__mro__ if name in vars(parent))
        if any(getattr(cls, hook, None) is not getattr(owner, hook, None) for hook in hooks):
            setattr(cls, name, vars(base)[name])


def _brief(value: object) -> str:
    if is_key(value):
        return "key"
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, Tracer):
        return " ".join(np.array2string(np.asarray(value), threshold=6, separator=", ").split())
    if isinstance(value, jax.tree_util.Partial):  # Its arguments may be a bank or a network.
        return f"Partial({_brief(value.func)})"
    return value.name if isinstance(value, np.dtype) else getattr(value, "__name__", repr(value))


def split_arrays(module: Any) -> tuple[Static, list[Any]]:
    """Splits a module into static values and arrays, so that only the arrays are traced."""
    leaves, structure = jax.tree.flatten(module)
    numbers = [leaf if isinstance(leaf, (int, float)) else None for leaf in leaves]
    arrays = [leaf if n is None else None for leaf, n in zip(leaves, numbers, strict=True)]
    # A fingerprint would say the same, and take longer than the rest of a call from Python.
    return Static((structure, numbers), (structure, *numbers, *map(type, numbers))), arrays


def join_arrays(layout: Static, arrays: list[Any]) -> Any:
    """The inverse of `split_arrays`."""
    structure, numbers = layout.value
    return structure.unflatten(a if n is None else n for a, n in zip(arrays, numbers, strict=True))


def sharing_programs(wrapper: Tree, owner: Module) -> Tree:
    """A copy of the module `wrapper` that compiles once for `owner`, however often it is built."""
    return cast(Any, wrapper)._replace(_programs=programs_of(owner))
