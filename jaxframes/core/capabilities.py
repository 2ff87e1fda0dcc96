"""What only some of the library's envs and transforms can do."""

import abc
from typing import Self


class Seated(abc.ABC):
    """A game of turns that can show its last position to any player."""

    @property
    @abc.abstractmethod
    def alternates(self) -> bool:
        """Whether two players strictly take turns."""

    @abc.abstractmethod
    def seen_by(self, player: int) -> Self:
        """A copy whose endings are shown to that player."""


class OnImages:
    """A stream that blends or cuts along some axes of each array."""

    axes: tuple[int, ...]  # Those axes, which may count from the end.
