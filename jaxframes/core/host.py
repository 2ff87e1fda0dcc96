"""A batch of envs that lives on the host, beneath transforms that are written for one env.

A host call cannot run under `vmap`, so a step traces the transforms twice. The first pass only
finds the actions that reach the bottom. After the one host call, the second pass plays back what
the host gave. XLA drops the rest of the first pass, and merges what the two share.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import chex
import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, repeated
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep

STARTED = -(2**20)  # `Sent.number` after `init`. No number of steps brings that to 1.


class Sent(NamedTuple):
    """The last action that the transforms sent down, and how many they sent."""

    action: PyTree
    number: jax.Array


# Runs the transforms of all envs over the given timesteps: `(timesteps, Sent or None) -> result`.
Pass = Callable[[TimeStep, Sent | None], tuple[Any, TimeStep]]


class HostEnv(Env):
    """One env of a batch on the host, as the transforms see it: it shows `params`, a timestep.

    The host keeps the real state. A pipe's state holds a ticket instead, which the host checks.
    """

    leaf_fields = ("params",)

    @abc.abstractmethod
    def reset_all(self, key: chex.PRNGKey) -> tuple[jax.Array, TimeStep]:
        """Resets the host's batch, and returns a ticket for each env and their timesteps."""

    @abc.abstractmethod
    def step_all(self, tickets: jax.Array, action: PyTree) -> tuple[jax.Array, TimeStep]:
        """Steps it, or raises if the tickets are not the latest. A negative one marks misuse."""

    @abc.abstractmethod
    def blank(self) -> TimeStep:
        """One env's timestep, of zeros."""

    def _shown(self, key: chex.PRNGKey) -> TimeStep:
        if self.params is None and not checks.is_traced(key):
            refuse("one env of the batch cannot run alone", "Use the pipe that holds it")
        return self.blank() if self.params is None else self.params

    def init(self, key: chex.PRNGKey) -> tuple[Sent, TimeStep]:
        return Sent(neutral(self.action_spec), jnp.int32(STARTED)), self._shown(key)

    def step(self, key: chex.PRNGKey, state: Sent, action: PyTree) -> tuple[Sent, TimeStep]:
        return Sent(action, state.number + 1), self._shown(key)

    def backend_state(self, state: PyTree) -> NoReturn:
        refuse("its state cannot be read", "Put what you need into its observation or its info")

    def with_backend_state(self, state: PyTree, backend_state: PyTree) -> NoReturn:
        refuse("its state cannot be changed", "Change it in a Gymnasium wrapper")

    def with_params(self, params: PyTree) -> NoReturn:
        refuse("it has no parameters", "Set them when you make it")

    def start_through(self, run: Pass, key: chex.PRNGKey) -> tuple[Any, TimeStep]:
        tickets, shown = self.reset_all(key)
        state, timestep = run(shown, None)
        return state._replace(env=jnp.where(state.env.number == STARTED, tickets, -1)), timestep

    def step_through(self, run: Pass, tickets: jax.Array) -> tuple[Any, TimeStep]:
        unsent = Sent(neutral(self.action_spec), jnp.int32(0))
        # With an ending, so that a transform that would reset the env gives itself away.
        ended = self.blank()._replace(terminated=jnp.asarray(True), valid=jnp.asarray(True))
        ended, unsent = repeated((ended, unsent), len(tickets))
        sent = jax.lax.stop_gradient(run(ended, unsent)[0].env)
        tickets, shown = self.step_all(jnp.where(sent.number == 1, tickets, -1), sent.action)
        state, timestep = run(shown, unsent)
        return state._replace(env=tickets), timestep


def refuse(what: str, fix: str) -> NoReturn:
    raise ValueError(f"This env runs on the host, all of its batch at once, so {what}. {fix}.")


def check_transforms(transforms: tuple[Any, ...]) -> None:
    for transform in transforms:
        if transform.stage == "reset":
            refuse(f"it resets itself, and cannot take {transform!r}", "Remove that")
        if transform.stage == "timing":
            refuse(
                f"{transform!r} cannot decide when one env steps or ends",
                "Skip frames, limit time and add endings inside the vector env",
            )
