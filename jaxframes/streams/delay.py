"""Latency."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree
from jaxframes.core.stream import require_key
from jaxframes.core.transform import Key
from jaxframes.streams.ring import Ring
from jaxframes.streams.window import Padding, Window, padded_spec


class DelayState(NamedTuple):
    ring: Ring
    delay: jax.Array


class Delay(Window):
    """The value from some steps ago, and never one from an earlier episode.

    Before a `FrameSkip` in the pipe it counts sub-steps; after one, policy steps.

    Args:
        num_steps: The delay, or an inclusive `(shortest, longest)` to draw from at each start.
        padding: What comes out until the first value is due: "repeat" (that value), "zeros" or
            a number.

    >>> jf.Delay(2, padding=0).offline([1, 2, 3, 4, 7], first=[1, 0, 0, 0, 1]).tolist()
    [0, 0, 1, 2, 0]
    """

    def __init__(self, num_steps: int | tuple[int, int], padding: Padding = "repeat") -> None:
        self.padding = padding
        self.num_steps = checks.count_or_range("num_steps", num_steps, low=0)
        self.stochastic = self.draws_each_episode = isinstance(self.num_steps, tuple)

    @property
    def lags(self) -> Any:  # type: ignore[override]
        return np.max(self.num_steps, keepdims=True).reshape(1)

    def combine(self, window: jax.Array) -> jax.Array:
        return window.squeeze(0)

    # These two also hold for this class's state. A delayed value is stored as any other is.
    step_with_final = Window.step_with_final
    run_offline = Window.run_offline

    def _draw(self, key: Key) -> jax.Array:
        if isinstance(self.num_steps, int):
            return jnp.asarray(self.num_steps, jnp.int32)
        shortest, longest = self.num_steps
        return jax.random.randint(require_key(self, key), (), shortest, longest + 1, jnp.int32)

    def init(self, x: PyTree, *, key: Key = None) -> tuple[DelayState, PyTree]:
        delay = self._draw(key)
        ring, y = self._start(x, delay[None])
        return DelayState(ring, delay), y

    def _advance(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        self._require_state(state, DelayState)
        delay = jnp.where(first, self._draw(key), state.delay)
        ring, y, final = self._push(state.ring, x, final_x, first, state.delay[None], delay[None])
        return DelayState(ring, delay), y, final

    def output_spec(self, spec: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: padded_spec(self, leaf), spec)
