"""Carries lasting state and the report across a restart that a user's transform makes.

Its `env.init` must follow the state that its `env.step` gave, and it passes neither on. So it runs
twice: up to that step, and then whole, over an env that repeats the step's result and follows it.
"""

from typing import TYPE_CHECKING

import jax

from jaxframes.base.trees import PyTree, new_containers
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair
from jaxframes.internals.partial_runs import until_exit
from jaxframes.pipe.state import report_in, with_report

if TYPE_CHECKING:
    from jaxframes.pipe.layer import Layer


def needs_relay(layer: "Layer") -> bool:
    """Whether a layer may replace its env's state unseen. Raises if that cannot be followed."""
    if layer.effects.wraps_one_step:
        return False
    step = layer.effects.step
    steps_once = step.calls["step"] == 1 and "step" in step.outermost
    if step.calls["blind start"] and not steps_once:
        seeker = repr(layer.inner.lasting_transform) if layer.inner.lasts else "this function"
        raise ValueError(
            f"{layer.transform!r} restarts the env beneath it, and hides the state in which the "
            f"episode ended from {seeker}. Call env.step once, outside any loop, cond or jit."
        )
    sources = (at for flow in step.at("state").values() for at in flow.copies if at)
    puts_back_a_state = any(at[:2] == ("given", "own") for at in sources)
    return steps_once and (step.calls["blind start"] > 0 or puts_back_a_state)


def step_with_relay(
    layer: "Layer", key: jax.Array, state: Pair, action: PyTree
) -> tuple[Pair, TimeStep]:
    def run(last: Pair, result: tuple[Pair, TimeStep] | None) -> tuple[Pair, TimeStep]:
        env = layer.inner.following(last)
        env = env.with_brief(relay={env.depth: result})
        # Both runs must draw alike, which a clone tells JAX's check of key reuse.
        return layer.transform.step(env, jax.random.clone(key), *new_containers((state, action)))

    result = until_exit(lambda: run(state[0], None))
    new, timestep = run(result[0], result)
    if not layer.effects.restarts:  # A state that it puts back has an old report.
        new = with_report(new, layer.depth, report_in(result[0], layer.depth - 1))
    return new, timestep
