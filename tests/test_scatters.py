"""Each scatter promises unique indices, truly. A GPU's deterministic mode sorts for any other."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Dice


def lazy_resets():
    layers = jf.OnAction(jf.Delay(40)), jf.AutoReset(strategy="lazy"), jf.FrameStack(20)
    return jf.rollout(Dice().pipe(*layers).vectorize(37), None, KEY, 8, compact=True)


def replay():
    env = Dice(terminate=0.4).pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(3)
    buffer = jf.Replay(env, 3 * 11, extras=0.0, priority_exponent=1.0, min_episode_length=2)
    start = env.init(KEY)
    carry, steps = jf.rollout(env, None, KEY, 27, start=start)
    state = buffer.extend(buffer.init(start[1]), steps, carry.timestep, extras=steps.reward)
    action = steps.action[0]
    state = buffer.add(state, action, env.step(KEY, carry.state, action)[1], extras=jnp.ones(3))
    index = buffer.sample(state, KEY, 40).index.at[:3].set(-1)  # Some repeat, and some are gone.
    state = buffer.set_priorities(state, index, jnp.arange(40.0))
    return buffer.set_extras(state, index, jnp.ones((40, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("program", [lazy_resets, replay])
def test_every_scatter_keeps_its_promise(program, monkeypatch):
    with mock.patch("jax.pure_callback", return_value=False):  # A check's needs a real GPU.
        text = jax.jit(program).trace().lower(lowering_platforms=("cuda",)).as_text()
    assert "unique_indices = true" in text and "unique_indices = false" not in text

    bind, repeats = jax.lax.scatter_p.bind, []

    def watched(operand, indices, updates, **params):
        batch_axes = params["dimension_numbers"].scatter_indices_batching_dims

        def count(indices):
            rows = np.indices(indices.shape[:-1])[list(batch_axes)]
            places = np.concatenate([np.moveaxis(rows, 0, -1), indices], -1)
            places = places.reshape(-1, places.shape[-1])
            repeats.append(len(places) - len(np.unique(places, axis=0)))
            return np.int32(0)

        # Not an effect, which a lazy start would refuse. So its result must be used.
        zero = jax.pure_callback(count, np.int32(0), indices, vmap_method="sequential")
        return bind(operand, indices + zero.astype(indices.dtype), updates, **params)

    jax.clear_caches()
    monkeypatch.setattr(jax.lax.scatter_p, "bind", watched)
    jax.block_until_ready(jax.jit(lambda: program())())
    jax.clear_caches()
    assert len(repeats) > 10 and not any(repeats)
