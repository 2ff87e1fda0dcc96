"""Adds up a compiler's own cost estimates over an optimized program."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.+?) ([a-z-]+)\((.*)", re.MULTILINE)
# These only name or wait for data.
FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|.*-done")
MOVES = "copy", "transpose"
COLLECTIVE = re.compile(r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str

    def called(self, role: str) -> list[str]:
        return re.findall(rf"\b{role}=%([\w.-]+)", self.rest)

    @property
    def num_bytes(self) -> int:
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", self.shape)
        return sum(
            int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
            for bits, sizes in arrays
        )

    @property
    def num_elements(self) -> int:
        """Of its first result."""
        return math.prod(map(int, re.findall(r"\d+", self.shape.split("[")[1].split("]")[0])))


@dataclasses.dataclass(frozen=True)
class Chip:
    """How to read one compiler's estimates."""

    estimate: str  # A pattern whose first match is an operation's cost.
    units_per_microsecond: float
    bytes_per_microsecond: float
    launch_microseconds: float
    has_scalar_unit: bool  # If so, scalar arithmetic and prefetches run beside the kernels.


TPU_V5E = Chip(r'"estimated_cycles":"(\d+)"', 1500, 819e3, 0, has_scalar_unit=True)
H100 = Chip(r'"exec_time_us":([\d.e+-]+)', 1, 3352e3, 2, has_scalar_unit=False)


class Cost(NamedTuple):
    """`unpriced` counts the kernels that have no estimate and are no plain copy."""

    microseconds: float = 0
    kernels: int = 0
    scatters: int = 0
    gathers: int = 0
    collectives: int = 0
    unpriced: int = 0


def instructions(hlo: str) -> list[Instruction]:
    return [Instruction(*fields) for fields in INSTRUCTION.findall(hlo)]


class Program:
    def __init__(self, hlo: str, chip: Chip) -> None:
        found = COMPUTATION.findall(hlo)
        self.chip = chip
        self.computations = {name: instructions(body) for _, name, body in found}
        (self.entry,) = (name for is_entry, name, _ in found if is_entry)

    def main_loop(self) -> tuple[str, int]:
        """The body and the passes of the dearest outermost loop. Its edges add other copies."""
        loops = [one for one in self.computations[self.entry] if one.opcode == "while"]
        loop = max(loops, key=lambda one: self._trips(one) * self.cost(*one.called("body"))[0])
        return loop.called("body")[0], self._trips(loop)

    def num_rearranged(self, computation: str, num_elements: int) -> int:
        """How many of its kernels transpose or copy an array of at least this size."""
        return sum(
            times
            for one, times, _ in self.kernels(computation)
            if any(x.opcode in MOVES and x.num_elements >= num_elements for x in self._parts(one))
        )

    def cost(self, computation: str) -> Cost:
        rows = [[times * x for x in cost] for _, times, cost in self.kernels(computation)]
        return Cost(*map(sum, zip(*rows, strict=True)))

    def kernels(self, computation: str, times: int = 1) -> Iterator[tuple[Instruction, int, Cost]]:
        """Each kernel, how often it runs, and what one run costs."""
        for one in self.computations[computation]:
            if one.opcode == "while":
                yield from self.kernels(*one.called("body"), times * self._trips(one))
            elif one.opcode == "call":
                yield from self.kernels(*one.called("to_apply"), times)
            elif one.opcode == "conditional":
                raise ValueError(f"{one.name} is a branch, whose cost depends on the data.")
            elif (cost := self._kernel_cost(one)) is not None:
                yield one, times, cost

    def _trips(self, loop: Instruction) -> int:
        """A loop whose length depends on the data counts once."""
        condition = self.computations[loop.called("condition")[0]]
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
            return int(known[1])
        work = [one.opcode for one in condition if not FREE.fullmatch(one.opcode)]
        bounds = [one.rest.partition(")")[0] for one in condition if one.opcode == "constant"]
        return int(bounds[0]) if work == ["compare"] and len(bounds) == 1 else 1

    def _parts(self, one: Instruction) -> list[Instruction]:
        inside = (part for name in one.called("calls") for part in self.computations[name])
        return [one, *(deeper for part in inside for deeper in self._parts(part))]

    def _untouched(self, one: Instruction) -> int:
        """A scatter works in place, but is priced as if it read and wrote its whole operand."""
        parts = {part.name: part for part in self._parts(one)}
        return sum(
            max(x.num_bytes - parts[update].num_bytes, 0)
            for x in parts.values()
            if x.opcode == "scatter" and (update := re.findall(r"%([\w.-]+)", x.rest)[2]) in parts
        )

    def _kernel_cost(self, one: Instruction) -> Cost | None:
        chip, opcodes = self.chip, [part.opcode for part in self._parts(one)]
        if FREE.fullmatch(one.opcode) or re.search('"(AllocateBuffer|ConcatBitcast)"', one.rest):
            return None
        estimate = re.search(chip.estimate, one.rest)
        collective = bool(COLLECTIVE.match(one.opcode))
        in_background = one.opcode.endswith("-start") or re.match(r"\w+\[\]", one.shape)
        if chip.has_scalar_unit and in_background and not estimate and not collective:
            return None
        copies = one.opcode in ("copy", "reshape")
        if estimate:
            microseconds = float(estimate[1]) / chip.units_per_microsecond
            microseconds = max(
                microseconds - 2 * self._untouched(one) / chip.bytes_per_microsecond, 0
            )
        else:
            microseconds = copies * 2 * one.num_bytes / chip.bytes_per_microsecond
        return Cost(
            microseconds + chip.launch_microseconds,
            kernels=1,
            scatters=int("scatter" in opcodes),
            gathers=int("gather" in opcodes),
            collectives=int(collective),
            unpriced=int(not estimate and not copies),
        )
