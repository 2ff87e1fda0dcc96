"""The env interface."""

import abc
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from typing_extensions import TypeVar

from jaxframes.base.configs import plain
from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree, detached
from jaxframes.core.specs import conform, describe, shapes_of
from jaxframes.core.timestep import TimeStep

if TYPE_CHECKING:
    from jaxframes.core.stream import StreamTransform
    from jaxframes.core.transform import Transform
    from jaxframes.pipe.pipe import Pipe

ResetMode = Literal["same_step", "next_step"]
State = TypeVar("State", default=Any)


def _instead(name: str, ours: str) -> Any:
    """Stands for a name of Gymnasium's, gymnax's or brax's. A subclass may still have its own."""

    def refuse(env: object) -> NoReturn:
        raise AttributeError(f"A jaxframes env has no {name}. Use {ours}.")

    return functools.cached_property(refuse)


class Env(Module, Generic[State]):
    """An environment as two pure functions: `init`, which others call `reset`, and `step`.

    It never resets by itself.

    A subclass gives `init`, `step` and the two specs, as attributes or properties. Its float
    and array attributes are pytree leaves; name exceptions in `static_fields` or `leaf_fields`.
    Subclass `Env[MyState]` to have a type checker follow the state.

    Attributes:
        observation_spec: A pytree of `Box` and `Discrete`, for one env even when vectorized.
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

    if not TYPE_CHECKING:
        reset = _instead("reset", "state, timestep = env.init(key), or reset_where for some envs")
        observation_space = _instead("observation_space", "env.observation_spec, for one env")
        action_space = _instead("action_space", "env.action_spec, for one env")
        observation_size = _instead("observation_size", "env.observation_spec.shape")
        action_size = _instead("action_size", "env.action_spec.shape")
        default_params = _instead("default_params", "env.params. No call takes them")

    observation_spec: PyTree
    action_spec: PyTree
    params: PyTree = None
    backend: Any = None
    num_envs: int | None = None
    agents: Sequence[str] | None = None
    groups: Mapping[str, tuple[str, ...]] | None = None
    reset_mode: ResetMode | None = None
    time_limit: int | None = None
    draws_each_episode: bool = False

    @abc.abstractmethod
    def init(self, key: jax.Array) -> tuple[State, TimeStep]:
        """Starts an episode, and returns the state and the first timestep."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: State, action: PyTree) -> tuple[State, TimeStep]:
        """Returns the next state and timestep. Without `AutoReset`, stop once `done` is true.

        Args:
            key: A new random key for each step.
            state: What `init` or the last `step` returned.
            action: A value of `action_spec`, with a leading env axis if vectorized.
        """

    def pipe(self, *transforms: "Transform | StreamTransform") -> "Pipe":
        """Adds transforms, listed from the env outward.

        Observations pass through them left to right, and actions right to left.

        Args:
            *transforms: Stream transforms, and transforms of an env.

        Raises:
            ValueError: If they are in the wrong order, or one does not suit the env.
        """
        from jaxframes.pipe.pipe import Pipe  # A pipe is an env, so the two import each other.

        return Pipe(self).pipe(*transforms)

    def vectorize(
        self,
        num_envs: int,
        *,
        params: PyTree = None,
        sharding: Mesh | NamedSharding | None = None,
        axis_name: Hashable | Sequence[Hashable] = None,
    ) -> "Pipe":
        """Runs a batch: `jax.vmap` of this env over `jax.random.split(key, num_envs)`.

        Args:
            num_envs: The batch size.
            params: Shaped like `env.params`. A leaf with an extra leading axis of `num_envs`
                gives each env its own value; any other is shared.
            sharding: A `NamedSharding` of the env axis, or a `Mesh` to split it over.
            axis_name: The name, or names, of axes of your own `vmap`, `pmap` or `shard_map`.
                Running statistics pool over those too, so every replica holds the same.

        Returns:
            A `Pipe` whose states, actions and timesteps have a leading env axis.
        """
        return self.pipe()._batched(num_envs, params, sharding, axis_name)  # noqa: SLF001

    def backend_state(self, state: State) -> PyTree:
        """The state of the innermost env, or of the library's env behind an adapter."""
        return state

    def with_backend_state(self, state: State, backend_state: PyTree) -> State:
        """A copy of `state` in which `backend_state(state)` is replaced."""
        return backend_state

    def backend_params(self, state: State) -> PyTree:
        """The parameters of the present episode: `params`, with any drawn or a level's."""
        return self.params

    def with_params(self, params: PyTree) -> Self:
        """A copy that starts and steps on exactly these parameters, whatever `randomize` draws.

        In a vectorized pipe a leaf may have an env axis, as for `vectorize`. A pipe with `Levels`
        refuses it.
        """
        return self._replace(params=plain(params))

    @functools.cached_property
    def _action_form(self) -> tuple[Any, ...]:
        """Kept, since working out the spec takes longer than a step from Python."""
        specs, structure = jax.tree.flatten(shapes := shapes_of(self.action_spec))
        return shapes, structure, [(batch_shape(self) + x.shape, x.dtype, False) for x in specs]

    def _conformed(self, action: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(action)
        arrays = (x for x in leaves if type(x) is np.ndarray or isinstance(x, jax.Array))
        form = [(x.shape, x.dtype, getattr(x, "weak_type", False)) for x in arrays]
        if (structure, form) == self._action_form[1:]:
            return structure.unflatten(map(detached, leaves))
        return conform("action", action, self._action_form[0], batch_shape(self))

    def _label(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{self._label()}  {describe(self.observation_spec)}"


def env_label(env: Env) -> str:
    """The name to show for an env: the registered one if it has one, or its class's."""
    return env._label()  # noqa: SLF001 (a public name could clash with a subclass's attribute)


def as_pipe(env: Any) -> "Pipe":
    """What a user passed as `env`, as a pipe."""
    if not isinstance(env, Env):
        raise TypeError(
            f"env={env!r:.80} is not a jaxframes Env. Adapt it first, with from_gymnax, from_brax, "
            "from_gymnasium or their like."
        )
    return env.pipe()


def batch_shape(env: Env) -> tuple[int, ...]:
    return () if env.num_envs is None else (env.num_envs,)
