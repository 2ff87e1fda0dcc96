"""An env that shows recorded episodes."""

from typing import NamedTuple

import jax
import numpy as np

from jaxframes.base.meshes import split_as
from jaxframes.base.trees import PyTree, Tree, as_arrays
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep


class Rows(NamedTuple):
    """One for each observation, with the step that led to it. An episode's first has zeros."""

    observation: PyTree
    action: PyTree
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array
    action_mask: PyTree = None
    info: PyTree = None


def first_rows(lengths: np.ndarray) -> np.ndarray:
    """Of each episode, and then the number of rows."""
    return np.cumsum([0, *(lengths + 1)], dtype=np.int32)


class Recording(Env[jax.Array]):
    """Starts a random episode, and shows its next step whatever the action. Its state is a row."""

    leaf_fields = ("rows", "starts")
    static_fields = ("lengths", "observation_spec", "action_spec")
    stays_open = False  # Whether a last episode with no ending is played without one.
    lacks_final_masks = False  # Whether some truncations show all actions as legal instead.

    def __init__(
        self,
        rows: Rows,
        lengths: np.ndarray,
        observation_spec: PyTree,
        action_spec: PyTree,
        lacks_final_masks: bool,
    ) -> None:
        self.rows, self.starts = jax.device_put((rows, first_rows(lengths)[:-1]))
        self.observation_spec, self.action_spec = observation_spec, action_spec
        self.lengths, self.lacks_final_masks = lengths, lacks_final_masks

    def init(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        row = self.starts[0] if len(self.starts) == 1 else jax.random.choice(key, self.starts)
        shown = at(self.rows, row)
        return row, TimeStep.start(
            shown.observation, reward=shown.reward, action_mask=shown.action_mask, info=shown.info
        )

    def step(self, key: jax.Array, state: jax.Array, action: PyTree) -> tuple[jax.Array, TimeStep]:
        shown = at(self.rows, state + 1)
        timestep = TimeStep.transition(
            shown.observation, *shown[2:5], action_mask=shown.action_mask, info=shown.info
        )
        is_last = state + (1 if self.stays_open else 2) >= len(self.rows.terminated)
        is_cut = is_last & ~timestep.terminated
        return state + 1, timestep._replace(truncated=timestep.truncated | is_cut)

    def _label(self) -> str:
        return f"{len(self.lengths):,} recorded episodes"


def at(tree: Tree, row: jax.Array) -> Tree:
    def read(tree: Tree, row: jax.Array) -> Tree:
        return jax.tree.map(lambda x: x.at[row].get(mode="clip", wrap_negative_indices=False), tree)

    return split_as(row, read, as_arrays(tree), row)
