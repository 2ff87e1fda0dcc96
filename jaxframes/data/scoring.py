"""The report that `evaluate` asks for: the task's own return and length of one episode."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxframes.base.precision import compensated_add
from jaxframes.base.trees import PyTree, for_summing, select, zeros_like
from jaxframes.core.timestep import TimeStep
from jaxframes.pipe.layer import Layer
from jaxframes.pipe.pipe import Pipe, reset_depth
from jaxframes.pipe.report import Report
from jaxframes.pipe.state import own_part
from jaxframes.pipe.turns import has_turns, plays_others
from jaxframes.transforms.opponent import Opponent


class Score(Report):
    """Follows one env up to its first ending, and ignores whatever it plays after that.

    Attributes:
        number: The episode's number among the evaluation's `num_episodes`.
        level_offset: A random number, which chooses the levels beyond the last whole round.
        running: The return so far, what rounding has dropped from it, and the length.
        kept: The return, the length and the `Lasting` states after the episode's latest step.
        ended: Whether the episode has ended.
        player: Whose rewards are the task's, over an `Opponent`.
    """

    leaf_fields = ("number", "level_offset", "running", "kept", "ended")

    def __init__(self, pipe: Pipe, num_episodes: int, key: jax.Array, keeps_lasting: bool) -> None:
        paying, stepping, self.player = _task(pipe)
        self.depths = paying.depth, stepping.depth, reset_depth(pipe)
        self.num_episodes = num_episodes
        self.level_offset = jax.random.randint(key, (), 0, 2**31 - 1, jnp.int32)
        self.number, self.ended = jnp.zeros((), jnp.int32), jnp.zeros((), bool)
        zeros = jax.tree.map(for_summing, zeros_like(paying.start_shapes[1].reward))
        self.running = zeros, zeros, self.number
        layer = pipe.layers[-1]
        lasting = own_part(layer.lasting_states(layer.start_shapes[0])) if keeps_lasting else {}
        self.kept = zeros, self.number, zeros_like(lasting)

    @property
    def waits(self) -> jax.Array:
        """Whether any env of the batch is still in an episode that counts."""
        return (~self.ended & (self.number < self.num_episodes)).any()

    def after_step(self, layer: Any, state: PyTree, timestep: TimeStep) -> tuple[Self, TimeStep]:
        (total, rounding, length), kept, ended = self.running, self.kept, self.ended
        paying, stepping, resetting = self.depths
        if layer.depth == paying:
            total, rounding = compensated_add(total, rounding, timestep.reward)
        if layer.depth == stepping:
            length += timestep.valid.astype(length.dtype)
        # Beneath the reset, whose start may take steps too. A bare env may reset itself.
        if layer.depth == max(resetting - 1, 1):
            lasting = own_part(layer.lasting_states(state)) if kept[2] else {}
            kept = select(ended, kept, (total, length, lasting))
        if layer.depth == resetting:
            ended |= timestep.done & timestep.valid
        return self._replace(running=(total, rounding, length), kept=kept, ended=ended), timestep

    def chosen_level(self, num_levels: int) -> jax.Array:
        """Each level in turn. Episodes beyond the last whole round take evenly spaced levels."""
        place, rest = self.number % num_levels, max(self.num_episodes % num_levels, 1)
        stride, spare = divmod(num_levels, rest)
        extra = jnp.minimum((place.astype(float) * spare / rest).astype(place.dtype), spare)
        spaced = jnp.minimum(place, rest - 1) * stride + extra
        drawn = (spaced - self.level_offset % num_levels) % num_levels
        return jnp.where(self.number < self.num_episodes // num_levels * num_levels, place, drawn)


def _task(pipe: Pipe) -> tuple[Layer, Layer, int | None]:
    """The layers whose rewards and steps count. Over an opponent, the task is a game for one."""
    base = pipe.layers[0]
    games = [x for x in pipe.layers[1:] if plays_others(x)] if has_turns(base) else []
    if not games:
        return base, base, None
    if isinstance((game := games[-1]).transform, Opponent):
        return base, game, game.transform.player
    for layer in pipe.layers[1 : game.depth - 1]:
        if not layer.effects.passes("reward"):
            raise ValueError(
                f"env has {layer.transform!r}, which changes the rewards that {game.transform!r} "
                "gives to its player, so the task's own are unknown. Put it after that."
            )
    return game, game, None
