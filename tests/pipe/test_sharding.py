import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxframes as jf
from tests.envs import KEY, Dice, roll, same

TRAFFIC = r"\b(all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def batch(sharding, strategy="lazy", pooled=True):
    statistics = [jf.Normalize(), jf.NormalizeReward(0.9)] if pooled else []
    env = Dice((3,)).pipe(
        jf.FrameSkip(2), jf.AutoReset(strategy=strategy), *statistics, jf.FrameStack(2)
    )
    params = {"terminate": np.linspace(0, 1, 8, dtype=np.float32), "truncate": 0.1}
    return env.vectorize(8, params=params, sharding=sharding)


def four_devices():
    return Mesh(np.array(jax.devices("cpu")), ("envs",))


@pytest.mark.slow
def test_four_devices_give_the_one_device_results():
    expected = roll(batch(None), 6)
    explicit = jax.make_mesh((2, 2), ("envs", "model"), devices=jax.devices("cpu"))
    for sharding, shard in [
        (four_devices(), 2),
        (NamedSharding(explicit, PartitionSpec("envs")), 4),
    ]:
        carry, _ = result = roll(batch(sharding), 6)
        same(result, expected, 1e-5)
        assert carry.state.env.addressable_shards[0].data.shape == (shard, 3)


@pytest.mark.slow
def test_actions_may_be_placed_on_the_users_own_mesh():
    mesh = jax.make_mesh((4,), ("envs",), devices=jax.devices("cpu"))
    sharding, plain = NamedSharding(mesh, PartitionSpec("envs")), batch(None, "masked", False)
    env, action = batch(sharding, "masked", False), jnp.ones((8, 2))
    expected = plain.step(KEY, plain.init(KEY)[0], action)
    same(env.step(KEY, env.init(KEY)[0], jax.device_put(action, sharding)), expected, 1e-6)
    with jax.set_mesh(mesh):
        result = jax.jit(lambda key: jf.rollout(env, None, key, 2))(jax.random.key(0))
    same(result, roll(plain, 2), 1e-6)


@pytest.mark.parametrize(
    ("strategy", "pooled", "expected"),
    [("masked", False, set()), ("lazy", False, set()), ("lazy", True, {"all-reduce"})],
)
@pytest.mark.every_jax
def test_only_the_statistics_cross_devices(strategy, pooled, expected):
    env = batch(four_devices(), strategy, pooled)
    program = jax.jit(env.step).lower(KEY, env.init(KEY)[0], jnp.zeros((8, 2))).compile().as_text()
    assert set(re.findall(TRAFFIC, program)) == expected


def test_a_batch_that_the_mesh_does_not_divide():
    with pytest.raises(ValueError, match=r"num_envs=6 .* 4 devices.* such as 8"):
        Dice().vectorize(6, sharding=four_devices())


WORKER = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from jax.experimental.multihost_utils import process_allgather
from tests.pipe.test_sharding import batch, four_devices, roll
steps = roll(batch(four_devices()), 6)[1]
np.save(sys.argv[3], process_allgather(steps.observation, tiled=True))
"""


@pytest.mark.integration
def test_two_processes_give_the_one_device_results(tmp_path, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    files = [tmp_path / f"{i}.npy" for i in range(2)]
    commands = [[sys.executable, "-c", WORKER, address, str(i), files[i]] for i in range(2)]
    workers = [subprocess.Popen(command, cwd=pytestconfig.rootpath) for command in commands]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for file in files:
        same(np.load(file), roll(batch(None), 6)[1].observation, 1e-5)
