"""Ramps from one action to the next."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxframes.base import checks
from jaxframes.base.precision import part_way
from jaxframes.base.trees import (
    Entries,
    PyTree,
    align,
    as_arrays,
    as_paths,
    get_entry,
    leaf_name,
    new_buffers,
    repeated,
    set_entry,
)
from jaxframes.core.specs import Box, Spec, stacked_specs, widened_all
from jaxframes.core.stream import same_form
from jaxframes.core.transform import Key
from jaxframes.streams.filters import FromPrevious

Curve = Literal["linear", "minimum_jerk"] | Callable[[jax.Array], Any]
CURVES: dict[str, Callable[[Any], Any]] = {
    "linear": lambda t: t,
    "minimum_jerk": lambda t: t**3 * (10 - 15 * t + 6 * t**2),  # Flash and Hogan, 1985.
}


def check_curve(name: str, kind: Any) -> Curve:
    if callable(kind) or (isinstance(kind, str) and kind in CURVES):
        return kind
    raise ValueError(f"{name}={kind!r:.80} is unknown. Pass one of {list(CURVES)}, or a function.")


def _ramp(
    start: jax.Array, end: jax.Array, steps: np.ndarray, length: int | jax.Array, kind: Curve
) -> jax.Array:
    """The values at `steps` of a ramp that reaches `end` at step `length`."""
    dtype = np.promote_types(end.dtype, np.float32)
    divisor = length.astype(dtype) if isinstance(length, jax.Array) else length
    fractions = jnp.asarray(steps.astype(dtype) / divisor, dtype)
    weights = jax.vmap(CURVES[kind] if isinstance(kind, str) else kind)(fractions).astype(dtype)
    start_wide, end_wide = start[None].astype(dtype), end[None].astype(dtype)
    ramp = part_way(start_wide, end_wide, align(weights, end_wide))
    # Selected, because start + 1 * (end - start) is not always end.
    return jnp.where(
        align(jnp.asarray(steps, jnp.int32) >= length, ramp), end[None], ramp.astype(end.dtype)
    )


def interpolate(start: PyTree, end: PyTree, num_steps: int, include_start: bool = False) -> PyTree:
    """A linear ramp from one value to another.

    Args:
        start: An array, or a pytree of them.
        end: Likewise. The ramp's last value is exactly this.
        num_steps: The number of steps to it.
        include_start: Put `start` before them.

    Returns:
        The values, on a new leading axis.

    >>> jf.interpolate(1, 5, 4).tolist()
    [2.0, 3.0, 4.0, 5.0]
    >>> jf.interpolate(1, 5, 4, include_start=True).tolist()
    [1.0, 2.0, 3.0, 4.0, 5.0]
    """
    length = checks.count("num_steps", num_steps, high=checks.MAX_WINDOW)
    steps = np.arange(1 - checks.flag("include_start", include_start), length + 1)

    def ramp(a: jax.Array, b: jax.Array) -> jax.Array:
        try:
            shape = np.broadcast_shapes(a.shape, b.shape)
        except ValueError as error:
            raise ValueError(
                f"start has shape {a.shape} and end {b.shape}. Pass shapes that broadcast."
            ) from error
        floats = [x.dtype for x in (a, b) if jnp.issubdtype(x.dtype, jnp.floating)]
        dtype = jnp.result_type(*floats, float)
        a, b = (jnp.broadcast_to(x.astype(dtype), shape) for x in (a, b))
        return _ramp(a, b, steps, length, "linear")

    return jax.tree.map(ramp, as_arrays(start), as_arrays(end))


class Interpolate(FromPrevious):
    """Turns each action into a ramp from the one before, on a new leading axis.

    `FrameSkip` runs this ramp, so a robot can run the same one. The last value is exactly the
    action. An episode's first action is held.

    Args:
        num_steps: The ramp's length.
        kind: "linear", "minimum_jerk", or a function from the fraction of time to that of the way.
        initial_action: Where an episode's first ramp starts, instead of holding.
        entries: The entries to interpolate, each a name or a tuple of names. The rest are held.

    >>> ramp = jf.Interpolate(4)
    >>> state, held = ramp.init(1.0)
    >>> ramp.step(state, 5.0)[1].tolist()
    [2.0, 3.0, 4.0, 5.0]
    """

    leaf_fields = ("initial_action",)

    def __init__(
        self,
        num_steps: int,
        kind: Curve = "linear",
        *,
        initial_action: PyTree = None,
        entries: Entries | None = None,
    ) -> None:
        self.num_steps = checks.count("num_steps", num_steps, high=checks.MAX_WINDOW)
        self.kind = check_curve("kind", kind)
        self.initial_action = initial_action
        self.entries = None if entries is None else as_paths("entries", entries)

    def _moving(self, x: PyTree) -> PyTree:
        """For each leaf, whether it is interpolated."""
        moving = jax.tree.map(lambda _: self.entries is None, x)
        for path in self.entries or ():
            moving = set_entry(moving, path, jax.tree.map(lambda _: True, get_entry(x, path)))
        for (path, leaf), moves in zip(
            jax.tree.leaves_with_path(x), jax.tree.leaves(moving), strict=True
        ):
            if moves and not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise ValueError(
                    f"interpolation={self.kind!r} cannot ramp {leaf_name('action', path)}, which "
                    f"is discrete ({leaf.dtype}). Drop the interpolation, or name the "
                    "floating-point entries with entries=."
                )
        return moving

    def ramp_toward(
        self, previous: PyTree, x: PyTree, first: ArrayLike, length: int | jax.Array
    ) -> PyTree:
        # It reaches `x` after `length` of its `num_steps` steps, as a skip of random length needs.
        steps = np.arange(1, self.num_steps + 1)

        def ramp_leaf(moves: bool, start: jax.Array, end: jax.Array) -> jax.Array:
            if not moves:
                return repeated(end, self.num_steps)
            return _ramp(start, end, steps, length, self.kind)

        start = self._previous(previous, x, first, "initial_action", self.initial_action)
        return jax.tree.map(ramp_leaf, self._moving(x), start, x)

    def step(
        self, state: PyTree, x: PyTree, first: ArrayLike = False, *, key: Key = None
    ) -> tuple[PyTree, PyTree]:
        x = same_form(x, state)
        return new_buffers(x), self.ramp_toward(state, x, first, self.num_steps)

    def output_spec(self, spec: PyTree) -> PyTree:
        def ramp_spec(moves: bool, leaf: Spec) -> Spec:
            if moves and callable(self.kind):  # It may overshoot.
                leaf = Box(shape=leaf.shape, dtype=leaf.dtype)
            return stacked_specs([leaf] * self.num_steps)

        spec = widened_all(spec, "initial_action", self.initial_action)
        return jax.tree.map(ramp_spec, self._moving(spec), spec)
