"""Pipes out, as Gymnasium vector envs."""

from typing import TYPE_CHECKING

from jaxframes.core.env import Env, as_pipe
from jaxframes.export.exportable import require_one_agent
from jaxframes.transforms.added_reset import with_reset

if TYPE_CHECKING:
    from jaxframes.export.vector_env import PipeVectorEnv


def to_gymnasium(env: Env) -> "PipeVectorEnv":
    """A vectorized pipe as a `gymnasium.vector.VectorEnv` of NumPy arrays.

    It keeps the pipe's reset mode. A pipe with no `AutoReset` gets next-step resets, which
    Gymnasium's own vector wrappers expect. A mask is in `info["action_mask"]`, and the pipe's
    state is the attribute `state`.

    Args:
        env: A vectorized pipe.

    >>> env = jf.to_gymnasium(jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2)).vectorize(4))
    >>> observation, info = env.reset(seed=0)
    >>> env.step(env.action_space.sample())[0].shape
    (4, 2, 4)
    """
    from jaxframes.export.vector_env import PipeVectorEnv  # Importing Gymnasium takes a while.

    require_one_agent(pipe := as_pipe(env))
    if env.num_envs is None:
        raise ValueError("env is a single env. Pass env.vectorize(num_envs), even for one.")
    return PipeVectorEnv(with_reset(pipe, "next_step"))
