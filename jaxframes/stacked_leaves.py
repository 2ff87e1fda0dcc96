"""Finds which leaves of a pipe's observation are stacks, and how to rebuild each from frames."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.core.attach import OnObservation
from jaxframes.core.containers import Chain, EachAgent, EachMember, OnEntry
from jaxframes.core.module import Module
from jaxframes.core.pipe import Pipe, PipeState
from jaxframes.core.stream import StreamTransform
from jaxframes.core.trees import Path, PyTree, get_entry, set_entry
from jaxframes.transforms.normalize import Normalize
from jaxframes.transforms.ring import Ring
from jaxframes.transforms.stack import FrameStack
from jaxframes.transforms.stateless import Stateless


class StackedLeaf(Module):
    """One array that a `FrameStack` made, and the memoryless transforms that follow it."""

    def __init__(self, path: Path, stack: FrameStack, members: int) -> None:
        self.path, self.stack = path, stack
        self.members = members  # The size of its agent axis, or 0.
        self.after: tuple[StreamTransform, ...] = ()

    def rebuild(
        self, back: Callable[[jax.Array], jax.Array], age: jax.Array, newest: Any = None
    ) -> PyTree:
        """The observations of samples of these ages. `back([samples, slots])` gives frames."""
        if self.members:
            age = jnp.repeat(age[:, None], self.members, axis=1)
            stacks = self.stack._read(lambda lags: back(lags[:, 0]).swapaxes(1, 2), age, newest)
        else:
            stacks = self.stack._read(back, age, newest)
        if not self.after:
            return stacks
        chain = Chain(*self.after)
        chain = chain._on_members() if self.members else chain
        return jax.vmap(lambda x: chain.init(x)[1])(stacks)


def rebuild_all(
    leaves: tuple[StackedLeaf, ...],
    newest: PyTree,
    back: Callable[[StackedLeaf, jax.Array], jax.Array],
    age: jax.Array,
    stored: bool = True,
) -> PyTree:
    """Whole observations, from `newest`, which has one frame in place of each stack.

    If that frame is not `stored` where `back` looks, it is put in.
    """
    observation = newest
    for leaf in leaves:
        latest = None if stored else get_entry(newest, leaf.path)
        stacks = leaf.rebuild(lambda lags, leaf=leaf: back(leaf, lags), age, latest)  # type: ignore[misc]
        observation = set_entry(observation, leaf.path, stacks)
    return observation


class _Step(NamedTuple):
    """One transform at one place in the observation. With no transform, an overwrite."""

    path: Path
    transform: Any
    state: PyTree
    grouped: bool


def _steps(stream: StreamTransform, state: PyTree, path: Path, grouped: bool) -> Iterator[_Step]:
    if isinstance(stream, Chain):
        for part, part_state in zip(stream.transforms, state, strict=True):
            yield from _steps(part, part_state, path, grouped)
    elif isinstance(stream, OnEntry):
        if stream._target != stream._source:
            yield _Step(path + stream._target, None, None, grouped)
        yield from _steps(stream._chain, state, path + stream._target, grouped)
    elif isinstance(stream, EachAgent):
        for name in state:
            yield from _steps(stream.transform, state[name], (*path, name), name in stream.grouped)
    elif isinstance(stream, EachMember):
        yield from _steps(stream.transform, state, path, True)
    else:
        yield _Step(path, stream, state, grouped)


def _for_leaf(step: _Step, leaf: StackedLeaf) -> StreamTransform | None:
    """What `step` does to this leaf alone, if that depends on nothing else."""
    transform, rest = step.transform, leaf.path[len(step.path) :]
    if len(step.path) > len(leaf.path):
        return None
    if isinstance(transform, Stateless) and (transform.leafwise or not rest):
        return transform
    if isinstance(transform, Normalize) and transform.statistics is not None:
        return transform._replace(statistics=get_entry(transform.statistics, rest), _grouped=False)
    return None


def _names(path: Any) -> Path:
    return tuple(next(getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)) for k in path)


def stacked_leaves(pipe: Pipe, state: PipeState) -> list[tuple[StackedLeaf, Ring]]:
    """Each stacked leaf with its ring in `state`, or an error if one cannot be rebuilt."""
    found: dict[Path, tuple[StackedLeaf, Ring]] = {}
    spoiled: dict[Path, Any] = {}
    for layer, own in zip(pipe._layers()[1:], state.transforms, strict=True):
        transform = layer.transform
        if not isinstance(transform, OnObservation):
            if not transform.keeps_observations:
                spoiled = dict.fromkeys(found, transform) | spoiled
            continue
        for step in _steps(transform.stream(layer.inner), own, (), False):
            replaces = step.transform is None or isinstance(step.transform, FrameStack)
            for path, (leaf, ring) in list(found.items()):
                if any(a != b for a, b in zip(path, step.path, strict=False)):
                    continue
                if replaces and len(step.path) <= len(path):
                    del found[path]
                    spoiled.pop(path, None)
                elif (after := _for_leaf(step, leaf)) is not None:
                    found[path] = leaf._replace(after=(*leaf.after, after)), ring
                else:
                    spoiled.setdefault(path, transform.transform)
            if isinstance(step.transform, FrameStack):
                members = step.state.age.shape[-1] if step.grouped else 0
                for keys, frames in jax.tree.leaves_with_path(step.state.frames):
                    leaf = StackedLeaf(step.path + _names(keys), step.transform, members)
                    found[leaf.path] = leaf, step.state._replace(frames=frames)
    for culprit in spoiled.values():
        raise ValueError(
            f"Stacks cannot be rebuilt exactly from single frames, because {culprit!r} comes "
            "after FrameStack. Move it before the stack."
        )
    return list(found.values())
