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
FEWEST_CHUNKS, MOST_CHUNKS, WORK_FOR_A_CHUNK = 8, 64, 250
USUAL_CHUNKS = 32
LANES = 8  # Of a CPU's vectors.


class StartPlan(NamedTuple):
    is_forced: bool  # Whether it is lazy whatever that costs.
    min_work: float  # For each env: less than this gains too little.

    def chunks(self, batch: Batched) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """How many envs start at a time, on a CPU and on an accelerator. No size means masked."""
        work = work_in(batch.jaxpr, batch.varies if batch.sizes else None)
        # What all envs share, such as a sum over a table's weights, runs again in each pass.
        pass_work = PASS_WORK + work_in(batch.jaxpr) - work
        total = batch.size * work if work > self.min_work else 0
        usual = (-(-batch.size // USUAL_CHUNKS),) if batch.size else ()
        on_cpu: tuple[int, ...] = usual if self.is_forced else ()
        elsewhere = on_cpu
        if total > 2 * pass_work:
            count = min(max(work / WORK_FOR_A_CHUNK, FEWEST_CHUNKS), MOST_CHUNKS)
            chunk = math.ceil(max(batch.size / count, pass_work / work))
            large = batch.size // FEWEST_CHUNKS
            # A chunk that fills no vector is slow where many end, so those first take large ones.
            on_cpu = (large, chunk) if chunk < LANES <= large else (chunk,)
        return on_cpu, usual if total > MIN_WORK_ON_ACCELERATOR else elsewhere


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
    plan = StartPlan(strategy == "lazy", MIN_GAIN * work_in(trace_needed(step)[0]))
    return plan if plan.is_forced or work_in(jaxpr) > plan.min_work else None


def _obstacle(jaxpr: Jaxpr) -> str | None:
    """Why a start might give other values in a chunk than in the whole batch."""
    results = (x for equation in equations(jaxpr) for x in equation.outvars)
    if not draws_repeat([x.aval for x in (*jaxpr.invars, *results)]):
        return "the draws of rbg keys depend on the batch"
    # A named axis of the batch, a `jax.Ref` and a `checkify.check` each show as an effect.
    effects = {type(effect).__name__ for effect in jaxpr.effects}
    unknown = sorted(name for name in effects if not name.endswith(("DebugEffect", "IOEffect")))
    return f"the start has the effects {unknown}" if unknown else None
