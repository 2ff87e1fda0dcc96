"""Runs a pipe's own layers once through a recording, in order."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.module import Module, compiled
from jaxframes.base.static import Static
from jaxframes.base.trees import PyTree, map_nodes
from jaxframes.core.env import Env, batch_shape, env_label, require_env
from jaxframes.core.lasting import Lasting
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import EachTimestep, Key, Pair, Transform
from jaxframes.data.recording import Recording, at, first_rows
from jaxframes.data.rollout import DEFAULT_RECORD, Carry, Script, rollout
from jaxframes.data.trajectory import Trajectory
from jaxframes.pipe.layer import Layer, edit_base, innermost
from jaxframes.pipe.order import reset_place
from jaxframes.pipe.pipe import Pipe, batch_of, each_layer, with_transforms
from jaxframes.pipe.state import PipeState
from jaxframes.transforms.auto_reset import AutoReset, with_reset

HIDDEN = "jaxframes_hidden_ending"  # An entry of `info`, around the reset.
NO_ROW = 2**31 - 1


def play_back(
    pipe: Env,
    *,
    key: Key = None,
    record: Iterable[str] = DEFAULT_RECORD,
    compact: bool = False,
) -> tuple[Carry, Trajectory]:
    """Runs a pipe over `from_episodes` once through all its steps, with the recorded actions.

    The layers give what they would have given live, and normalisers count each observation once.
    A pipe with no `AutoReset` gets same-step resets. No reset follows the last episode.

    A vectorised pipe shares the episodes among its envs, in order, which is much faster on an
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
    player = Player(pipe)
    if record is not DEFAULT_RECORD:
        record = (record,) if isinstance(record, str) else tuple(record)
    options = {"compact": compact} | ({} if record is DEFAULT_RECORD else {"record": record})
    carry, steps = _played(
        player, checks.key(jax.random.key(0) if key is None else key), Static(options)
    )
    player.require_same_endings(carry.state)
    state = player.as_given(carry.state)
    return carry._replace(state=state if isinstance(pipe, Pipe) else state.env), steps


@compiled
def _played(player: "Player", key: jax.Array, options: Static) -> tuple[Carry, Trajectory]:
    start_key, key = jax.random.split(key)
    start, script = player.start(start_key), player.script()
    return rollout(
        player.pipe, script, key, player.num_steps, start=start, pass_state=True, **options.value
    )


class Player(Module):
    """A pipe over a recording, made to go through it in order.

    Attributes:
        num_steps: How many the env with the most takes.
        firsts: The first row of each env's share, and `lasts` its last.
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

        self.place, self.has_own_reset = reset_place(pipe.transforms), pipe is given
        reset: Any = pipe.transforms[self.place]
        if isinstance(reset, AutoReset):  # Other starts than the recording's make no sense.
            reset = reset._replace(stagger=False, strategy="auto", _limit=None)
        entries = [*pipe.transforms]
        entries[self.place : self.place + 1] = _InOrder(), reset, _Revealed()
        self.pipe = with_transforms(pipe, entries)

    def start(self, key: jax.Array) -> tuple[PipeState, TimeStep]:
        def start(env: Layer, key: jax.Array, _: PyTree, share: Pair) -> tuple[Pair, TimeStep]:
            return map_nodes(lambda x: x._replace(share=share), env, _InOrder).init(key)

        call = start, key, (self.firsts, self.lasts), self.firsts < self.lasts
        return batch_of(self.pipe).run(self.pipe.env, self.pipe.transforms, None, call)

    def script(self) -> Script:
        def recorded(key: jax.Array, timestep: TimeStep, _: None, state: PipeState) -> PyTree:
            return at(self.pipe.env.rows.action, state.env + 1)  # type: ignore[attr-defined]

        return Script(
            recorded, (lambda state: state.env < self.lasts) if self.pipe.num_envs else None
        )

    def as_given(self, state: PipeState) -> PipeState:
        own, i = state.transforms, self.place
        return state._replace(
            transforms=own[:i] + own[i + 1 : i + 1 + self.has_own_reset] + own[i + 3 :]
        )

    def require_same_endings(self, state: PipeState) -> None:
        row = state.transforms[self.place].first_misfit.min()
        fix = "Cut the episodes yourself, and leave out the TimeLimit or the Rewrite that does so."
        if checks.is_traced(row):
            checks.warn_if(row != NO_ROW, f"The pipe changes where a recorded episode ends. {fix}")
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
        if (
            not effects.in_step
            or effects.edits_backend(effects.init)
            or effects.edits_backend(effects.step)
        ):
            fault = "change which steps the recorded actions take"
        elif not effects.passes_action:
            fault = "change the recorded actions"
        else:
            continue
        raise ValueError(
            f"pipe has {entry!r}, which would {fault}. Leave it out here. For learning, transform "
            "the played-back actions yourself."
        )


class _Place(NamedTuple):
    row: jax.Array  # Where the next episode would start.
    last: jax.Array
    first_misfit: jax.Array  # The row at which the layers' ending first differs from the data's.


class _InOrder(Lasting, Transform):
    """Stands just before the reset. It hides an env's last ending, so that no start follows."""

    leaf_fields = ("share",)

    def __init__(self) -> None:
        self.share = 0, 0  # The env's first row and its last.

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        return self.restart(
            env, key, _Place(*(jnp.asarray(x, jnp.int32) for x in (*self.share, NO_ROW)))
        )

    def restart(self, env: Env, key: jax.Array, own: _Place) -> tuple[Pair, TimeStep]:
        def moved(base: Any) -> Layer:
            return base._replace(inner=base.inner.starting_at(own.row))

        inner, timestep = edit_base(env, moved).init(key)
        no = jnp.asarray(False)
        return (inner, own), with_info(timestep, **{HIDDEN: (no, no)})

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        (inner, timestep), own = env.step(key, state[0], action), state[1]
        recording: Any
        recording, row = innermost(env, inner)
        shown, is_last = at(recording.rows[3:], row), row == own.last
        fits = (timestep.done == (shown[0] | shown[1])) | is_last
        own = _Place(row + 1, own.last, jnp.minimum(own.first_misfit, jnp.where(fits, NO_ROW, row)))
        hidden = timestep.terminated & is_last, timestep.truncated & is_last
        flags = {
            "terminated": timestep.terminated & ~is_last,
            "truncated": timestep.truncated & ~is_last,
        }
        return (inner, own), with_info(timestep._replace(**flags), **{HIDDEN: hidden})


class _Revealed(EachTimestep):
    """Stands just after the reset, and puts that ending back."""

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[None, TimeStep]:
        info = dict(timestep.info)
        terminated, truncated = info.pop(HIDDEN)
        flags = {
            "terminated": timestep.terminated | terminated,
            "truncated": timestep.truncated | truncated,
        }
        return None, timestep._replace(info=info, **flags)
