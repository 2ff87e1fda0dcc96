"""Marks the transforms that act in the simulator alone."""

from typing import Any, TypeVar, cast

import jax

from jaxframes.base.trees import PyTree, Tree
from jaxframes.core.specs import describe, shapes_of
from jaxframes.core.transform import Transform
from jaxframes.pipe.containers import Chain
from jaxframes.pipe.layer import AnyTransform, Layer

Marked = TypeVar("Marked", bound=AnyTransform)


def SimOnly(transform: Marked) -> Marked:
    """Marks a transform that acts in the simulator, and that a `Controller` leaves out.

    Use it for simulated flaws, which a robot has by itself: noise, latency and pushes. It may
    stand anywhere, also inside `OnAction`, `OnEntry` or `Chain`.

    Args:
        transform: A stream transform, or a transform of an env.

    Returns:
        A marked copy, which in training behaves and is stored exactly as `transform` is.

    Raises:
        ValueError: When the pipe is built, if it changes a shape or a dtype.

    >>> jf.OnAction(jf.SimOnly(jf.Delay((0, 2))))
    OnAction(SimOnly(Delay((0, 2))))
    """
    if not isinstance(transform, AnyTransform):
        raise TypeError(
            f"transform={transform!r:.80} is not a transform. Pass an instance, such as Noise(0.1)."
        )
    # Not a wrapper, which would hide the transform's class and shortcuts from the rest of the pipe.
    return cast(Marked, transform._replace(_sim_only=True))


def is_sim_only(node: object) -> bool:
    return getattr(node, "_sim_only", False) is True


def sim_only_parts(tree: PyTree) -> list[Any]:
    return list(filter(is_sim_only, jax.tree.leaves(tree, is_leaf=is_sim_only)))


def on_robot(tree: Tree) -> Tree:
    """`tree` with a transform that does nothing in the place of each marked one."""

    def replaced(node: object) -> Any:
        if not is_sim_only(node):
            return node
        return Transform() if isinstance(node, Transform) else Chain()

    return jax.tree.map(replaced, tree, is_leaf=is_sim_only)


def require_same_on_robot(layer: Layer, entry: AnyTransform) -> None:
    if not (marked := sim_only_parts(entry)):
        return
    without = Layer(layer.inner, on_robot(layer.transform))
    for name in ("observation", "action"):
        trained, real = (shapes_of(getattr(one, f"{name}_spec")) for one in (layer, without))
        if trained != real:
            raise ValueError(
                f"{', '.join(map(repr, marked))} changes the {name}'s shape or dtype: it is "
                f"{describe(trained)} with it and {describe(real)} on a robot. Take off SimOnly, "
                "or split off the part that keeps the shape."
            )
