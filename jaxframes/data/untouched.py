"""Finds out, by tracing a transform of an env, which parts of a timestep it leaves alone."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import jax

from jaxframes.base.tracing import same_leaves
from jaxframes.base.trees import Path, PyTree, get_entry
from jaxframes.core.attach import observation_stream
from jaxframes.core.env import Env
from jaxframes.core.layer import Layer, stand_in, start_shapes
from jaxframes.core.specs import shapes_of
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform

Found = TypeVar("Found")


def untouched_entries(layer: Layer, paths: Iterable[Path]) -> set[Path]:
    """Those of `paths` at which the layer shows exactly what the env beneath it does.

    There are none unless it steps that env once, and keeps its windows and episode starts.
    """
    kept, inner, transform = set(paths), layer.inner, layer.transform
    if transform.keeps_observations:
        return kept

    def probe(state: PyTree, given: TimeStep, action: PyTree) -> None:
        if inner.reset_mode != "same_step":
            given = given._replace(final_observation=given.observation)
        stepped: list[PyTree] = []
        env = stand_in(inner, state, given, lambda state, _: stepped.append(state))
        started, opening = transform.init(env, jax.random.key(0))
        steps_in_init = len(stepped)
        after, shown = transform.step(env, jax.random.key(0), started, action)

        own = _transforms_states(env, (state, None))
        states = started[0], *stepped, after[0]
        is_plain = (
            (steps_in_init, len(stepped)) == (0, 1)
            and all(same_leaves(own, _transforms_states(env, one)) for one in states)
            and same_leaves((given.first, given.valid), (shown.first, shown.valid))
        )
        pairs = [
            (given.observation, opening.observation),
            (given.observation, shown.observation),
            (given.final_observation, shown.final_observation),
        ]
        for path in list(kept):
            if not is_plain or not all(
                same_leaves(_entry(a, path), _entry(b, path)) for a, b in pairs
            ):
                kept.remove(path)

    jax.eval_shape(probe, *start_shapes(inner), shapes_of(layer.action_spec))
    return kept


class Passage(NamedTuple):
    """The traced values that go into and out of a transform, in a start and one step."""

    given: TimeStep  # By the env beneath, both times.
    opening: TimeStep
    shown: TimeStep
    action: PyTree
    sent: list[PyTree]  # Each action that the env beneath was stepped with.


def inspect_passage(layer: Layer, transform: Transform, read: Callable[[Passage], Found]) -> Found:
    """What `read` finds while `transform` is traced alone, in the place of `layer`."""
    found = []

    def probe(state: PyTree, given: TimeStep, action: PyTree) -> None:
        sent: list[PyTree] = []
        env = stand_in(layer.inner, state, given, lambda _, action: sent.append(action))
        started, opening = transform.init(env, jax.random.key(0))
        _, shown = transform.step(env, jax.random.key(0), started, action)
        found.append(read(Passage(given, opening, shown, action, sent)))

    jax.eval_shape(probe, *start_shapes(layer.inner), shapes_of(layer.action_spec))
    return found[0]


def passes_on(layer: Layer, part: Callable[[TimeStep], PyTree]) -> bool:
    """Whether the layer leaves `part` of a timestep alone. It is no part of an observation."""
    return observation_stream(layer) is not None or inspect_passage(
        layer, layer.transform, lambda one: same_leaves(part(one.given), part(one.shown))
    )


def _transforms_states(env: Env, state: PyTree) -> list[PyTree]:
    """All of a nested state but the backend's, which a transform is free to edit."""
    return [state[1], *_transforms_states(env.inner, state[0])] if isinstance(env, Layer) else []


def _entry(observation: PyTree, path: Path) -> PyTree:
    try:
        return get_entry(observation, path)
    except ValueError:
        return None
