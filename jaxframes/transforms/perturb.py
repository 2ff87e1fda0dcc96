"""Pushes, and other disturbances of the backend's state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, select
from jaxframes.core.env import Env
from jaxframes.core.specs import conform
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.warp import call_with_blanks


class Perturb(Transform):
    """Random pushes: disturbs the backend's state just before every n-th step of an episode.

    It counts the steps at its place in the pipe, and starts counting again with each episode.

    Args:
        fn: `fn(key, backend_state) -> backend_state`, for one env.
        every: The number of steps from one disturbance to the next, or an inclusive
            `(fewest, most)` to draw each interval from.

    Raises:
        ValueError: When the pipe is built, if `fn` changes the state's structure or shapes.

    >>> def push(key, cart):
    ...     return cart.replace(x_dot=cart.x_dot + jax.random.normal(key))
    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.Perturb(push, every=(20, 50)))
    """

    def __init__(
        self, fn: Callable[[jax.Array, PyTree], PyTree], every: int | tuple[int, int] = 1
    ) -> None:
        self.fn = checks.function("fn", fn)
        self.every = checks.count_or_range("every", every, low=1)

    def check(self, env: Env) -> None:
        state = env.backend_state(start_shapes(env)[0])
        jax.eval_shape(self._disturbed, jax.random.key(0), state)

    def _interval(self, key: jax.Array) -> jax.Array:
        if isinstance(self.every, int):
            return jnp.asarray(self.every, jnp.int32)
        return jax.random.randint(key, (), self.every[0], self.every[1] + 1, jnp.int32)

    def _disturbed(self, key: jax.Array, state: PyTree) -> PyTree:
        new = call_with_blanks("Perturb's fn", lambda state: self.fn(key, state), state)
        return conform("the state that fn returns", new, state)

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        key, interval_key = jax.random.split(key)
        inner, timestep = env.init(key)
        return (inner, self._interval(interval_key)), timestep

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        key, push_key, interval_key = jax.random.split(key, 3)
        inner, steps_left = state
        is_due, calm = steps_left <= 1, env.backend_state(inner)
        inner = env.with_backend_state(inner, select(is_due, self._disturbed(push_key, calm), calm))
        inner, timestep = env.step(key, inner, action)
        restarts = is_due | timestep.first
        return (inner, jnp.where(restarts, self._interval(interval_key), steps_left - 1)), timestep
