"""Takes arguments as Hydra and ml_collections give them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def plain(value: Any) -> Any:
    """`value`, with a dict or a list in place of each mapping or sequence that is no pytree."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    # A `ConfigDict` is not registered as a mapping.
    if isinstance(value, Mapping) or type(value).__name__ in ("ConfigDict", "FrozenConfigDict"):
        is_kept = type(value) is not dict and not jax.tree_util.all_leaves([value])
        return value if is_kept else {name: plain(x) for name, x in value.items()}
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes | range)
    return list(map(plain, value)) if is_sequence and jax.tree_util.all_leaves([value]) else value


def taking_configs(fn: Callable[..., None]) -> Callable[..., None]:
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*plain(args), **plain(kwargs)))
