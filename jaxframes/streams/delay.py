"""Latency."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree
from jaxframes.core.stream import Part, StreamTransform, require_key
from jaxframes.core.transform import Key
from jaxframes.streams.ring import History
from jaxframes.streams.window import Padding, Window, padded_spec, span


class DelayState(NamedTuple):
    ring: History
    delay: jax.Array


class Delay(Window):
    """Action or observation latency: the value from some steps ago, within its episode.

    Before a `FrameSkip` in the pipe it counts sub-steps; after one, policy steps.

    Args:
        num_steps: The delay, or an inclusive `(shortest, longest)` to draw from.
        padding: What comes out until the first value is due: "repeat" (that value), "zeros", a
            number, or an array such as a default pose.
        resample: When a range is drawn from. "episode" gives a steady latency. "step" gives
            jitter, in which values can repeat, be skipped or come out of order.
        capacity: The longest delay that it has room for. `num_steps` is then a leaf and may be
            traced, so a curriculum compiles once.

    Raises:
        ValueError: If `num_steps` is beyond `capacity`.

    >>> jf.Delay(2, padding=0).offline([1, 2, 3, 4, 7], first=[1, 0, 0, 0, 1]).tolist()
    [0, 0, 1, 2, 0]
    """

    def __init__(
        self,
        num_steps: int | tuple[int, int],
        padding: Padding = "repeat",
        *,
        resample: Literal["episode", "step"] = "episode",
        capacity: int | None = None,
    ) -> None:
        self.padding = padding
        self.resample = checks.choice("resample", resample, ("episode", "step"))
        self.capacity: int | None = None
        if capacity is None:
            if checks.is_traced(num_steps):
                raise TypeError(
                    f"num_steps={num_steps} is traced, but it decides a shape. Pass capacity= too, "
                    "with the longest delay that you will use."
                )
            self.num_steps: Any = checks.count_or_range("num_steps", num_steps, low=0)
        else:
            self.capacity = checks.count("capacity", capacity, low=0, high=checks.MAX_WINDOW)
            self.num_steps = _within(num_steps, self.capacity)
        self.stochastic = np.ndim(self.num_steps) == 1
        self.draws_each_episode = self.stochastic and resample == "episode"

    @property
    def lags(self) -> np.ndarray:  # type: ignore[override]
        return np.array([np.max(self.num_steps) if self.capacity is None else self.capacity])

    def combine(self, window: jax.Array) -> jax.Array:
        return window.squeeze(0)

    # Overriding `init` turns off Window's fast path, so turn it on again.
    step_with_final = Window.step_with_final

    def storage_parts(self, state: DelayState, spec: PyTree) -> Iterator[Part]:
        yield Part(self, reach=span(self) - 1)  # With no ring: a delayed value is stored whole.

    def run_offline(self, xs: PyTree, first: jax.Array, next_xs: PyTree, time_axis: int) -> PyTree:
        run = Window.run_offline if self.capacity is None else StreamTransform.run_offline
        return run(self, xs, first, next_xs, time_axis)

    def _draw(self, key: Key) -> jax.Array:
        if not self.stochastic:
            return jnp.asarray(self.num_steps, jnp.int32)
        shortest, longest = self.num_steps
        return jax.random.randint(require_key(self, key), (), shortest, longest + 1, jnp.int32)

    def init(self, x: PyTree, *, key: Key = None) -> tuple[DelayState, PyTree]:
        delay = self._draw(key)
        ring, y = self._start(x, delay[None])
        return DelayState(ring, delay), y

    def _advance(
        self, state: Any, x: Any, final_x: Any, first: Any, key: Key
    ) -> tuple[PyTree, PyTree, PyTree]:
        self._require_state(state, DelayState)
        # A delay that stays as it is drops out of a loop's carry.
        if isinstance(self.num_steps, int):
            ring, y, final = self._push(state.ring, x, final_x, first, self.lags, self.lags)
            return state._replace(ring=ring), y, final
        drawn = self._draw(key)
        going_on = state.delay if self.draws_each_episode else drawn
        delay = jnp.where(first, drawn, going_on)
        ring, y, final = self._push(state.ring, x, final_x, first, going_on[None], delay[None])
        return DelayState(ring, delay), y, final

    def output_spec(self, spec: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: padded_spec(self, leaf), spec)


def _within(num_steps: Any, capacity: int) -> np.ndarray | jax.Array:
    """A delay or its two bounds as an array, whose form does not depend on their values."""
    if not checks.is_traced(num_steps):
        given = num_steps.tolist() if hasattr(num_steps, "tolist") else num_steps
        checked = checks.count_or_range("num_steps", given, low=0)
        if np.max(checked) > capacity:
            raise ValueError(
                f"num_steps={given!r} is beyond capacity={capacity}. Pass a capacity of at least "
                f"{np.max(checked)}."
            )
        return np.full((2,) * np.ndim(given), checked, np.int32)
    bounds = jnp.asarray(num_steps)
    if bounds.shape not in ((), (2,)) or not jnp.issubdtype(bounds.dtype, jnp.integer):
        raise ValueError(
            f"num_steps is {bounds.dtype}{list(bounds.shape)}. Pass an integer, or a pair of them."
        )
    bounds = bounds.astype(jnp.int32)
    clipped = jnp.clip(bounds, 0, capacity)
    clipped = jnp.minimum(clipped, clipped.ravel()[-1])
    return checks.guarded(
        clipped,
        (clipped != bounds).any(),
        f"A traced num_steps does not fit capacity={capacity}. Pass (shortest, longest) "
        "from 0 to the capacity, or raise that.",
    )
