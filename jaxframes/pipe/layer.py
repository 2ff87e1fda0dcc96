"""An env seen through one transform. A pipe is a nest of these."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, as_arrays, new_containers
from jaxframes.core.env import Env
from jaxframes.core.statistics import Pooled, with_sample_axes
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import TimeStep, canonical
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.effects import Effects
from jaxframes.pipe.on_observation import OnObservation
from jaxframes.pipe.per_agent import grouped_entries

INHERITED = ("agents", "groups", "reset_mode", "time_limit")
AnyTransform = Transform | StreamTransform
# Stands for an env: `("start", "step" or "edit", what that is given) -> (state, timestep)`.
Answer = Callable[[str, PyTree], tuple[PyTree, TimeStep]]


class Layer(Env[Pair]):
    """What a transform is handed as `env`. It takes Python scalars and integer rewards too.

    Attributes:
        depth: How many layers the bare env is beneath.
        grouped_entries: The observation's entries that have a leading agent axis.
    """

    def __init__(self, inner: Env, transform: AnyTransform) -> None:
        if isinstance(transform, StreamTransform):
            transform = OnObservation(transform)
        elif isinstance(transform, Pooled) and inner.groups:
            transform = with_sample_axes(transform, grouped_entries(inner))
        self.inner, self.transform = inner, transform
        self.depth: int = inner.depth + 1 if isinstance(inner, Layer) else 1
        changed, known = transform.attributes(inner), [*INHERITED, "draws_each_episode"]
        if unknown := sorted(set(changed) - {*known, "grouped_entries"}):
            raise ValueError(
                f"{type(transform).__name__}.attributes names {unknown}, which a transform cannot "
                f"change. Choose from {known}."
            )
        vars(self).update({name: getattr(inner, name) for name in INHERITED} | changed)
        if "grouped_entries" not in changed:
            self.grouped_entries = grouped_entries(inner) | frozenset(self.groups or ())

    @functools.cached_property
    def effects(self) -> Effects:
        return Effects(self)

    @functools.cached_property
    def draws_each_episode(self) -> bool:  # type: ignore[override]
        return self.inner.draws_each_episode or self.effects.draws_at_start

    @property
    def stream(self) -> StreamTransform | None:
        """The stream that it runs on observations, if it was made of one."""
        transform = self.transform
        return transform.stream(self.inner) if isinstance(transform, OnObservation) else None

    @property
    def observation_spec(self) -> PyTree:
        return self._spec("observation", self.transform.observation_spec)

    @property
    def action_spec(self) -> PyTree:
        return self._spec("action", self.transform.action_spec)

    def _spec(self, name: str, make: Callable[[Env], PyTree]) -> PyTree:
        """Cached, or each layer would work out the specs of all those beneath it again."""
        specs = vars(self).setdefault("_specs", {})
        spec = specs[name] if name in specs else make(self.inner)
        # A traced bound must not outlive its trace.
        if not checks.is_traced([getattr(x, "__dict__", x) for x in jax.tree.leaves(spec)]):
            specs[name] = spec
        return new_containers(spec)

    @functools.cached_property
    def start_shapes(self) -> tuple[Pair, TimeStep]:
        """The shapes of what `init` returns, found without tracing the layers beneath again."""
        if not isinstance(self.inner, Layer):
            return jax.eval_shape(lambda: self.init(jax.random.key(0)))

        def start(answer: tuple[PyTree, TimeStep]) -> tuple[Pair, TimeStep]:
            layer = Layer(self.stand_in(lambda *_: answer), self.transform)
            ((inner, _), own), timestep = layer.init(jax.random.key(0))
            return (inner, own), timestep

        return jax.eval_shape(start, self.inner_shapes)

    @property
    def inner_shapes(self) -> tuple[PyTree, TimeStep]:
        return start_shapes(self.inner)

    def stand_in(self, answer: Answer) -> "Layer":
        """Looks like the env beneath, but never runs it, so that the transform is traced alone."""
        return _StandIn(self.inner, answer)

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

    def init(self, key: jax.Array) -> tuple[Pair, TimeStep]:
        state, timestep = self.transform.init(self.inner, key)
        return jax.tree.map(as_arrays, state), canonical(timestep)

    def step(self, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        state, timestep = self.transform.step(self.inner, key, state, action)
        return jax.tree.map(as_arrays, state), canonical(timestep)


class _StandIn(Layer):
    def __init__(self, inner: Env, answer: Answer) -> None:
        super().__init__(inner, Transform())
        self.answer = answer

    def init(self, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, timestep = self.answer("start", ())
        return (inner, None), timestep

    def step(self, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        inner, timestep = self.answer("step", {"state": state[0], "action": action})
        return (inner, None), timestep

    def with_backend_state(self, state: Pair, backend_state: PyTree) -> Pair:
        self.answer("edit", backend_state)
        return super().with_backend_state(state, backend_state)

    def with_params(self, params: PyTree) -> Self:
        self.answer("edit", params)
        return super().with_params(params)


def layers_of(env: Env, transforms: Sequence[AnyTransform]) -> list[Layer]:
    """One env after each transform, the bare env first."""
    return list(itertools.accumulate(transforms, Layer, initial=Layer(env, Transform())))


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
