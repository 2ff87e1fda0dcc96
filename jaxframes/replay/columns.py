"""What a buffer stores of each timestep: its frames, its flags and the columns beside its row."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.module import Module
from jaxframes.base.tracing import scan
from jaxframes.base.trees import PyTree, as_arrays, indexed, select, zero_where, zeros_like
from jaxframes.core.specs import conform, describe, shapes_of
from jaxframes.core.timestep import FLAGS, TimeStep
from jaxframes.multiagent.dead import dead_agents
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.pipe import Pipe
from jaxframes.replay.store import View
from jaxframes.replay.writing import Flags, Steps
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
        """Beside the action and the reward."""
        return {
            *["extras"] * (self.extras is not None),
            *["next_action_mask"] * self.masks,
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

    def steps(
        self,
        timesteps: TimeStep,
        action: PyTree,
        extras: PyTree,
        *,
        view: View | None = None,
        keep_terminal: bool = True,
    ) -> Steps:
        """For timesteps `[time, envs]` of frames, which follow those of `view` if any."""
        columns = {"action": action, "reward": timesteps.reward}
        columns |= {} if extras is None else {"extras": extras}
        is_whole = always = jnp.ones_like(timesteps.first)
        mask = timesteps.action_mask if self.masks else None
        if self.masks:
            is_replaced = timesteps.first & timesteps.valid
            final = timesteps.info.get(FINAL_MASK, jax.tree.map(jnp.ones_like, mask))
            columns["next_action_mask"] = select(is_replaced, final, mask)
            if FINAL_MASK not in timesteps.info:  # `reset_where` replaced it.
                is_whole = ~is_replaced | timesteps.terminated
        if self.agents:
            columns |= _agents(timesteps, view)
        keeps_final = always if keep_terminal else ~timesteps.terminated
        given = {name: getattr(timesteps, name) for name in FLAGS}
        flags = Flags(**given, keeps_final=keeps_final, is_whole=is_whole, follows=always)
        return Steps(timesteps.observation, timesteps.final_observation, mask, flags, columns)


def _agents(timesteps: TimeStep, view: View | None) -> dict[str, PyTree]:
    flags = jax.tree.map(lambda x: x.astype(bool), timesteps.info["agent_done"])
    was_dead = zeros_like(indexed(flags, 0))
    if view is not None:
        slot = (view.state.num_added - 1) % view.length
        latest = indexed(view.state.columns["agent_terminated"], slot)
        was_dead = zero_where((view.head.age == 0) | view.head.is_last, latest)

    def step(was_dead: PyTree, timestep: TimeStep) -> tuple[PyTree, Any]:
        dead = dead_agents(timestep, was_dead)
        return zero_where(timestep.first | timestep.done, dead), dead

    dead = scan(step, was_dead, timesteps)[1]
    return {"agent_done": zero_where(~timesteps.valid, flags), "agent_terminated": dead}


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
