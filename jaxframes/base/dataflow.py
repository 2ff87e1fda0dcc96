"""Follows values through a traced function: what each result is a copy of, and what it reads."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive
from jax.interpreters import batching

from jaxframes.base.trees import Path, PyTree, Tree, by_path

# Operations that run one inner program on their own inputs, and those that return their inputs.
CALLS = {"jit", "closed_call", "core_call", "remat2"}
CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
UNCHANGED = {"copy", "stop_gradient", "optimization_barrier", "name", "device_put"}
UNCHANGED |= {"layout_constraint", "sharding_constraint"}
# These only move elements. So do those in INDICES, if the inputs that it names are constant.
MOVES = {"reshape", "squeeze", "broadcast_in_dim", "slice", "concatenate", "split", "pad", "rev"}
MOVES |= {"stack", "unstack", "tile"}
INDICES = {"select_n": slice(0, 1), "gather": slice(1, 2), "scatter": slice(1, 2)}
INDICES |= {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}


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


_opaque = Primitive("opaque")
_opaque.multiple_results = True
_opaque.def_abstract_eval(lambda *_, results, **__: [aval for _, aval in results])
batching.fancy_primitive_batchers[_opaque] = lambda _, inputs, __, **params: (
    _opaque.bind(*inputs, **params | {"times": math.inf}),
    [None] * len(params["results"]),
)


def opaque(name: str, inputs: PyTree, like: Tree) -> Tree:
    """A call that a `Dataflow` counts, and does not look into. Its result is shaped `like`."""
    given = by_path(jax.lax.stop_gradient(inputs), name)
    results = tuple(
        (place, jax.core.ShapedArray(x.shape, x.dtype)) for place, x in by_path(like, name).items()
    )
    leaves = _opaque.bind(*given.values(), name=name, places=tuple(given), results=results, times=1)
    return jax.tree.structure(like).unflatten(leaves)


def within(place: Path, start: Path) -> bool:
    return place[: len(start)] == start


class Dataflow:
    """The trace of `fn(given)`. A place is a path into a pytree, such as `("given", "key")`.

    Attributes:
        sources: The places of the argument, under "given", and of each opaque call's results.
        flows: By place, the flow of each result, and of each opaque call's inputs under its name.
        calls: How often each opaque call runs. It is infinite where that is not fixed.
    """

    def __init__(self, fn: Callable[[PyTree], PyTree], given: PyTree) -> None:
        program, results = jax.make_jaxpr(fn, return_shape=True)(given)
        self.sources = set(inputs := by_path(given, "given"))
        self.flows: dict[Path, Flow] = {}
        outputs, self.calls = self._follow(program.jaxpr, list(map(_source, inputs)))
        self.flows |= zip(by_path(results), outputs, strict=True)

    def at(self, *start: str | int) -> dict[Path, Flow]:
        """The flows within a place, by the rest of their paths."""
        return {at[len(start) :]: flow for at, flow in self.flows.items() if within(at, start)}

    def reads(self, *start: str | int) -> frozenset[Path]:
        return _computed(self.at(*start).values()).reads

    def copies(self, place: Path, *origins: Path) -> bool:
        """Whether `place` has just the first origin's arrays, each taken from one of `origins`."""
        flows, depth = self.at(*place), len(origins[0])
        return flows.keys() == {
            at[depth:] for at in self.sources if within(at, origins[0])
        } and all(
            flow.copies <= {origin + rest for origin in origins} for rest, flow in flows.items()
        )

    def _follow(self, program: Jaxpr, inputs: Sequence[Flow]) -> tuple[list[Flow], Counter[str]]:
        program, calls = getattr(program, "jaxpr", program), Counter[str]()
        known = dict(zip(program.invars, inputs, strict=True))

        def read(atoms: Sequence[PyTree]) -> list[Flow]:
            return [Flow() if isinstance(x, Literal) else known.get(x, Flow()) for x in atoms]

        for equation in program.eqns:
            outputs, more = self._equation(equation, read(equation.invars))
            known |= zip(equation.outvars, outputs, strict=True)
            calls += more
        return read(program.outvars), calls

    def _equation(self, equation: JaxprEqn, inputs: list[Flow]) -> tuple[list[Flow], Counter[str]]:
        name, params, size = equation.primitive.name, equation.params, len(equation.outvars)
        if equation.primitive is _opaque:
            for place, flow in zip(params["places"], inputs, strict=True):
                self.flows[place] = _either(flow, self.flows.get(place, flow))
            self.sources.update(places := [place for place, _ in params["results"]])
            return list(map(_source, places)), Counter({params["name"]: params["times"]})
        if name in UNCHANGED:
            return inputs, Counter()
        if name == "select_n":
            return [_chosen(inputs[0], inputs[1:])], Counter()
        if name == "scan":
            return self._scan(equation, inputs)
        programs = inner_programs(equation)
        if name in CALLS:
            return self._follow(programs[0], inputs)
        if name == "cond":
            outputs, calls = zip(*(self._follow(x, inputs[1:]) for x in programs), strict=True)
            uneven = {name: math.inf for a in calls for b in calls for name in a - b}
            chosen = [_chosen(inputs[0], options) for options in zip(*outputs, strict=True)]
            return chosen, calls[0] + Counter(uneven)
        mixed, unknown = _computed(inputs), Counter[str]()
        for program in programs:
            results, more = self._follow(
                program, [mixed] * len(getattr(program, "jaxpr", program).invars)
            )
            mixed = _computed([mixed, *results])
            unknown += Counter(dict.fromkeys(more, math.inf))
        return [mixed] * size, unknown

    def _scan(self, equation: JaxprEqn, inputs: list[Flow]) -> tuple[list[Flow], Counter[str]]:
        fixed, carry, xs = scan_parts(equation, inputs)
        while True:
            outputs, calls = self._follow(
                equation.params["jaxpr"], [*fixed, *carry, *(_computed([x]) for x in xs)]
            )
            if (wider := list(map(_either, carry, outputs))) == carry:
                break
            carry = wider
        length, ys = equation.params["length"], [_computed([y]) for y in outputs[len(carry) :]]
        return outputs[: len(carry)] + ys, Counter({x: n * length for x, n in calls.items()})


def inner_programs(equation: JaxprEqn) -> list[Jaxpr]:
    return [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]


def scan_parts(equation: JaxprEqn, inputs: list[Tree]) -> tuple[list[Tree], list[Tree], list[Tree]]:
    """A scan's inputs, as those that stay, the carry, and those that it runs along."""
    # JAX's versions describe the carry differently. What is scanned over has one more axis.
    body = equation.params["jaxpr"]
    sides: Any = (equation.invars, body.in_avals), (equation.outvars, body.out_avals)
    end, carried = (sum(map(lambda a, b: a.aval.ndim == b.ndim, *side)) for side in sides)
    return inputs[: end - carried], inputs[end - carried : end], inputs[end:]
