"""What a replay buffer holds, how a step is written, and how it is read by time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.platforms import by_platform, in_rows
from jaxframes.base.trees import PyTree, Tree, select
from jaxframes.core.timestep import FLAGS, TimeStep
from jaxframes.replay.priorities import Priorities

CLIPPED: dict[str, Any] = {"mode": "clip", "wrap_negative_indices": False}
NO_PAST = 2**30  # The age of a slot that nothing follows from. No stored past covers it.
UNJOINED = -2  # The final number of the next slot, if that is in mid-episode.


class Slot(NamedTuple):
    """One env's timestep: the observation's newest frame, and the transition that led to it."""

    frame: PyTree
    age: jax.Array  # Steps since the episode's start, up to the stack's reach.
    unbroken: jax.Array  # How many of the slots before it hold its past, up to the same.
    first: jax.Array
    valid: jax.Array
    action: PyTree
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array
    final_number: jax.Array  # Which of this env's final frames is the successor, or negative.


class FinalFrames(NamedTuple):
    """For each env, a small ring of the last frames that resets replaced."""

    frames: PyTree
    num_saved: jax.Array
    num_expired: jax.Array  # How many of them belong to transitions that have left the buffer.

    @property
    def room(self) -> int:
        return jax.tree.leaves(self.frames)[0].shape[1]

    @property
    def _period(self) -> int:
        """Frames are numbered modulo this: as many whole laps as fit in int32."""
        return (2**31 - 1) // self.room * self.room

    def at(self, env: jax.Array, number: jax.Array) -> PyTree:
        return jax.tree.map(lambda ring: ring[env, number % self.room], self.frames)

    def after(self, number: jax.Array) -> jax.Array:
        return jnp.where(number >= self._period - 1, number - (self._period - 1), number + 1)

    def between(self, earlier: jax.Array, later: jax.Array) -> jax.Array:
        return jnp.where(later < earlier, later - earlier + self._period, later - earlier)

    @property
    def overflows(self) -> jax.Array:
        """For each env, whether a transition in the buffer has lost its final frame."""
        return self.between(self.num_expired, self.num_saved) > self.room


class ReplayState(NamedTuple):
    """A ring of slots, whose leaves are `[envs, time, ...]`, and the final frames beside it.

    Attributes:
        num_added: How many timesteps were added. It wraps around after 2**31, which does no harm.
        num_lost: For each env, how many transitions could no longer be drawn because their
            final frame was overwritten. If it grows, lower `min_episode_length`.
        columns: What the options store with each slot: extras, masks and the agents' flags.
        priorities: The sum trees, or None where draws are uniform.
    """

    slots: Slot
    cursor: jax.Array
    is_full: jax.Array
    finals: FinalFrames
    num_added: jax.Array
    num_lost: jax.Array
    columns: dict[str, PyTree]
    priorities: Priorities | None


class View:
    """Reads the store with time counted from its oldest slot."""

    def __init__(self, state: ReplayState) -> None:
        self.state, self.columns = state, state.columns
        self.priorities: Priorities = state.priorities  # type: ignore[assignment]
        self.num_envs, self.length = state.slots.age.shape
        self.filled = jnp.where(state.is_full, self.length, state.cursor)

    def slot(self, time: jax.Array) -> jax.Array:
        """For a time that the store holds. Any other is read from wherever this is clipped to."""
        slot = self.state.cursor - self.filled + time
        return jnp.where(slot < 0, slot + self.length, slot)

    def time(self, slot: jax.Array) -> jax.Array:
        return (slot - self.state.cursor + self.filled) % self.length

    def at(self, tree: Tree, env: jax.Array, time: jax.Array) -> Tree:
        slot = self.slot(time)

        def by_pair() -> Tree:
            return jax.tree.map(lambda x: x.at[env, slot].get(**CLIPPED), tree)

        def by_row() -> Tree:
            row = env.astype(jnp.uint32) * self.length + slot.astype(jnp.uint32)
            # Or a CPU works it out again for each element that it reads.
            row = jax.lax.optimization_barrier(row)
            return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2).at[row].get(**CLIPPED), tree)

        return by_platform(cpu=by_row, gpu=by_pair, tpu=by_pair)

    def steps_after(self, env: jax.Array, time: jax.Array, count: int) -> Slot:
        """The next `count` slots, without their frames. None beyond the newest is `valid`."""
        times = time[:, None] + jnp.arange(1, count + 1, dtype=jnp.int32)[None]
        steps = self.at(self.state.slots._replace(frame=None), env[:, None], times)
        return steps._replace(valid=steps.valid & (times < self.filled))

    def has_past(self, env: jax.Array, time: jax.Array) -> jax.Array:
        """Whether the frames that a slot's observation is made of are all there."""
        age, unbroken = self.at((self.state.slots.age, self.state.slots.unbroken), env, time)
        return age <= jnp.minimum(unbroken, time)

    def has_successor(self, env: jax.Array, steps: Slot) -> jax.Array:
        """False for each of `steps_after` whose final frame has been overwritten."""
        finals = self.state.finals
        saved_since = finals.between(steps.final_number, finals.num_saved[env][:, None])
        return (steps.final_number < 0) | (saved_since <= finals.room)

    def successor(self, env: jax.Array, time: jax.Array) -> PyTree:
        """The frame that the step into this slot led to, before any reset."""
        before, last = (self.at(self.state.slots, env, t) for t in (time - 1, time))
        final = self.state.finals.at(env, last.final_number)
        replaced = select(last.final_number >= 0, final, before.frame)
        return select(last.first & last.valid, replaced, last.frame)


def _slot(timestep: TimeStep, action: PyTree, **fields: jax.Array) -> Slot:
    fields |= {name: getattr(timestep, name) for name in (*FLAGS, "reward")}
    return Slot(frame=timestep.observation, action=action, **fields)


def started(
    timestep: TimeStep,
    action: PyTree,
    columns: Any,
    trees: Priorities | None,
    length: int,
    room: int,
    reach: int,
) -> ReplayState:
    """A store of one slot. The timestep holds frames in the place of observations."""
    num_envs = len(timestep.first)

    def zeros() -> jax.Array:
        return jnp.zeros(num_envs, jnp.int32)

    slot = _slot(
        timestep._replace(valid=jnp.zeros_like(timestep.valid)),
        action,
        # In mid-episode the past is unknown, so assume that a whole stack of it is missing.
        age=jnp.where(timestep.first, zeros(), reach),
        unbroken=zeros(),
        final_number=zeros() - 1,
    )

    def ring(tree: Tree, size: int) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros((num_envs, size, *x.shape[1:]), x.dtype), tree)

    state = ReplayState(
        ring(slot, length),
        cursor=jnp.zeros((), jnp.int32),
        is_full=jnp.asarray(False),
        finals=FinalFrames(ring(slot.frame, room), zeros(), zeros()),
        num_added=jnp.zeros((), jnp.int32),
        num_lost=zeros(),
        columns=ring(columns, length),
        priorities=trees,
    )
    return _written(state, slot, columns)


def added(
    state: ReplayState,
    timestep: TimeStep,
    action: PyTree,
    columns: Any,
    reach: int,
    keep_terminal: bool,
) -> ReplayState:
    """The store with one more slot, and with the final frame if a reset replaced it."""
    age, unbroken = (x[:, state.cursor - 1] for x in (state.slots.age, state.slots.unbroken))
    # After a closed slot, this one is no step, and ends any episode that was open.
    follows = age != NO_PAST
    is_unjoined = ~follows & ~timestep.first
    timestep = timestep._replace(
        valid=timestep.valid & follows, truncated=timestep.truncated | is_unjoined
    )
    saves = timestep.valid & timestep.first & (~timestep.terminated | keep_terminal)
    older = jnp.minimum(age + timestep.valid.astype(jnp.int32), reach)
    slot = _slot(
        timestep,
        action,
        age=jnp.where(timestep.first, 0, older),
        # An idle step repeats a frame, so stacks cannot be read across it.
        unbroken=jnp.where(timestep.valid, jnp.minimum(unbroken + 1, reach), 0),
        final_number=jnp.where(saves, state.finals.num_saved, jnp.where(is_unjoined, UNJOINED, -1)),
    )
    if state.priorities:
        taken_from = (state.cursor - 1) % state.slots.age.shape[1]
        drawable = timestep.valid & (age <= unbroken)
        state = state._replace(priorities=state.priorities.with_new_steps(taken_from, drawable))
    state, finals = _written(state, slot, columns), state.finals

    place = jnp.where(saves, finals.num_saved % finals.room, finals.room)
    save = jax.vmap(lambda ring, place, frame: ring.at[place].set(frame, mode="drop"))
    frames = jax.tree.map(lambda a, x: save(a, place, x), finals.frames, timestep.final_observation)
    # The transition that led to the oldest slot began in one that is gone.
    leaving = jnp.where(state.is_full, state.slots.final_number[:, state.cursor], -1)
    num_expired = jnp.where(leaving < 0, finals.num_expired, finals.after(leaving))
    lost = saves & (finals.between(num_expired, finals.num_saved) >= finals.room)
    num_saved = jnp.where(saves, finals.after(finals.num_saved), finals.num_saved)
    return state._replace(
        finals=FinalFrames(frames, num_saved, num_expired),
        num_lost=state.num_lost + lost.astype(jnp.int32),
    )


def closed(state: ReplayState) -> ReplayState:
    """The store, in which whatever is added next does not follow from the newest frame."""
    age = state.slots.age.at[:, state.cursor - 1].set(NO_PAST)
    return state._replace(slots=state.slots._replace(age=age))


def _written(state: ReplayState, slot: Slot, columns: Any) -> ReplayState:
    old, rows = (
        (state.slots, state.columns),
        jax.tree.map(lambda x: x[:, None], (slot, columns)),
    )

    def write(ring: jax.Array, row: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(ring, row, state.cursor, 1)

    slots, columns = in_rows(jax.tree.map(write, old, in_rows(rows)))
    is_last = state.cursor == slots.age.shape[1] - 1
    return state._replace(
        slots=slots,
        cursor=jnp.where(is_last, 0, state.cursor + 1),
        is_full=state.is_full | is_last,
        num_added=state.num_added + 1,
        columns=columns,
    )
