"""What handing a pipe to another library's trainer needs."""

import warnings

from jaxframes.core.attach import AnyTransform
from jaxframes.core.env import Env, require_env
from jaxframes.core.pipe import Pipe
from jaxframes.core.statistics import is_learning
from jaxframes.transforms.auto_reset import AutoReset


def exportable(env: Env) -> Pipe:
    require_env(env)
    if env.num_envs is not None:
        raise ValueError(
            f"env is vectorised over {env.num_envs}, but trainers batch an env themselves. "
            "Export it before vectorize."
        )
    if env.agents is not None:
        raise ValueError(f"env has the agents {env.agents}. Export a single-agent env.")
    if env.reset_mode == "next_step":
        raise ValueError(
            "env has AutoReset(mode='next_step'), but trainers expect a reset in the same step. "
            "Use AutoReset()."
        )
    if is_learning(env):
        warnings.warn(
            "Under a trainer's own vmap each env keeps separate running statistics, and an "
            "evaluation starts new ones. Freeze them, or use the trainer's normalisation.",
            stacklevel=3,
        )
    return env.pipe()


def with_reset(pipe: Pipe, *timing: AnyTransform) -> Pipe:
    """The pipe with an `AutoReset`, its own or a new one, and `timing` just before that."""
    stages = [transform.stage for transform in pipe.transforms]
    place = next((i for i, s in enumerate(stages) if s in ("reset", "statistics")), len(stages))
    added = timing if pipe.reset_mode else (*timing, AutoReset())
    return Pipe(pipe.env, (*pipe.transforms[:place], *added, *pipe.transforms[place:]))


def with_base_params(pipe: Pipe, params: object) -> Pipe:
    """Unlike `Env.with_params`, this keeps what `randomize` draws on top of them."""
    return pipe if params is None else Pipe(pipe.env._replace(params=params), pipe.transforms)
