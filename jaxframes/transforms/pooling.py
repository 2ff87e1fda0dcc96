"""Which entries of an observation show the maximum over several frames."""

from typing import Any

from jaxframes.base.trees import Path, PyTree, as_paths, get_entry, set_entry

Entries = tuple[Path, ...] | None  # None is the whole observation.


def checked_entries(pool_entries: Any, max_pool: int) -> Entries:
    if pool_entries is None:
        return None
    if max_pool == 1:
        raise ValueError(f"pool_entries={pool_entries!r}, but max_pool=1. Pass max_pool=2 too.")
    return as_paths("pool_entries", pool_entries)


def with_pool(entries: Entries, last: PyTree, pool: PyTree) -> PyTree:
    """The observation `last`, with these entries taken from `pool`."""
    if entries is None:
        return pool
    for path in entries:
        last = set_entry(last, path, get_entry(pool, path))
    return last
