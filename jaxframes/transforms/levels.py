"""Runs each episode on one level: a row of parameters, a seed or a stored state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.keys import LEVEL_SALT
from jaxframes.base.static import Static
from jaxframes.base.trees import Numbers, PyTree, new_containers
from jaxframes.core.env import Env
from jaxframes.core.lasting import Lasting
from jaxframes.core.specs import Box
from jaxframes.core.timestep import TimeStep, with_info
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.base_layer import start_shapes
from jaxframes.pipe.layer import Layer, as_layer, layers_in, with_setup
from jaxframes.pipe.setup import ChoosesLevels, Level
from jaxframes.transforms.level_banks import StoredStart, checked_seeds, checked_states
from jaxframes.transforms.level_table import (
    checked_weights,
    differs,
    drawn_row,
    fitted_table,
    table_leaves,
    with_static_text,
)


class LevelState(NamedTuple):
    level: jax.Array
    upcoming: jax.Array | None  # With `advance`: the next episode's, if this one ended now.


class Levels(Lasting, Transform, ChoosesLevels):
    """Runs each episode on one level, for domain randomization, level replay or a curriculum.

    A level is a row of `table`, one of `seeds`, or one of `states`: pass one of the three.
    `info["level"]` is the number of the level that the last transition ran on.

    Args:
        table: Shaped like `env.params`, with a leading axis on the leaves that differ. A parameter
            that it leaves as it is stays the env's, so `randomize` and `vectorize(params=...)`
            reach it.
        seeds: A count, or an array of integers. On level i the bare env starts from
            `jax.random.key(seeds[i])`.
        states: A bank of the backend's states with a leading axis, started as by `StartFrom`.
        observe: For `states`, as `StartFrom` takes it.
        weights: Each level's relative chance. By default they are even. With `advance`, they draw
            each env's first level.
        advance: `fn(key, level, timestep) -> level`, in place of a draw. Each env starts on level
            0, unless there are `weights`. `timestep` is the episode's last, as the layers beneath
            gave it.

    Raises:
        ValueError: For weights that are negative or all zero, or a level out of range from
            `advance`. When the pipe is built, for a table or states that do not fit the env.

    >>> env = jf.from_gymnax("Pendulum-v1")
    >>> table = env.params.replace(g=jnp.array([5.0, 10.0, 15.0]))
    >>> levels = jf.Levels(table, advance=lambda key, level, timestep: (level + 1) % 3)
    >>> _, steps = jf.rollout(env.pipe(levels, jf.TimeLimit(1), jf.AutoReset()), None, key, 4)
    >>> steps.info["level"].tolist()
    [0, 1, 2, 0]
    """

    leaf_fields = ("table", "seeds", "states", "weights", "_defaults")
    _defaults: PyTree = None  # With a table: the env's parameters when the pipe was built.
    _varies: tuple[bool, ...] = ()  # For each of them: whether the table has rows of it.
    _num_rows = 0

    def __init__(
        self,
        table: PyTree = None,
        *,
        seeds: int | Numbers | None = None,
        states: PyTree = None,
        observe: Callable[..., PyTree] | None = None,
        weights: Numbers | None = None,
        advance: Callable[[jax.Array, jax.Array, TimeStep], Any] | None = None,
    ) -> None:
        kinds = {"table": table, "seeds": seeds, "states": states}
        if len(given := [name for name, value in kinds.items() if value is not None]) != 1:
            raise ValueError(f"Levels was given {given}. Pass exactly one of {list(kinds)}.")
        if observe is not None and states is None:
            raise ValueError(f"observe={observe!r} is for states=, which is None. Leave it out.")
        self.table = table
        self.seeds: Any = None if seeds is None else checked_seeds(seeds)
        self.states = None if states is None else checked_states(states)
        self.observe = None if observe is None else checks.function("observe", observe)
        self.weights = None if weights is None else checked_weights(weights)
        self.advance = None if advance is None else checks.function("advance", advance)
        if isinstance(self.seeds, int):
            self._num_rows = self.seeds
        elif table is None:
            self._num_rows = len(jax.tree.leaves((self.seeds, self.states))[0])

    def check(self, env: Env) -> None:
        if any(isinstance(layer.transform, Levels) for layer in layers_in(env)):
            raise ValueError("The pipe has Levels twice. Keep one, with a level for each pair.")
        if self.states is not None:
            StoredStart(self.states, 0, self.observe).check(env)
        if self.advance is not None:
            level, key = jnp.zeros((), jnp.int32), jax.random.key(0)
            jax.eval_shape(lambda last: self._advanced(key, level, last), start_shapes(env)[1])

    def _fitted(self, env: Env) -> Self:
        fitted, num_rows = self, self._num_rows
        if self.table is not None:
            with jax.ensure_compile_time_eval():
                table, varies, num_rows = fitted_table(self.table, env.params)
            table, defaults = with_static_text(table), with_static_text(env.params)
            fitted = self._replace(
                table=table, _defaults=defaults, _varies=varies, _num_rows=num_rows
            )
        if self.weights is not None and self.weights.shape != (num_rows,):
            raise ValueError(
                f"weights has shape {self.weights.shape}, but there are {num_rows} levels. Pass "
                "one weight for each."
            )
        return fitted

    @property
    def sets_params(self) -> list[Any]:
        columns = zip(self._varies, *map(table_leaves, (self.table, self._defaults)), strict=True)
        return [varies or differs(x, default) for varies, x, default in columns]

    def level(self, own: LevelState) -> Level:
        row = self._row(own.level)

        def picked(rows: Any) -> jax.Array:
            return jnp.asarray(rows).at[row].get(mode="promise_in_bounds")

        if self.seeds is not None:
            return Level(seed=picked(self.seeds) if jnp.ndim(self.seeds) else row)
        if self.states is not None:
            return Level(move=StoredStart(self.states, row, self.observe))
        pairs = zip(self._varies, table_leaves(self.table), strict=True)
        values = (picked(x) if varies else x for varies, x in pairs)
        return Level(list(zip(self.sets_params, values, strict=True)))

    def _row(self, level: jax.Array) -> jax.Array:
        return jnp.clip(level, 0, self._num_rows - 1)

    def _on(self, env: Env, level: Any) -> Env:
        return with_setup(env, level=self.level(LevelState(level, None)))

    def attributes(self, env: Env) -> dict[str, Any]:
        def limit(level: jax.Array) -> Static:  # One that the table varies is traced, so unknown.
            steps = _rebuilt(self._on(env, level)).time_limit
            return Static(None if checks.is_traced(steps) else steps)

        return {"time_limit": jax.eval_shape(limit, 0).value, "draws_each_episode": True}

    def observation_spec(self, env: Env) -> PyTree:
        return self._widest(env, "observation_spec")

    def action_spec(self, env: Env) -> PyTree:
        return self._widest(env, "action_spec")

    def _widest(self, env: Env, name: str) -> PyTree:
        """The spec with bounds that hold on every row."""
        if self.table is None:
            return getattr(env, name)

        def bounds(level: jax.Array) -> list[Any]:
            specs = jax.tree.leaves(getattr(self._on(env, level), name))
            ends = [(x.low, x.high) if isinstance(x, Box) else None for x in specs]
            return [pair if checks.is_traced(pair) else None for pair in ends]

        specs, structure = jax.tree.flatten(getattr(self._on(env, 0), name))
        by_row = jax.vmap(bounds)(jnp.arange(self._num_rows, dtype=jnp.int32))
        return structure.unflatten(
            spec if ends is None else Box(ends[0].min(0), ends[1].max(0), spec.shape, spec.dtype)
            for spec, ends in zip(specs, by_row, strict=True)
        )

    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        stays = self.advance is not None and self.weights is None
        return self._start(env, key, jnp.zeros((), jnp.int32) if stays else None)

    def restart(self, env: Env, key: jax.Array, own: LevelState) -> tuple[Pair, TimeStep]:
        return self._start(env, key, own.upcoming)

    def _start(self, env: Env, key: jax.Array, level: Any) -> tuple[Pair, TimeStep]:
        report = as_layer(env).brief.report
        if report and (chosen := report.chosen_level(self._num_rows)) is not None:
            level = chosen
        elif level is None:
            level = drawn_row(jax.random.fold_in(key, LEVEL_SALT), self.weights, self._num_rows)
        inner, timestep = self._on(env, level).init(key)
        own = LevelState(level, None if self.advance is None else level)
        return (inner, own), with_info(timestep, level=jnp.zeros((), jnp.int32))

    def step(self, env: Env, key: jax.Array, state: Pair, action: PyTree) -> tuple[Pair, TimeStep]:
        inner, own = state
        inner, timestep = self._on(env, own.level).step(key, inner, action)
        row = self._row(own.level)
        if self.advance is None:
            # Bad weights, or a table that has shrunk. A check would cost a GPU a wait each step.
            spoil = functools.partial(jnp.where, row == own.level)
            reward = jax.tree.map(lambda x: spoil(x, jnp.nan), timestep.reward)
            return (inner, own), with_info(timestep._replace(reward=reward), level=own.level)
        row, reward = checks.guarded(
            (row, timestep.reward),
            row != own.level,
            f"advance gave a level outside the {self._num_rows} that there are. Clip the level to "
            f"0 and {self._num_rows - 1}.",
        )
        own = own._replace(upcoming=self._advanced(key, row, timestep))
        return (inner, own), with_info(timestep._replace(reward=reward), level=row)

    def _advanced(self, key: jax.Array, level: jax.Array, timestep: TimeStep) -> jax.Array:
        assert self.advance is not None
        own_key = jax.random.fold_in(key, LEVEL_SALT)
        new = jnp.asarray(self.advance(own_key, level, new_containers(timestep)))
        if new.shape != () or jnp.issubdtype(new.dtype, jnp.inexact):
            raise ValueError(
                f"advance={self.advance!r} returned {new.dtype}{list(new.shape)}. Return one "
                "integer: this env's next level."
            )
        if new.dtype.itemsize > 4:  # So that narrowing cannot wrap it onto a row.
            new = jnp.clip(new, max=2**31 - 1).astype(int).clip(min=-1)
        return new.astype(jnp.int32)

    def _as_call(self) -> str:
        kind = "seeds" if self.seeds is not None else "rows" if self.states is None else "states"
        rows = f"{self._num_rows} {kind}" if self._num_rows else "table"
        how = "" if self.weights is None else ", weights"
        if self.advance is not None:
            how += f", advance={getattr(self.advance, '__name__', '...')}"
        return f"{type(self).__name__}({rows}{how})"


def _rebuilt(env: Any) -> Layer:
    """The same layers, with attributes that follow from the bare env as it now is."""
    return env if env.depth == 1 else Layer(_rebuilt(env.inner), env.transform)
