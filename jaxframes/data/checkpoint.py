"""Turns a pipe's state into plain arrays that any checkpointer can save, and back."""

import json
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_array, is_key, path_name
from jaxframes.core.env import Env, require_env
from jaxframes.data.checkpoint_header import describe_pipe, fits, require_same_settings, settings_of

FORMAT = 1


def to_checkpoint(env: Env, state: PyTree) -> dict[str, Any]:
    """A dict of plain arrays for `flax.serialization` or orbax, with a description of `env`.

    Typed keys become their data, and empty arrays are left out. A Python or NumPy number
    that does not fit 32 bits is kept exactly, and comes back as a NumPy array. The header has a
    checksum, which leaves out only the bytes of arrays that lie on other hosts.

    Args:
        env: The pipe that made the state.
        state: Its state, or any pytree around it, such as a rollout's carry.

    Returns:
        A dict of a "header" and the "leaves".

    >>> from flax import serialization
    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2))
    >>> state, _ = env.init(key)
    >>> saved = serialization.msgpack_serialize(jf.to_checkpoint(env, state))
    >>> state = jf.from_checkpoint(env, saved)
    """
    require_env(env)
    given = _by_name(jax.tree.map(lambda x: np.asarray(x) if _is_wide(x) else as_array(x), state))
    header = describe_pipe(env.pipe()) | {
        "format": FORMAT,
        "keys": {name: str(jax.random.key_impl(x)) for name, x in given.items() if is_key(x)},
        "wide": [name for name, x in given.items() if _is_wide(x)],
    }
    leaves = {name: jax.random.key_data(x) if is_key(x) else x for name, x in given.items()}
    header["settings"] = settings_of(env.pipe(), state)
    header["unchecked"] = [name for name, x in leaves.items() if not checks.is_at_hand(x)]
    header["checksum"] = _checksum(header, leaves)
    return {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), "leaves": leaves}


def from_checkpoint(env: Env, checkpoint: dict[str, Any] | bytes, like: PyTree = None) -> PyTree:
    """Restores what `to_checkpoint` saved.

    Numbers that are leaves, such as a probability or a time limit, may differ from the saved
    pipe's. Where `like` has a Python number or a 64-bit NumPy one, so has the result.

    Args:
        env: The pipe to go on with.
        checkpoint: What `to_checkpoint` gave, as a checkpointer read it back or as flax's bytes.
        like: If more than the env's state was saved, a pytree of the same shapes.

    Returns:
        The state, or a pytree shaped like `like`.

    Raises:
        ValueError: If it is damaged, or another pipe or batch size saved it. The message says how
            they differ.
    """
    require_env(env)
    header, saved = _opened(checkpoint)
    if not fits(header, env.pipe()):
        present = describe_pipe(env.pipe())
        past = {name: header[name] for name in present if name in header}
        raise ValueError(
            f"checkpoint is of another pipe. It has {past}, but env has {present}. Build the "
            "pipe that saved it."
        )
    require_same_settings(header.get("settings", {}), env.pipe(), like)
    on_host = {_name(path): x for path, x in jax.tree.leaves_with_path(like) if _is_host_number(x)}
    like = jax.tree.map(lambda x: x * 0 if _is_wide(x) else x, like)
    like = jax.eval_shape(lambda: env.init(jax.random.key(0))[0] if like is None else like)
    if different := sorted(set(saved) ^ set(_by_name(like))):
        raise ValueError(
            f"checkpoint and the expected state differ in the leaves {different}. Build the pipe "
            "that saved it, and pass like= if more than its state was saved."
        )

    def restore(path: KeyPath, expected: jax.ShapeDtypeStruct) -> Any:
        if expected.size == 0:
            return jnp.zeros(expected.shape, expected.dtype)
        name = _name(path)
        leaf, dtype, is_wide = saved[name], saved[name].dtype, name in header.get("wide", ())
        if is_key(expected):
            impl = header.get("keys", {}).get(name)  # The run's keys may be of another kind.
            impl = impl or jax.random.key_impl(jnp.zeros((), expected.dtype))
            leaf, dtype = jax.random.wrap_key_data(leaf, impl=impl), expected.dtype
        elif is_wide:
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        if (leaf.shape, dtype) != (expected.shape, expected.dtype):
            raise ValueError(
                f"checkpoint has {name} as {leaf.dtype}{list(leaf.shape)}, but env needs "
                f"{expected.dtype}{list(expected.shape)}. Build the pipe and batch that saved it."
            )
        if is_wide:
            return np.asarray(leaf)
        if name in on_host:  # In JAX's 32 bits, a count would overflow as it goes on.
            given = on_host[name]
            return np.asarray(leaf, given.dtype)[()] if hasattr(given, "dtype") else leaf.item()
        # What was a Python number must not widen the arrays that it meets.
        return jnp.asarray(leaf.item() if expected.weak_type and not leaf.shape else leaf)

    return jax.tree.map_with_path(restore, like)


def _opened(checkpoint: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the leaves, once they are known to be as they were saved."""
    has_header = isinstance(checkpoint, dict) and "header" in checkpoint
    if not has_header and not isinstance(checkpoint, bytes):
        raise ValueError(
            f"checkpoint is a {type(checkpoint).__name__} with no header, or is damaged. Pass the "
            "dict from to_checkpoint, or the bytes that flax.serialization made of it."
        )
    from flax import serialization  # Importing flax takes a while.

    damaged = "checkpoint is damaged: it is not as to_checkpoint made it. Restore another copy."
    try:
        parts: Any = checkpoint
        parts = serialization.msgpack_restore(parts) if isinstance(parts, bytes) else parts
        header, leaves = json.loads(np.asarray(parts["header"]).tobytes()), parts.get("leaves", {})
        is_newer = header["format"] > FORMAT
        # Either entry marks a header with a checksum, in case the damage is to the other's name.
        is_checked = not is_newer and {"checksum", "unchecked"} & header.keys()
        is_checked = is_checked and all(
            checks.is_at_hand(x) or name in header["unchecked"] for name, x in leaves.items()
        )
        is_whole = not is_checked or header.pop("checksum") == _checksum(header, leaves)
    except Exception as error:  # Each of the decoders has errors of its own.
        raise ValueError(damaged) from error
    if is_newer:
        raise ValueError(
            f"checkpoint has format {header['format']}. Upgrade jaxframes to read it, unless it is "
            "damaged."
        )
    if not is_whole:
        raise ValueError(damaged)
    return header, leaves


def _checksum(header: dict[str, Any], leaves: dict[str, Any]) -> str:
    """The CRC-32 of the header, and of each leaf's name, form and bytes."""
    total = zlib.crc32(json.dumps(header).encode())
    for name, leaf in sorted(leaves.items()):
        total = zlib.crc32(f"{name} {leaf.dtype.name} {leaf.shape}".encode(), total)
        if name not in header["unchecked"]:
            total = zlib.crc32(np.ascontiguousarray(leaf).view(np.uint8).data, total)
    return f"{total:08x}"


def _is_host_number(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype)
    return isinstance(leaf, int | float)


def _is_wide(leaf: object) -> bool:
    """Whether this is a number on the host that JAX's 32-bit types would change."""
    if not isinstance(leaf, int | float | np.ndarray | np.generic):
        return False
    exact = np.asarray(leaf)
    with np.errstate(over="ignore"):
        narrowed = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype))
    return narrowed.dtype != exact.dtype and not np.array_equal(narrowed, exact, equal_nan=True)


def _name(path: KeyPath) -> str:
    return path_name(path) or "state"


def _by_name(tree: PyTree) -> dict[str, Any]:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _name(path)) in leaves:
            raise ValueError(
                f"state has two leaves at {name!r}, and one would be lost. Rename the entry that "
                "has a dot in its name."
            )
        leaves[name] = leaf
    return {name: leaf for name, leaf in leaves.items() if leaf.size}
