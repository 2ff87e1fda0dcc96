"""Gymnasium's vector envs in. They run on the host, called from inside the compiled program."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.adapters.vector_driver import VectorDriver
from jaxframes.base.trees import PyTree, zero_where, zeros_like
from jaxframes.core.timestep import TimeStep
from jaxframes.internals.tracers import io_callback
from jaxframes.pipe.host import HostBatch, HostEnv
from jaxframes.pipe.pipe import Pipe


def from_gymnasium(vector_env: Any, *, info: Mapping[str, Any] | None = None) -> Pipe:
    """Adapts a Gymnasium vector env, ALE's and envpool's included, in either auto-reset mode.

    It has its own batch and resets, so its pipe takes only what may follow an `AutoReset`. Each
    step runs once and in order, also under `jit` and `scan`. The host holds the env's state, so
    only the latest state can be stepped, and a restored run must call `init`.

    Args:
        vector_env: It is reset here, to learn its `info`, and by each `init`, with a seed drawn
            from the key. An "action_mask" in its `info` becomes the timestep's, in any form that
            its action space samples with.
        info: The entries to keep, each with one env's example. By default, the numeric ones that
            a reset gives, with their types there. An entry is zero in a step that lacks it, and a
            value that its type cannot hold is an error.

    Returns:
        A vectorized pipe that resets by itself.

    >>> import gymnasium
    >>> env = jf.from_gymnasium(gymnasium.make_vec("CartPole-v1", 4)).pipe(jf.FrameStack(2))
    >>> jf.rollout(env, None, key, 10)[1].observation.shape
    (10, 4, 2, 4)
    """
    driver = VectorDriver(vector_env, info)
    return Pipe(GymnasiumEnv(driver), (), HostBatch(driver.num_envs, [], None))


class GymnasiumEnv(HostEnv):
    def __init__(self, driver: VectorDriver) -> None:
        self._driver, self.reset_mode = driver, driver.reset_mode
        self.observation_spec, self.action_spec = driver.observation_spec, driver.action_spec

    @property
    def backend(self) -> Any:
        return self._driver.env

    def _label(self) -> str:
        return type(self.backend.unwrapped).__name__

    def blank(self) -> TimeStep:
        return zeros_like(self._driver.shapes)

    def _call(self, fn: Any, *args: PyTree) -> tuple[jax.Array, TimeStep]:
        result = io_callback(fn, self._driver.result_shapes, *args, ordered=True)
        tickets, (first, valid, terminated, truncated) = result.numbers[0], result.numbers[1:] > 0
        structure = jax.tree.structure(self.observation_spec)
        observation, final = map(structure.unflatten, (result.shown, result.final or result.shown))
        reward, info = zero_where(~valid, (result.reward, result.info))
        return tickets, TimeStep(
            observation, first, result.mask, valid, reward, terminated, truncated, final, info
        )

    def reset_all(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        # Env i takes the seed plus i, which must fit 32 bits.
        return self._call(self._driver.reset, jax.random.randint(key, (), 0, 2**30, jnp.int32))

    def step_all(self, tickets: jax.Array, action: PyTree) -> tuple[jax.Array, TimeStep]:
        return self._call(self._driver.step, tickets, action)
