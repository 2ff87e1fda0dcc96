"""A batch of envs that lives on the host, beneath transforms that are written for one env.

A host call cannot run under `vmap`, so a step traces the transforms twice. The first pass only
finds the actions that reach the bottom. After the one host call, the second pass plays back what
the host gave. The rest of the first pass is dropped, with its prints and logs, and XLA merges what
the two share.
"""

import abc
import functools
from collections.abc import Sequence
from typing import NoReturn

import jax

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, repeated
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep
from jaxframes.internals.partial_runs import silently
from jaxframes.pipe.base_layer import layers_of
from jaxframes.pipe.batch import Batch, Call
from jaxframes.pipe.layer import AnyTransform
from jaxframes.pipe.report import join_report, split_report
from jaxframes.pipe.state import PipeState

ALONE = "one env of the batch cannot run alone", "Use the pipe that holds it"


class HostEnv(Env):
    """One env of a batch on the host, as the transforms see it.

    It shows `params`, a timestep, and its state is the last action. The host keeps the real state.
    A pipe's state holds a ticket instead, which the host checks.
    """

    leaf_fields = ("params",)

    @abc.abstractmethod
    def reset_all(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Resets the host's batch, and returns a ticket for each env and their timesteps."""

    @abc.abstractmethod
    def step_all(self, tickets: jax.Array, action: PyTree) -> tuple[jax.Array, TimeStep]:
        """Steps it, or raises if the tickets are not the latest."""

    @abc.abstractmethod
    def blank(self) -> TimeStep:
        """One env's timestep, of zeros."""

    def init(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        return self.step(key, None, neutral(self.action_spec))

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        if self.params is None and not checks.is_traced(key):
            _refuse(*ALONE)
        return action, self.blank() if self.params is None else self.params

    def pipe(self, *transforms: AnyTransform) -> NoReturn:
        _refuse(*ALONE)

    def backend_state(self, state: PyTree) -> NoReturn:
        _refuse("its state cannot be read", "Put what you need into its observation or its info")

    def with_backend_state(self, state: PyTree, backend_state: PyTree) -> NoReturn:
        _refuse("its state cannot be changed", "Change it in a Gymnasium wrapper")

    def with_params(self, params: PyTree) -> NoReturn:
        _refuse("it has no parameters", "Set them when you make it")


class HostBatch(Batch):
    def require_device(self, what: str, fix: str) -> NoReturn:
        _refuse(what, fix)

    def run(
        self, env: Env, transforms: Sequence[AnyTransform], state: PipeState | None, call: Call
    ) -> tuple[PipeState, TimeStep]:
        assert isinstance(env, HostEnv)
        for entry, layer in zip(transforms, layers_of(env, transforms)[1:], strict=True):
            if not layer.stream and not layer.effects.in_step:
                _refuse(
                    f"{entry!r} cannot reset it, or step it other than once for each step",
                    "Do that inside the vector env",
                )

        def over(state: PipeState | None, shown: TimeStep) -> tuple[PipeState, TimeStep]:
            showing = Batch(self.size, jax.tree.leaves(shown), None)
            again = call[0], jax.random.clone(call[1]), *call[2:]  # Both passes must draw alike.
            return showing.run(env._replace(params=shown), transforms, state, again)

        if state is None:
            run, (tickets, shown) = functools.partial(over, None), env.reset_all(call[1])
        else:
            unsent, blank = repeated((neutral(env.action_spec), env.blank()), self.size)
            tickets, report = split_report(state.env)
            run = functools.partial(over, state._replace(env=join_report(unsent, report)))
            action = silently(lambda: split_report(run(blank)[0].env)[0], _require_pure_actions)
            tickets, shown = env.step_all(tickets, jax.lax.stop_gradient(action))
        state, timestep = run(shown)
        return state._replace(env=join_report(tickets, split_report(state.env)[1])), timestep


def _refuse(what: str, fix: str) -> NoReturn:
    raise ValueError(f"This env runs on the host, all of its batch at once, so {what}. {fix}.")


def _require_pure_actions(primitives: set[str]) -> None:
    if primitives & {"io_callback", "get", "swap", "freeze"}:
        raise ValueError(
            "A transform takes an action from an io_callback or through a jax.Ref, but the actions "
            "for an env on the host are found in a pass of their own. Do that in the policy."
        )
