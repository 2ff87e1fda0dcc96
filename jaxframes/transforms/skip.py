"""Frame skip, and action chunks on the same loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import Entries, PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair
from jaxframes.streams import slots
from jaxframes.streams.interpolate import Curve, Interpolate, check_curve
from jaxframes.transforms.chunks import chunk_spec, steps_first
from jaxframes.transforms.substeps import SubstepLoop


class RampState(NamedTuple):
    previous_action: PyTree
    restart: jax.Array  # The next action is its episode's first.


def _at(actions: PyTree, index: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: slots.read(leaf, index), actions)


class FrameSkip(SubstepLoop):
    """Frame skip, or action repeat: runs several steps for each action, up to the episode's end.

    It also stops before a step in which the env's action mask forbids the action.
    The reward is the sum over the steps that ran, and `info["num_substeps"]` counts the
    backend's steps. Other `info` entries are those of the last step that ran.

    Args:
        num_steps: How many steps, or an inclusive `(fewest, most)` to draw from at each call.
        interpolation: None holds the action. "linear", "minimum_jerk" or a function of the
            fraction of time ramps to it from the previous action, as `Interpolate` does.
            `info["substep_actions"]` then holds what was run.
        substeps: Adds `info["substep_actions"]` and `info["substeps"]`, a `TimeStep` of the
            layer beneath with a leading sub-step axis. After an early end the rest is padding:
            not `valid`, with the last observation and action repeated.
        max_pool: Observe the maximum of this many last frames, of those that ran in this call.
        discount: Weighs the reward of sub-step `i` by `discount ** i`.
        initial_action: Where an episode's first ramp starts. By default that action is held.
        entries: The entries of the action to interpolate. The rest are held.
        sum_info: The entries of `info` to sum over the steps. A tuple names a nested one.
        pool_entries: The entries of the observation to pool. The rest are the last frame's.

    A rollout of the actions 0, 2, without interpolation and with it:

    >>> def executed(skip):
    ...     env = jf.from_gymnax("Pendulum-v1").pipe(skip, jf.AutoReset())
    ...     policy = lambda key, timestep, _: jnp.where(timestep.first, 0.0, 2.0)[None]
    ...     _, trajectory = jf.rollout(env, policy, key, 2)
    ...     return trajectory.info["substep_actions"][..., 0].tolist()
    >>> executed(jf.FrameSkip(4, substeps=True))
    [[0.0, 0.0, 0.0, 0.0], [2.0, 2.0, 2.0, 2.0]]
    >>> executed(jf.FrameSkip(4, interpolation="linear"))
    [[0.0, 0.0, 0.0, 0.0], [0.5, 1.0, 1.5, 2.0]]
    """

    def __init__(
        self,
        num_steps: int | tuple[int, int],
        *,
        interpolation: Curve | None = None,
        substeps: bool = False,
        max_pool: int = 1,
        discount: float = 1.0,
        initial_action: PyTree = None,
        entries: Entries | None = None,
        sum_info: Entries = (),
        pool_entries: Entries | None = None,
    ) -> None:
        self.num_steps = steps = checks.count_or_range("num_steps", num_steps, low=1)
        self._shortest, longest = (steps, steps) if isinstance(steps, int) else steps
        super().__init__(longest, substeps, max_pool, discount, sum_info, pool_entries)
        self.interpolation, self._ramp = interpolation, None
        if interpolation is not None:
            kind = check_curve("interpolation", interpolation)
            self._ramp = Interpolate(longest, kind, initial_action=initial_action, entries=entries)
        elif initial_action is not None or entries is not None:
            raise ValueError(
                f"initial_action={initial_action!r:.80} and entries={entries!r:.80} describe a "
                "ramp, but interpolation=None. Pass interpolation='linear' too."
            )

    @property
    def records(self) -> tuple[str, ...]:
        return super().records or (() if self._ramp is None else ("substep_actions",))

    def check(self, env: Env) -> None:
        super().check(env)
        if self._ramp is not None:
            jax.eval_shape(lambda ramp=self._ramp: ramp.init(neutral(env.action_spec)))

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        (inner, _), timestep = super().init(env, key)
        return (
            inner,
            self._ramp and RampState(neutral(env.action_spec), jnp.asarray(True)),
        ), timestep

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        inner, own = state
        length: Any = self._longest
        if self._shortest < self._longest:
            key, length_key = jax.random.split(key)
            length = jax.random.randint(length_key, (), self._shortest, length + 1, jnp.int32)
        if self._ramp is not None:
            ramp = self._ramp.ramp_toward(own.previous_action, action, own.restart, length)
            own = RampState(action, jnp.asarray(False))

        def action_at(index: jax.Array) -> PyTree:
            return action if self._ramp is None else _at(ramp, index)

        inner, timestep = self._run(env, key, inner, action_at, length)
        return (inner, own), timestep


class ActionChunk(SubstepLoop):
    """Action chunking: takes a chunk of actions, and runs them in order until the episode ends.

    The action gains a leading axis of the chunk's length, which in a group follows the agent axis.
    An `action_mask` is for its first row, and the chunk stops before an action that is illegal.

    Args:
        num_steps: The chunk's length: how many actions it has.
        substeps: Adds each step's timestep and action to `info`, as for `FrameSkip`.
        max_pool: Observe the maximum of this many last frames.
        discount: Weighs the reward of step `i` by `discount ** i`.
        sum_info: The entries of `info` to sum over the steps.
        pool_entries: The entries of the observation to pool. The rest are the last frame's.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.ActionChunk(3))
    >>> state, _ = env.init(key)
    >>> float(env.step(key, state, [0, 1, 0])[1].reward)
    3.0
    """

    def __init__(
        self,
        num_steps: int,
        *,
        substeps: bool = False,
        max_pool: int = 1,
        discount: float = 1.0,
        sum_info: Entries = (),
        pool_entries: Entries | None = None,
    ) -> None:
        self.num_steps = checks.count("num_steps", num_steps, high=checks.MAX_WINDOW)
        super().__init__(self.num_steps, substeps, max_pool, discount, sum_info, pool_entries)

    def action_spec(self, env: Env) -> PyTree:
        return chunk_spec(env, self.num_steps)

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        action = steps_first(env, action)
        inner, timestep = self._run(
            env, key, state[0], lambda index: _at(action, index), self.num_steps
        )
        return (inner, None), timestep
