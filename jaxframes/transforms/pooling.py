"""Which entries of an observation show the maximum over several frames."""

from jaxframes.base.trees import Entries, Path, PyTree, Tree, as_paths, get_entry, set_entry

Paths = tuple[Path, ...] | None  # None is the whole observation.


def checked_entries(pool_entries: Entries | None, max_pool: int) -> Paths:
    if pool_entries is None:
        return None
    if max_pool == 1:
        raise ValueError(f"pool_entries={pool_entries!r:.80}, but max_pool=1. Pass max_pool=2 too.")
    return as_paths("pool_entries", pool_entries)


def with_pool(entries: Paths, last: Tree, pool: PyTree) -> Tree:
    """The observation `last`, with these entries taken from `pool`."""
    if entries is None:
        return pool
    for path in entries:
        last = set_entry(last, path, get_entry(pool, path))
    return last
