"""The loop that runs several steps of an env as one, and stops at the episode's end."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.core import checks
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import Transform
from jaxframes.core.trees import (
    PyTree,
    as_paths,
    get_entry,
    repeated,
    select,
    set_entry,
    zero_where,
    zeros_like,
)
from jaxframes.transforms.unroll import scan


class _Input(NamedTuple):
    """All that decides a sub-step: `number` picks its key and its action."""

    state: PyTree
    number: jax.Array


class _Progress(NamedTuple):
    """The next sub-step, its reward's weight, and the sums over those before it."""

    given: _Input
    weight: jax.Array
    sums: dict[str, Any]


def _appended(earlier: PyTree, last: PyTree, drop: int = 0) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[drop:], b[None]]), earlier, last)


def _shifted(earlier: _Input | None, last: _Input) -> _Input | None:
    return earlier and _appended(earlier, last, drop=1)


class SubstepLoop(Transform):
    """What `FrameSkip` and `ActionChunk` share.

    Once a sub-step ends the episode, its input is frozen, and each later pass replays that same
    transition. So no ended env is stepped, and the result comes from the last passes. Those stand
    outside the main scan, which lets XLA drop the observation, and any rendering, from the rest.

    Pooling k frames takes the last k passes. An env that has ended spends them on replaying the
    sub-steps before its end, so the env beneath is stepped no more often than without a pool.
    """

    stage = "timing"

    def __init__(
        self, longest: int, substeps: bool, max_pool: int, discount: float, sum_info: Any
    ) -> None:
        self._longest = longest
        self.substeps = checks.flag("substeps", substeps)
        self.max_pool = checks.count("max_pool", max_pool, high=checks.MAX_WINDOW)
        self.discount = checks.number("discount", discount, 0, 1)
        checks.broadcasts("discount", self.discount, ())
        self.sum_info = as_paths("sum_info", sum_info)

    def check(self, env: Env) -> None:
        if self.sum_info:
            jax.eval_shape(lambda: self._terms(env.init(jax.random.key(0))[1]))

    def _terms(self, timestep: TimeStep, weight: Any = 1.0) -> dict[str, Any]:
        """What one sub-step adds to the sums."""

        def countable(leaf: jax.Array) -> jax.Array:
            narrow = not jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.dtype.itemsize < 4
            return leaf.astype(jnp.int32) if narrow else leaf

        return {
            "reward": jax.tree.map(lambda r: r * jnp.asarray(weight, r.dtype), timestep.reward),
            "count": timestep.info.get("num_substeps", timestep.valid.astype(jnp.int32)),
            "info": [jax.tree.map(countable, get_entry(timestep.info, p)) for p in self.sum_info],
        }

    def _with_sums(self, timestep: TimeStep, sums: dict[str, Any]) -> TimeStep:
        info = {**timestep.info, "num_substeps": sums["count"]}
        for path, total in zip(self.sum_info, sums["info"], strict=True):
            info = set_entry(info, path, total)
        return timestep._replace(reward=sums["reward"], info=info)

    def _started(self, timestep: TimeStep, action: PyTree, show_actions: bool) -> TimeStep:
        """The first timestep, with blanks for what `_run` adds to `info`."""
        blanks = {"substep_actions": action} if show_actions else {}
        if self.substeps:
            blanks["substeps"] = timestep
        timestep = self._with_sums(timestep, self._terms(timestep))
        return with_info(timestep, **zeros_like(repeated(blanks, self._longest)))

    def _run(
        self,
        env: Env,
        key: jax.Array,
        state: PyTree,
        action_at: Callable[[jax.Array], PyTree],
        length: Any,
        show_actions: bool,
    ) -> tuple[PyTree, TimeStep]:
        """Runs `length` sub-steps, or fewer if the episode ends."""

        # Jitted, so that the env is traced once, however many loops run it.
        @functools.partial(jax.jit, inline=True)
        def attempt(given: _Input) -> tuple[PyTree, TimeStep]:
            step_key = jax.random.fold_in(key, given.number)
            return env.step(step_key, given.state, action_at(given.number))

        def advanced(progress: _Progress, state: PyTree, timestep: TimeStep) -> _Progress:
            given, weight, sums = progress
            sums = jax.tree.map(jnp.add, sums, self._terms(timestep, weight))
            return _Progress(_Input(state, given.number + 1), weight * self.discount, sums)

        def goes_on(given: _Input, timestep: TimeStep) -> jax.Array:
            return ~timestep.done & (given.number < length - 1)

        def one_pass(carry: Any, _: None) -> tuple[Any, TimeStep | None]:
            progress, earlier = carry
            state, timestep = attempt(progress.given)
            new = advanced(progress, state, timestep), _shifted(earlier, progress.given)
            carry = select(goes_on(progress.given, timestep), new, carry)
            return carry, timestep if self.substeps else None

        def pooled_pass(carry: Any, fallback: _Input) -> tuple[Any, TimeStep | None]:
            """An env that has ended spends this pass on a frame from before its end."""
            progress, latest, pool, active = carry
            active &= goes_on(progress.given._replace(number=progress.given.number - 1), latest)
            state, timestep = attempt(select(active, progress.given, fallback))
            pool = jax.tree.map(jnp.maximum, pool, timestep.observation)
            new = advanced(progress, state, timestep), timestep
            progress, latest = select(active, new, (progress, latest))
            return (progress, latest, pool, active), latest if self.substeps else None

        start = _Input(state, jnp.zeros((), jnp.int32))
        program, shapes = jax.make_jaxpr(attempt, return_shape=True)(start)
        no_sums = zeros_like(jax.eval_shape(self._terms, shapes[1]))
        progress = _Progress(start, jnp.ones((), jnp.result_type(self.discount, float)), no_sums)
        num_pooled = min(self.max_pool, self._longest)
        # Until it fills, this holds the first sub-step, whose replay leaves a maximum as it is.
        earlier = repeated(start, num_pooled - 1) if num_pooled > 1 else None
        carry, num_passes = (progress, earlier), self._longest - num_pooled
        (progress, earlier), passes = scan(one_pass, carry, None, num_passes, program)

        state, inner = attempt(progress.given)
        progress, pool = advanced(progress, state, inner), inner.observation
        passes = _appended(passes, inner) if self.substeps else None
        if earlier:
            pooling = progress, inner, pool, jnp.asarray(True)
            (progress, inner, pool, _), last = scan(
                pooled_pass, pooling, earlier, num_pooled - 1, program
            )
            passes = jax.tree.map(lambda *parts: jnp.concatenate(parts), passes, last)
            inner = inner._replace(observation=pool, final_observation=pool)

        (state, num_run), _, sums = progress
        timestep = self._with_sums(inner, sums)
        indices = jnp.arange(self._longest, dtype=jnp.int32)
        if show_actions:
            actions = jax.vmap(action_at)(jnp.minimum(indices, num_run - 1))
            timestep = with_info(timestep, substep_actions=actions)
        if self.substeps:
            timestep = with_info(timestep, substeps=blanked(passes, indices >= num_run))
        return state, timestep


def blanked(timestep: TimeStep, padding: jax.Array) -> TimeStep:
    """Clears the reward and the flags of the sub-steps that did not run."""
    names = ("valid", "reward", "terminated", "truncated")
    fields = zero_where(padding, {name: getattr(timestep, name) for name in names})
    if "substeps" in timestep.info:
        timestep = with_info(timestep, substeps=blanked(timestep.info["substeps"], padding))
    return timestep._replace(**fields)
