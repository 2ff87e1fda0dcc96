"""A training pipe and its policy, as the one function that a robot calls at each tick."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, entry_path, get_entry, leaf_name, zeros_like
from jaxframes.core.env import Env, require_env
from jaxframes.core.specs import conform, describe, shapes_of
from jaxframes.core.stream import StreamTransform
from jaxframes.core.transform import Key
from jaxframes.data.rollout import Policy
from jaxframes.deploy.decisions import Decisions, Memory
from jaxframes.deploy.packing import Packed, Packing
from jaxframes.deploy.playback import Playback
from jaxframes.deploy.roles import Role
from jaxframes.pipe.sim_only import sim_only_parts


class Controller(StreamTransform[Packed]):
    """Maps a robot's readings to its commands, exactly as a pipe and a policy did in training.

    Call it once for each step of the bare env. It runs the pipe's own layers, and asks the policy
    every `period` calls. Where `first` is true everything restarts, the policy's state too.
    `print` shows which layers it kept.

    It leaves out what is marked `SimOnly`, and what concerns only rewards, endings and resets. A
    `Rewrite` that changes the observation is the sensor, and the reading is shaped like its output.
    An entry that it only passes on is read as the bare env gives it, and keeps the layers beneath.
    Entries on which no command depends, such as a critic's, may be left out.

    Args:
        env: The training pipe, with its normalisers frozen. Any batch size is ignored.
        policy: `policy(key, timestep, policy_state)`, as `rollout` takes it, for one env. It is
            given `key=None`.
        policy_state: A recurrent policy's first state.

    Attributes:
        period: How many calls one decision lasts.
        reading_spec: The spec of a whole reading.

    Raises:
        ValueError: For a random layer that is not marked, a live normaliser of observations, a
            layer that starts episodes as no robot could, a policy that uses its key, or a command
            that depends on what only a simulator has, such as the reward.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(
    ...     jf.FrameSkip(2, interpolation="linear"), jf.SimOnly(jf.Noise(0.1)), jf.AutoReset()
    ... )
    >>> controller = jf.Controller(env, lambda key, timestep, _: -timestep.observation[2:])
    >>> readings = jnp.array([[1.0, 0.0, speed] for speed in (0, 0, 2, 2)])
    >>> controller.offline(readings, first=[1, 0, 0, 0])[2:, 0].tolist()
    [-1.0, -2.0]
    """

    takes_pytrees = True
    static_fields = ("reading_spec",)

    def __init__(self, env: Env, policy: Policy, *, policy_state: PyTree = None) -> None:
        require_env(env)
        playback = Playback(env.pipe())
        decisions = Decisions(playback, checks.function("policy", policy), policy_state)
        ticks = _Ticks(decisions)
        self.period, self.reading_spec = decisions.period, playback.reading_spec
        self._read, self._state = decisions.read, ticks.shapes
        self._text = _description(decisions)
        self._tick = jax.jit(lambda *inputs: ticks.tick(*inputs))

    def init(self, x: PyTree, *, key: Key = None) -> tuple[Packed, PyTree]:
        """Starts with the reading `x`, and returns `(state, command)`."""
        return self.step(zeros_like(self._state), x, True)

    def step(
        self, state: Packed, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[Packed, PyTree]:
        """Takes the reading that followed the last command, and returns `(state, command)`.

        The state is a dict of flat arrays. With `first` true, zeros will do.
        """
        state = conform("state", state, self._state)
        return self._tick(state, self._needed(x), checks.flags("first", first, ()))

    def _needed(self, reading: PyTree) -> list[jax.Array]:
        """The checked arrays of `reading` that the commands depend on."""
        arrays: list[Any] = []
        specs = jax.tree.leaves_with_path(self.reading_spec)
        for (path, spec), is_read in zip(specs, self._read, strict=True):
            name = leaf_name("reading", path)
            try:
                given = get_entry(reading, entry_path(path))
            except ValueError:
                given = None
            if given is None and is_read:
                raise ValueError(f"{name} is missing. Pass {describe(self.reading_spec)}.")
            arrays += [given if given is None else conform(name, given, spec)] * is_read
        return arrays

    def __repr__(self) -> str:
        return self._text


class _Ticks:
    """Counts through a decision. Most ticks only take the next of the commands that it planned."""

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

    def tick(self, state: Packed, read: list[jax.Array], first: jax.Array) -> tuple[Packed, PyTree]:
        decisions, period = self.decisions, self.decisions.period
        phase, plan, memory = self.packing.unpack(state)
        # The number of the command that this reading follows, within its decision.
        number = phase.argmax() if period > 1 else 0
        old_tapes = [state[name] for name in self.tapes] or [x[None] for x in read]
        tapes = [rows.at[number].set(x) for rows, x in zip(old_tapes, read, strict=True)]

        unseen, reading = (
            zeros_like(decisions.playback.unseen),
            self._whole(read, decisions.reading),
        )

        def begin(memory: Memory) -> tuple[Packed, PyTree]:
            commands = decisions.commands(unseen, memory, zeros_like(decisions.tape))
            plan = None if self.plan is None else commands
            new = jnp.arange(len(phase)) == 0, plan, self.memory.pack(memory)
            return self.packing.pack(new), jax.tree.map(lambda x: x[0], commands)

        def decide() -> tuple[Packed, PyTree]:
            # The policy is in both branches, so that in each the layers' flags are constants.
            last = self.memory.unpack(memory), self._whole(old_tapes, decisions.tape)
            return jax.lax.cond(
                first,
                lambda: begin(decisions.start(unseen, reading)),
                lambda: begin(decisions.go_on(unseen, *last, reading)),
            )

        def follow() -> tuple[Packed, PyTree]:
            if self.plan is None:
                tape = self._whole(tapes, decisions.tape)
                commands = decisions.commands(unseen, self.memory.unpack(memory), tape)
                rest, command = None, jax.tree.map(lambda x: x[number + 1], commands)
            else:
                rest = jax.tree.map(lambda x: jnp.roll(x, -1, 0), plan)
                command = jax.tree.map(lambda x: x[0], rest)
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


def _description(decisions: Decisions) -> str:
    playback = decisions.playback
    rows = [("reading", describe(playback.reading_spec))]
    paths = [path for path, _ in jax.tree.leaves_with_path(playback.reading_spec)]
    if unread := [path for path, read in zip(paths, decisions.read, strict=True) if not read]:
        rows.append(("not read", ", ".join(leaf_name("reading", path) for path in unread)))
    for entry, role in zip(playback.pipe.transforms, playback.roles, strict=True):
        in_part = role is Role.KEPT and sim_only_parts(entry)
        rows.append((repr(entry), role.value + (", without its SimOnly parts" if in_part else "")))
    rows.append(("command", describe(playback.command_spec)))
    width = max(len(label) for label, _ in rows)
    lines = (f"  {label:{width}}  {text}" for label, text in rows)
    return "\n".join([f"Controller(period={decisions.period})", *lines])
