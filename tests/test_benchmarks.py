"""The harness refuses a comparison that would mislead."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks import hlo
from benchmarks.harness import Case, Side, jitted, measure, medians
from benchmarks.profile import profile

X = jnp.arange(300_000.0).reshape(3, -1)


def carried(x, factor=1.0):
    return jax.lax.scan(lambda x, _: (jnp.sin(x) + factor, x[0, 0]), x, length=8)


def test_sides_that_disagree_are_refused():
    sides = {"ours": jitted(carried, X), "other": jitted(lambda x: carried(x, 2.0), X)}
    with pytest.raises(AssertionError, match="other computes something else"):
        measure(Case(sides, {}), rounds=1)


def test_a_loop_that_makes_only_the_element_it_reads_is_refused():
    def probed(x):
        _, probes = jax.lax.scan(lambda _, t: (None, (t * jnp.ones(x.shape))[0, 0]), None, x[0, :8])
        return jnp.sin(x), probes

    with pytest.raises(AssertionError, match="XLA dropped work"):
        jitted(probed, X)


def test_the_fastest_way_of_a_baseline_counts(monkeypatch):
    monkeypatch.setattr("benchmarks.harness._timed", lambda side: side.work)
    seconds = {"ours": 2, "peer/slow": 12, "peer/fast": 3}
    sides = {name: Side(lambda: X, work=time) for name, time in seconds.items()}
    (row,) = measure(Case(sides, {("ours", "peer"): 1}), rounds=1)["ratios"]
    assert (row["other"], row["ratio"]) == ("peer/fast", 1.5)


def test_several_runs_give_the_median_of_each_figure_and_the_range(monkeypatch):
    monkeypatch.setattr("benchmarks.harness._timed", lambda side: side.work)

    def run(seconds, wait):
        sides = {"ours": Side(lambda: X, wait), "peer": Side(lambda: X, 2, work=seconds)}
        return measure(Case(sides, {("ours", "peer"): 1}, waits={("ours", "peer"): 1.5}), rounds=1)

    result = medians([run(9, 3), run(1, 20), run(2, 4)])
    (row,) = result["ratios"]
    assert (row["ratio"], row["spread"], row["compile_seconds"]) == (2, [1, 9], [4, 2])
    assert result["limits"] == {"wait, ours over peer": (2, 1.5)}


def test_a_profile_names_the_operations_that_ran():
    seconds = profile(jitted(jnp.sin, X, probed=False))
    assert any("f32[3,100000]" in kind and time > 0 for kind, time in seconds.items())


PROGRAM = """
%fused (a: f32[8]) -> f32[8] {
  %a = f32[8]{0} parameter(0)
  ROOT %g = f32[8]{0} gather(%a, %a)
}

%below_three (s: s32[]) -> pred[] {
  %s = s32[] parameter(0)
  %n = s32[] constant(3)
  ROOT %lt = pred[] compare(%s, %n), direction=LT
}

%inner (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  ROOT %f = f32[8]{0} fusion(%x), calls=%fused, backend_config={"estimated_cycles":"3000"}
}

%outer (y: f32[8]) -> f32[8] {
  %y = f32[8]{0} parameter(0)
  %c = u8[819000]{0} copy(%y)
  %put = f32[8]{0} scatter(%y, %y, %y)
  ROOT %w = f32[8]{0} while(%y), condition=%below_three, body=%inner
}

ENTRY %main (z: f32[8]) -> f32[8] {
  %z = f32[8]{0} parameter(0)
  ROOT %loop = f32[8]{0} while(%z), condition=%below_three, body=%outer
}
"""


def test_an_estimate_multiplies_by_trips_and_counts_what_has_no_price():
    program = hlo.Program(PROGRAM, hlo.TPU_V5E)
    one_pass = hlo.Cost(microseconds=3 * 2 + 2, kernels=5, scatters=1, gathers=3, unpriced=1)
    assert program.main_loop() == ("outer", 3)
    assert program.cost("outer") == one_pass
    assert program.cost(program.entry) == tuple(3 * x for x in one_pass)


def test_large_copies_and_transposes_are_counted_also_inside_fusions():
    program = hlo.Program(PROGRAM.replace("gather", "transpose"), hlo.TPU_V5E)
    assert [program.num_rearranged("outer", size) for size in (8, 9, 819001)] == [4, 1, 0]
