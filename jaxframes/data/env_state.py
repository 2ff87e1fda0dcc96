"""Sends the backend's state up a pipe in `info`, which no reset replaces, to be recorded."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, map_nested, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.layer import innermost
from jaxframes.pipe.pipe import Pipe, batch_of, each_layer, with_transforms

ENTRY = "jaxframes_env_state"  # Apart from any entry of the env's own.


class _Sealed(NamedTuple):
    """Hides the state from transforms that rearrange the dicts in `info`."""

    state: PyTree


class StateInInfo(Transform):
    """It stands first in the pipe."""

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        return self._shown(env, *super().init(env, key))

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        return self._shown(env, *super().step(env, key, state, action))

    def _shown(self, env: Env, state: Pair, timestep: TimeStep) -> tuple[Pair, TimeStep]:
        return state, with_info(timestep, **{ENTRY: _Sealed(innermost(env, state[0])[1])})


def showing_state(pipe: Pipe) -> Pipe:
    """`pipe`, with the backend's state in each timestep's `info`."""
    batch_of(pipe).require_device("its state cannot be recorded", "Take 'env_state' out of record")
    pipe = with_transforms(pipe, (StateInInfo(), *pipe.transforms))
    require_carried(pipe, ENTRY, "record has 'env_state', which travels")
    return pipe


def require_carried(pipe: Pipe, name: str, what_travels: str, start: int = 0) -> None:
    """Raises unless an entry that the first transform puts into `info` reaches the top."""
    for entry, layer in each_layer(pipe)[start:]:
        if name not in layer.start_shapes[1].info:
            raise ValueError(
                f"{what_travels} in info, but a transform replaces all of info: {entry!r}. Have it "
                "keep the entries that it is given: info=timestep.info | {...}."
            )


def with_state(timestep: TimeStep, state: PyTree) -> TimeStep:
    """A timestep from the plain pipe, in the form that it would have with `StateInInfo`."""
    batch = timestep.valid.shape

    def add(one: TimeStep) -> TimeStep:
        def for_each_substep(x: jax.Array) -> jax.Array:
            spaced = jnp.expand_dims(x, range(len(batch), one.valid.ndim))
            return jnp.broadcast_to(spaced, one.valid.shape + x.shape[len(batch) :])

        return with_info(one, **{ENTRY: _Sealed(jax.tree.map(for_each_substep, state))})

    return map_nested(add, timestep)


def without_state(timestep: TimeStep) -> TimeStep:
    """The inverse of `with_state`."""
    return map_nested(lambda one: one._replace(info=_others(one.info)), timestep)


def split_info(timestep: TimeStep) -> tuple[PyTree, dict[str, Any]]:
    """The backend's state, and `info` without it. Each sub-step has its own as "env_state"."""

    def unsealed(one: TimeStep) -> TimeStep:
        return one._replace(info=_others(one.info) | {"env_state": one.info[ENTRY].state})

    info = _others(timestep.info)
    nested = {name: map_nested(unsealed, x) for name, x in info.items() if isinstance(x, TimeStep)}
    return timestep.info[ENTRY].state, info | nested


def _others(info: dict[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in info.items() if name != ENTRY}
