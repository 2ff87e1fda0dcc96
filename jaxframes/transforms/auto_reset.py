"""Starts a new episode wherever one ends."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.keys import draws_repeat, rekeyed
from jaxframes.base.module import join_arrays, split_arrays
from jaxframes.base.platforms import by_platform
from jaxframes.base.tracing import steady_carry, without_side_effects
from jaxframes.base.trees import PyTree, repeated, select, zeros_like
from jaxframes.core.env import Env, ResetMode
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep, decision_fields
from jaxframes.core.transform import Pair, Transform


class AutoResetState(NamedTuple):
    ended: jax.Array | None  # In "next_step" mode: the next step is a reset.
    start: PyTree  # With the "cached" strategy: the first start, to be replayed.


class AutoReset(Transform):
    """Starts a new episode in each env whose episode ends, while the others go on.

    Args:
        mode: "same_step" returns the new episode's first observation with the old one's last
            reward and flags; the last observation is in `final_observation`. "next_step"
            returns the last observation, and resets on the following step, which ignores its
            action and is not `valid`.
        strategy: "masked" starts every env afresh and selects. "lazy" gives the same results,
            but only the ended envs pay, and it has no reverse-mode gradient. "cached" replays
            each env's first start, which is fast but changes the task.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.TimeLimit(1), jf.AutoReset())
    >>> state, _ = env.init(key)
    >>> _, timestep = env.step(key, state, 0)
    >>> bool(timestep.truncated), bool(timestep.first)
    (True, True)
    """

    stage = "reset"
    keeps_observations = True  # It replaces an observation only with one that starts afresh.

    def __init__(
        self,
        *,
        mode: ResetMode = "same_step",
        strategy: Literal["masked", "lazy", "cached"] = "masked",
    ) -> None:
        self.mode = checks.choice("mode", mode, ("same_step", "next_step"))
        self.strategy = checks.choice("strategy", strategy, ("masked", "lazy", "cached"))

    def attributes(self, env: Env) -> dict[str, Any]:
        return {"reset_mode": self.mode}

    def check(self, env: Env) -> None:
        if self.strategy == "cached" and env.draws_each_episode:
            raise ValueError(
                "strategy='cached' replays one start, but the env or a transform before AutoReset "
                "draws anew each episode. Use 'lazy' or 'masked', or move that transform after it."
            )

    def init(self, env: Env, key: chex.PRNGKey) -> tuple[Pair, TimeStep]:
        inner, timestep = env.init(key)
        own = AutoResetState(
            ended=jnp.asarray(False) if self.mode == "next_step" else None,
            start=(inner, decision_fields(timestep)) if self.strategy == "cached" else None,
        )
        return (inner, own), timestep

    def step(
        self, env: Env, key: chex.PRNGKey, state: Pair, action: PyTree
    ) -> tuple[Pair, TimeStep]:
        inner, own = state
        step_key = jax.random.fold_in(key, 0)

        def restart(ended: jax.Array, current: PyTree) -> PyTree:
            if self.strategy == "cached":
                return select(ended, own.start, current)
            if self.strategy == "lazy" and draws_repeat((key, inner)):
                return _restart_lazily(env, key, ended, current)
            if self.strategy == "lazy":
                warnings.warn(
                    "strategy='lazy' would give other starts than 'masked' with rbg keys, whose "
                    "draws depend on the batch. It runs as 'masked': pass that, or default keys.",
                    stacklevel=2,
                )
            start = without_side_effects(
                functools.partial(_start, env), "a masked AutoReset starts an episode at every step"
            )
            return select(ended, start(key), current)

        if self.mode == "same_step":
            inner, timestep = env.step(step_key, inner, action)
            inner, fields = restart(timestep.done, (inner, decision_fields(timestep)))
            return (inner, own), timestep._replace(**fields)

        # The reset comes first, so that the step which is thrown away runs on a live env.
        unused = zeros_like(jax.eval_shape(lambda: _start(env, key)[1]))
        inner, fields = restart(own.ended, (inner, unused))
        action = select(own.ended, neutral(env.action_spec), action)
        step = without_side_effects(
            functools.partial(env.step), "a next-step AutoReset throws steps away"
        )
        stepped = step(step_key, select(own.ended, rekeyed(inner, key), inner), action)
        start = zeros_like(stepped[1])._replace(final_observation=fields["observation"], **fields)
        inner, timestep = select(own.ended, (inner, start), stepped)
        return (inner, own._replace(ended=timestep.done)), timestep


def _start(env: Env, key: chex.PRNGKey) -> PyTree:
    # With default keys, the second half of split(key). The halves are made apart, so that XLA can
    # drop one that the env ignores, and a lazy reset makes this one only for the envs that ended.
    state, timestep = env.init(jax.random.fold_in(key, 1))
    return state, decision_fields(timestep)


def _restart_lazily(env: Env, key: chex.PRNGKey, ended: jax.Array, current: PyTree) -> PyTree:
    """`select(ended, _start(env, key), current)`, without starting the envs that go on.

    Under any `vmap` the rule below sees the whole batch, so this needs no help from the pipe.
    """
    layout, arrays = split_arrays(env)

    def start(arrays: list[Any], key: chex.PRNGKey) -> PyTree:
        return _start(join_arrays(layout, arrays), key)

    @jax.custom_batching.custom_vmap
    def restart(inputs: Any, ended: jax.Array, current: PyTree) -> PyTree:
        # Inside shard_map, the select gives both branches one type.
        def started(current: PyTree) -> PyTree:
            return select(ended, start(*inputs), current)

        return jax.lax.cond(ended, started, lambda same: same, steady_carry(started, current))

    @restart.def_vmap
    def restart_batch(size: int, batched: Any, inputs: Any, *rest: Any) -> tuple[PyTree, PyTree]:
        ended, current = jax.tree.map(
            lambda has_axis, x: x if has_axis else repeated(x, size), tuple(batched[1:]), rest
        )
        # Small enough to waste little when endings are rare, large enough to keep loops short.
        chunk = -(-size // 32)
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, batched[0])
        queue, count = _queue(ended, size + chunk)
        start_chunk = without_side_effects(
            jax.vmap(start, axes, axis_size=chunk), "a lazy AutoReset starts whole chunks of envs"
        )

        def restart_chunk(laid_out: Callable[..., Any], i: jax.Array, current: PyTree) -> PyTree:
            rows = jax.lax.dynamic_slice_in_dim(queue, i * chunk, chunk)
            chosen = jax.tree.map(
                lambda has_axis, x: x[jnp.minimum(rows, size - 1)] if has_axis else x,
                batched[0],
                inputs,
            )
            fresh = laid_out(start_chunk(*chosen))
            return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), current, fresh)

        def restart_all(laid_out: Callable[..., Any]) -> PyTree:
            body = functools.partial(restart_chunk, laid_out)
            carry = steady_carry(functools.partial(body, count), laid_out(current))
            new = jax.lax.fori_loop(0, -(-count // chunk), body, carry)
            return jax.tree.map(lambda x, like: x.reshape(like.shape), new, current)

        # A CPU computes an observation more slowly into a flat row.
        in_rows = functools.partial(restart_all, _rows)
        current = by_platform(cpu=lambda: restart_all(lambda x: x), gpu=in_rows, tpu=in_rows)
        return current, jax.tree.map(lambda _: True, current)

    return restart((arrays, key), ended, current)


def _rows(tree: PyTree) -> PyTree:
    """One flat row for each env. To scatter into anything else, a TPU pads it many times over."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 1) if x.ndim > 2 else x, tree)


def _queue(ended: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """The ended envs' indices, padded with one that is out of range, and how many they are.

    `jnp.nonzero` gives the same with a second cumulative sum and a division for each env.
    """
    size, places = len(ended), jnp.cumsum(ended, dtype=jnp.int32)
    queue = jnp.full(length, size, jnp.int32).at[jnp.where(ended, places - 1, length)]
    return queue.set(jnp.arange(size, dtype=jnp.int32), mode="drop"), places[-1]
