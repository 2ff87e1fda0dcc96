"""Scales rewards by statistics that a whole batch shares."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, for_summing, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.statistics import Shared
from jaxframes.core.timestep import RAW_REWARD, TimeStep, with_info
from jaxframes.core.transform import Key, StepTransform
from jaxframes.streams.blow_ups import limit_of
from jaxframes.streams.moments import USUAL_CLIP, ByMoments
from jaxframes.streams.statistics import Statistics


class ReturnState(NamedTuple):
    discounted_return: PyTree
    statistics: Shared


class NormalizeReward(ByMoments, StepTransform):
    """Reward normalization: divides by the running standard deviation of the discounted return.

    Each env's return restarts with its episode; the statistics go on. Until returns differ,
    rewards pass unscaled. A reward that is NaN, or a million times the usual return, is left out of
    the return.

    Args:
        discount: The discount per step of that return.
        epsilon: Added to the variance.
        clip: Limit the output to `±clip`. None sets no limit.
        max_magnitude: Also leave each return beyond this out of the statistics.
        keep_raw: Also put the unscaled reward into `info["raw_reward"]`. `Replay` then stores that,
            and scales each draw by the statistics that `sample` is given.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.AutoReset(), jf.NormalizeReward(0.99))
    """

    def __init__(
        self,
        discount: float,
        *,
        epsilon: float = 1e-8,
        clip: float | None = USUAL_CLIP,
        max_magnitude: float = math.inf,
        keep_raw: bool = False,
    ) -> None:
        super().__init__(epsilon=epsilon, clip=clip, max_magnitude=max_magnitude, keep_raw=keep_raw)
        self.discount = checks.scalar("discount", discount, 0, 1)
        for name, value in self._limits().items():
            checks.scalar(name, value)

    def apply(self, statistics: Statistics, x: jax.Array) -> jax.Array:
        return self._scaled(x, x, statistics)

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[ReturnState, TimeStep]:
        returns = zeros_like(jax.tree.map(for_summing, timestep.reward))
        statistics = self.start_statistics(timestep.reward)
        return ReturnState(returns, statistics), self._with_raw(timestep)

    def on_timestep(
        self, env: Env, state: ReturnState, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[ReturnState, TimeStep]:
        past = jax.tree.map(
            lambda x: x * jnp.asarray(self.discount, x.dtype), state.discounted_return
        )
        returns = jax.tree.map(lambda x, r: x + r.astype(x.dtype), past, timestep.reward)
        statistics = self.add_samples(state.statistics, [returns], [timestep.valid])
        reward = self.apply_statistics(statistics, timestep.reward)
        returns = jax.tree.map(self._unless_blown, returns, past, statistics.value)
        state = ReturnState(zero_where(timestep.done, returns), statistics)
        return state, self._with_raw(timestep)._replace(reward=reward)

    def _unless_blown(self, new: jax.Array, past: jax.Array, statistics: Statistics) -> jax.Array:
        """A return that kept a blown reward would decay into the range that the statistics take."""
        limit = jnp.broadcast_to(limit_of(statistics, self.max_magnitude), new.shape)
        return jnp.where(abs(new) <= limit, new, past)

    def _with_raw(self, timestep: TimeStep) -> TimeStep:
        return with_info(timestep, **{RAW_REWARD: timestep.reward}) if self.keep_raw else timestep
