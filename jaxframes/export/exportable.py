"""What handing a pipe to another library's trainer needs."""

import math

from jaxframes.adapters.foreign import NO_LIMIT
from jaxframes.base.trees import PyTree, Tree, map_nodes, zeros_like
from jaxframes.core.env import Env, as_pipe
from jaxframes.core.statistics import is_learning
from jaxframes.core.timestep import PLAYER, TimeStep, num_players
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.pipe import Pipe
from jaxframes.transforms.auto_reset import AutoResetState


def require_one_agent(env: Pipe) -> None:
    if env.agents is not None:
        raise ValueError(f"env has the agents {env.agents}. Export a single-agent env.")
    if (count := num_players(start_shapes(env.layers[-1])[1])) > 1:
        raise ValueError(
            f"env is a game of {count} players with a reward each, but a trainer takes one reward. "
            "Put an Opponent into its pipe."
        )


def one_reward(timestep: TimeStep) -> PyTree:
    """A game for one player has a vector of one reward, where a trainer takes a number."""
    flags = timestep.valid
    is_solo = PLAYER in timestep.info and getattr(timestep.reward, "shape", ()) == (*flags.shape, 1)
    return timestep.reward[..., 0] if is_solo else timestep.reward


def exportable(env: Env) -> Pipe:
    require_one_agent(pipe := as_pipe(env))
    if env.reset_mode == "next_step":
        raise ValueError(
            "env has AutoReset(mode='next_step'), but trainers expect a reset in the same step. "
            "Use AutoReset()."
        )
    if is_learning(env) and env.num_envs is None:
        raise ValueError(
            "env is a single env with a live normalizer. Under a trainer's own vmap each copy "
            "would keep its own statistics, and each evaluation start new ones. Freeze them with "
            "jf.freeze, use the trainer's normalization, or give to_gymnax a vectorized pipe."
        )
    return pipe


def unstaggered(state: Tree) -> Tree:
    """One env's first state, whose episode will run whole: a trainer scores just that episode."""

    def whole(own: AutoResetState) -> AutoResetState:
        return own._replace(steps_left=zeros_like(own.steps_left))

    return map_nodes(whole, state, AutoResetState)


def most_substeps(pipe: Pipe) -> int:
    """The most steps of the bare env that one action takes, or `NO_LIMIT` if that is not fixed."""
    return int(min(math.prod(layer.effects.num_substeps for layer in pipe.layers[1:]), NO_LIMIT))


def with_base_params(pipe: Pipe, params: PyTree) -> Pipe:
    """Unlike `Env.with_params`, this keeps each env's own, and what `randomize` draws."""
    if params is None or params is pipe.params:
        return pipe
    shared, batch = pipe.batch.with_params(pipe.params, params, keep=True)
    return pipe._replace(env=pipe.env._replace(params=shared), _batch=batch)
