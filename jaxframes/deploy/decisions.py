"""One decision of a policy behind a pipe, and the proof that a robot has all that it needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import (
    PyTree,
    as_arrays,
    indexed,
    leaf_name,
    new_containers,
    repeated,
    select,
    zeros_like,
)
from jaxframes.core.policy import Policy, decide
from jaxframes.core.specs import conform, shapes_of
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair
from jaxframes.deploy.packing import SCOPE
from jaxframes.deploy.playback import Playback, Unseen
from jaxframes.deploy.rings import with_ages
from jaxframes.internals.queries import depends_on, inputs_needed, reduced
from jaxframes.pipe.pipe import each_layer

Noise = jax.Array | None  # What a policy is given in place of its key.


class Memory(NamedTuple):
    """All that is known when a decision starts."""

    layers: list[PyTree]
    action: PyTree
    policy_state: PyTree


class Decisions:
    """The functions that a controller's ticks are made of.

    `tape` has a row for the reading after each of a decision's commands.

    Attributes:
        period: The number of commands in a decision.
        memory: The shapes of a `Memory`.
        remembered: For each of its leaves, whether any command depends on it.
        read: The same for each array of a reading.
        has_feedback: Whether a command depends on a reading from within its own decision.
    """

    def __init__(
        self,
        playback: Playback,
        policy: Policy,
        policy_state: PyTree,
        noise_shape: tuple[int, ...] | None,
    ) -> None:
        self.playback, self.policy, self.policy_state = playback, policy, as_arrays(policy_state)
        self.noise = None if noise_shape is None else jax.ShapeDtypeStruct(noise_shape, jnp.float32)
        self.reading, unseen = shapes_of(playback.reading_spec), playback.unseen
        layers, timestep, _ = jax.eval_shape(playback.start, unseen, self.reading)
        action = shapes_of(playback.pipe.action_spec)
        self.memory = shapes_of(Memory(layers, action, self.policy_state))
        self.period = self._period()
        self.tape = jax.eval_shape(lambda x: repeated(x, self.period), self.reading)
        self._require_no_key(timestep)
        self.remembered, self.read = self._needs()
        self.has_feedback = depends_on(
            lambda tape, a, b: self.commands(a, b, tape), self.tape, unseen, self.memory
        )

    def commands(self, unseen: Unseen, memory: Memory, tape: PyTree) -> PyTree:
        """A dry step. Each command depends only on the rows of `tape` before its own."""
        step = self.playback.step(unseen, *memory[:2], lambda n: indexed(tape, n - 1), self.period)
        return step[2].commands

    def start(self, unseen: Unseen, reading: PyTree, noise: Noise) -> Memory:
        """An episode's first decision."""
        layers, timestep, _ = self.playback.start(unseen, reading)
        return self._decide(unseen, layers, timestep, self.policy_state, noise)

    def go_on(
        self, unseen: Unseen, memory: Memory, tape: PyTree, reading: PyTree, noise: Noise
    ) -> Memory:
        """The same for the decision after the one that `reading` ends."""

        def readings(count: jax.Array) -> PyTree:
            # Where only the last is used, an export can then drop the tape.
            return select(count == self.period, reading, indexed(tape, count - 1))

        layers, timestep, _ = self.playback.step(unseen, *memory[:2], readings, self.period)
        return self._decide(unseen, layers, timestep, memory.policy_state, noise)

    def _decide(
        self, unseen: Unseen, layers: PyTree, timestep: TimeStep, policy_state: PyTree, noise: Noise
    ) -> Memory:
        # Even where the layers compute these, at a start training showed the last episode's.
        hidden = unseen.timesteps[-1]
        timestep = timestep._replace(reward=hidden.reward, info=hidden.info)
        with jax.named_scope(SCOPE + "the policy"):
            action, _, new = decide(
                self.policy, (noise, timestep, policy_state), self.memory.action
            )
        return Memory(layers, action, conform("the policy's state", new, policy_state))

    def _period(self) -> int:
        def count(unseen: Unseen, memory: Memory, reading: PyTree) -> jax.Array:
            sent = self.playback.step(unseen, *memory[:2], lambda _: reading, 1)[2].length
            return jnp.where(self.playback.start(unseen, reading)[2] == 0, sent, 0)

        period = reduced(count, self.playback.unseen, self.memory, self.reading)
        if isinstance(period, tuple) or not period:
            timing = [x for x, layer in each_layer(self.playback.pipe) if not layer.effects.in_step]
            raise ValueError(
                f"env has no fixed number of steps for each decision: among {timing}, it is "
                "random, depends on the data, or a start takes steps. Build the controller from "
                "a pipe with a fixed one, such as FrameSkip(4), or wrap that layer in SimOnly(...)."
            )
        return int(period)

    def _require_no_key(self, timestep: TimeStep) -> None:
        def run(key: jax.Array, timestep: TimeStep) -> None:
            self.policy(key, timestep, new_containers(self.policy_state))

        try:
            jax.eval_shape(run, self.noise, timestep)
        except (TypeError, ValueError, AttributeError) as error:
            try:
                jax.eval_shape(run, jax.random.key(0), timestep)
            except Exception:
                raise error from None  # The fault lies elsewhere, and shows as it is.
            raise ValueError(
                f"policy={self.policy!r} uses its key, but a controller gives it none. Pass one "
                "that takes the mean or the most likely action. To sample, pass noise_shape=, and "
                "a policy that takes normal noise of that shape in place of its key."
            ) from error

    def _needs(self) -> tuple[list[bool], list[bool]]:
        """Raises if a command depends on what a robot lacks."""

        def cycle(memory: Memory, unseen: Unseen, tape: PyTree, first: jax.Array) -> Pair:
            last = indexed(tape, -1), zeros_like(self.noise)
            new = jax.lax.cond(
                first,
                lambda: self.start(unseen, *last),
                lambda: self.go_on(unseen, memory, tape, *last),
            )
            return new, self.commands(unseen, memory, tape)

        inputs = self.memory, self.playback.unseen, self.tape, jax.ShapeDtypeStruct((), bool)
        memory, unseen, tape, _ = inputs_needed(cycle, *inputs)
        _require_none_needed(unseen)
        memory = with_ages(self.playback.on_robot, self.memory.layers, memory.layers), *memory[1:]
        return jax.tree.leaves(memory), jax.tree.leaves(tape)


def _require_none_needed(needed: Unseen) -> None:
    names = [
        leaf_name("timestep", path).replace(
            "timestep.observation", "the observation beneath the sensor"
        )
        for timestep in needed.timesteps
        for path, is_needed in jax.tree.leaves_with_path(timestep)
        if is_needed
    ]
    names += ["a random key"] * needed.key + ["the backend's state"] * any(
        jax.tree.leaves(needed.state)
    )
    if any(jax.tree.leaves(needed.params)):
        raise ValueError(
            "The commands depend on parameters that differ by env or by level, as where "
            "RescaleAction reads their bounds. Put that layer after Levels, or build the "
            "controller from a pipe that has the robot's parameters."
        )
    if names:
        raise ValueError(
            f"The commands depend on {', '.join(dict.fromkeys(names))}, which a robot's reading "
            "lacks. Put it into the observation with a Rewrite at the start of the pipe, or wrap "
            "the layer that reads it in SimOnly(...)."
        )
