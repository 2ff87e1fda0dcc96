"""What an env returns beside its state."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self

import jax
import jax.numpy as jnp
from typing_extensions import TypeVar

from jaxframes.base.trees import PyTree, as_array, as_arrays, new_buffers, zero_where, zeros_like

# The entries of `info` that `keep_raw=True` adds.
RAW, RAW_FINAL, RAW_REWARD = "raw_observation", "raw_final_observation", "raw_reward"
PLAYER = "player"  # The entry of `info` that says who is to move, in a game of turns.
FLAGS = ("first", "valid", "terminated", "truncated")
Observation = TypeVar("Observation", default=Any)


class TimeStep(NamedTuple, Generic[Observation]):
    """What a step returns: the observation, reward, `terminated`, `truncated` and `info`.

    It has the same structure, shapes and dtypes from `init` and from `step`.

    Attributes:
        observation: What the policy acts on. After a same-step reset, the new episode's first.
        first: Whether `observation` starts an episode.
        action_mask: The actions that are legal for `observation`, or None.
        valid: Whether there was a transition. False from `init`, on a next-step reset and for
            an idle env.
        reward: Floating point, a pytree for several agents, and 0 where not `valid`.
        terminated: The episode reached its own end, so nothing follows to bootstrap from.
        truncated: The episode was cut short, as by a time limit. Both flags may be true.
        final_observation: The transition's true successor, through every transform. It equals
            `observation` unless a reset replaced that.
        info: The backend's entries and the transforms'. Zero-filled from `init`. In a game of
            turns, "player" is always the one who sees `observation`.
    """

    observation: Observation
    first: jax.Array
    action_mask: PyTree
    valid: jax.Array
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array
    final_observation: Observation
    info: dict[str, Any]

    @property
    def done(self) -> jax.Array:
        """Whether the transition ended its episode, for either reason."""
        return jnp.logical_or(self.terminated, self.truncated)

    @classmethod
    def start(
        cls,
        observation: PyTree,
        *,
        reward: PyTree = 0.0,
        action_mask: PyTree = None,
        info: dict[str, Any] | None = None,
    ) -> "TimeStep":
        """An episode's first timestep. `reward` and `info` give only their shapes and dtypes.

        In a game of turns, whose reward is a vector, `info["player"]` keeps its value.
        """
        step = cls.transition(observation, reward, action_mask=action_mask, info=info)
        kept = {PLAYER: step.info[PLAYER]} if num_players(step) else {}
        return new_buffers(as_start(step._replace(info=zeros_like(step.info) | kept)))

    @classmethod
    def transition(
        cls,
        observation: PyTree,
        reward: PyTree,
        terminated: Any = False,
        truncated: Any = False,
        *,
        action_mask: PyTree = None,
        info: dict[str, Any] | None = None,
    ) -> Self:
        """The timestep after one step of one env. Rewards take JAX's default float type."""
        reward = jax.tree.map(lambda leaf: leaf.astype(float), as_arrays(reward))
        decision: Any = observation, False, action_mask
        outcome: Any = True, reward, terminated, truncated, observation, info or {}
        return new_buffers(canonical(cls(*decision, *outcome)))


def canonical(timestep: Any) -> Any:
    """The timestep with arrays throughout, bool flags and masks, and floating-point rewards."""

    def as_float(reward: jax.Array) -> jax.Array:
        return reward if jnp.issubdtype(reward.dtype, jnp.floating) else reward.astype(float)

    timestep = as_arrays(timestep)
    flags = {name: getattr(timestep, name) for name in (*FLAGS, "action_mask")}
    flags = jax.tree.map(lambda flag: as_array(flag, bool), flags)
    return timestep._replace(reward=jax.tree.map(as_float, timestep.reward), **flags)


def as_start(timestep: TimeStep) -> TimeStep:
    """What an `init` returned, marked as a start, also if it is the timestep of a warm-up step."""
    flags: dict[str, Any] = dict.fromkeys(FLAGS, False) | {"first": True}
    timestep = canonical(timestep._replace(final_observation=timestep.observation, **flags))
    return timestep._replace(reward=zeros_like(timestep.reward))


def num_players(timestep: TimeStep) -> int:
    """For one env's timestep. It is 0 unless that is of a game of turns."""
    player: Any = timestep.info.get(PLAYER)
    is_named = getattr(player, "shape", None) == () and jnp.issubdtype(player.dtype, jnp.integer)
    return timestep.reward.shape[0] if is_named and getattr(timestep.reward, "ndim", 0) == 1 else 0


def with_info(timestep: TimeStep, /, **entries: Any) -> TimeStep:
    return timestep._replace(info={**timestep.info, **entries})


def map_observations(fn: Callable[[PyTree], PyTree], timestep: TimeStep) -> TimeStep:
    return timestep._replace(
        observation=fn(timestep.observation), final_observation=fn(timestep.final_observation)
    )


def map_nested(fn: Callable[[TimeStep], TimeStep], timestep: TimeStep) -> TimeStep:
    """Applies `fn` to the timesteps that stand in `info`, at any depth, and then to this one."""
    nested = {name: x for name, x in timestep.info.items() if isinstance(x, TimeStep)}
    info = timestep.info | {name: map_nested(fn, x) for name, x in nested.items()}
    return fn(timestep._replace(info=info))


def decision_fields(timestep: TimeStep) -> dict[str, Any]:
    """The fields about the next decision: the ones that a reset replaces."""
    return {name: getattr(timestep, name) for name in ("observation", "first", "action_mask")}


def blanked(timestep: TimeStep, where: jax.Array) -> TimeStep:
    """Clears the reward and the flags of transitions that did not happen."""
    names = "valid", "reward", "terminated", "truncated"
    return timestep._replace(**zero_where(where, {name: getattr(timestep, name) for name in names}))
