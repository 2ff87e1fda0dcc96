"""Carries lasting state and the report across a restart that a user's transform makes.

Its `env.init` must follow the state that its `env.step` gave, and it passes neither on. So it runs
twice: up to that step, and then whole, over an env that repeats the step's result and follows it.
"""

from typing import TYPE_CHECKING

import jax

from jaxframes.base.tracing import until_exit
from jaxframes.base.trees import PyTree, new_containers
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Pair
from jaxframes.pipe.brief import Relay
from jaxframes.pipe.state import report_in, with_report

if TYPE_CHECKING:
    from jaxframes.pipe.layer import Layer


def needs_relay(layer: "Layer") -> bool:
    """Whether its `step` may replace its env's state unseen. Raises if that cannot be followed."""
    effects = layer.effects
    if effects.restarts_blindly and not effects.steps_in_the_open:
        seeker = repr(layer.inner.lasting_transform) if layer.inner.lasts else "this function"
        raise ValueError(
            f"{layer.transform!r} restarts the env beneath it, and hides the state in which the "
            f"episode ended from {seeker}. Call env.step once, outside any loop, cond or jit."
        )
    return (effects.restarts_blindly or effects.puts_back_a_state) and effects.steps_in_the_open


def step_with_relay(
    layer: "Layer", key: jax.Array, state: Pair, action: PyTree
) -> tuple[Pair, TimeStep]:
    def run(last: Pair, result: tuple[Pair, TimeStep] | None) -> tuple[Pair, TimeStep]:
        env = layer.inner.following(last)
        env = env.with_brief(env.brief._replace(relay=Relay(env.depth, new_containers(result))))
        return layer.transform.step(env, key, *new_containers((state, action)))

    result = until_exit(lambda: run(state[0], None))
    new, timestep = run(result[0], result)
    if not layer.effects.restarts:  # A state that it puts back has an old report.
        new = with_report(new, layer.depth, report_in(result[0], layer.depth - 1))
    return new, timestep
