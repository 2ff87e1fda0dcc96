"""The innermost layer, where the brief ends and the report begins."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax

from jaxframes.base.keys import MOVE_SALT
from jaxframes.base.trees import PyTree, as_arrays, new_containers
from jaxframes.core.capabilities import Seated
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep, as_start
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.layer import AnyTransform, Brief, Layer, layers_in
from jaxframes.pipe.warp import without_contacts


class Base(Layer):
    """Runs the bare env as the brief's setup says. Its own state is the report."""

    leaf_fields = ("brief",)

    def __init__(self, bare: Env, brief: Brief | None = None) -> None:
        self.bare, self.brief = bare, brief or Brief()
        super().__init__(self.brief.setup.before_draws(bare), Transform())

    def with_brief(self, **changes: Any) -> Self:
        return type(self)(self.bare, self.brief._replace(**changes))

    @functools.cached_property
    def start_shapes(self) -> tuple[Pair, TimeStep]:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def backend_params(self, state: Pair) -> PyTree:
        bare = self.brief.setup.resolved(self.bare, lambda _: state[0])
        return new_containers(bare.backend_params(state[0]))

    def init(self, key: jax.Array) -> tuple[Pair, TimeStep]:
        setup, report, level = self.brief.setup, self.brief.report, self.brief.setup.level
        # Not an rbg key, whose draws would depend on the rest of the batch.
        start_key = key if level.seed is None else jax.random.key(level.seed, impl="threefry2x32")
        bare = setup.resolved(self.bare, lambda env: env.init(jax.random.clone(start_key))[0])
        if report:
            report, bare = report.before_start(bare)
        state, timestep = without_contacts(bare.init(start_key))
        if setup.task and level.seed is None:
            state = bare.with_backend_state(state, bare.backend_state(state).replace(**setup.task))
        if level.move:
            state, timestep = level.move(bare, start_key, state, timestep)
        for i, move in enumerate(setup.moves):
            state, timestep = move(bare, jax.random.fold_in(key, MOVE_SALT - i), state, timestep)
        return (jax.tree.map(as_arrays, state), report), as_start(timestep)

    def step(self, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        if repeated := self.brief.relay.get(self.depth):
            return new_containers(repeated)
        (old, report), setup = state, self.brief.setup
        bare = setup.resolved(self.bare, lambda _: old)
        if setup.viewer is not None and isinstance(bare, Seated):
            bare = bare.seen_by(setup.viewer)
        new, timestep = bare.step(key, *new_containers((old, action)))
        if report and report.env_state:
            report = report._replace(env_state=(new,))
        return self._completed((new, report), timestep)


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
