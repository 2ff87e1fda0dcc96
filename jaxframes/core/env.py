"""The env interface."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxframes.core.module import Module
from jaxframes.core.specs import describe
from jaxframes.core.timestep import TimeStep
from jaxframes.core.trees import PyTree

if TYPE_CHECKING:
    from jaxframes.core.pipe import Pipe
    from jaxframes.core.stream import StreamTransform
    from jaxframes.core.transform import Transform


class Env(Module):
    """One environment as two pure functions. It never resets by itself.

    A subclass gives `init`, `step` and the two specs, as attributes or properties. Its float
    and array attributes are pytree leaves; name exceptions in `static_fields` or `leaf_fields`.

    Attributes:
        observation_spec: A pytree of `Box` and `Discrete`, for one env even when vectorised.
        action_spec: Likewise.
        params: What `vectorize(params=...)` replaces to give each env its own.
        backend: The library env inside an adapter.
        num_envs: The batch size, or None for a single env.
        agents: The agents' names in the env's own order, or None.
        groups: Each group's members, after `GroupAgents`.
        reset_mode: The mode of the pipe's `AutoReset`, or None.
        time_limit: The most steps that an episode can take, where that is known.
        draws_each_episode: Whether replaying one start would remove randomness that was asked
            for. `AutoReset(strategy="cached")` is then refused.

    >>> class Countdown(jf.Env):
    ...     observation_spec = jf.Box(0, 3, (), jnp.int32)
    ...     action_spec = jf.Discrete(2)
    ...
    ...     def init(self, key):
    ...         return jnp.int32(3), jf.TimeStep.start(jnp.int32(3))
    ...
    ...     def step(self, key, state, action):
    ...         left = state - action
    ...         return left, jf.TimeStep.transition(left, reward=-1.0, terminated=left == 0)
    >>> jf.testing.check_env(Countdown())
    """

    observation_spec: PyTree
    action_spec: PyTree
    params: PyTree = None
    backend: Any = None
    num_envs: int | None = None
    agents: Sequence[str] | None = None
    groups: Mapping[str, tuple[str, ...]] | None = None
    reset_mode: str | None = None
    time_limit: int | None = None
    draws_each_episode: bool = False
    # Top-level observation entries with a leading agent axis: the groups, and copies of them.
    _grouped_entries: frozenset[Any] = frozenset()

    @abc.abstractmethod
    def init(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        """Starts an episode."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        """Takes one step. Without `AutoReset`, do not call it again once `done` is true."""

    def pipe(self, *transforms: "Transform | StreamTransform") -> "Pipe":
        """Adds transforms, listed from the env outward.

        Observations pass through them left to right, and actions right to left.
        """
        from jaxframes.core.pipe import Pipe  # A pipe is an env, so the two import each other.

        return Pipe(self).pipe(*transforms)

    def vectorize(self, num_envs: int, *, params: PyTree = None, sharding: Any = None) -> "Pipe":
        """Runs a batch: `jax.vmap` of this env over `jax.random.split(key, num_envs)`.

        Args:
            num_envs: The batch size.
            params: Shaped like `env.params`. A leaf with an extra leading axis of `num_envs`
                gives each env its own value; any other is shared.
            sharding: A `NamedSharding` of the env axis, or a `Mesh` to split it over.
        """
        return self.pipe().vectorize(num_envs, params=params, sharding=sharding)

    def _label(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{self._label()}  {describe(self.observation_spec)}"


def require_env(env: Any) -> None:
    if not isinstance(env, Env):
        raise TypeError(
            f"env={env!r} is not a jaxframes Env. Adapt it first, with from_gymnax, from_brax, "
            "from_playground or from_jaxmarl."
        )


def batch_shape(env: Env) -> tuple[int, ...]:
    return () if env.num_envs is None else (env.num_envs,)
