"""What only some of the library's envs and transforms can do."""

import abc
from typing import Self

import jax

from jaxframes.base.trees import PyTree


class Observing(abc.ABC):
    """An env that can give the observation of a state that it did not reach by itself."""

    observes_as_it_starts = False  # Whether `observed_anew` is known to agree with `init`.

    @abc.abstractmethod
    def observed_anew(self, key: jax.Array, state: PyTree) -> tuple[PyTree, tuple[PyTree, PyTree]]:
        """The state with any observation in it brought up to date, and `(observation, mask)`."""


class Seated(abc.ABC):
    """A game of turns that can show its last position to any player."""

    @property
    @abc.abstractmethod
    def alternates(self) -> bool:
        """Whether two players strictly take turns."""

    @abc.abstractmethod
    def seen_by(self, player: int) -> Self:
        """A copy whose endings are shown to that player."""


class DrawsTask(abc.ABC):
    """An env that draws its task into its state, which is a record with a `replace` method."""

    @property
    @abc.abstractmethod
    def task_fields(self) -> tuple[str, ...]:
        """The fields of the backend's state that are the task."""


class OnImages:
    """A stream that blends or cuts along some axes of each array."""

    axes: tuple[int, ...]  # Those axes, which may count from the end.
