"""Sends the bare env's own return and length up a pipe in `info`, to be scored."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxframes.base.trees import PyTree, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import EachTimestep, Key, Pair, StepTransform, Transform
from jaxframes.data.env_state import require_carried
from jaxframes.pipe.layer import AnyTransform, Layer
from jaxframes.pipe.pipe import Pipe, each_layer, with_transforms
from jaxframes.pipe.restarts import joins_episodes, steps_in_the_open
from jaxframes.pipe.turns import has_turns, plays_others
from jaxframes.transforms.auto_reset import AutoReset
from jaxframes.transforms.episode import EpisodeStats, EpisodeTotals

TOTALS, ENDED = "jaxframes_task_totals", "jaxframes_task_ended"  # Entries of `info`.


def with_task_totals(pipe: Pipe) -> Pipe:
    """A pipe that resets, with fresh starts, and with both entries in its `info`."""
    # The task is the game for one that an opponent leaves.
    layers = pipe.layers[1:] if has_turns(pipe.layers[0]) else ()
    depth = max((layer.depth - 1 for layer in layers if plays_others(layer)), default=0)
    task, rest = pipe.transforms[:depth], pipe.transforms[depth:]
    entries: list[AnyTransform] = [*task, _Totals(), *[_Ended()] * bool(pipe.env.reset_mode)]
    counting = with_transforms(pipe, (*entries, *rest))
    require_carried(counting, TOTALS, "The scores travel", depth)
    for entry, layer in each_layer(counting)[len(entries) :]:
        if isinstance(entry, AutoReset):
            strategy = "auto" if entry.strategy == "cached" else entry.strategy
            entries.append(entry._replace(stagger=False, strategy=strategy))
        elif not joins_episodes(layer):
            entries.append(entry)
        elif steps_in_the_open(layer) and not layer.inner.reset_mode:
            entries += [_Gains(), entry, _Joined()]
        else:
            raise ValueError(
                f"env has {entry!r}, which restarts the env beneath it in a way that hides the "
                "task's rewards. Put it before AutoReset, and call env.step once, outside any "
                "loop, cond or jit."
            )
        if layer.reset_mode and not layer.inner.reset_mode:
            entries.append(_Ended())
    return with_transforms(counting, entries)


class _Totals(EpisodeStats):
    """Stands first, and leaves alone the entries of any other `EpisodeStats`."""

    def _reported(self, timestep: TimeStep, totals: EpisodeTotals) -> TimeStep:
        return with_info(timestep, **{TOTALS: totals})


class _Ended(EachTimestep):
    """Stands right after the resets, since a later layer may show each life as an episode."""

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[None, TimeStep]:
        return None, with_info(timestep, **{ENDED: timestep.done & timestep.valid})


class _Gains(StepTransform[Pair]):
    """Stands beneath a layer that restarts its env, and reports what each step adds."""

    def __init__(self, report: Callable[[EpisodeTotals], object] = id) -> None:
        self.report = report

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[Pair, TimeStep]:
        return (zeros_like(timestep.info[TOTALS]), jnp.asarray(False)), timestep

    def on_timestep(
        self, env: Env, state: Pair, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[Pair, TimeStep]:
        (counted, had_ended), totals = state, timestep.info[TOTALS]
        self.report(zero_where(had_ended, jax.tree.map(operator.sub, totals, counted)))
        return (totals, timestep.done), timestep


class _Joined(Transform):
    """Stands above that layer, and sums the gains. They bypass `info`, which a restart may wipe."""

    _needs_no_watch = True

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        inner, timestep = env.init(key)
        return (inner, zeros_like(timestep.info[TOTALS])), timestep

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        assert isinstance(env, Layer) and isinstance(env.inner, Layer)
        gains: list[EpisodeTotals] = []
        watched = Layer(Layer(env.inner.inner, _Gains(gains.append)), env.transform)
        inner, timestep = watched.step(key, state[0], action)
        totals = jax.tree.map(jnp.add, state[1], zero_where(~timestep.valid, gains[-1]))
        return (inner, zero_where(timestep.done, totals)), with_info(timestep, **{TOTALS: totals})
