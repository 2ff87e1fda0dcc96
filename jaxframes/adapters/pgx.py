"""pgx's board and card games in."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxframes.adapters.base import Adapter, made_once
from jaxframes.adapters.foreign import copied, defined_in
from jaxframes.base import checks
from jaxframes.base.optional import require
from jaxframes.base.trees import PyTree, select
from jaxframes.core.capabilities import Seated
from jaxframes.core.env import Env
from jaxframes.core.specs import Discrete
from jaxframes.core.timestep import PLAYER, TimeStep

ALTERNATING = {"TicTacToe", "ConnectFour", "Hex", "Othello", "Go", "KuhnPoker"}
ALTERNATING |= {"Chess", "GardnerChess", "Shogi", "AnimalShogi"}


def from_pgx(name_or_env: Any) -> Env:
    """Adapts a pgx game. The backend's state is pgx's own.

    The observation and the mask are those of the player to move, who is in `info["player"]`, also
    after a reset. The reward has one element for each player. As in pgx, a start draws who moves
    first, an illegal move loses the game, and a game's own limit on moves is a termination.

    Args:
        name_or_env: A registered name, or an env, such as `pgx.go.Go(size=5)`.

    >>> _, timestep = jf.from_pgx("connect_four").init(key)
    >>> timestep.observation.shape, timestep.reward.shape, timestep.info["player"].shape
    ((6, 7, 2), (2,), ())
    """
    if isinstance(name_or_env, str):
        pgx = require("pgx", "pgx")
        name = checks.env_name("pgx", name_or_env, pgx.available_envs())
        return PgxEnv(name, made_once(pgx.make, name))
    checks.made_env("pgx", name_or_env, {}, "num_players", "observe")
    return PgxEnv(type(name_or_env).__name__, name_or_env)


class PgxEnv(Adapter, Seated):
    _viewer: int | None = None  # Who is shown the end of a game, in place of the next player.

    def __init__(self, name: str, backend: Any) -> None:
        mask = jax.eval_shape(backend.init, jax.random.key(0)).legal_action_mask
        self.action_spec = Discrete(len(mask))
        super().__init__(name, backend)

    @property
    def alternates(self) -> bool:
        kind = type(self.backend)  # A subclass may have other rules.
        return kind.__module__.startswith("pgx.") and kind.__name__ in ALTERNATING

    def seen_by(self, player: int) -> Self:
        return self._replace(_viewer=player)

    def player_to_move(self, state: PyTree) -> jax.Array:
        return state.current_player

    def reset_backend(self, key: jax.Array, params: None) -> tuple[PyTree, PyTree, PyTree]:
        state = self.backend.init(key)
        return state, state.observation, state.legal_action_mask

    def _observe_backend(
        self, key: jax.Array, state: PyTree, params: None
    ) -> tuple[PyTree, PyTree, PyTree]:
        state = state.replace(observation=self.backend.observe(state))
        return state, state.observation, state.legal_action_mask

    def step_backend(
        self, key: jax.Array, state: PyTree, action: PyTree, params: None
    ) -> tuple[PyTree, TimeStep]:
        new = self.backend.step(state, action, key)
        player = new.current_player
        if self._viewer is not None:
            player = jnp.where(new.terminated | new.truncated, self._viewer, player)
            shown = _seen_by(self.backend, new, player)
            if defined_in(self.backend, "step") != "pgx":  # It may change the observation itself.
                shown = select(player == new.current_player, new.observation, shown)
            new = new.replace(observation=shown)
        flags, mask = (new.terminated, new.truncated), new.legal_action_mask
        return new, TimeStep.transition(
            new.observation, new.rewards, *flags, action_mask=mask, info={PLAYER: player}
        )


def _seen_by(game: Any, state: Any, player: jax.Array) -> PyTree:
    """What the game's public `observe` gives a player who may not be the one to move."""
    games = {kind.__name__ for kind in type(game).__mro__ if kind.__module__.startswith("pgx.")}
    if "Backgammon" in games:  # Its board lies as the player to move sees it, and is never turned.
        board = state._board  # noqa: SLF001
        turned = -jnp.concatenate([part[::-1] for part in jnp.split(board, [24, 26])])
        state = state.replace(_board=select(player == state.current_player, board, turned))
    if "BridgeBidding" in games:  # It shows the vulnerability of the side to move.
        state = state.replace(current_player=player)

    # `observe` is to lose its argument for the player, and a subclass may have dropped it.
    def view(state: Any, _: jax.Array) -> PyTree:
        return game._observe(state, player)  # noqa: SLF001

    return copied(game, _observe=view).observe(state)
