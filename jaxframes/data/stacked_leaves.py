"""Finds the arrays of a pipe's observation that windows made, and rebuilds them from frames."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.module import Module
from jaxframes.base.platforms import computed_once
from jaxframes.base.trees import Path, PyTree, by_path, set_entry
from jaxframes.core.stream import Part, StreamTransform
from jaxframes.pipe.containers import Chain
from jaxframes.pipe.layer import Layer
from jaxframes.pipe.per_agent import on_members
from jaxframes.pipe.pipe import Pipe, each_layer
from jaxframes.pipe.state import PipeState
from jaxframes.streams import slots
from jaxframes.streams.ring import History, with_frames
from jaxframes.streams.window import Window, rebuilt


class StackedLeaf(Module):
    """What a window made of one array, and the streams without memory that follow it."""

    def __init__(self, path: Path, stack: Window, members: int) -> None:
        self.path, self.stack = path, stack
        self.members = members  # The size of its agent axis, or 0.
        self.after: tuple[StreamTransform, ...] = ()
        self.undo: Any = None  # For replay: the inverse of those streams, if they have one.

    def rebuild(self, back: Callable[[jax.Array], jax.Array], age: jax.Array) -> PyTree:
        """The observations of samples of these ages. `back([samples, slots])` gives frames."""
        back = functools.partial(slots.gathered, back)
        if self.members:
            age = jnp.repeat(age[:, None], self.members, axis=1)
            stacks = rebuilt(self.stack, lambda lags: back(lags[:, 0]).swapaxes(1, 2), age)
        else:
            stacks = rebuilt(self.stack, back, age)
        # Fused with its reader, a CPU's gather goes element by element, and is six times as slow.
        stacks = computed_once(stacks)
        if not self.after:
            return stacks
        chain = on_members(Chain(*self.after)) if self.members else Chain(*self.after)
        return jax.vmap(lambda x: chain.init(x)[1])(stacks)


def rebuild_all(
    leaves: tuple[StackedLeaf, ...],
    newest: PyTree,
    back: Callable[[StackedLeaf, jax.Array], jax.Array],
    age: jax.Array,
) -> PyTree:
    """Whole observations, from `newest`, which has one frame in place of each stack."""
    observation = newest
    for leaf in leaves:
        stacks = leaf.rebuild(functools.partial(back, leaf), age)
        observation = set_entry(observation, leaf.path, stacks)
    return observation


def storage_parts(layer: Layer, state: PyTree) -> Iterator[Part]:
    if stream := layer.stream:
        yield from stream.storage_parts(state, layer.inner.observation_spec)


def _rings_of(part: Part) -> dict[Path, History]:
    arrays = by_path(part.ring and part.ring.frames)
    return {part.path + path: with_frames(part.ring, x) for path, x in arrays.items()}


def rings(pipe: Pipe, state: PipeState) -> dict[Path, History]:
    """The ring in `state` of the last window at each place in the observation."""
    parts = itertools.chain(*map(storage_parts, pipe.layers[1:], state.transforms))
    return {path: ring for part in parts for path, ring in _rings_of(part).items()}


def stacked_leaves(pipe: Pipe, state: PipeState) -> tuple[StackedLeaf, ...]:
    """Each array that a window made, or an error if one cannot be rebuilt. Shapes will do."""
    found: dict[Path, StackedLeaf] = {}
    spoiled: dict[Path, Any] = {}
    for (entry, layer), own in zip(each_layer(pipe), state.transforms, strict=True):
        if not layer.stream:
            spoiled = {path: entry for path in found if not layer.effects.keeps(*path)} | spoiled
        for part in storage_parts(layer, own):
            for path, leaf in list(found.items()):
                if any(a != b for a, b in zip(path, part.path, strict=False)):
                    continue
                covers = len(part.path) <= len(path)
                if covers and (part.stream is None or part.ring is not None):
                    del found[path]  # It is overwritten, or is now the next window's frame.
                    spoiled.pop(path, None)
                elif path in spoiled:  # The entry may no longer exist.
                    continue
                elif covers and (after := part.on_leaf(path[len(part.path) :])) is not None:
                    found[path] = leaf._replace(after=(*leaf.after, after))
                else:
                    spoiled.setdefault(path, entry)
            if isinstance(part.stream, Window):
                found |= {at: StackedLeaf(at, part.stream, part.members) for at in _rings_of(part)}
    for path, culprit in spoiled.items():
        raise ValueError(
            f"Stacks cannot be rebuilt exactly from single frames, because {culprit!r} comes "
            f"after {type(found[path].stack).__name__}. Move it before the stack."
        )
    return tuple(found.values())
