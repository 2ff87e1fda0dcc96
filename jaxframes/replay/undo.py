"""Reads a stack of bytes back out of what stateless streams made of it.

A timestep has only their output. Scaling, casting and moving axes can be undone exactly for bytes.
Their trace must show that each output is made of one input, and the inverse is then checked on
every value of every element.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxframes.base import checks
from jaxframes.base.module import Module
from jaxframes.internals.jaxprs import CALLS, MOVES, UNCHANGED, evaluated, inner_jaxprs, walk
from jaxframes.internals.tracers import eval_context
from jaxframes.pipe.containers import Chain

ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "select_n"}
ELEMENTWISE |= {"convert_element_type", "round", "floor", "ceil", "not", "and", "or", "xor"}
ELEMENTWISE |= {"eq", "ne", "lt", "le", "gt", "ge", "sign", "rem", "integer_pow", "sqrt"}


class _Numbers(NamedTuple):
    of: np.ndarray  # For each element, the number of the input that it is made of, or -1.


class Undo(Module):
    """Maps each element of an output to `(y - offset) * scale + low`, and back to its place."""

    leaf_fields = ("offset", "scale", "places")

    def __init__(self, like: Any, offset: Any, scale: Any, places: Any = None) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.offset, self.scale, self.places = offset, scale, places

    def levels(self, y: jax.Array) -> jax.Array:
        """How far each element of the output is above the dtype's smallest value."""
        return jnp.round((y.astype(jnp.float32).ravel() - self.offset) * self.scale)

    def __call__(self, y: jax.Array) -> jax.Array:
        values = self.levels(y) + _range(self.dtype).start
        values = values if self.places is None else values[self.places]
        return values.reshape(self.shape).astype(self.dtype)


def _range(dtype: DTypeLike) -> range:
    return range(2) if dtype == np.bool_ else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def undo_of(after: Chain, like: Any) -> Undo | None:
    """The exact inverse of `after` on arrays shaped `like`, or None if none was found."""
    is_bytes = getattr(like, "dtype", None) in (bool, np.uint8, np.int8)
    if not is_bytes or checks.is_traced(after):
        return None
    values, size = _range(like.dtype), math.prod(like.shape)
    base = len(values)

    @jax.jit
    def output(levels: Any) -> Any:
        return after.init((levels + values.start).reshape(like.shape).astype(like.dtype))[1]

    with eval_context():
        jaxpr, shapes = jax.make_jaxpr(lambda x: after.init(x)[1], return_shape=True)(like)
        numbers = np.arange(size, dtype=np.int32)
        made = walk(jaxpr, [_Numbers(numbers.reshape(like.shape))], _follow, lambda x: x)
        if not hasattr(shapes, "shape") or not isinstance(made[0], _Numbers):
            return None
        low, high = (output(np.full(size, level)) for level in (0, base - 1))
        low, high = (np.asarray(y).astype(np.float32).ravel() for y in (low, high))
        with np.errstate(all="ignore"):
            undo = Undo(like, low, (base - 1) / (high - low))
        sources, places = made[0].of.ravel(), np.zeros(size, np.int32)
        places[sources[sources >= 0]] = np.flatnonzero(sources >= 0)
        undo = undo if np.array_equal(sources, numbers) else undo._replace(places=places)

        def is_exact(shift: jax.Array) -> jax.Array:
            levels = (mixed + shift) % base
            return (undo(output(levels)).ravel().astype(int) == levels + values.start).all()

        mixed = jnp.asarray(np.random.default_rng(0).integers(base, size=size), int)
        return undo if jax.lax.map(is_exact, jnp.arange(base)).all() else None


def _follow(equation: Any, inputs: list[Any]) -> list[Any]:
    """Runs an equation on its input's numbers. A result is None if an element mixes several."""
    name, traced = equation.primitive.name, [isinstance(x, _Numbers) for x in inputs]
    mixed = [None] * len(equation.outvars)
    if any(x is None for x in inputs):
        return mixed
    if name in CALLS:
        return walk(inner_jaxprs(equation)[0], inputs, _follow, lambda x: x)
    if name in UNCHANGED or not any(traced):
        return inputs if name in UNCHANGED else evaluated(equation, inputs)
    numbers = [x.of if isinstance(x, _Numbers) else np.full_like(x, -1, np.int32) for x in inputs]
    if name in ELEMENTWISE:
        merged = functools.reduce(np.maximum, numbers)
        return (
            [_Numbers(merged)] if all(((x == merged) | (x < 0)).all() for x in numbers) else mixed
        )
    if name == "gather" and not traced[1]:
        numbers[1] = inputs[1]
        equation = equation.replace(params=equation.params | {"fill_value": -1})
    elif name not in (*MOVES, "transpose"):
        return mixed
    return [_Numbers(np.asarray(x)) for x in evaluated(equation, numbers)]
