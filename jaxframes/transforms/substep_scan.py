"""The loop over one step's sub-steps, which never steps an env that has ended."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base.keys import draws_repeat, rekeyed
from jaxframes.base.platforms import computed_once
from jaxframes.base.tracing import refuse_side_effects
from jaxframes.base.trees import PyTree, Tree, repeated, select, zeros_like
from jaxframes.base.unroll import scan
from jaxframes.core.timestep import TimeStep, map_observations
from jaxframes.streams.ring import join_queues, split_queues
from jaxframes.transforms.pooling import with_pool


class Input(NamedTuple):
    """All that decides a sub-step: `number` picks its key and its action."""

    state: PyTree
    number: jax.Array


class Progress(NamedTuple):
    """The next sub-step, its reward's weight, and the sums over those before it."""

    given: Input
    weight: jax.Array
    sums: dict[str, Any]


# The progress at the end, the last timestep that ran (with its pool), and each pass's timestep.
Result = tuple[Progress, TimeStep, Any]


def _appended(earlier: Tree, last: Tree, drop: int = 0) -> Tree:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[drop:], b[None]]), earlier, last)


@dataclasses.dataclass
class Passes:
    """Every env of a batch makes `num_passes` passes, of which `length` or fewer count."""

    loop: Any  # The transform, for its `discount`, `substeps`, `max_pool` and `pool_entries`.
    substep: Callable[[jax.Array, PyTree, jax.Array], tuple[PyTree, TimeStep]]
    stops: Callable[[jax.Array, TimeStep], jax.Array]  # After the sub-step of that number.
    terms: Callable[..., dict[str, Any]]
    length: Any
    num_passes: int
    key: jax.Array

    @property
    def num_pooled(self) -> int:
        return min(self.loop.max_pool, self.num_passes)

    def run(self, state: PyTree) -> Result:
        self.substep = jax.jit(self.substep, inline=True)  # Traced once, however many loops run it.
        start = Input(state, jnp.zeros((), jnp.int32))
        jaxpr, (_, shapes) = jax.make_jaxpr(self.substep, return_shape=True)(self.key, *start)
        if self.num_passes > 1:
            refuse_side_effects(jaxpr, "a skip repeats sub-steps in a batch")
        no_sums = zeros_like(jax.eval_shape(self.terms, shapes))
        progress = Progress(
            start, jnp.ones((), jnp.result_type(self.loop.discount, float)), no_sums
        )
        if draws_repeat((self.key, state)):
            return self._by_replaying(progress, jaxpr)
        return self._by_keeping(progress, jaxpr, zeros_like(shapes))

    def _advanced(self, progress: Progress, state: PyTree, timestep: TimeStep) -> Progress:
        given, weight, sums = progress
        sums = jax.tree.map(jnp.add, sums, self.terms(timestep, weight))
        # A weight that never changes drops out of the loop's carry.
        if not (isinstance(self.loop.discount, float) and self.loop.discount == 1):
            weight = weight * self.loop.discount
        return Progress(Input(state, given.number + 1), weight, sums)

    def _pooled(self, last: TimeStep, pool: PyTree) -> TimeStep:
        return map_observations(lambda x: with_pool(self.loop.pool_entries, x, pool), last)

    def _goes_on(self, number: jax.Array, timestep: TimeStep) -> jax.Array:
        return ~self.stops(number, timestep) & (number < self.length - 1)

    def _by_replaying(self, progress: Progress, jaxpr: Any) -> Result:
        """Once a sub-step ends the episode, its input is frozen, and each later pass replays it.

        So the result comes from the last passes. Those stand outside the main scan, which lets XLA
        drop the observation, and any rendering, from the rest.

        Pooling k frames takes the last k passes. An env that has ended spends them on replaying the
        sub-steps before its end, so the env beneath is stepped no more often than without a pool.
        """

        def one_pass(carry: Any, _: None) -> tuple[Any, TimeStep | None]:
            progress, earlier = join_queues(carry)
            state, timestep = self.substep(self.key, *progress.given)
            shifted = earlier and _appended(earlier, progress.given, drop=1)
            new = self._advanced(progress, state, timestep), shifted
            # No plain pass is a fixed length's last, so then its number need not be carried.
            number, is_fixed = progress.given.number, isinstance(self.length, int)
            goes_on = ~self.stops(number, timestep) if is_fixed else self._goes_on(number, timestep)
            carry = select(goes_on, split_queues(new), carry)
            return carry, timestep if self.loop.substeps else None

        def pooled_pass(carry: Any, fallback: Input) -> tuple[Any, TimeStep | None]:
            progress, latest, pool, active = carry
            active &= self._goes_on(progress.given.number - 1, latest)
            state, timestep = self.substep(self.key, *select(active, progress.given, fallback))
            pool = jax.tree.map(jnp.maximum, pool, timestep.observation)
            new = self._advanced(progress, state, timestep), timestep
            progress, latest = select(active, new, (progress, latest))
            return (progress, latest, pool, active), latest if self.loop.substeps else None

        # Until it fills, this holds the first sub-step, whose replay leaves a maximum as it is.
        earlier = repeated(progress.given, self.num_pooled - 1) if self.num_pooled > 1 else None
        carry, num_plain = (progress, earlier), self.num_passes - self.num_pooled
        carry, passes = scan(one_pass, split_queues(carry), None, num_plain, jaxpr)
        progress, earlier = join_queues(carry)

        state, last = self.substep(self.key, *progress.given)
        state, terminated, truncated = computed_once((state, last.terminated, last.truncated))
        last = last._replace(terminated=terminated, truncated=truncated)
        progress = self._advanced(progress, state, last)
        passes = _appended(passes, last) if self.loop.substeps else None
        if not earlier:
            return progress, last, passes
        pooling = progress, last, last.observation, jnp.asarray(True)
        (progress, last, pool, _), more = scan(
            pooled_pass, pooling, earlier, self.num_pooled - 1, jaxpr
        )
        passes = jax.tree.map(lambda *parts: jnp.concatenate(parts), passes, more)
        return progress, self._pooled(last, pool), passes

    def _by_keeping(self, progress: Progress, jaxpr: Any, blank: TimeStep) -> Result:
        """Carries each pass's result, for keys with which a replay would draw other numbers."""

        def one_pass(carry: Any, spare_key: jax.Array) -> tuple[Any, TimeStep | None]:
            given, active, kept = carry
            inputs = self.key, *given
            state, timestep = self.substep(*select(active, inputs, rekeyed(inputs, spare_key)))
            opening = repeated(timestep.observation, self.num_pooled)
            frames = _appended(select(given.number == 0, opening, kept[2]), timestep.observation, 1)
            new = self._advanced(kept[0], state, timestep), timestep, frames
            kept = select(active, new, kept)
            active &= self._goes_on(given.number, timestep)
            given = select(active, kept[0].given, given)
            return (given, active, kept), kept[1] if self.loop.substeps else None

        kept = progress, blank, repeated(blank.observation, self.num_pooled)
        carry = progress.given, jnp.asarray(True), kept
        unused_key = jax.random.fold_in(self.key, self.num_passes)
        spare_keys = jax.random.split(unused_key, self.num_passes)
        (*_, (progress, last, frames)), passes = scan(
            one_pass, carry, spare_keys, self.num_passes, jaxpr
        )
        pool = jax.tree.map(lambda x: x.max(axis=0), frames)
        return progress, self._pooled(last, pool), passes
