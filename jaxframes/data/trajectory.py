"""What a rollout records, and tools for data stored along time."""

from typing import Any, ClassVar, Generic, Literal, get_args

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.module import Module
from jaxframes.base.stored import read
from jaxframes.base.trees import Numbers, Path, PyTree, select
from jaxframes.core.env import ResetMode
from jaxframes.core.stream import check_stored
from jaxframes.core.timestep import FLAGS, Observation
from jaxframes.data.compact import CompactObservations
from jaxframes.data.dataset import windows_at
from jaxframes.data.episodes import episodes_of
from jaxframes.streams.window import Padding, padding_value

Decided = Literal["observation", "first", "action_mask", "action", "extras"]
Ended = Literal["reward", "terminated", "truncated"]
Field = Literal[Decided, Ended, "valid", "next_observation", "info", "env_state", "raw_observation"]
FIELDS: tuple[Field, ...] = get_args(Field)


class Trajectory(Module, Generic[Observation]):
    """A rollout's record: a pytree whose leaves are `[time, envs, ...]`.

    Attributes:
        observation: What the policy acted on.
        first: Whether that started an episode.
        action_mask: Its legal actions.
        action: The policy's action.
        extras: What else the policy recorded.
        reward: The step's reward.
        terminated: Whether the step ended its episode for good.
        truncated: Whether the episode was cut short there.
        valid: False for a next-step reset, and for an env that is held at its end.
        info: The step's `info`.
        next_observation: The step's true successor, also where the episode ended.
        env_state: The backend's state after each step, before any reset.
        raw_observation: With `keep_raw=True`, `observation` as it was before that transform. It
            is recorded with `info`, which holds the raw values from after each step.
        time_axis: 0, or 1 in the batch-major view.
    """

    leaf_fields: ClassVar[tuple[str, ...]] = FIELDS
    observation: Observation
    first: jax.Array
    action_mask: PyTree
    action: PyTree
    extras: PyTree
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    next_observation: Observation
    info: dict[str, Any]
    env_state: PyTree
    raw_observation: PyTree

    def __init__(
        self, *, batched: bool, time_axis: int = 0, partial: tuple[Path, ...] = (), **fields: PyTree
    ) -> None:
        self._batched, self.time_axis = batched, time_axis
        vars(self).update({name: fields.get(name) for name in FIELDS})
        # The records in `info` that hold only some of each step's sub-steps.
        self.partial = partial

    @property
    def batched(self) -> bool:
        """Whether it has an env axis."""
        return self._batched

    @property
    def done(self) -> jax.Array:
        """Where a step ended its episode: once each, even for an env that is then held."""
        require_fields(self, "done", "terminated", "truncated", "valid")
        return (self.terminated | self.truncated) & self.valid

    def batch_major(self) -> "Trajectory":
        """The same, with leaves `[envs, time, ...]`. A single env's is returned as it is."""
        if self.time_axis == 1 or not self._batched:
            return self
        require_axes(self, "batch_major")
        swapped = jax.tree.map(
            lambda leaf: leaf.swapaxes(0, 1),
            self,
            is_leaf=lambda node: isinstance(node, CompactObservations),
        )
        return swapped._replace(time_axis=1)

    def episodes(self) -> list[dict[str, PyTree]]:
        """The episodes that start and end within it, env by env, as `from_episodes` takes them.

        Each is a dict of NumPy arrays: `observations` (one more than the rest), `actions`,
        `rewards`, `terminations` and `truncations`. Its `infos` hold what was recorded of `info`
        and as "action_mask", for each observation. Steps that are not `valid` are left out.

        >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.TimeLimit(2), jf.AutoReset())
        >>> [x["observations"].shape for x in jf.rollout(env, None, key, 5)[1].episodes()]
        [(3, 3), (3, 3)]
        """
        names = "observation", "action", "reward", "terminated", "truncated", "next_observation"
        require_axes(self, "episodes", *names, "first", "valid")
        if checks.is_traced(self):
            raise TypeError("episodes have lengths of their own. Call it outside jit.")
        fields = {
            name: getattr(self, name) for name in (*names, "first", "valid", "info", "action_mask")
        }
        if isinstance(self.observation, CompactObservations):
            fields["observation"] = self.observation[:]
        return episodes_of(fields, self.time_axis)

    def __repr__(self) -> str:
        recorded = [name for name in FIELDS if getattr(self, name) is not None]
        return f"Trajectory({', '.join(recorded)})"


def require_fields(trajectory: Trajectory, user: str, *names: str) -> None:
    if missing := [name for name in names if getattr(trajectory, name) is None]:
        raise ValueError(f"{user} needs {missing}. Add them to rollout's record=.")


def require_axes(trajectory: Trajectory, user: str, *names: str) -> None:
    """Raises unless it has these fields, and its time axis is where it says."""
    if not isinstance(trajectory, Trajectory):
        raise TypeError(
            f"trajectory is a {type(trajectory).__name__}. Pass the second value of rollout."
        )
    require_fields(trajectory, user, *names)
    axes = ["time", "envs"][: 1 + trajectory.batched][:: 1 - 2 * trajectory.time_axis]
    for name in FLAGS:
        flags = getattr(trajectory, name)
        # One env's part of a time-major record still begins with time.
        if flags is not None and not trajectory.time_axis < jnp.ndim(flags) <= len(axes):
            raise ValueError(
                f"trajectory.{name} has shape {jnp.shape(flags)}, but {user} needs the axes "
                f"[{', '.join(axes)}]. For any other axis, such as seeds, jax.vmap the call."
            )


def first_from_done(
    done: Numbers, *, time_axis: int = 0, mode: ResetMode = "same_step"
) -> jax.Array:
    """Turns the done flags of data recorded elsewhere into `first`.

    Args:
        done: Whether the step taken from each stored observation ended its episode.
        time_axis: The axis of `done` that is time.
        mode: "same_step" if the next stored observation is the new episode's first. "next_step"
            if the old episode's last comes between, as in Gymnasium's vector envs.

    Returns:
        Flags shaped like `done`, true for each episode's first observation.

    >>> jf.first_from_done([0, 1, 0, 0]).tolist()
    [True, False, True, False]
    """
    shift = 1 + (checks.choice("mode", mode, ("same_step", "next_step")) == "next_step")
    _, done, time_axis = check_stored((), checks.flags("done", read("done", done)), time_axis)
    time = jax.lax.broadcasted_iota(jnp.int32, done.shape, time_axis)
    return (time == 0) | (jnp.roll(done, shift, time_axis) & (time >= shift))


def future_window(
    xs: PyTree,
    first: Numbers,
    num_steps: int,
    *,
    time_axis: int = 0,
    padding: Padding = "repeat",
    indices: Any = None,
) -> tuple[PyTree, jax.Array]:
    """Action chunks from a dataset: each stored value and the next ones of its episode.

    Args:
        xs: The values. Every leaf's shape begins with that of `first`.
        first: Where episodes start, with a time axis and any batch axes. For a rollout with steps
            that are not `valid`, pass `first | ~valid`.
        num_steps: The window's length, on a new axis after those of `first`.
        time_axis: The axis of `first` that is time.
        padding: Past the end: "repeat" (the last value), "zeros" or a number.
        indices: Only these windows, as for `offline_at`, whose shape then stands for that of
            `first`. Outside `jit` only their values are read, so `xs` may lie on disk.

    Returns:
        The windows, and bools `[*first.shape, num_steps]` that are true for padding.

    >>> windows, padded = jf.future_window([1, 2, 7], [1, 0, 1], 2)
    >>> windows.tolist(), padded.tolist()
    ([[1, 2], [2, 2], [7, 7]], [[False, False], [False, True], [False, True]])
    """
    num_steps = checks.count("num_steps", num_steps, high=checks.MAX_WINDOW)
    windows, padded = windows_at(xs, first, time_axis, num_steps, indices)
    fill = padding_value(padding)
    if fill is not None:
        windows = select(padded, checks.fill_like("padding", fill, windows), windows)
    return windows, padded
