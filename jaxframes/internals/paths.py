"""Names each leaf of a pytree by its path, such as `("observation", "speed")`."""

from typing import Any, TypeAlias

import jax
from jax.tree_util import KeyPath

Path: TypeAlias = tuple[str | int, ...]


def entry_path(keys: KeyPath) -> Path:
    """One of JAX's key paths, as the names that `get_entry` takes."""
    return tuple(next(getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)) for k in keys)


def by_path(tree: Any, *root: str) -> dict[Path, Any]:
    return {root + entry_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def within(place: Path, start: Path) -> bool:
    return place[: len(start)] == start
