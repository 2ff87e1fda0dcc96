"""What comes up the layers to a tool that runs a pipe.

A report rides beside the bare env's state, so a transform passes it on without knowing of it, and
takes back whatever it adds in a step that is taken back. A pipe that no tool asks has none.
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax

from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep


class Report(Module):
    """One env's record, which outlasts resets. A tool subclasses it to keep what it needs."""

    leaf_fields: ClassVar[tuple[str, ...]] = ("env_state",)
    # If asked for, the bare env's state before any reset. In a tuple, since a state may be None.
    env_state: tuple[PyTree] | None = None

    @property
    def goes_on(self) -> jax.Array | None:
        """For a batch, the envs that a rollout is to step. None is all of them."""
        return None

    def before_start(self, bare: Env) -> tuple[Self, Env]:
        """Called before each start of the bare env. Returns the report, and the env to start."""
        return self, bare

    def after_step(self, layer: Any, state: PyTree, timestep: TimeStep) -> tuple[Self, TimeStep]:
        """Takes in what one layer's step gave, and returns the timestep for the next layer."""
        return self, timestep

    def chosen_level(self, num_levels: int) -> jax.Array | None:
        """The level that `Levels` must start, or None to let it choose."""
        return None


class Reported(NamedTuple):
    """Stands for `PipeState.env` while a tool runs the pipe."""

    state: PyTree
    report: Report


def split_report(env_state: PyTree) -> tuple[PyTree, Any]:
    return (*env_state,) if isinstance(env_state, Reported) else (env_state, None)


def join_report(env_state: PyTree, report: Report | None) -> PyTree:
    return env_state if report is None else Reported(env_state, report)
