"""Imperfect signals: values that stick, lag behind, arrive seldom, or fail."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxframes.base import checks
from jaxframes.base.precision import as_float, part_way
from jaxframes.base.trees import Numbers, PyTree, as_arrays, new_buffers, select
from jaxframes.core.specs import Spec, widened, widened_all
from jaxframes.core.stream import StreamTransform, require_key, same_form
from jaxframes.core.transform import Key
from jaxframes.streams.stateless import broadcast_like


class FromPrevious(StreamTransform):
    """A stream whose state is its last output."""

    takes_pytrees = True

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        return self.step(as_arrays(x), x, True, key=key)

    @staticmethod
    def _previous(state: PyTree, x: PyTree, first: ArrayLike, name: str, start: PyTree) -> PyTree:
        origin = x if start is None else checks.fill_like(name, start, x)
        return select(checks.flags("first", first, ()), origin, state)


class Sticky(FromPrevious):
    """Sticky actions: repeats its last output with some probability (Machado et al., 2018).

    Nothing sticks across a reset.

    Args:
        probability: The chance of a repeat, at each step.
        default: What an episode's first value may stick to. Without it, that value passes.

    >>> sticky = jf.Sticky(1.0)
    >>> state, _ = sticky.init(1, key=key)
    >>> int(sticky.step(state, 2, key=key)[1]), int(sticky.step(state, 2, True, key=key)[1])
    (1, 2)
    """

    stochastic = True
    leaf_fields = ("default",)

    def __init__(self, probability: float, *, default: PyTree = None) -> None:
        self.probability = checks.scalar("probability", probability, 0, 1)
        self.default = default

    def step(
        self, state: PyTree, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        x = same_form(x, state)
        sticks = jax.random.bernoulli(require_key(self, key), self.probability)
        y = select(sticks, self._previous(state, x, first, "default", self.default), x)
        return new_buffers(y), y

    def output_spec(self, spec: PyTree) -> PyTree:
        return widened_all(spec, "default", self.default)


class Smooth(FromPrevious):
    """A low-pass filter and a rate limit: `y += clip(weight * (x - y), ±max_change)`.

    Args:
        weight: The new value's share, from 0 to 1. With 1, only the rate limit acts.
        max_change: The largest change in one step, or None.
        initial: Where an episode starts from. By default its first value passes unchanged.

    >>> jf.Smooth(0.5, max_change=2).offline([0.0, 2.0, 9.0, 9.0], first=[1, 0, 0, 1]).tolist()
    [0.0, 1.0, 3.0, 9.0]
    """

    leaf_fields = ("initial",)

    def __init__(
        self, weight: Numbers = 1.0, *, max_change: Numbers | None = None, initial: PyTree = None
    ) -> None:
        self.weight = checks.number("weight", weight, 0, 1)
        self.max_change = None if max_change is None else checks.number("max_change", max_change, 0)
        self.initial = initial

    def init(self, x: PyTree, *, key: Key = None) -> tuple[PyTree, PyTree]:
        for leaf in jax.tree.leaves(x := as_arrays(x)):
            checks.floating(self, leaf.dtype)
        return self.step(jax.tree.map(as_float, x), x, True)  # In 16 bits, small changes are lost.

    def step(
        self, state: PyTree, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        def shown(y: jax.Array, given: jax.Array) -> jax.Array:
            is_narrow = jnp.issubdtype(given.dtype, jnp.floating) and given.dtype.itemsize < 4
            return y.astype(given.dtype) if is_narrow else y

        def follow(previous: jax.Array, target: jax.Array) -> jax.Array:
            start, end = as_float(previous), as_float(target)
            weight = broadcast_like("weight", self.weight, end)
            y = jnp.where(weight == 1, end, part_way(start, end, weight))
            if self.max_change is not None:
                limit = broadcast_like("max_change", self.max_change, end)
                y = jnp.clip(y, start - limit, start + limit)
            return y.astype(target.dtype)

        wide = same_form(x, state)
        y = jax.tree.map(follow, self._previous(state, wide, first, "initial", self.initial), wide)
        return new_buffers(y), jax.tree.map(shown, y, as_arrays(x))

    def output_spec(self, spec: PyTree) -> PyTree:
        super().output_spec(spec)  # Raises now for what `step` would refuse.
        return widened_all(spec, "initial", self.initial)


class LastFinite(FromPrevious):
    """Replaces each element that is NaN or infinite by its last finite value in this episode.

    Integers pass as they are. So does a finite value of any size: `Clip` limits those.

    Args:
        initial: What stands in until an element has had a finite value: one number, an array, or
            a pytree like the value.

    >>> jf.LastFinite().offline([1.0, jnp.nan, jnp.inf, 4.0], first=[1, 0, 1, 0]).tolist()
    [1.0, 1.0, 0.0, 4.0]
    """

    leaf_fields = ("initial",)

    def __init__(self, initial: PyTree = 0) -> None:
        for one in jax.tree.leaves(initial, is_leaf=lambda x: x is None):
            if not checks.is_traced(one) and not np.isfinite(checks.number("initial", one)).all():
                raise ValueError(f"initial={initial!r:.80} is not finite. Pass a safe value.")
        self.initial = initial

    def _initial(self, like: PyTree) -> PyTree:
        def filled(leaf: Any, initial: Numbers) -> jax.Array | None:
            return checks.fill_like("initial", initial, leaf) if _can_fail(leaf) else None

        return checks.map_with(filled, like, "initial", self.initial)

    def step(
        self, state: PyTree, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        def mended(x: jax.Array, last: jax.Array, initial: jax.Array | None) -> jax.Array:
            if initial is None:
                return x
            return jnp.where(jnp.isfinite(x), x, jnp.where(first, initial, last))

        x, first = same_form(x, state), checks.flags("first", first, ())
        y = jax.tree.map(mended, x, state, self._initial(x))
        return new_buffers(y), y

    def output_spec(self, spec: PyTree) -> PyTree:
        def with_initial(leaf: Spec, initial: Numbers) -> Spec:
            return widened(leaf, "initial", initial) if _can_fail(leaf) else leaf

        return checks.map_with(with_initial, spec, "initial", self.initial)


def _can_fail(leaf: Spec | jax.Array) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


class HoldState(NamedTuple):
    held: PyTree
    age: jax.Array  # Steps since it was taken.


class Hold(StreamTransform[HoldState]):
    """A slow sensor: takes an episode's first value and every n-th after it, and holds each.

    Args:
        num_steps: How many steps each value is shown for.

    >>> jf.Hold(2).offline([1, 2, 3, 4, 5], first=[1, 0, 0, 1, 0]).tolist()
    [1, 1, 3, 4, 4]
    """

    takes_pytrees = True

    def __init__(self, num_steps: int) -> None:
        self.num_steps = checks.count("num_steps", num_steps)

    def init(self, x: PyTree, *, key: Key = None) -> tuple[HoldState, PyTree]:
        x = as_arrays(x)
        return HoldState(new_buffers(x), jnp.zeros((), jnp.int32)), x

    def step(
        self, state: HoldState, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[HoldState, PyTree]:
        takes = checks.flags("first", first, ()) | (state.age >= self.num_steps - 1)
        y = select(takes, same_form(x, state.held), state.held)
        return HoldState(new_buffers(y), jnp.where(takes, 0, state.age + 1)), y

    def output_spec(self, spec: PyTree) -> PyTree:
        return spec
