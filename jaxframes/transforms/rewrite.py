"""Changes a timestep with knowledge of the backend's state."""

from collections.abc import Callable
from typing import Any

import jax

from jaxframes.core import checks
from jaxframes.core.env import Env
from jaxframes.core.specs import declared_or_inferred, neutral, unbounded_like
from jaxframes.core.timestep import TimeStep, tidy
from jaxframes.core.transform import Transform, backend_state
from jaxframes.core.trees import PyTree


class Rewrite(Transform):
    """Rewrites each timestep: for shaped rewards, extra endings and rendered pixels.

    It stands before `AutoReset`, so it sees the state in which an episode ended. At a start it
    is called with a neutral action, and only its observation and action mask are kept.

    Args:
        fn: `fn(timestep, env_state, action) -> timestep`, for one env. `env_state` is the
            backend's, after the step. `final_observation` is set for you.
        spec: The spec of a new observation, if its bounds matter.

    >>> def stay_near(timestep, state, action):
    ...     return timestep._replace(terminated=timestep.terminated | (abs(state.x) > 1))
    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.Rewrite(stay_near), jf.AutoReset())
    """

    stage = "timing"

    def __init__(
        self, fn: Callable[[TimeStep, PyTree, PyTree], TimeStep], *, spec: PyTree = None
    ) -> None:
        self.fn, self.spec = checks.function("fn", fn), spec

    def _rewritten(self, env: Env, state: PyTree, timestep: TimeStep, action: PyTree) -> TimeStep:
        # A copy of info, which a user's function may well write into.
        new = self.fn(
            timestep._replace(info=dict(timestep.info)), backend_state(env, state), action
        )
        if not isinstance(new, TimeStep):
            raise TypeError(
                f"fn={self.fn!r} returned a {type(new).__name__}. Return timestep._replace(...)."
            )
        return new._replace(final_observation=new.observation)

    def observation_spec(self, env: Env) -> PyTree:
        inner, untouched = env.observation_spec, []

        def probe() -> PyTree:
            state, old = env.init(jax.random.key(0))
            new = self._rewritten(env, state, old, neutral(env.action_spec))
            untouched.append(new.observation is old.observation)
            return tidy(new).observation

        inferred = unbounded_like(jax.eval_shape(probe))
        return declared_or_inferred("spec", self.spec, inner if untouched[0] else inferred)

    def init(self, env: Env, key: jax.Array) -> tuple[Any, TimeStep]:
        inner, timestep = env.init(key)
        new = self._rewritten(env, inner, timestep, neutral(env.action_spec))
        return (inner, None), TimeStep.start(
            new.observation, reward=new.reward, action_mask=new.action_mask, info=new.info
        )

    def step(self, env: Env, key: jax.Array, state: Any, action: PyTree) -> tuple[Any, TimeStep]:
        inner, timestep = env.step(key, state[0], action)
        return (inner, None), self._rewritten(env, inner, timestep, action)
