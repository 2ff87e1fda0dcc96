"""Pictures of a rollout. Each takes a `Trajectory`, and draws on `axes` or on a new figure."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxframes.base import checks
from jaxframes.base.optional import require
from jaxframes.base.trees import Entry, PyTree, as_path, get_entry
from jaxframes.data.compact import CompactObservations
from jaxframes.data.flatten_substeps import flatten_substeps, has_substeps, require_whole
from jaxframes.data.trajectory import Trajectory, require_axes

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.figure import Figure

__all__ = ["actions", "animation", "episodes", "film_strip"]

RESET, TRUNCATED, RUNNING, PADDING = "#d1495b", "#edae49", "#00798c", "#e3e3e3"


def _pyplot() -> ModuleType:
    return require("matplotlib.pyplot", "matplotlib")


def _axes(axes: Any, height: float = 2.6) -> Any:
    return axes or _pyplot().subplots(figsize=(8, height), layout="constrained")[1]


def _one_env(trajectory: Trajectory, env_index: int, *names: str) -> Trajectory:
    require_axes(trajectory, "This picture", *names)
    if not trajectory.batched:
        return trajectory
    by_env = trajectory.batch_major()
    last = len(jax.tree.leaves(getattr(by_env, names[0]))[0]) - 1
    env_index = checks.count("env_index", env_index, low=0, high=last)
    one = jax.tree.map(
        lambda leaf: leaf[env_index],
        by_env,
        is_leaf=lambda node: isinstance(node, CompactObservations),
    )
    return one._replace(_batched=False, time_axis=0)


def _array(values: PyTree, entry: Entry) -> np.ndarray:
    values = values[:] if isinstance(values, CompactObservations) else values
    values = values if entry is None else get_entry(values, as_path("entry", entry))
    if not hasattr(values, "shape"):
        raise ValueError(f"entry={entry!r} is not one array. Name one of {list(values)}.")
    is_rgb_bytes = values.dtype == np.uint8 and 3 in values.shape[2:] and values.ndim > 3
    return np.asarray(values, np.uint8 if is_rgb_bytes else float)


def _images(frames: np.ndarray) -> np.ndarray:
    """Frames along axis 0 as RGB. Channels come last; each has a colour unless there are three."""
    low, high = frames.min(), frames.max()
    is_bytes = frames.dtype == np.uint8
    if frames.ndim == 4 and frames.shape[-1] == 3 and (is_bytes or 0 <= low <= high <= 1):
        return frames / (255 if is_bytes else 1)  # Colours keep their shades.
    frames = (frames - low) / ((high - low) or 1)
    if frames.ndim > 4:
        raise ValueError(
            f"A frame has shape {frames.shape[1:]}, which is no image. Pass stack_axis."
        )
    if frames.ndim == 4 and frames.shape[-1] == 3:
        return frames
    if frames.ndim == 4 and frames.shape[-1] > 1:
        colours = _pyplot().colormaps["tab10"](np.arange(frames.shape[-1]) % 10)[:, :3]
        return np.minimum(frames @ colours, 1)
    height = frames.shape[1] if frames.ndim > 2 else 1
    return _pyplot().colormaps["viridis"](frames.reshape(len(frames), height, -1))[..., :3]


def film_strip(
    trajectory: Trajectory,
    env_index: int = 0,
    *,
    entry: Any = None,
    stack_axis: int = 0,
    num_steps: int = 10,
    axes: Any = None,
) -> "Figure":
    """One env's stacks around its first reset: a column for each step, a row for each slot.

    Args:
        trajectory: A rollout's record.
        env_index: Which env.
        entry: The entry to show, if the observation has several.
        stack_axis: The stack's axis, within one env's observation.
        num_steps: How many steps to show.
        axes: The matplotlib axes to draw on. By default, a new figure's.
    """
    steps = _one_env(trajectory, env_index, "first", "observation")
    stacks, first = _array(steps.observation, entry), np.asarray(steps.first)
    stack_axis = checks.axis("stack_axis", stack_axis, stacks.ndim - 1, stacks.shape[1:])
    num_steps = min(checks.count("num_steps", num_steps), len(first))
    reset = next((t for t in np.flatnonzero(first) if t >= num_steps // 3), 0)
    start = np.clip(reset - num_steps // 2 + 1, 0, len(first) - num_steps)
    stacks = np.moveaxis(stacks[start : start + num_steps], stack_axis + 1, 1)
    depth, title = stacks.shape[1], "Stacks across a reset (red)"
    if stacks.ndim == 3:  # A vector's elements have their own units, so each gets its own range.
        stacks = stacks - stacks.min((0, 1))
        stacks = stacks / np.maximum(stacks.max((0, 1)), 1e-30)
        title += (
            f"\nEach cell is a frame of {stacks.shape[2]} numbers, dark for low and light for high"
        )
    axes = _axes(axes, 0.9 + 7 * depth / max(num_steps, 8))
    for i, image in enumerate(_images(stacks.reshape(-1, *stacks.shape[2:]))):
        x, y = start + i // depth, i % depth
        axes.imshow(image, extent=(x - 0.46, x + 0.46, y + 0.46, y - 0.46), aspect="auto")
    for t in start + np.flatnonzero(first[start : start + num_steps]):
        axes.axvline(t - 0.5, color=RESET, linewidth=3)
    axes.set(xlim=(start - 0.55, start + num_steps - 0.5), ylim=(depth - 0.5, -0.5))
    axes.set(xticks=range(start, start + num_steps), yticks=range(depth))
    axes.set(xlabel="step", ylabel="slot", title=title)
    return axes.figure


def actions(
    trajectory: Trajectory,
    env_index: int = 0,
    *,
    entry: Any = None,
    element: int = 0,
    axes: Any = None,
) -> "Figure":
    """One element of the commanded action, against what `FrameSkip` ran at each sub-step.

    Args:
        trajectory: A rollout's record.
        env_index: Which env.
        entry: The entry to show, if the action has several.
        element: The index into the flattened action.
        axes: The matplotlib axes to draw on. By default, a new figure's.

    Raises:
        ValueError: If the skip lacks `substeps=True`.
    """
    steps = _one_env(trajectory, env_index, "first", "action", "info")
    if "substep_actions" not in steps.info:
        raise ValueError("trajectory has no sub-step actions. Use FrameSkip(substeps=True).")
    require_whole(steps, "substep_actions")
    commanded, ran = _array(steps.action, entry), _array(steps.info["substep_actions"], entry)
    num_steps, skip = ran.shape[:2]
    ran = ran.reshape(num_steps, skip, -1)
    element = checks.count("element", element, low=0, high=ran.shape[-1] - 1)
    if has_substeps(steps):
        ran[~np.asarray(steps.info["substeps"].valid)] = np.nan
    axes, style = _axes(axes), {"baseline": None, "linewidth": 1.5}
    axes.stairs(
        commanded.reshape(num_steps, -1)[:, element], color="gray", label="commanded", **style
    )
    edges = np.arange(num_steps * skip + 1) / skip
    axes.stairs(ran[..., element].ravel(), edges, color=RUNNING, label="executed", **style)
    for t in np.flatnonzero(steps.first):
        axes.axvline(t, color=RESET, linewidth=1.5)
    axes.set(xlabel="step", ylabel="action", title="Actions, and episode starts (red)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes.figure


def episodes(trajectory: Trajectory, *, max_envs: int = 32, axes: Any = None) -> "Figure":
    """Where each env's episodes end, and which steps or sub-steps are padding.

    Args:
        trajectory: A rollout's record.
        max_envs: The most envs to show.
        axes: The matplotlib axes to draw on. By default, a new figure's.
    """
    require_axes(trajectory, "This picture", "valid", "terminated", "truncated")
    steps = trajectory.batch_major()
    num_steps = steps.valid.shape[-1]
    valid, terminated, truncated = map(np.asarray, (steps.valid, steps.terminated, steps.truncated))
    if has_substeps(steps):
        # The flags stay the whole step's, since a layer above the skip may have ended the episode.
        ran = np.asarray(flatten_substeps(steps).valid).reshape(*valid.shape, -1)
        is_last = ran & (ran.cumsum(-1) == ran.sum(-1, keepdims=True))
        flags = ran, is_last & terminated[..., None], is_last & truncated[..., None]
        valid, terminated, truncated = (x.reshape(*valid.shape[:-1], -1) for x in flags)
    kinds = {"running": RUNNING, "terminated": RESET, "truncated": TRUNCATED, "padding": PADDING}
    grid = np.select([~valid, terminated, truncated], [3, 1, 2], 0)
    grid = np.atleast_2d(grid)[: checks.count("max_envs", max_envs)]
    axes, pyplot = _axes(axes), _pyplot()
    from matplotlib.colors import ListedColormap

    colours, extent = ListedColormap(list(kinds.values())), (0, num_steps, len(grid) - 0.5, -0.5)
    axes.imshow(
        grid, colours, vmin=0, vmax=3, extent=extent, aspect="auto", interpolation="nearest"
    )
    axes.hlines(np.arange(1, len(grid)) - 0.5, 0, num_steps, color="white", linewidth=2)
    patches = [pyplot.Rectangle((0, 0), 1, 1, color=colour) for colour in kinds.values()]
    axes.legend(patches, kinds, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set(xlabel="step", ylabel="env", title="Episode boundaries")
    axes.locator_params(integer=True)
    return axes.figure


def animation(
    trajectory: Trajectory,
    env_index: int = 0,
    *,
    entry: Any = None,
    stack_axis: int | None = None,
    fps: float = 10,
) -> "FuncAnimation":
    """Animates one env's `next_observation`, so each episode's end is shown.

    Args:
        trajectory: A rollout's record.
        env_index: Which env.
        entry: The entry to show, if the observation has several.
        stack_axis: Show only the last slot along this axis.
        fps: Frames a second.

    Returns:
        A matplotlib animation. Use `.save("run.gif")`, or `.to_jshtml()` in a notebook.
    """
    steps = _one_env(trajectory, env_index, "valid", "next_observation")
    frames = _array(steps.next_observation, entry)
    if stack_axis is not None:
        frames = frames.take(
            -1, 1 + checks.axis("stack_axis", stack_axis, frames.ndim - 1, frames.shape[1:])
        )
    times, images = np.flatnonzero(steps.valid), _images(frames)
    figure, axes = _pyplot().subplots(figsize=(2.5, 2.7))
    _pyplot().close(figure)  # Or a notebook would also show the still.
    shown = axes.imshow(images[0])
    axes.set_axis_off()
    from matplotlib.animation import FuncAnimation

    def draw(t: int) -> list[Any]:
        shown.set_data(images[t])
        return [shown, axes.set_title(f"step {t}")]

    return FuncAnimation(figure, draw, times, interval=1000 / checks.number("fps", fps, 1e-3))
