"""What differs between JAX's kinds of random key."""

from typing import Any, NamedTuple

import jax

from jaxframes.base.trees import PyTree, is_key, key_bits

# For `fold_in`: far above the length of any split, so the env beneath keeps its own key's draws.
HOOK_SALT, STAGGER_SALT, LEVEL_SALT, MOVE_SALT, EPISODE_SALT, ROUND_SALT, FINAL_SALT = range(
    2**31 - 1, 2**31 - 8, -1
)
HELD_SALT = 2**30  # Less the number of a leaf in the backend's state.


class EnvKey(NamedTuple):
    """One env's key, and how it was split off its batch's key."""

    own: jax.Array
    batch_key: jax.Array
    number: jax.Array


def constant_like(key: jax.Array) -> jax.Array:
    """A fixed key of the same kind. A state may keep its key, and must then keep its type."""
    return jax.random.key(0, impl=jax.random.key_impl(key))


def key_for_final(key: jax.Array | None) -> jax.Array | None:
    """For an episode's last observation, which must not share draws with the next one's first."""
    return None if key is None else jax.random.fold_in(key, FINAL_SALT)


def draws_repeat(tree: PyTree) -> bool:
    """Whether each key in `tree` gives the same numbers in any batch.

    Under `vmap`, rbg keys draw the whole batch's numbers from the first env's key.
    """
    return not any(map(_is_rbg, jax.tree.leaves(tree)))


def rekeyed(tree: PyTree, key: jax.Array) -> PyTree:
    """`tree` with its rbg keys drawn anew, for an env whose step will be thrown away.

    If the first env stepped twice with one key, all the others would repeat their draws.
    """
    return jax.tree.map(lambda leaf: key_like(leaf, key) if _is_rbg(leaf) else leaf, tree)


def _is_rbg(leaf: Any) -> bool:
    return is_key(leaf) and "rbg" in leaf.dtype.name


def legacy_key(key: jax.Array) -> jax.Array:
    """The raw data of a key of JAX's default kind, for libraries that take only those."""
    default = jax.random.key(0)
    if key.dtype == default.dtype:
        return jax.random.key_data(key)
    return jax.random.bits(key, jax.random.key_data(default).shape, "uint32")


def key_like(old: jax.Array, key: jax.Array) -> jax.Array:
    """`key`, or keys drawn from it, in the shape and the form of the typed or legacy `old`."""
    if (old.shape, old.dtype) == ((), key.dtype):
        return key
    bits, shape = legacy_key(key), key_bits(old).shape
    bits = bits if bits.shape == shape else jax.random.bits(key, shape, "uint32")
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(old)) if is_key(old) else bits
