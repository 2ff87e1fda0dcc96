"""Compiles the sides of a case, checks that they agree, and times them in turns."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.core.trees import PyTree

Check = Callable[[PyTree, PyTree], None]  # Raises if the second result differs from the first.
Targets = dict[tuple[str, str], float | None]


def batch_size(on_cpu: int) -> int:
    """An accelerator needs more envs to be busy."""
    return on_cpu if jax.default_backend() == "cpu" else min(max(32 * on_cpu, 4096), 65536)


@dataclasses.dataclass
class Side:
    """`run()` does the timed work and returns what it computed. Times are divided by `work`."""

    run: Callable[[], PyTree]
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    temporary_bytes: int | None = None
    work: float = 1
    check: Check | None = None  # How to compare it with the first side; None for not at all.
    hlo: Callable[[], str] | None = None  # The optimised program, if it is JAX's.


@dataclasses.dataclass
class Case:
    """A name like "typical/roll" is one of several ways to write "typical". The fastest counts.

    `targets` maps `(ours, other)` to how many times faster ours must be, or to None.
    `limits` maps a description to a measured value and the most that it may be.
    """

    sides: dict[str, Side]
    targets: Targets
    limits: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)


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


def jitted(
    fn: Callable[..., Any],
    *args: Any,
    check: Check | None = equal,
    work: float = 1,
    loops: bool = True,
) -> Side:
    """A side that runs `fn`. If it `loops`, its first result must be made anew at every step."""
    jax.clear_caches()  # Or later sides would reuse what the first one traced.
    started = time.perf_counter()
    program = jax.jit(fn).lower(*args).compile()
    seconds, memory = time.perf_counter() - started, program.memory_analysis()
    if loops:
        _require_carried(program.as_text(), jax.tree.leaves(program.out_info)[0])
    temporary = memory.temp_size_in_bytes
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + temporary
    return Side(lambda: program(*args), seconds, peak, temporary, work, check, program.as_text)


def _timed(side: Side) -> float:
    started = time.perf_counter()
    jax.block_until_ready(side.run())
    return (time.perf_counter() - started) / side.work


def measure(case: Case, rounds: int) -> dict[str, Any]:
    expected = None
    for name, side in case.sides.items():
        result = jax.block_until_ready(side.run())  # Also the warm-up.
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

    def fastest(prefix: str) -> str:
        ways = [name for name in times if prefix in (name, name.partition("/")[0])]
        return min(ways, key=lambda name: np.median(times[name]))

    ratios = []
    for (ours, other), target in case.targets.items():
        ours, other = fastest(ours), fastest(other)
        low, median, high = np.percentile(np.divide(times[other], times[ours]), [25, 50, 75])
        row = {"ours": ours, "other": other, "ratio": median, "quartiles": [low, high]}
        for field in ("compile_seconds", "peak_bytes"):
            pair = [getattr(case.sides[name], field) for name in (ours, other)]
            row[field] = pair if all(pair) else None
        ratios.append(row | {"target": target})
        if other.startswith("typical") and ours != "one copy":
            own, typical = row["compile_seconds"]
            case.limits[f"compile time, {ours} over typical"] = own / typical, 1.5
    seconds = {name: float(np.median(values)) for name, values in times.items()}
    return {"ratios": ratios, "limits": case.limits, "seconds": seconds}
