"""Reads what a checkpointer gave back, as a header and leaves of the present format."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, is_key
from jaxframes.base.version import __version__
from jaxframes.checkpoint.description import Description
from jaxframes.checkpoint.leaves import Header, Leaves, by_name, checksum, is_host_number
from jaxframes.checkpoint.save import FORMAT
from jaxframes.pipe.pipe import Pipe

DAMAGED = "checkpoint is damaged: it is not as it was saved. Restore another copy."


@contextlib.contextmanager
def _errors_as_damage() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Each of the decoders has errors of its own.
        raise ValueError(DAMAGED) from error


def decoded(saved: object) -> PyTree:
    if not isinstance(saved, bytes | bytearray | memoryview):
        return saved
    data = bytes(saved)
    if data[:1] == b"\x80" and data[-1:] == b".":  # To flax, that first byte is a whole file.
        raise ValueError(
            "checkpoint is a pickle, which can run any code, and so is never loaded here. If you "
            "trust it, pass jaxframes.upgrade.unpickle(data)."
        )
    from flax import serialization  # Importing flax takes a while.

    with _errors_as_damage():
        return serialization.msgpack_restore(data)


def is_checkpoint(saved: PyTree, expected: Leaves) -> bool:
    """Either entry marks one, in case the other's name is damaged. A bare state may have both."""
    own = {name.partition(".")[0] for name in expected}
    return isinstance(saved, Mapping) and bool({"header", "leaves"} & saved.keys() - own)


def read_checkpoint(
    saved: PyTree, pipe: Pipe, present: Description, expected: Leaves
) -> tuple[Header, Leaves]:
    with _errors_as_damage():
        header, leaves = json.loads(np.asarray(saved["header"]).tobytes()), saved.get("leaves", {})
        is_later = header["format"] > FORMAT
    if is_later:
        version = header.get("version", __version__)
        doubt = ", unless the file is damaged" if version == __version__ else f" to {version}"
        raise ValueError(
            f"checkpoint has format {header['format']}, which is later than the {FORMAT} that "
            f"jaxframes {__version__} reads. Upgrade jaxframes{doubt}."
        )
    if header["format"] == 1:
        from jaxframes.upgrade import format_1

        with _errors_as_damage():
            return format_1.migrate(
                header, format_1.verified(header, leaves), pipe, present, expected
            )
    with _errors_as_damage():
        entries = header["leaves"]
        restored = {name: _as_saved(leaf, entries[name]) for name, leaf in leaves.items()}
        is_elsewhere = any(
            not checks.is_at_hand(x) and not entries[name].get("unchecked")
            for name, x in restored.items()
        )
        is_whole = restored.keys() == entries.keys() and (
            is_elsewhere or header.pop("checksum") == checksum(header, restored)
        )
        cast = [name for name, x in restored.items() if x.dtype != leaves[name].dtype and x.ndim]
    if not is_whole and cast:
        raise ValueError(
            f"checkpoint has {cast[0]} as {leaves[cast[0]].dtype}, but it was saved as "
            f"{restored[cast[0]].dtype}. Give orbax a target of that dtype, or none. If you did, "
            "it is damaged."
        )
    if not is_whole:
        raise ValueError(DAMAGED)
    if header["format"] == 2:
        from jaxframes.upgrade import format_2

        header["pipe"] = format_2.settings(header["pipe"], present)
    return header, restored


def _as_saved(leaf: Any, entry: dict[str, Any]) -> Any:
    """Undoes orbax's cast to its target's dtype. The checksum shows whether that lost anything."""
    dtype = jnp.dtype(entry["dtype"])
    if leaf.dtype == dtype:
        return leaf
    return np.asarray(entry.get("value", leaf)).astype(dtype)


def read_bare_state(saved: PyTree, pipe: Pipe, expected: Leaves) -> tuple[Header, Leaves]:
    """Flax and orbax keep each leaf's path, whichever containers they give back."""
    entries: Header = {}
    leaves: Leaves = {}
    for name, leaf in by_name("checkpoint", saved).items():
        if is_key(leaf):
            entries[name] = {"key": str(jax.random.key_impl(leaf))}
            leaves[name] = jax.random.key_data(leaf)
        else:
            is_host = isinstance(leaf, int | float) and not is_host_number(expected.get(name))
            entries[name] = {"host": is_host}
            leaves[name] = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    # With no header, only its fields and their dtypes tell its format.
    if leaves.keys() != expected.keys() or any(x.dtype.itemsize == 2 for x in leaves.values()):
        from jaxframes.upgrade import format_1

        leaves = format_1.migrate_leaves(leaves, expected, pipe)
    return {"leaves": entries}, leaves
