"""Drawing each episode's level or start from a large table, against the same by hand."""

from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from jax.tree_util import Partial

import jaxframes as jf
from benchmarks import by_hand
from benchmarks.harness import Case, Side, alike, batch_size, jitted
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree

NUM_ROWS, NUM_STEPS = 10_000, 64
BACKEND, PARAMS = gymnax.make("CartPole-v1")


def _loop(init: Callable[..., Any], step: Callable[..., Any]) -> PyTree:
    """Both give `(state, observation)`, and `step` also what is recorded."""

    def body(carry: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, observation = carry
        *carry, outcome = step(key, state, (observation.sum(-1) > 0.1).astype(jnp.int32))
        return tuple(carry), outcome

    return jax.lax.scan(body, init(KEY), jax.random.split(KEY, NUM_STEPS))[1]


def _ours(make: Callable[..., jf.Transform], *arrays: PyTree) -> Side:
    def run(*arrays: PyTree) -> PyTree:
        env = jf.from_gymnax(BACKEND).pipe(make(*arrays), jf.AutoReset())
        env = env.vectorize(batch_size(4096))

        def init(key: jax.Array) -> PyTree:
            state, timestep = env.init(key)
            return state, timestep.observation

        def step(*inputs: PyTree) -> PyTree:
            state, x = env.step(*inputs)
            return state, x.observation, (x.observation, x.reward, x.done, x.info.get("level"))

        return _loop(init, step)

    return jitted(run, *arrays, probed=False)


def _theirs(start: Callable[..., Any], params_of: Callable[..., Any], *arrays: PyTree) -> Side:
    """`start(key, *arrays)` gives one env's state and level."""
    size = batch_size(4096)

    def run(*arrays: PyTree) -> PyTree:
        def init_one(key: jax.Array) -> PyTree:
            state, level = start(key, *arrays)
            return (state, level), BACKEND.get_obs(state)

        def step_one(key: jax.Array, carry: PyTree, action: jax.Array) -> PyTree:
            (state, level), (step_key, reset_key) = carry, jax.random.split(key)
            params = params_of(level, *arrays)
            x, state, reward, done, _ = BACKEND.step_env(step_key, state, action, params)
            done |= state.time >= params.max_steps_in_episode
            carry, x = by_hand.where(done, init_one(reset_key), ((state, level), x))
            return carry, x, (x, reward, done, level)

        return _loop(
            lambda key: jax.vmap(init_one)(jax.random.split(key, size)),
            lambda key, *rest: jax.vmap(step_one)(jax.random.split(key, size), *rest),
        )

    return jitted(run, *arrays, probed=False, check=alike)


def _case(ours: Side, theirs: Side, table_bytes: int, target: float | None) -> Case:
    # A copy for each env would make this 4,096 or more.
    copies = (ours.temporary_bytes - theirs.temporary_bytes) / table_bytes
    limits = {"temporary memory beyond theirs, in tables": (copies, 8)}
    return Case({"ours": ours, "by hand": theirs}, {("ours", "by hand"): target}, limits)


def levels(weighted: bool) -> Case:
    shares = jax.random.uniform(KEY, (3, NUM_ROWS), minval=0.5, maxval=1.5)
    rows = {"gravity": 9.8 * shares[0], "force_mag": 10 * shares[1]}
    weights = shares[2] ** 4 if weighted else None

    def params_of(level: jax.Array, rows: PyTree, _: PyTree) -> PyTree:
        return PARAMS.replace(**jax.tree.map(lambda x: x[level], rows))

    def start(key: jax.Array, rows: PyTree, weights: PyTree) -> PyTree:
        level_key, key = jax.random.split(key)
        level = jax.random.choice(level_key, NUM_ROWS, p=weights)
        return BACKEND.reset_env(key, params_of(level, rows, weights))[1], level

    ours = _ours(lambda rows, w: jf.Levels(PARAMS.replace(**rows), weights=w), rows, weights)
    return _case(ours, _theirs(start, params_of, rows, weights), shares[:2].nbytes, 0.9)


def seeds() -> Case:
    def start(key: jax.Array, seeds: jax.Array) -> PyTree:
        level = jax.random.randint(key, (), 0, NUM_ROWS)
        return BACKEND.reset_env(jax.random.key(seeds[level]), PARAMS)[1], level

    chosen = jax.random.randint(KEY, (NUM_ROWS,), 0, 2**31 - 1)
    ours = _ours(lambda seeds: jf.Levels(seeds=seeds), chosen)
    return _case(ours, _theirs(start, lambda *_: PARAMS, chosen), chosen.nbytes, 0.95)


def _pick(bank: PyTree, key: jax.Array, *_: PyTree) -> PyTree:
    row = jax.random.randint(key, (), 0, NUM_ROWS)
    return jax.tree.map(lambda x: x[row], bank)


def bank() -> Case:
    states = jax.vmap(BACKEND.reset_env, (0, None))(jax.random.split(KEY, NUM_ROWS), PARAMS)[1]
    ours = _ours(lambda states: jf.StartFrom(Partial(_pick, states)), states)
    theirs = _theirs(lambda key, states: (_pick(states, key), None), lambda *_: PARAMS, states)
    return _case(ours, theirs, sum(x.nbytes for x in jax.tree.leaves(states)), None)


CASES = {
    "levels": lambda: levels(weighted=False),
    "levels-weighted": lambda: levels(weighted=True),
    "levels-seeds": seeds,
    "start-bank": bank,
}
