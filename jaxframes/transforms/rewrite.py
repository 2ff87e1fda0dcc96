"""Changes a timestep with knowledge of the backend's state."""

from collections.abc import Callable

import jax

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_arrays, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.specs import declared_or_inferred, neutral, unbounded_like
from jaxframes.core.timestep import PLAYER, TimeStep, canonical, num_players
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.turns import has_turns
from jaxframes.pipe.warp import call_with_blanks


class Rewrite(Transform):
    """Rewrites each timestep: for reward shaping, extra terminations and rendered pixels.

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
        given = timestep, env.backend_state(state), action
        new = call_with_blanks("Rewrite's fn", lambda given: self.fn(*given), given)
        if not isinstance(new, TimeStep):
            raise TypeError(
                f"fn={self.fn!r} returned a {type(new).__name__}. Return timestep._replace(...)."
            )
        # The reward takes the type that it has at a start, or no loop could carry the timestep.
        reward = jax.tree.map(lambda leaf: leaf.astype(float), as_arrays(new.reward))
        return new._replace(reward=reward)

    def observation_spec(self, env: Env) -> PyTree:
        specs, inferred = dict(jax.tree.leaves_with_path(env.observation_spec)), []

        def probe(state: PyTree, old: TimeStep) -> None:
            # An array that comes back untouched keeps its bounds.
            known = {id(x): specs.get(at) for at, x in jax.tree.leaves_with_path(old.observation)}
            new = as_arrays(self._rewritten(env, state, old, neutral(env.action_spec)).observation)
            inferred.append(jax.tree.map(lambda x: known.get(id(x)) or unbounded_like(x), new))

        jax.eval_shape(probe, *start_shapes(env))
        return declared_or_inferred("spec", self.spec, inferred[0])

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, timestep = env.init(key)
        new = self._rewritten(env, inner, timestep, neutral(env.action_spec))
        new = canonical(new)
        names_player = num_players(new) or (PLAYER in new.info and has_turns(env))
        kept = {PLAYER: new.info[PLAYER]} if names_player else {}
        return (inner, None), new._replace(info=zeros_like(new.info) | kept)

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        inner, timestep = env.step(key, state[0], action)
        return (inner, None), self._rewritten(env, inner, timestep, action)
