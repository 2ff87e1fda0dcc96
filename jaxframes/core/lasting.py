"""State that outlasts a reset."""

import abc
from typing import ClassVar

import jax

from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair, Stage


class Lasting(Module):
    """Mixed into a `Transform`, lets its state outlast a reset, as a curriculum's must.

    `restart` runs in place of `init` at every start but the first: in masked and lazy resets,
    `reset_where`, `Trial` and the exports. The transform stands before `AutoReset`, and cached
    resets refuse it.

    >>> class Episodes(jf.Lasting, jf.Transform):
    ...     def init(self, env, key):
    ...         return self.restart(env, key, 0)
    ...
    ...     def restart(self, env, key, count):
    ...         inner, timestep = env.init(key)
    ...         return (inner, count + 1), timestep
    >>> env = jf.from_gymnax("CartPole-v1").pipe(Episodes(), jf.TimeLimit(2), jf.AutoReset())
    >>> int(jf.rollout(env, None, key, 6)[0].state.transforms[0])
    4
    """

    stage: ClassVar[Stage]

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        # Here, so that it holds in either order of the bases.
        cls.stage = getattr(cls, "stage", None) or "timing"

    @abc.abstractmethod
    def restart(self, env: Env, key: jax.Array, own: PyTree) -> tuple[Pair, TimeStep]:
        """Starts the next episode. A reset may call it at every step, and keep few results.

        Args:
            env: The env beneath. Its `init` restarts its own layers in the same way.
            key: A random key.
            own: This transform's state, as the last episode left it.

        Returns:
            What `init` does, with the same shapes and dtypes.
        """
