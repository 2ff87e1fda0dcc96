"""Envs whose players take turns: `info["player"]` is to move, and each player has a reward."""

import warnings
from typing import Any

import jax

from jaxframes.base.tracing import jit_is_off
from jaxframes.core.env import Env, env_label
from jaxframes.core.statistics import take_shared
from jaxframes.core.timestep import PLAYER, TimeStep, decision_fields, num_players, with_info
from jaxframes.pipe.layer import Layer, start_shapes


def _base(env: Env) -> Env:
    while isinstance(env, Layer) and isinstance(env.inner, Layer):
        env = env.inner
    return env


def has_turns(env: Env) -> bool:
    """Whether the bare env has, whatever the layers make of its rewards."""
    return num_players(start_shapes(_base(env))[1]) > 0


def decision_of(env: Env, timestep: TimeStep) -> dict[str, Any]:
    """All that a reset replaces: the fields about the next decision, and who is to make it."""
    names_player = PLAYER in timestep.info and has_turns(env)
    return decision_fields(timestep) | ({PLAYER: timestep.info[PLAYER]} if names_player else {})


def with_decision(timestep: TimeStep, decision: dict[str, Any]) -> TimeStep:
    fields = dict(decision)
    timestep = with_info(timestep, player=fields.pop(PLAYER)) if PLAYER in fields else timestep
    return timestep._replace(**fields)


def plays_others(layer: Layer) -> bool:
    """Whether it makes a game for one out of one for several, as `Opponent` does."""
    return (
        num_players(layer.inner_shapes[1]) > 0
        and not num_players(layer.start_shapes[1])
        and (layer.effects.num_steps > 1)
    )


def warn_if_views_mix(layer: Layer) -> None:
    """For a stream of observations."""
    # Tracing would break the Python branches that people add when they debug without jit.
    if jit_is_off() or num_players(start_shapes(base := _base(layer))[1]) < 2:
        return
    env = layer.inner
    while isinstance(env, Layer) and env is not base:
        if plays_others(env):
            return
        env = env.inner
    if jax.tree.leaves(take_shared(layer.start_shapes[0][1])[0]) and any(
        at[1] == "observation" for at in layer.effects.step.reads("own")
    ):
        assert isinstance(base, Layer)
        warnings.warn(
            f"{layer.stream!r} keeps earlier observations, but the players of "
            f"{env_label(base.inner)} take turns, so it mixes their views. Put an Opponent "
            "before it.",
            stacklevel=5,
        )
