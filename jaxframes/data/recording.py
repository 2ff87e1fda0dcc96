"""An env that shows recorded episodes."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import PyTree, Tree
from jaxframes.core.capabilities import Sequential
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep


class Rows(NamedTuple):
    """One for each observation, with the step that led to it. An episode's first has zeros."""

    observation: PyTree
    action: PyTree
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array


def first_rows(lengths: np.ndarray) -> np.ndarray:
    """Of each episode, and then the number of rows."""
    return np.cumsum([0, *(lengths + 1)], dtype=np.int32)


class Recording(Env[jax.Array], Sequential):
    """Starts a random episode, and shows its next step whatever the action. Its state is a row."""

    leaf_fields = ("rows", "starts")
    static_fields = ("lengths", "observation_spec", "action_spec")

    def __init__(
        self, rows: Rows, lengths: np.ndarray, observation_spec: PyTree, action_spec: PyTree
    ) -> None:
        self.rows, self.starts = jax.device_put((rows, first_rows(lengths)[:-1]))
        self.lengths, self.observation_spec, self.action_spec = (
            lengths,
            observation_spec,
            action_spec,
        )

    def on_episode(self, number: jax.Array) -> Self:
        row = (
            jnp.asarray(self.starts)
            .at[number]
            .get(mode="fill", fill_value=len(self.rows.terminated))
        )
        return self._replace(starts=row[None])

    def init(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        row = self.starts[0] if len(self.starts) == 1 else jax.random.choice(key, self.starts)
        shown = at(self.rows, row)
        return row, TimeStep.start(shown.observation, reward=shown.reward)

    def step(self, key: jax.Array, state: jax.Array, action: PyTree) -> tuple[jax.Array, TimeStep]:
        observation, _, *outcome = at(self.rows, state + 1)
        timestep = TimeStep.transition(observation, *outcome)
        # A last episode that never ended is cut short, if it is stepped past its end.
        is_past = state + 1 >= len(self.rows.terminated)
        return state + 1, timestep._replace(truncated=timestep.truncated | is_past)

    def _label(self) -> str:
        return f"{len(self.lengths):,} recorded episodes"


def at(tree: Tree, row: jax.Array) -> Tree:
    return jax.tree.map(
        lambda x: jnp.asarray(x).at[row].get(mode="clip", wrap_negative_indices=False), tree
    )
