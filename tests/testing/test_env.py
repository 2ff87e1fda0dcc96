"""check_env, on envs broken on purpose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import Clock, Dice


def broken(on_init=None, on_step=None):
    class Broken(Clock):
        def init(self, key):
            result = super().init(key)
            return on_init(*result) if on_init else result

        def step(self, key, state, action):
            result = super().step(key, state, action)
            return on_step(*result) if on_step else result

    return Broken(3, lambda t: {"x": t.astype(jnp.float32)})


def seeing(fn):
    def change(state, step):
        x = {"x": fn(step.observation["x"])}
        return state, step._replace(observation=x, final_observation=x)

    return change


def setting(**fields):
    return lambda state, step: (state, step._replace(**jax.tree.map(jnp.asarray, fields)))


@jax.custom_batching.custom_vmap
def differs_in_a_batch(x):
    return x


differs_in_a_batch.def_vmap(lambda size, batched, x: (x + 1, True))


class Mutating(Clock):
    def init(self, key):
        t, step = super().init(key)
        return {"t": t}, step

    def step(self, key, state, action):
        state["t"], step = super().step(key, state["t"], action)
        return state, step


class DiffersInABatch(Dice):
    def step(self, key, state, action):
        state, step = super().step(key, state, action)
        return state, step._replace(reward=differs_in_a_batch(step.reward))


class OutOfBounds(Clock):
    def __init__(self):
        super().__init__()
        self.observation_spec = jf.Box(0, 2, ())


FAULTS = {
    r"state is int32\[\] from init, but float32": lambda: broken(
        on_step=lambda t, s: (t.astype(float), s)
    ),
    r"timestep.info\['action'\] is missing from init": lambda: broken(on_init=setting(info={})),
    r"observation\['x'\] is float32\[1\] .* in its spec": lambda: broken(
        *[seeing(jnp.atleast_1d)] * 2
    ),
    r"timestep.reward is not floating": lambda: broken(setting(reward=0), setting(reward=0)),
    r"timestep.truncated is int32": lambda: broken(setting(truncated=0), setting(truncated=0)),
    r"timestep.action_mask is not a bool mask": lambda: broken(*[setting(action_mask=1.0)] * 2),
    r"must return \(state, TimeStep\)": lambda: broken(on_step=lambda t, s: (s, t)),
    r"step cannot run under jit": lambda: broken(on_step=lambda t, s: (t if t > 1 else 0, s)),
    r"depend on Python state": lambda: broken(on_step=seeing(lambda x: x + np.random.rand())),
    r"calls back to the host": lambda: broken(
        on_step=lambda t, s: jax.debug.callback(id, t) or (t, s)
    ),
    r"step overwrites state\['t'\]": Mutating,
    r"timestep.first is false from init": lambda: broken(on_init=setting(first=False)),
    r"timestep.reward is 1.0 from init": lambda: broken(on_init=setting(reward=1.0)),
    r"timestep.first at step 3 is True": lambda: broken(
        on_step=lambda t, s: (t, s._replace(first=s.done))
    ),
    r"final_observation\['x'\] at step 1 differs": lambda: broken(
        on_step=setting(final_observation={"x": 9.0})
    ),
    r"observation\['x'\] at step 1 is nan": lambda: broken(on_step=seeing(lambda x: x * np.nan)),
    r"timestep.observation at step 3 is 3.0, outside": OutOfBounds,
    r"timestep.reward at step 1 .* under vmap": DiffersInABatch,
    r"info\['opening'\] is missing": lambda: broken(setting(info={"action": 0.0})).pipe(
        jf.FrameSkip(2)
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_fault_is_named(message):
    with pytest.raises(AssertionError, match=message):
        jf.testing.check_env(FAULTS[message](), num_steps=4)


def test_a_sound_env_passes():
    assert jf.testing.check_env(broken()) is None
