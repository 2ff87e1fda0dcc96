"""Runs a pipe's own layers over a tape, which records actions and plays back readings.

So no transform needs a second implementation for the robot.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, repeated, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.specs import conform, shapes_of
from jaxframes.core.timestep import FLAGS, TimeStep, map_observations
from jaxframes.core.transform import Pair, Transform
from jaxframes.deploy.packing import SCOPE
from jaxframes.deploy.reading import Reading
from jaxframes.deploy.rings import oldest_first, with_known_counters
from jaxframes.deploy.roles import Role, roles_of
from jaxframes.pipe.base_layer import layers_of, start_shapes
from jaxframes.pipe.batch import with_own_params
from jaxframes.pipe.layer import Layer, layers_in, with_setup
from jaxframes.pipe.pipe import Pipe
from jaxframes.pipe.setup import ChoosesLevels
from jaxframes.pipe.sim_only import on_robot
from jaxframes.pipe.state import nest, unnest

Readings = Callable[[jax.Array], PyTree]  # The reading that follows a number of commands.


class Unseen(NamedTuple):
    """What only the simulator has. It is traced, to prove that no command depends on it."""

    key: jax.Array
    state: PyTree
    params: tuple[PyTree, PyTree]  # Those that are one env's own, and the state of any `Levels`.
    timesteps: list[TimeStep]  # The bare env's, and then each layer's.


class Commands(NamedTuple):
    commands: PyTree
    length: jax.Array


class _Tape(Transform):
    """Stands in for the bare env, which it never steps."""

    leaf_fields = ("start", "shown")

    def __init__(self, env_state: PyTree, blank: Commands, shown: TimeStep) -> None:
        self.start, self.shown = nest(env_state, [blank]), shown

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        return self.start, self.shown

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        inner, (commands, count) = state
        action = conform("the command", action, env.action_spec)
        commands = jax.tree.map(lambda rows, one: rows.at[count].set(one), commands, action)
        return (inner, Commands(commands, count + 1)), self.shown


class _Played(Layer):
    """A layer in which no episode ends, and which has the specs that it had in training."""

    def __init__(
        self,
        inner: Env,
        transform: Transform,
        trained: Layer,
        show: Callable[[Pair, TimeStep], TimeStep],
        label: str,
        unseen: TimeStep,
    ) -> None:
        super().__init__(inner, transform)
        self.trained, self.show, self.label = trained, show, label
        self.ending = {name: getattr(unseen, name) for name in FLAGS[1:]}
        self.reset_mode, self.time_limit = None, trained.time_limit
        self.draws_each_episode = self.lasts = False

    @property
    def observation_spec(self) -> PyTree:
        return self.trained.observation_spec

    @property
    def action_spec(self) -> PyTree:
        return self.trained.action_spec

    def init(self, key: jax.Array) -> tuple[Pair, TimeStep]:
        with jax.named_scope(SCOPE + self.label):
            return self._shown(*super().init(key), first=True)

    def step(self, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        with jax.named_scope(SCOPE + self.label):
            return self._shown(*super().step(key, state, action), first=False)

    def _shown(self, state: Pair, timestep: TimeStep, first: bool) -> tuple[Pair, TimeStep]:
        flags: Any = dict(
            zip(FLAGS, map(jnp.asarray, (first, not first, False, False)), strict=True)
        )
        if first and self.trained.reset_mode == "same_step":  # They were the last episode's.
            flags |= self.ending
        return state, self.show(state, timestep)._replace(**flags)


class Playback:
    """A pipe for one env, without its simulator."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe, self.roles = pipe, roles_of(pipe)
        self.on_robot = on_robot(pipe).layers[1:]
        self.labels = [repr(entry) for entry in pipe.transforms]
        self._reading = Reading(pipe, self.roles)
        self.reading_spec = self._reading.spec
        self.command_spec = pipe.layers[0].action_spec
        self.unseen = Unseen(
            key=jax.eval_shape(jax.random.key, 0),
            state=start_shapes(pipe.env)[0],
            params=(
                [x if x is None else shapes_of(x[0]) for x in pipe.batch.params],
                {
                    x.depth: x.start_shapes[0][1]
                    for x in pipe.layers
                    if isinstance(x.transform, ChoosesLevels)
                },
            ),
            timesteps=[start_shapes(layer)[1] for layer in pipe.layers],
        )

    def start(self, unseen: Unseen, reading: PyTree) -> tuple[PyTree, TimeStep, jax.Array]:
        """The layers' first states, the policy's timestep, and how many commands that took."""
        outermost = self._outermost(unseen, lambda _: reading, self._blank(1))
        state, timestep = outermost.init(unseen.key)
        recording, *own = unnest(state, len(self.pipe.layers))[1]
        return oldest_first(own), timestep, recording.length

    def step(
        self, unseen: Unseen, own: PyTree, action: PyTree, readings: Readings, room: int
    ) -> tuple[PyTree, TimeStep, Commands]:
        """One step of the pipe, with `room` for that many commands."""
        blank, own = self._blank(room), with_known_counters(self.on_robot, own)
        state = nest(unseen.state, [blank, *own])
        state, timestep = self._outermost(unseen, readings, blank).step(unseen.key, state, action)
        recording, *own = unnest(state, len(self.pipe.layers))[1]
        return oldest_first(own), timestep, recording

    def _blank(self, room: int) -> Commands:
        return Commands(repeated(zeros_like(self.command_spec), room), jnp.zeros((), jnp.int32))

    def _trained(self, unseen: Unseen) -> list[Layer]:
        """The layers as one env ran them in training, on its own parameters and its level's."""
        (own, levels), layers = unseen.params, list(self.pipe.layers)
        if jax.tree.leaves(own):
            layers = layers_of(with_own_params(self.pipe.env, own), self.pipe.transforms)
        for depth, state in levels.items():
            chooser: Any = layers[depth - 1].transform
            beneath = with_setup(layers[depth - 2], level=chooser.level(state))
            layers[: depth - 1] = list(layers_in(beneath))[::-1]
        return layers

    def _outermost(self, unseen: Unseen, readings: Readings, blank: Commands) -> Layer:
        trained, labels = self._trained(unseen), ["the env", *self.labels]
        roles = [Role.KEPT, *self.roles]
        transforms: list[Transform] = [_Tape(unseen.state, blank, unseen.timesteps[0])]
        transforms += [on_robot(layer.transform) for layer in trained[1:]]

        def show(i: int, runs: bool, state: Pair, timestep: TimeStep) -> TimeStep:
            own = unseen.timesteps[i]
            if not runs:  # The layers above may still expect what it would have added.
                mask = own.action_mask if roles[i] is Role.SENSOR else timestep.action_mask
                timestep = timestep._replace(
                    reward=own.reward,
                    info=own.info | timestep.info,
                    action_mask=own.action_mask if mask is None else mask,
                )
            if i not in self._reading.sensors:
                return timestep
            reading, hidden = readings(unnest(state, i + 1)[1][0].length), own.observation
            arrays = self._reading.shown(i, reading, timestep.observation, hidden)
            return map_observations(
                lambda _: jax.tree.structure(hidden).unflatten(arrays), timestep
            )

        layer = trained[0]
        for i, (role, transform) in enumerate(zip(roles, transforms, strict=True)):
            runs = role in (Role.KEPT, Role.PASSIVE, Role.BENEATH)
            hook, transform = functools.partial(show, i, runs), transform if runs else Transform()
            layer = _Played(layer, transform, trained[i], hook, labels[i], unseen.timesteps[i])
        return layer
