"""Restores a saved run, in the form and on the devices of a fresh one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import KeyPath

from jaxframes.base.meshes import is_explicit
from jaxframes.base.trees import PyTree, is_key, zeros_like
from jaxframes.checkpoint.description import describe_run, require_same_run
from jaxframes.checkpoint.leaves import by_name, is_host_number, name_of
from jaxframes.checkpoint.read import decoded, is_checkpoint, read_bare_state, read_checkpoint
from jaxframes.core.env import Env, as_pipe
from jaxframes.pipe.pipe import Pipe, outside_user_axes
from jaxframes.pipe.state import PipeState


def from_checkpoint(env: Env, checkpoint: PyTree, like: PyTree = None) -> PyTree:
    """Restores a checkpoint of this or any earlier version, or a state that was saved bare.

    Floats, arrays and functions in the transforms may differ from the saved pipe's. A bare state
    has no header, so only its leaves' names, shapes and dtypes are checked.

    Args:
        env: The pipe to go on with.
        checkpoint: What `to_checkpoint` gave, as orbax read it back or as flax's bytes. With
            `like`, also a bare state: flax's bytes or dict, orbax's tree, or an unpickled value.
        like: A fresh run's counterpart of what was saved. By default, the env's state. Its arrays
            give their shardings, and may be `jax.ShapeDtypeStruct`s.

    Returns:
        A pytree shaped like `like`. Where that has a Python number or a 64-bit NumPy one, so has
        the result. A checkpoint's number that JAX's 32 bits would change comes back as NumPy's.

    Raises:
        ValueError: If it is damaged, is of a later format, or was saved by another pipe or batch
            size. The message says which.

    >>> from flax import serialization
    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2))
    >>> saved = serialization.to_bytes({"state": env.init(key)[0], "steps": 1000})
    >>> jf.from_checkpoint(env, saved, like={"state": env.init(key)[0], "steps": 0})["steps"]
    1000
    """
    pipe = as_pipe(env)
    saved, target = decoded(checkpoint), _fresh_state(env) if like is None else like
    expected = by_name("like", target)
    if is_checkpoint(saved, expected):
        present = describe_run(pipe, target)
        header, leaves = read_checkpoint(saved, pipe, present, expected)
        require_same_run(header["pipe"], present)
    elif like is None or isinstance(saved, str) or hasattr(saved, "__fspath__"):
        raise ValueError(
            f"checkpoint is a {type(checkpoint).__name__} with no header, or is damaged. Pass what "
            "to_checkpoint gave, or a file's bytes. For a state that was saved bare, pass like=."
        )
    else:
        header, leaves = read_bare_state(saved, pipe, expected)
    if header.get("format", 2) < 3 and leaves.keys() != expected.keys():
        from jaxframes.upgrade.format_2 import as_recorded, without_views

        expected = by_name("like", target := as_recorded(target, leaves))
        leaves = without_views(leaves, expected)
    if different := sorted(leaves.keys() ^ expected.keys()):
        raise ValueError(
            f"checkpoint is of another pipe, or of another tree than like: they differ in the "
            f"leaves {different[:8]}. Build the pipe that saved it, and pass like= if more than "
            "its state was saved."
        )

    def restore(path: KeyPath, fresh: Any) -> Any:
        if (name := name_of(path)) not in leaves:  # It is empty.
            return fresh if isinstance(fresh, np.ndarray) else _placed(zeros_like(fresh), fresh)
        return _restored(name, leaves[name], header["leaves"].get(name, {}), fresh)

    return jax.tree.map_with_path(restore, target)


def _fresh_state(env: Env) -> PyTree:
    """The shapes of its state, with the shardings of a batch that is split over devices."""
    env = outside_user_axes(env) if isinstance(env, Pipe) else env
    state = jax.eval_shape(lambda: env.init(jax.random.key(0))[0])
    by_env = env.batch.sharding if isinstance(env, Pipe) else None
    if by_env is None or is_explicit():  # Then they have theirs.
        return state

    def on(spec: PartitionSpec, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.update(sharding=by_env.update(spec=spec)), tree)

    env_state, own = on(by_env.spec, state[:2])
    return PipeState(env_state, own, on(PartitionSpec(), state.statistics))


def _restored(name: str, leaf: Any, entry: dict[str, Any], fresh: Any) -> Any:
    if type(fresh) in (bool, int, float, complex) and leaf.shape == ():
        # A fresh run's 0 says nothing of whether it goes on as a count or as a sum of floats.
        return np.asarray(leaf)[()] if _needs_64_bits(leaf, entry) else leaf.item()
    form = fresh if hasattr(fresh, "shape") else np.asarray(fresh)
    dtypes = leaf.dtype, form.dtype
    if is_key(fresh):  # The run's keys may be of another kind than a fresh one's.
        impl = entry.get("key") or jax.random.key_impl(jnp.zeros((), fresh.dtype))
        leaf, dtypes = jax.random.wrap_key_data(leaf, impl=impl), (fresh.dtype, fresh.dtype)
    elif entry.get("host") or is_host_number(fresh):
        dtypes = tuple(map(jax.dtypes.canonicalize_dtype, dtypes))  # type: ignore[assignment]
    if leaf.shape == form.shape and {x.name[-2:] for x in dtypes} == {"32", "64"}:
        raise ValueError(
            f"checkpoint has {name} as {leaf.dtype}, where this run has {form.dtype}. It is of "
            f"another pipe, or was saved with jax_enable_x64={leaf.dtype.itemsize == 8}. Set that."
        )
    if leaf.shape != form.shape or dtypes[0] != dtypes[1]:
        raise ValueError(
            f"checkpoint is of another pipe or batch size. It has {name} as "
            f"{leaf.dtype}{list(leaf.shape)}, where this one has {form.dtype}{list(form.shape)}. "
            "Build the pipe and batch that saved it."
        )
    if is_host_number(fresh):  # In JAX's 32 bits, a count would overflow as it goes on.
        return np.array(leaf, fresh.dtype)[()]
    if _needs_64_bits(leaf, entry):
        return np.array(leaf)[()]
    # What was a Python number must not widen the arrays that it meets.
    is_weak = getattr(fresh, "weak_type", False) and not leaf.shape
    return _placed(leaf.item() if is_weak else leaf, fresh)


def _needs_64_bits(leaf: Any, entry: dict[str, Any]) -> bool:
    if not entry.get("host"):
        return False
    with np.errstate(over="ignore"):
        narrowed = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
    return not np.array_equal(narrowed, leaf, equal_nan=True)


def _placed(leaf: Any, fresh: Any) -> jax.Array:
    """A copy, so that donating it leaves the checkpoint whole."""
    sharding = getattr(fresh, "sharding", None) if getattr(fresh, "committed", True) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # Under jax.set_mesh, `eval_shape` names the mesh without its devices.
        sharding = None if sharding.mesh.empty else sharding.spec  # type: ignore[union-attr]
    if sharding is None and isinstance(leaf, jax.Array) and leaf.committed:
        leaf = jax.device_get(leaf)  # Or it would stay bound to the devices that it was read onto.
    return jax.device_put(leaf, sharding, may_alias=False)
