"""What one layer does. Every tool reads this record, and refuses what it does not vouch for.

The transform is traced alone, over an env whose `init` and `step` are opaque calls. So a source is
`("start", ...)` or `("step", ...)` for what those calls return, or `("given", ...)` for the
layer's own key, state and action. The rest of a place is a timestep's field and entry, "state" for
the state of the env beneath, or "own".
"""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax

from jaxframes.base.dataflow import Dataflow, Flow, opaque, within
from jaxframes.base.trees import Path, PyTree, as_arrays, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.lasting import Lasting
from jaxframes.core.specs import shapes_of
from jaxframes.core.statistics import take_shared, with_statistics
from jaxframes.core.stream import reach_of
from jaxframes.core.timestep import FLAGS, TimeStep, canonical
from jaxframes.core.transform import Pair, StepTransform, Transform

if TYPE_CHECKING:
    from jaxframes.pipe.layer import Layer


class Effects:
    """`init` and `step` are each traced once, when first asked for."""

    def __init__(self, layer: "Layer") -> None:
        self.layer = layer
        self._backend: Path = ("state", *(0,) * (layer.depth - 1))
        self._wraps_one_step = type(layer.transform).step is StepTransform.step
        # Only a same-step reset parts the two observations.
        self._final = ("final_" if layer.inner.reset_mode == "same_step" else "") + "observation"

    @functools.cached_property
    def init(self) -> Dataflow:
        """Of a `Lasting` transform, it covers both `init` and `restart`."""
        transform: Any = self.layer.transform
        if not isinstance(transform, Lasting):
            return self._traced({}, lambda env, given: transform.init(env, given["key"]))

        def either(env: Env, given: dict[str, PyTree]) -> tuple[Pair, TimeStep]:
            def traced(start: Callable[..., PyTree], *own: PyTree) -> PyTree:
                state, timestep = start(env, given["key"], *own)
                return jax.tree.map(as_arrays, state), canonical(timestep)

            first, later = (self.layer.transform.init,), (transform.restart, given["own"])
            with jax.disable_jit(False):
                return jax.lax.cond(True, lambda: traced(*first), lambda: traced(*later))

        return self._traced({"own": self.layer.start_shapes[0][1]}, either)

    @functools.cached_property
    def step(self) -> Dataflow:
        def step(env: Env, given: dict[str, PyTree]) -> tuple[Pair, TimeStep]:
            state = (given["state"], None), given["own"]
            return self.layer.transform.step(env, given["key"], state, given["action"])

        (state, own), _ = self.layer.start_shapes
        action = shapes_of(self.layer.action_spec)
        return self._traced({"state": state, "own": own, "action": action}, step)

    @property
    def num_steps(self) -> float:
        """How often its `step` steps the env beneath. Infinite if that is not fixed."""
        return 1 if self._wraps_one_step else self.step.calls["step"]

    @property
    def num_substeps(self) -> float:
        """The same, but steps that it only tries side by side count as one."""
        if self.num_steps <= 1 or not self.step.at("step", "state"):
            return self.num_steps
        goes_on = any(at[:2] == ("step", "state") for at in self.step.reads("step", "state"))
        return self.num_steps if goes_on else 1

    @property
    def restarts(self) -> bool:
        """Whether its `step` may start the env beneath again."""
        return not self._wraps_one_step and self.step.calls["start"] > 0

    @property
    def in_step(self) -> bool:
        """Whether each start and each step is one of the env beneath, which it never takes back."""
        takes_back = any(
            ("given", "state", *at) in x.copies for at, x in self.step.at("state").items()
        )
        return self.init.calls["start"] == self.num_steps == 1 and not (
            self.init.calls["step"] or self.restarts or takes_back
        )

    @property
    def draws_at_start(self) -> bool:
        own_init = type(self.layer.transform).init is not Transform.init
        own_init |= isinstance(self.layer.transform, Lasting)
        return own_init and ("given", "key") in self.init.reads()

    @property
    def reach(self) -> int | None:
        """How many earlier observations a stream looks at, once frozen. None is no bound."""
        if (stream := self.layer.stream) is None:
            return None
        statistics = zeros_like(take_shared(self.layer.start_shapes[0][1])[1])
        return reach_of(with_statistics(stream, statistics), self.layer.inner.observation_spec)

    def passes(self, *place: str | int) -> bool:
        """Whether this part of each step's timestep is exactly as the env beneath gave it."""
        origin = (self._final, *place[1:]) if place[0] == "final_observation" else place
        return self.step.copies(place, ("step", *origin))

    def always_passes(self, *place: str | int) -> bool:
        """The same, also at a start."""
        return self.passes(*place) and self.init.copies(place, ("start", *place))

    @property
    def passes_action(self) -> bool:
        return self.step.copies(("step", "action"), ("given", "action"))

    def keeps(self, *entry: str | int) -> bool:
        """Whether this entry of the observation is still what a window beneath made of its past."""
        return self.layer.transform.keeps_observations or (
            self.in_step
            and not self.edits_layers
            and all(map(self.passes, ("first", "valid")))
            and self.always_passes("observation", *entry)
            and self.passes("final_observation", *entry)
        )

    def edits_backend(self, run: Dataflow) -> bool:
        """Whether `init` or `step` changes the backend's state, or runs it on other parameters."""
        directly = self.in_step and any(within(at, self._backend) for at in _edited(run))
        return directly or run.calls["edit"] > 0

    @property
    def edits_layers(self) -> bool:
        """Whether it changes the state of a transform beneath it."""
        return not all(within(at, self._backend) for at in _edited(self.init) | _edited(self.step))

    def needs(self, places: Iterable[Path]) -> set[Path]:
        """What these results depend on, now or later: the sources, without their first name."""
        sources, pending = set[Path](), set(places)
        while pending:
            reads = {x[1:] for at in pending for x in self.init.reads(*at) | self.step.reads(*at)}
            pending = {at for at in reads - sources if at[0] == "own"}
            sources |= reads
        return {("observation", *at[1:]) if at[0] == "final_observation" else at for at in sources}

    def carries_over(self, places: Iterable[Path]) -> bool:
        """Whether these results depend on what an earlier episode left."""
        needed = {*places, *(at for at in self.needs(places) if at[0] == "own")}
        return any(x[:2] == ("given", "own") for at in needed for x in self.init.reads(*at))

    @property
    def misses_starts(self) -> bool:
        """Whether only `init` starts it properly: it never looks for a start, and would have to.

        After an `AutoReset`, its later episodes then show or send other values than its first.
        """
        needs = self.needs([("observation",), ("action_mask",), ("step", "action")])
        if any(at[0] in FLAGS for at in needs):
            return False
        memory = {at for at in needs if at[0] == "own" and not self._is_constant(at)}
        # The action may use the latest observation, which is the new episode's.
        if any(x[:2] != ("step", "observation") for at in memory for x in self.step.reads(*at)):
            return True

        def making(flow: Flow) -> tuple[bool, set[Path]]:
            reads = {at[1:] for at in flow.reads if at[1] != "own" or at[1:] in memory}
            return None in flow.copies, reads

        return any(
            making(flow) != making(self.step.flows.get((field, *entry), flow))
            for field in ("observation", "action_mask")
            for entry, flow in self.init.at(field).items()
        )

    def _is_constant(self, own: Path) -> bool:
        return not self.init.reads(*own) and self.step.copies(own, ("given", *own))

    def _traced(
        self, given: dict[str, PyTree], run: Callable[[Env, PyTree], tuple[Pair, TimeStep]]
    ) -> Dataflow:
        state, start = self.layer.inner_shapes

        def call(name: str, inputs: PyTree) -> tuple[PyTree, TimeStep]:
            if name == "edit":
                opaque(name, [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)], ())
                return state, start
            fields = opaque(name, inputs, start._asdict() | {"state": state})
            fields["final_observation"] = fields[self._final if name == "step" else "observation"]
            return fields.pop("state"), TimeStep(**fields)

        def named(given: dict[str, PyTree]) -> dict[str, PyTree]:
            ((state, _), own), timestep = run(self.layer.stand_in(call), given)
            return timestep._asdict() | {"state": state, "own": own}

        return Dataflow(named, given | {"key": jax.eval_shape(jax.random.key, 0)})


def _edited(run: Dataflow) -> set[Path]:
    """The places in the state beneath that hold anything but what the env beneath put there."""
    return {
        ("state", *rest)
        for flows in (run.at("state"), run.at("step", "state"))
        for rest, flow in flows.items()
        if not flow.copies <= {(origin, "state", *rest) for origin in ("given", "start", "step")}
    }
