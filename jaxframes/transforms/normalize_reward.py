"""Scales rewards by statistics that a whole batch shares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, for_summing, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.statistics import Shared
from jaxframes.core.timestep import RAW_REWARD, TimeStep, with_info
from jaxframes.core.transform import Key, StepTransform
from jaxframes.streams.moments import ByMoments, Statistics


class ReturnState(NamedTuple):
    discounted_return: PyTree
    statistics: Shared


class NormalizeReward(ByMoments, StepTransform):
    """Reward normalization: divides by the running standard deviation of the discounted return.

    Each env's return restarts with its episode; the statistics go on. Until returns differ,
    rewards pass unscaled.

    Args:
        discount: The discount per step of that return.
        epsilon: Added to the variance.
        clip: Limit the output to `±clip`. None sets no limit.
        max_magnitude: A return beyond this, or a NaN, is left out of the statistics.
        keep_raw: Also put the unscaled reward into `info["raw_reward"]`. `Replay` then stores that,
            and scales each draw by the statistics that `sample` is given.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.AutoReset(), jf.NormalizeReward(0.99))
    """

    def __init__(
        self,
        discount: float,
        *,
        epsilon: float = 1e-8,
        clip: float | None = 10.0,
        max_magnitude: float = 1e9,
        keep_raw: bool = False,
    ) -> None:
        super().__init__(epsilon=epsilon, clip=clip, max_magnitude=max_magnitude, keep_raw=keep_raw)
        self.discount = checks.scalar("discount", discount, 0, 1)
        for name, value in self._limits().items():
            checks.scalar(name, value)

    def apply(self, statistics: Statistics, x: jax.Array) -> jax.Array:
        # Rewards are not centred, so while they are all alike, scaling would blow them up.
        return self._scaled(x, x, statistics.variance, statistics.variance > self.epsilon)

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[ReturnState, TimeStep]:
        returns = zeros_like(jax.tree.map(for_summing, timestep.reward))
        statistics = self.start_statistics(timestep.reward)
        return ReturnState(returns, statistics), self._with_raw(timestep)

    def on_timestep(
        self, env: Env, state: ReturnState, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[ReturnState, TimeStep]:
        returns = jax.tree.map(
            lambda past, r: past * jnp.asarray(self.discount, past.dtype) + r.astype(past.dtype),
            state.discounted_return,
            timestep.reward,
        )
        statistics = self.add_samples(state.statistics, [returns], [timestep.valid])
        reward = self.apply_statistics(statistics, timestep.reward)
        state = ReturnState(zero_where(timestep.done, returns), statistics)
        return state, self._with_raw(timestep)._replace(reward=reward)

    def _with_raw(self, timestep: TimeStep) -> TimeStep:
        return with_info(timestep, **{RAW_REWARD: timestep.reward}) if self.keep_raw else timestep
