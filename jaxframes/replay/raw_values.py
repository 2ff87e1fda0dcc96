"""The layers that replay applies to each draw, when it stores the values from before them."""

from typing import Any, NoReturn, Self

import jax

from jaxframes.base.module import Module
from jaxframes.base.trees import PyTree, nodes, zeros_like
from jaxframes.core.statistics import (
    Pooled,
    is_learning,
    one_for_each,
    take_shared,
    with_statistics,
)
from jaxframes.core.stream import StreamTransform, reach_of
from jaxframes.core.timestep import RAW, RAW_FINAL, RAW_REWARD, TimeStep
from jaxframes.pipe.containers import Chain
from jaxframes.pipe.on_observation import keeps_raw, keeps_raw_rewards
from jaxframes.pipe.pipe import Pipe, each_layer


class RawValues(Module):
    """What follows `keep_raw=True` in a pipe.

    Attributes:
        depth: How many of the pipe's transforms come before the stored observation.
        stream: The rest, as far as they change the observation, or None.
        reach: How many steps back `stream` looks.
        rewards: The normalizer of the stored rewards, or None.
        places: Where the normalizers of those two stand among the pipe's `num_normalizers`.
        stale: The live normalizers that act before the store.
    """

    def __init__(self, pipe: Pipe) -> None:
        entries = pipe.transforms
        keepers = (
            i for i, x in enumerate(entries) if isinstance(x, StreamTransform) and keeps_raw(x)
        )
        depth = next(keepers, len(entries))
        found = {i: _stream(pipe, i, entries[depth]) for i in range(depth, len(entries))}
        streams = {i: one for i, one in found.items() if one}
        paying = [i for i, x in enumerate(entries) if keeps_raw_rewards(x)][:1]
        stale = [
            x for i, x in enumerate(entries) if is_learning(x) and i not in (*streams, *paying)
        ]
        owners = [i for i, entry in enumerate(entries) for _ in nodes(entry, Pooled)]
        self.depth, self.reach = depth, sum(reach for _, reach in streams.values())
        self.stream = Chain(*(stream for stream, _ in streams.values())) if streams else None
        self.rewards = _reward_normalizer(pipe, paying[0]) if paying else None
        self.stale, self.num_normalizers = tuple(map(repr, stale)), len(owners)
        self.places = tuple(n for i in (*streams, *paying) for n, x in enumerate(owners) if x == i)

    def require_none_stale(self) -> None:
        for name in self.stale:
            raise ValueError(
                f"Replay would store what {name} gives, so each draw would stay scaled by the "
                "statistics of the time when it was added. Set its keep_raw=True and pass "
                "statistics= to sample, or freeze it. If you mean it, pass allow_stale=True."
            )

    def before(self, timestep: TimeStep) -> TimeStep:
        """`timestep` with the raw values in the place of the others."""
        names = {"observation": RAW, "final_observation": RAW_FINAL} if self.stream else {}
        names |= {"reward": RAW_REWARD} if self.rewards else {}
        if missing := [name for name in names.values() if name not in timestep.info]:
            raise ValueError(f"timestep.info lacks {missing}. Pass it as the env gave it.")
        return timestep._replace(**{field: timestep.info[name] for field, name in names.items()})

    def using(self, statistics: PyTree) -> Self:
        """A copy whose normalizers apply `statistics`, which are the whole pipe's."""
        parts = self.stream, self.rewards
        if statistics is None:
            if is_learning(parts):
                raise ValueError(
                    "statistics=None, but the buffer holds raw values. Pass "
                    "statistics=jf.get_statistics(state), with the env's present state."
                )
            return self
        if not nodes(parts, Pooled):
            raise ValueError(
                "statistics were given, but the buffer holds no raw values to scale. Use "
                "Normalize(keep_raw=True) in the pipe, or leave them out."
            )
        entries = one_for_each(statistics, self.num_normalizers)
        stream, rewards = with_statistics(parts, [entries[place] for place in self.places])
        return self._replace(stream=stream, rewards=rewards)

    def scaled(self, rewards: PyTree) -> PyTree:
        """Stored rewards `[samples, steps, ...]` as the pipe would give them now."""
        if (normalizer := self.rewards) is None:
            return rewards

        def scale(reward: PyTree) -> PyTree:
            return normalizer.apply_statistics(normalizer.start_statistics(reward), reward)

        return jax.vmap(jax.vmap(scale))(rewards)


def _stream(pipe: Pipe, index: int, keeper: Any) -> tuple[StreamTransform, int] | None:
    """What a transform does to observations and how far back it looks, or None if nothing."""
    entry, layer = each_layer(pipe)[index]
    effects = layer.effects
    if stream := layer.stream:
        frozen = with_statistics(stream, zeros_like(take_shared(layer.start_shapes[0][1])[1]))
        if (reach := reach_of(frozen, layer.inner.observation_spec)) is not None:
            return stream, reach
    keeps_raws = effects.always_passes("info", RAW) and effects.passes("info", RAW_FINAL)
    if layer.stream or entry.stage in ("timing", "reset") or not (effects.keeps() and keeps_raws):
        _refuse(entry, keeper)
    return None


def _reward_normalizer(pipe: Pipe, index: int) -> Any:
    for entry, layer in each_layer(pipe)[index + 1 :]:
        if not (layer.effects.passes("reward") and layer.effects.passes("info", RAW_REWARD)):
            _refuse(entry, pipe.transforms[index])
    return pipe.layers[index + 1].transform


def _refuse(entry: Any, keeper: Any) -> NoReturn:
    raise ValueError(
        f"Replay would store the values from before {keeper!r}, but cannot apply {entry!r} to a "
        "draw. Move that earlier in the pipe: only windows, normalizers and streams without state "
        "may change those values afterwards."
    )
