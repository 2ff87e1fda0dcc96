"""Turns a pipe's state into plain arrays that any checkpointer can save, and back."""

import inspect
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.core.env import Env, require_env
from jaxframes.core.module import Module
from jaxframes.core.trees import PyTree, as_array, path_name

FORMAT = 1
# These leave the state and its meaning as they are, so a run may change them.
FREE_SETTINGS = ("strategy",)


def to_checkpoint(env: Env, state: PyTree) -> dict[str, Any]:
    """A dict of plain arrays for `flax.serialization` or orbax, with a description of `env`.

    Typed keys become their data, and empty arrays are left out.

    Args:
        env: The pipe that made the state.
        state: Its state, or any pytree around it, such as a rollout's carry.

    >>> from flax import serialization
    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2))
    >>> state, _ = env.init(key)
    >>> saved = serialization.msgpack_serialize(jf.to_checkpoint(env, state))
    >>> state = jf.from_checkpoint(env, serialization.msgpack_restore(saved))
    """
    require_env(env)
    header = json.dumps({"format": FORMAT, "layers": _layers(env)})
    leaves = {
        name: jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for name, leaf in _by_name(jax.tree.map(as_array, state)).items()
    }
    return {"header": np.frombuffer(header.encode(), np.uint8), "leaves": leaves}


def from_checkpoint(env: Env, checkpoint: dict[str, Any], like: PyTree = None) -> PyTree:
    """The state in `checkpoint`, or an error that says how its pipe differs from `env`.

    Numbers that are leaves, such as a probability or a time limit, may differ.

    Args:
        env: The pipe to go on with.
        checkpoint: What `to_checkpoint` gave, as your checkpointer read it back.
        like: If more than the env's state was saved, a pytree of the same shapes.
    """
    require_env(env)
    if not isinstance(checkpoint, dict) or "header" not in checkpoint:
        raise ValueError(
            f"checkpoint is a {type(checkpoint).__name__} with no header. Pass the dict from "
            "to_checkpoint; read bytes with flax.serialization.msgpack_restore first."
        )
    header = json.loads(np.asarray(checkpoint["header"]).tobytes())
    if header["format"] > FORMAT:
        raise ValueError(f"checkpoint has format {header['format']}. Upgrade jaxframes to read it.")
    if not _agree(header["layers"], _layers(env)):
        raise ValueError(
            f"checkpoint is of another pipe. It has {header['layers']}, but env has "
            f"{_layers(env)}. Build the pipe that saved it."
        )
    like = jax.eval_shape(lambda: env.init(jax.random.key(0))[0] if like is None else like)
    saved = checkpoint.get("leaves", {})
    if different := sorted(set(saved) ^ set(_by_name(like))):
        raise ValueError(
            f"checkpoint and the expected state differ in the leaves {different}. Build the pipe "
            "that saved it, and pass like= if more than its state was saved."
        )

    def restore(path: Any, expected: jax.ShapeDtypeStruct) -> jax.Array:
        if expected.size == 0:
            return jnp.zeros(expected.shape, expected.dtype)
        leaf = saved[_name(path)]
        if _is_key(expected):
            leaf = jax.random.wrap_key_data(leaf, dtype=expected.dtype)
        if (leaf.shape, leaf.dtype) != (expected.shape, expected.dtype):
            raise ValueError(
                f"checkpoint has {_name(path)} as {leaf.dtype}{list(leaf.shape)}, but env needs "
                f"{expected.dtype}{list(expected.shape)}. Build the pipe and batch that saved it."
            )
        return jnp.asarray(leaf)

    return jax.tree.map_with_path(restore, like)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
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


def _layers(env: Env) -> list[Any]:
    pipe = env.pipe()
    return [type(pipe.backend or pipe.env).__name__, *map(_settings, pipe.transforms)]


def _settings(value: Any) -> Any:
    """A transform's class and the arguments that decide its structure, as JSON."""
    if isinstance(value, tuple | list | dict):
        return list(map(_settings, value.items() if isinstance(value, dict) else value))
    if not isinstance(value, Module):
        return value if isinstance(value, int | str | None) else "any"
    names = inspect.signature(type(value).__init__).parameters
    return {"class": type(value).__name__} | {
        name: _settings(getattr(value, name))
        for name in names
        if hasattr(value, name)
        and name not in (*FREE_SETTINGS, *value.leaf_fields)
        and getattr(value, name) is not None
    }


def _agree(saved: Any, present: Any) -> bool:
    # Settings that only one side has are skipped, so a transform can gain an argument.
    if isinstance(saved, dict) and isinstance(present, dict):
        return all(_agree(saved[name], present[name]) for name in saved.keys() & present.keys())
    if isinstance(saved, list) and isinstance(present, list):
        return len(saved) == len(present) and all(map(_agree, saved, present))
    return bool(saved == present)
