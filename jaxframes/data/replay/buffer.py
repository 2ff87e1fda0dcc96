"""A replay buffer that stores each frame once."""

import warnings
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.module import Module, compiled
from jaxframes.base.static import Static
from jaxframes.base.trees import PyTree, align, for_summing, get_entry, select, set_entry
from jaxframes.core.env import Env, batch_shape, require_env
from jaxframes.core.pipe import Pipe
from jaxframes.core.specs import conform, describe, shapes_of
from jaxframes.core.timestep import TimeStep
from jaxframes.data.frames import StackedLeaf, rebuild_all, rings, stacked_leaves
from jaxframes.data.replay.store import FinalFrames, ReplayState, Slot, View, flashbax, written
from jaxframes.streams.window import knows_newest, span

# A draw that still fails after this many tries is returned as not valid.
MAX_TRIES = 256


class Transitions(NamedTuple):
    """A minibatch. A target is `reward + discount * value(next_observation)`.

    Attributes:
        reward: The discounted sum over up to `n_step` steps, within one episode.
        terminated: Whether the last of those steps terminated.
        discount: `discount ** steps`, or 0 where terminated.
        valid: False where nothing could be drawn. `reward` and `discount` are then NaN.
    """

    observation: PyTree
    action: PyTree
    reward: PyTree
    next_observation: PyTree
    terminated: jax.Array
    discount: jax.Array
    valid: jax.Array


class Replay(Module):
    """Uniform replay of a pipe's transitions, in flashbax, at about one frame for each.

    A draw never crosses the write position, an overwritten frame or an episode boundary, and is
    never a step that is not `valid`. Jit `add` with its state donated, and it works in place.

    Args:
        env: The pipe that the timesteps come from. If a transform changes a stack, or a window
            has no `newest`, those outputs are stored whole, with a warning.
        capacity: How many timesteps to hold, over all envs.
        n_step: The most steps that a sampled reward sums.
        discount: The discount per step.
        min_episode_length: Leaves room for one final frame in this many steps. A same-step reset
            needs that room for each truncation. If it runs out, `state.num_lost` grows.
        keep_terminal: Keep the final frames of terminations too. Without this their
            `next_observation`, which is never bootstrapped from, repeats the frame before.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.FrameStack(3)).vectorize(2)
    >>> replay = jf.Replay(env, 1000)
    >>> state, timestep = env.init(key)
    >>> buffer = replay.init(timestep)
    >>> state, timestep = env.step(key, state, [0, 1])
    >>> buffer = replay.add(buffer, [0, 1], timestep)
    >>> replay.sample(buffer, key, 5).next_observation.shape
    (5, 3, 4)
    """

    def __init__(
        self,
        env: Env,
        capacity: int,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        min_episode_length: int = 20,
        keep_terminal: bool = False,
    ) -> None:
        require_env(env)
        flashbax()
        self.capacity = checks.count("capacity", capacity)
        self.n_step = checks.count("n_step", n_step, high=checks.MAX_WINDOW)
        self.discount = checks.number("discount", discount, 0, 1)
        self.min_episode_length = checks.count("min_episode_length", min_episode_length)
        self.keep_terminal = checks.flag("keep_terminal", keep_terminal)

        self._leaves = _readable_stacks(env) if isinstance(env, Pipe) else ()
        self._batch = batch_shape(env)
        self._observation, self._action = shapes_of((env.observation_spec, env.action_spec))
        self._reach = max((span(leaf.stack) - 1 for leaf in self._leaves), default=0)
        num_envs = env.num_envs or 1
        self._length = -(-self.capacity // num_envs)
        if self._length < (needed := self._reach + self.n_step + 1):
            raise ValueError(
                f"capacity={capacity} leaves {self._length} steps for each of {num_envs} envs, "
                f"but one transition spans {needed}. Pass at least {needed * num_envs}."
            )

    def init(self, timestep: TimeStep) -> ReplayState:
        """An empty buffer, about to record the step taken from `timestep`."""
        return self._init(self._with_env_axis(timestep))

    def add(self, state: ReplayState, action: PyTree, timestep: TimeStep) -> ReplayState:
        """Records `action` and the timestep that it gave. Add every step, in order.

        If you call `reset_where`, do that first and add the timestep that it returns.
        """
        action = conform("action", action, self._action, self._batch)
        return self._add(state, self._with_env_axis(timestep, action))

    def can_sample(self, state: ReplayState) -> jax.Array:
        """Whether the buffer holds enough steps for a whole stack and `n_step` more."""
        return state.is_full | (state.cursor > self._reach + self.n_step)

    def sample(self, state: ReplayState, key: chex.PRNGKey, batch_size: int) -> Transitions:
        """Draws with replacement, uniformly over all the transitions that can be rebuilt."""
        batch = self._sample(state, checks.key(key), Static(checks.count("batch_size", batch_size)))
        if not checks.is_traced(batch) and not batch.valid.any():
            raise ValueError(
                f"state has no transition to draw after {state.num_added} timesteps. Add more, "
                "until can_sample(state) is true."
            )
        return batch

    def _with_env_axis(self, timestep: TimeStep, action: PyTree = None) -> tuple[TimeStep, PyTree]:
        if not isinstance(timestep, TimeStep):
            raise TypeError(f"timestep is a {type(timestep).__name__}. Pass the env's TimeStep.")
        conform("timestep.observation", timestep.observation, self._observation, self._batch)
        both = timestep._replace(info={}), action
        return both if self._batch else jax.tree.map(lambda x: x[None], both)

    def _require_own(self, state: ReplayState) -> None:
        lead = (*(self._batch or (1,)), self._length)
        one_env = jax.tree.map(lambda x: x.update(shape=(1, *x.shape)), self._observation)
        frames = jax.eval_shape(self._newest, one_env)
        needed = describe(jax.tree.map(lambda x: x.update(shape=lead + x.shape[1:]), frames))
        if describe(state.slots.frame) != needed:
            raise ValueError(
                f"state holds frames of {describe(state.slots.frame)}, but this Replay keeps "
                f"{needed}. Pass a state from its own init."
            )

    def _newest(self, observation: PyTree) -> PyTree:
        for leaf in self._leaves:
            newest = jax.vmap(leaf.stack.newest) if leaf.members else leaf.stack.newest
            frame = jax.vmap(newest)(get_entry(observation, leaf.path))
            observation = set_entry(observation, leaf.path, frame)
        return observation

    def _slot(self, timestep: TimeStep, action: PyTree, **fields: jax.Array) -> Slot:
        copied = ("first", "valid", "reward", "terminated", "truncated")
        fields |= {name: getattr(timestep, name) for name in copied}
        return Slot(frame=self._newest(timestep.observation), action=action, **fields)

    @compiled
    def _init(self, inputs: tuple[TimeStep, None]) -> ReplayState:
        timestep = inputs[0]
        num_envs, room = len(timestep.first), -(-self._length // self.min_episode_length)

        def zeros(*shape: int) -> jax.Array:
            return jnp.zeros((num_envs, *shape), jnp.int32)

        slot = self._slot(
            timestep._replace(valid=jnp.zeros_like(timestep.valid)),
            jax.tree.map(lambda a: zeros(*a.shape).astype(a.dtype), self._action),
            # In mid-episode the past is unknown, so assume that a whole stack of it is missing.
            age=jnp.where(timestep.first, zeros(), self._reach),
            unbroken=zeros(),
            final_number=zeros() - 1,
        )
        store = flashbax().init(jax.tree.map(lambda x: x[0], slot), num_envs, self._length)
        frames = jax.tree.map(lambda x: zeros(room, *x.shape[1:]).astype(x.dtype), slot.frame)
        state = ReplayState(
            store.experience,
            cursor=jnp.zeros((), jnp.int32),
            is_full=store.is_full,
            finals=FinalFrames(frames, zeros(), zeros()),
            num_added=jnp.zeros((), jnp.int32),
            num_lost=zeros(),
        )
        return written(state, slot)

    @compiled
    def _add(self, state: ReplayState, inputs: tuple[TimeStep, PyTree]) -> ReplayState:
        timestep, action = inputs
        self._require_own(state)
        age, unbroken = (x[:, state.cursor - 1] for x in (state.slots.age, state.slots.unbroken))
        saves = timestep.valid & timestep.first & (~timestep.terminated | self.keep_terminal)
        slot = self._slot(
            timestep,
            action,
            age=jnp.where(
                timestep.first, 0, jnp.minimum(age + timestep.valid.astype(jnp.int32), self._reach)
            ),
            # An idle step repeats a frame, so stacks cannot be read across it.
            unbroken=jnp.where(timestep.valid, jnp.minimum(unbroken + 1, self._reach), 0),
            final_number=jnp.where(saves, state.finals.num_saved, -1),
        )
        state, finals = written(state, slot), state.finals
        place = jnp.where(saves, finals.num_saved % finals.room, finals.room)
        frames = jax.tree.map(
            lambda ring, frame: ring.at[jnp.arange(len(place)), place].set(frame, mode="drop"),
            finals.frames,
            self._newest(timestep.final_observation),
        )
        # The transition that led to the oldest slot began in one that is gone.
        leaving = jnp.where(state.is_full, state.slots.final_number[:, state.cursor], -1)
        num_expired = jnp.maximum(finals.num_expired, leaving + 1)
        lost = saves & (finals.num_saved - finals.room >= num_expired)
        return state._replace(
            finals=FinalFrames(frames, finals.num_saved + saves.astype(jnp.int32), num_expired),
            num_lost=state.num_lost + lost.astype(jnp.int32),
        )

    @compiled
    def _sample(self, state: ReplayState, key: chex.PRNGKey, batch_size: Static) -> Transitions:
        self._require_own(state)
        view, size = View(state, self.n_step), batch_size.value

        def try_again(carry: Any) -> Any:
            tries, chosen, found = carry
            limits = jnp.stack([len(state.num_lost), view.filled - 1])[None]
            drawn = jax.random.randint(
                jax.random.fold_in(key, tries), (size, 2), 0, limits, jnp.int32
            )
            return tries + 1, select(found, chosen, drawn), found | view.can_draw(*drawn.T)

        # Rejection keeps draws uniform, at a cost that does not depend on the buffer's size.
        _, chosen, found = jax.lax.while_loop(
            lambda carry: (carry[0] < MAX_TRIES) & ~carry[2].all() & (view.filled > 1),
            try_again,
            (0, jnp.zeros((size, 2), jnp.int32), jnp.zeros(size, bool)),
        )
        env, time = chosen.T
        steps, runs = view.steps_after(env, time)
        length = jnp.sum(runs, axis=1, dtype=jnp.int32)
        last = view.at(state.slots, env, time + length)

        def observation(time: jax.Array, newest: PyTree, age: jax.Array, stored: bool) -> PyTree:
            def back(leaf: Any, lags: jax.Array) -> jax.Array:
                frames = get_entry(state.slots.frame, leaf.path)
                return view.at(frames, env[:, None], time[:, None] - lags)

            return rebuild_all(self._leaves, newest, back, age, stored)

        def total(stored: jax.Array) -> jax.Array:
            rewards = for_summing(stored)
            weights = self.discount ** jnp.arange(self.n_step, dtype=rewards.dtype)[None]
            terms = jnp.where(align(runs, rewards), rewards * align(weights, rewards), 0)
            return jnp.where(align(found, terms[:, 0]), terms.sum(axis=1), jnp.nan).astype(
                stored.dtype
            )

        start, before_last = (view.at(state.slots, env, t) for t in (time, time + length - 1))
        room = state.finals.room
        final = jax.tree.map(lambda ring: ring[env, last.final_number % room], state.finals.frames)
        replaced = select(last.final_number >= 0, final, before_last.frame)
        successor = select(last.first, replaced, last.frame)
        discount = jnp.where(last.terminated, 0, self.discount ** length.astype(jnp.float32))
        return Transitions(
            observation=observation(time, start.frame, start.age, stored=True),
            action=view.at(state.slots.action, env, time + 1),
            reward=jax.tree.map(total, steps.reward),
            next_observation=observation(time + length, successor, before_last.age + 1, False),
            terminated=last.terminated,
            discount=jnp.where(found, discount, jnp.nan),
            valid=found,
        )


def _readable_stacks(pipe: Pipe) -> tuple[StackedLeaf, ...]:
    """The stacks whose newest frame can be read out of the observation."""
    state, start = jax.eval_shape(pipe.init, jax.random.key(0))
    readable, by_path = [], rings(pipe, state)
    for leaf in stacked_leaves(pipe, state):
        if not leaf.after and knows_newest(leaf.stack):
            readable.append(leaf)
            continue
        size = sum(x.size for x in jax.tree.leaves(get_entry(start.observation, leaf.path)))
        frames = size * span(leaf.stack) / max(by_path[leaf.path].frames.size, 1)
        if frames > 1:
            fix = (
                f"Move {leaf.after[0]!r} before it, or into the network"
                if leaf.after
                else "Give it a `newest` method"
            )
            warnings.warn(
                f"Replay cannot read single frames out of what follows {leaf.stack!r}, so it "
                f"stores {frames:.3g} frames for each step instead of 1. {fix}.",
                stacklevel=4,
            )
    return tuple(readable)
