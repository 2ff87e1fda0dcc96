"""Migrates a replay buffer of version 0.1.0, by writing its timesteps into a new one.

It had a ring of `slots`, each a timestep's newest frame and the step that led to it. A smaller
ring held the `finals`, the frames that resets replaced, and might have overwritten some.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base.trees import PyTree, path_name
from jaxframes.replay.priorities import Priorities
from jaxframes.replay.store import NUM_LINKS, ReplayState, View, num_frames, period_of
from jaxframes.replay.transitions import Transitions
from jaxframes.replay.writing import Flags, Steps, appended, closed, started

NO_PAST = 2**30  # The age of a slot that nothing follows from.
UNJOINED = -2  # The final number of the next slot, if that is in mid-episode.


class Slot(NamedTuple):
    frame: PyTree
    age: Any  # Steps since the episode's start, up to the stack's reach.
    unbroken: Any  # How many valid slots came before it, up to the same.
    first: Any
    valid: Any
    action: PyTree
    reward: PyTree
    terminated: Any
    truncated: Any
    final_number: Any  # Which of this env's final frames is the successor, or negative.


class FinalFrames(NamedTuple):
    frames: PyTree
    num_saved: Any
    num_expired: Any


class Buffer(NamedTuple):
    slots: Slot
    cursor: Any
    is_full: Any
    finals: FinalFrames
    num_added: Any
    num_lost: Any
    columns: Any = None
    priorities: Priorities | None = None


def replay_state(*fields: Any, size: int = 0) -> ReplayState:
    """What a buffer of these fields now is. It gets `size` frames if it needs no more."""
    old = Buffer(*fields)
    ages = jnp.where(old.slots.age == NO_PAST, 0, old.slots.age)
    # It is too low only where no stack of the buffer reaches further.
    reach = int(jnp.maximum(ages, old.slots.unbroken).max())
    lead = np.shape(old.cursor)  # The axes of a user's own `vmap`.
    length, room = (jax.tree.leaves(x)[0].shape[len(lead) + 1] for x in (ages, old.finals.frames))
    size = max(size, num_frames(length, room, reach))
    parts = [jax.tree.map(lambda x, at=at: x[at] if at else x, old) for at in np.ndindex(lead)]
    new = [_rewritten(x, length if x.is_full else int(x.cursor), size, reach) for x in parts]
    if not lead:
        return new[0]
    return jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*lead, *xs[0].shape), *new)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _rewritten(old: Buffer, filled: int, size: int, reach: int) -> ReplayState:
    (num_envs, length), finals = old.slots.age.shape, old.finals
    order = (old.cursor - filled + jnp.arange(filled, dtype=jnp.int32)) % length
    slots, columns = jax.tree.map(
        lambda x: x[:, order].swapaxes(0, 1), (old.slots, old.columns or {})
    )
    room, number = jax.tree.leaves(finals.frames)[0].shape[1], slots.final_number
    saved_since = (finals.num_saved[None] - number) % ((2**31 - 1) // room * room)
    envs, is_unjoined = jnp.arange(num_envs, dtype=jnp.int32)[None], number == UNJOINED
    steps = Steps(
        frame=slots.frame,
        final_frame=jax.tree.map(lambda ring: ring[envs, number % room], finals.frames),
        mask=columns.pop("action_mask", None),
        flags=Flags(
            first=slots.first,
            valid=slots.valid | is_unjoined,
            terminated=slots.terminated,
            truncated=slots.truncated & ~is_unjoined,
            keeps_final=number >= 0,
            is_whole=(number < 0) | (saved_since <= room),
            follows=~is_unjoined,
        ),
        columns=columns | {"action": slots.action, "reward": slots.reward},
    )
    start = jax.tree.map(lambda x: x[:1], steps)
    state = started(start, length, size, reach, old.priorities is not None)
    # Each step keeps its number, and so a draw that was stored keeps its index.
    state = state._replace(num_added=(old.num_added - filled) % period_of(num_envs, length))
    if filled > 1:
        state = appended(state, jax.tree.map(lambda x: x[1:], steps), reach)
    state = closed(state, slots.age[-1] == NO_PAST)
    if not (old.priorities and state.priorities):
        return state
    # A step that could not be drawn had no priority. If it now can, it counts as new.
    was_drawable = (slots.valid[1:] & (slots.age <= slots.unbroken)[:-1]).T
    kept = jnp.where(
        was_drawable, old.priorities.leaves(length)[:, order[:-1]], old.priorities.highest
    )
    view = View(state, reach)
    places = (state.num_added - jnp.arange(filled - 1, 0, -1, dtype=jnp.int32)) % view.length
    leaves = state.priorities.leaves(length).at[:, places].multiply(kept)
    return state._replace(priorities=Priorities.over(leaves, old.priorities.highest))


def with_replay_states(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves by dotted path."""
    migrated = dict(leaves)
    for name in leaves:
        owner = name.removesuffix("slots.unbroken")
        if owner == name or f"{owner}links" not in expected:
            continue

        def taken(field: str, owner: str = owner) -> dict[str, Any]:
            """A field's leaves, by the rest of their paths."""
            pattern = re.compile(re.escape(owner + field) + r"(?:\.(.*))?")
            found = filter(None, map(pattern.fullmatch, list(migrated)))
            return {x[1] or "": migrated.pop(x[0]) for x in found}

        def record(kind: Any, place: str, trees: tuple[str, ...] = ()) -> Any:
            fields = {x: taken(f"{place}.{x}") for x in kind._fields}
            return kind(**{x: own if x in trees else own.get("") for x, own in fields.items()})

        slots = record(Slot, "slots", ("frame", "action", "reward"))
        finals, trees = record(FinalFrames, "finals", ("frames",)), record(Priorities, "priorities")
        cursor, is_full, *counts = (
            taken(x)[""] for x in ("cursor", "is_full", "num_added", "num_lost")
        )
        columns = {"action_mask": taken("columns.action_mask"), **taken("columns")}
        fields = slots, cursor, is_full, finals, *counts, columns
        size = np.shape(expected[f"{owner}links"])[-1] // NUM_LINKS
        state = replay_state(*fields, None if trees.nodes is None else trees, size=size)
        for path, leaf in jax.tree.leaves_with_path(state):
            migrated[owner + path_name(path).removesuffix(".")] = leaf
    return migrated


def with_indices(leaves: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """A draw had an index only with priorities. Updates pass over -1."""
    return leaves | {
        name: np.full(np.shape(expected[name]), -1, np.int32)
        for name in expected.keys() - leaves.keys()
        if (owner := name.removesuffix("index")) != name
        and all(f"{owner}{x}" in leaves for x in ("terminated", "valid"))
    }


def transitions(*fields: Any) -> Transitions:
    """What a pickled draw now is. One with a future had that in its eighth and ninth fields."""
    has_future = len(fields) == len(Transitions._fields)
    batch = (
        Transitions(*fields[:7], *fields[9:], *fields[7:9]) if has_future else Transitions(*fields)
    )
    if batch.index is not None:
        return batch
    return batch._replace(index=jnp.full(np.shape(batch.valid), -1, jnp.int32))
