"""An env seen through one transform. A pipe is a nest of these."""

import functools
from collections.abc import Callable
from typing import Any, Self

import chex
import jax

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_arrays, new_containers
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, canonical
from jaxframes.core.transform import Pair, Transform

INHERITED = ("agents", "groups", "reset_mode", "time_limit", "draws_each_episode")


class Layer(Env):
    """What a transform is handed as `env`. It takes Python scalars and integer rewards too.

    Attributes:
        grouped_entries: The observation's entries that have a leading agent axis.
    """

    def __init__(self, inner: Env, transform: Transform) -> None:
        self.inner, self.transform = inner, transform
        changed = transform.attributes(inner)
        if unknown := sorted(set(changed) - {*INHERITED, "grouped_entries"}):
            raise ValueError(
                f"{type(transform).__name__}.attributes names {unknown}, which a transform cannot "
                f"change. Choose from {list(INHERITED)}."
            )
        vars(self).update({name: getattr(inner, name) for name in INHERITED} | changed)
        if "grouped_entries" not in changed:
            self.grouped_entries = grouped_entries(inner) | frozenset(self.groups or ())

    @property
    def observation_spec(self) -> PyTree:
        return self._spec("observation", self.transform.observation_spec)

    @property
    def action_spec(self) -> PyTree:
        return self._spec("action", self.transform.action_spec)

    def _spec(self, name: str, make: Callable[[Env], PyTree]) -> PyTree:
        """Cached, or each layer would work out the specs of all those beneath it again."""
        spec = self._specs[name] if name in self._specs else make(self.inner)
        # A traced bound must not outlive its trace.
        if not checks.is_traced([getattr(x, "__dict__", x) for x in jax.tree.leaves(spec)]):
            self._specs[name] = spec
        return new_containers(spec)

    @functools.cached_property
    def _specs(self) -> dict[str, PyTree]:
        return {}

    @functools.cached_property
    def start_shapes(self) -> tuple[PyTree, TimeStep]:
        """The shapes of what `init` returns, found without tracing the layers beneath again."""
        if not isinstance(self.inner, Layer):
            return jax.eval_shape(lambda: self.init(jax.random.key(0)))

        def start(state: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
            layer = Layer(stand_in(self.inner, state, timestep), self.transform)
            ((inner, _), own), timestep = layer.init(jax.random.key(0))
            return (inner, own), timestep

        return jax.eval_shape(start, *self.inner.start_shapes)

    @property
    def backend(self) -> Any:
        return self.inner.backend

    @property
    def params(self) -> PyTree:
        return self.inner.params

    def backend_state(self, state: Pair) -> PyTree:
        return self.inner.backend_state(state[0])

    def with_backend_state(self, state: Pair, backend_state: PyTree) -> Pair:
        return self.inner.with_backend_state(state[0], backend_state), state[1]

    def backend_params(self, state: Pair) -> PyTree:
        return self.inner.backend_params(state[0])

    def with_params(self, params: PyTree) -> Self:
        return self._replace(inner=self.inner.with_params(params))

    def init(self, key: chex.PRNGKey) -> tuple[Pair, TimeStep]:
        state, timestep = self.transform.init(self.inner, key)
        return jax.tree.map(as_arrays, state), canonical(timestep)

    def step(self, key: chex.PRNGKey, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        state, timestep = self.transform.step(self.inner, key, state, action)
        return jax.tree.map(as_arrays, state), canonical(timestep)


def grouped_entries(env: Env) -> frozenset[Any]:
    return env.grouped_entries if isinstance(env, Layer) else frozenset(env.groups or ())


def start_shapes(env: Env) -> tuple[PyTree, TimeStep]:
    """The shapes of what `env.init` returns."""
    if isinstance(env, Layer):
        return env.start_shapes
    (state, _), timestep = Layer(env, Transform()).start_shapes
    return state, timestep


def innermost(env: Env, state: PyTree) -> tuple[Env, PyTree]:
    """The env beneath all layers, and its state: what a pipe's state holds as `env`."""
    while isinstance(env, Layer):
        env, state = env.inner, state[0]
    return env, state


class _Answer(Transform):
    leaf_fields = ("result",)

    def __init__(self, result: tuple[Pair, TimeStep], on_step: Callable[..., Any]) -> None:
        self.result, self.on_step = result, on_step

    def init(self, env: Env, key: chex.PRNGKey) -> tuple[Pair, TimeStep]:
        return self.result

    def step(
        self, env: Env, key: chex.PRNGKey, state: Pair, action: PyTree
    ) -> tuple[Pair, TimeStep]:
        self.on_step(state, action)
        return self.result


def stand_in(
    env: Env, state: PyTree, timestep: TimeStep, on_step: Callable[..., Any] = lambda *_: None
) -> Layer:
    """Looks like `env`, but `init` and `step` only return `((state, None), timestep)`.

    It lets one transform be traced alone. `on_step` is called with each step's state and action.
    """
    return Layer(env, _Answer(((state, None), timestep), on_step))
