"""A pipe's state, and the nested form in which its layers take it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, Tree, map_nodes, path_name
from jaxframes.core.specs import printed_by_shapes
from jaxframes.core.statistics import Shared
from jaxframes.core.transform import Pair
from jaxframes.pipe.report import Report, join_report, split_report


@printed_by_shapes
class PipeState(NamedTuple):
    """The backend's own state, one entry for each transform, and the running statistics.

    In a vectorized pipe every leaf has a leading env axis, except the statistics.
    """

    env: PyTree
    transforms: tuple[PyTree, ...]
    statistics: tuple[PyTree, ...]


def nest(env_state: PyTree, own_states: Sequence[PyTree]) -> Pair:
    """The state of the outermost layer, from the parts that a `PipeState` keeps."""
    return functools.reduce(lambda inner, own: (inner, own), own_states, split_report(env_state))


def unnest(state: Pair, depth: int) -> tuple[PyTree, tuple[PyTree, ...]]:
    own_states = []
    for _ in range(depth):
        state, own = state
        own_states.append(own)
    return join_report(*state), tuple(reversed(own_states))


def base_state(state: Pair, depth: int) -> Pair:
    """The bare env's state and the report, within the state of the layer at this depth."""
    return state if depth == 1 else base_state(state[0], depth - 1)


def report_in(state: Pair, depth: int) -> Any:
    """None where nothing is reported."""
    return base_state(state, depth)[1]


def with_report(state: Pair, depth: int, report: Report | None) -> Pair:
    if depth == 1:
        return state[0], report
    return with_report(state[0], depth - 1, report), state[1]


def require_same_shapes(state: PipeState, fresh: PipeState) -> None:
    """Raises if the transforms' part of `state` is not shaped like that of a `fresh` state."""
    given, needed = (
        {path_name(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(one)}
        # A transform may keep a copy of its env's state, report and all.
        for one in (map_nodes(lambda _: None, x._replace(env=None), Report) for x in (state, fresh))
    )
    for name in given | needed:
        if given.get(name) != needed.get(name):
            raise ValueError(
                f"state is another pipe's: state.{name} has shape {given.get(name)}, where this "
                f"pipe has {needed.get(name)}. Pass a state from this env's own init."
            )


def own_part(tree: Tree) -> Tree:
    """A copy of one env's state to keep, without the statistics and the report, which go on."""
    return map_nodes(lambda _: None, tree, Shared | Report)


def put_back(kept: Tree, current: Tree) -> Tree:
    """The state that `own_part` kept, with the statistics and the report of the `current` one."""
    return jax.tree.map(
        lambda now, old: now if old is None else old,
        current,
        kept,
        is_leaf=lambda node: isinstance(node, Shared | Report),
    )
