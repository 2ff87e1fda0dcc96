"""Checks a stream transform on random values."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import PyTree, indexed
from jaxframes.core.policy import sample_action
from jaxframes.core.specs import shapes_of, unbounded_like
from jaxframes.core.statistics import is_learning, take_shared, with_statistics
from jaxframes.core.stream import StreamTransform
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.pipe import Pipe
from jaxframes.streams.window import Window, knows_newest
from jaxframes.testing.compare import expect, named_leaves, same_form, same_values, within_bounds
from jaxframes.transforms.on_transitions import OnAction, OnReward

EPISODE = 8  # Steps in each of the episodes that are tried.


def streams_of(pipe: Pipe) -> Iterator[tuple[StreamTransform, PyTree]]:
    """Each stream in a pipe, with the spec of the values that it is given."""
    for layer in pipe.layers[1:]:
        transform, env = layer.transform, layer.inner
        if isinstance(transform, OnAction):
            yield transform.stream(env), layer.action_spec
        elif isinstance(transform, OnReward):
            yield transform.stream(env), unbounded_like(start_shapes(env)[1].reward)
        elif stream := layer.stream:
            yield stream, env.observation_spec


def _values(spec: PyTree, key: jax.Array, *shape: int) -> PyTree:
    keys = jax.random.split(key, int(np.prod(shape)))
    values = jax.vmap(lambda key: sample_action(spec, key))(keys)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), values)


def _started(stream: StreamTransform, x: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
    return stream.init(x, key=key if stream.stochastic else None)


def _steps(stream: StreamTransform, state: PyTree, xs: PyTree, first: Any, key: Any) -> Any:
    """The last state and all outputs, as `step` gives them."""

    def step(state: PyTree, inputs: Any) -> tuple[PyTree, PyTree]:
        x, first, key = inputs
        return stream.step(state, x, first, key=key if stream.stochastic else None)

    return jax.lax.scan(step, state, (xs, first, jax.random.split(key, len(first))))


def _frozen(stream: StreamTransform, spec: PyTree, key: jax.Array) -> StreamTransform:
    """Running statistics outlast episodes by design, so they are fixed first."""
    if not is_learning(stream):
        return stream
    xs = _values(spec, key, EPISODE)
    state, _ = _steps(
        stream, _started(stream, indexed(xs, 0), key)[0], xs, np.zeros(EPISODE, bool), key
    )
    return with_statistics(stream, take_shared(state)[1])


def check_restart(
    stream: StreamTransform, spec: PyTree, key: jax.Array, with_nan: bool = False
) -> None:
    """Asserts that an episode's outputs are the same after any past, and as from `init`."""
    if stream.stage == "statistics" and not is_learning(stream):
        return  # It has said that its state outlasts episodes.
    start = np.arange(EPISODE) == 0

    def outputs(key: jax.Array) -> tuple[PyTree, PyTree]:
        fixed, keys = _frozen(stream, spec, key), jax.random.split(key, 6)
        xs, pasts = _values(spec, keys[0], EPISODE), _values(spec, keys[1], 4, EPISODE)
        if with_nan:
            pasts = jax.tree.map(_ending_in_nan, pasts)

        def after(past: PyTree, past_key: jax.Array) -> PyTree:
            state, _ = _started(fixed, indexed(past, 0), past_key)
            state, _ = _steps(fixed, state, past, np.zeros(EPISODE, bool), past_key)
            return _steps(fixed, state, xs, start, key)[1]

        state, y = _started(fixed, indexed(xs, 0), key)
        ys = _steps(fixed, state, indexed(xs, slice(1, None)), start[1:], key)[1]
        fresh = jax.tree.map(lambda a, b: jnp.concatenate([jnp.asarray(a)[None], b]), y, ys)
        return fresh, jax.vmap(after)(pasts, keys[2:])

    fresh, restarted = jax.device_get(jax.jit(outputs)(key))
    for past in range(1, 4):
        what = "a NaN" if with_nan and past == 3 else "a value"
        same_values(
            indexed(restarted, past),
            indexed(restarted, 0),
            f"{stream!r} lets {what} cross an episode boundary. Where `first` is true, step must "
            "forget its state, by jnp.where.",
        )
    if not stream.stochastic:  # Its init and its step may use their keys differently.
        fault = f"{stream!r} gives other values after step(first=True) than after init."
        same_values(indexed(restarted, 0), fresh, fault)


def _ending_in_nan(pasts: jax.Array) -> jax.Array:
    return pasts.at[-1, -1].set(jnp.nan) if jnp.issubdtype(pasts.dtype, jnp.floating) else pasts


def check_stream(stream: StreamTransform, spec: PyTree, key: jax.Array) -> None:
    """All that can be checked of a stream without an env."""
    state, y = jax.eval_shape(lambda x: _started(stream, x, key), shapes_of(spec))
    xs, next_xs = (_values(spec, one, 3 * EPISODE) for one in jax.random.split(key))
    own_key = key if stream.stochastic else None
    new, _ = jax.eval_shape(lambda s: stream.step(s, indexed(xs, 0), np.False_, key=own_key), state)
    same_form(f"{stream!r}'s state", state, new, "from init", "from step")
    declared = stream.output_spec(spec)
    same_form(f"{stream!r}'s output", y, shapes_of(declared), "from init", "in its output_spec")
    check_restart(stream, spec, key, with_nan=not jax.debug_nans.value)

    stream = _frozen(stream, spec, key)
    first = np.isin(np.arange(3 * EPISODE), [0, EPISODE, EPISODE + 1, EPISODE + 3])

    def step(state: PyTree, inputs: Any) -> tuple[PyTree, Any]:
        x, restart, next_x = inputs
        state, y = stream.step(state, x, restart, key=own_key)
        _, next_y = stream.step(state, next_x, np.False_, key=own_key)
        _, restarted = stream.step(state, x, np.True_, key=own_key)
        _, *both = stream.step_with_final(state, x, next_x, jnp.asarray(True), own_key)
        return state, (y, next_y, [restarted, next_y], both)

    state, _ = _started(stream, indexed(xs, 0), key)
    ys, next_ys, expected, both = jax.lax.scan(step, state, (xs, first, next_xs))[1]
    if stream.stochastic:  # The final output has draws of its own.
        both, expected = both[:1], expected[:1]
    same_values(both, expected, f"{stream!r}'s step_with_final differs from its step.")
    bounds = named_leaves("y", declared)
    for name, leaf in named_leaves("y", ys).items():
        fault = f"{stream!r} gives a {name} outside its output_spec {bounds[name]}."
        expect(within_bounds(leaf, bounds[name]), fault)
    if isinstance(stream, Window) and knows_newest(stream):
        newest = jax.tree.map(lambda _, y: jax.vmap(stream.newest)(y), xs, ys)
        same_values(newest, xs, f"{stream!r}'s newest does not give the value at lag 0.")
    if not stream.stochastic:
        same_values(stream.offline(xs, first), ys, f"{stream!r}'s offline differs from its step.")
        fault = f"{stream!r}'s offline_next differs from its step."
        same_values(stream.offline_next(xs, first, next_xs), next_ys, fault)
