"""Scores a policy on whole episodes."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import PyTree, Tree, repeated, zeros_like
from jaxframes.core.env import Env, batch_shape, require_env
from jaxframes.core.statistics import is_learning, with_statistics
from jaxframes.core.stream import StreamTransform
from jaxframes.data.rollout import Carry, Policy, checked_output, random_policy
from jaxframes.data.task_totals import ENDED, TOTALS, with_task_totals
from jaxframes.pipe.pipe import Pipe
from jaxframes.transforms.auto_reset import with_reset
from jaxframes.transforms.episode import EpisodeTotals

MAX_STEPS = 100_000


def evaluate(
    env: Env,
    policy: Policy | None,
    key: jax.Array,
    num_episodes: int,
    *,
    statistics: PyTree = None,
    policy_state: PyTree = None,
    max_steps: int | None = None,
) -> EpisodeTotals:
    """Runs `num_episodes` whole episodes, and stops when they are done. It can be jitted.

    The envs take equal shares, so short episodes are not over-represented. Rewards and steps are
    the bare env's, whatever the pipe skips, scales or shapes, and a game of several lives is one
    episode. So are the episodes that a transform joins by restarting its env. Every episode starts
    afresh and is not staggered.

    Args:
        env: The training pipe as it is, with or without `AutoReset`.
        policy: As `rollout` takes it. None samples legal actions.
        key: A random key.
        num_episodes: How many episodes, over all envs.
        statistics: What `get_statistics` gave, unless the pipe is frozen. They are not updated.
        policy_state: A recurrent policy's first state.
        max_steps: The most steps of the pipe that one episode may take. By default 100,000, or the
            time limit if that is longer.

    Returns:
        A named tuple of `episode_return` and `episode_length`, with leaves `[num_episodes, ...]`.

    Raises:
        ValueError: If an episode outlasts `max_steps`. Under `jit` it warns, and the episodes that
            did not finish have a NaN return and a length of 0.

    Warns:
        UserWarning: If a normaliser of observations has no statistics.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.FrameSkip(4), jf.AutoReset()).vectorize(2)
    >>> jf.evaluate(env, None, key, 3).episode_length.tolist()
    [200, 200, 200]
    """
    require_env(env)
    num_episodes = checks.count("num_episodes", num_episodes)
    pipe = _scoring(env.pipe(), statistics)
    if max_steps is None:
        max_steps = max(MAX_STEPS, (pipe.time_limit or 0) + 1)
    max_steps = checks.count("max_steps", max_steps)
    act = random_policy(pipe) if policy is None else checks.function("policy", policy)
    init_key, key = jax.random.split(checks.key(key))
    start = Carry(*pipe.init(init_key), policy_state)
    totals = _run(pipe, act, key, start, num_episodes, max_steps)

    never_ended = (totals.episode_length == 0).any()
    message = (
        f"An episode did not end within max_steps={max_steps}. Put TimeLimit(n) into the pipe, or "
        "raise max_steps."
    )
    if checks.is_traced(totals):
        checks.warn_if(never_ended, message)
    elif never_ended:
        raise ValueError(message)
    return totals


def _scoring(pipe: Pipe, statistics: PyTree) -> Pipe:
    """`pipe` with fixed statistics, fresh starts, and the task's own totals in `info`."""
    if statistics is not None:
        pipe = with_statistics(pipe, statistics)
    if live := [x for x in pipe.transforms if isinstance(x, StreamTransform) and is_learning(x)]:
        warnings.warn(
            f"statistics=None, so {live[0]!r} starts from nothing, and the policy sees other "
            "values than in training. Pass statistics=jf.get_statistics(state).",
            stacklevel=3,
        )
    return with_task_totals(with_reset(pipe))


def _run(
    pipe: Pipe, act: Policy, key: jax.Array, start: Carry, num_episodes: int, max_steps: int
) -> EpisodeTotals:
    """Of `n` envs, env `i` runs the episodes `i`, `i + n` and so on."""
    num_envs = pipe.num_envs or 1

    def by_env(tree: Tree) -> Tree:
        if jax.sharding.get_abstract_mesh().explicit_axes:  # Then nothing is gathered for us.
            tree = jax.sharding.reshard(tree, jax.sharding.PartitionSpec())
        return tree if pipe.num_envs else repeated(tree, 1)

    def step(loop: Any) -> Any:
        key, (state, timestep, policy_state), episode, steps, totals = loop
        key, policy_key, env_key = jax.random.split(key, 3)
        info = {name: x for name, x in timestep.info.items() if name not in (TOTALS, ENDED)}
        output = act(policy_key, timestep._replace(info=info), policy_state)
        output = checked_output(output, pipe.action_spec, batch_shape(pipe))
        state, timestep = pipe.step(env_key, state, output.action)
        ended, so_far = by_env((timestep.info[ENDED], timestep.info[TOTALS]))
        place = jnp.where(ended, episode, num_episodes)
        totals = jax.tree.map(lambda all_, x: all_.at[place].set(x, mode="drop"), totals, so_far)
        policy_state = policy_state if output.policy_state is None else output.policy_state
        episode = jnp.where(ended, jnp.minimum(episode + num_envs, num_episodes), episode)
        steps = jnp.where(ended, 0, steps + by_env(timestep.valid).astype(jnp.int32))
        return key, Carry(state, timestep, policy_state), episode, steps, totals

    def goes_on(loop: Any) -> jax.Array:
        needed, steps = loop[2] < num_episodes, loop[3]
        return needed.any() & ~(needed & (steps >= max_steps)).any()

    one = jax.tree.map(lambda x: x[0], by_env(start.timestep.info[TOTALS]))
    unknown = EpisodeTotals(jax.tree.map(lambda x: x + jnp.nan, one[0]), one[1] * 0)
    episode = jnp.arange(num_envs, dtype=jnp.int32)
    loop = key, start, episode, zeros_like(episode), repeated(unknown, num_episodes)
    return jax.lax.while_loop(goes_on, step, steady_carry(step, loop))[-1]
