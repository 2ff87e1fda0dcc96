"""Connect Four against a random opponent, against the same by hand."""

from typing import Any

import jax
import jax.numpy as jnp

import jaxframes as jf
from benchmarks import by_hand
from benchmarks.harness import Case, alike, batch_size, jitted
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree

NUM_STEPS = 64


def _loop(init: Any, step: Any, key: jax.Array) -> PyTree:
    """Both give `(state, observation, mask)`, and `step` also the reward and the ending."""

    def body(carry: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, board, mask = carry
        action = jnp.argmax(mask * (1 + board[..., 0].sum(1)), -1)  # Its own tallest column.
        *carry, reward, done = step(key, state, action)
        return tuple(carry), (carry[1], reward, done)

    return jax.lax.scan(body, init(key), jax.random.split(key, NUM_STEPS))[1]


def connect_four() -> Case:
    import pgx

    game, size = pgx.make("connect_four"), batch_size(4096)
    env = jf.from_pgx(game).pipe(jf.Opponent(None), jf.AutoReset()).vectorize(size)

    def ours(key: jax.Array) -> PyTree:
        def init(key: jax.Array) -> PyTree:
            state, x = env.init(key)
            return state, x.observation, x.action_mask

        def step(*inputs: PyTree) -> PyTree:
            state, x = env.step(*inputs)
            return state, x.observation, x.action_mask, x.reward, x.done

        return _loop(init, step, key)

    # By hand, it is known that the players alternate, so there is no loop.
    def reply(key: jax.Array, state: PyTree) -> PyTree:
        return game.step(
            state, jax.random.categorical(key, jnp.where(state.legal_action_mask, 0, -jnp.inf))
        )

    def start(key: jax.Array) -> PyTree:
        start_key, reply_key = jax.random.split(key)
        state = game.init(start_key)
        state = by_hand.where(state.current_player == 0, state, reply(reply_key, state))
        return state, state.observation, state.legal_action_mask

    def step(key: jax.Array, state: PyTree, action: jax.Array) -> PyTree:
        (reply_key, start_key), moved = jax.random.split(key), game.step(state, action)
        state = reply(reply_key, moved)  # pgx leaves a game that has ended as it is.
        going = state, state.observation, state.legal_action_mask
        carry = by_hand.where(state.terminated, start(start_key), going)
        return *carry, moved.rewards[0] + state.rewards[0], state.terminated

    def theirs(key: jax.Array) -> PyTree:
        return _loop(
            lambda key: jax.vmap(start)(jax.random.split(key, size)),
            lambda key, *rest: jax.vmap(step)(jax.random.split(key, size), *rest),
            key,
        )

    sides = {
        "ours": jitted(ours, KEY, probed=False),
        "by hand": jitted(theirs, KEY, probed=False, check=alike),
    }
    return Case(sides, {("ours", "by hand"): 0.9})


CASES = {"connect-four": connect_four}
