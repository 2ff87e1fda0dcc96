"""Shows each life of a game as an episode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_array, new_containers, select, zero_where
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep, blanked, with_info
from jaxframes.core.transform import Key, StepTransform


class LivesState(NamedTuple):
    lives: jax.Array
    restarts: jax.Array  # With next-step resets: a life was just lost, so the next step is a start.


class EpisodicLife(StepTransform[LivesState]):
    """Episodic life: where `lives(timestep)` falls, later layers see a termination and a start.

    The game goes on. Put this after the resets and any `EpisodeStats` that should count whole
    games, and before a stack. `info["game_over"]` is true where the game itself ended.

    With next-step resets, the start takes one step of the game, with the action nearest to zero
    and its reward dropped. A start's `info` is zero, so a count that is read from `info` cannot
    fall in a game's first step.

    Args:
        lives: A function from one env's timestep to its number of lives.

    >>> def lives(timestep):  # One life is lost whenever the pole leans to the right.
    ...     return timestep.observation[2] <= 0
    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.EpisodicLife(lives))
    """

    def __init__(self, lives: Callable[[TimeStep], Any]) -> None:
        self.lives = checks.function("lives", lives)

    def check(self, env: Env) -> None:
        if env.reset_mode is None:
            raise ValueError(
                "EpisodicLife comes before any reset, so a lost life would end the game. Put it "
                "after AutoReset()."
            )

    def _count(self, timestep: TimeStep) -> jax.Array:
        count = as_array(self.lives(new_containers(timestep)))
        if count.shape != ():
            raise ValueError(
                f"lives={self.lives!r} returned the shape {count.shape}. Return one env's count."
            )
        return count.astype(jnp.float32)

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[LivesState, TimeStep]:
        state = LivesState(self._count(timestep), jnp.asarray(False))
        return state, with_info(timestep, game_over=timestep.done)

    def on_action(
        self, env: Env, state: LivesState, action: PyTree, key: Key
    ) -> tuple[LivesState, PyTree]:
        if env.reset_mode == "same_step":  # No step is spent on a start.
            return state, action
        return state, select(state.restarts, neutral(env.action_spec), action)

    def on_timestep(
        self, env: Env, state: LivesState, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[LivesState, TimeStep]:
        reached = self._count(timestep._replace(observation=timestep.final_observation))
        lost = timestep.valid & (reached < state.lives) & ~state.restarts
        # After a same-step reset, `info` is still the old game's.
        info = zero_where(timestep.first, timestep.info)
        lives = self._count(timestep._replace(final_observation=timestep.observation, info=info))
        goes_on = lost & ~timestep.done
        timestep = with_info(timestep, game_over=timestep.done)
        timestep = timestep._replace(terminated=timestep.terminated | lost)
        if env.reset_mode == "same_step":
            return state._replace(lives=lives), timestep._replace(first=timestep.first | goes_on)
        timestep = blanked(timestep, state.restarts)._replace(first=timestep.first | state.restarts)
        return LivesState(lives, goes_on), timestep
