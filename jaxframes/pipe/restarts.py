"""What a pipe needs of the layers that restart, or that outlast a restart."""

import jax

from jaxframes.core.env import Env
from jaxframes.core.specs import describe
from jaxframes.core.transform import Transform
from jaxframes.pipe.layer import Layer


def joins_episodes(layer: Layer) -> bool:
    return layer.transform.stage != "reset" and layer.effects.restarts


def require_no_reset_beneath(entry: Transform, env: Env) -> None:
    if env.reset_mode:
        raise ValueError(
            f"{entry!r} acts at each start, but the env beneath resets by itself. Put it before "
            "that reset."
        )


def require_restart_fits(layer: Layer) -> None:
    entry = layer.transform
    require_no_reset_beneath(entry, layer.inner)
    first = layer.start_shapes
    later = layer.shapes_after((first[0][1],))
    for part, a, b in (("state", first[0][1], later[0][1]), ("timestep", first[1], later[1])):
        if jax.tree.flatten(a) != jax.tree.flatten(b):
            raise ValueError(
                f"{entry!r} gives the {part} {describe(a)} from init, but {describe(b)} from "
                "restart. Return the same structure, shapes and dtypes from both."
            )
