"""A replay buffer that stores each frame once."""

import functools
import warnings
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.module import Module, compiled
from jaxframes.base.static import Static
from jaxframes.base.trees import Numbers, PyTree, repeated
from jaxframes.core.env import Env, batch_shape, require_env
from jaxframes.core.specs import conform, describe, shapes_of
from jaxframes.core.timestep import TimeStep, map_observations
from jaxframes.data.play_back import InOrder
from jaxframes.pipe.pipe import Pipe, known_time_limit, with_transforms
from jaxframes.replay import filling, futures, samplers, sequences, store, transitions
from jaxframes.replay.columns import INFO, Columns, listed
from jaxframes.replay.devices import sharded
from jaxframes.replay.observations import Observations, newest_frames, readable_stacks
from jaxframes.replay.priorities import MAX_TOTAL, Priorities
from jaxframes.replay.raw_values import RawValues
from jaxframes.replay.store import ReplayState, View
from jaxframes.streams.window import span
from jaxframes.transforms.added_reset import with_reset


class Replay(Module):
    """Replay of a pipe's transitions or sequences, at about one frame for each step.

    A draw never crosses the write position or an overwritten frame. A transition never crosses an
    episode boundary, and is never a step that is not `valid`. Jit `add` and `set_priorities` with
    the state donated, and they work in place. A sharded batch's steps stay on its devices.

    Args:
        env: The pipe that the timesteps come from.
        capacity: How many timesteps to hold, over all envs.
        n_step: The most steps that a sampled transition's reward sums.
        discount: The discount per step.
        min_episode_length: Leaves room for one final frame in this many steps. A same-step reset
            needs that room for each truncation. If it runs out, `state.num_lost` grows.
        keep_terminal: Keep the final frames of terminations too. Without this their
            `next_observation`, which is never bootstrapped from, repeats the frame before. With
            it, drawing warns while `min_episode_length` leaves them too little room.
        extras: One env's example of what `add` stores with each action, such as a recurrent state.
        action_masks: Store the legal actions of each observation and of its successor.
        agent_done: Store each agent's flag from `info["agent_done"]`.
        priority_exponent: Draw in proportion to `priority ** priority_exponent`. A new step gets
            the highest priority so far, which at first is 1.

    Attributes:
        State: The type of its state, for annotations.

    Raises:
        ValueError: If the observations cannot be rebuilt exactly, or the env lacks what an option
            stores.

    Warns:
        UserWarning: If stacks must be stored whole, a live normaliser lacks `keep_raw=True`, or the
            env's time limit will overflow the room for final frames.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.FrameStack(3)).vectorize(2)
    >>> replay = jf.Replay(env, 1000)
    >>> state, timestep = env.init(key)
    >>> buffer = replay.init(timestep)
    >>> state, timestep = env.step(key, state, [0, 1])
    >>> buffer = replay.add(buffer, [0, 1], timestep)
    >>> replay.sample(buffer, key, 5).next_observation.shape
    (5, 3, 4)
    """

    State: TypeAlias = ReplayState

    def __init__(
        self,
        env: Env,
        capacity: int,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        min_episode_length: int = 20,
        keep_terminal: bool = False,
        extras: PyTree = None,
        action_masks: bool = False,
        agent_done: bool = False,
        priority_exponent: float | None = None,
    ) -> None:
        require_env(env)
        pipe, num_envs = env.pipe(), env.num_envs or 1
        # An index must tell a step from the one that overwrites it.
        most = 2**31 - 1 if priority_exponent is None else 2**29
        self.capacity = checks.count("capacity", capacity, high=most)
        self.n_step = checks.count("n_step", n_step, high=checks.MAX_WINDOW)
        self.discount = checks.scalar("discount", discount, 0, 1)
        self.min_episode_length = checks.count("min_episode_length", min_episode_length)
        self.keep_terminal = checks.flag("keep_terminal", keep_terminal)
        self.priority_exponent: Any = None
        if priority_exponent is not None:
            self.priority_exponent = checks.scalar("priority_exponent", priority_exponent, 0)
        self._columns = Columns(extras, action_masks, agent_done)
        self._columns.check(pipe)
        self._resets_in_next_step = pipe.reset_mode == "next_step"

        self._redone = RawValues.of(pipe)
        stored = with_transforms(pipe, pipe.transforms[: self._redone.depth])
        self._leaves = readable_stacks(stored)
        self._batch, self._sharding = batch_shape(env), pipe.batch.sharding
        self._observation, self._action = shapes_of((stored.observation_spec, env.action_spec))
        frames = jax.eval_shape(
            lambda x: newest_frames(self._leaves, repeated(x, 1)), self._observation
        )
        checks.fits_memory("capacity", self.capacity, (frames, self._action, self._columns.extras))
        self._reach = self._redone.reach + max((span(x.stack) - 1 for x in self._leaves), default=0)
        self._length = -(-self.capacity // num_envs)
        self._require_room("one transition", self.n_step)
        self._warn_of_short_episodes(pipe)
        self._redone.warn_of_stale()

    def init(self, timestep: TimeStep) -> ReplayState:
        """An empty buffer, about to record the step taken from `timestep`."""
        like = self._action, self._columns.extras
        action, extras = jax.tree.map(lambda x: jnp.zeros(self._batch + x.shape, x.dtype), like)
        return self._init(*self._checked(timestep, action, extras))

    def add(
        self, state: ReplayState, action: PyTree, timestep: TimeStep, *, extras: PyTree = None
    ) -> ReplayState:
        """Records `action` and the timestep that it gave. Add every step, in order.

        Args:
            state: The buffer's state.
            action: The action, for all envs.
            timestep: What the env's `step` returned, or `reset_where` if you called it since.
            extras: For all envs, what to store with the action.

        Returns:
            The new state.

        Raises:
            ValueError: If an argument has another form than the pipe's, or than the example.
        """
        return self._add(state, *self._checked(timestep, action, extras))

    def fill(self, pipe: Env, *, key: jax.Array | None = None) -> ReplayState:
        """A buffer that holds all the steps of a recording, as if each had been added.

        To go on with a live env, first `add` the timestep from its `init`, with any action.
        Without that, its first steps are never drawn. No draw joins them to a recorded episode.

        Args:
            pipe: `from_episodes(...)`, with the transforms of this replay's own pipe. If that is
                vectorised, the episodes are shared among its envs, as by `play_back`. With no
                `AutoReset`, it resets in that pipe's mode.
            key: For transforms that are random. By default, a fixed one.

        Returns:
            The buffer's state.

        Raises:
            ValueError: If the buffer cannot hold every step and final frame, or for a pipe that
                `play_back` refuses.
        """
        require_env(pipe)
        if self._batch and pipe.num_envs is None:
            pipe = pipe.vectorize(*self._batch, sharding=self._sharding)
        if batch_shape(pipe) != self._batch:
            raise ValueError(
                f"pipe has num_envs={pipe.num_envs}, unlike this Replay's. Pass a single env."
            )
        pipe = with_reset(pipe.pipe(), "next_step" if self._resets_in_next_step else "same_step")
        if self._columns.extras is not None:
            raise ValueError("A recording has no extras, but this Replay stores some. Use add.")
        self._columns.check(pipe)
        player = InOrder(pipe)
        filling.require_room(player, self.capacity, self._length)
        state, end = filling.filled(
            self, player, checks.key(jax.random.key(0) if key is None else key)
        )
        player.require_same_endings(end)
        filling.require_final_frames(player, state)
        return state

    def can_sample(self, state: ReplayState, length: int | None = None) -> jax.Array:
        """Whether it holds enough steps for a whole stack and a transition, or `length` more."""
        steps = self.n_step if length is None else self._checked_length(length)
        return state.is_full | (state.cursor > self._reach + steps)

    def sample(
        self,
        state: ReplayState,
        key: jax.Array,
        batch_size: int,
        *,
        statistics: PyTree = None,
        future: Literal["uniform", "final"] | float | None = None,
    ) -> Any:
        """Draws transitions with replacement, uniformly or by priority.

        Args:
            state: The buffer's state.
            key: A random key.
            batch_size: How many.
            statistics: With `keep_raw=True` in the pipe, `get_statistics` of its present state.
            future: Also draw a later observation of each one's episode: any with the same chance
                ("uniform"), the last ("final"), or for a discount, the one k steps on in proportion
                to `discount ** k`. An episode that has not ended counts as far as it goes.

        Returns:
            `Transitions`, or `TransitionsWithOptions` if an option stores more. With `future`,
            `TransitionsWithFuture`.

        Raises:
            ValueError: If there is nothing to draw. Under `jit` such draws are not `valid`. Also
                for `future`, unless the buffer keeps each episode's true final frame.
        """
        if future is None:
            return self._drawn(state, key, batch_size, None, statistics)
        if not (self.keep_terminal or self._resets_in_next_step):
            raise ValueError(
                f"future={future!r} needs each episode's true final frame, but this Replay drops "
                "those of terminations. Pass keep_terminal=True, and a min_episode_length to suit."
            )
        way = (
            Static(checks.choice("future", future, ("uniform", "final")))
            if isinstance(future, str | bool)
            else checks.scalar("future", future, 0, 1)
        )
        return self._drawn(state, key, batch_size, None, statistics, way)

    def sample_sequences(
        self,
        state: ReplayState,
        key: jax.Array,
        batch_size: int,
        length: int,
        *,
        statistics: PyTree = None,
        within_episode: bool = False,
    ) -> sequences.Sequences:
        """Draws runs of `length` consecutive steps of one env, as `sample` draws transitions.

        A sequence starts at any `valid` step and has that step's priority. Inside it `first` marks
        the boundaries, and a next-step reset or an idle step is not `valid`. Each reward is one
        step's, whatever `n_step` is.

        Args:
            state: The buffer's state.
            key: A random key.
            batch_size: How many sequences.
            length: The steps in each.
            statistics: As for `sample`.
            within_episode: Draw only sequences that lie in one episode. One that is shorter than
                `length` is then never drawn.

        Returns:
            A batch-major `Trajectory`, with leaves `[batch_size, length, ...]`.

        Raises:
            ValueError: If the buffer cannot hold so long a sequence, or has none to draw.
        """
        length, within = self._checked_length(length), checks.flag("within_episode", within_episode)
        return self._drawn(state, key, batch_size, length, statistics, within=within)

    def set_priorities(self, state: ReplayState, index: Any, priorities: Numbers) -> ReplayState:
        """Gives drawn transitions or sequences new priorities, such as their absolute errors.

        Args:
            state: The buffer's state. A draw that it has since overwritten is passed over.
            index: A batch's `index`.
            priorities: A number for each. A step whose priority is 0 is never drawn again.

        Returns:
            The new state.

        Raises:
            ValueError: For a priority outside 0 to `1e38 / capacity`.
        """
        if self.priority_exponent is None:
            raise ValueError("priority_exponent=None, so draws are uniform. Pass one to Replay.")
        index, values = jnp.asarray(index), jnp.asarray(priorities, jnp.float32)
        if index.shape != values.shape or not jnp.issubdtype(index.dtype, jnp.integer):
            raise ValueError(
                f"index is {describe(index)}, and priorities is {describe(values)}. Pass a batch's "
                "index, and one priority for each draw."
            )
        if not checks.is_traced(priorities):
            checks.number("priorities", priorities, 0, MAX_TOTAL / self.capacity)
        return self._set_priorities(state, index.astype(jnp.int32).ravel(), values.ravel())

    @property
    def sharding(self) -> jax.sharding.NamedSharding | None:
        """How the envs' steps are split over devices: as the env is."""
        return self._sharding

    @property
    def _room(self) -> int:
        return -(-self._length // self.min_episode_length)

    def _require_room(self, what: str, steps: int) -> None:
        (num_envs,), needed = self._batch or (1,), self._reach + steps + 1
        if self._length < needed:
            raise ValueError(
                f"capacity={self.capacity} leaves {self._length} steps for each of {num_envs} "
                f"envs, but {what} spans {needed}. Pass a capacity of at least {needed * num_envs}."
            )

    def _checked_length(self, length: int) -> int:
        length = checks.count("length", length)
        self._require_room(f"a sequence of length={length}", length)
        return length

    def _warn_of_short_episodes(self, pipe: Pipe) -> None:
        limit = known_time_limit(pipe)
        if pipe.reset_mode == "same_step" and limit and self._room * limit < self._length - 1:
            warnings.warn(
                f"Episodes last at most {limit} steps, but min_episode_length="
                f"{self.min_episode_length}, so truncations will lose their final frames and not "
                f"be drawn. Pass min_episode_length={limit}.",
                stacklevel=4,
            )

    def _checked(
        self, timestep: TimeStep, action: PyTree, extras: PyTree
    ) -> tuple[TimeStep, PyTree, PyTree]:
        """The three as they are stored, with an env axis."""
        if not isinstance(timestep, TimeStep):
            raise TypeError(f"timestep is a {type(timestep).__name__}. Pass the env's TimeStep.")
        timestep = self._redone.before(timestep)
        conform("timestep.observation", timestep.observation, self._observation, self._batch)
        info = {k: x for k, x in timestep.info.items() if k in INFO}
        inputs = (
            timestep._replace(info=info),
            conform("action", action, self._action, self._batch),
            self._columns.checked_extras(extras, self._batch),
        )
        return inputs if self._batch else repeated(inputs, 1)

    def _frames(self, timestep: TimeStep) -> TimeStep:
        return map_observations(functools.partial(newest_frames, self._leaves), timestep)

    def _require_own(self, state: ReplayState) -> None:
        lead = (*(self._batch or (1,)), self._length)
        one_env = jax.tree.map(lambda x: x.update(shape=(1, *x.shape)), self._observation)
        frames = jax.eval_shape(functools.partial(newest_frames, self._leaves), one_env)
        needed = describe(jax.tree.map(lambda x: x.update(shape=lead + x.shape[1:]), frames))
        has_trees = state.priorities is not None
        held = describe(state.slots.frame) + listed(set(state.columns), has_trees)
        needed += listed(self._columns.names, self.priority_exponent is not None)
        if held != needed:
            raise ValueError(
                f"state holds frames of {held}, but this Replay keeps {needed}. Pass a state from "
                "its own init."
            )

    @compiled
    @sharded(by_env=True)
    def _init(self, timestep: TimeStep, action: PyTree, extras: PyTree) -> ReplayState:
        columns, trees = self._columns.of(timestep, extras), None
        if self.priority_exponent is not None:
            trees = Priorities.empty(len(timestep.first), self._length)
        sizes = self._length, self._room, self._reach
        return store.started(self._frames(timestep), action, columns, trees, *sizes)

    @compiled
    @sharded(by_env=True)
    def _add(
        self, state: ReplayState, timestep: TimeStep, action: PyTree, extras: PyTree
    ) -> ReplayState:
        self._require_own(state)
        columns = self._columns.of(timestep, extras, state)
        lost = self._columns.incomplete(timestep)
        frames = self._frames(timestep._replace(valid=timestep.valid & ~lost))
        state = store.added(state, frames, action, columns, self._reach, self.keep_terminal)
        return state._replace(num_lost=state.num_lost + lost.astype(jnp.int32))

    @compiled
    @sharded(by_env=True)
    def _set_priorities(
        self, state: ReplayState, index: jax.Array, priorities: jax.Array
    ) -> ReplayState:
        self._require_own(state)
        values = priorities ** jnp.asarray(self.priority_exponent, jnp.float32)
        # Only a priority of 0 is never drawn, though 0 ** 0 is 1 and a small power may underflow.
        values = jnp.where(priorities == 0, 0, jnp.maximum(values, 1e-30))
        most = MAX_TOTAL / self.capacity
        is_fine = (priorities >= 0) & (jnp.maximum(priorities, values) <= most)
        checks.raise_if(
            (~is_fine & (index >= 0)).any(),
            "priorities has a value that is negative or not finite, or is above "
            f"{most:.0e}. Pass the absolute error, and check the loss for NaNs.",
        )
        trees = samplers.with_priorities(View(state), index, values, is_fine)
        return state._replace(priorities=trees)

    def _drawn(
        self,
        state: ReplayState,
        key: jax.Array,
        size: int,
        length: int | None,
        statistics: PyTree,
        future: Any = None,
        within: bool = False,
    ) -> Any:
        scaling = self._replace(_redone=self._redone.using(statistics))
        sizes = Static((checks.count("batch_size", size), length, within))
        batch = Replay._sample(scaling, state, checks.key(key), sizes, future)
        if not checks.is_traced(batch) and not batch.valid.any():
            raise ValueError(
                f"state has no {'transition' if length is None else 'sequence'} to draw after "
                f"{state.num_added} timesteps. Add more, until can_sample is true."
                + " Within an episode, that must have as many steps as the sequence."
                * within
            )
        if self.keep_terminal and self.min_episode_length > 1:
            checks.warn_if(
                state.finals.overflows.any(),
                f"Episodes are shorter than min_episode_length={self.min_episode_length}, so some "
                "endings have lost their final frames and are not drawn. Pass a lower one.",
            )
        return batch

    @compiled
    @sharded(by_env=False)
    def _sample(self, state: ReplayState, key: jax.Array, sizes: Static, future: Any) -> Any:
        self._require_own(state)
        view, (size, length, within), redone = View(state), sizes.value, self._redone
        kind: Any = transitions if length is None else sequences
        steps = length or self.n_step
        can_draw = functools.partial(
            sequences.can_draw_within if within else kind.can_draw, view, steps
        )
        # Of an episode as long as the sequence, only the first step will do.
        tries = samplers.MAX_TRIES * (steps if within else 1)
        if self.priority_exponent is None:
            draws = samplers.uniformly(view, can_draw, key, size, length or 1, tries)
        else:
            draws = samplers.by_priority(view, can_draw, key, size, steps, self._reach, tries)
        observations = Observations(view, self._leaves, redone.stream, redone.reach)
        if length is not None:
            return sequences.rebuild(observations, redone.scaled, draws, length)
        batch = transitions.rebuild(observations, redone.scaled, draws, steps, self.discount)
        if future is None:
            return batch
        way = future.value if isinstance(future, Static) else future
        return futures.with_future(batch, observations, draws, key, way, self._reach)
