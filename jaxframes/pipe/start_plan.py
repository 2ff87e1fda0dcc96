"""Decides between masked and lazy starts, from the back end, the batch size and their cost."""

import math
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

from jaxframes.base.keys import draws_repeat
from jaxframes.internals.cost import work_in
from jaxframes.internals.jaxprs import Jaxpr, equations, primitives_in, trace_needed
from jaxframes.pipe.lazy_rows import Batched

Strategy = Literal["auto", "masked", "lazy"]

# Work is counted in additions. The CPU's figures were fitted to `python -m benchmarks suites`.
# Lazy starts compile more slowly, so they must gain about a tenth. A step fuses better than a
# start, so that is this share of its count.
MIN_GAIN = 0.06
PASS_WORK = 50_000  # What a pass of the loop costs a CPU, besides its starts.
# A guess, until a GPU has run it: about a millisecond on an H100. Each pass makes the host wait,
# and a chain of small kernels takes as long for one env as for all.
MIN_WORK_ON_ACCELERATOR = 4e9
# Cheap starts take few large chunks, for steps in which many envs end. Costly ones waste less.
FEWEST_CHUNKS, MOST_CHUNKS, WORK_FOR_A_CHUNK = 8, 64, 125
USUAL_CHUNKS = 32
# A CPU's vectors want this many rows, or a power of two beyond, unless fewer have this much work.
LANES, FULL_WORK = 16, 500_000


class StartPlan(NamedTuple):
    is_forced: bool  # Whether it is lazy whatever that costs.
    step_work: float  # For each env.

    def chunk(self, batch: Batched, on_cpu: bool) -> int:
        """How many envs start at a time, or 0 for masked. A second size would double the wait."""
        work = work_in(batch.jaxpr, batch.varies if batch.sizes else None)
        # What all envs share, such as a sum over a table's weights, runs again in each pass.
        pass_work = PASS_WORK + work_in(batch.jaxpr) - work
        total = batch.size * work if work > MIN_GAIN * self.step_work else 0
        if on_cpu and total > 2 * pass_work:
            if "ffi_call" in primitives_in(batch.jaxpr):  # Warp takes as long for one env as all.
                return batch.size
            count = min(max(work / WORK_FOR_A_CHUNK, FEWEST_CHUNKS), MOST_CHUNKS)
            # A start that weighs little beside a step takes few rows, which compile sooner.
            lanes = min(LANES, FULL_WORK / work) if 2 * work > self.step_work else 1
            rows = math.ceil(max(batch.size / count, pass_work / (work + self.step_work), lanes))
            return min(rows if 2 * rows < LANES else 1 << (rows - 1).bit_length(), batch.size)
        is_lazy = self.is_forced or total > MIN_WORK_ON_ACCELERATOR
        return math.ceil(batch.size / USUAL_CHUNKS) if is_lazy else 0


def lazy_plan(jaxpr: Jaxpr, strategy: Strategy, step: Callable[[], object]) -> StartPlan | None:
    """The plan for the start `jaxpr` beside `step`, or None if it is masked in any batch."""
    # The record of a layer follows a select exactly, so its opaque starts are masked.
    if "opaque" in primitives_in(jaxpr):
        return None
    if obstacle := _obstacle(jaxpr):
        if strategy == "lazy":
            warnings.warn(
                f"strategy='lazy' would give other starts than 'masked', since {obstacle}. It runs "
                "as 'masked': leave strategy out.",
                stacklevel=2,
            )
        return None
    plan = StartPlan(strategy == "lazy", work_in(trace_needed(step)[0]))
    return plan if plan.is_forced or work_in(jaxpr) > MIN_GAIN * plan.step_work else None


def _obstacle(jaxpr: Jaxpr) -> str | None:
    """Why a start might give other values in a chunk than in the whole batch."""
    results = (x for equation in equations(jaxpr) for x in equation.outvars)
    if not draws_repeat([x.aval for x in (*jaxpr.invars, *results)]):
        return "the draws of rbg keys depend on the batch"
    # A named axis of the batch, a `jax.Ref` and a `checkify.check` each show as an effect.
    effects = {type(effect).__name__ for effect in jaxpr.effects}
    unknown = sorted(name for name in effects if not name.endswith(("DebugEffect", "IOEffect")))
    return f"the start has the effects {unknown}" if unknown else None
