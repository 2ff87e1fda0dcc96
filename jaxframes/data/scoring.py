"""Sets a pipe up to report the task's own return and length for each episode."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.keys import draws_repeat
from jaxframes.base.trees import for_summing, repeated, zeros_like
from jaxframes.pipe.layer import Layer
from jaxframes.pipe.pipe import Pipe, reset_depth
from jaxframes.pipe.report import Count, Report, Rounds, Score
from jaxframes.pipe.turns import has_turns, plays_others
from jaxframes.transforms.opponent import Opponent


def first_report(
    pipe: Pipe, key: jax.Array, num_episodes: int, same_starts: bool
) -> tuple[Report, int | None]:
    """In it env i starts episode i. The other value is the player whose reward is the task's."""
    shared_key = jax.random.fold_in(key, 2**31 - 5) if same_starts else None
    if shared_key is not None:
        _require_own_starts(pipe, shared_key)
    paying, stepping, player = _task(pipe)
    zeros = jax.tree.map(for_summing, zeros_like(paying.start_shapes[1].reward))
    score = Score(zeros, paying.depth, stepping.depth)
    size = pipe.num_envs or 1
    count = Count(reset_depth(pipe), 0, size, key=shared_key)
    level_key, env_key = jax.random.split(jax.random.fold_in(key, 2**31 - 6))
    offset = jax.random.randint(level_key, (), 0, 2**31 - 1, jnp.int32)
    count = count._replace(rounds=Rounds(jnp.int32(num_episodes), jnp.int32(0), offset))
    if pipe.num_envs:
        (count, score), places = repeated((count, score), size), jnp.arange(size, dtype=jnp.int32)
        # Envs that have their own parameters are tasks too, so the last round draws among them.
        differ = bool(jax.tree.leaves(pipe.batch.params))
        shifts = (jax.random.permutation(env_key, places) if differ else places) - places
        rounds: Any = count.rounds
        count = count._replace(
            number=count.number + places, rounds=rounds._replace(env_shift=shifts)
        )
    return Report(None, count, score), player


def _task(pipe: Pipe) -> tuple[Layer, Layer, int | None]:
    """The layers whose rewards and steps count. Over an opponent, the task is a game for one."""
    base = pipe.layers[0]
    games = [x for x in pipe.layers[1:] if plays_others(x)] if has_turns(base) else []
    if not games:
        return base, base, None
    if isinstance((game := games[-1]).transform, Opponent):
        return base, game, game.transform.player
    for layer in pipe.layers[1 : game.depth - 1]:
        if not layer.effects.passes("reward"):
            raise ValueError(
                f"env has {layer.transform!r}, which changes the rewards that {game.transform!r} "
                "gives to its player, so the task's own are unknown. Put it after that."
            )
    return game, game, None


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
