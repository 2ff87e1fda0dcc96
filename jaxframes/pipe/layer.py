"""An env seen through one transform. A pipe is a nest of these."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax

from jaxframes.base import checks
from jaxframes.base.keys import EnvKey
from jaxframes.base.trees import PyTree, as_arrays, new_containers
from jaxframes.core.env import Env
from jaxframes.core.lasting import Lasting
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
        lasts: Whether it or a layer beneath is `Lasting`.
        key_origin: In a batch, where the key of this env's present call came from.
    """

    leaf_fields = ("_left",)
    # Set by `after`: what the last episode left, in a list that a watched `step` writes into.
    _left: list[Pair] | None = None
    _watches = False

    def __init__(
        self, inner: Env, transform: AnyTransform, key_origin: EnvKey | None = None
    ) -> None:
        if isinstance(transform, StreamTransform):
            transform = OnObservation(transform)
        elif isinstance(transform, Pooled) and inner.groups:
            transform = with_sample_axes(transform, grouped_entries(inner))
        self.inner, self.transform = inner, transform
        self.depth: int = inner.depth + 1 if isinstance(inner, Layer) else 1
        self.key_origin: EnvKey | None = (
            inner.key_origin if isinstance(inner, Layer) else key_origin
        )
        self.lasts: bool = isinstance(transform, Lasting) or lasts(inner)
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
        env: Env = self
        layers = []
        while isinstance(env, Layer):
            layers.append((env.transform, state[1]))
            env, state = env.inner, state[0]
        return on_chosen_params(env, layers).backend_params(state)

    def with_params(self, params: PyTree) -> Self:
        transform = self.transform._for_params()  # noqa: SLF001 (no name for users to rely on)
        return self._replace(inner=self.inner.with_params(params), transform=transform)

    def init(self, key: jax.Array) -> tuple[Pair, TimeStep]:
        env, own = self.inner, None
        if self._left:
            env, own = after(env, self._left[0][0]), self._left[0][1]
        if self._left and isinstance(self.transform, Lasting):
            state, timestep = self.transform.restart(env, key, own)
        else:
            state, timestep = self.transform.init(env, key)
        return jax.tree.map(as_arrays, state), canonical(timestep)

    def step(self, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        env = self.inner
        if self.transform._is_watched and lasts(env):  # noqa: SLF001 (no name for users)
            env = after(env, state[0])._replace(_watches=True)
        state, timestep = self.transform.step(env, key, state, action)
        state = jax.tree.map(as_arrays, state)
        if self._left and self._watches:
            self._left[0] = _what_lasts(self, state)
        return state, canonical(timestep)


class _StandIn(Layer):
    def __init__(self, inner: Env, answer: Answer) -> None:
        super().__init__(inner, Transform())
        self.answer, self.lasts = answer, False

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


def lasts(env: Env) -> bool:
    return isinstance(env, Layer) and env.lasts


def _what_lasts(env: Env, state: PyTree) -> Any:
    """`state`, with None for all that a restart forgets, which a lazy reset need not gather."""
    if not (isinstance(env, Layer) and env.lasts):
        return None
    own = state[1] if isinstance(env.transform, Lasting) else None
    return _what_lasts(env.inner, state[0]), own


def after(env: Env, state: PyTree) -> Env:
    """`env`, whose `init` starts the episode that follows `state`."""
    return env._replace(_left=[_what_lasts(env, state)], _watches=False) if lasts(env) else env


def afresh(env: Env) -> Env:
    """The inverse of `after`."""
    return env._replace(_left=None) if lasts(env) else env


def edit_base(env: Env, edit: Callable[[Layer], Layer]) -> Layer:
    """`env`, with `edit` applied to the layer that holds the bare env."""
    assert isinstance(env, Layer)
    if isinstance(env, _StandIn):
        env.answer("edit", ())
    return env._replace(inner=edit_base(env.inner, edit)) if env.depth > 1 else edit(env)


def on_chosen_params(bare: Env, layers: Iterable[tuple[AnyTransform, PyTree]]) -> Env:
    """The bare env as it runs beneath these transforms, each with its own state."""
    for transform, own in layers:
        if isinstance(transform, Transform):
            bare = transform._on_params(bare, own)  # noqa: SLF001 (no name for users to rely on)
    return bare


def layers_of(
    env: Env, transforms: Sequence[AnyTransform], key_origin: EnvKey | None = None
) -> list[Layer]:
    """One env after each transform, the bare env first."""
    return list(
        itertools.accumulate(transforms, Layer, initial=Layer(env, Transform(), key_origin))
    )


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
