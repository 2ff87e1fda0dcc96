"""Checks what a buffer is given against its pipe, and takes the frames out of the observations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree, Tree, detached, indexed, repeated
from jaxframes.core.env import batch_shape
from jaxframes.core.specs import conform, describe, shapes_of
from jaxframes.core.timestep import RAW, RAW_FINAL, RAW_REWARD, TimeStep, map_observations
from jaxframes.data.trajectory import Trajectory
from jaxframes.pipe.pipe import Pipe, with_transforms
from jaxframes.replay.columns import INFO, Columns
from jaxframes.replay.observations import newest_frames, readable_stacks
from jaxframes.replay.raw_values import RawValues
from jaxframes.replay.store import ReplayState
from jaxframes.streams.window import span


class Intake(Module):
    """The form of a pipe's timesteps. `observation` is the one that is stored, which may be raw."""

    def __init__(self, pipe: Pipe, columns: Columns) -> None:
        columns.check(pipe)
        self.columns, self.raw = columns, RawValues(pipe)
        stored = with_transforms(pipe, pipe.transforms[: self.raw.depth])
        self.leaves, self.batch = readable_stacks(stored), batch_shape(pipe)
        self.observation, self.action = shapes_of((stored.observation_spec, pipe.action_spec))
        self.reset_mode = pipe.reset_mode

    @property
    def reach(self) -> int:
        """How many earlier frames an observation is made of."""
        return self.raw.reach + max((span(x.stack) - 1 for x in self.leaves), default=0)

    @property
    def frame(self) -> PyTree:
        """The shapes of one."""
        newest = functools.partial(newest_frames, self.leaves)
        return jax.eval_shape(lambda x: indexed(newest(repeated(x, 1)), 0), self.observation)

    def checked_timestep(self, timestep: TimeStep) -> TimeStep:
        if not isinstance(timestep, TimeStep):
            raise TypeError(f"timestep is a {type(timestep).__name__}. Pass the env's TimeStep.")
        timestep = self.raw.before(timestep)
        conform("timestep.observation", timestep.observation, self.observation, self.batch)
        info = {name: x for name, x in timestep.info.items() if name in INFO}
        return jax.tree.map(detached, timestep._replace(info=info))

    def one_step(self, timestep: TimeStep, *rest: PyTree) -> tuple[Any, ...]:
        """Checked arguments with frames for observations, and leaves `[1, envs, ...]`."""
        timestep, *others = self._by_env(repeated((timestep, *rest), 1))
        return map_observations(self._frames, timestep), *others

    @property
    def fields(self) -> list[str]:
        """What `extend` needs of a record, beside actions, rewards and flags."""
        needs = {
            "observation": not self.raw.stream,
            "next_observation": not self.raw.stream and self.reset_mode == "same_step",
            "action_mask": self.columns.masks,
            "info": self.raw.stream or self.raw.rewards or self.columns.agents,
        }
        needs["info"] = needs["info"] or (self.columns.masks and self.reset_mode == "same_step")
        return [name for name, is_needed in needs.items() if is_needed]

    def all_steps(
        self, steps: Trajectory, timestep: TimeStep, extras: PyTree
    ) -> tuple[tuple[TimeStep, PyTree, PyTree], TimeStep | None]:
        """`one_step` for each step of a time-major record, and the timestep that it began on.

        That is None if the buffer stores raw observations, and the record has none of its start.
        """
        lead, (last,) = steps.first.shape, self.one_step(timestep)
        action = conform("trajectory.action", steps.action, self.action, lead)
        extras = self.columns.checked_extras(extras, lead)

        def entry(name: str) -> PyTree:
            if name not in steps.info:
                raise ValueError(f"trajectory.info lacks {name!r}. Pass a rollout of this pipe.")
            return steps.info[name]

        def frames(name: str, observations: PyTree) -> PyTree:
            conform(f"trajectory.{name}", observations, self.observation, lead)
            return self._frames(self._by_env(observations))

        def then(earlier: Tree, part: slice, latest: Tree) -> Tree:
            return jax.tree.map(lambda xs, x: jnp.concatenate([xs[part], x]), earlier, latest)

        before, later, earlier = None, slice(1, None), slice(-1)
        if self.raw.stream:
            seen = then(frames(f"info[{RAW!r}]", entry(RAW)), earlier, last.observation)
            final = frames(f"info[{RAW_FINAL!r}]", entry(RAW_FINAL))
            if steps.raw_observation is not None:
                before = frames("raw_observation", steps.raw_observation)
        else:
            before = frames("observation", steps.observation)
            seen = then(before, later, last.observation)
            final = then(seen, earlier, last.final_observation)
            if steps.next_observation is not None:
                final = frames("next_observation", steps.next_observation)
        reward = entry(RAW_REWARD) if self.raw.rewards else steps.reward
        info = {name: entry(name) for name in last.info if "info" in self.fields}
        first, mask, reward, info = self._by_env((steps.first, steps.action_mask, reward, info))
        valid, terminated, truncated = self._by_env(
            (steps.valid, steps.terminated, steps.truncated)
        )
        starts = then(first, later, last.first)
        masks = then(mask, later, last.action_mask) if self.columns.masks else None
        timesteps = TimeStep(seen, starts, masks, valid, reward, terminated, truncated, final, info)
        inputs = timesteps, *self._by_env((action, extras))
        if before is None:
            return inputs, None
        start = timesteps._replace(observation=before, first=first, action_mask=mask)
        start = start._replace(terminated=jnp.zeros_like(first), truncated=jnp.zeros_like(first))
        return inputs, jax.tree.map(lambda x: x[:1], start)

    def require_own(self, state: ReplayState, length: int | None, has_trees: bool) -> None:
        """Raises unless `state` has these options, and rings of this `length` if one is given."""
        if not isinstance(state, ReplayState):
            raise TypeError(f"state is a {type(state).__name__}. Pass one from this Replay's init.")

        def listed(frame: PyTree, extras: PyTree, names: set[str], has_trees: bool) -> str:
            options = [*sorted(names - {"action", "reward", "extras"}), *["priorities"] * has_trees]
            options += [] if extras is None else [f"extras of {describe(extras)}"]
            return f"frames of {describe(frame)}" + "".join(f" with {x}" for x in options)

        rows, num_envs = state.rows.shape[:2]
        frame, extras = _one_of((state.frames, state.columns.get("extras")))
        held = listed(frame, extras, set(state.columns), state.priorities is not None)
        needed = listed(self.frame, self.columns.extras, self.columns.names, has_trees)
        if (held, (num_envs,)) != (needed, self.batch or (1,)):
            raise ValueError(
                f"state holds {held} for {num_envs} envs, but this Replay keeps {needed} for "
                f"{(self.batch or (1,))[0]}. Pass a state from its own init."
            )
        if length not in (None, rows):
            raise ValueError(
                f"state holds {rows} steps for each env, but this Replay keeps {length}. Pass a "
                "state from its own init, or from its resize."
            )

    def _by_env(self, tree: Tree) -> Tree:
        return tree if self.batch else jax.tree.map(lambda x: x[:, None], tree)

    def _frames(self, observations: PyTree) -> PyTree:
        return jax.vmap(functools.partial(newest_frames, self.leaves))(observations)


def require_fit(state: ReplayState, steps: Any, source: str) -> None:
    """Raises unless the steps have the very shapes and dtypes of those that the buffer holds."""
    given = {"observation": steps.frame, "action_mask": steps.mask, **steps.columns}
    held = {"observation": state.frames, "action_mask": state.masks, **state.columns}
    for name in held:
        ours, theirs = (describe(_one_of(x[name])) for x in (held, given))
        if ours != theirs:
            raise ValueError(
                f"{source}.{name} gives {theirs}, but the buffer holds {ours}. Pass what this "
                "Replay's own pipe gave."
            )


def _one_of(rings: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), rings)
