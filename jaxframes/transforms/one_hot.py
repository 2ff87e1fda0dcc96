"""Turns categories into vectors."""

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, for_summing
from jaxframes.core.env import Env
from jaxframes.core.specs import Box, Discrete, Spec
from jaxframes.core.timestep import TimeStep, map_observations
from jaxframes.core.transform import EachTimestep, Key


def one_hot(spec: Spec, x: jax.Array) -> jax.Array:
    if not isinstance(spec, Discrete):
        return x
    return jax.nn.one_hot(for_summing(x), spec.max_n, dtype=jnp.float32)


def one_hot_spec(spec: Spec) -> Spec:
    return Box(0, 1, (*spec.shape, spec.max_n)) if isinstance(spec, Discrete) else spec


class OneHot(EachTimestep):
    """Makes each `Discrete` array of the observation one-hot, in float32. The rest pass.

    The new axis is the last, and as long as the array's largest count.

    >>> counter = jf.Map(lambda x: (x > 0).astype("int32"), spec=jf.Discrete(2, (4,)))
    >>> jf.from_gymnax("CartPole-v1").pipe(counter, jf.OneHot()).observation_spec
    Box(0.0, 1.0, (4, 2), float32)
    """

    def observation_spec(self, env: Env) -> PyTree:
        return jax.tree.map(one_hot_spec, env.observation_spec)

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[None, TimeStep]:
        specs = env.observation_spec
        return None, map_observations(lambda x: jax.tree.map(one_hot, specs, x), timestep)
