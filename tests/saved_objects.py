"""What format 1's release pickled or gave to flax as it was, and what it computed from there.

The files in saved/objects/ were written by running `python -m tests.saved_objects` on that release.
It writes only the missing ones. Never rewrite one that exists.
"""

import importlib
import json
import pickle
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

import jaxframes as jf
from tests import saved_states
from tests.envs import KEY, Clock, Dice, Team
from tests.saved_states import RESET, clock

FOLDER = saved_states.FOLDER / "objects"
AGENTS = ["a_0", "b_0", "a_1"]


def colours(t):
    return ((37 * t + jnp.arange(12 * 10 * 3).reshape(12, 10, 3)) % 251).astype(jnp.uint8)


def two_entries(x):
    return {"a": x, "b": 2 * x}


def frozen_after_the_stack():
    env = clock(RESET, jf.Map(two_entries), jf.FrameStack(2, padding=-1), jf.Normalize())
    return jf.freeze(env, jf.get_statistics(jf.rollout(env, None, KEY, 4)[0]))


PIPES = saved_states.PIPES | {
    # What `atari_preprocessing(max_noops=3, size=6)` gave in the release.
    "atari": lambda: Clock(30, colours).pipe(
        jf.NoopReset(3),
        jf.FrameSkip(4, max_pool=2),
        jf.Grayscale(),
        jf.Resize(6),
        jf.FrameStack(4),
        RESET,
    ),
    "random": lambda: (
        Dice((2,))
        .pipe(
            jf.OnAction(jf.Sticky(0.5), jf.Delay((0, 2))),
            jf.FrameSkip((1, 3), substeps=True),
            jf.AutoReset(strategy="lazy"),
            jf.OnReward(jf.Noise(0.1)),
            jf.Noise(0.1),
        )
        .vectorize(2)
    ),
    "groups": lambda: Team(AGENTS, length=4).pipe(
        jf.GroupAgents(),
        RESET,
        jf.OnEntry("a", jf.Noise(0.1), jf.Delay((0, 1)), out="copy"),
        jf.Chain(jf.Smooth(0.5), jf.Normalize()),
        jf.NormalizeReward(0.5),
    ),
}
COMPACT = {
    "compact": lambda: clock(RESET, jf.Delay(1), jf.FrameStack(3, stride=2), jf.Scale(0.5)),
    "compact-frozen": frozen_after_the_stack,
    "compact-groups": lambda: Team(AGENTS).pipe(
        jf.GroupAgents(), RESET, jf.FrameStack(2, axis=-1), jf.Flatten()
    ),
}
# The release could not pickle an env that holds a function, as every Clock does.
PICKLED_ENVS = ["agents", "random", "groups", "compact-groups"]


def stored(name):
    """The env, and the object that a user would store."""
    if name == "replay":
        env, _, buffer = saved_states.filled_replay()
        return env, buffer
    if name in COMPACT:
        env = COMPACT[name]()
        return env, jf.rollout(env, None, KEY, 6, compact=True)
    env = PIPES[name]()
    state, timesteps = saved_states.run(env, env.init(KEY)[0], range(1, 3))
    return env, (state, timesteps[-1])


def used(name, env, value):
    """What going on from a stored object gives, as a list of arrays."""
    if name == "replay":
        result = saved_states.filled_replay()[1].sample(value, KEY, 20)
    elif name in COMPACT:
        result = value[1].observation[:], value[1].batch_major().observation.take([1, 4])
    else:
        result = saved_states.run(env, value[0], range(3, 8))[1]
    if name == "agents":  # The env that was saved flagged a death only in its own step.
        result = [
            x._replace(info=jax.tree.map(lambda flag, x=x: flag & x.done, x.info)) for x in result
        ]
    if name == "delay":  # It paid its first reward twice, and never its last. Each is 1.
        result = [x._replace(reward=x.reward + x.info["opening"] - x.done) for x in result]
    return [np.asarray(leaf) for leaf in jax.tree.leaves(result)]


def _forms(name):
    env, value = stored(name)
    forms = {
        "pickle": pickle.dumps(value),
        "checkpoint": serialization.msgpack_serialize(jf.to_checkpoint(env, value)),
        "results": used(name, env, value),
    }
    if name in PICKLED_ENVS:
        forms["pickled env"] = pickle.dumps(env)
    # Flax takes the carry, but no trajectory.
    return forms | {"flax": serialization.to_bytes(value[0] if name in COMPACT else value)}


def _classes():
    """Each module's classes, by which a pickle names them."""
    names = [module.name for module in pkgutil.walk_packages(jf.__path__, "jaxframes.")]
    return {
        name: [
            key
            for key, item in vars(importlib.import_module(name)).items()
            if isinstance(item, type) and item.__module__ == name and not key.startswith("_")
        ]
        for name in names
    }


NAMES = [*PIPES, *COMPACT, "replay"]

if __name__ == "__main__":
    from tests import saved_objects  # Or pickles would name this module __main__.

    FOLDER.mkdir(exist_ok=True)
    for name in NAMES:
        if not (file := FOLDER / f"{name}.msgpack").exists():
            file.write_bytes(serialization.msgpack_serialize(saved_objects._forms(name)))
    if not (file := FOLDER / "classes.json").exists():
        file.write_text(json.dumps(_classes(), indent=1) + "\n")
