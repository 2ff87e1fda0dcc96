"""The harness refuses a comparison that would mislead."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.harness import Case, Side, jitted, measure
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


def test_a_profile_names_the_operations_that_ran():
    seconds = profile(jitted(jnp.sin, X, probed=False))
    assert any("f32[3,100000]" in kind and time > 0 for kind, time in seconds.items())
