"""What a replay buffer holds, and how it is read.

Each env has two rings. `frames` holds each observation's newest frame once, final frames among the
rest, so a stack is a run of neighbours. `rows` holds one row for each timestep that was added.
Endings take a second frame, so short episodes lap the frames first, and push out the oldest steps.

The steps that can start a draw are listed in order. Each env's are then one stretch of its list,
and a draw needs no search and no second try.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, Tree
from jaxframes.core.specs import printed_by_shapes
from jaxframes.replay.priorities import Priorities

CLIPPED: dict[str, Any] = {"mode": "clip", "wrap_negative_indices": False}
# The parts of `links`. Each is a ring as long as the frames.
SLOTS = 0  # By a step's rank: the slot of its row.
ENDS = 1  # By episode: twice the rank after its last step, and 1 if that has no final frame.
RANKS = 2  # By frame: the rank of the first step that was taken from it or from a later one.
NUM_LINKS, NUM_WORDS, NUM_FLAGS = 3, 4, 7
MAX_CAPACITY = 2**29  # An index must tell a step from the one that overwrites it.
MAX_INDEX = 2**31 - 1  # JAX gathers by int32.
MAX_AGE = 2 ** (31 - NUM_FLAGS) - 1


class Row(NamedTuple):
    """An observation, and the step that was taken from it. It is stored as four integers."""

    frame: jax.Array  # These three are places in rings as long as the frames.
    rank: jax.Array
    episode: jax.Array
    age: jax.Array  # How many of the frames before it are of its episode.
    has_start: jax.Array  # False for an episode that was joined after its start.
    is_last: jax.Array  # No step follows from this observation.
    listed: jax.Array  # The step is valid, and both its observations can be rebuilt.
    terminated: jax.Array
    truncated: jax.Array
    restarts: jax.Array  # The step's timestep is `first`.
    has_successor: jax.Array  # The next frame is the step's own successor.

    @property
    def first(self) -> jax.Array:
        return self.has_start & (self.age == 0)

    @property
    def words(self) -> list[jax.Array]:
        flags = (x.astype(jnp.int32) << i for i, x in enumerate(self[-NUM_FLAGS:]))
        return [*self[:3], sum(flags, self.age << NUM_FLAGS)]

    def packed(self) -> jax.Array:
        return jnp.stack(self.words, axis=-1)

    @classmethod
    def unpacked(cls, words: jax.Array) -> "Row":
        frame, rank, episode, marks = jnp.unstack(words, axis=-1)
        flags = (marks & 2**i > 0 for i in range(NUM_FLAGS))
        return cls(frame, rank, episode, marks >> NUM_FLAGS, *flags)


@printed_by_shapes
class ReplayState(NamedTuple):
    """A buffer's state. `rows` and `columns` are `[time, envs, ...]`, and the rest `[envs, ...]`.

    Attributes:
        num_added: How many timesteps were added. It wraps around after about `2**31 / num_envs`,
            which does no harm.
        frames: The ring of frames, and `masks` the legal actions of each, or None.
        head: The `Row` of each env's latest observation, from which no step was taken yet.
        rows: The ring of packed `Row`s.
        columns: The action, the reward and what the options store, beside each row.
        links: The rings `SLOTS`, `ENDS` and `RANKS`, end to end, so that one write serves them all.
        priorities: The sum trees, or None where draws are uniform.
    """

    num_added: jax.Array
    frames: PyTree
    masks: PyTree
    head: jax.Array
    rows: jax.Array
    columns: dict[str, PyTree]
    links: jax.Array
    priorities: Priorities | None


def num_frames(length: int, num_endings: int, reach: int) -> int:
    """Enough for the whole stacks before and after each of `length` steps."""
    return reach + length + num_endings + 1


def period_of(num_envs: int, length: int) -> int:
    """`num_added` counts as many whole laps of the rows as an index can tell apart."""
    return 2**31 // max(num_envs, 2) // length * length


class View:
    """Reads a state whose stacks look `reach` steps back."""

    def __init__(self, state: ReplayState, reach: int) -> None:
        self.state, self.reach, self.head = state, reach, Row.unpacked(state.head)
        self.length, self.num_envs = state.rows.shape[:2]
        self.num_frames = state.links.shape[1] // NUM_LINKS
        self.period = period_of(self.num_envs, self.length)

    def wrapped(self, place: jax.Array) -> jax.Array:
        """A place in a ring as long as the frames, from one that is less than a lap outside."""
        return wrapped(place, self.num_frames)

    def row(self, env: jax.Array, slot: jax.Array) -> Row:
        return Row.unpacked(at(self.state.rows, slot, env))

    def rows_back(self, count: int) -> Row:
        """Each env's row from `count` adds ago. One that was never written is not listed."""
        return Row.unpacked(self.state.rows[(self.state.num_added - count) % self.length])

    def link(self, part: int, env: jax.Array, place: jax.Array) -> jax.Array:
        return at(self.state.links, env, part * self.num_frames + self.wrapped(place))

    def each_link(self, part: int, place: jax.Array) -> jax.Array:
        """`link` for every env, which a sharded batch reads on its own devices."""
        read = jax.vmap(lambda ring, place: ring.at[place].get(**CLIPPED))
        return read(self.state.links, part * self.num_frames + self.wrapped(place))

    @functools.cached_property
    def num_held(self) -> jax.Array:
        """For each env, how many listed steps still have their rows and all their frames."""
        by_rows = self.rows_back(self.length).rank
        by_frames = self.each_link(RANKS, self.head.frame + 1 + self.reach)
        return jnp.minimum(*(self.wrapped(self.head.rank - x) for x in (by_rows, by_frames)))

    def holds(self, env: jax.Array, row: Row) -> jax.Array:
        return row.listed & (self.wrapped(self.head.rank[env] - row.rank) <= self.num_held[env])

    def steps_left(self, env: jax.Array, row: Row) -> tuple[jax.Array, jax.Array]:
        """The steps in its episode from this one on, and 1 if the last has no final frame."""
        head = Row.unpacked(self.state.head[env])
        end = jnp.where(
            row.episode == head.episode, 2 * head.rank, self.link(ENDS, env, row.episode)
        )
        return self.wrapped((end >> 1) - row.rank), end & 1

    def index(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        """Names a step, apart from those that will overwrite it."""
        cursor = self.state.num_added % self.length
        number = self.state.num_added - cursor + slot - jnp.where(slot < cursor, 0, self.length)
        return wrapped(number, self.period) * self.num_envs + env

    def located(self, index: jax.Array, ahead: Any = 0) -> tuple[jax.Array, ...]:
        """The env and slot of the row `ahead` of an index's, and whether it is still there."""
        number, env = jnp.divmod(index, self.num_envs)
        age = (self.state.num_added - 1 - number - ahead) % self.period
        return env, (number + ahead) % self.length, (index >= 0) & (age < self.length)


def at(rings: Tree, *index: jax.Array) -> Tree:
    """Reads rings by their first two axes. Flattened, a sharded ring would be sent whole."""
    return jax.tree.map(lambda ring: ring.at[index].get(**CLIPPED), rings)


def wrapped(place: jax.Array, size: int | jax.Array) -> jax.Array:
    """`place % size` without a division, for a place that is less than a lap outside."""
    return jnp.where(place < 0, place + size, jnp.where(place < size, place, place - size))
