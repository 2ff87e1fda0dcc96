"""Scores a policy on whole episodes."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, overload

import jax

from jaxframes.base import checks
from jaxframes.base.keys import draws_repeat
from jaxframes.base.trees import Path, PyTree, by_path, new_containers
from jaxframes.core.env import Env, as_pipe
from jaxframes.core.policy import Policy, random_policy
from jaxframes.core.statistics import (
    has_own_statistics,
    is_learning,
    refuse_own_statistics,
    with_statistics,
)
from jaxframes.core.timestep import TimeStep
from jaxframes.data.rounds import play_rounds
from jaxframes.data.trajectory import Ended
from jaxframes.internals.queries import inputs_needed
from jaxframes.pipe.effects import SENT
from jaxframes.pipe.pipe import Pipe, each_layer, outside_user_axes
from jaxframes.transforms.added_reset import with_plain_reset, with_reset
from jaxframes.transforms.episode import EpisodeTotals

MAX_STEPS = 100_000
Last = Literal[Ended, "final_observation", "info", "env_state"]


class EpisodeRecords(NamedTuple):
    """Each episode's totals, and the fields of its last timestep that were asked for."""

    episode_return: PyTree
    episode_length: jax.Array
    terminated: Any = None
    truncated: Any = None
    reward: PyTree = None
    final_observation: PyTree = None
    info: Any = None
    env_state: PyTree = None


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
    record: Last | Iterable[Last],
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
    record: Last | Iterable[Last] = (),
) -> EpisodeTotals | EpisodeRecords:
    """Evaluates a policy on `num_episodes` whole episodes. It can be jitted.

    It plays in rounds: each starts every env and the whole `policy_state`, and waits until all
    envs have ended once. So short episodes are not over-represented. Rewards and steps are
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
        policy_state: A recurrent policy's state at the start of each round. Only the typed keys in
            it go on from one round to the next.
        max_steps: The most steps of the pipe that one episode may take. By default 100,000, or the
            time limit if that is longer.
        same_starts: Episode i starts from a key made of `key` and i alone, whatever the policy and
            the batch size, and from nothing that a `Lasting` transform kept. The keys of its steps
            are made so too.
        record: Fields of each episode's last timestep to add, from "terminated", "truncated",
            "reward", "final_observation" and "info". "env_state" is the backend's state there.

    Returns:
        A named tuple of `episode_return` and `episode_length`, with leaves `[num_episodes, ...]`.
        With `record` it also has those six fields, and the ones not asked for are None.

    Raises:
        ValueError: If an episode outlasts `max_steps`, or a normalizer has no statistics though the
            policy or a record depends on it.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.FrameSkip(4), jf.AutoReset()).vectorize(2)
    >>> jf.evaluate(env, None, key, 3).episode_length.tolist()
    [200, 200, 200]
    """
    num_episodes = checks.count("num_episodes", num_episodes, high=checks.MAX_COUNT)
    listed = [record] if isinstance(record, str) else record
    names = [checks.choice("record", name, EpisodeRecords._fields[2:]) for name in listed]
    pipe = as_pipe(env) if statistics is None else with_statistics(as_pipe(env), statistics)
    pipe = with_plain_reset(with_reset(outside_user_axes(pipe)))
    act = random_policy(pipe) if policy is None else checks.function("policy", policy)
    _require_trained_values(pipe, act, policy_state, names)
    if max_steps is None:
        max_steps = min(max(MAX_STEPS, (pipe.time_limit or 0) + 1), 2**31 - 1)
    key, max_steps = checks.key(key), checks.count("max_steps", max_steps)
    if same_starts := checks.flag("same_starts", same_starts):
        _require_own_starts(pipe, key)
    results, is_stuck = play_rounds(
        pipe, act, key, num_episodes, policy_state, max_steps, same_starts, names
    )
    message = (
        f"An episode did not end within max_steps={max_steps}. Put TimeLimit(n) into the pipe, or "
        "raise max_steps."
    )
    *totals, last = checks.guarded(results, is_stuck, message)
    return EpisodeRecords(*totals, **last) if names else EpisodeTotals(*totals)


def _require_own_starts(pipe: Pipe, key: jax.Array) -> None:
    if pipe.env.reset_mode:
        raise ValueError(
            "same_starts=True, but the bare env resets by itself, as one on the host does, so its "
            "starts cannot be chosen. Leave it out."
        )
    if not draws_repeat(key):
        raise ValueError(
            "same_starts=True, but key is an rbg key, whose draws depend on the batch. Pass "
            "jax.random.key(seed, impl='threefry2x32')."
        )


def _require_trained_values(
    pipe: Pipe, policy: Policy, policy_state: PyTree, recorded: list[str]
) -> None:
    """Raises if statistics that start from nothing would reach the policy, the env or a record."""
    if not any(is_learning(x) or has_own_statistics(x) for x in pipe.transforms):
        return
    key, timestep = jax.eval_shape(lambda key: (key, pipe.init(key)[1]), jax.random.key(0))
    wanted: set[Path] = {("observation",), *((x,) for x in recorded if x != "env_state")}
    memory = new_containers(policy_state)
    used = inputs_needed(lambda _, x, key: ((), policy(key, x, memory)), (), timestep, key)
    wanted |= {place for place, is_used in by_path(used[1]).items() if is_used}
    for entry, layer in each_layer(pipe)[::-1]:
        effects = layer.effects
        if not (effects.passes_action and all(effects.passes(*place) for place in wanted)):
            refuse_own_statistics([entry], "evaluate would start them from nothing")
            if is_learning(entry):
                raise ValueError(
                    f"statistics=None, so {entry!r} would start from nothing, and give other "
                    "values than in training. Pass statistics=jf.get_statistics(state)."
                )
        wanted = {at for at in effects.needs([*wanted, SENT]) if at[0] in TimeStep._fields}
