"""The sub-steps that a rollout recorded."""

import jax
import jax.numpy as jnp

from jaxframes.base.trees import Path
from jaxframes.core.timestep import TimeStep, blanked, map_nested
from jaxframes.data.trajectory import Trajectory, require_axes
from jaxframes.pipe.pipe import Pipe, each_layer
from jaxframes.transforms.substeps import SubstepLoop


def flatten_substeps(trajectory: Trajectory) -> Trajectory:
    """The timeline of `T * S` sub-steps, from a pipe with `FrameSkip(substeps=True)`.

    Its values are those of the layer beneath the skip, in the same layout as `trajectory`, and
    padding is not `valid`. Each sub-step has its `action` and its `next_observation`; the one
    before it is not recorded, so `observation` is None. With one loop inside another, record
    both and call this twice.

    Args:
        trajectory: A rollout's record, with its `info`.

    Returns:
        A `Trajectory` with one step for each sub-step.

    Raises:
        ValueError: If the sub-steps were not all recorded.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.FrameSkip(4, substeps=True), jf.AutoReset())
    >>> _, trajectory = jf.rollout(env.vectorize(2), None, key, 5)
    >>> jf.flatten_substeps(trajectory).reward.shape
    (20, 2)
    """
    require_axes(trajectory, "flatten_substeps", "info", "valid")
    require_whole(trajectory, "substeps")
    if not has_substeps(trajectory):
        raise ValueError(
            f"trajectory.info has only {list(trajectory.info)}. Use FrameSkip(substeps=True)."
        )
    # A held env's info repeats its last step, which must not count again.
    steps = map_nested(lambda one: blanked(one, ~trajectory.valid), trajectory.info["substeps"])
    info = dict(steps.info)
    fields = {name: getattr(steps, name) for name in ("reward", "terminated", "truncated", "valid")}
    fields |= {
        "action": trajectory.info["substep_actions"],
        "next_observation": steps.final_observation,
        "env_state": None if trajectory.env_state is None else info.pop("env_state", None),
        "info": info,
    }
    if trajectory.first is not None:
        fields["first"] = jnp.zeros_like(steps.valid).at[..., 0].set(trajectory.first)
    time, substep = trajectory.time_axis, trajectory.valid.ndim

    def merge(leaf: jax.Array) -> jax.Array:
        return jax.lax.collapse(jnp.moveaxis(leaf, substep, time + 1), time, time + 2)

    partial = tuple(path[1:] for path in trajectory.partial if path[1:])
    fields = jax.tree.map(merge, fields)
    return Trajectory(batched=trajectory.batched, time_axis=time, partial=partial, **fields)


def partial_records(pipe: Pipe) -> tuple[Path, ...]:
    """The records in `info` of which an outer loop passes on only its last sub-step's."""
    is_partial: dict[Path, bool] = {}
    for loop, layer in each_layer(pipe):
        records = loop.records if isinstance(loop, SubstepLoop) else ()
        nested = {("substeps", *at): was for at, was in is_partial.items() if "substeps" in records}
        passed_on = {
            path: was or layer.effects.num_substeps > 1
            for path, was in is_partial.items()
            if path[0] not in records
        }
        is_partial = passed_on | nested | {(name,): False for name in records}
    return tuple(path for path, partial in is_partial.items() if partial)


def has_substeps(trajectory: Trajectory) -> bool:
    """Whether every sub-step was recorded."""
    recorded = (trajectory.info or {}).get("substeps")
    return isinstance(recorded, TimeStep) and ("substeps",) not in trajectory.partial


def require_whole(trajectory: Trajectory, name: str) -> None:
    if (name,) in trajectory.partial:
        raise ValueError(
            f"trajectory.info[{name!r}] holds only the end of each step, since another FrameSkip "
            "or ActionChunk follows the one that made it. Pass substeps=True to that one too."
        )
