"""Draws a later observation of a transition's episode, for hindsight and contrastive learners."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.static import Static
from jaxframes.replay.observations import Observations
from jaxframes.replay.samplers import Draws
from jaxframes.replay.store import Row
from jaxframes.replay.transitions import Transitions


def checked_future(future: Any, keeps_finals: bool) -> Any:
    if future is None:
        return None
    if not keeps_finals:
        raise ValueError(
            f"future={future!r} needs each episode's true final frame, but this Replay drops "
            "those of terminations. Pass keep_terminal=True."
        )
    if isinstance(future, str | bool):
        return Static(checks.choice("future", future, ("uniform", "final")))
    return checks.scalar("future", future, 0, 1)


def _offsets(bits: jax.Array, count: jax.Array, future: Any) -> jax.Array:
    if isinstance(future, Static):
        evenly = 1 + (bits % count.astype(bits.dtype)).astype(jnp.int32)
        return count if future.value == "final" else evenly
    # The inverse of a geometric distribution's sum, up to `count`. Near 1, it is the even one.
    share, steps = (bits >> 8).astype(jnp.float32) / 2**24, count.astype(jnp.float32)
    rate = jnp.log(jnp.clip(jnp.asarray(future, jnp.float32), 1e-30, 1 - 2**-24))
    drawn = jnp.log1p(share * jnp.expm1(rate * steps)) / rate
    return jnp.clip(1 + drawn.astype(jnp.int32), 1, count)


def with_future(
    batch: Transitions, observations: Observations, draws: Draws, row: Row, future: Any
) -> Transitions:
    view = observations.view
    steps, lacks_final = view.steps_left(draws.env, row)
    count = steps - lacks_final
    offset = jnp.minimum(_offsets(draws.bits, jnp.maximum(count, 1), future), count)
    later = row._replace(frame=view.wrapped(row.frame + offset), age=row.age + offset)
    return batch._replace(
        valid=batch.valid & (offset > 0),
        future_observation=observations.before(draws.env, later),
        future_offset=offset,
    )
