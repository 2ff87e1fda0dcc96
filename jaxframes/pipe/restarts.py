"""What a pipe needs of the layers that restart, or that outlast a restart."""

import jax

from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.lasting import Lasting
from jaxframes.core.specs import describe
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair, Transform
from jaxframes.pipe.layer import AnyTransform, Layer, after


def joins_episodes(layer: Layer) -> bool:
    return layer.transform.stage != "reset" and layer.effects.restarts


def steps_in_the_open(layer: Layer) -> bool:
    """Whether it steps its env once, where what that step returns can be watched."""
    return layer.effects.num_steps == 1 and "step" in layer.effects.step.outermost


def keeping_what_lasts(entry: AnyTransform, env: Layer) -> AnyTransform:
    """`entry`, marked if an `env.init` in its `step` must be given the state that it replaces."""
    if not (env.lasts and isinstance(entry, Transform)) or entry._needs_no_watch:  # noqa: SLF001
        return entry
    if not (layer := Layer(env, entry)).effects.restarts:
        return entry
    if not steps_in_the_open(layer):
        raise ValueError(
            f"{entry!r} restarts the env beneath it, and hides the state in which the episode "
            f"ended from {lasting_transform(env)!r}. Call env.step once, outside any loop, cond "
            "or jit."
        )
    return entry._replace(_is_watched=True)


def lasting_transform(env: Env) -> Lasting:
    """The outermost one of an env that has any."""
    assert isinstance(env, Layer)
    return env.transform if isinstance(env.transform, Lasting) else lasting_transform(env.inner)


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

    def restart(state: Pair, answer: tuple[PyTree, TimeStep]) -> tuple[Pair, TimeStep]:
        alone = Layer(layer.stand_in(lambda *_: answer), entry)
        ((inner, _), own), timestep = after(alone, ((state[0], None), state[1])).init(
            jax.random.key(0)
        )
        return (inner, own), timestep

    later = jax.eval_shape(restart, first[0], layer.inner_shapes)
    for part, a, b in (("state", first[0][1], later[0][1]), ("timestep", first[1], later[1])):
        if jax.tree.flatten(a) != jax.tree.flatten(b):
            raise ValueError(
                f"{entry!r} gives the {part} {describe(a)} from init, but {describe(b)} from "
                "restart. Return the same structure, shapes and dtypes from both."
            )
