"""Runs a stream on each agent's part of a dict by agent or by group."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import stacked_specs, unstacked_specs
from jaxframes.core.statistics import Pooled, with_sample_axes
from jaxframes.core.stream import Part, StreamTransform, require_key
from jaxframes.core.transform import Key
from jaxframes.pipe.containers import Chain, EachLeaf, OnEntry, Run, on_pytrees


def grouped_entries(env: Env) -> frozenset[Any]:
    """The observation's entries that have a leading agent axis."""
    return getattr(env, "grouped_entries", frozenset(env.groups or ()))


def on_agents(
    stream: StreamTransform, grouped: frozenset[Any]
) -> tuple[StreamTransform, frozenset[Any]]:
    """Adapts `stream` to a dict by agent, whose `grouped` entries have a leading agent axis.

    Returns the new stream, and the entries of its output that have such an axis.
    """
    if isinstance(stream, Chain):
        parts = []
        for transform in stream.transforms:
            part, grouped = on_agents(transform, grouped)
            parts.append(part)
        return stream._replace(transforms=tuple(parts)), grouped
    if isinstance(stream, OnEntry):
        source, target = stream.paths
        if source[0] in grouped:
            return on_members(stream), grouped | {target[0]}
        return stream, grouped
    if isinstance(stream, Pooled):
        return with_sample_axes(stream, grouped), grouped
    return EachAgent(on_pytrees(stream), grouped), grouped


def on_members(stream: StreamTransform) -> StreamTransform:
    """Adapts `stream` to one group's value. Members share statistics, and nothing else."""
    if isinstance(stream, Chain | OnEntry):
        return stream._replace(transforms=tuple(map(on_members, stream.transforms)))
    if isinstance(stream, Pooled):
        return with_sample_axes(stream, True)
    return EachMember(on_pytrees(stream))


class EachAgent(EachLeaf):
    """Takes each agent's or group's entry as one part."""

    def __init__(self, transform: StreamTransform, grouped: frozenset[Any]) -> None:
        super().__init__(transform)
        self.grouped = grouped

    def _split(self, x: PyTree) -> tuple[Any, list[StreamTransform]]:
        if not isinstance(x, dict):  # A team's one reward.
            return jax.tree.structure(0), [self.transform]
        entries, structure = jax.tree.flatten_with_path(x, is_leaf=lambda node: node is not x)
        return structure, [
            on_members(self.transform) if path[0].key in self.grouped else self.transform
            for path, _ in entries
        ]


class EachMember(EachLeaf):
    """Treats a group's leading axis as a batch axis."""

    run_offline = StreamTransform.run_offline  # `_split` does not know of that axis.

    def _each(self, run: Run, key: Key, state: PyTree, *values: PyTree) -> PyTree:
        size = jax.tree.leaves(values)[0].shape[0]
        keys = jax.random.split(require_key(self, key), size) if self.stochastic else None
        return jax.vmap(lambda *inputs: run(self.transform, *inputs))(keys, state, *values)

    def output_spec(self, spec: PyTree) -> PyTree:
        return stacked_specs([self.transform.output_spec(one) for one in unstacked_specs(spec)])

    def storage_parts(self, state: PyTree, spec: PyTree) -> Iterator[Part]:
        members = unstacked_specs(spec)
        for part in self.transform.storage_parts(state, members[0]):
            yield part._replace(members=len(members))
