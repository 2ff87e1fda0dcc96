"""What one layer does. Every tool asks this record, and refuses what it does not vouch for.

A place is a timestep's field and entry, such as `("observation", "speed")`, or `SENT`. What went
through a `jax.Ref` or the host is unknown: it counts as changed, and as depending on everything.
"""

from collections.abc import Iterable

from jaxframes.base.dataflow import UNKNOWN, Dataflow, Flow, within
from jaxframes.base.trees import Path, by_path, zeros_like
from jaxframes.core.lasting import Lasting
from jaxframes.core.statistics import take_shared, with_statistics
from jaxframes.core.stream import reach_of
from jaxframes.core.timestep import FLAGS
from jaxframes.core.transform import StepTransform, Transform
from jaxframes.pipe.traces import Traces

SENT: Path = ("step", "action")  # The action that the env beneath is given.
DECISION: list[Path] = [("observation",), ("action_mask",), SENT]
OUTCOME: list[Path] = [("reward",), ("info",), ("terminated",), ("truncated",)]
FIRST = frozenset([("step", "first")])
DONE = frozenset([("step", "terminated"), ("step", "truncated")])


class Effects(Traces):
    @property
    def _wraps_one_step(self) -> bool:
        return type(self.layer.transform).step is StepTransform.step

    @property
    def num_steps(self) -> float:
        """How often its `step` steps the env beneath. Infinite if that is not fixed."""
        return 1 if self._wraps_one_step else self._step.calls["step"]

    @property
    def num_substeps(self) -> float:
        """The same, but steps that it only tries side by side count as one."""
        if self.num_steps <= 1 or not self._step.at("step", "state"):
            return self.num_steps
        goes_on = any(at[:2] == ("step", "state") for at in self._step.reads("step", "state"))
        return self.num_steps if goes_on else 1

    @property
    def restarts(self) -> bool:
        """Whether its `step` may start the env beneath again."""
        return not self._wraps_one_step and self._step.calls["start"] > 0

    @property
    def restarts_blindly(self) -> bool:
        """Whether it may do so without telling that env which state the start follows."""
        return self.restarts and self._step.calls["blind start"] > 0

    @property
    def puts_back_a_state(self) -> bool:
        """Whether its `step` may give the env beneath a state that it had kept."""
        flows = () if self._wraps_one_step else self._step.at("state").values()
        return any(at and at[:2] == ("given", "own") for flow in flows for at in flow.copies)

    @property
    def steps_in_the_open(self) -> bool:
        """Whether it steps its env once, outside any loop, branch or `jit`."""
        return self.num_steps == 1 and "step" in self._step.outermost

    @property
    def steps_at_start(self) -> bool:
        return self._init.calls["step"] > 0

    @property
    def draws(self) -> bool:
        return "key" in self.needed_fields([*DECISION, *OUTCOME, ("state",), ("step", "state")])

    @property
    def in_step(self) -> bool:
        """Whether each start and each step is one of the env beneath, which it never takes back."""
        takes_back = any(
            ("given", "state", *at) in x.copies for at, x in self._step.at("state").items()
        )
        return self._init.calls["start"] == self.num_steps == 1 and not (
            self.steps_at_start or self.restarts or takes_back
        )

    @property
    def draws_at_start(self) -> bool:
        own_init = type(self.layer.transform).init is not Transform.init
        own_init |= isinstance(self.layer.transform, Lasting)
        return own_init and ("given", "key") in self._init.reads()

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
        return self._step.copies(place, ("step", *origin))

    def always_passes(self, *place: str | int) -> bool:
        """Whether this part of a timestep is as the env beneath gave it, at steps and starts."""
        return self.passes(*place) and self._init.copies(place, ("start", *place))

    @property
    def passes_action(self) -> bool:
        return self._step.copies(SENT, ("given", "action"))

    def keeps(self, *entry: str | int) -> bool:
        """Whether this entry of the observation is still what a window beneath made of its past."""
        return self.layer.transform.keeps_observations or (
            self.in_step
            and not self.edits_layers
            and all(map(self.passes, ("first", "valid")))
            and self.always_passes("observation", *entry)
            and self.passes("final_observation", *entry)
        )

    @property
    def changes_backend_at_start(self) -> bool:
        """Whether `init` changes the backend's state, or runs it on other parameters."""
        return self._changes_backend(self._init)

    @property
    def changes_backend(self) -> bool:
        """Whether `init` or `step` does."""
        return self.changes_backend_at_start or self._changes_backend(self._step)

    def _changes_backend(self, run: Dataflow) -> bool:
        directly = self.in_step and any(map(self._is_backend, _edited(run)))
        return directly or run.calls["edit"] > 0

    def _is_backend(self, place: Path) -> bool:
        return within(place, ("state", *(0,) * (self.layer.depth - 1)))

    @property
    def edits_layers(self) -> bool:
        """Whether it changes the state of a transform beneath it."""
        return not all(map(self._is_backend, _edited(self._init) | _edited(self._step)))

    @property
    def passed_entries(self) -> dict[Path, Path]:
        """For each entry of the observation that it only passes on, the one that it was given."""
        return {
            at: source[2:]
            for at, flow in self._step.at("observation").items()
            for source in flow.copies
            if source and source[:2] == ("step", "observation") and len(flow.copies) == 1
        }

    @property
    def makes_masks(self) -> bool:
        """Whether its masks vary by themselves. A skip only chooses among those it is given."""
        chooses = self._step.copies(
            ("action_mask",), ("step", "action_mask"), ("start", "action_mask")
        )
        return not chooses and any(at[1] != "action_mask" for at in self._step.reads("action_mask"))

    @property
    def remembers_observations(self) -> bool:
        """Whether its state, apart from running statistics, takes anything from one."""
        reads = (x for at in self._own for x in self._step.reads(*at))
        return any(at[1] == "observation" for at in reads)

    @property
    def remembers_first_observation(self) -> bool:
        return any(at[1] == "observation" for at in self._init.reads("own"))

    @property
    def only_restarts(self) -> bool:
        """Whether it sends the given action, and shows only observations of the env beneath."""
        sent = self._step.at(*SENT).items()
        return (
            all(("given", "action", *at) in flow.copies for at, flow in sent)
            and self._init.copies(("observation",), ("start", "observation"))
            and all(
                ("step", "observation", *at) in flow.copies
                # A next-step reset also chooses among blanks.
                and (None not in flow.copies or self.layer.reset_mode == "next_step")
                for at, flow in self._step.at("observation").items()
            )
        )

    def only_sets_up(self, pools_frames: bool) -> bool:
        """Whether all that it does is to move the simulator to another start."""
        shown = ("observation",)
        picks = pools_frames or self._init.copies(shown, ("start", *shown), ("step", *shown))
        runs_env = self.steps_at_start or self._init.calls["start"] != 1
        moves = self.changes_backend_at_start or (picks and runs_env)
        steps = self.num_steps == 1 and self.passes_action and not self._changes_backend(self._step)
        return moves and steps and self.passes("observation")

    def needs(self, places: Iterable[Path]) -> set[Path]:
        """What these results depend on, now or later: the sources, without their first name."""
        sources, pending = set[Path](), set(places)
        while pending:
            reads = {x[1:] for at in pending for x in self._init.reads(*at) | self._step.reads(*at)}
            pending = {at for at in reads - sources if at[0] == "own"}
            sources |= reads
        return {("observation", *at[1:]) if at[0] == "final_observation" else at for at in sources}

    def needed_fields(self, places: Iterable[Path]) -> set[str | int]:
        """The same by name alone: a timestep's fields, "key", "action", "state" and "own"."""
        return {at[0] for at in self.needs(places)}

    def carries_over(self, places: list[Path]) -> bool:
        """Whether these results depend on what an earlier episode left, or on there being one."""
        if not isinstance(self.layer.transform, Lasting):
            return False
        needed = {*places, *(at for at in self.needs(places) if at[0] == "own")} - {SENT}
        arrays = [(*at, *rest) for at in needed for rest in self._init.at(*at)]
        return any(x[:2] == ("given", "own") for at in arrays for x in self._init.reads(*at)) or (
            not all(map(self._restarts_as_it_starts, arrays))
        )

    @property
    def misses_starts(self) -> bool:
        """Whether, after a reset, it shows or sends other values than it would after `init`."""
        return self._leaks_into(DECISION) or self._starts_apart()

    @property
    def is_same_after_a_reset(self) -> bool:
        """Whether it gives all the same values after a reset as before one, but for its draws."""
        if not self.in_step or not all(map(self.passes, ("terminated", "truncated"))):
            return False
        if self.forgets_final_observation:
            return False
        return not (self._leaks_into(DECISION + OUTCOME) or self._starts_apart())

    @property
    def carries_on_after_a_reset(self) -> bool:
        """Whether an earlier episode is seen to reach what the agent is shown, paid or does."""
        has_memory = not all(map(self._is_constant, self._own))
        return (has_memory and self._leaks_into([*DECISION, ("reward",)])) or self._starts_apart()

    @property
    def decides_timing(self) -> bool:
        """Whether it does what only a layer before the reset can. One that shows starts may end."""
        flags = self._step.reads("terminated") | self._step.reads("truncated")
        ends = self.passes("first") and any(at[1] not in FLAGS for at in flags)
        return ends or self.restarts or self.num_substeps > 1 or self.steps_at_start

    @property
    def forgets_final_observation(self) -> bool:
        """Whether it always changes an entry of the observation, and never the final one's."""
        return any(
            flow.copies == {None} and self.passes("final_observation", *at)
            for at, flow in self._step.at("observation").items()
        )

    @property
    def forgets_final_mask(self) -> bool:
        has_final = "final_action_mask" in self.layer.inner_shapes[1].info
        return (
            has_final
            and not self.passes("action_mask")
            and self.passes("info", "final_action_mask")
        )

    @property
    def changes_observation_only_in_steps(self) -> bool:
        """Whether it maps each step's observation by itself, and shows the first as it is."""
        return self.in_step and any(
            flow.copies == {None}
            and flow.reads == {("step", "observation", *at)}
            and self._init.copies(("observation", *at), ("start", "observation", *at))
            for at, flow in self._step.at("observation").items()
        )

    @property
    def entries_missing_at_start(self) -> list[str | int]:
        first, later = ({at[0] for at in run.at("info")} for run in (self._init, self._step))
        return sorted(later - first, key=str)

    @property
    def _own(self) -> list[Path]:
        """The arrays of its state, but for running statistics, which no reset is to clear."""
        return list(by_path(take_shared(self.layer.start_shapes[0][1])[0], "own"))

    def _leaks_into(self, places: list[Path]) -> bool:
        """Whether the old episode reaches these, other than where a start's flag chooses."""
        memory = [at for at in self._own if not self._is_constant(at)]
        at_start = self._step.cut_by([FIRST, DONE])

        def reads_old(place: Path) -> bool:
            old = ("action", "reward", "info", "final_observation", "unknown")
            return any(at[1] in old or at[1:] in memory for at in at_start.reads(*place))

        if any(reads_old(at) for at in places if at[0] in ("observation", "action_mask")):
            return True
        stale = set(filter(reads_old, memory))
        marks = [x for x in set(memory) - stale if (FIRST | DONE) & at_start.reads(*x)]
        later = self._step.cut_by([frozenset([("given", *at)]) for at in marks])

        def reads_stale(place: Path) -> bool:
            return any(at[1:] in stale for at in later.reads(*place))

        while more := set(filter(reads_stale, memory)) - stale:
            stale |= more
        return any(map(reads_stale, places))

    def _starts_apart(self) -> bool:
        """Whether `init` makes its observation otherwise than `step`, which looks for no start."""
        if self.needed_fields(DECISION) & {"first", "terminated", "truncated"}:
            return False

        def making(flow: Flow) -> tuple[bool, set[Path]]:
            if UNKNOWN in flow.reads:
                return True, set()
            reads = {at[1:] for at in flow.reads if at[1] != "own" or not self._is_constant(at[1:])}
            return None in flow.copies, reads

        return any(
            making(flow) != making(self._step.flows.get((field, *entry), flow))
            for field in ("observation", "action_mask")
            for entry, flow in self._init.at(field).items()
        )

    def _is_constant(self, own: Path) -> bool:
        return not self._init.reads(*own) and self._step.copies(own, ("given", *own))


def _edited(run: Dataflow) -> set[Path]:
    """The places in the state beneath that hold anything but what the env beneath put there."""
    return {
        ("state", *rest)
        for flows in (run.at("state"), run.at("step", "state"))
        for rest, flow in flows.items()
        if not flow.copies <= {(origin, "state", *rest) for origin in ("given", "start", "step")}
    }
