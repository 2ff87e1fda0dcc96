"""An env seen through one transform. A pipe is a nest of these."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax

from jaxframes.base import checks
from jaxframes.base.keys import EnvKey
from jaxframes.base.trees import PyTree, as_arrays, new_containers, zero_where
from jaxframes.core.env import Env
from jaxframes.core.lasting import Lasting
from jaxframes.core.statistics import Pooled, with_sample_axes
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import TimeStep, as_start, canonical
from jaxframes.core.transform import Pair, Transform
from jaxframes.internals.partial_runs import exit_with
from jaxframes.pipe.effects import Effects
from jaxframes.pipe.on_observation import OnObservation
from jaxframes.pipe.per_agent import grouped_entries
from jaxframes.pipe.relay import needs_relay, step_with_relay
from jaxframes.pipe.report import Report
from jaxframes.pipe.setup import ChoosesLevels, Setup
from jaxframes.pipe.state import report_in, unnest, with_report

INHERITED = ("agents", "groups", "reset_mode", "time_limit")
AnyTransform = Transform | StreamTransform
# Stands for an env: `(the kind of call, what that is given) -> (state, timestep)`.
Answer = Callable[[str, PyTree], tuple[PyTree, TimeStep]]


class Brief(NamedTuple):
    """What goes down the layers beside the key and the action."""

    setup: Setup = Setup()
    # By its layer's depth, each `Lasting` transform's state after the last episode.
    previous_states: Mapping[int, PyTree] = {}
    report: Report | None = None  # What a start goes on reporting from.
    # By depth, the result that a layer's step must repeat, or None to stop after it.
    relay: Mapping[int, tuple[Pair, TimeStep] | None] = {}
    key_origin: EnvKey | None = None  # In a batch, where this env's key came from.


class Layer(Env[Pair]):
    """What a transform is handed as `env`. It takes Python scalars and integer rewards too.

    Attributes:
        depth: How many layers the bare env is beneath.
        grouped_entries: The observation's entries that have a leading agent axis.
        lasts: Whether it or a layer beneath is `Lasting`.
    """

    def __init__(self, inner: Env, transform: AnyTransform) -> None:
        if isinstance(transform, StreamTransform):
            transform = OnObservation(transform)
        elif isinstance(transform, Pooled) and inner.groups:
            transform = with_sample_axes(transform, grouped_entries(inner))
        self.inner: Any = inner
        self.transform = transform
        self.depth: int = inner.depth + 1 if isinstance(inner, Layer) else 1
        lasts_beneath = isinstance(inner, Layer) and inner.lasts
        self.lasts: bool = isinstance(transform, Lasting) or lasts_beneath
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
        # Not `new_containers`, which sorts a dict's entries.
        return copy.deepcopy(spec, {id(leaf): leaf for leaf in jax.tree.leaves(spec)})

    @functools.cached_property
    def start_shapes(self) -> tuple[Pair, TimeStep]:
        """The shapes of what `init` returns, found without tracing the layers beneath again."""

        def start(answer: tuple[PyTree, TimeStep]) -> tuple[Pair, TimeStep]:
            layer = Layer(self.stand_in(lambda *_: answer), self.transform)
            ((inner, _), own), timestep = layer.init(jax.random.key(0))
            return (inner, own), timestep

        return jax.eval_shape(start, self.inner_shapes)

    @property
    def inner_shapes(self) -> tuple[PyTree, TimeStep]:
        return self.inner.start_shapes

    def stand_in(self, answer: Answer) -> "Layer":
        """Looks like the env beneath, but never runs it, so that the transform is traced alone."""
        return _StandIn(self.inner, answer)

    @property
    def backend(self) -> Any:
        return self.inner.backend

    @property
    def params(self) -> PyTree:
        return new_containers(self.inner.params)

    def backend_state(self, state: Pair) -> PyTree:
        return self.inner.backend_state(state[0])

    def with_backend_state(self, state: Pair, backend_state: PyTree) -> Pair:
        return self.inner.with_backend_state(state[0], backend_state), state[1]

    def backend_params(self, state: Pair) -> PyTree:
        env = self.inner
        if isinstance(self.transform, ChoosesLevels):
            env = with_setup(env, level=self.transform.level(state[1]))
        return env.backend_params(state[0])

    def with_params(self, params: PyTree) -> "Layer":
        return with_setup(self, params=params)

    @property
    def lasting_transform(self) -> Lasting:
        """The outermost `Lasting` transform in this layer or beneath it. There must be one."""
        return next(x.transform for x in layers_in(self) if isinstance(x.transform, Lasting))

    @functools.cached_property
    def brief(self) -> Brief:
        return self.inner.brief

    def with_brief(self, **changes: Any) -> Self:
        return self._replace(inner=self.inner.with_brief(**changes)) if changes else self

    def lasting_states(self, state: Pair) -> dict[int, PyTree]:
        """By its layer's depth, the part of `state` that each `Lasting` transform owns."""
        pairs = zip(layers_in(self), unnest(state, self.depth - 1)[1][::-1], strict=False)
        return {layer.depth: own for layer, own in pairs if isinstance(layer.transform, Lasting)}

    def following(self, state: Pair) -> Self:
        """A copy whose `init` starts the episode that follows `state`."""
        previous, report = self.lasting_states(state), report_in(state, self.depth)
        if not (previous or report):
            return self
        return self.with_brief(previous_states=previous, report=report)

    def init(self, key: jax.Array) -> tuple[Pair, TimeStep]:
        previous, report = self.brief.previous_states, self.brief.report
        if isinstance(self.transform, Lasting) and self.depth in previous:
            own = new_containers(previous[self.depth])
            state, timestep = self.transform.restart(self.inner, key, own)
        else:
            state, timestep = self.transform.init(self.inner, key)
        state = jax.tree.map(as_arrays, state)
        if report and report.env_state:  # A start's own steps do not replace it.
            report = report_in(state, self.depth)._replace(env_state=report.env_state)
            state = with_report(state, self.depth, report)
        return state, as_start(timestep)

    def step(self, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        if repeated := self.brief.relay.get(self.depth):
            return new_containers(repeated)
        if (report_in(state, self.depth) or self.inner.lasts) and needs_relay(self):
            state, timestep = step_with_relay(self, key, state, action)
        else:
            state, timestep = self.transform.step(self.inner, key, *new_containers((state, action)))
        if self.reset_mode != "same_step":
            timestep = timestep._replace(final_observation=timestep.observation)
        return self._completed(state, timestep)

    def _completed(self, state: Pair, timestep: TimeStep) -> tuple[Pair, TimeStep]:
        """Makes arrays of what a step gave, and shows it to the report and the relay."""
        state, timestep = jax.tree.map(as_arrays, state), canonical(timestep)
        if self.inner.reset_mode == "next_step":
            timestep = timestep._replace(reward=zero_where(~timestep.valid, timestep.reward))
        if report := report_in(state, self.depth):
            report, timestep = report.after_step(self, state, timestep)
            state = with_report(state, self.depth, report)
        if self.depth in self.brief.relay:
            exit_with((state, timestep))
        return state, timestep


class _StandIn(Layer):
    """An env whose calls go to `answer`, as "step", "edit", "start" or "blind start".

    A blind start is one that follows no state.
    """

    def __init__(self, inner: Env, answer: Answer) -> None:
        super().__init__(inner, Transform())
        self.answer, self.lasts, self.follows = answer, False, False

    @functools.cached_property
    def brief(self) -> Brief:
        """It adds a level, so a state that was left at some depth would reach the wrong layer."""
        return self.inner.brief._replace(previous_states={})

    def init(self, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, timestep = self.answer("start" if self.follows else "blind start", ())
        return (inner, None), timestep

    def step(self, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        inner, timestep = self.answer("step", {"state": state[0], "action": action})
        return (inner, None), timestep

    def following(self, state: Pair) -> Self:
        return self._replace(follows=True)

    def with_backend_state(self, state: Pair, backend_state: PyTree) -> Pair:
        self.answer("edit", backend_state)
        return super().with_backend_state(state, backend_state)

    def with_brief(self, **changes: Any) -> Self:
        self.answer("edit", changes)
        return super().with_brief(**changes)


def as_layer(env: Env) -> Layer:
    """For a type checker: in a pipe, every transform is handed a layer."""
    assert isinstance(env, Layer)
    return env


def with_setup(env: Env, **changes: Any) -> Layer:
    """A copy of the layer `env`, whose bare env runs with these fields of its `Setup` replaced."""
    return as_layer(env).with_brief(setup=as_layer(env).brief.setup._replace(**changes))


def layers_in(env: Env) -> Iterator[Layer]:
    """`env` and the layers beneath it, the outermost first."""
    while isinstance(env, Layer):
        yield env
        env = env.inner
