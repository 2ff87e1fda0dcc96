"""The loop that runs several steps of an env as one, and stops at the episode's end."""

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


class _Input(NamedTuple):
    """All that decides a sub-step: `number` picks its key and its action."""

    state: PyTree
    number: jax.Array


def _appended(earlier: PyTree, last: PyTree, drop: int = 0) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[drop:], b[None]]), earlier, last)


class SubstepLoop(Transform):
    """What `FrameSkip` and `ActionChunk` share.

    Once a sub-step ends the episode, its input is frozen, and each later pass replays that same
    transition. So no ended env is stepped, and the last pass always gives the result. That pass
    stands outside the scan, which lets XLA drop the observation, and any rendering, from the rest.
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

        def attempt(given: _Input) -> tuple[PyTree, TimeStep]:
            step_key = jax.random.fold_in(key, given.number)
            return env.step(step_key, given.state, action_at(given.number))

        def one_pass(carry: Any, _: None) -> tuple[Any, TimeStep | None]:
            given, earlier, weight, sums = carry
            state, timestep = attempt(given)
            goes_on = ~timestep.done & (given.number < length - 1)
            advanced = (
                _Input(state, given.number + 1),
                earlier and _appended(earlier, given, drop=1),
                weight * self.discount,
                jax.tree.map(jnp.add, sums, self._terms(timestep, weight)),
            )
            return select(goes_on, advanced, carry), timestep if self.substeps else None

        start = _Input(state, jnp.zeros((), jnp.int32))
        # Until it fills, the pool replays the first sub-step, which leaves a maximum as it is.
        earlier = min(self.max_pool, self._longest) - 1
        pool = repeated(start, earlier) if earlier else None
        no_sums = zeros_like(jax.eval_shape(lambda: self._terms(attempt(start)[1])))
        carry = start, pool, jnp.ones((), jnp.result_type(self.discount, float)), no_sums
        (last, pool, weight, sums), passes = jax.lax.scan(one_pass, carry, length=self._longest - 1)

        state, inner = attempt(last)
        timestep = self._with_sums(inner, jax.tree.map(jnp.add, sums, self._terms(inner, weight)))
        if pool:
            frames = jax.vmap(attempt)(pool)[1].observation
            pooled = jax.tree.map(lambda a, b: jnp.maximum(a.max(0), b), frames, inner.observation)
            timestep = timestep._replace(observation=pooled, final_observation=pooled)
        indices = jnp.arange(self._longest, dtype=jnp.int32)
        if show_actions:
            actions = jax.vmap(action_at)(jnp.minimum(indices, last.number))
            timestep = with_info(timestep, substep_actions=actions)
        if self.substeps:
            substeps = blanked(_appended(passes, inner), indices > last.number)
            timestep = with_info(timestep, substeps=substeps)
        return state, timestep


def blanked(timestep: TimeStep, padding: jax.Array) -> TimeStep:
    """Clears the reward and the flags of the sub-steps that did not run."""
    names = ("valid", "reward", "terminated", "truncated")
    fields = zero_where(padding, {name: getattr(timestep, name) for name in names})
    if "substeps" in timestep.info:
        timestep = with_info(timestep, substeps=blanked(timestep.info["substeps"], padding))
    return timestep._replace(**fields)
