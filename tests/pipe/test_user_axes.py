"""Running statistics that also pool over the user's own axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxframes as jf
from tests.envs import KEY, Clock, same, standing
from tests.random_pipes import ByPeak

LENGTHS = np.arange(1, 25).reshape(4, 2, 3)
PIPE = Clock().pipe(jf.AutoReset(), jf.Normalize(), ByPeak(), jf.NormalizeReward(0.9))


def learnt(lengths, axis_name=None):
    env = PIPE.vectorize(len(lengths), params={"length": lengths}, axis_name=axis_name)
    carry, steps = jf.rollout(env, standing, KEY, 12)
    first, peak, last = jf.get_statistics(carry)
    return (first[:3], peak, last[:3]), steps.observation[-1]


def by_pmap(replica):
    return jax.pmap(replica, axis_name="device")


def by_shard_map(replica):
    mesh, spec = Mesh(jax.devices(), "device"), PartitionSpec("device")
    return jax.jit(jax.shard_map(jax.vmap(replica), mesh=mesh, in_specs=spec, out_specs=spec))


def by_vmap(replica):
    return jax.jit(jax.vmap(replica, axis_name="device"))


@pytest.mark.parametrize(
    "over_devices",
    [by_pmap, *(pytest.param(x, marks=pytest.mark.every_jax) for x in (by_shard_map, by_vmap))],
)
def test_all_replicas_hold_the_statistics_of_one_large_batch(over_devices):
    replica = jax.vmap(lambda lengths: learnt(lengths, ("batch", "device")), axis_name="batch")
    ours, shown = jax.device_get(over_devices(replica)(jnp.asarray(LENGTHS)))
    whole, expected = jax.jit(learnt)(LENGTHS.ravel())
    for actual, one in zip(jax.tree.leaves(ours), jax.tree.leaves(whole), strict=True):
        same(actual, np.broadcast_to(actual[0, 0], (4, 2)))
        same(actual[0, 0], one, 1e-5)
    same(shown.ravel(), expected, 1e-5)


@pytest.mark.every_jax
def test_an_axis_that_is_not_named_stays_apart():
    seeds = jax.vmap(jax.vmap(lambda x: learnt(x, "batch")[0], axis_name="batch"))
    ours, apart = jax.jit(seeds)(LENGTHS), jax.jit(learnt)(LENGTHS[1].ravel())[0]
    same(jax.tree.map(lambda x: x[1, 0], ours), apart, 1e-5)


def test_what_pools_nothing_runs_outside_the_axis():
    env = Clock(3).pipe(jf.AutoReset(), jf.Normalize(keep_raw=True)).vectorize(2, axis_name="batch")
    with pytest.raises(ValueError, match="axis_name='batch' is not bound"):
        env.init(KEY)
    states = jax.vmap(lambda key: env.init(key)[0], axis_name="batch")(jax.random.split(KEY))
    state = jax.tree.map(lambda x: x[0], states)
    same(jf.from_checkpoint(env, jf.to_checkpoint(env, state)), state)
    scores = jf.evaluate(env, None, KEY, 1, statistics=jf.get_statistics(state))
    assert scores.episode_length == 3 and jf.Replay(env, 20).capacity == 20
