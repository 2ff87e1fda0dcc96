"""A script that is run again does not compile its training step again."""

import os
import subprocess
import sys

import jax
import pytest

SCRIPT = """
import jax, jax.numpy as jnp, jaxframes as jf
from tests.envs import Clock

env = Clock(5).pipe(jf.FrameSkip(2), jf.AutoReset(), jf.FrameStack(2)).vectorize(2)
replay = jf.Replay(env, 64, **{options})

def train(key, weight):
    state, timestep = env.init(key)
    buffer = replay.add(replay.init(timestep), jnp.zeros(2), env.step(key, state, jnp.zeros(2))[1])
    batch = replay.sample(buffer, key, 4)
    if replay.priority_exponent:
        buffer = replay.set_priorities(buffer, batch.index, batch.reward)
    return buffer, weight - jax.grad(lambda w: (w * batch.next_observation).sum())(weight)

with jax.log_compiles():
    jax.jit(train)(jax.random.key(0), 1.0)
"""


@pytest.mark.every_jax
def test_a_second_process_finds_a_training_step_with_replay(tmp_path):
    # These options warn through a callback, which older versions never cache.
    options = {"priority_exponent": 0.5}
    script = SCRIPT.format(options=options if jax.__version_info__ >= (0, 12) else {})
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for hits in (False, True):
        run = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stderr
        assert ("cache hit for 'jit_train'" in run.stderr) == hits
