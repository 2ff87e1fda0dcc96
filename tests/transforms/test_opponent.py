"""Games of turns, and `Opponent` against a plain Python loop."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxframes as jf
from jaxframes.adapters.foreign import copied
from tests import reference
from tests.envs import KEY, Clock, fails_when_run, roll, same
from tests.sweeps import sweep

MODES = ["same_step", "next_step"]


def rules(xp, total, player, action):
    """Three players add to a total. A move of 2 keeps the turn, and everyone is paid each move."""
    total, following = (
        total + 1 + action,
        xp.where(action == 2, player, (player + 1 + total % 2) % 3),
    )
    return total, following, total * xp.arange(1, 4) - 5 * player


class Race(jf.Env):
    """Its observation names the one who sees it."""

    observation_spec, action_spec = jf.Box(0, 999, (), jnp.int32), jf.Discrete(3)
    leaf_fields = ("params",)

    def __init__(self, goal=9, opener=1):
        self.params = {"goal": goal, "opener": opener}

    def player_to_move(self, state):
        return state[1]

    def observe(self, state):
        return 10 * state[0] + state[1], jnp.arange(3) != state[0] % 2

    def init(self, key):
        view, mask = self.observe(state := (0, self.params["opener"]))
        info = {"player": state[1]}
        return state, jf.TimeStep.start(view, reward=jnp.zeros(3), action_mask=mask, info=info)

    def step(self, key, state, action):
        *state, reward = rules(jnp, *state, action)
        (view, mask), ends = self.observe(state), state[0] >= self.params["goal"]
        more = {"action_mask": mask, "info": {"player": state[1]}}
        return tuple(state), jf.TimeStep.transition(view, reward, ends, **more)


def choose(offset, key, timestep, _):
    return (timestep.observation // 10 + timestep.info["player"] + offset) % 3


class ForOne:
    """`Race` with its other players, as plain Python."""

    def __init__(self, goal, opener, player):
        self.goal, self.opener, self.me = goal, opener, player

    def move(self, action):
        self.total, self.player, rewards = rules(np, self.total, self.player, action)
        self.owed += rewards[self.me]

    def let_the_others_move(self):
        while self.player != self.me and self.total < self.goal:
            self.move((self.total + self.player + 1) % 3)
        if self.player == self.me:
            self.view = 10 * self.total + self.me
        return self.view

    def reset(self, _=0):
        self.total, self.player, self.owed, self.view = 0, self.opener, 0, 0
        return self.let_the_others_move()

    def step(self, action):
        if self.total < self.goal:
            self.move(action)
        view, reward, self.owed = self.let_the_others_move(), self.owed, 0
        return view, reward, self.total >= self.goal, False


@pytest.mark.parametrize(
    ("mode", "strategy", "player"),
    [
        ("same_step", "masked", 0),
        pytest.param("same_step", "lazy", 1, marks=pytest.mark.slow),
        pytest.param("next_step", "masked", 2, marks=pytest.mark.slow),
        pytest.param("next_step", "lazy", 0, marks=pytest.mark.slow),
        pytest.param(None, None, 1, marks=pytest.mark.slow),
    ],
)
def test_it_equals_a_python_loop(mode, strategy, player):
    # A goal of 1 ends some games before the player's first move.
    goals, openers = (x.ravel() for x in np.meshgrid([1, 2, 3, 5, 9, 20], [0, 1, 2]))
    actions = np.random.default_rng(0).integers(0, 3, (20, len(goals)))
    reset = [jf.AutoReset(mode=mode, strategy=strategy)] if mode else []
    env = Race().pipe(jf.Opponent(Partial(choose, 1), player=player), *reset, jf.FrameStack(2))
    env = env.vectorize(len(goals), params={"goal": goals, "opener": openers})

    def policy(key, timestep, t):
        return jf.PolicyOutput(jnp.asarray(actions)[t], policy_state=t + 1)

    steps = jax.device_get(roll(env, len(actions), policy=policy, policy_state=0)[1])
    assert (steps.info["player"] == player).all()
    stack = {"num_frames": 2, "stride": 1, "axis": 0, "padding": "repeat"}
    for i, game in enumerate(zip(goals, openers, strict=True)):
        plain = reference.FrameStack(
            ForOne(*game, player), **stack, concatenate=False, newest_first=False
        )
        expected = reference.run(plain, actions[:, i], mode)
        same({name: getattr(steps, name)[:, i] for name in expected}, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layers",
    [
        [jf.AutoReset()],
        [jf.AutoReset(mode="next_step", strategy="lazy")],
        [jf.AutoReset(strategy="cached")],
        [jf.Trial(2), jf.AutoReset()],
        [jf.NoopReset(2, action=1), jf.AutoReset()],
        [jf.StartFrom(lambda key, _: (1, 2), observe=Race().observe), jf.AutoReset()],
        [jf.Rewrite(lambda t, *_: t._replace(reward=t.reward[0])), jf.AutoReset()],
    ],
    ids=repr,
)
def test_the_player_is_the_one_who_sees_the_observation(layers):
    env = Race(5).pipe(*layers).vectorize(4)
    start = env.init(KEY)

    def policy(key, timestep, _):
        return jf.PolicyOutput(jax.random.randint(key, (4,), 0, 3), timestep.info["player"])

    carry, steps = roll(env, 12, policy=policy, start=start)
    same(steps.extras, steps.observation % 10)
    assert steps.first[1:].any()
    _, timestep = jf.reset_where(env, KEY, *carry[:2], [1, 1, 0, 1])
    same(timestep.info["player"], timestep.observation % 10)


@pytest.mark.slow
def test_contract():
    jf.testing.check_env(Race())
    jf.testing.check_transform(jf.Opponent(None), Race())


@pytest.mark.slow
def test_scores_and_compact_rollouts_are_the_players():
    env = Race().pipe(jf.Opponent(Partial(choose, 1)), jf.AutoReset(), jf.FrameStack(2))

    def policy(key, timestep, _):
        return timestep.observation[0] % 3

    steps = roll(env, 9, policy=policy)[1]
    length = int(steps.done.argmax()) + 1
    same(tuple(jf.evaluate(env, policy, KEY, 1)), ([steps.reward[:length].sum()], [length]))
    same(roll(env, 9, policy=policy, compact=True)[1].observation[:], steps.observation)


def test_new_weights_need_no_new_compilation():
    traces = []

    @jax.jit
    def opening(env):
        traces.append(env)
        return env.init(KEY)[1].observation

    views = [opening(Race().pipe(jf.Opponent(Partial(choose, np.array(n))))) for n in (0, 2)]
    assert len(traces) == 1 and views[0] != views[1]


def test_a_window_is_refused_unless_an_opponent_is_beneath_it():
    for layers in (
        [jf.FrameStack(2)],
        [jf.AutoReset(), jf.Delay(1)],
        [jf.Hold(2), jf.Opponent(None)],
    ):
        with pytest.raises(ValueError, match="would show each the others' views"):
            Race().pipe(*layers)
    with warnings.catch_warnings(action="error"):
        Race().pipe(jf.Scale(2), jf.Opponent(None), jf.AutoReset(), jf.FrameStack(2))
        Race().pipe(jf.AutoReset(), jf.Normalize())


@pytest.mark.slow
def test_a_turn_that_never_comes_back():
    env = Race(goal=2**30).pipe(jf.Opponent(lambda *_: 2))
    with fails_when_run("did not come back to player=0"):
        jax.block_until_ready(env.step(KEY, env.init(KEY)[0], 0))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_reset_says_who_sees_the_final_observation(mode):
    steps = roll(Race(4).pipe(jf.AutoReset(mode=mode)), 9)[1]
    same(steps.info["final_player"][steps.valid], steps.next_observation[steps.valid] % 10)
    assert "final_player" not in roll(Race().pipe(jf.Opponent(None), jf.AutoReset()), 1)[1].info


ERRORS = {
    "needs an env with turns.*Clock has": lambda: Clock().pipe(jf.Opponent(None)),
    "needs an env with turns": lambda: Race().pipe(jf.Opponent(None), jf.Opponent(None)),
    "player=3 is out of range.*0 to 2": lambda: Race().pipe(jf.Opponent(None, player=3)),
    "player=-1 is out of range": lambda: jf.Opponent(None, player=-1),
    r"policy's action has shape \(3,\)": lambda: Race().pipe(
        jf.Opponent(lambda _, t, __: t.action_mask)
    ),
    "policy's action has dtype float32": lambda: Race().pipe(
        jf.Opponent(lambda _, t, __: t.reward[0])
    ),
    "returns a state": lambda: Race().pipe(
        jf.Opponent(lambda *_: jf.PolicyOutput(0, policy_state=1))
    ),
    "wrong order": lambda: Race().pipe(jf.AutoReset(), jf.Opponent(None)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


@pytest.mark.slow
@pytest.mark.parametrize("env", [Clock(9), Clock(9).pipe(jf.FrameStack(2)).vectorize(2)], ids=str)
def test_a_policy_is_given_the_state_that_steps_as_the_env_does(env):
    def looking_ahead(key, timestep, _, state):
        action = jnp.zeros(timestep.first.shape)
        return jf.PolicyOutput(action, env.step(key, state, action)[1].observation)

    record = "extras", "next_observation", "env_state"
    steps = roll(env, 3, policy=looking_ahead, pass_state=True, record=record)[1]
    same(steps.extras, steps.next_observation)


@pytest.mark.slow
def test_a_frozen_pipe_steps_a_state_without_statistics():
    live = Clock().pipe(jf.AutoReset(), jf.Normalize()).vectorize(2)
    env = jf.freeze(live, ((1.0, 4.0),))
    state, _ = env.init(KEY)
    whole, expected = env.step(KEY, state, [0, 0])
    same(
        env.step(KEY, state._replace(statistics=()), [0, 0]),
        (whole._replace(statistics=()), expected),
    )
    with pytest.raises(ValueError, match="has a live normalizer"):
        live.step(KEY, state._replace(statistics=()), [0, 0])


def test_a_discount_with_a_sign():
    steps, zeros = roll(Clock(3).pipe(jf.AutoReset()), 4)[1], jnp.zeros(4)
    same(
        jf.advantages(steps, zeros, zeros, discount=[-1, 0.5, -1, -1], trace_decay=1),
        [-0.5, 1.5, 1, 1],
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    sweep(
        [
            "kuhn_poker",
            "tic_tac_toe",
            "hex",
            "othello",
            "go_9x9",
            "chess",
            "gardner_chess",
            "shogi",
            "animal_shogi",
        ],
        every=4,
    ),
)
def test_the_games_that_need_no_loop_do_alternate(name):
    env = jf.from_pgx(name)
    steps = roll(env.vectorize(2), 70, record=("info", "valid", "terminated", "truncated"))[1]
    goes_on = (steps.valid & ~steps.done)[1:]
    assert env.alternates and np.diff(steps.info["player"], axis=0)[goes_on].all()


@pytest.mark.integration
@pytest.mark.parametrize("name", ["connect_four", "backgammon", "sparrow_mahjong", "kuhn_poker"])
def test_pgx_games_equal_a_python_loop(name):
    env, me = jf.from_pgx(name), 1
    game, rng = env.backend, np.random.default_rng(0)
    # With the dice fixed by the move, the two loops need not share their keys.
    step = jax.jit(
        lambda state, action: type(game).step(
            game, state, action, jax.random.key(state._step_count)
        )
    )
    init, observe = jax.jit(game.init), jax.jit(game._observe)
    seeded = copied(game, step=lambda state, action, key: step(state, action))
    solo = jf.from_pgx(seeded).pipe(jf.Opponent(lambda _, t, __: t.action_mask.argmax(), player=me))

    def play(theirs, action):
        theirs = theirs if action is None else step(theirs, action)
        total = theirs.rewards[me]
        while theirs.current_player != me and not theirs.terminated:
            theirs = step(theirs, theirs.legal_action_mask.argmax())
            total += theirs.rewards[me]
        return theirs, total

    for key in jax.random.split(KEY, 4):
        (state, timestep), (theirs, owed) = (
            solo.init(key),
            play(init(jax.random.fold_in(key, 0)), None),
        )
        while not timestep.done:
            same(
                (timestep.observation, timestep.action_mask),
                (observe(theirs, me), theirs.legal_action_mask),
            )
            action = rng.choice(np.flatnonzero(timestep.action_mask))
            state, timestep = solo.step(key, state, action)
            theirs, reward = (theirs, 0) if theirs.terminated else play(theirs, action)
            same((timestep.reward, timestep.terminated), (owed + reward, theirs.terminated))
            owed = 0
        if name == "backgammon" and theirs.current_player != me:  # The board lies as the winner's.
            from pgx.backgammon import _flip_board

            theirs = theirs.replace(_board=_flip_board(theirs._board))
        same(timestep.final_observation, observe(theirs, me))


def counting(key, timestep, num_moves):
    return jf.PolicyOutput(num_moves % 2, policy_state=num_moves + 1)


class Counting(ForOne):
    def let_the_others_move(self):
        while self.player != self.me and self.total < self.goal:
            self.move(self.num_moves % 2)
            self.num_moves += 1
        if self.player == self.me:
            self.view = 10 * self.total + self.me
        return self.view

    def reset(self, _=0):
        self.num_moves = 0
        return super().reset()


@pytest.mark.parametrize("mode", ["same_step", pytest.param("next_step", marks=pytest.mark.slow)])
def test_its_memory_restarts_with_each_game(mode):
    env = Race(14).pipe(jf.Opponent(counting, policy_state=0), jf.AutoReset(mode=mode))
    steps = roll(env, 12, policy=lambda *_: 1)[1]
    expected = reference.run(Counting(14, 1, 0), [1] * 12, mode)
    assert steps.done.sum() > 1
    same({name: getattr(steps, name) for name in expected}, expected)


@pytest.mark.slow
@pytest.mark.parametrize("goal", [1, 5, 14])
def test_a_trial_beneath_it_reports_each_game(goal):
    opponent = jf.Opponent(counting, policy_state=0)
    one = jf.evaluate(Race(goal).pipe(opponent), lambda *_: 1, KEY, 1).episode_return[0]
    env = Race(goal).pipe(jf.Trial(3), opponent)
    steps = jax.device_get(roll(env, 16, policy=lambda *_: 1)[1])
    info = jax.tree.map(lambda x: x[steps.valid], steps.info)
    # With a goal of 1, all three games end before the player's first move.
    assert info["episode_done"].sum() == info["episode_terminated"].sum() == (3 if goal > 1 else 1)
    same((info["returns_by_episode"][-1], steps.reward.sum()), ([one] * 3, 3 * one))


@pytest.mark.slow
@pytest.mark.parametrize("goal", [1, 9])
def test_evaluation_gives_the_games_own_rewards(goal):
    opponent = jf.Opponent(Partial(choose, 1), player=2)
    steps = roll(Race(goal).pipe(opponent), 9, policy=lambda *_: 1)[1]
    scaled = Race(goal).pipe(jf.OnReward(jf.Scale(100.0)), opponent)
    scores = jf.evaluate(scaled, lambda *_: 1, KEY, 1)
    same(tuple(scores), (steps.reward.sum()[None], steps.valid.sum()[None]))


def test_evaluation_refuses_scaled_rewards_beneath_a_users_opponent():
    class Own(jf.Transform):
        def init(self, env, key):
            return jf.Opponent(None).init(env, key)

        def step(self, env, key, state, action):
            return jf.Opponent(None).step(env, key, state, action)

    with pytest.raises(ValueError, match=r"OnReward.*the task's own are unknown"):
        jf.evaluate(Race().pipe(jf.OnReward(jf.Scale(100.0)), Own()), None, KEY, 1)
