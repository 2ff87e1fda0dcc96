"""What a player is shown at a game's end, and what trainers are given of pgx's rewards."""

import jax
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, roll, same

pytestmark = pytest.mark.integration


def test_a_loser_sees_the_backgammon_board_from_its_own_side():
    env = jf.from_pgx("backgammon").pipe(jf.Opponent(None)).vectorize(6)
    steps = jax.device_get(roll(env, 400)[1])
    ends = steps.next_observation[steps.done]
    lost = steps.reward[steps.done] < 0
    assert lost.any() and not lost.all()
    same((ends[:, 26] == 15, ends[:, 27] == -15), (~lost, lost))


def test_a_games_own_observe_holds_to_the_end():
    from pgx.tic_tac_toe import TicTacToe

    class Inverted(TicTacToe):
        def observe(self, state, player_id=None):
            return ~super().observe(state)

    pipes = (jf.from_pgx(x()).pipe(jf.Opponent(None)).vectorize(8) for x in (Inverted, TicTacToe))
    own, plain = (roll(env, 5)[1] for env in pipes)
    assert (plain.reward < 0).any()
    same(own.next_observation, ~plain.next_observation)


def test_a_trainer_gets_one_reward_for_each_env():
    solo = jf.from_pgx("minatar-breakout")
    (vector := jf.to_gymnasium(solo.vectorize(2))).reset(seed=0)
    export = jf.to_gymnax(solo.vectorize(2))
    *_, reward, _, _, info = export.step(KEY, export.reset(KEY)[1], np.zeros(2, int))
    shapes = reward, info["returned_episode_returns"], vector.step(np.zeros(2, int))[1]
    assert {x.shape for x in shapes} == {(2,)}
    for export in jf.to_gymnasium, jf.to_gymnax, jf.to_brax:
        with pytest.raises(ValueError, match="Put an Opponent"):
            export(jf.from_pgx("tic_tac_toe").vectorize(2))
