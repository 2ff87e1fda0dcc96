"""The loop of `evaluate`. In each round every env plays one episode, from a start of its own."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.keys import EPISODE_SALT, ROUND_SALT
from jaxframes.base.meshes import whole
from jaxframes.base.tracing import scan, steady_carry
from jaxframes.base.trees import PyTree, indexed, is_key, repeated, select
from jaxframes.core.env import batch_shape
from jaxframes.core.policy import Policy, decide
from jaxframes.data.env_states import recorded_states, reporting_states
from jaxframes.data.scoring import Score
from jaxframes.pipe.pipe import Pipe, start_each, step_all
from jaxframes.pipe.state import put_back


def play_rounds(
    pipe: Pipe,
    policy: Policy,
    key: jax.Array,
    num_episodes: int,
    policy_state: PyTree,
    max_steps: int,
    same_starts: bool,
    recorded: list[str],
) -> tuple[PyTree, jax.Array]:
    """Each episode's return, length and recorded last fields, and whether one never ended."""
    (first_key, key), size = jax.random.split(key), pipe.num_envs or 1
    level_key, env_key = jax.random.split(jax.random.fold_in(first_key, ROUND_SALT))
    rounds = jnp.arange(-(-num_episodes // size) * size, dtype=jnp.int32).reshape(-1, size)
    # Envs that have their own parameters are tasks too, so a partial round draws among them.
    if draws_envs := bool(jax.tree.leaves(pipe.batch.params) and num_episodes % size):
        rounds = rounds.at[-1].set(jax.random.permutation(env_key, rounds[-1]))
    # With same_starts, what earlier episodes left would depend on the policy and on the batch.
    blank = Score(pipe, num_episodes, level_key, len(rounds) > 1 and not same_starts)

    def keyed(key: jax.Array, numbers: jax.Array, step: Any) -> jax.Array:
        def own(number: jax.Array) -> jax.Array:
            shared = jax.random.fold_in(first_key, EPISODE_SALT)
            return jax.random.fold_in(jax.random.fold_in(shared, number), step)

        return (jax.vmap(own) if pipe.num_envs else own)(numbers) if same_starts else key

    def started(key: jax.Array, numbers: jax.Array, previous: PyTree) -> Any:
        score = repeated(blank, size) if pipe.num_envs else blank
        score = score._replace(number=numbers.reshape(batch_shape(pipe)))
        brief = {"report": score, "previous_states": previous}
        start = start_each(pipe, keyed(key, score.number, 0), None, brief)
        return reporting_states(pipe, *start) if "env_state" in recorded else start

    def fields(state: Any, timestep: Any) -> dict[str, PyTree]:
        states = recorded_states(state, timestep) if "env_state" in recorded else {}
        return {name: (timestep._asdict() | states)[name] for name in recorded}

    def step(loop: Any) -> Any:
        t, key, (state, timestep), memory, last = loop
        (key, policy_key, env_key), score = jax.random.split(key, 3), state.env.report
        inputs = policy_key, timestep, memory
        action, _, memory = decide(policy, inputs, pipe.action_spec, batch_shape(pipe))
        state, timestep = step_all(pipe, keyed(env_key, score.number, t + 1), state, action)
        last = select(score.ended, last, fields(state, timestep))
        return t + 1, key, (state, timestep), memory, last

    def one_round(carry: Any, following: jax.Array | None) -> tuple[Any, PyTree]:
        key, start, memory, is_stuck = carry
        # A policy's own key goes on, or it would draw the same numbers in each round.
        memory = jax.tree.map(lambda old, new: new if is_key(old) else old, policy_state, memory)
        loop = 0, key, start, memory, fields(*start)
        _, key, (state, _), memory, last = jax.lax.while_loop(
            lambda loop: loop[2][0].env.report.waits & (loop[0] < max_steps) & ~is_stuck,
            step,
            steady_carry(step, loop),
        )
        *totals, lasting = (score := state.env.report).kept
        if following is not None:
            previous = put_back(lasting, {depth: state.transforms[depth - 2] for depth in lasting})
            key, start_key = jax.random.split(key)
            start = started(start_key, following, previous)
        results = whole((*totals, last)) if pipe.num_envs else repeated((*totals, last), 1)
        return (key, start, memory, score.waits), results

    carry = key, started(first_key, rounds[0], {}), policy_state, jnp.zeros((), bool)
    if len(rounds) == 1:
        end, results = one_round(carry, None)
    else:
        end, results = scan(one_round, carry, jnp.roll(rounds, -1, 0))
        results = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)
    order = jnp.argsort(rounds.ravel())[:num_episodes] if draws_envs else slice(num_episodes)
    returns, *others = indexed(results, order)
    return (returns if blank.player is None else returns[:, blank.player], *others), end[-1]
