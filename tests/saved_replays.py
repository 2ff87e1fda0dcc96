"""Buffers of release 8c302ca in every condition, and all that it could draw from each.

The files in saved/8c302ca/ were written by running `python -m tests.saved_replays` on that release.
It writes only the missing ones. Never rewrite one that exists.
"""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

import jaxframes as jf
from tests import saved_states
from tests.envs import KEY, Dice

FOLDER = saved_states.FOLDER / "8c302ca"
# The reset's mode, the share of idle steps, how many steps are added, and the options.
KINDS = {
    "default": ("same_step", 0, 47, {}),
    "lost_finals": ("same_step", 0, 47, {"keep_terminal": True, "min_episode_length": 7}),
    "idle": ("same_step", 0.2, 53, {"n_step": 2, "priority_exponent": 1, "min_episode_length": 2}),
    "next_step": ("next_step", 0, 41, {"n_step": 3}),
    "young": ("same_step", 0, 7, {"keep_terminal": True, "min_episode_length": 1}),
    "by_hand": (None, 0.1, 33, {"action_masks": True, "min_episode_length": 1}),
}


def with_masks(timestep, state, action):
    return timestep._replace(action_mask=timestep.observation > 0.5)


def built(name):
    """The env, the replay, and a function that adds some steps to a state, timestep and buffer."""
    mode, idle, _, options = KINDS[name]
    first = jf.AutoReset(mode=mode) if mode else jf.Rewrite(with_masks)
    env = Dice((2,), 0.2, 0.15).pipe(first, jf.FrameStack(3)).vectorize(2)
    replay = jf.Replay(env, 40, discount=0.5, extras=0, **options)

    def step(carry, t):
        state, timestep, buffer = carry
        key, other = jax.random.split(jax.random.fold_in(KEY, t))
        action, goes = jax.random.uniform(key, (2, 2)), jax.random.uniform(other, (2,)) >= idle
        state, timestep = jf.step_where(env, key, state, timestep, action, goes)
        if mode is None:
            state, timestep = jf.reset_where(env, other, state, timestep, timestep.done & goes)
        buffer = replay.add(buffer, action, timestep, extras=2 * t + jnp.arange(2))
        return (state, timestep, buffer), None

    return env, replay, lambda carry, times: jax.lax.scan(step, carry, times)[0]


def started(env, replay):
    state, timestep = env.init(KEY)
    return state, timestep, replay.init(timestep)


def all_draws(replay, buffer):
    """Each field of each transition that can be drawn, in the order of their extras."""
    batch = jax.device_get(replay.sample(buffer, KEY, 4000))._asdict()
    rows = np.unique(batch["extras"], return_index=True)[1]
    return {name: x[rows] for name, x in batch.items() if x is not None}


def _forms(name):
    env, replay, run = built(name)
    count = KINDS[name][2]
    state, timestep, buffer = run(started(env, replay), jnp.arange(count))
    if replay.priority_exponent:
        batch = replay.sample(buffer, KEY, 99)
        buffer = replay.set_priorities(buffer, batch.index, batch.extras % 3)
    carry = state, timestep, buffer
    return {
        "checkpoint": serialization.msgpack_serialize(jf.to_checkpoint(env, carry)),
        "flax": serialization.to_bytes(carry),
        "pickle": pickle.dumps(carry),
        "draws": all_draws(replay, buffer),
        "later draws": all_draws(replay, run(carry, count + jnp.arange(4))[2]),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in KINDS:
        if not (file := FOLDER / f"replay_{name}.msgpack").exists():
            file.write_bytes(serialization.msgpack_serialize(_forms(name)))
