"""Envs whose players take turns: `info["player"]` is to move, and each player has a reward."""

from typing import Any

from jaxframes.base.tracing import jit_is_off
from jaxframes.core.env import Env, env_label
from jaxframes.core.timestep import PLAYER, TimeStep, decision_fields, num_players, with_info
from jaxframes.pipe.base_layer import base_of
from jaxframes.pipe.layer import Layer, layers_in


def has_turns(env: Env) -> bool:
    """Whether the bare env is a game of turns, whatever the layers make of its rewards."""
    return num_players(base_of(env).start_shapes[1]) > 0


def decision_of(env: Env, timestep: TimeStep) -> dict[str, Any]:
    """All that a reset replaces: the fields about the next decision, and who is to make it."""
    names_player = PLAYER in timestep.info and has_turns(env)
    return decision_fields(timestep) | ({PLAYER: timestep.info[PLAYER]} if names_player else {})


def with_decision(timestep: TimeStep, decision: dict[str, Any]) -> TimeStep:
    fields = dict(decision)
    timestep = with_info(timestep, player=fields.pop(PLAYER)) if PLAYER in fields else timestep
    return timestep._replace(**fields)


def still_has_turns(env: Env) -> bool:
    """Whether the bare env is a game of turns, and no layer plays the other players."""
    return has_turns(env) and not any(plays_others(x) for x in layers_in(env) if x.depth > 1)


def plays_others(layer: Layer) -> bool:
    """Whether a layer makes a game for one out of one for several, as `Opponent` does."""
    return (
        num_players(layer.inner_shapes[1]) > 0
        and not num_players(layer.start_shapes[1])
        and (layer.effects.num_steps > 1)
    )


def require_own_views(layer: Layer) -> None:
    """Raises for a stream that would show one player the observations of another."""
    if jit_is_off() or num_players((base := base_of(layer)).start_shapes[1]) < 2:
        return
    kept = (source for at in layer.effects.memory for source in layer.effects.step.reads(*at))
    if still_has_turns(layer.inner) and any(source[1] == "observation" for source in kept):
        raise ValueError(
            f"{layer.stream!r} keeps earlier observations, but the players of "
            f"{env_label(base.bare)} take turns, so it would show each the others' views. Put an "
            "Opponent before it."
        )
