"""What `FrameSkip` and `ActionChunk` share: several steps of an env as one."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.trees import (
    Entries,
    Numbers,
    PyTree,
    as_paths,
    for_summing,
    get_entry,
    repeated,
    set_entry,
    zeros_like,
)
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep, blanked, map_nested, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.layer import as_layer
from jaxframes.pipe.state import report_in
from jaxframes.transforms.episode import require_summable
from jaxframes.transforms.masks import is_allowed, mask_varies
from jaxframes.transforms.pooling import checked_entries, with_pool
from jaxframes.transforms.substep_scan import Passes
from jaxframes.transforms.trial import episode_endings


class SubstepState(NamedTuple):
    """No dict, which a transform that rearranges `info` would look into."""

    env_state: PyTree
    replaced: dict[str, Any]  # The env's own entry of that name, if it has one.


def without_state(timestep: TimeStep) -> TimeStep:
    info = dict(timestep.info)
    if isinstance(info.get("env_state"), SubstepState):
        info |= info.pop("env_state").replaced
    return timestep._replace(info=info)


class SubstepLoop(Transform):
    """Runs sub-steps until the episode ends, sums their rewards, and can record them."""

    stage = "timing"
    _heeds_masks = False

    def __init__(
        self,
        longest: int,
        substeps: bool,
        max_pool: int,
        discount: float,
        sum_info: Entries,
        pool_entries: Entries | None,
    ) -> None:
        self._longest = longest
        self.substeps = checks.flag("substeps", substeps)
        self.max_pool = checks.count("max_pool", max_pool, high=checks.MAX_WINDOW)
        self.pool_entries = checked_entries(pool_entries, self.max_pool)
        self.discount = checks.scalar("discount", discount, 0, 1)
        self.sum_info = as_paths("sum_info", sum_info)

    @property
    def records(self) -> tuple[str, ...]:
        # The entries of `info` that hold a value for each sub-step.
        return ("substeps", "substep_actions") if self.substeps else ()

    def attributes(self, env: Env) -> dict[str, Any]:
        fewest = 1 if self._heeds_masks else getattr(self, "_shortest", self._longest)
        return {"time_limit": env.time_limit and -(-env.time_limit // fewest)}

    def _fitted(self, env: Env) -> Self:
        heeds = self._longest > 1 and mask_varies(env)
        return self._replace(_heeds_masks=True) if heeds else self

    def check(self, env: Env) -> None:
        with_pool(self.pool_entries, env.observation_spec, env.observation_spec)
        if self.sum_info:
            require_summable(start_shapes(env)[1].info, self.sum_info)

    def _terms(self, timestep: TimeStep, weight: Numbers = 1.0) -> dict[str, Any]:
        """What one sub-step adds to the sums."""
        summed = timestep.reward, [get_entry(timestep.info, path) for path in self.sum_info]
        reward, info = jax.tree.map(for_summing, summed)
        return {
            "reward": jax.tree.map(lambda r: r * jnp.asarray(weight, r.dtype), reward),
            "count": timestep.info.get("num_substeps", timestep.valid.astype(jnp.int32)),
            "info": info,
            "endings": jax.tree.map(for_summing, episode_endings(timestep)),
        }

    def _with_sums(self, timestep: TimeStep, sums: dict[str, Any]) -> TimeStep:
        def rounded(total: jax.Array, term: jax.Array) -> jax.Array:
            return total.astype(term.dtype) if jnp.issubdtype(term.dtype, jnp.floating) else total

        info = {**timestep.info, "num_substeps": sums["count"]}
        info |= {name: total.astype(info[name].dtype) for name, total in sums["endings"].items()}
        for path, total in zip(self.sum_info, sums["info"], strict=True):
            term = get_entry(timestep.info, path)
            info = set_entry(info, path, jax.tree.map(rounded, total, term))
        reward = jax.tree.map(rounded, sums["reward"], timestep.reward)
        return timestep._replace(reward=reward, info=info)

    def _with_state(self, env: Env, state: PyTree, timestep: TimeStep) -> TimeStep:
        """A recorded sub-step has the env's state too, if the rollout records that."""
        report = self.substeps and report_in(state, as_layer(env).depth)
        if not (report and report.env_state):
            return timestep
        own = {name: x for name, x in timestep.info.items() if name == "env_state"}
        return with_info(timestep, env_state=SubstepState(report.env_state[0], own))

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        """The first timestep has blanks for what `_run` adds to `info`."""
        (inner, timestep), action = env.init(key), neutral(env.action_spec)
        recorded = self._with_state(env, inner, timestep)
        blanks = {name: recorded if name == "substeps" else action for name in self.records}
        timestep = self._with_sums(timestep, self._terms(timestep))
        return (inner, None), with_info(timestep, **zeros_like(repeated(blanks, self._longest)))

    def _run(
        self,
        env: Env,
        key: jax.Array,
        state: PyTree,
        action_at: Callable[[jax.Array], PyTree],
        length: int | jax.Array,
    ) -> tuple[PyTree, TimeStep]:
        """Runs `length` sub-steps, or fewer if the episode ends."""

        def substep(key: jax.Array, state: PyTree, number: jax.Array) -> tuple[PyTree, TimeStep]:
            state, timestep = env.step(jax.random.fold_in(key, number), state, action_at(number))
            return state, self._with_state(env, state, timestep)

        def stops(number: jax.Array, timestep: TimeStep) -> jax.Array:
            if not self._heeds_masks:
                return timestep.done
            following = action_at(jnp.minimum(number + 1, self._longest - 1))
            return timestep.done | ~is_allowed(env.action_spec, timestep.action_mask, following)

        passes = Passes(self, substep, stops, self._terms, length, self._longest, key)
        ((state, num_run), _, sums), last, recorded = passes.run(state)
        timestep = self._with_sums(without_state(last), sums)
        indices = jnp.arange(self._longest, dtype=jnp.int32)
        if self.records:
            actions = jax.vmap(action_at)(jnp.minimum(indices, num_run - 1))
            timestep = with_info(timestep, substep_actions=actions)
        if self.substeps:
            recorded = map_nested(lambda one: blanked(one, indices >= num_run), recorded)
            timestep = with_info(timestep, substeps=recorded)
        return state, timestep
