"""Delays rewards without making any up or losing any."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxframes.base.trees import PyTree, select, zero_where
from jaxframes.core.stream import StreamTransform
from jaxframes.core.transform import Key
from jaxframes.streams.delay import Delay, DelayState
from jaxframes.streams.ring import frames_back, size_of


class RewardDelay(StreamTransform[DelayState]):
    """A `Delay`, for a step that may end its episode."""

    takes_pytrees = Delay.takes_pytrees

    def __init__(self, delay: Delay, ends: jax.Array) -> None:
        self.delay, self.ends, self.stochastic = delay, ends, delay.stochastic

    def init(self, x: PyTree, *, key: Key = None) -> tuple[DelayState, PyTree]:
        return self.delay.init(x, key=key)

    def step(
        self, state: DelayState, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[DelayState, PyTree]:
        state, due = self.delay.step(state, x, first, key=key)
        if isinstance(self.delay.padding, str):
            due = zero_where(state.ring.age < state.delay, due)
        lags = jnp.arange(size_of(state.ring), dtype=jnp.int32)
        is_held = (lags < state.delay) & (lags <= state.ring.age)
        held = zero_where(~is_held, frames_back(state.ring, lags))
        return state, select(self.ends, jax.tree.map(lambda a, b: a + b.sum(0), due, held), due)
