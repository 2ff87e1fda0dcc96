"""What handing a pipe to another library's trainer needs."""

import warnings

from jaxframes.core.attach import AnyTransform
from jaxframes.core.env import Env, ResetMode, require_env
from jaxframes.core.pipe import Pipe
from jaxframes.core.statistics import is_learning
from jaxframes.transforms.auto_reset import AutoReset


def require_one_agent(env: Env) -> None:
    if env.agents is not None:
        raise ValueError(f"env has the agents {env.agents}. Export a single-agent env.")


def exportable(env: Env) -> Pipe:
    require_env(env)
    require_one_agent(env)
    if env.reset_mode == "next_step":
        raise ValueError(
            "env has AutoReset(mode='next_step'), but trainers expect a reset in the same step. "
            "Use AutoReset()."
        )
    if is_learning(env) and env.num_envs is None:
        warnings.warn(
            "Under a trainer's own vmap each env keeps separate running statistics, and an "
            "evaluation starts new ones. Freeze them, or use the trainer's normalisation.",
            stacklevel=3,
        )
    return env.pipe()


def reset_place(pipe: Pipe) -> int:
    """The index of the pipe's `AutoReset`, or the last at which one could stand."""
    stages = [transform.stage for transform in pipe.transforms]
    return next((i for i, s in enumerate(stages) if s in ("reset", "statistics")), len(stages))


def with_reset(pipe: Pipe, *timing: AnyTransform, mode: ResetMode = "same_step") -> Pipe:
    """The pipe with an `AutoReset`, its own or a new one, and `timing` just before that."""
    place, own = reset_place(pipe), pipe.transforms
    added = timing if pipe.reset_mode else (*timing, AutoReset(mode=mode))
    return pipe._replace(transforms=(*own[:place], *added, *own[place:]))


def with_base_params(pipe: Pipe, params: object) -> Pipe:
    """Unlike `Env.with_params`, this keeps what `randomize` draws on top of them."""
    return pipe if params is None else pipe._replace(env=pipe.env._replace(params=params))
