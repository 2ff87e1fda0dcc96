"""What replay's options store beside each step: extras, action masks and the agents' flags."""

from typing import Any

import jax

from jaxframes.base import checks
from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree, Tree, as_arrays, select, zero_where, zeros_like
from jaxframes.core.specs import conform, describe, shapes_of
from jaxframes.core.timestep import TimeStep
from jaxframes.multiagent.dead import dead_agents
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.pipe import Pipe
from jaxframes.replay.store import ReplayState
from jaxframes.transforms.auto_reset import FINAL_MASK
from jaxframes.transforms.trial import EPISODE_DONE, EPISODE_TERMINATED

INFO = FINAL_MASK, "agent_done", EPISODE_DONE, EPISODE_TERMINATED  # The entries that are read.
# Of a transition over several steps, these come from the last step.
AT_THE_END = "next_action_mask", "agent_done", "agent_terminated"


class Columns(Module):
    """The options. Each column has the name that a batch gives it."""

    def __init__(self, extras: PyTree = None, masks: bool = False, agents: bool = False) -> None:
        self.extras = shapes_of(as_arrays(extras))
        self.masks = checks.flag("action_masks", masks)
        self.agents = checks.flag("agent_done", agents)

    @property
    def names(self) -> set[str]:
        return {
            *["extras"] * (self.extras is not None),
            *["action_mask", "next_action_mask"] * self.masks,
            *["agent_done", "agent_terminated"] * self.agents,
        }

    def check(self, pipe: Pipe) -> None:
        if self.masks:
            _require_masks(pipe)
        if self.agents and "agent_done" not in start_shapes(pipe.layers[-1])[1].info:
            raise ValueError(
                "agent_done=True, but the env has no info['agent_done']. Leave it out."
            )

    def checked_extras(self, extras: PyTree, batch: tuple[int, ...]) -> PyTree:
        if (extras is None) != (self.extras is None):
            raise ValueError(
                f"extras is {describe(as_arrays(extras))}, but Replay's example of them is "
                f"{describe(self.extras)}. Pass extras= to both Replay and add, or to neither."
            )
        return conform("extras", extras, self.extras, batch)

    def of(
        self, timestep: TimeStep, extras: PyTree, state: ReplayState | None = None
    ) -> dict[str, PyTree]:
        """The columns of the slot that follows `state`, or of the first slot."""
        columns = {} if extras is None else {"extras": extras}
        if self.masks:
            mask, is_replaced = timestep.action_mask, timestep.first & timestep.valid
            final = select(is_replaced, timestep.info.get(FINAL_MASK, mask), mask)
            columns |= {"action_mask": mask, "next_action_mask": final}
        if self.agents:
            flags = zero_where(~timestep.valid, timestep.info["agent_done"])
            dead = dead_agents(timestep, zeros_like(flags) if state is None else _dead(state))
            columns |= {"agent_done": _as_flags(flags), "agent_terminated": dead}
        return columns

    def incomplete(self, timestep: TimeStep) -> jax.Array:
        """Where `reset_where` replaced a mask that a learner would bootstrap with."""
        is_replaced = timestep.first & timestep.valid & ~timestep.terminated
        return is_replaced & (self.masks and FINAL_MASK not in timestep.info)


def listed(names: set[str], has_trees: bool) -> str:
    """The options of a state, for a message."""
    return "".join(f" with {name}" for name in [*sorted(names), *["priorities"] * has_trees])


def _as_flags(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.astype(bool), tree)


def _dead(state: ReplayState) -> Any:
    """The agents that are out of each env's present episode."""
    columns = state.slots.first, state.columns["agent_terminated"]
    return zero_where(*jax.tree.map(lambda x: x[:, state.cursor - 1], columns))


def _require_masks(pipe: Pipe) -> None:
    start = start_shapes(pipe.layers[-1])[1]
    if start.action_mask is None:
        raise ValueError("action_masks=True, but the env has no action masks. Leave it out.")
    if pipe.reset_mode != "same_step":
        return
    if FINAL_MASK not in start.info:
        pipe.batch.require_device(
            "its same-step resets replace the successor's mask, which action_masks=True stores",
            "Make the vector env with autoreset_mode='NextStep'",
        )
        raise ValueError(
            "action_masks=True, but a same-step reset replaces the successor's mask. Use "
            "AutoReset(final_mask=True), after the transforms that make the masks."
        )
