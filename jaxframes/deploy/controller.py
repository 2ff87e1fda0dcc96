"""A training pipe and its policy, as the one function that a robot calls at each tick."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxframes.base import checks
from jaxframes.base.trees import Numbers, PyTree, entry_path, get_entry, leaf_name, zeros_like
from jaxframes.core.env import Env, as_pipe
from jaxframes.core.policy import Policy
from jaxframes.core.specs import conform, describe
from jaxframes.core.stream import StreamTransform
from jaxframes.core.transform import Key
from jaxframes.deploy.decisions import Decisions
from jaxframes.deploy.packing import Packed
from jaxframes.deploy.playback import Playback
from jaxframes.deploy.roles import Role
from jaxframes.deploy.ticks import Ticks
from jaxframes.pipe.sim_only import sim_only_parts


class Controller(StreamTransform[Packed]):
    """For sim-to-real: maps a robot's readings to commands, as a pipe and a policy did in training.

    Call it once for each step of the bare env. It runs the pipe's own layers, and asks the policy
    every `period` calls. Where `first` is true everything restarts, the policy's state too.
    `print` shows which layers it kept.

    It leaves out what is marked `SimOnly`, and what concerns only rewards, endings and resets. A
    `Rewrite` that changes the observation is the sensor, and the reading is shaped like its output.
    An entry that it only passes on is read as the bare env gives it, and keeps the layers beneath.
    Entries on which no command depends, such as a critic's, may be left out.

    Args:
        env: The training pipe, with its normalizers frozen. Any batch size is ignored.
        policy: `policy(key, timestep, policy_state)`, as `rollout` takes it, for one env. It is
            given `key=None`.
        policy_state: A recurrent policy's first state.
        noise_shape: For a policy that samples. In place of its key, it is then given standard
            normal float32 of this shape. Each call takes that as `noise=`, or draws it from `key=`.

    Attributes:
        period: How many calls one decision lasts.
        reading_spec: The spec of a whole reading.
        noise_shape: As given, as a tuple or None.

    Raises:
        ValueError: For a random layer that is not marked, a live normalizer of observations, a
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

    def __init__(
        self,
        env: Env,
        policy: Policy,
        *,
        policy_state: PyTree = None,
        noise_shape: int | Sequence[int] | None = None,
    ) -> None:
        self.noise_shape, self.stochastic = None, noise_shape is not None
        if noise_shape is not None:
            sizes = np.atleast_1d(noise_shape).tolist()
            self.noise_shape = tuple(checks.count("noise_shape", size) for size in sizes)
        playback, policy = Playback(as_pipe(env)), checks.function("policy", policy)
        decisions = Decisions(playback, policy, policy_state, self.noise_shape)
        ticks = Ticks(decisions)
        self.period, self.reading_spec = decisions.period, playback.reading_spec
        self._read, self._state = decisions.read, ticks.shapes
        self._text = _description(decisions)
        self._tick = jax.jit(lambda *inputs: ticks.tick(*inputs))

    def init(
        self, x: PyTree, *, key: Key = None, noise: Numbers | None = None
    ) -> tuple[Packed, PyTree]:
        """Starts with the reading `x`, and returns `(state, command)`."""
        return self.step(zeros_like(self._state), x, True, key=key, noise=noise)

    def step(
        self,
        state: Packed,
        x: PyTree,
        first: ArrayLike = False,
        *,
        key: Key = None,
        noise: Numbers | None = None,
    ) -> tuple[Packed, PyTree]:
        """Takes the reading that followed the last command, and returns `(state, command)`.

        The state is a dict of flat arrays. With `first` true, zeros will do. Only a call that
        starts a decision uses its noise.
        """
        x, noise = x if isinstance(x, _WithNoise) else (x, noise)
        state, first = conform("state", state, self._state), checks.flags("first", first, ())
        return self._tick(state, self._needed(x), first, self._noise(key, noise))

    def offline(
        self, xs: PyTree, first: Numbers, *, time_axis: int = 0, noise: Numbers | None = None
    ) -> PyTree:
        """The commands for a log of readings, and of the `noise` that came with each."""
        logged = xs if noise is None and not self.stochastic else _WithNoise(xs, noise)
        return self._replace(stochastic=False)._on_stored(first, time_axis, logged)  # noqa: SLF001

    def _noise(self, key: Key, noise: Numbers | None) -> jax.Array | None:
        if self.noise_shape is None:
            if noise is not None:
                raise ValueError("noise is given, but noise_shape=None. Pass that to Controller.")
            return None
        if (noise is None) == (key is None):
            raise ValueError(
                f"The policy samples, so pass either noise= of shape {self.noise_shape}, or key= "
                "to draw it from."
            )
        if noise is None:
            return jax.random.normal(checks.key(key), self.noise_shape, jnp.float32)
        return conform("noise", noise, jax.ShapeDtypeStruct(self.noise_shape, jnp.float32))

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


class _WithNoise(NamedTuple):
    """One value of a log, for a controller that samples."""

    reading: PyTree
    noise: Numbers | None


def _description(decisions: Decisions) -> str:
    playback = decisions.playback
    rows = [("reading", describe(playback.reading_spec))]
    paths = [path for path, _ in jax.tree.leaves_with_path(playback.reading_spec)]
    if unread := [path for path, read in zip(paths, decisions.read, strict=True) if not read]:
        rows.append(("not read", ", ".join(leaf_name("reading", path) for path in unread)))
    if decisions.noise is not None:
        rows.append(("noise", describe(decisions.noise)))
    for entry, role in zip(playback.pipe.transforms, playback.roles, strict=True):
        in_part = role is Role.KEPT and sim_only_parts(entry)
        rows.append((repr(entry), role.value + (", without its SimOnly parts" if in_part else "")))
    rows.append(("command", describe(playback.command_spec)))
    width = max(len(label) for label, _ in rows)
    lines = (f"  {label:{width}}  {text}" for label, text in rows)
    return "\n".join([f"Controller(period={decisions.period})", *lines])
