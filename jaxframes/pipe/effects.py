"""What one layer does, as far as several tools ask. Each keeps its other questions to itself.

The transform is traced alone, over an env whose `init` and `step` are opaque calls. So a source is
`("start", ...)` or `("step", ...)` for what those return, or `("given", ...)` for the layer's own
key, state and action. The rest of a place is a timestep's field and entry, "state" for the state of
the env beneath, or "own". What went through a `jax.Ref` or the host counts as changed, and as
depending on everything.
"""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax

from jaxframes.base.trees import Path, PyTree, as_arrays, by_path, new_containers
from jaxframes.core.lasting import Lasting
from jaxframes.core.specs import shapes_of
from jaxframes.core.statistics import take_shared
from jaxframes.core.timestep import TimeStep, as_start
from jaxframes.core.transform import StepTransform, Transform
from jaxframes.internals.dataflow import UNKNOWN, Dataflow, Flow, opaque
from jaxframes.internals.paths import within

if TYPE_CHECKING:
    from jaxframes.pipe.layer import Layer

SENT: Path = ("step", "action")  # The action that the env beneath is given.
DECISION: list[Path] = [("observation",), ("action_mask",), SENT]
FIRST = frozenset([("step", "first")])
DONE = frozenset([("step", "terminated"), ("step", "truncated")])
BOUNDARIES = {"first", "terminated", "truncated"}


class Effects:
    """`init` and `step` are each traced once, when first asked for."""

    def __init__(self, layer: "Layer") -> None:
        self.layer = layer
        # Only a same-step reset parts the two observations.
        self._final = ("final_" if layer.inner.reset_mode == "same_step" else "") + "observation"

    def run(self, hook: str, given: dict[str, PyTree]) -> dict[str, PyTree]:
        """Calls "init", "restart" or "step" on the stand-in, and names all that it returns."""
        inputs: dict[str, PyTree] = {"init": (), "restart": (given.get("own"),)}
        inputs["step"] = ((given.get("state"), None), given.get("own")), given.get("action")
        method, env = getattr(self.layer.transform, hook), self.layer.stand_in(self._answer)
        ((state, _), own), timestep = method(env, given["key"], *new_containers(inputs[hook]))
        if hook != "step":
            (state, own), timestep = jax.tree.map(as_arrays, (state, own)), as_start(timestep)
        if self.layer.reset_mode != "same_step":  # As the layer completes it.
            timestep = timestep._replace(final_observation=timestep.observation)
        return timestep._asdict() | {"state": state, "own": own}

    def _answer(self, kind: str, inputs: PyTree) -> tuple[PyTree, TimeStep]:
        (state, start), name = self.layer.inner_shapes, kind.removeprefix("blind ")
        if name == "edit":
            opaque(name, [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)], ())
            return state, start
        fields = opaque(name, inputs, start._asdict() | {"state": state}, kind)
        fields["final_observation"] = fields[self._final if name == "step" else "observation"]
        return fields.pop("state"), new_containers(TimeStep(**fields))

    @property
    def given(self) -> dict[str, PyTree]:
        """The shapes of all that a hook may be given."""
        (state, own), action = self.layer.start_shapes[0], shapes_of(self.layer.action_spec)
        key = jax.eval_shape(jax.random.key, 0)
        return {"key": key, "state": state, "own": own, "action": action}

    @functools.cached_property
    def init(self) -> Dataflow:
        """The dataflow of a start. For a `Lasting` transform it covers `restart` too."""
        starts = [functools.partial(self.run, hook) for hook in ("init", "restart")]
        if not isinstance(self.layer.transform, Lasting):
            return Dataflow(starts[0], {"key": jax.eval_shape(jax.random.key, 0)})
        with jax.disable_jit(False):
            return Dataflow(functools.partial(jax.lax.cond, True, *starts), self.given)

    @functools.cached_property
    def step(self) -> Dataflow:
        return Dataflow(functools.partial(self.run, "step"), self.given)

    @property
    def wraps_one_step(self) -> bool:
        """Whether the transform has `StepTransform.step`, so that some answers need no trace."""
        return type(self.layer.transform).step is StepTransform.step

    @property
    def num_steps(self) -> float:
        """How often the layer's `step` steps the env beneath. Infinite if that is not fixed."""
        return 1 if self.wraps_one_step else self.step.calls["step"]

    @property
    def num_substeps(self) -> float:
        """`num_steps`, where steps that are only tried side by side count as one."""
        if self.num_steps <= 1 or not self.step.at("step", "state"):
            return self.num_steps
        goes_on = any(at[:2] == ("step", "state") for at in self.step.reads("step", "state"))
        return self.num_steps if goes_on else 1

    @property
    def restarts(self) -> bool:
        """Whether the layer's `step` may start the env beneath again."""
        return not self.wraps_one_step and self.step.calls["start"] > 0

    @property
    def joins_episodes(self) -> bool:
        return self.layer.transform.stage != "reset" and self.restarts

    @property
    def steps_at_start(self) -> bool:
        return self.init.calls["step"] > 0

    @property
    def in_step(self) -> bool:
        """Whether each start and each step is one of the env beneath, and is never taken back."""
        flows = self.step.at("state").items()
        takes_back = any(("given", "state", *at) in flow.copies for at, flow in flows)
        once = self.init.calls["start"] == self.num_steps == 1
        return once and not (self.steps_at_start or self.restarts or takes_back)

    @property
    def draws_at_start(self) -> bool:
        own_init = type(self.layer.transform).init is not Transform.init
        own_init |= isinstance(self.layer.transform, Lasting)
        return own_init and ("given", "key") in self.init.reads()

    def passes(self, *place: str | int) -> bool:
        """Whether this part of each step's timestep is exactly as the env beneath gave it."""
        origin = (self._final, *place[1:]) if place[0] == "final_observation" else place
        return self.step.copies(place, ("step", *origin))

    def always_passes(self, *place: str | int) -> bool:
        """Whether this part of a timestep is as the env beneath gave it, at steps and starts."""
        return self.passes(*place) and self.init.copies(place, ("start", *place))

    @property
    def passes_action(self) -> bool:
        return self.step.copies(SENT, ("given", "action"))

    def keeps(self, *entry: str | int) -> bool:
        """Whether this entry of the observation is still what a window beneath made of its past."""
        return self.layer.transform.keeps_observations or (
            self.in_step
            and not self.edits_layers
            and all(map(self.passes, ("first", "valid")))
            and self.always_passes("observation", *entry)
            and self.passes("final_observation", *entry)
        )

    def changes_backend(self, *runs: Dataflow) -> bool:
        """Whether any of these runs changes the backend's state, or its parameters."""
        directly = self.in_step and any(map(self._is_backend, _edited(*runs)))
        return directly or any(run.calls["edit"] for run in runs)

    @property
    def edits_layers(self) -> bool:
        """Whether the layer changes the state of a transform beneath it."""
        return not all(map(self._is_backend, _edited(self.init, self.step)))

    def _is_backend(self, place: Path) -> bool:
        return within(place, ("state", *(0,) * (self.layer.depth - 1)))

    def needs(self, places: Iterable[Path]) -> set[Path]:
        """What these results depend on, now or later: the sources, without their first name."""
        sources, pending = set[Path](), set(places)
        while pending:
            reads = {x[1:] for at in pending for x in self.init.reads(*at) | self.step.reads(*at)}
            pending = {at for at in reads - sources if at[0] == "own"}
            sources |= reads
        return {("observation", *at[1:]) if at[0] == "final_observation" else at for at in sources}

    def needed_fields(self, places: Iterable[Path]) -> set[str | int]:
        """The names in `needs(places)`: a timestep's fields, "key", "action", "state" and "own"."""
        return {at[0] for at in self.needs(places)}

    @property
    def forgets_final_observation(self) -> bool:
        """Whether the layer always changes an entry of the observation, and never the final's."""
        return any(
            flow.copies == {None} and self.passes("final_observation", *at)
            for at, flow in self.step.at("observation").items()
        )

    @property
    def memory(self) -> list[Path]:
        """The arrays of the layer's state that vary, without running statistics."""
        own = by_path(take_shared(self.layer.start_shapes[0][1])[0], "own")
        return [at for at in own if not self._is_constant(at)]

    def leaks_into(self, places: list[Path]) -> bool:
        """Whether an ended episode reaches these places, but where a start's flag chooses."""
        memory, at_start = self.memory, self.step.cut_by([FIRST, DONE])

        def reads_old(place: Path) -> bool:
            old = ("action", "reward", "info", "final_observation", "unknown")
            return any(at[1] in old or at[1:] in memory for at in at_start.reads(*place))

        if any(reads_old(at) for at in places if at[0] in ("observation", "action_mask")):
            return True
        stale = set(filter(reads_old, memory))
        marks = [x for x in set(memory) - stale if (FIRST | DONE) & at_start.reads(*x)]
        later = self.step.cut_by([frozenset([("given", *at)]) for at in marks])

        def reads_stale(place: Path) -> bool:
            return any(at[1:] in stale for at in later.reads(*place))

        while more := set(filter(reads_stale, memory)) - stale:
            stale |= more
        return any(map(reads_stale, places))

    @property
    def starts_apart(self) -> bool:
        """Whether `init` makes its observation otherwise than `step`, which looks for no start."""
        if self.needed_fields(DECISION) & BOUNDARIES:
            return False

        def making(flow: Flow) -> tuple[bool, set[Path]]:
            if UNKNOWN in flow.reads:
                return True, set()
            reads = {at[1:] for at in flow.reads if at[1] != "own" or not self._is_constant(at[1:])}
            return None in flow.copies, reads

        return any(
            making(flow) != making(self.step.flows.get((field, *entry), flow))
            for field in ("observation", "action_mask")
            for entry, flow in self.init.at(field).items()
        )

    def _is_constant(self, own: Path) -> bool:
        return not self.init.reads(*own) and self.step.copies(own, ("given", *own))


def _edited(*runs: Dataflow) -> set[Path]:
    """The places in the state beneath that hold anything but what the env beneath put there."""
    return {
        ("state", *rest)
        for run in runs
        for rest, flow in (*run.at("state").items(), *run.at("step", "state").items())
        if not flow.copies <= {(origin, "state", *rest) for origin in ("given", "start", "step")}
    }
