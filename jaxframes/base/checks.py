"""Argument checks. Each error names the argument, its value and the fix."""

import difflib
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxframes.base.trees import Tree, as_array, for_summing, is_key, is_number_list, leaf_name
from jaxframes.internals.primitives import primitive
from jaxframes.internals.tracers import is_traced as is_traced

MAX_WINDOW = 65_536
MAX_COUNT = 2**24  # Of envs, of episodes to evaluate, and of a table's rows.
MAX_BYTES = 2**40


def is_at_hand(array: ArrayLike) -> bool:
    """Whether this process can read its values now."""
    return not is_traced(array) and getattr(array, "is_fully_addressable", True)


def integer(name: str, value: Any) -> int:
    if is_traced(value):
        raise TypeError(
            f"{name}={value} is traced, but it decides a shape. Pass a Python integer, and mark "
            "it static if it is an argument of a jitted function."
        )
    array = np.asarray(value)
    if array.shape == () and array.dtype.kind in "iu":
        return operator.index(value)
    if array.shape == () and array.dtype.kind == "f" and float(value).is_integer():
        return int(value)
    raise ValueError(f"{name}={value!r:.80} is not a whole number. Pass an integer, such as 4.")


def count(name: str, value: object, *, low: int = 1, high: int = 2**31 - 1) -> int:
    whole = integer(name, value)
    if not low <= whole <= high:
        raise ValueError(f"{name}={whole} is out of range. Pass an integer from {low} to {high:,}.")
    return whole


def fits_memory(name: str, value: int, each: Any) -> None:
    """Raises unless `value` copies of the arrays or specs in `each` could fit any machine."""
    size = value * sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(each))
    if size > MAX_BYTES:
        raise ValueError(
            f"{name}={value} would take {size / 2**40:,.1f} TiB, and the limit is 1 TiB. Pass at "
            f"most {value * MAX_BYTES // size:,}."
        )


def count_or_range(name: str, value: object, *, low: int) -> int | tuple[int, int]:
    """One window length, or an inclusive `(smallest, largest)` to draw from."""
    if isinstance(value, range) and value.step == 1:
        value = (value.start, value.stop - 1)
    if not isinstance(value, tuple | list):
        return count(name, value, low=low, high=MAX_WINDOW)
    ends = [count(name, end, low=low, high=MAX_WINDOW) for end in value]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name}={value!r:.80} is not a range. Pass (smallest, largest).")
    return ends[0] if ends[0] == ends[1] else (ends[0], ends[1])


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> Any:
    """A float or array of floats, to be kept as a leaf. A traced one cannot be checked."""
    if is_traced(value):
        return for_summing(jnp.asarray(value))  # Draws and products would be as narrow as it.
    array = np.asarray(value)
    if array.dtype.kind not in "iufV":
        raise TypeError(f"{name}={value!r:.80} is not a number. Pass a float or an array.")
    if not np.all((low <= array) & (array <= high)):
        raise ValueError(f"{name}={value!r:.80} is out of range. Pass a value in [{low}, {high}].")
    return float(array) if array.ndim == 0 else array.astype(float)


def exact_number(name: str, value: object) -> Any:
    """`number`, but whole numbers that float32 would round stay integers, also under `jit`."""
    checked = number(name, value)
    if is_traced(value):
        return checked
    given = np.asarray(value)
    with np.errstate(all="ignore"):
        for dtype in map(jax.dtypes.canonicalize_dtype, ("float32", "int32", "uint32", "int64")):
            if (held := given.astype(dtype)).tolist() == given.tolist():
                return checked if held.dtype.kind == "f" else held
    return checked


def scalar(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> Any:
    """`number`, for an argument that means just one."""
    if shape := jnp.shape(checked := number(name, value, low, high)):
        raise ValueError(f"{name} has shape {shape}. Pass one number, and jax.vmap to try several.")
    return checked


def choice(name: str, value: object, options: Iterable[Any]) -> Any:
    options = list(options)
    if not isinstance(value, str | int | np.integer) or value not in options:
        raise ValueError(f"{name}={value!r:.80} is unknown. Choose one of {options}.")
    return options[options.index(value)]


def function(name: str, value: object) -> Any:
    if not callable(value):
        raise TypeError(f"{name}={value!r:.80} cannot be called. Pass a function.")
    return value


def function_on_device(name: str, value: object) -> Any:
    """`function`, with JAX's arrays in a `Partial`: a traced index cannot pick from NumPy's."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(
            lambda x: as_array(x) if isinstance(x, np.ndarray) else x, function(name, value)
        )


def env_name(library: str, name: str, known: Iterable[str]) -> str:
    by_lower_case = {option.lower(): option for option in known}
    if name not in by_lower_case.values():
        nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0)
        raise ValueError(
            f"name_or_env={name!r} is not a {library} env. The nearest names are "
            f"{[by_lower_case[option] for option in nearest]}."
        )
    return name


def made_env(library: str, env: object, options: dict[str, Any], *attributes: str) -> None:
    """For an env that was passed in place of a name. The library's envs have these attributes."""
    if options:
        raise TypeError(f"{options} cannot apply to an env that is already made. Pass its name.")
    if not all(hasattr(env, name) for name in attributes):
        raise TypeError(f"name_or_env={env!r:.80} is not a {library} env. Pass a name.")


def axis(name: str, value: int, rank: int, shape: tuple[int, ...]) -> int:
    """`value` as a non-negative one of `rank` axes."""
    if not -rank <= value < rank:
        fix = f"Pass an axis from {-rank} to {rank - 1}." if rank else "A scalar has no axis."
        raise ValueError(f"{name}={value} is out of range for a value of shape {shape}. {fix}")
    return value % rank


def flags(name: str, value: Any, shape: tuple[int, ...] | None = None) -> jax.Array:
    """Bools, from bools or from zeros and ones."""
    array = as_array(value)
    if shape is not None and array.shape != shape:
        fix = f"one flag per env, shape {shape}" if shape else "one flag, and jax.vmap for a batch"
        raise ValueError(f"{name} has shape {array.shape}. Pass {fix}.")
    if array.dtype != bool and not is_traced(value) and not np.isin(value, (0, 1)).all():
        raise ValueError(f"{name}={value!r:.80} is not made of flags. Pass bools, or 0 and 1.")
    return array.astype(bool)


def key(value: Any) -> jax.Array:
    """One typed key, from a typed or a legacy one."""
    if (shape := getattr(value, "shape", None)) == () and is_key(value):
        return value
    if (dtype := getattr(value, "dtype", None)) == np.uint32 and np.ndim(value) == 1:
        return jax.random.wrap_key_data(as_array(value))
    shown = f"key has shape {shape} and dtype {dtype}" if shape else f"key={value!r:.80}"
    raise TypeError(
        f"{shown}, which is not one random key. Pass jax.random.key(seed); a vectorized env "
        "splits it among its envs. The order is env.step(key, state, action)."
    )


def narrowed(exact: np.ndarray, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """`exact` in `dtype`, and for each element whether that lost at most a float's last digits."""
    with np.errstate(all="ignore"):
        held = exact.astype(dtype, copy=False)
        is_rounded = jnp.issubdtype(held.dtype, jnp.inexact) and exact.dtype != object
        return held, np.isfinite(held) == np.isfinite(exact) if is_rounded else held == exact


def fill(name: str, value: object, dtype: DTypeLike) -> jax.Array:
    """`value` in `dtype`, if that can hold it."""
    if is_traced(value):
        return jnp.asarray(value).astype(dtype)
    exact = np.array(value)
    held, fits = narrowed(exact if exact.dtype.kind in "iu" else exact.astype(float), dtype)
    if not np.all(fits):
        raise ValueError(
            f"{name}={value!r:.80} does not fit the dtype {np.dtype(dtype)}. Pass a value that it "
            "can hold, or cast the data first."
        )
    return jnp.asarray(held)


def fill_like(name: str, value: Any, like: Any) -> Any:
    """`value`, a pytree like `like` or one number or array for all its leaves, in its form."""

    def fill_leaf(leaf: Any, given: Any) -> jax.Array:
        array = fill(name, given, leaf.dtype)
        broadcasts(name, array, leaf.shape)
        return jnp.broadcast_to(array, leaf.shape)

    return map_with(fill_leaf, like, name, value)


def map_with(fn: Callable[[Any, Any], Any], tree: Any, name: str, value: object) -> Any:
    """Maps `fn(leaf, value)`, where `value` is one for all leaves or a pytree like `tree`."""
    if jax.tree.structure(value, is_leaf=is_number_list).num_nodes == 1:
        return jax.tree.map(lambda leaf: fn(leaf, value), tree)
    leaves, structure = jax.tree.flatten(tree)
    try:
        values = structure.flatten_up_to(value)
    except ValueError as error:
        raise ValueError(f"{name}={value!r:.80} does not fit. Pass a {structure}.") from error
    return structure.unflatten(map(fn, leaves, values))


def like_params(name: str, value: Any, params: Any) -> list[tuple[str, Any, Any]]:
    """For each leaf of an env's `params`: its name within `value`, itself, and `value`'s part."""
    paths, structure = jax.tree.flatten_with_path(params)
    try:
        parts = structure.flatten_up_to(value)
    except ValueError as error:
        raise ValueError(
            f"{name} has the structure {jax.tree.structure(value)}, but env.params has "
            f"{structure}. Start from env.params, and replace the leaves that differ."
        ) from error
    return [(leaf_name(name, at), own, x) for (at, own), x in zip(paths, parts, strict=True)]


def broadcasts(name: str, value: Any, shape: tuple[int, ...]) -> None:
    own = jnp.shape(value)
    pairs = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(a not in (1, b) for a, b in pairs):
        raise ValueError(
            f"{name} has shape {own}, which does not broadcast to the value's {shape}. "
            "Pass a scalar or an array of that shape."
        )


def floating(owner: object, dtype: DTypeLike) -> None:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(
            f"{owner!r} needs floating-point values, but got {np.dtype(dtype)}. Put a "
            "Cast(float) before it, or pick the float entries with OnEntry."
        )


def flag(name: str, value: object) -> bool:
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise ValueError(f"{name}={value!r:.80} is not a flag. Pass True or False.")


def guarded(value: Tree, is_bad: Any, message: str) -> Tree:
    """Returns `value`, or raises a ValueError if `is_bad`.

    In a compiled program the check runs wherever the result is used, and its message comes within
    JAX's runtime error. It is no effect, which would take the program off JAX's fast dispatch.
    """
    if not is_at_hand(is_bad):
        (failed,) = _check(is_bad, message=message)
        return jax.tree.map(lambda x: jnp.where(failed, jnp.zeros_like(x), x), value)
    if is_bad:
        raise ValueError(message)
    return value


def _checked_on_host(is_bad: jax.Array, *, message: str) -> list[jax.Array]:
    def fail() -> NoReturn:
        raise ValueError(message)

    flag = jax.ShapeDtypeStruct((), bool)
    return [jax.lax.cond(is_bad, lambda: jax.pure_callback(fail, flag), lambda: False)]


# A primitive, so that a `vmap` checks any of its flags. It would make a `cond` call at every step.
_check: Callable[..., list[jax.Array]] = primitive(
    "guard",
    lambda flag, message: ([flag], set()),
    lambda flags, _, message: (_check(flags[0].any(), message=message), [None]),
    lambda flags, _, message: (_check(*flags, message=message), [None]),
    compute=_checked_on_host,
)
