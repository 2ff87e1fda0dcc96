"""Traces one layer's transform alone, over an env whose `init` and `step` are opaque calls.

So a source is `("start", ...)` or `("step", ...)` for what those calls return, or `("given", ...)`
for the layer's own key, state and action. The rest of a place is a timestep's field and entry,
"state" for the state of the env beneath, or "own".
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from jaxframes.base.dataflow import Dataflow, opaque
from jaxframes.base.tracing import same_result
from jaxframes.base.trees import Path, PyTree, as_arrays, by_path
from jaxframes.core.env import Env
from jaxframes.core.lasting import Lasting
from jaxframes.core.specs import shapes_of
from jaxframes.core.timestep import TimeStep, canonical
from jaxframes.core.transform import Pair

if TYPE_CHECKING:
    from jaxframes.pipe.layer import Layer

Run = Callable[[Env, dict[str, PyTree]], tuple[Pair, TimeStep]]


class Traces:
    """`init` and `step` are each traced once, when first asked for."""

    def __init__(self, layer: "Layer") -> None:
        self.layer = layer
        # Only a same-step reset parts the two observations.
        self._final = ("final_" if layer.inner.reset_mode == "same_step" else "") + "observation"

    @functools.cached_property
    def _init(self) -> Dataflow:
        """Of a `Lasting` transform, it covers both `init` and `restart`."""
        if not isinstance(self.layer.transform, Lasting):
            return Dataflow(self._named(self._first_start), self._given())

        def either(given: dict[str, PyTree]) -> PyTree:
            with jax.disable_jit(False):
                return jax.lax.cond(
                    True, *map(self._named, (self._first_start, self._restart)), given
                )

        return Dataflow(either, self._given(own=self.layer.start_shapes[0][1]))

    @functools.cached_property
    def _step(self) -> Dataflow:
        def step(env: Env, given: dict[str, PyTree]) -> tuple[Pair, TimeStep]:
            state = (given["state"], None), given["own"]
            return self.layer.transform.step(env, given["key"], state, given["action"])

        (state, own), _ = self.layer.start_shapes
        action = shapes_of(self.layer.action_spec)
        return Dataflow(self._named(step), self._given(state=state, own=own, action=action))

    def _restarts_as_it_starts(self, place: Path) -> bool:
        """Whether a `Lasting` transform's `init` and `restart` compute this array alike."""

        def result(run: Run) -> Callable[[PyTree], jax.Array]:
            return lambda given: by_path(self._named(run)(given))[place]

        given = self._given(own=self.layer.start_shapes[0][1])
        return same_result(result(self._first_start), result(self._restart), given)

    def _first_start(self, env: Env, given: dict[str, PyTree]) -> tuple[Pair, TimeStep]:
        state, timestep = self.layer.transform.init(env, given["key"])
        return jax.tree.map(as_arrays, state), canonical(timestep)

    def _restart(self, env: Env, given: dict[str, PyTree]) -> tuple[Pair, TimeStep]:
        transform: Any = self.layer.transform
        state, timestep = transform.restart(env, given["key"], given["own"])
        return jax.tree.map(as_arrays, state), canonical(timestep)

    def _given(self, **shapes: PyTree) -> dict[str, PyTree]:
        return shapes | {"key": jax.eval_shape(jax.random.key, 0)}

    def _named(self, run: Run) -> Callable[[dict[str, PyTree]], dict[str, PyTree]]:
        state, start = self.layer.inner_shapes

        def call(name: str, inputs: PyTree) -> tuple[PyTree, TimeStep]:
            kind, name = name, name.removeprefix("blind ")
            if name == "edit":
                opaque(name, [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)], ())
                return state, start
            fields = opaque(name, inputs, start._asdict() | {"state": state}, kind)
            fields["final_observation"] = fields[self._final if name == "step" else "observation"]
            return fields.pop("state"), TimeStep(**fields)

        def named(given: dict[str, PyTree]) -> dict[str, PyTree]:
            ((state, _), own), timestep = run(self.layer.stand_in(call), given)
            if self.layer.reset_mode != "same_step":  # As the layer completes it.
                timestep = timestep._replace(final_observation=timestep.observation)
            return timestep._asdict() | {"state": state, "own": own}

        return named
