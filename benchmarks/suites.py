"""`AutoReset()` beside each suite's own auto-reset, in the steady state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxframes as jf
from benchmarks import suite_loops
from benchmarks.harness import Case, Side, batch_size, jitted
from benchmarks.networks import weighted_sum
from benchmarks.suite_loops import Loop, Seen
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree, align, select

NUM_STEPS = 32
ON_WARP = functools.partial(suite_loops.playground, impl="warp")


class Row(NamedTuple):
    suite: Callable[[str, int], suite_loops.Sides]
    name: str
    num_envs: int
    longest: int  # About the longest episode of a random policy.
    target: float = 0.95  # Times faster than the suite's own.
    over_masked: float = 0.9
    over_cached: float = 0.95


ROWS = {
    "gymnax-cartpole": Row(suite_loops.gymnax, "CartPole-v1", 4096, 100, 1.35),
    "gymnax-breakout": Row(suite_loops.gymnax, "Breakout-MinAtar", 1024, 50),
    "brax-pendulum": Row(suite_loops.brax, "inverted_pendulum", 256, 50),
    "brax-hopper": Row(suite_loops.brax, "hopper", 256, 100, over_cached=1),
    "playground-cartpole": Row(suite_loops.playground, "CartpoleBalance", 256, 1000, over_cached=1),
    "warp-cartpole": Row(ON_WARP, "CartpoleBalance", 256, 1000, 1),
    "warp-hopper": Row(functools.partial(ON_WARP, episode_length=100), "HopperHop", 64, 100, 1),
    "craftax-classic": Row(suite_loops.craftax, "Craftax-Classic-Symbolic-v1", 256, 200, 0.95, 4),
    "jaxmarl-spread": Row(suite_loops.jaxmarl, "MPE_simple_spread_v3", 1024, 26),
    "jaxmarl-hanabi": Row(suite_loops.jaxmarl, "hanabi", 256, 40),
    "jumanji-2048": Row(suite_loops.jumanji, "Game2048-v1", 256, 200),
    "jumanji-maze": Row(suite_loops.jumanji, "Maze-v0", 256, 100, 15),
    "navix-empty": Row(suite_loops.navix, "Navix-Empty-8x8-v0", 512, 100),
    "navix-doorkey": Row(suite_loops.navix, "Navix-DoorKey-8x8-v0", 512, 100, 3),
    "xland-empty": Row(suite_loops.xland, "MiniGrid-Empty-8x8", 1024, 256),
    "xland-doorkey": Row(suite_loops.xland, "MiniGrid-DoorKey-8x8", 1024, 640, 2),
    "pgx-connect-four": Row(suite_loops.pgx, "connect_four", 1024, 42),
    "pgx-mahjong": Row(suite_loops.pgx, "sparrow_mahjong", 256, 30),
}


def _choices(env: jf.Env, size: int, key: jax.Array) -> PyTree:
    """Drawn ahead, so that sampling is not timed: actions, or for masks a score for each one."""
    has_masks = jax.eval_shape(env.init, key)[1].action_mask is not None
    specs, structure = jax.tree.flatten(env.action_spec)

    def draw(spec: jf.Spec, key: jax.Array) -> jax.Array:
        if has_masks:
            return jax.random.uniform(key, (NUM_STEPS, size, *spec.choices.shape))
        return jax.vmap(jax.vmap(spec.sample))(jax.random.split(key, (NUM_STEPS, size)))

    return structure.unflatten(map(draw, specs, jax.random.split(key, len(specs))))


def _run(loop: Loop, start: Seen, key: jax.Array, choices: PyTree, steps: PyTree) -> PyTree:
    """Takes the `steps` from the first to before the second. Each reads every observation."""

    def act(seen: Seen, value: jax.Array, t: jax.Array) -> PyTree:
        action = jax.tree.map(lambda x: x[t], choices)
        if seen.mask is not None:
            action = jax.tree.map(lambda x, ok: jnp.where(ok, x, -1).argmax(-1), action, seen.mask)
        return jax.tree.map(lambda x: jnp.where(align(value < -1e30, x), 0, x), action)

    def step(t: jax.Array, carry: PyTree) -> PyTree:
        seen, totals = carry
        value = sum(map(weighted_sum, jax.tree.leaves(seen.observation)))
        seen = _steady(loop.step(keys[t], seen.state, act(seen, value, t)), seen)
        reward = sum(abs(x).reshape(len(x), -1).sum(1) for x in jax.tree.leaves(seen.reward))
        return seen, jax.tree.map(jnp.add, totals, (abs(value), seen.done, reward))

    keys, zeros = jax.random.split(key, NUM_STEPS), jnp.zeros(start.done.shape)
    return jax.lax.fori_loop(*steps, step, (start, (zeros, zeros, zeros)))


def _steady(seen: Seen, like: Seen) -> Seen:
    return jax.tree.map(
        lambda x, old: x if x.dtype == old.dtype else x.astype(old.dtype), seen, like
    )


def _held(goes_on: jax.Array, new: Seen, old: Seen) -> Seen:
    """Playground's own state on Warp also has the whole batch's contacts, which are left as new."""
    return jax.tree.map(
        lambda a, b: select(goes_on, a, b) if a.shape[:1] == goes_on.shape else a, new, old
    )


def _same_game(ours: PyTree, theirs: PyTree) -> None:
    """The two draw their own random numbers, so only their means agree."""
    for a, b, slack in zip(ours[:2], theirs[:2], (0, 5), strict=True):
        a, b = float(a.sum()), float(b.sum())
        assert abs(a - b) <= 0.2 * a + slack * a**0.5, f"a total of {b} against {a}"


def _side(loop: Loop, env: jf.Env, row: Row, size: int) -> Side:
    """Each env first takes its own random number of steps, which puts the episodes out of step."""
    seen, choose = jax.jit(loop.init)(KEY), jax.jit(functools.partial(_choices, env, size))
    whole, choices = np.array([0, NUM_STEPS]), choose(KEY)
    compiled = jitted(functools.partial(_run, loop), seen, KEY, choices, whole, probed=False)
    run, hold = compiled.program, jax.jit(_held)
    lengths = row.longest + np.random.default_rng(0).integers(row.longest, size=size)
    for i in range(2 * row.longest):
        if (t := i % NUM_STEPS) == 0:
            choices = choose(key := jax.random.fold_in(KEY, i))
        seen = hold(i < lengths, run(seen, key, choices, np.array([t, t + 1]))[0], seen)
    choices = choose(KEY)
    compiled.run, compiled.check = lambda: run(seen, KEY, choices, whole)[1], _same_game
    return compiled


def against_suite(row: Row) -> Case:
    env, loops = row.suite(row.name, size := batch_size(row.num_envs))
    every = {"ours": suite_loops.ours(env, size)} | loops
    sides = {name: _side(loop, env, row, size) for name, loop in every.items()}
    wanted = {"own": row.target, "cached": row.over_cached}
    targets: Any = {("ours", name): wanted.get(name, 0.95) for name in loops}
    ended = float(sides["ours"].run()[1].mean()) / NUM_STEPS
    facts = {"share of the envs that end in a step": ended}
    return Case(sides, targets, facts=facts, waits={next(iter(targets)): 1.5})


def against_forced(row: Row) -> Case:
    """The default strategy beside each of those that it chooses from."""
    env, size = row.suite(row.name, 1)[0], batch_size(row.num_envs)
    loops = {"ours": suite_loops.ours(env, size)}
    loops |= {name: suite_loops.ours(env, size, strategy=name) for name in ("masked", "lazy")}
    sides = {name: _side(loop, env, row, size) for name, loop in loops.items()}
    return Case(sides, {("ours", "masked"): row.over_masked, ("ours", "lazy"): 0.9})


def half_ending(row: Row) -> Case:
    """The worst case for lazy resets: an episode lasts two steps."""
    env, size = row.suite(row.name, 1)[0].pipe(jf.TimeLimit(2)), batch_size(row.num_envs)
    loops = {
        "ours": suite_loops.ours(env, size),
        "masked": suite_loops.ours(env, size, strategy="masked"),
    }
    sides = {name: _side(loop, env, row._replace(longest=2), size) for name, loop in loops.items()}
    return Case(sides, {("ours", "masked"): 0.8})


CASES = {name: functools.partial(against_suite, row) for name, row in ROWS.items()}
FORCED = {f"{name}-forced": functools.partial(against_forced, row) for name, row in ROWS.items()}
HALF_ENDING = {f"{name}-half": functools.partial(half_ending, row) for name, row in ROWS.items()}
