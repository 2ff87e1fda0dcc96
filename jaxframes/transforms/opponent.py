"""Makes a game for one out of a game of turns."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import PyTree, select
from jaxframes.core.capabilities import Fitted, Seated
from jaxframes.core.env import Env, env_label
from jaxframes.core.policy import Policy, PolicyOutput, sample_action
from jaxframes.core.specs import Discrete, conform, describe, neutral
from jaxframes.core.timestep import FLAGS, PLAYER, TimeStep, num_players, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.base_layer import base_of, start_shapes
from jaxframes.pipe.layer import as_layer, layers_in, told
from jaxframes.pipe.restarts import require_no_reset_beneath
from jaxframes.pipe.state import report_in, with_report

MAX_MOVES = 10_000  # Of the others, between two of the player's.


class OpponentState(NamedTuple):
    view: PyTree  # The player's latest, if it may be needed.
    # What the others' opening moves brought, which no start can report. The first step does.
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class Opponent(Transform, Fitted):
    """Plays all the other players, so that the layers above see a game for one.

    A step is the player's move, and then the others' until its turn comes back or the game ends.
    The reward is the sum of the player's over those moves. If the others open the game, what their
    moves bring is added to the first step. If they also end it, that step only reports the ending.

    The last observation is the player's own view of the end. Where an env shows only the view of
    whoever would move next, the player's latest view is repeated.

    Args:
        policy: `policy(key, timestep, None)`, as `rollout` takes it, for one env.
            `timestep.info["player"]` says for whom. None draws legal moves. As a
            `jax.tree_util.Partial` it brings a network's weights as leaves.
        player: The one who is left.

    Raises:
        ValueError: When the pipe is built, if the env has no turns or no such player, or if the
            policy's action has another form than the env's.

    Warns:
        UserWarning: If the turn does not come back within 10,000 moves. That episode is then
            truncated, with a reward of NaN.

    >>> env = jf.from_pgx("tic_tac_toe").pipe(jf.Opponent(None), jf.AutoReset()).vectorize(8)
    >>> _, steps = jf.rollout(env, None, key, 5)
    >>> steps.reward.shape, bool(steps.done.any(0).all())
    ((5, 8), True)
    """

    stage = "timing"
    # In a game that alternates and shows its own endings, it needs no loop and no latest view.
    _moves_once = False

    def __init__(self, policy: Policy | None, *, player: int = 0) -> None:
        self.policy = None if policy is None else checks.function_on_device("policy", policy)
        self.player = checks.count("player", player, low=0)

    def check(self, env: Env) -> None:
        require_no_reset_beneath(self, env)
        start = start_shapes(env)[1]
        if not (players := num_players(start)):
            raise ValueError(
                f"{self!r} needs an env with turns, whose info['player'] is to move and whose "
                f"reward has an element for each player. {env_label(base_of(env).bare)} has "
                f"the entries {list(start.info)} and the reward {describe(start.reward)} here. Put "
                "it right after a game, as from from_pgx."
            )
        checks.count("player", self.player, low=0, high=players - 1)
        jax.eval_shape(lambda start: self._move(env, jax.random.key(0), start), start)

    def fitted(self, env: Env) -> Self:
        *layers, base = layers_in(env)
        alternates = isinstance(base.inner, Seated) and base.inner.alternates
        effects = (layer.effects for layer in layers if alternates)
        keeps_turns = all(x.in_step and all(map(x.passes, FLAGS)) for x in effects)
        return self._replace(_moves_once=alternates and keeps_turns)

    def _move(self, env: Env, key: jax.Array, timestep: TimeStep) -> PyTree:
        if self.policy is None:
            if isinstance(spec := env.action_spec, Discrete):  # Without splitting the key again.
                return spec.sample(key, timestep.action_mask)
            return sample_action(spec, key, timestep.action_mask)
        action = self.policy(key, timestep, None)
        if isinstance(action, PolicyOutput):
            if action.policy_state is not None:
                raise ValueError(
                    f"policy={self.policy!r} returns a state, which an Opponent does not keep. "
                    "Pass one that decides from the timestep alone."
                )
            action = action.action
        return conform("the opponent's action", action, env.action_spec)

    def _seated(self, env: Env) -> Env:
        """`env`, which shows its ending to the player if it can."""
        return told(env, viewer=self.player) if isinstance(base_of(env).bare, Seated) else env

    def _others_move(
        self, env: Env, key: jax.Array, state: PyTree, timestep: TimeStep
    ) -> tuple[PyTree, TimeStep]:
        """Plays on from `timestep`. The result's reward is the player's sum, from that one on."""

        def waits(timestep: TimeStep) -> jax.Array:
            return (timestep.info[PLAYER] != self.player) & ~timestep.done

        def move(loop: Any) -> Any:
            count, state, timestep, total = loop
            # Each key is made apart, so that XLA can drop one that nothing uses.
            policy_key, step_key = (jax.random.fold_in(key, 2 * count + i) for i in (1, 2))
            state, timestep = env.step(step_key, state, self._move(env, policy_key, timestep))
            return count + 1, state, timestep, total + timestep.reward[self.player]

        loop = jnp.zeros((), jnp.int32), state, timestep, timestep.reward[self.player]
        if self._moves_once:
            _, state, timestep, total = select(waits(timestep), move(loop), loop)
            return state, timestep._replace(reward=total)
        _, state, timestep, total = jax.lax.while_loop(
            lambda loop: waits(loop[2]) & (loop[0] < MAX_MOVES), move, steady_carry(move, loop)
        )
        is_stuck = waits(timestep)
        reward, truncated = jnp.where(is_stuck, jnp.nan, total), timestep.truncated | is_stuck
        checks.warn_if(
            is_stuck,
            f"The turn did not come back to player={self.player} within {MAX_MOVES:,} moves, so "
            "the episode is truncated with a reward of NaN. Check the env's info['player'], or put "
            "a TimeLimit before the Opponent.",
        )
        return state, timestep._replace(reward=reward, truncated=truncated)

    def _shown(self, timestep: TimeStep, latest: PyTree) -> TimeStep:
        """The timestep without another player's view or mask."""
        if self._moves_once:
            return timestep
        is_own, mask = timestep.info[PLAYER] == self.player, timestep.action_mask
        view = select(is_own, timestep.observation, latest)
        mask = jax.tree.map(lambda legal: legal | ~is_own, mask)
        timestep = with_info(timestep, player=jnp.full_like(timestep.info[PLAYER], self.player))
        return timestep._replace(observation=view, final_observation=view, action_mask=mask)

    def _view(self, timestep: TimeStep) -> PyTree:
        return None if self._moves_once else timestep.observation

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, start = env.init(jax.random.fold_in(key, 0))
        inner, opened = self._others_move(self._seated(env), key, inner, start)
        shown = self._shown(opened, neutral(env.observation_spec))
        own = OpponentState(self._view(shown), opened.reward, opened.terminated, opened.truncated)
        start = with_info(start, player=shown.info[PLAYER])
        return (inner, own), start._replace(
            observation=shown.observation,
            final_observation=shown.observation,
            action_mask=shown.action_mask,
            reward=jnp.zeros_like(shown.reward),
        )

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        inner, own = state
        env, is_over = self._seated(env), own.terminated | own.truncated
        inner, timestep = env.step(jax.random.fold_in(key, 0), inner, action)
        depth = as_layer(env).depth  # A step after the end is not the task's.
        reports = report_in(state[0], depth), report_in(inner, depth)
        inner = with_report(inner, depth, select(is_over, *reports))
        if not self._moves_once:
            timestep = timestep._replace(
                observation=select(is_over, own.view, timestep.observation)
            )
        timestep = timestep._replace(
            reward=jnp.where(is_over, 0, timestep.reward),
            terminated=jnp.where(is_over, own.terminated, timestep.terminated),
            truncated=jnp.where(is_over, own.truncated, timestep.truncated),
        )
        inner, timestep = self._others_move(env, key, inner, timestep)
        timestep = self._shown(timestep._replace(reward=own.reward + timestep.reward), own.view)
        no = jnp.zeros_like(is_over)
        own = OpponentState(self._view(timestep), jnp.zeros_like(own.reward), no, no)
        return (inner, own), timestep
