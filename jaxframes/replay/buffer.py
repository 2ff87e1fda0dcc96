"""A replay buffer that stores each frame once."""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.module import Module
from jaxframes.base.static import Static
from jaxframes.base.trees import Numbers, PyTree
from jaxframes.core.env import Env, as_pipe
from jaxframes.core.specs import conform
from jaxframes.core.timestep import TimeStep
from jaxframes.data.trajectory import Trajectory
from jaxframes.replay import (
    filling,
    rollouts,
    samplers,
    sequences,
    transitions,
    write_back,
    writing,
)
from jaxframes.replay.columns import Columns
from jaxframes.replay.devices import compiled_on_devices
from jaxframes.replay.futures import checked_future, with_future
from jaxframes.replay.intake import Intake, require_fit
from jaxframes.replay.observations import Observations
from jaxframes.replay.resizing import resized
from jaxframes.replay.sequences import Sequences
from jaxframes.replay.store import MAX_CAPACITY, MAX_INDEX, NUM_LINKS, ReplayState, View, num_frames
from jaxframes.replay.transitions import Transitions


class Replay(Module):
    """A replay buffer of a pipe's transitions or sequences, at about one frame for each step.

    It keeps each episode's true final observation, and a transition never crosses an episode
    boundary. Jit the methods that return a state with that donated, and they work in place. A
    sharded batch's steps stay on its devices.

    Args:
        env: The pipe that the timesteps come from.
        capacity: How many timesteps to hold, over all envs.
        n_step: The most steps that a sampled transition's reward sums.
        discount: The discount per step.
        min_episode_length: Leaves room for one final frame in this many steps. Where episodes are
            shorter on average, the oldest steps leave sooner.
        keep_terminal: False saves the final frames of terminations that a reset replaced. Their
            `next_observation`, which is never bootstrapped from, then repeats the frame before.
        extras: One env's example of what `add` stores with each action, such as a recurrent state.
        action_masks: Store the legal actions of each observation and of its successor.
        agent_done: Store each agent's flag from `info["agent_done"]`.
        priority_exponent: Draw in proportion to `priority ** priority_exponent`. A new step gets
            the highest priority so far, which at first is 1.
        allow_stale: Store what a live normalizer gives, though its statistics move on.

    Attributes:
        State: The type of its state, for annotations.

    Raises:
        ValueError: If the observations cannot be rebuilt exactly, the env lacks what an option
            stores, or a live normalizer lacks `keep_raw=True`.

    Warns:
        UserWarning: If stacks must be stored whole.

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
        keep_terminal: bool = True,
        extras: PyTree = None,
        action_masks: bool = False,
        agent_done: bool = False,
        priority_exponent: float | None = None,
        allow_stale: bool = False,
    ) -> None:
        pipe, num_envs = as_pipe(env), env.num_envs or 1
        self.capacity = checks.count("capacity", capacity, high=MAX_CAPACITY)
        self.n_step = checks.count("n_step", n_step, high=checks.MAX_WINDOW)
        self.discount = checks.scalar("discount", discount, 0, 1)
        self.min_episode_length = checks.count("min_episode_length", min_episode_length)
        self.keep_terminal = checks.flag("keep_terminal", keep_terminal)
        self.priority_exponent: Any = None
        if priority_exponent is not None:
            self.priority_exponent = checks.scalar("priority_exponent", priority_exponent, 0)
        self.allow_stale = checks.flag("allow_stale", allow_stale)
        self._intake = intake = Intake(pipe, Columns(extras, action_masks, agent_done))
        self._shaping, self._sharding = filling.shaping_transforms(pipe), pipe.batch.sharding
        each = intake.frame, intake.action, intake.columns.extras
        checks.fits_memory("capacity", self.capacity, each)
        self._length = -(-self.capacity // num_envs)
        self._require_room("one transition", self.n_step)
        if (NUM_LINKS + 1) * self._num_frames > MAX_INDEX:  # One more, for writes that are dropped.
            raise ValueError(
                f"capacity={self.capacity} gives each env {self._num_frames:,} frames, too many "
                "for 32-bit indices. Pass a smaller capacity, or use more envs."
            )
        if not self.allow_stale:
            intake.raw.require_none_stale()

    def init(self, timestep: TimeStep) -> ReplayState:
        """An empty buffer, about to record the step taken from `timestep`."""
        return self._init(self._intake.checked_timestep(timestep))

    def add(
        self, state: ReplayState, action: PyTree, timestep: TimeStep, *, extras: PyTree = None
    ) -> ReplayState:
        """Records `action` and the timestep that it gave. Add every step, in order.

        If you start an episode yourself, add its first timestep too, with any action. Otherwise
        the steps whose observations hold its first frame cannot be stored.

        Args:
            state: The buffer's state.
            action: The action, for all envs.
            timestep: What the env's `step` returned, or `reset_where` if you called it since.
            extras: For all envs, what to store with the action.

        Raises:
            ValueError: If an argument has another form than the pipe's, or than the example.
        """
        intake, timestep = self._intake, self._intake.checked_timestep(timestep)
        action = conform("action", action, intake.action, intake.batch)
        extras = intake.columns.checked_extras(extras, intake.batch)
        return self._add(state, timestep, action, extras)

    def extend(
        self,
        state: ReplayState,
        trajectory: Trajectory,
        timestep: TimeStep,
        *,
        extras: PyTree = None,
    ) -> ReplayState:
        """Adds a whole rollout, as `add` would each step. It may also come from fresh envs.

        Args:
            state: The buffer's state.
            trajectory: What `rollout` recorded.
            timestep: The one that the rollout ended on: `carry.timestep`.
            extras: With leaves `[time, envs, ...]`. By default the policy's, if any are stored.

        Raises:
            ValueError: If the record lacks a field that the buffer stores, or is another pipe's.
        """
        intake = self._intake
        takes_own = extras is None and intake.columns.extras is not None
        fields = [*intake.fields, "extras"] if takes_own else intake.fields
        steps = rollouts.time_major(trajectory, fields, intake.batch)
        checked = intake.checked_timestep(timestep)
        extended = self._extend(state, steps, checked, steps.extras if takes_own else extras)
        rollouts.require_ends_on(steps, timestep)
        return extended

    def fill(self, pipe: Env, *, key: jax.Array | None = None) -> ReplayState:
        """A buffer that holds all the steps of a recording, as if each had been added.

        To go on with a live env, `extend` it, or first `add` the timestep from that env's `init`.

        Args:
            pipe: `from_episodes(...)`, with the transforms of this replay's own pipe. If that is
                vectorized, the episodes are shared among its envs, as by `play_back`. With no
                `AutoReset`, it resets in that pipe's mode.
            key: For transforms that are random. By default, a fixed one.

        Raises:
            ValueError: If the buffer cannot hold every step, if the two pipes' transforms differ,
                or for a pipe that `play_back` refuses.
        """
        player = filling.player_of(pipe, self._intake, self._sharding)
        filling.require_same_transforms(player.pipe, self._shaping)
        filling.require_room(player, self.capacity, self._length)
        key = checks.key(jax.random.key(0) if key is None else key)
        state, end = filling.filled(player, self, key)
        return filling.holding_all(player, self._view(player.with_same_endings(state, end)))

    def resize(self, state: ReplayState) -> ReplayState:
        """A buffer of this replay's capacity, from one of another capacity and the same options.

        It has that buffer's newest steps, with their priorities and extras.
        """
        return self._resize(state)

    def can_sample(
        self, state: ReplayState, length: int | None = None, *, within_episode: bool = False
    ) -> jax.Array:
        """Whether `sample` has a transition to draw, or `sample_sequences` one of this `length`."""
        length = None if length is None else self._checked_length(length)
        within = checks.flag("within_episode", within_episode)
        return self._can_sample(state, Static((length, within)))

    def sample(
        self,
        state: ReplayState,
        key: jax.Array,
        batch_size: int,
        *,
        statistics: PyTree = None,
        future: Literal["uniform", "final"] | float | None = None,
        n_step: int | jax.Array | None = None,
        discount: float | jax.Array | None = None,
    ) -> Transitions:
        """Samples a minibatch of transitions with replacement, uniformly or by priority.

        Args:
            state: The buffer's state.
            key: A random key.
            batch_size: How many.
            statistics: With `keep_raw=True` in the pipe, `get_statistics` of its present state.
            future: Also draw a later observation of each one's episode: any with the same chance
                ("uniform"), the last ("final"), or for a discount, the one k steps on in proportion
                to `discount ** k`. An episode that has not ended counts as far as it goes.
            n_step: A horizon of up to the constructor's. It may be traced, for a schedule.
            discount: In place of the constructor's. It may be traced too.

        Raises:
            ValueError: If there is nothing to draw. Under `jit` such draws are not `valid`. Also
                for a longer horizon, and for `future` with `keep_terminal=False`.
        """
        keeps_finals = self.keep_terminal or self._intake.reset_mode == "next_step"
        horizon = transitions.checked_horizon(n_step, self.n_step)
        discount = self.discount if discount is None else checks.scalar("discount", discount, 0, 1)
        options = horizon, discount, checked_future(future, keeps_finals)
        size = Static(checks.count("batch_size", batch_size))
        batch = Replay._sample(self._scaling(statistics), state, checks.key(key), size, *options)
        _require_found(batch.index, state, "transition")
        return batch

    def sample_sequences(
        self,
        state: ReplayState,
        key: jax.Array,
        batch_size: int,
        length: int,
        *,
        statistics: PyTree = None,
        within_episode: bool = False,
    ) -> Sequences:
        """Samples runs of `length` consecutive steps of one env, as `sample` does transitions.

        A sequence starts at any `valid` step and has that step's priority. Inside it `first` marks
        the boundaries, and a next-step reset or an idle step is not `valid`. Each reward is one
        step's, whatever `n_step` is.

        Args:
            state: The buffer's state.
            key: A random key.
            batch_size: How many sequences.
            length: The steps in each.
            statistics: As for `sample`.
            within_episode: Start only where the episode has `length` more steps. One that is
                shorter is then never drawn.

        Returns:
            A batch-major `Trajectory`, with leaves `[batch_size, length, ...]`.

        Raises:
            ValueError: If the buffer cannot hold so long a sequence, or has none to draw.
        """
        length, within = self._checked_length(length), checks.flag("within_episode", within_episode)
        sizes = Static((checks.count("batch_size", batch_size), length, within))
        batch = Replay._sample_sequences(self._scaling(statistics), state, checks.key(key), sizes)
        episode = " in an episode with as many steps as the sequence" if within else ""
        _require_found(batch.index, state, "sequence", episode)
        return batch

    def set_priorities(self, state: ReplayState, index: Any, priorities: Numbers) -> ReplayState:
        """Gives drawn transitions or sequences new priorities, such as their absolute errors.

        Args:
            state: The buffer's state. A draw that it has since overwritten is passed over.
            index: A batch's `index`.
            priorities: A number for each. A step whose priority is 0 is never drawn again.

        Raises:
            ValueError: For a priority outside 0 to `1e38 / capacity`.
        """
        if self.priority_exponent is None:
            raise ValueError("priority_exponent=None, so draws are uniform. Pass one to Replay.")
        checked = write_back.checked_priorities(index, priorities, self.capacity)
        return self._set_priorities(state, *checked)

    def set_extras(self, state: ReplayState, index: Any, extras: PyTree) -> ReplayState:
        """Writes extras back to drawn steps, as a world model does with its latents.

        Args:
            state: The buffer's state. Steps that it has since overwritten are left alone.
            index: A batch's `index`.
            extras: One for each transition, or with leaves `[batch, length, ...]` for sequences.
                Where draws overlap, the last one counts.

        Raises:
            ValueError: If `extras` has another form than the example.
        """
        example = self._intake.columns.extras
        index, extras = write_back.checked_extras(index, extras, example, self._length)
        return self._set_extras(state, index, extras)

    @property
    def sharding(self) -> jax.sharding.NamedSharding | None:
        """How the envs' steps are split over devices: as the env is."""
        return self._sharding

    @property
    def _num_frames(self) -> int:
        num_endings = -(-self._length // self.min_episode_length)
        return num_frames(self._length, num_endings, self._intake.reach)

    def _require_room(self, what: str, steps: int) -> None:
        (num_envs,), needed = self._intake.batch or (1,), self._intake.reach + steps + 1
        if self._length < needed:
            raise ValueError(
                f"capacity={self.capacity} leaves {self._length} steps for each of {num_envs} "
                f"envs, but {what} spans {needed}. Pass a capacity of at least {needed * num_envs}."
            )

    def _checked_length(self, length: int) -> int:
        length = checks.count("length", length)
        self._require_room(f"a sequence of length={length}", length)
        return length

    def _view(self, state: ReplayState) -> View:
        self._intake.require_own(state, self._length, self.priority_exponent is not None)
        return View(state, self._intake.reach)

    def _scaling(self, statistics: PyTree) -> "Replay":
        return self._replace(_intake=self._intake._replace(raw=self._intake.raw.using(statistics)))

    def _observations(self, view: View) -> Observations:
        return Observations(
            view, self._intake.leaves, self._intake.raw.stream, self._intake.raw.reach
        )

    @compiled_on_devices(by_env=True)
    def _init(self, timestep: TimeStep) -> ReplayState:
        intake = self._intake
        blank = intake.action, intake.columns.extras
        blank = jax.tree.map(lambda x: jnp.zeros(intake.batch + x.shape, x.dtype), blank)
        start = intake.columns.steps(*intake.one_step(timestep, *blank))
        sizes = self._length, self._num_frames, intake.reach
        return writing.started(start, *sizes, self.priority_exponent is not None)

    @compiled_on_devices(by_env=True)
    def _add(self, state: ReplayState, *inputs: PyTree) -> ReplayState:
        intake, view = self._intake, self._view(state)
        steps = intake.columns.steps(
            *intake.one_step(*inputs), view=view, keep_terminal=self.keep_terminal
        )
        require_fit(state, steps, "timestep")
        return writing.appended(state, steps, view.reach)

    @compiled_on_devices(by_env=True)
    def _extend(self, state: ReplayState, trajectory: Trajectory, *rest: PyTree) -> ReplayState:
        columns, view = self._intake.columns, self._view(state)
        inputs, start = self._intake.all_steps(trajectory, *rest)
        require_fit(state, columns.steps(*inputs), "trajectory")
        opening = start and columns.steps(start, None, None)
        state = rollouts.joined(view, trajectory.first[0].reshape(-1), opening)
        steps = columns.steps(*inputs, view=self._view(state), keep_terminal=self.keep_terminal)
        return writing.appended(state, steps, view.reach)

    @compiled_on_devices(by_env=True)
    def _resize(self, state: ReplayState) -> ReplayState:
        self._intake.require_own(state, None, self.priority_exponent is not None)
        return resized(View(state, self._intake.reach), self._length, self._num_frames)

    @compiled_on_devices(by_env=True)
    def _set_priorities(
        self, state: ReplayState, index: jax.Array, values: jax.Array
    ) -> ReplayState:
        limits = self.priority_exponent, self.capacity
        return write_back.with_priorities(self._view(state), index, values, *limits)

    @compiled_on_devices(by_env=True)
    def _set_extras(self, state: ReplayState, index: jax.Array, extras: PyTree) -> ReplayState:
        return write_back.with_extras(self._view(state), index, extras)

    @compiled_on_devices(by_env=False)
    def _can_sample(self, state: ReplayState, options: Static) -> jax.Array:
        view, (length, within) = self._view(state), options.value
        if length is None:
            return samplers.has_any(view, samplers.num_transitions(view, self.n_step))
        if within:
            return samplers.weights_within_episodes(view, length).any()
        return samplers.has_any(view, samplers.num_sequences(view, length))

    @compiled_on_devices(by_env=False)
    def _sample(
        self, state: ReplayState, key: jax.Array, size: Static, n_step: Any, discount: Any, way: Any
    ) -> Transitions:
        observations = self._observations(view := self._view(state))
        most, n_step = (n_step.value,) * 2 if isinstance(n_step, Static) else (self.n_step, n_step)
        draws = samplers.among_oldest(view, samplers.num_transitions(view, n_step), key, size.value)
        row, scaled = view.row(draws.env, draws.slot), self._intake.raw.scaled
        batch = transitions.rebuild(observations, scaled, draws, row, most, n_step, discount)
        return batch if way is None else with_future(batch, observations, draws, row, way)

    @compiled_on_devices(by_env=False)
    def _sample_sequences(self, state: ReplayState, key: jax.Array, sizes: Static) -> Sequences:
        view, (size, length, within) = self._view(state), sizes.value
        if within:
            draws = samplers.within_episodes(view, length, key, size)
        else:
            draws = samplers.among_oldest(view, samplers.num_sequences(view, length), key, size)
        return sequences.rebuild(self._observations(view), self._intake.raw.scaled, draws, length)


def _require_found(index: jax.Array, state: ReplayState, what: str, where: str = "") -> None:
    if not checks.is_traced(index) and (index < 0).all():
        raise ValueError(
            f"state has no {what} to draw{where} after {state.num_added} timesteps. Add more, "
            "until can_sample is true."
        )
