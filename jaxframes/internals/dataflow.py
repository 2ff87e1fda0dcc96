"""Follows values through a traced function: what each result is a copy of, and what it reads."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax

from jaxframes.internals import jaxprs
from jaxframes.internals.jaxprs import CALLS, INDICES, UNCHANGED, Equation, Jaxpr
from jaxframes.internals.paths import Path, by_path, within
from jaxframes.internals.primitives import primitive

UNKNOWN: Path = ("given", "unknown")  # What comes from a `jax.Ref` or the host may be anything.
RAW_KEY: Path = ("given", "raw key")
# By one input, these choose among the others or blank them.
GATES = INDICES | {"cond": slice(0, 1)} | dict.fromkeys(("mul", "and", "dot_general"), slice(2))


class Flow(NamedTuple):
    """The sources that a value may be an exact copy of, and all those that it depends on."""

    copies: frozenset[Path | None] = frozenset([None])  # None stands for anything else.
    reads: frozenset[Path] = frozenset()


def _source(place: Path) -> Flow:
    return Flow(frozenset([place]), frozenset([place]))


def _either(*flows: Flow) -> Flow:
    return Flow(*(frozenset().union(*parts) for parts in zip(*flows, strict=True)))


def _computed(flows: Iterable[Flow]) -> Flow:
    return Flow(reads=_either(Flow(), *flows).reads)


def _chosen(which: Flow, options: Iterable[Flow]) -> Flow:
    return _either(Flow(frozenset(), which.reads), *options)


def _opaque_batching_rule(inputs: Any, _: Any, **params: Any) -> tuple[Any, list[None]]:
    return _opaque(*inputs, **params | {"times": math.inf}), [None] * len(params["results"])


_opaque = primitive(
    "opaque", lambda *_, results, **__: ([x for _, x in results], set()), _opaque_batching_rule
)


def opaque(name: str, inputs: Any, like: Any, kind: str | None = None) -> Any:
    """A call that a `Dataflow` counts by its name and its kind. Its result is shaped `like`."""
    given = by_path(jax.lax.stop_gradient(inputs), name)
    results = tuple(
        (place, jax.core.ShapedArray(x.shape, x.dtype)) for place, x in by_path(like, name).items()
    )
    leaves = _opaque(
        *given.values(), name=name, kind=kind or name, places=tuple(given), results=results, times=1
    )
    return jax.tree.structure(like).unflatten(leaves)


class Dataflow:
    """The trace of `fn(given)`. A place is a path into a pytree, such as `("given", "key")`.

    Attributes:
        sources: The places of the argument, under "given", and of each opaque call's results.
        flows: By place, the flow of each result, and of each opaque call's inputs under its name.
        calls: How often each opaque call runs. It is infinite where that is not fixed.
        outermost: The opaque calls that stand outside every loop, branch and `jit`.
        shapes: Those of the results.
    """

    def __init__(self, fn: Callable[[Any], Any], given: Any) -> None:
        self.jaxpr, self.shapes = jax.make_jaxpr(fn, return_shape=True)(given)
        self._inputs, self._results = list(by_path(given, "given")), list(by_path(self.shapes))
        self.outermost = {x.params.get("kind") for x in self.jaxpr.eqns}
        self.analyze(())

    def analyze(self, controls: Sequence[frozenset[Path]]) -> None:
        self.sources, self._controls = set(self._inputs), controls
        self.flows: dict[Path, Flow] = {}
        outputs, self.calls = self._follow(self.jaxpr, list(map(_source, self._inputs)))
        self.flows |= zip(self._results, outputs, strict=True)

    def cut_by(self, controls: Sequence[frozenset[Path]]) -> Self:
        """A copy in which a value that is chosen by all of one set of sources reads only those."""
        cut = copy.copy(self)
        cut.analyze(controls)
        return cut

    def at(self, *start: str | int) -> dict[Path, Flow]:
        """The flows within a place, by the rest of their paths."""
        return {at[len(start) :]: flow for at, flow in self.flows.items() if within(at, start)}

    def reads(self, *start: str | int) -> frozenset[Path]:
        reads = _computed(self.at(*start).values()).reads
        return reads | self.sources if UNKNOWN in reads else reads

    def copies(self, place: Path, *origins: Path) -> bool:
        """Whether `place` has just the first origin's arrays, each taken from one of `origins`."""
        flows, depth = self.at(*place), len(origins[0])
        return flows.keys() == {
            at[depth:] for at in self.sources if within(at, origins[0])
        } and all(
            flow.copies <= {origin + rest for origin in origins} for rest, flow in flows.items()
        )

    def _follow(self, jaxpr: Jaxpr, inputs: Iterable[Flow]) -> tuple[list[Flow], Counter[str]]:
        calls = Counter[str]()

        def rule(equation: Equation, flows: list[Flow]) -> list[Flow]:
            outputs, more = self._equation(equation, flows)
            calls.update(more)
            return outputs

        return jaxprs.walk(jaxpr, inputs, rule, lambda _: Flow()), +calls

    def _equation(self, equation: Equation, inputs: list[Flow]) -> tuple[list[Flow], Counter[str]]:
        name, params, size = equation.primitive.name, equation.params, len(equation.outvars)
        if name == "opaque":
            for place, flow in zip(params["places"], inputs, strict=True):
                self.flows[place] = _either(flow, self.flows.get(place, flow))
            self.sources.update(places := [place for place, _ in params["results"]])
            return list(map(_source, places)), Counter(
                dict.fromkeys((params["name"], params["kind"]), params["times"])
            )
        choosers = _computed(inputs[GATES[name]] if name in GATES else ()).reads
        cuts = [x for x in self._controls if x <= choosers]
        if cuts and name != "cond":
            return [Flow(reads=frozenset().union(*cuts))] * size, Counter()
        if name in UNCHANGED:
            return inputs, Counter()
        if name == "select_n":
            return [_chosen(inputs[0], inputs[1:])], Counter()
        if name == "scan":
            return self._scan(equation, inputs)
        inner = jaxprs.inner_jaxprs(equation)
        if name in CALLS:
            return self._follow(inner[0], inputs)
        if name == "cond":
            outputs, calls = zip(*(self._follow(x, inputs[1:]) for x in inner), strict=True)
            uneven = {name: math.inf for a in calls for b in calls for name in a - b}
            chosen = [_chosen(inputs[0], options) for options in zip(*outputs, strict=True)]
            chosen = [Flow(reads=frozenset().union(*cuts))] * size if cuts else chosen
            return chosen, calls[0] + Counter(uneven)
        unseen = [_source(UNKNOWN)] if jaxprs.has_unseen_memory(equation) else []
        mixed, unknown = _computed([*inputs, *unseen]), Counter[str]()
        for jaxpr in inner:
            results, more = self._follow(jaxpr, itertools.repeat(mixed))
            mixed = _computed([mixed, *results])
            unknown += Counter(dict.fromkeys(more, math.inf))
        return [mixed] * size, unknown

    def _scan(self, equation: Equation, inputs: list[Flow]) -> tuple[list[Flow], Counter[str]]:
        fixed, carry, xs = jaxprs.scan_parts(equation, inputs)
        while True:
            outputs, calls = self._follow(
                equation.params["jaxpr"], [*fixed, *carry, *(_computed([x]) for x in xs)]
            )
            if (wider := list(map(_either, carry, outputs))) == carry:
                break
            carry = wider
        length, ys = equation.params["length"], [_computed([y]) for y in outputs[len(carry) :]]
        last = outputs[: len(carry)] if length else jaxprs.scan_parts(equation, inputs)[1]
        return last + ys, Counter({x: n * length for x, n in calls.items()})


class KeyData(Dataflow):
    """A dataflow in which a result reads `RAW_KEY` if it holds the bits of a legacy key."""

    def _equation(self, equation: Equation, inputs: list[Flow]) -> tuple[list[Flow], Counter[str]]:
        if (name := equation.primitive.name) not in ("random_wrap", "random_unwrap"):
            return super()._equation(equation, inputs)
        reads = inputs[0].reads - {RAW_KEY}
        return [Flow(reads=reads if name == "random_wrap" else reads | {RAW_KEY})], Counter()


class BlankBuffers(Dataflow):
    """A dataflow in which foreign kernels overwrite the arguments that they are handed."""

    def _equation(self, equation: Equation, inputs: list[Flow]) -> tuple[list[Flow], Counter[str]]:
        if equation.primitive.name in ("ffi_call", "while"):  # A `while` is not followed.
            inputs = [Flow(reads=x.reads - x.copies) for x in inputs]
        return super()._equation(equation, inputs)
