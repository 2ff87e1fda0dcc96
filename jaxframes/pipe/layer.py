"""An env seen through one transform. A pipe is a nest of these."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax

from jaxframes.base import checks
from jaxframes.base.tracing import exit_with
from jaxframes.base.trees import PyTree, as_arrays, new_containers, zero_where
from jaxframes.core.env import Env
from jaxframes.core.lasting import Lasting
from jaxframes.core.statistics import Pooled, with_sample_axes
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import TimeStep, canonical
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.brief import Brief, ChoosesLevels
from jaxframes.pipe.effects import Effects
from jaxframes.pipe.on_observation import OnObservation
from jaxframes.pipe.per_agent import grouped_entries
from jaxframes.pipe.relay import needs_relay, step_with_relay
from jaxframes.pipe.report import Report
from jaxframes.pipe.state import report_in, unnest, with_report

INHERITED = ("agents", "groups", "reset_mode", "time_limit")
AnyTransform = Transform | StreamTransform
# Stands for an env: `(the kind of call, what that is given) -> (state, timestep)`.
Answer = Callable[[str, PyTree], tuple[PyTree, TimeStep]]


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
        return self.shapes_after(None)

    def shapes_after(self, own: PyTree) -> tuple[Pair, TimeStep]:
        """The same for a restart, after an episode that left the transform's state as `own[0]`."""

        def start(answer: tuple[PyTree, TimeStep], own: PyTree) -> tuple[Pair, TimeStep]:
            left = {self.depth + 1: own[0]} if own else {}
            layer = Layer(_StandIn(self.inner, lambda *_: answer, left), self.transform)
            ((inner, _), own), timestep = layer.init(jax.random.key(0))
            return (inner, own), timestep

        return jax.eval_shape(start, self.inner_shapes, own)

    @property
    def inner_shapes(self) -> tuple[PyTree, TimeStep]:
        return self.inner.start_shapes

    def stand_in(self, answer: Answer) -> "Layer":
        """Looks like the env beneath, but never runs it, so that the transform is traced alone."""
        return _StandIn(self.inner, answer, {})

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
        env = self.inner
        if isinstance(self.transform, ChoosesLevels):
            env = told(env, level=self.transform.level(state[1]))
        return env.backend_params(state[0])

    def with_params(self, params: PyTree) -> Self:
        return self.with_brief(self.brief._replace(params=params))

    @property
    def lasting_transform(self) -> Lasting:
        """The outermost one, where there is any."""
        return next(x.transform for x in layers_in(self) if isinstance(x.transform, Lasting))

    @property
    def brief(self) -> Brief:
        return self.inner.brief

    def with_brief(self, brief: Brief) -> Self:
        return self._replace(inner=self.inner.with_brief(brief))

    def following(self, state: Pair) -> Self:
        """A copy whose `init` starts the episode that follows `state`."""
        pairs = zip(layers_in(self), unnest(state, self.depth - 1)[1][::-1], strict=False)
        left = {layer.depth: own for layer, own in pairs if isinstance(layer.transform, Lasting)}
        report = report_in(state, self.depth)
        if not (left or report):
            return self
        return self.with_brief(self.brief._replace(left=left, report=report))

    def init(self, key: jax.Array) -> tuple[Pair, TimeStep]:
        brief = self.brief
        if brief.report and brief.report.counts_at(self.depth):
            count: Any = (report := brief.report.for_next_episode()).episodes
            # What earlier episodes left would depend on the policy and on the batch.
            brief = brief._replace(report=report, left=brief.left if count.key is None else {})
            key = count.key_for(0, key)
        state, timestep = self._start(key, brief)
        state = jax.tree.map(as_arrays, state)
        if brief.report and brief.report.env_state:  # A start's own steps do not replace it.
            report = report_in(state, self.depth)._replace(env_state=brief.report.env_state)
            state = with_report(state, self.depth, report)
        timestep = canonical(timestep)
        if self.depth > 1:
            timestep = timestep._replace(final_observation=timestep.observation)
        return state, timestep

    def step(self, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        relay: Any = self.brief.relay
        is_relayed = relay is not None and relay.depth == self.depth
        if is_relayed and relay.result:
            return relay.result
        if (report := report_in(state, self.depth)) and report.counts_at(self.depth):
            key = report.episodes.key_for(report.episodes.steps + 1, key)
        state, timestep = self._step(key, state, action, report)
        state, timestep = jax.tree.map(as_arrays, state), self._completed(canonical(timestep))
        if report:
            report, timestep = report_in(state, self.depth).after_step(self.depth, timestep)
            state = with_report(state, self.depth, report)
        if is_relayed:
            exit_with((state, timestep))
        return state, timestep

    def _completed(self, timestep: TimeStep) -> TimeStep:
        """Does for a transform what follows from its place in the pipe."""
        if self.depth > 1 and self.reset_mode != "same_step":
            timestep = timestep._replace(final_observation=timestep.observation)
        if self.inner.reset_mode == "next_step":
            timestep = timestep._replace(reward=zero_where(~timestep.valid, timestep.reward))
        return timestep

    def _start(self, key: jax.Array, brief: Brief) -> tuple[Pair, TimeStep]:
        env = self.inner if brief is self.brief else self.inner.with_brief(brief)
        if isinstance(self.transform, Lasting) and self.depth in brief.left:
            return self.transform.restart(env, key, brief.left[self.depth])
        return self.transform.init(env, key)

    def _step(
        self, key: jax.Array, state: Pair, action: PyTree, report: Report | None
    ) -> tuple[Pair, TimeStep]:
        if (report or self.inner.lasts) and needs_relay(self):
            return step_with_relay(self, key, state, action)
        return self.transform.step(self.inner, key, state, action)


class _StandIn(Layer):
    """Its calls are "step", "edit", "start", and "blind start" where it follows no state."""

    def __init__(self, inner: Env, answer: Answer, left: dict[int, PyTree]) -> None:
        super().__init__(inner, Transform())
        self.answer, self.left, self.lasts, self.follows = answer, left, False, False

    @property
    def brief(self) -> Brief:
        return self.inner.brief._replace(left=self.left)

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

    def with_brief(self, brief: Brief) -> Self:
        self.answer("edit", brief)
        return super().with_brief(brief)


def as_layer(env: Env) -> Layer:
    """For a type checker: in a pipe, every transform is handed a layer."""
    assert isinstance(env, Layer)
    return env


def told(env: Env, **changes: Any) -> Layer:
    """`env`, with these fields of its brief replaced."""
    return as_layer(env).with_brief(as_layer(env).brief._replace(**changes))


def layers_in(env: Env) -> Iterator[Layer]:
    """`env` and the layers beneath it, the outermost first."""
    while isinstance(env, Layer):
        yield env
        env = env.inner


def lasts(env: Env) -> bool:
    return isinstance(env, Layer) and env.lasts
