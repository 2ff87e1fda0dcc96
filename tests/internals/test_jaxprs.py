"""The walker and the questions that are built on it, against what JAX itself computes."""

import jax
import jax.numpy as jnp
import pytest

from jaxframes.internals import jaxprs
from jaxframes.internals.cost import work_in
from jaxframes.internals.partial_runs import exit_with, silently, until_exit
from jaxframes.internals.queries import depends_on, inputs_needed, reduced
from tests.envs import same

X = jnp.arange(3.0)


def test_a_walk_that_evaluates_gives_the_functions_result():
    def fn(x, y):
        return [jnp.sin(x) * X + 2, y, 1.5]

    jaxpr = jax.make_jaxpr(fn)(X, 4.0)
    results = jaxprs.walk(jaxpr, [X, jnp.float32(4)], jaxprs.evaluated, lambda x: x)
    same(tuple(results), tuple(fn(X, 4.0)))


def test_dependence_sees_through_a_jit():
    fn = jax.jit(lambda x, y: (x + y, 2 * y)[1])
    assert not depends_on(fn, 1.0, 2.0) and depends_on(lambda y, x: fn(x, y), 2.0, 1.0)


def test_an_input_is_needed_if_a_later_call_shows_it():
    def delay(memory, shown, hidden):
        return (shown, memory[0], hidden), memory[1]

    assert inputs_needed(delay, (0.0, 0.0, 0.0), 1.0, 2.0) == ((True, True, False), True, False)


def test_a_constant_is_worked_out_inside_a_trace():
    found = []
    jax.eval_shape(lambda: found.append(reduced(lambda x: (x, X.sum() + 1)[1], 1.0)))
    assert found == [4] and isinstance(reduced(jnp.sin, 1.0), tuple)


def test_work_counts_each_pass_of_a_loop_and_nothing_that_envs_share():
    def fn(own, shared):
        return jax.lax.scan(lambda x, _: (x + 1, None), own, length=5)[0], shared + 1

    jaxpr, *_ = jaxprs.trace(fn, X, jnp.ones(100))
    assert (work_in(jaxpr), work_in(jaxpr, [True, False])) == (115, 15)


@pytest.mark.every_jax
def test_a_partial_run_does_nothing_beyond_its_part():
    seen = []

    def fn():
        exit_with({"half": X / 2})
        jax.debug.callback(seen.append, X)

    def logged():
        jax.jit(lambda: jax.debug.callback(seen.append, X))()
        return X + 1

    same(until_exit(fn), {"half": [0, 0.5, 1]})
    same(silently(logged, lambda _: None), [1, 2, 3])
    jax.effects_barrier()
    assert seen == []
