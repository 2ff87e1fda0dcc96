"""Turns a pipe's state into plain arrays that any checkpointer can save."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, is_key, key_bits
from jaxframes.base.version import __version__
from jaxframes.checkpoint.description import describe_run
from jaxframes.checkpoint.leaves import Header, by_name, checksum, is_host_number
from jaxframes.core.env import Env, as_pipe

FORMAT = 3
ROOM_FOR_ENTRY = 128  # Bytes: more than a leaf's entry in the header takes, or the version.


def to_checkpoint(env: Env, state: PyTree) -> dict[str, Any]:
    """Makes a checkpoint: a dict of plain arrays for `flax.serialization` or orbax.

    Typed keys become their data, and empty arrays are left out. Python and NumPy numbers keep
    all their bits. The header describes `env`, and has a checksum.

    Args:
        env: The pipe that made the state.
        state: Its state, or any pytree around it, such as a rollout's carry with a network.

    Returns:
        A dict of a "header" and the "leaves".

    Raises:
        TypeError: If a leaf is neither an array nor a number, as a function is not.

    >>> from flax import serialization
    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2))
    >>> state, _ = env.init(key)
    >>> saved = serialization.msgpack_serialize(jf.to_checkpoint(env, state))
    >>> state = jf.from_checkpoint(env, saved)
    """
    given = by_name("state", state)
    leaves = {name: _plain(leaf) for name, leaf in given.items()}
    header = {
        "format": FORMAT,
        "version": __version__,
        "pipe": describe_run(as_pipe(env), state),
        "leaves": {name: _entry(given[name], leaf) for name, leaf in leaves.items()},
    }
    return {"header": _encoded(header | {"checksum": checksum(header, leaves)}), "leaves": leaves}


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct) and is_key(leaf):
        return jax.eval_shape(key_bits, leaf).update(sharding=leaf.sharding)
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return key_bits(leaf)
    # A copy, since the checksum must hold when it is written. Flax assumes our own byte order.
    return np.array(leaf, np.asarray(leaf).dtype.newbyteorder("="))


def _entry(given: Any, leaf: Any) -> dict[str, Any]:
    entry: dict[str, Any] = {"dtype": leaf.dtype.name}
    if is_key(given):
        entry["key"] = str(jax.random.key_impl(jnp.zeros((), given.dtype)))
    if is_host_number(given):
        entry["host"] = True
    if isinstance(leaf, jax.ShapeDtypeStruct) or not checks.is_at_hand(leaf):
        entry["unchecked"] = True
    elif leaf.shape == () and leaf.dtype.kind != "c":
        # orbax casts to its target's dtype, and a fresh run's 0 may stand for a later 21.3.
        entry["value"] = leaf.item()
    return entry


def _encoded(header: Header) -> np.ndarray:
    """Its length is the same all through a run, since orbax holds it to its target's shape."""
    fixed = json.dumps([header["pipe"], list(header["leaves"])])
    text = json.dumps(header).ljust(len(fixed) + ROOM_FOR_ENTRY * (len(header["leaves"]) + 1))
    return np.frombuffer(text.encode(), np.uint8)
