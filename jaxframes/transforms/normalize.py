"""Normalisation by statistics that a whole batch shares."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxframes.core import checks
from jaxframes.core.batch import Shared
from jaxframes.core.env import Env
from jaxframes.core.masked import with_statistics
from jaxframes.core.pipe import PipeState
from jaxframes.core.specs import Box, Spec, describe
from jaxframes.core.stream import Key, Pooled, StreamTransform
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform
from jaxframes.core.trees import PyTree, as_arrays, nodes, zero_where
from jaxframes.transforms.moments import Statistics, updated
from jaxframes.transforms.stateless import float_dtype

Freezable = TypeVar("Freezable")


class _Normalizer(Pooled):
    # The entries with a leading agent axis, whose members pool; True for the whole value.
    _grouped: frozenset[Any] | bool = False

    def __init__(self, epsilon: float, clip: float | None, max_magnitude: float) -> None:
        self.epsilon = checks.number("epsilon", epsilon, 0)
        self.clip = None if clip is None else checks.number("clip", clip, 0)
        self.max_magnitude = checks.number("max_magnitude", max_magnitude, 0, 1e15)

    def _map(self, fn: Callable[..., Any], x: PyTree, *others: PyTree) -> PyTree:
        """Maps `fn(number of agent axes, leaf, ...)` over the arrays of `x`."""

        def call(path: Any, *leaves: Any) -> Any:
            if isinstance(self._grouped, bool):
                return fn(int(self._grouped), *leaves)
            return fn(int(bool(path) and path[0].key in self._grouped), *leaves)

        return jax.tree.map_with_path(call, x, *others)

    def _initial(self, x: PyTree) -> PyTree:
        empty = self._map(lambda lead, a: Statistics.empty(a.shape[lead:], a.dtype), x)
        if self.statistics is None:
            return empty
        if jax.tree.map(jnp.shape, self.statistics) != jax.tree.map(jnp.shape, empty):
            given = [one.mean for one in nodes(self.statistics, Statistics)]
            raise ValueError(
                f"statistics are of {describe(given)}, but {self!r} is given {describe(x)}. "
                "Freeze with the statistics of the same transforms."
            )
        return as_arrays(self.statistics)

    def _updated(self, statistics: PyTree, values: list[PyTree], real: list[Any]) -> PyTree:
        if self.statistics is not None:
            return statistics
        counts = jnp.stack(real) & self._counted

        def update(lead: int, x: jax.Array, old: Statistics, *more: jax.Array) -> Statistics:
            samples = jnp.stack([x, *more]).reshape(-1, *x.shape[lead:])
            real = jnp.repeat(counts, len(samples) // len(counts))
            return updated(old, samples, real, self.max_magnitude, self._pool_axes)

        return self._map(update, values[0], statistics, *values[1:])

    def _standardized(self, x: PyTree, statistics: PyTree, centre: bool) -> PyTree:
        def standardize(x: jax.Array, known: Statistics) -> jax.Array:
            # Rewards are not centred, so while they are all alike, scaling would blow them up.
            usable = known.count > 0 if centre else known.variance > self.epsilon
            scale = jnp.where(usable, jax.lax.rsqrt(known.variance + self.epsilon), 1)
            y = x.astype(scale.dtype)
            if centre:
                y = y - jnp.broadcast_to(known.mean, y.shape)
            y = y * jnp.broadcast_to(scale, y.shape)
            if self.clip is not None:
                y = jnp.clip(y, -self.clip, self.clip)
            return y.astype(float_dtype(x.dtype))

        if self.statistics is not None:
            statistics = as_arrays(self.statistics)
        return jax.tree.map(standardize, x, statistics)


class Normalize(_Normalizer, StreamTransform):
    """Gives `(x - mean) / sqrt(variance + epsilon)`, by running statistics of each element.

    The statistics pool all envs and a group's members, and no reset clears them. Each
    observation counts once, an episode's first and last included. Integers become float32.

    Args:
        epsilon: Added to the variance.
        clip: Limit the output to `±clip`.
        max_magnitude: A sample beyond this, or with a NaN, is left out of the statistics.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.Normalize()).vectorize(8)
    >>> state, _ = env.init(key)
    >>> (statistics,) = jf.get_statistics(state)
    >>> statistics.mean.shape, int(statistics.count)
    ((4,), 8)
    """

    stage = "statistics"
    takes_pytrees = True

    def __init__(
        self, *, epsilon: float = 1e-8, clip: float | None = None, max_magnitude: float = 1e9
    ) -> None:
        super().__init__(epsilon, clip, max_magnitude)

    def init(self, x: PyTree, *, key: Key = None) -> tuple[Shared, PyTree]:
        return self.step(Shared(self._initial(as_arrays(x))), x)

    def step(
        self, state: Shared, x: PyTree, first: Any = False, *, key: Key = None
    ) -> tuple[Shared, PyTree]:
        x = as_arrays(x)
        statistics = self._updated(state.value, [x], [True])
        return Shared(statistics), self._standardized(x, statistics, centre=True)

    def output_spec(self, spec: PyTree) -> PyTree:
        def standardized(leaf: Spec) -> Spec:
            limit = jnp.inf if self.clip is None else self.clip
            return Box(-limit, limit, leaf.shape, float_dtype(leaf.dtype))

        jax.eval_shape(lambda: self._initial(spec))
        return jax.tree.map(standardized, spec)

    def _step_with_final(self, state: Any, x: Any, final_x: Any, first: Any, key: Key) -> Any:
        statistics = self._updated(state.value, [x, final_x], [True, first])
        y, final_y = (self._standardized(one, statistics, centre=True) for one in (x, final_x))
        return Shared(statistics), y, final_y

    def _on_members(self) -> "Normalize":
        return self._replace(_grouped=True)

    def _on_agents(self, grouped: frozenset[Any]) -> tuple[StreamTransform, frozenset[Any]]:
        return self._replace(_grouped=grouped), grouped


class ReturnState(NamedTuple):
    discounted_return: PyTree
    statistics: Shared


class NormalizeReward(_Normalizer, Transform):
    """Divides rewards by the running standard deviation of the discounted return.

    Each env's return restarts with its episode; the statistics go on. Until returns differ,
    rewards pass unscaled. The keyword arguments are those of `Normalize`.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.AutoReset(), jf.NormalizeReward(0.99))
    """

    stage = "statistics"
    keeps_observations = True

    def __init__(
        self,
        discount: float,
        *,
        epsilon: float = 1e-8,
        clip: float | None = None,
        max_magnitude: float = 1e9,
    ) -> None:
        super().__init__(epsilon, clip, max_magnitude)
        self.discount = checks.number("discount", discount, 0, 1)

    def _for(self, env: Env) -> "NormalizeReward":
        return self._replace(_grouped=frozenset(env.groups)) if env.groups else self

    def init(self, env: Env, key: jax.Array) -> tuple[Any, TimeStep]:
        inner, timestep = env.init(key)
        statistics = self._for(env)._initial(timestep.reward)
        returns = jax.tree.map(
            lambda reward, known: jnp.zeros(reward.shape, known.mean.dtype),
            timestep.reward,
            statistics,
        )
        return (inner, ReturnState(returns, Shared(statistics))), timestep

    def step(self, env: Env, key: jax.Array, state: Any, action: PyTree) -> tuple[Any, TimeStep]:
        inner, timestep = env.step(key, state[0], action)
        returns = jax.tree.map(
            lambda past, r: past * jnp.asarray(self.discount, past.dtype) + r.astype(past.dtype),
            state[1].discounted_return,
            timestep.reward,
        )
        statistics = self._for(env)._updated(state[1].statistics.value, [returns], [timestep.valid])
        own = ReturnState(zero_where(timestep.done, returns), Shared(statistics))
        reward = self._standardized(timestep.reward, statistics, centre=False)
        return (inner, own), timestep._replace(reward=reward)


def get_statistics(state: PyTree) -> tuple[PyTree, ...]:
    """The running statistics in a state or a rollout's carry: one entry for each normaliser.

    They are in the pipe's order. Each entry is shaped like the observation or reward that it
    is of, with a record of `mean`, `variance` and `count` for each array.
    """
    pipes = nodes(state, PipeState)
    return pipes[0].statistics if pipes else tuple(one.value for one in nodes(state, Shared))


def freeze(env: Freezable, statistics: PyTree) -> Freezable:
    """The same pipe or transform, applying `statistics` from `init` on and never updating them.

    They have no env axis, so they suit any batch size, `offline`, and a robot's own loop.

    >>> pipe = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.Normalize())
    >>> state, _ = pipe.vectorize(8).init(key)
    >>> evaluation = jf.freeze(pipe, jf.get_statistics(state))
    >>> on_robot = jf.freeze(jf.Normalize(), jf.get_statistics(state))
    """
    entries = tuple(statistics) if type(statistics) in (tuple, list) else (statistics,)
    needed = len(nodes(env, Pooled))
    if len(entries) != needed or not all(nodes(entry, Statistics) for entry in entries):
        raise ValueError(
            f"statistics has {len(entries)} entries, and there are {needed} normalisers to "
            "freeze. Pass what get_statistics gave, with one entry for each."
        )
    frozen = with_statistics(env, entries)
    if isinstance(frozen, Env):
        _ = frozen.observation_spec  # So that statistics of another shape fail now.
    return frozen
