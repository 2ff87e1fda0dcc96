"""Works out one output of a stream from the few inputs that it depends on."""

import jax
import jax.numpy as jnp

from jaxframes.base.tracing import scan
from jaxframes.base.trees import Path, PyTree
from jaxframes.core.specs import shapes_of
from jaxframes.core.stream import StreamTransform
from jaxframes.streams.delay import Delay
from jaxframes.streams.window import Window, span

MAX_UNROLLED = 8


def reach_of(stream: StreamTransform, spec: PyTree) -> int | None:
    """How many earlier inputs an output can depend on, or None if that has no known bound."""
    if stream.stochastic:
        return None
    state = jax.eval_shape(lambda x: stream.init(x)[0], shapes_of(spec))
    reaches: dict[Path, int] = {(): 0}  # By entry, since those side by side do not add up.
    for part in stream.storage_parts(state, spec):
        if isinstance(part.stream, Window) and (part.ring or type(part.stream) is Delay):
            own = span(part.stream) - 1
        elif part.stream is None or part.on_leaf(()) is not None:
            own = 0
        else:
            return None
        source = part.path if part.stream else ()  # An overwritten entry may come from any other.
        reaches[part.path] = own + max(
            reach for at, reach in reaches.items() if at[: len(source)] == source[: len(at)]
        )
    return max(reaches.values())


def last_outputs(stream: StreamTransform, xs: PyTree, first: jax.Array) -> PyTree:
    """The last output of each snippet. They are `[time, samples, ...]`, and cover its reach."""

    def at(tree: PyTree, index: int | slice) -> PyTree:
        return jax.tree.map(lambda x: x[index], tree)

    def run(xs: PyTree, first: jax.Array) -> PyTree:
        state, y = stream.init(at(xs, 0))
        if len(first) > 2:
            state, _ = scan(
                lambda state, inputs: (stream.step(state, *inputs)[0], None),
                state,
                at((xs, first), slice(1, -1)),
                unroll=len(first) <= MAX_UNROLLED,
            )
        return stream.step(state, *at((xs, first), -1))[1] if len(first) > 1 else y

    return jax.vmap(run, 1)(xs, jnp.asarray(first))
