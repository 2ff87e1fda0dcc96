"""Makes a game for one out of a game of turns."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import PyTree, as_arrays, select, zero_where, zeros_like
from jaxframes.core.capabilities import Seated
from jaxframes.core.env import Env, env_label
from jaxframes.core.policy import Policy, decide, sample_action
from jaxframes.core.specs import Discrete, conform, describe, neutral
from jaxframes.core.timestep import FLAGS, PLAYER, TimeStep, num_players, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.base_layer import base_of, start_shapes
from jaxframes.pipe.layer import as_layer, layers_in, with_setup
from jaxframes.pipe.state import report_in, with_report
from jaxframes.transforms.trial import EPISODE_DONE, RETURNS, episode_endings

MAX_MOVES = 10_000  # Of the others, between two of the player's.


class OpponentState(NamedTuple):
    view: PyTree  # The player's latest, if it may be needed.
    # What the others' opening moves brought, which no start can report. The first step does.
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    endings: dict[str, jax.Array] | None  # Those of a trial beneath.
    policy_state: PyTree


class Turn(NamedTuple):
    """The game after the latest move, and what has come of the moves since the player's last."""

    state: PyTree
    timestep: TimeStep
    reward: jax.Array
    endings: dict[str, jax.Array]
    policy_state: PyTree


class Opponent(Transform):
    """Plays all the other players, so that the layers above see a game for one.

    A step is the player's move, and then the others' until its turn comes back or the game ends.
    The reward is the sum of the player's over those moves. If the others open the game, what their
    moves bring is added to the first step. If they also end it, that step only reports the ending.

    The last observation is the player's own view of the end. Where an env shows only the view of
    whoever would move next, the player's latest view is repeated.

    Args:
        policy: `policy(key, timestep, policy_state)`, as `rollout` takes it, for one env.
            `timestep.info["player"]` says for whom. None draws legal moves. As a
            `jax.tree_util.Partial` it brings a network's weights as leaves.
        player: The one who is left.
        policy_state: The opponent's memory at the start of each game. One memory serves all the
            other players, so index it by `info["player"]` to keep theirs apart.

    Raises:
        ValueError: When the pipe is built, if the env has no turns or no such player, or if the
            policy's action has another form than the env's. At run time, if the turn does not come
            back within 10,000 moves.

    >>> env = jf.from_pgx("tic_tac_toe").pipe(jf.Opponent(None), jf.AutoReset()).vectorize(8)
    >>> _, steps = jf.rollout(env, None, key, 5)
    >>> steps.reward.shape, bool(steps.done.any(0).all())
    ((5, 8), True)
    """

    stage = "timing"
    leaf_fields = ("policy_state",)
    # In a game that alternates and shows its own endings, it needs no loop and no latest view.
    # A loop would cost Connect Four a third of its speed: XLA then builds each env's opening board.
    _moves_once = False

    def __init__(
        self, policy: Policy | None, *, player: int = 0, policy_state: PyTree = None
    ) -> None:
        self.policy = None if policy is None else checks.function_on_device("policy", policy)
        self.player = checks.count("player", player, low=0)
        with jax.ensure_compile_time_eval():
            self.policy_state = as_arrays(policy_state)

    def check(self, env: Env) -> None:
        start = start_shapes(env)[1]
        if not (players := num_players(start)):
            raise ValueError(
                f"{self!r} needs an env with turns, whose info['player'] is to move and whose "
                f"reward has an element for each player. {env_label(base_of(env).bare)} has "
                f"the entries {list(start.info)} and the reward {describe(start.reward)} here. Put "
                "it right after a game, as from from_pgx."
            )
        checks.count("player", self.player, low=0, high=players - 1)
        jax.eval_shape(
            lambda start: self._move(env, jax.random.key(0), start, self.policy_state), start
        )

    def _fitted(self, env: Env) -> Self:
        *layers, base = layers_in(env)
        alternates = isinstance(base.inner, Seated) and base.inner.alternates
        effects = (layer.effects for layer in layers if alternates)
        keeps_turns = all(x.in_step and all(map(x.passes, FLAGS)) for x in effects)
        return self._replace(_moves_once=alternates and keeps_turns)

    def _move(self, env: Env, key: jax.Array, timestep: TimeStep, memory: PyTree) -> Pair:
        """The action, and the policy's next state."""
        if self.policy is None:
            if isinstance(spec := env.action_spec, Discrete):  # Without splitting the key again.
                return spec.sample(key, timestep.action_mask), memory
            return sample_action(spec, key, timestep.action_mask), memory
        action, _, new = decide(self.policy, (key, timestep, memory), env.action_spec)
        return action, conform("the opponent's policy_state", new, memory)

    def _seated(self, env: Env) -> Env:
        """`env`, which shows its ending to the player if it can."""
        return with_setup(env, viewer=self.player) if isinstance(base_of(env).bare, Seated) else env

    def _after_move(self, turn: Turn, state: PyTree, timestep: TimeStep) -> Turn:
        endings, memory = episode_endings(timestep), turn.policy_state
        if endings:
            memory = select(endings[EPISODE_DONE].astype(bool), self.policy_state, memory)
        endings = jax.tree.map(jnp.add, turn.endings, endings)
        return Turn(state, timestep, turn.reward + timestep.reward[self.player], endings, memory)

    def _others_move(self, env: Env, key: jax.Array, turn: Turn) -> Turn:
        """Plays on until the player is to move, or the game ends."""

        def waits(turn: Turn) -> jax.Array:
            return (turn.timestep.info[PLAYER] != self.player) & ~turn.timestep.done

        def move(loop: tuple[jax.Array, Turn]) -> tuple[jax.Array, Turn]:
            count, turn = loop
            # Each key is made apart, so that XLA can drop one that nothing uses.
            policy_key, step_key = (jax.random.fold_in(key, 2 * count + i) for i in (1, 2))
            action, memory = self._move(env, policy_key, turn.timestep, turn.policy_state)
            moved = env.step(step_key, turn.state, action)
            return count + 1, self._after_move(turn._replace(policy_state=memory), *moved)

        loop = jnp.zeros((), jnp.int32), turn
        if self._moves_once:
            return select(waits(turn), move(loop)[1], turn)
        _, turn = jax.lax.while_loop(
            lambda loop: waits(loop[1]) & (loop[0] < MAX_MOVES), move, steady_carry(move, loop)
        )
        reward, terminated = checks.guarded(
            (turn.reward, turn.timestep.terminated),
            waits(turn),
            f"The turn did not come back to player={self.player} within {MAX_MOVES:,} moves. "
            "Check the env's info['player'], or put a TimeLimit before the Opponent.",
        )
        return turn._replace(reward=reward, timestep=turn.timestep._replace(terminated=terminated))

    def _shown(self, turn: Turn, latest: PyTree) -> TimeStep:
        """The timestep without another player's reward, view or mask."""
        timestep = self._own_returns(with_info(turn.timestep, **turn.endings))
        timestep = timestep._replace(reward=turn.reward)
        if self._moves_once:
            return timestep
        is_own, mask = timestep.info[PLAYER] == self.player, timestep.action_mask
        view = select(is_own, timestep.observation, latest)
        mask = jax.tree.map(lambda legal: legal | ~is_own, mask)
        timestep = with_info(timestep, player=jnp.full_like(timestep.info[PLAYER], self.player))
        return timestep._replace(observation=view, final_observation=view, action_mask=mask)

    def _own_returns(self, timestep: TimeStep) -> TimeStep:
        if jnp.ndim(returns := timestep.info.get(RETURNS, 0)) != 2:
            return timestep
        return with_info(timestep, **{RETURNS: returns[:, self.player]})

    def _view(self, timestep: TimeStep) -> PyTree:
        return None if self._moves_once else timestep.observation

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, start = env.init(jax.random.fold_in(key, 0))
        opening = start.reward[self.player], episode_endings(start), self.policy_state
        turn = self._others_move(self._seated(env), key, Turn(inner, start, *opening))
        shown = self._shown(turn, neutral(env.observation_spec))
        brought = shown.reward, shown.terminated, shown.truncated, turn.endings or None
        own = OpponentState(self._view(shown), *brought, turn.policy_state)
        start = with_info(self._own_returns(start), player=shown.info[PLAYER])
        return (turn.state, own), shown._replace(info=start.info)

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        (before, own), depth = state, as_layer(env).depth
        env, is_over = self._seated(env), own.terminated | own.truncated
        inner, timestep = env.step(jax.random.fold_in(key, 0), before, action)

        # If the others' opening ended the game, nothing of that move counts.
        reports = report_in(before, depth), report_in(inner, depth)
        inner = with_report(inner, depth, select(is_over, *reports))
        timestep = with_info(timestep, **zero_where(is_over, episode_endings(timestep)))._replace(
            reward=jnp.where(is_over, 0, timestep.reward),
            terminated=jnp.where(is_over, own.terminated, timestep.terminated),
            truncated=jnp.where(is_over, own.truncated, timestep.truncated),
        )
        if not self._moves_once:
            view = select(is_over, own.view, timestep.observation)
            timestep = timestep._replace(observation=view)

        turn = Turn(before, timestep, own.reward, own.endings or {}, own.policy_state)
        turn = self._others_move(env, key, self._after_move(turn, inner, timestep))
        timestep = self._shown(turn, own.view)
        own = zeros_like(own)._replace(view=self._view(timestep), policy_state=turn.policy_state)
        return (turn.state, own), timestep
