"""The innermost layer, where the brief ends and the report begins."""

import functools
import itertools
from collections.abc import Sequence
from typing import Self

import jax

from jaxframes.base.trees import PyTree
from jaxframes.core.capabilities import Seated, Sequential
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.brief import Brief
from jaxframes.pipe.layer import AnyTransform, Layer, layers_in
from jaxframes.pipe.report import Report

MOVE_SALT = 2**31 - 4  # Apart from any split, so the bare env gets the key that it would have.


class Base(Layer):
    """Runs the bare env as the brief says. Its own state is the report."""

    leaf_fields = ("_brief",)

    def __init__(self, bare: Env, brief: Brief | None = None) -> None:
        self.bare, self._brief = bare, brief or Brief()
        super().__init__(self._brief.before_draws(bare), Transform())

    @property
    def brief(self) -> Brief:
        return self._brief

    def with_brief(self, brief: Brief) -> Self:
        return type(self)(self.bare, brief)

    @functools.cached_property
    def start_shapes(self) -> tuple[Pair, TimeStep]:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def backend_params(self, state: Pair) -> PyTree:
        return self.brief.resolved(self.bare, lambda _: state[0]).backend_params(state[0])

    def _start(self, key: jax.Array, brief: Brief) -> tuple[Pair, TimeStep]:
        # Not an rbg key, whose draws would depend on the rest of the batch.
        seed = brief.level.seed
        start_key = key if seed is None else jax.random.key(seed, impl="threefry2x32")
        bare = brief.resolved(self.bare, lambda drawing: drawing.init(start_key)[0])
        count = brief.report and brief.report.episodes
        if count and count.last is not None and isinstance(bare, Sequential):
            bare = bare.on_episode(count.number)
        state, timestep = bare.init(start_key)
        if brief.task and seed is None:
            state = bare.with_backend_state(state, bare.backend_state(state).replace(**brief.task))
        if brief.level.move:
            state, timestep = brief.level.move(bare, start_key, state, timestep)
        for i, move in enumerate(brief.moves):
            state, timestep = move(bare, jax.random.fold_in(key, MOVE_SALT - i), state, timestep)
        return (state, brief.report), timestep

    def _step(
        self, key: jax.Array, state: Pair, action: PyTree, report: Report | None
    ) -> tuple[Pair, TimeStep]:
        bare = self.brief.resolved(self.bare, lambda _: state[0])
        if self.brief.viewer is not None and isinstance(bare, Seated):
            bare = bare.seen_by(self.brief.viewer)
        new, timestep = bare.step(key, state[0], action)
        if report and report.env_state:
            report = report._replace(env_state=(new,))
        return (new, report), timestep


def base_of(env: Env) -> Base:
    return next(layer for layer in layers_in(env) if isinstance(layer, Base))


def layers_of(
    env: Env, transforms: Sequence[AnyTransform], brief: Brief | None = None
) -> list[Layer]:
    """One env after each transform, the bare env first."""
    base: Layer = Base(env, brief)
    return list(itertools.accumulate(transforms, Layer, initial=base))


def start_shapes(env: Env) -> tuple[PyTree, TimeStep]:
    """The shapes of what `env.init` returns."""
    if isinstance(env, Layer):
        return env.start_shapes
    (state, _), timestep = Base(env).start_shapes
    return state, timestep
