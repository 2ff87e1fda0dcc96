"""A check under `jit` raises when it should, and otherwise leaves the program as JAX has it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxframes as jf
from jaxframes.base.checks import guarded
from tests.envs import KEY, Clock, Slope, fails_when_run, roll, same

pytestmark = pytest.mark.every_jax
GOOD, BAD = jnp.arange(4.0), jnp.array([0, 1, -2, 3.0])


def root(x):
    return guarded(jnp.sqrt(abs(x) + 1), (x < 0).any(), "x is negative")


def over_devices(x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    return jax.shard_map(root, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))(x)


WAYS = {
    "jit": root,
    "vmap": jax.vmap(root),
    "two vmaps": lambda x: jax.vmap(jax.vmap(root))(x.reshape(2, 2)).ravel(),
    "scan": lambda x: jax.lax.map(root, x),
    "grad": lambda x: jax.grad(lambda x: (root(x) ** 3).sum())(x) / 1.5,
    "checkify": lambda x: checkify.checkify(root, checkify.float_checks)(x)[1],
    "shard_map": over_devices,
}


@pytest.mark.parametrize("way", WAYS)
def test_it_raises_only_for_a_bad_value(way):
    run = jax.jit(WAYS[way])
    same(run(GOOD + 1), np.sqrt(GOOD + 2), 1e-6)
    with fails_when_run("x is negative"):
        jax.block_until_ready(jax.block_until_ready(run(BAD)))
    same(run(GOOD + 1), np.sqrt(GOOD + 2), 1e-6)


def with_priorities(priority):
    replay = jf.Replay(Clock(), 8, priority_exponent=1.0)
    return replay.set_priorities(replay.init(Clock().init(KEY)[1]), jnp.zeros(1, int), priority)


@pytest.mark.parametrize(
    ("fn", "given"),
    [
        (lambda key: jf.evaluate(Clock(2), None, key, 2), KEY),
        (lambda n: jf.Delay(n, capacity=2).init(1.0), 1),
        (lambda weights: Slope().pipe(jf.Levels(seeds=2, weights=weights)).init(KEY), GOOD[1:3]),
        (lambda key: roll(Slope().pipe(jf.Levels(seeds=2, advance=lambda *_: 0)), 2, key), KEY),
        (with_priorities, jnp.ones(1)),
    ],
)
def test_no_check_is_an_effect(fn, given):
    jaxpr = jax.make_jaxpr(fn)(given)
    assert "guard" in str(jaxpr) and not jaxpr.effects
