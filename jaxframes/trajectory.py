"""What a rollout records, and tools for data stored along time."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.compact import CompactObservations
from jaxframes.core import checks
from jaxframes.core.module import Module
from jaxframes.core.stream import check_stored
from jaxframes.core.trees import PyTree, select
from jaxframes.transforms.ring import padding_value, running_max, take_along_time
from jaxframes.transforms.substeps import blanked

FIELDS = (
    "observation",
    "first",
    "action_mask",
    "action",
    "extras",
    "reward",
    "terminated",
    "truncated",
    "valid",
    "next_observation",
    "info",
    "env_state",
)


class Trajectory(Module):
    """A rollout's record: a pytree whose leaves are `[time, envs, ...]`.

    Attributes:
        observation, first, action_mask: From before each step.
        action, extras: The policy's.
        reward, terminated, truncated, valid, info: The step's, as in `TimeStep`.
        next_observation: The step's true successor, also where the episode ended.
        env_state: The backend's state after each step, before any reset.
        time_axis: 0, or 1 in the batch-major view.
    """

    leaf_fields = FIELDS
    observation: PyTree
    first: jax.Array
    action_mask: PyTree
    action: PyTree
    extras: PyTree
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    next_observation: PyTree
    info: dict[str, Any]
    env_state: PyTree

    def __init__(self, *, batched: bool, time_axis: int = 0, **fields: PyTree) -> None:
        self._batched, self.time_axis = batched, time_axis
        vars(self).update({name: fields.get(name) for name in FIELDS})

    @property
    def done(self) -> jax.Array:
        """Where a step ended its episode: once each, even for an env that is then held."""
        self._require("done", "terminated", "truncated", "valid")
        return (self.terminated | self.truncated) & self.valid

    def batch_major(self) -> "Trajectory":
        """The same, with leaves `[envs, time, ...]`. A single env's is returned as it is."""
        if self.time_axis == 1 or not self._batched:
            return self
        swapped = jax.tree.map(
            lambda leaf: leaf.swapaxes(0, 1),
            self,
            is_leaf=lambda node: isinstance(node, CompactObservations),
        )
        return swapped._replace(time_axis=1)

    def _require(self, user: str, *names: str) -> None:
        missing = [name for name in names if getattr(self, name) is None]
        if missing:
            raise ValueError(f"{user} needs {missing}. Add them to rollout's record=.")

    def __repr__(self) -> str:
        recorded = [name for name in FIELDS if getattr(self, name) is not None]
        return f"Trajectory({', '.join(recorded)})"


def flatten_substeps(trajectory: Trajectory) -> Trajectory:
    """The timeline of `T * S` sub-steps, from a pipe with `FrameSkip(substeps=True)`.

    Its values are those of the layer beneath the skip, in the same layout as `trajectory`, and
    padding is not `valid`. Each sub-step has its `action` and its `next_observation`; the one
    before it is not recorded, so `observation` is None.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.FrameSkip(4, substeps=True), jf.AutoReset())
    >>> _, trajectory = jf.rollout(env.vectorize(2), None, key, 5)
    >>> jf.flatten_substeps(trajectory).reward.shape
    (20, 2)
    """
    trajectory._require("flatten_substeps", "info", "valid")
    if "substeps" not in trajectory.info:
        raise ValueError(
            f"trajectory.info has only {list(trajectory.info)}. Use FrameSkip(substeps=True)."
        )
    # A held env's info repeats its last step, which must not count again.
    steps = blanked(trajectory.info["substeps"], ~trajectory.valid)
    info = dict(steps.info)
    fields = {name: getattr(steps, name) for name in ("reward", "terminated", "truncated", "valid")}
    fields |= {
        "action": trajectory.info["substep_actions"],
        "next_observation": steps.final_observation,
        "env_state": info.pop("env_state", None),
        "info": info,
    }
    if trajectory.first is not None:
        fields["first"] = jnp.zeros_like(steps.valid).at[..., 0].set(trajectory.first)
    time, substep = trajectory.time_axis, trajectory.valid.ndim

    def merge(leaf: jax.Array) -> jax.Array:
        return jax.lax.collapse(jnp.moveaxis(leaf, substep, time + 1), time, time + 2)

    return Trajectory(batched=trajectory._batched, time_axis=time, **jax.tree.map(merge, fields))


def first_from_done(done: Any, *, time_axis: int = 0, mode: str = "same_step") -> jax.Array:
    """Turns the done flags of data recorded elsewhere into `first`.

    Args:
        done: Whether the step taken from each stored observation ended its episode.
        time_axis: The axis of `done` that is time.
        mode: "same_step" if the next stored observation is the new episode's first. "next_step"
            if the old episode's last comes between, as in Gymnasium's vector envs.

    >>> jf.first_from_done([0, 1, 0, 0]).tolist()
    [True, False, True, False]
    """
    shift = 1 + (checks.choice("mode", mode, ("same_step", "next_step")) == "next_step")
    _, done, time_axis = check_stored((), checks.flags("done", done), time_axis)
    time = jax.lax.broadcasted_iota(jnp.int32, done.shape, time_axis)
    return (time == 0) | (jnp.roll(done, shift, time_axis) & (time >= shift))


def future_window(
    xs: PyTree, first: Any, num_steps: int, *, time_axis: int = 0, padding: str | float = "repeat"
) -> tuple[PyTree, jax.Array]:
    """Each stored value and the ones after it, as far as its episode and the data go.

    Args:
        xs, first, time_axis: As for `StreamTransform.offline`.
        num_steps: The window's length, on a new axis after those of `first`.
        padding: Past the end: "repeat" (the last value), "zeros" or a number.

    Returns:
        The windows, and bools `[*first.shape, num_steps]` that are true for padding.

    >>> windows, padded = jf.future_window([1, 2, 7], [1, 0, 1], 2)
    >>> windows.tolist(), padded.tolist()
    ([[1, 2], [2, 2], [7, 7]], [[False, False], [False, True], [False, True]])
    """
    xs, first, time_axis = check_stored(xs, first, time_axis)
    num_steps = checks.count("num_steps", num_steps, high=checks.MAX_WINDOW)
    time, end = jax.lax.broadcasted_iota(jnp.int32, first.shape, time_axis), first.shape[time_axis]
    lasts = jnp.where(jnp.roll(first, -1, time_axis), time, end - 1)
    left = (-running_max(-lasts, time_axis, reverse=True) - time)[..., None]
    ahead = jax.lax.broadcasted_iota(jnp.int32, (*first.shape, num_steps), first.ndim)
    windows = take_along_time(xs, jnp.minimum(ahead, left), time_axis, range(num_steps))
    padded = ahead > left
    fill = padding_value(padding)
    if fill is not None:
        windows = select(padded, checks.fill_like("padding", fill, windows), windows)
    return windows, padded
