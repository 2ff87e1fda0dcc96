"""Where a side's time goes, by the operations of its optimized program."""

import collections
import re
import tempfile
from pathlib import Path

import jax

from benchmarks.harness import Side
from benchmarks.hlo import instructions


def _kinds(hlo: str) -> dict[str, str]:
    """Each operation's kind and result shape, by name. Loops are left to what they contain."""
    return {
        name: name.partition(".")[0] + " " + re.sub(r"{.*?}", "", shape)[:40]
        for name, shape, opcode, rest in instructions(hlo)
        # The CPU back end compiles a small loop into one kernel.
        if opcode not in ("while", "call", "conditional") or "xla_cpu_small_call" in rest
    }


def profile(side: Side, runs: int = 3) -> dict[str, float]:
    """Seconds a run for each kind of operation, the dearest first.

    Run it on one core. On several, a trace shows only part of an operation that they share.
    """
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(runs):
                jax.block_until_ready(side.run())
        (path,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(path))
    kinds, seconds = _kinds(side.hlo()), collections.Counter()
    for event in (event for plane in data.planes for line in plane.lines for event in line.events):
        if event.name in kinds:
            seconds[kinds[event.name]] += event.duration_ns / 1e9 / runs
    return dict(seconds.most_common())
