"""Scores a policy on whole episodes."""

from collections.abc import Iterable
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.meshes import whole
from jaxframes.base.tracing import steady_carry
from jaxframes.base.trees import PyTree, Tree, align, repeated, zeros_like
from jaxframes.core.env import Env, batch_shape, require_env
from jaxframes.core.policy import Policy, checked_output, random_policy
from jaxframes.core.statistics import is_learning, with_statistics
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import TimeStep
from jaxframes.data.rollout import Carry
from jaxframes.data.scoring import first_report
from jaxframes.pipe.pipe import Pipe, outside_user_axes, start_reporting
from jaxframes.transforms.added_reset import with_plain_reset, with_reset
from jaxframes.transforms.episode import EpisodeTotals

MAX_STEPS = 100_000


class EpisodeRecords(NamedTuple):
    """Each episode's totals, and the fields of its last timestep that were asked for."""

    episode_return: PyTree
    episode_length: jax.Array
    terminated: Any = None
    truncated: Any = None
    reward: PyTree = None
    final_observation: PyTree = None
    info: Any = None


@overload
def evaluate(
    env: Env,
    policy: Policy | None,
    key: jax.Array,
    num_episodes: int,
    *,
    statistics: PyTree = None,
    policy_state: PyTree = None,
    max_steps: int | None = None,
    same_starts: bool = False,
) -> EpisodeTotals: ...


@overload
def evaluate(
    env: Env,
    policy: Policy | None,
    key: jax.Array,
    num_episodes: int,
    *,
    statistics: PyTree = None,
    policy_state: PyTree = None,
    max_steps: int | None = None,
    same_starts: bool = False,
    record: Iterable[str],
) -> EpisodeRecords: ...


def evaluate(
    env: Env,
    policy: Policy | None,
    key: jax.Array,
    num_episodes: int,
    *,
    statistics: PyTree = None,
    policy_state: PyTree = None,
    max_steps: int | None = None,
    same_starts: bool = False,
    record: Iterable[str] = (),
) -> EpisodeTotals | EpisodeRecords:
    """Evaluates a policy on `num_episodes` whole episodes. It can be jitted.

    The envs take equal shares, so short episodes are not over-represented. Rewards and steps are
    the bare env's, whatever the pipe skips, scales or shapes, and a game of several lives is one
    episode. So is a `Trial`, or the episodes that any transform joins by restarting its env. No
    episode is staggered or replays a cached start. Over an `Opponent`, rewards and steps are those
    of the player who is left.

    `Levels` are played in turn, whatever their weights or curriculum: episode i on level i modulo
    their number. Episodes beyond the last whole round get levels drawn without repeats. Envs that
    have their own parameters take turns in the same way.

    Args:
        env: The training pipe as it is, with or without `AutoReset`.
        policy: As `rollout` takes it. None samples legal actions.
        key: A random key.
        num_episodes: How many episodes, over all envs.
        statistics: What `get_statistics` gave, unless the pipe is frozen. They are not updated.
        policy_state: A recurrent policy's state at each episode's start. In a batch, each leaf
            that has an env axis restarts with its env.
        max_steps: The most steps of the pipe that one episode may take. By default 100,000, or the
            time limit if that is longer.
        same_starts: Episode i starts from a key made of `key` and i alone, whatever the policy and
            the batch size, and from nothing that a `Lasting` transform kept. The keys of its steps
            are made so too. Transforms after `AutoReset` still draw by the batch.
        record: Fields of each episode's last timestep to add, from "terminated", "truncated",
            "reward", "final_observation" and "info".

    Returns:
        A named tuple of `episode_return` and `episode_length`, with leaves `[num_episodes, ...]`.
        With `record` it also has those five fields, and the ones not asked for are None.

    Raises:
        ValueError: If an episode outlasts `max_steps`, or a normalizer of observations has no
            statistics.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.FrameSkip(4), jf.AutoReset()).vectorize(2)
    >>> jf.evaluate(env, None, key, 3).episode_length.tolist()
    [200, 200, 200]
    """
    require_env(env)
    num_episodes = checks.count("num_episodes", num_episodes, high=checks.MAX_COUNT)
    listed = [record] if isinstance(record, str) else record
    names = [checks.choice("record", name, EpisodeRecords._fields[2:]) for name in listed]
    init_key, key = jax.random.split(checks.key(key))
    same_starts = checks.flag("same_starts", same_starts)
    pipe = with_plain_reset(with_reset(_frozen(env.pipe(), statistics), same_draws=same_starts))
    report, player = first_report(pipe, init_key, num_episodes, same_starts)
    if max_steps is None:
        max_steps = min(max(MAX_STEPS, (pipe.time_limit or 0) + 1), 2**31 - 1)
    max_steps = checks.count("max_steps", max_steps)
    act = random_policy(pipe) if policy is None else checks.function("policy", policy)
    start = Carry(*start_reporting(pipe, init_key, report), policy_state)
    totals, last = _run(pipe, act, key, start, num_episodes, max_steps, names)
    if player is not None:
        totals = totals._replace(episode_return=totals.episode_return[:, player])

    never_ended = (totals.episode_length == 0).any()
    message = (
        f"An episode did not end within max_steps={max_steps}. Put TimeLimit(n) into the pipe, or "
        "raise max_steps."
    )
    checks.raise_if(never_ended, message)
    return EpisodeRecords(*totals, **last) if names else totals


def _frozen(pipe: Pipe, statistics: PyTree) -> Pipe:
    if statistics is not None:
        pipe = with_statistics(pipe, statistics)
    if live := [x for x in pipe.transforms if isinstance(x, StreamTransform) and is_learning(x)]:
        raise ValueError(
            f"statistics=None, so {live[0]!r} would start from nothing, and the policy would see "
            "other values than in training. Pass statistics=jf.get_statistics(state)."
        )
    return outside_user_axes(pipe)


def _restarted(first: jax.Array, initial: PyTree, policy_state: PyTree) -> PyTree:
    def restart(start: Any, now: Any) -> Any:
        if start is now or (first.ndim and len(first) not in jnp.shape(now)):
            return now
        axis = jnp.shape(now).index(len(first)) if first.ndim else 0
        flags = align(first.reshape((1,) * axis + first.shape), now)
        return jnp.where(flags, start, now)

    return jax.tree.map(restart, initial, policy_state)


def _run(
    pipe: Pipe,
    act: Policy,
    key: jax.Array,
    start: Carry,
    num_episodes: int,
    max_steps: int,
    names: list[str],
) -> tuple[EpisodeTotals, dict[str, PyTree]]:
    """Of `n` envs, env `i` runs the episodes `i`, `i + n` and so on."""

    def by_env(tree: Tree) -> Tree:
        return whole(tree) if pipe.num_envs else repeated(tree, 1)

    count = by_env(start.state.env.report.episodes)

    def kept(state: PyTree, timestep: TimeStep) -> tuple[EpisodeTotals, dict[str, PyTree]]:
        totals = EpisodeTotals(*state.env.report.score.latest)
        return totals, {name: getattr(timestep, name) for name in names}

    def step(loop: Any) -> Any:
        key, (state, timestep, policy_state), episode, steps, totals = loop
        key, policy_key, env_key = jax.random.split(key, 3)
        output = act(policy_key, timestep, policy_state)
        output = checked_output(output, pipe.action_spec, batch_shape(pipe))
        state, timestep = pipe.step(env_key, state, output.action)
        ended, so_far = by_env((state.env.report.episodes.ended, kept(state, timestep)))
        place = jnp.where(ended, episode, num_episodes)
        totals = jax.tree.map(lambda all_, x: all_.at[place].set(x, mode="drop"), totals, so_far)
        policy_state = policy_state if output.policy_state is None else output.policy_state
        policy_state = _restarted(timestep.first, start.policy_state, policy_state)
        episode = jnp.where(ended, jnp.minimum(count.following(episode), num_episodes), episode)
        steps = jnp.where(ended, 0, steps + by_env(timestep.valid).astype(jnp.int32))
        return key, Carry(state, timestep, policy_state), episode, steps, totals

    def goes_on(loop: Any) -> jax.Array:
        needed, steps = loop[2] < num_episodes, loop[3]
        return needed.any() & ~(needed & (steps >= max_steps)).any()

    one, fields = jax.tree.map(lambda x: x[0], by_env(kept(*start[:2])))
    no_totals = EpisodeTotals(jax.tree.map(lambda x: x + jnp.nan, one[0]), one[1] * 0)
    unknown = no_totals, zeros_like(fields)
    episode = count.number
    loop = key, start, episode, zeros_like(episode), repeated(unknown, num_episodes)
    return jax.lax.while_loop(goes_on, step, steady_carry(step, loop))[-1]
