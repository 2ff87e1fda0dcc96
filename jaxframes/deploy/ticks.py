"""Counts through a decision, one call at a time."""

import itertools

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, indexed, zeros_like
from jaxframes.core.specs import shapes_of
from jaxframes.deploy.decisions import Decisions, Memory, Noise
from jaxframes.deploy.packing import Packed, Packing


class Ticks:
    """Most ticks only take the next of the commands that it planned."""

    def __init__(self, decisions: Decisions) -> None:
        self.decisions, period = decisions, decisions.period
        self.memory = Packing(decisions.memory, decisions.remembered)
        # With feedback, each command must wait for its reading.
        self.plan = None
        if period > 1 and not decisions.has_feedback:
            command = shapes_of(decisions.playback.command_spec)
            self.plan = jax.tree.map(lambda x: x.update(shape=(period, *x.shape)), command)
        # The tick is one-hot, so that counting is one more move of elements and no arithmetic.
        phase = jax.ShapeDtypeStruct((period if period > 1 else 0,), jnp.float32)
        self.packing = Packing((phase, self.plan, self.memory.shapes))
        tapes = itertools.compress(jax.tree.leaves(decisions.tape), decisions.read)
        self.tapes = {f"readings_{i}": x for i, x in enumerate(tapes)} if period > 1 else {}
        self.shapes = self.packing.shapes | self.tapes

    def tick(
        self, state: Packed, read: list[jax.Array], first: jax.Array, noise: Noise
    ) -> tuple[Packed, PyTree]:
        decisions, period = self.decisions, self.decisions.period
        phase, plan, memory = self.packing.unpack(state)
        # The number of the command that this reading follows, within its decision.
        number = phase.argmax() if period > 1 else 0
        old_tapes = [state[name] for name in self.tapes] or [x[None] for x in read]
        tapes = [rows.at[number].set(x) for rows, x in zip(old_tapes, read, strict=True)]

        unseen = zeros_like(decisions.playback.unseen)
        reading = self._whole(read, decisions.reading)

        def begin(memory: Memory) -> tuple[Packed, PyTree]:
            commands = decisions.commands(unseen, memory, zeros_like(decisions.tape))
            plan = None if self.plan is None else commands
            new = jnp.arange(len(phase)) == 0, plan, self.memory.pack(memory)
            return self.packing.pack(new), indexed(commands, 0)

        def decide() -> tuple[Packed, PyTree]:
            # The policy is in both branches, so that in each the layers' flags are constants.
            last = self.memory.unpack(memory), self._whole(old_tapes, decisions.tape)
            return jax.lax.cond(
                first,
                lambda: begin(decisions.start(unseen, reading, noise)),
                lambda: begin(decisions.go_on(unseen, *last, reading, noise)),
            )

        def follow() -> tuple[Packed, PyTree]:
            if self.plan is None:
                tape = self._whole(tapes, decisions.tape)
                commands = decisions.commands(unseen, self.memory.unpack(memory), tape)
                rest, command = None, indexed(commands, number + 1)
            else:
                rest = jax.tree.map(lambda x: jnp.roll(x, -1, 0), plan)
                command = indexed(rest, 0)
            return self.packing.pack((jnp.roll(phase, 1), rest, memory)), command

        if period == 1:
            return decide()
        new, command = jax.lax.cond(first | (phase[-1] > 0), decide, follow)
        return new | dict(zip(self.tapes, tapes, strict=True)), command

    def _whole(self, arrays: list[jax.Array], like: PyTree) -> PyTree:
        """A reading or a tape, with zeros for the entries that no command depends on."""
        leaves, structure = jax.tree.flatten(zeros_like(like))
        given = iter(arrays)
        pairs = zip(leaves, self.decisions.read, strict=True)
        return structure.unflatten(next(given) if is_read else zeros for zeros, is_read in pairs)
