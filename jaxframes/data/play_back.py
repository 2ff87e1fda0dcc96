"""Runs a pipe's own layers once through a recording, in order."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.compiled import compiled
from jaxframes.base.module import Module, sharing_programs
from jaxframes.base.static import Static
from jaxframes.base.trees import PyTree, Tree, zero_where
from jaxframes.core.env import Env, as_pipe, batch_shape, env_label
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Key
from jaxframes.data.recording import Recording, at, first_rows
from jaxframes.data.rollout import DEFAULT_RECORD, Carry, rollout
from jaxframes.data.trajectory import Field, Trajectory
from jaxframes.pipe.pipe import Pipe, each_layer, reset_depth, start_each
from jaxframes.pipe.report import Report
from jaxframes.pipe.state import PipeState
from jaxframes.transforms.added_reset import with_plain_reset, with_reset

NO_ROW = 2**31 - 1


class Playlist(Report):
    """Starts an env's episodes in order, and hides the last one's ending from the reset.

    Attributes:
        row: The recording's row that the bare env is at, and `last` the last of its share.
        stepped: The row that the latest step led to, and whether the recording ends there.
        hidden: The `terminated` and `truncated` that the reset was not shown.
        first_misfit: The row at which the layers' ending first differs from the recording's.
    """

    leaf_fields = ("env_state", "row", "last", "stepped", "hidden", "first_misfit")

    def __init__(self, first: jax.Array, last: jax.Array, reset_depth: int) -> None:
        self.row, self.last, self.reset_depth = first - 1, last, reset_depth
        no, self.first_misfit = jnp.zeros_like(first, bool), jnp.full_like(first, NO_ROW)
        self.stepped, self.hidden = (first, no), (no, no)

    @property
    def goes_on(self) -> jax.Array | None:
        return self.row < self.last if self.row.ndim else None

    def before_start(self, bare: Any) -> tuple[Self, Env]:
        return self._replace(row=self.row + 1), bare._replace(starts=self.row[None] + 1)

    def after_step(self, layer: Any, state: PyTree, timestep: TimeStep) -> tuple[Self, TimeStep]:
        report, flags = self, (timestep.terminated, timestep.truncated)
        if layer.depth == 1:
            report = self._replace(row=state[0], stepped=(state[0], timestep.done))
        (row, ends), is_last = report.stepped, report.stepped[0] >= self.last
        if layer.depth == self.reset_depth - 1:
            report = report._replace(hidden=zero_where(~is_last, flags))
            flags = zero_where(is_last, flags)
        if layer.depth == self.reset_depth:
            fits = is_last | ~timestep.valid | (timestep.done == ends)
            misfit = jnp.minimum(self.first_misfit, jnp.where(fits, NO_ROW, row))
            report = self._replace(first_misfit=misfit)
            flags = jax.tree.map(jnp.logical_or, flags, self.hidden)
        return report, timestep._replace(terminated=flags[0], truncated=flags[1])


def play_back(
    pipe: Env,
    *,
    key: Key = None,
    record: Field | Iterable[Field] = DEFAULT_RECORD,
    compact: bool = False,
) -> tuple[Carry, Trajectory]:
    """Runs a pipe over `from_episodes` once through all its steps, with the recorded actions.

    The layers give what they would have given live, and normalizers count each observation once.
    A pipe with no `AutoReset` gets same-step resets. No reset follows the last episode.

    A vectorized pipe shares the episodes among its envs, in order, which is much faster on an
    accelerator. An env that has run out takes steps that are not `valid`, and that count as
    `first`, so that no window reaches into them.

    Args:
        pipe: `from_episodes(...)`, with any transforms.
        key: For transforms that are random. By default, a fixed one.
        record: The fields to keep, as for `rollout`.
        compact: Keep one frame a step, as for `rollout`.

    Returns:
        The last state and timestep, and the `Trajectory`, as `rollout` does.

    Raises:
        ValueError: If a layer would change the recorded actions, how many steps they take, or
            where an episode ends.

    >>> episode = {"observations": [1, 2, 3], "actions": [0, 0], "rewards": [0, 1]}
    >>> episode |= {"terminations": [0, 1], "truncations": [0, 0]}
    >>> _, steps = jf.play_back(jf.from_episodes([episode] * 2).pipe(jf.FrameStack(2)))
    >>> steps.observation.tolist()
    [[1, 1], [1, 2], [1, 1], [1, 2]]
    """
    player = sharing_programs(InOrder(pipe), pipe)
    record = (record,) if isinstance(record, str) else tuple(record)
    options = {"compact": compact} | ({} if record is DEFAULT_RECORD else {"record": record})
    carry, steps = _played(
        player, checks.key(jax.random.key(0) if key is None else key), Static(options)
    )
    (row, report), own = carry.state.env, carry.state.transforms
    if not player.has_own_reset:
        own = own[: report.reset_depth - 2] + own[report.reset_depth - 1 :]
    state = PipeState(row, own, carry.state.statistics) if isinstance(pipe, Pipe) else row
    return player.with_same_endings((Carry(state, carry.timestep), steps), report)


@compiled
def _played(player: "InOrder", key: jax.Array, options: Any) -> tuple[Carry, Trajectory]:
    start_key, key = jax.random.split(key)
    options = options.value | {"start": player.start(start_key), "pass_state": True}
    end, steps = rollout(
        player.pipe, lambda *x: player.action(x[-1]), key, player.num_steps, **options
    )
    if steps.first is None or not steps.batched:
        return end, steps
    is_idle = jnp.arange(player.num_steps)[:, None] >= player.counts[None]
    return end, steps._replace(first=steps.first | is_idle)


class InOrder(Module):
    """A pipe over a recording, made to go through it in order.

    Attributes:
        counts: How many steps each env takes, and `num_steps` the most.
        firsts: The first row of each env's share, and `lasts` its last.
    """

    def __init__(self, env: Env) -> None:
        given = as_pipe(env)
        if not isinstance(given.env, Recording):
            raise TypeError(
                f"pipe is over {env_label(given.env)}, which is no recording. Pass "
                "from_episodes(episodes).pipe(...)."
            )
        _require_passive(given)
        pipe = with_reset(given)
        self.lengths = given.env.lengths
        cuts, rows = _shares(self.lengths, pipe.num_envs or 1), first_rows(self.lengths)
        firsts, lasts = rows[cuts[:-1]], rows[cuts[1:]] - 1
        resets = np.diff(cuts) * (pipe.reset_mode == "same_step")
        self.counts = lasts - firsts - np.maximum(resets - 1, 0)
        self.num_steps = int(self.counts.max())
        self.firsts, self.lasts = (x.reshape(batch_shape(pipe)) for x in (firsts, lasts))
        self.pipe = with_plain_reset(pipe)._replace(env=given.env._replace(stays_open=True))
        self.has_own_reset = pipe is given

    def start(self, key: jax.Array) -> tuple[PipeState, TimeStep]:
        rows = [jnp.asarray(x, jnp.int32) for x in (self.firsts, self.lasts)]
        first, last = self.pipe.batch.placed(rows)
        report = Playlist(first, last, reset_depth(self.pipe))
        return start_each(self.pipe, key, None, {"report": report}, first <= last)

    def action(self, state: PipeState) -> PyTree:
        """The recorded action of the step that follows `state`."""
        return at(self.pipe.env.rows.action, state.env.state + 1)  # type: ignore[attr-defined]

    def with_same_endings(self, result: Tree, report: Playlist) -> Tree:
        """Returns `result`, or raises if the layers moved the end of a recorded episode."""
        row = report.first_misfit.min()
        fix = "Cut the episodes yourself, and leave out the TimeLimit or the Rewrite that does so."
        if not checks.is_traced(row) and row != NO_ROW:
            starts = first_rows(self.lengths)
            i = np.searchsorted(starts, row, "right") - 1
            raise ValueError(
                f"Episode {i} has {self.lengths[i]} steps, but the pipe changes whether it ends "
                f"after {row - starts[i]}. {fix}"
            )
        message = f"The pipe changes where a recorded episode ends. {fix}"
        return checks.guarded(result, row != NO_ROW, message)


def _shares(lengths: np.ndarray, num_envs: int) -> np.ndarray:
    """The first episode of each env, and then their number. Each env gets about as many steps."""
    middles = np.cumsum(lengths) - lengths / 2
    return np.searchsorted(middles, np.linspace(0, lengths.sum(), num_envs + 1))


def _require_passive(pipe: Pipe) -> None:
    for entry, layer in each_layer(pipe):
        if entry.stage == "reset" or layer.stream:
            continue
        effects = layer.effects
        if not effects.in_step or effects.changes_backend(effects.init, effects.step):
            fault = "change which steps the recorded actions take"
        elif not effects.passes_action:
            fault = "change the recorded actions"
        else:
            continue
        raise ValueError(
            f"pipe has {entry!r}, which would {fault}. Leave it out here. For learning, transform "
            "the played-back actions yourself."
        )
