"""Runs a pipe's own layers once through a recording, in order."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.module import Module, compiled
from jaxframes.base.static import Static
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env, batch_shape, env_label, require_env
from jaxframes.core.policy import PolicyOutput
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Key
from jaxframes.data.recording import Recording, Rows, at, first_rows
from jaxframes.data.rollout import DEFAULT_RECORD, Carry, Script, rollout
from jaxframes.data.trajectory import Trajectory
from jaxframes.pipe.pipe import Pipe, each_layer, reset_depth, start_reporting
from jaxframes.pipe.report import Count, Report
from jaxframes.pipe.state import PipeState
from jaxframes.transforms.added_reset import with_plain_reset, with_reset

NO_ROW = 2**31 - 1


class Place(NamedTuple):
    """The script's state."""

    row: jax.Array  # The one that the latest action led to.
    first_misfit: jax.Array  # The row at which the layers' ending first differs from the data's.


def play_back(
    pipe: Env,
    *,
    key: Key = None,
    record: Iterable[str] = DEFAULT_RECORD,
    compact: bool = False,
) -> tuple[Carry, Trajectory]:
    """Runs a pipe over `from_episodes` once through all its steps, with the recorded actions.

    The layers give what they would have given live, and normalizers count each observation once.
    A pipe with no `AutoReset` gets same-step resets. No reset follows the last episode.

    A vectorized pipe shares the episodes among its envs, in order, which is much faster on an
    accelerator. An env that has run out takes steps that are not `valid`.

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
    player = InOrder(pipe)
    if record is not DEFAULT_RECORD:
        record = (record,) if isinstance(record, str) else tuple(record)
    options = {"compact": compact} | ({} if record is DEFAULT_RECORD else {"record": record})
    carry, steps = _played(
        player, checks.key(jax.random.key(0) if key is None else key), Static(options)
    )
    player.require_same_endings(carry.policy_state)
    state = player.as_given(carry.state)
    return Carry(state if isinstance(pipe, Pipe) else state.env, carry.timestep), steps


@compiled
def _played(player: "InOrder", key: jax.Array, options: Static) -> tuple[Carry, Trajectory]:
    start_key, key = jax.random.split(key)
    start, script = player.start(start_key), player.script()
    return rollout(
        player.pipe, script, key, player.num_steps, start=start, pass_state=True, **options.value
    )


class InOrder(Module):
    """A pipe over a recording, made to go through it in order.

    Attributes:
        num_steps: How many the env with the most takes.
        firsts: The first row of each env's share, and `lasts` its last.
        episodes: The numbers of each env's first episode and of its last.
    """

    def __init__(self, env: Env) -> None:
        require_env(env)
        given = env.pipe()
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
        self.num_steps = int(np.max(lasts - firsts - np.maximum(resets - 1, 0)))
        self.firsts, self.lasts = (x.reshape(batch_shape(pipe)) for x in (firsts, lasts))

        self.episodes = tuple(x.reshape(batch_shape(pipe)) for x in (cuts[:-1], cuts[1:] - 1))
        self.pipe = with_plain_reset(pipe)._replace(env=given.env._replace(stays_open=True))
        self.has_own_reset = pipe is given

    def start(self, key: jax.Array) -> Carry:
        first, last = self.pipe.batch.placed([jnp.asarray(x, jnp.int32) for x in self.episodes])
        report = Report(episodes=Count(reset_depth(self.pipe), first, 1, last=last))
        progress = Place(jnp.zeros_like(first), jnp.full_like(first, NO_ROW))
        return Carry(*start_reporting(self.pipe, key, report, first <= last), progress)

    def script(self) -> Script:
        rows: Rows = self.pipe.env.rows  # type: ignore[attr-defined]

        def recorded(key: jax.Array, _: TimeStep, before: Place, state: PipeState) -> PyTree:
            (row, report), flags = state.env, at((rows.terminated, rows.truncated), before.row)
            fits = (report.episodes.ended == (flags[0] | flags[1])) | (before.row >= self.lasts)
            misfit = jnp.minimum(before.first_misfit, jnp.where(fits, NO_ROW, before.row))
            return PolicyOutput(at(rows.action, row + 1), policy_state=Place(row + 1, misfit))

        goes_on = (lambda state: state.env.state < self.lasts) if self.pipe.num_envs else None
        return Script(recorded, goes_on)

    def as_given(self, state: PipeState) -> PipeState:
        own, i = state.transforms, reset_depth(self.pipe) - 2
        return state if self.has_own_reset else state._replace(transforms=own[:i] + own[i + 1 :])

    def require_same_endings(self, progress: Place) -> None:
        row = progress.first_misfit.min()
        fix = "Cut the episodes yourself, and leave out the TimeLimit or the Rewrite that does so."
        if checks.is_traced(row):
            checks.raise_if(row != NO_ROW, f"The pipe changes where a recorded episode ends. {fix}")
        elif row != NO_ROW:
            starts = first_rows(self.lengths)
            i = np.searchsorted(starts, row, "right") - 1
            raise ValueError(
                f"Episode {i} has {self.lengths[i]} steps, but the pipe changes whether it ends "
                f"after {row - starts[i]}. {fix}"
            )


def _shares(lengths: np.ndarray, num_envs: int) -> np.ndarray:
    """The first episode of each env, and then their number. Each env gets about as many steps."""
    middles = np.cumsum(lengths) - lengths / 2
    return np.searchsorted(middles, np.linspace(0, lengths.sum(), num_envs + 1))


def _require_passive(pipe: Pipe) -> None:
    for entry, layer in each_layer(pipe):
        if entry.stage == "reset" or layer.stream:
            continue
        effects = layer.effects
        if not effects.in_step or effects.changes_backend:
            fault = "change which steps the recorded actions take"
        elif not effects.passes_action:
            fault = "change the recorded actions"
        else:
            continue
        raise ValueError(
            f"pipe has {entry!r}, which would {fault}. Leave it out here. For learning, transform "
            "the played-back actions yourself."
        )
