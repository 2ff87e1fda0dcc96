"""The few pytree operations that every layer needs."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxframes.internals.paths import Path as Path
from jaxframes.internals.paths import by_path as by_path
from jaxframes.internals.paths import entry_path as entry_path
from jaxframes.internals.tracers import Tracer

PyTree: TypeAlias = Any
Tree = TypeVar("Tree")  # A pytree whose structure the result has too.
Entry: TypeAlias = str | int | Sequence[str | int]  # A name, or the names down to a nested entry.
Entries: TypeAlias = str | int | Iterable[Entry]
Numbers: TypeAlias = ArrayLike | Sequence["Numbers"]  # An array, also written as lists.


def is_number_list(value: object) -> bool:
    """Whether this is an array written as a list, rather than a pytree of arrays."""
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(isinstance(x, int | float | np.generic) or is_number_list(x) for x in value)
    )


def detached(leaf: Any) -> Any:
    """JAX reads a NumPy array after the call has returned, when a loop may have refilled it."""
    return leaf.copy() if type(leaf) is np.ndarray else leaf


def as_array(value: Any, dtype: Any = None) -> jax.Array:
    """An array without a weak type, which would make a jitted step trace twice."""
    is_strong = isinstance(value, jax.Array) and not jax.typeof(value).weak_type
    if is_strong and (dtype is None or dtype == value.dtype):
        return value
    array = jnp.asarray(detached(value))
    is_wide = isinstance(value, np.ndarray | np.integer) and value.dtype != array.dtype
    if is_wide and value.dtype.kind in "iu" and np.any(value.astype(array.dtype) != value):
        raise ValueError(
            f"{value!r:.80} does not fit {array.dtype}, to which JAX narrows it. Turn on "
            "jax_enable_x64, or cast it yourself."
        )
    return jnp.asarray(array, array.dtype if dtype is None else dtype)


def as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(as_array, tree, is_leaf=is_number_list)


def new_containers(tree: Tree) -> Tree:
    """The same leaves in dicts and lists of their own, for code that may write into those."""
    return jax.tree.map(lambda leaf: leaf, tree)


def new_buffers(tree: Tree) -> Tree:
    """A copy that can be donated: it shares no buffer with itself or with anything else."""

    def copied(leaf: Any) -> Any:
        is_buffer = isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)
        return leaf.copy() if is_buffer else leaf

    return jax.tree.map(copied, tree)


def for_summing(x: Any) -> jax.Array:
    """`x` in at least 32 bits. A sum of ones stops at 256 in bfloat16, and wraps in int8."""
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def repeated(tree: Tree, times: int) -> Tree:
    """Each leaf `times` over, on a new leading axis."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (times, *jnp.shape(leaf))), tree)


def indexed(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def align(mask: jax.Array, leaf: Any) -> jax.Array:
    """Reshapes `mask` to broadcast against the leading axes of `leaf`."""
    return mask.reshape(mask.shape + (1,) * (jnp.ndim(leaf) - mask.ndim))


def select(mask: jax.Array, on_true: Tree, on_false: Tree) -> Tree:
    """`jnp.where` over two pytrees, with `mask` on their leading axes."""
    return jax.tree.map(
        lambda a, b: a if a is b else jnp.where(align(mask, a), a, b), on_true, on_false
    )


def zero_where(mask: jax.Array, tree: Tree) -> Tree:
    return select(mask, zeros_like(tree), tree)


def nodes(tree: PyTree, kind: type | UnionType) -> list[Any]:
    """The outermost nodes of one type, in flattening order."""
    found = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in found if isinstance(node, kind)]


def map_nodes(fn: Callable[[Any], Any], tree: Tree, kind: type | UnionType) -> Tree:
    return jax.tree.map(
        lambda node: fn(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )


def leaf_name(root: str, path: Any) -> str:
    return root + jax.tree_util.keystr(path)


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def as_path(argument: str, entry: Entry) -> Path:
    path = tuple(entry) if isinstance(entry, tuple | list) else (entry,)
    if not path or not all(isinstance(name, str | int | np.integer) for name in path):
        raise TypeError(
            f"{argument}={entry!r:.80} names no entry. Pass a name, or a tuple of names for a "
            "nested entry."
        )
    return tuple(name.item() if isinstance(name, np.generic) else name for name in path)


def as_paths(argument: str, entries: Any) -> tuple[Path, ...]:
    listed: Any = [entries] if isinstance(entries, str | int | np.integer) else entries
    return tuple(as_path(argument, entry) for entry in listed)


def entries_of(tree: PyTree) -> dict[Any, Any]:
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, tuple | list):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    return dict(vars(tree)) if hasattr(tree, "__dataclass_fields__") else {}


def _entry(tree: PyTree, name: str | int) -> PyTree:
    entries = entries_of(tree)
    if name not in entries:
        fix = f"Choose one of {list(entries)}." if entries else "The value has no entries at all."
        raise ValueError(f"There is no entry {name!r}. {fix}")
    return entries[name]


def get_entry(tree: PyTree, path: Path) -> PyTree:
    return functools.reduce(_entry, path, tree)


def set_entry(tree: PyTree, path: Path, value: PyTree) -> PyTree:
    """A copy of `tree` with `value` at `path`. Only a dict can gain an entry."""
    if not path:
        return value
    name, rest = path[0], path[1:]
    if isinstance(tree, Mapping):
        entries = {**tree, name: set_entry(tree.get(name, {}), rest, value)}
        return type(tree)(entries)  # type: ignore[call-arg]
    entries = {**entries_of(tree), name: set_entry(_entry(tree, name), rest, value)}
    if type(tree) in (tuple, list):
        return type(tree)(entries.values())
    return type(tree)(**entries)
