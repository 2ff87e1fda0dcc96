"""How the layers above want the bare env to run: on which parameters, and from which start."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep

# Moves a start: `(bare env, key, its state, its first timestep) -> (state, timestep)`.
Move = Callable[[Env, jax.Array, PyTree, TimeStep], tuple[PyTree, TimeStep]]


class Level(NamedTuple):
    """One level, as the bare env runs it."""

    # For each leaf of the parameters: whether the level sets it, which may be traced, and to what.
    settings: Sequence[tuple[Any, PyTree]] = ()
    seed: jax.Array | None = None  # Of the key that the env starts from.
    move: Move | None = None  # To a stored state, before any other move.

    def applied_to(self, params: PyTree) -> PyTree:
        def chosen(setting: tuple[Any, PyTree], own: PyTree) -> PyTree:
            is_set, value = setting
            if isinstance(is_set, bool):  # A Python number then stays one.
                return value if is_set else own
            with jax.numpy_dtype_promotion("standard"):  # 9.81 may stand for 10.
                return jnp.where(is_set, value, own)

        leaves, structure = jax.tree.flatten(params)
        return structure.unflatten(map(chosen, self.settings, leaves))


class ChoosesLevels(abc.ABC):
    """A transform whose own state says which level its env is on."""

    @property
    @abc.abstractmethod
    def sets_params(self) -> Sequence[Any]:
        """For each leaf of the env's parameters, whether a level sets it. Empty if none can."""

    @abc.abstractmethod
    def level(self, own: PyTree) -> Level:
        """The level of the episode in which `own` is its state."""


class Setup(NamedTuple):
    """Only the innermost layer reads it. Each source of parameters overrides the one before it."""

    drawn: PyTree = None  # An earlier episode's parameters, in place of a new draw by `randomize`.
    task: Mapping[str, PyTree] = {}  # The fields of its state that hold for this episode too.
    level: Level = Level()  # What `Levels` chose.
    params: PyTree = None  # What a transform gave to `with_params`.
    moves: tuple[Move, ...] = ()  # The chosen starts, the innermost first.
    viewer: int | None = None  # The player to whom a game's last position is shown.

    def before_draws(self, bare: Env) -> Env:
        """The env on the parameters that are known without its state. Specs follow from these."""
        if self.params is not None:
            return bare.with_params(self.params)
        bare = bare if self.drawn is None else bare.with_params(self.drawn)
        return bare.with_params(self.level.applied_to(bare.params)) if self.level.settings else bare

    def resolved(self, bare: Env, state_of: Callable[[Env], PyTree]) -> Env:
        """The env on this episode's parameters. `state_of(env)` gives a state with its draws."""
        is_free = self.params is None and self.drawn is None
        if not (is_free and self.level.settings and bare.draws_each_episode):
            return self.before_draws(bare)
        drawing = bare._replace(params=self.level.applied_to(bare.params))
        return bare.with_params(self.level.applied_to(drawing.backend_params(state_of(drawing))))
