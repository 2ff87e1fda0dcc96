"""Tells each episode of an evaluation its number, which chooses its level and its keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.keys import draws_repeat
from jaxframes.base.module import compiled
from jaxframes.base.trees import PyTree, map_nodes
from jaxframes.core.env import Env, batch_shape
from jaxframes.core.lasting import Lasting
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.layer import Layer, afresh
from jaxframes.pipe.pipe import Pipe, batch_of
from jaxframes.pipe.state import PipeState
from jaxframes.transforms.auto_reset import before_reset
from jaxframes.transforms.levels import levels_in, on_row


def numbered(pipe: Pipe, key: jax.Array | None) -> Pipe:
    """Episode i of this pipe runs on row i of any levels, and with keys made of `key` and i."""
    if key is None and not levels_in(pipe.layers[-1]):
        return pipe
    if pipe.env.reset_mode:
        raise ValueError(
            "same_starts=True, but the bare env resets by itself, as one on the host does, so its "
            "starts cannot be chosen. Leave it out."
        )
    if not draws_repeat(key):
        raise ValueError(
            "same_starts=True, but key is an rbg key, whose draws depend on the batch. Pass "
            "jax.random.key(seed, impl='threefry2x32')."
        )
    return before_reset(pipe, _Numbered(key, pipe.num_envs or 1))


@compiled
def first_starts(pipe: Pipe, key: jax.Array) -> tuple[PipeState, TimeStep]:
    """`pipe.init(key)`, in which env i starts episode i."""
    if not any(isinstance(x, _Numbered) for x in pipe.transforms):
        return pipe.init(key)

    def start(env: Layer, key: jax.Array, _: PyTree, number: jax.Array) -> tuple[Pair, TimeStep]:
        return map_nodes(lambda x: x._replace(first=number), env, _Numbered).init(key)

    numbers = jnp.arange(pipe.num_envs or 1, dtype=jnp.int32).reshape(batch_shape(pipe))
    return batch_of(pipe).run(pipe.env, pipe.transforms, None, (start, key, numbers, True))


class _Count(NamedTuple):
    episode: jax.Array
    step: jax.Array


class _Numbered(Lasting, Transform):
    """Stands just before the reset."""

    leaf_fields = ("key", "first")

    def __init__(self, key: jax.Array | None, num_envs: int) -> None:
        self.key, self.num_envs, self.first = key, num_envs, 0

    def _key(self, given: jax.Array, count: _Count) -> jax.Array:
        if self.key is None:
            return given
        return jax.random.fold_in(jax.random.fold_in(self.key, count.episode), count.step)

    def _start(self, env: Env, key: jax.Array, episode: jax.Array) -> tuple[Pair, TimeStep]:
        count = _Count(episode, jnp.zeros((), jnp.int32))
        inner, timestep = on_row(env, episode).init(self._key(key, count))
        return (inner, count), timestep

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        return self._start(env, key, jnp.asarray(self.first, jnp.int32))

    def restart(self, env: Env, key: jax.Array, own: _Count) -> tuple[Pair, TimeStep]:
        # What earlier episodes left would depend on the policy and on the batch.
        env = env if self.key is None else afresh(env)
        return self._start(env, key, own.episode + self.num_envs)

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        count = state[1]._replace(step=state[1].step + 1)
        inner, timestep = on_row(env, count.episode).step(self._key(key, count), state[0], action)
        return (inner, count), timestep
