"""Sets a pipe up to report the task's own return and length for each episode."""

import jax
import jax.numpy as jnp

from jaxframes.base.keys import draws_repeat
from jaxframes.base.trees import for_summing, repeated, zeros_like
from jaxframes.pipe.layer import Layer
from jaxframes.pipe.pipe import Pipe, reset_depth
from jaxframes.pipe.report import Count, Report, Score
from jaxframes.pipe.restarts import joins_episodes
from jaxframes.pipe.turns import has_turns, plays_others
from jaxframes.transforms.opponent import Opponent


def first_report(pipe: Pipe, shared_key: jax.Array | None) -> tuple[Report, int | None]:
    """In it, env i starts episode i. The other value is the player whose reward is the task's."""
    for layer in pipe.layers[1:]:
        if layer.inner.reset_mode and joins_episodes(layer):
            raise ValueError(
                f"env has {layer.transform!r}, which restarts the env beneath it in a way that "
                "hides the task's rewards. Put it before AutoReset."
            )
    if shared_key is not None:
        _require_own_starts(pipe, shared_key)
    paying, stepping, player = _task(pipe)
    zeros = jax.tree.map(for_summing, zeros_like(paying.start_shapes[1].reward))
    score = Score((zeros, jnp.zeros((), jnp.int32)), paying.depth, stepping.depth)
    size = pipe.num_envs or 1
    count = Count(reset_depth(pipe), 0, size, key=shared_key)
    if pipe.num_envs:
        count, score = repeated((count, score), size)
        count = count._replace(number=count.number + jnp.arange(size, dtype=jnp.int32))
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
