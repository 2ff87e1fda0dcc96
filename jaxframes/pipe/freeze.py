"""Takes running statistics out of a state, and fixes a pipe or a transform to them."""

from typing import TypeVar

from jaxframes.base.trees import PyTree, new_buffers, nodes
from jaxframes.core.env import Env
from jaxframes.core.statistics import Shared, refuse_own_statistics, with_statistics
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.state import PipeState

Freezable = TypeVar("Freezable")


def get_statistics(state: PyTree) -> tuple[PyTree, ...]:
    """Takes the running statistics out of a state.

    Args:
        state: A pipe's or a stream's state, or a rollout's carry.

    Returns:
        One entry for each normalizer, in the pipe's order. Each is shaped like the observation or
        reward that it is of. For the built-in normalizers it holds a `Statistics` for each array.
    """
    pipes = nodes(state, PipeState)
    return pipes[0].statistics if pipes else tuple(one.value for one in nodes(state, Shared))


def freeze(env: Freezable, statistics: PyTree) -> Freezable:
    """The same pipe or transform, applying `statistics` from `init` on and never updating them.

    They have no env axis, so they suit any batch size, `offline`, and a robot's own loop.

    Args:
        env: A pipe or a transform.
        statistics: What `get_statistics` gave. For a lone normalizer, its entry will do. A
            built-in one also takes `(mean, variance)`, or a dict of those two. Another library's
            dict or object, with a `mean` and a `var` or a `std`, gives that library's values. The
            normalizer must then state its `clip`.

    Raises:
        ValueError: If the statistics do not fit its normalizers.

    >>> pipe = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.Normalize())
    >>> state, _ = pipe.vectorize(8).init(key)
    >>> evaluation = jf.freeze(pipe, jf.get_statistics(state))
    >>> on_robot = jf.freeze(jf.Normalize(), jf.get_statistics(state))
    """
    refuse_own_statistics(getattr(env, "transforms", [env]), "freeze cannot stop them")
    # Copied, so that donating the state that they came from does not delete them.
    frozen = with_statistics(env, new_buffers(statistics))
    if isinstance(frozen, Env):
        start_shapes(frozen.pipe().layers[-1])  # So that statistics of another shape fail now.
    return frozen
