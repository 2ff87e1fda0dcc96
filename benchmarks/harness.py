"""Compiles the sides of a case, checks that they agree, and times them in turns."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxframes.base.trees import PyTree

Check = Callable[[PyTree, PyTree], None]  # Raises if the second result differs from the first.
Targets = dict[tuple[str, str], float | None]


# Set by `benchmarks.estimate`: devices that compile, but are not there to run anything.
absent_devices: list[jax.Device] = []
shrink = 1  # Set by `benchmarks.gpu_table --small`, to divide each batch.


def devices() -> list[jax.Device]:
    return absent_devices or jax.devices()


def for_platform(*, cpu: Any, gpu: Any, tpu: Any) -> Any:
    return {"cpu": cpu, "gpu": gpu, "tpu": tpu}[devices()[0].platform]


def batch_size(on_cpu: int) -> int:
    """An accelerator needs more envs to be busy."""
    larger = max(4 * on_cpu, 4096)
    return for_platform(cpu=on_cpu, gpu=larger, tpu=larger) // shrink


@dataclasses.dataclass
class Side:
    """`run()` does the timed work and returns what it computed. Times are divided by `work`."""

    run: Callable[[], PyTree]
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    temporary_bytes: int | None = None
    work: float = 1
    check: Check | None = None  # How to compare it with the first side; None for not at all.
    hlo: Callable[[], str] | None = None  # The optimized program, if it is JAX's.
    program: Any = None  # The same, to be called with other arguments.


@dataclasses.dataclass
class Case:
    """A name like "typical/roll" is one of several ways to write "typical". The fastest counts.

    `targets` maps `(ours, other)` to how many times faster ours must be, or to None.
    `waits` maps it to how many times as long ours may take to reach its first step.
    `limits` maps a description to a measured value and the most that it may be.
    `facts` are other measured values, by description.
    An estimate covers one pass of the main loop, unless the case is estimated `whole`.
    """

    sides: dict[str, Side]
    targets: Targets
    limits: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    whole: bool = False
    facts: dict[str, float] = dataclasses.field(default_factory=dict)
    waits: Targets = dataclasses.field(default_factory=dict)


@jax.jit
def _share_close(a: PyTree, b: PyTree) -> jax.Array:
    return jnp.isclose(a, b, 1e-2, 1e-2).mean()


def equal(expected: PyTree, actual: PyTree) -> None:
    # Programs round differently, and then a few chaotic envs part ways.
    for a, b in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True):
        share = _share_close(a, b) if a.shape == b.shape else 0
        assert share > 0.97, f"only {share:.1%} of {a.shape} agrees with {b.shape}"


def identical(expected: PyTree, actual: PyTree) -> None:
    for a, b in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-6)


def alike(expected: PyTree, actual: PyTree) -> None:
    """For a peer that draws its own random numbers."""
    for a, b in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True):
        a, b = jnp.abs(a).mean(), jnp.abs(b).mean()
        assert abs(a - b) < 0.2 * a, f"a mean of {b} against {a}"


def _require_carried(hlo: str, leaf: jax.ShapeDtypeStruct) -> None:
    """XLA makes all of an array that a loop carries. Of any other it makes only what is read."""
    shape = f"[{','.join(map(str, leaf.shape))}]"
    loops = (line.partition(" while(")[0] for line in hlo.splitlines() if " while(" in line)
    assert any(shape in loop for loop in loops), f"XLA dropped work: no loop carries a {shape}"


def compiled(fn: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
    """The program of `jax.jit(fn, **options)`, and the seconds taken to trace and compile it."""
    jax.clear_caches()  # Or later sides would reuse what the first one traced.
    started = time.perf_counter()
    program = jax.jit(fn, **options).lower(*jax.eval_shape(lambda: args)).compile()
    return program, time.perf_counter() - started


def jitted(
    fn: Callable[..., Any],
    *args: Any,
    check: Check | None = equal,
    work: float = 1,
    probed: bool = True,
    num_devices: int = 1,
) -> Side:
    """A side that runs `fn`.

    If a loop only `probed` its first result, that must still be made whole at every step.
    """
    replicated = NamedSharding(Mesh(devices()[:num_devices], "envs"), PartitionSpec())
    program, seconds = compiled(fn, *args, in_shardings=replicated if absent_devices else None)
    memory = program.memory_analysis()
    if probed and not absent_devices:
        _require_carried(program.as_text(), jax.tree.leaves(program.out_info)[0])
    temporary = memory.temp_size_in_bytes
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + temporary
    return Side(
        lambda: program(*args), seconds, peak, temporary, work, check, program.as_text, program
    )


def _timed(side: Side) -> float:
    started = time.perf_counter()
    jax.block_until_ready(side.run())
    return (time.perf_counter() - started) / side.work


def measure(case: Case, rounds: int) -> dict[str, Any]:
    expected, first_calls = None, {}
    for name, side in case.sides.items():
        started = time.perf_counter()
        result = jax.block_until_ready(side.run())  # Also the warm-up.
        first_calls[name] = time.perf_counter() - started
        if expected is None:
            varies = any(x.min() != x.max() for x in jax.tree.leaves(result))
            assert varies, f"{name} gives constants, which any side could match"
            expected = result
        elif side.check:
            try:
                side.check(expected, result)
            except AssertionError as error:
                raise AssertionError(f"{name} computes something else: {error}") from error
    del expected, result

    times, started = {name: [] for name in case.sides}, time.perf_counter()
    order = np.random.default_rng(0)
    # Quick cases get more rounds. The order changes, so no side always inherits another's cache.
    while (done := len(times[name])) < rounds or (done < 41 and time.perf_counter() < started + 4):
        for turn in order.permutation(list(case.sides)):
            times[turn].append(_timed(case.sides[turn]))

    seconds = {name: float(np.median(values)) for name, values in times.items()}
    for name, side in case.sides.items():
        if side.compile_seconds is None:  # What it had to compile, it did in its first call.
            side.compile_seconds = max(first_calls[name] - seconds[name] * side.work, 0)
    ratios = compared(case, seconds)
    for row in ratios:
        turns = np.divide(times[row["other"]], times[row["ours"]])
        low, row["ratio"], high = np.percentile(turns, [25, 50, 75])
        row["spread"] = [low, high]
    for pair, row in zip(case.targets, ratios, strict=True):
        if most := case.waits.get(pair):
            own, other = row["compile_seconds"]
            case.limits[f"wait, {pair[0]} over {pair[1]}"] = own / other, most
    return {"ratios": ratios, "limits": case.limits, "facts": case.facts, "seconds": seconds}


def medians(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Several results of `measure` as one, in which a ratio's spread is its range over them."""
    if len(runs) == 1:
        return runs[0]

    def median(*values: Any) -> Any:
        return values[0] if isinstance(values[0], str) else float(np.median(values))

    result = jax.tree.map(median, *runs)
    for i, row in enumerate(result["ratios"]):
        each = [run["ratios"][i]["ratio"] for run in runs]
        row["spread"] = [min(each), max(each)]
    return result


def compared(case: Case, times: dict[str, float]) -> list[dict[str, Any]]:
    """A row for each target, between the fastest ways to write its two sides."""

    def fastest(prefix: str) -> str:
        ways = [name for name in times if prefix in (name, name.partition("/")[0])]
        return min(ways, key=times.__getitem__)

    rows = []
    for pair, target in case.targets.items():
        ours, other = map(fastest, pair)
        row = {"ours": ours, "other": other, "ratio": times[other] / times[ours], "spread": None}
        for field in ("compile_seconds", "peak_bytes"):
            values = [getattr(case.sides[name], field) for name in (ours, other)]
            row[field] = None if None in values else values
        rows.append(row | {"target": target})
    return rows
