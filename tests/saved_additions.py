"""Each kind of state that release 968c2b1 added, stored in every way, and what follows from it.

The files in saved/968c2b1/ were written by running `python -m tests.saved_additions` on that
release. It writes only the missing ones. Never rewrite one that exists.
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
from tests.envs import KEY, Dice, Team
from tests.saved_states import RESET, clock
from tests.test_own_transforms import Motion, ToUnitRange

FOLDER = saved_states.FOLDER / "968c2b1"


def shove(key, x):
    return x + jax.random.uniform(key, x.shape)


def lives(timestep):
    return -(timestep.observation.astype(int) // 2)


def details(timestep, t, action):
    info = {"agent_done": {"a": timestep.done}}
    frame = (37 * t + jnp.arange(6).reshape(2, 3)).astype(jnp.uint8)
    return timestep._replace(observation=frame, action_mask=jnp.arange(3) != t % 3, info=info)


def stepped(env):
    state, timesteps = saved_states.run(env, env.init(KEY)[0], range(1, 3))
    return env, (state, timesteps[-1]), lambda env, x: saved_states.run(env, x[0], range(3, 7))[1]


def flaws():
    delay = jf.Delay((0, 2), [0.5, -0.5], capacity=3, resample="step")
    return stepped(
        Dice((2,))
        .pipe(
            jf.SimOnly(jf.Perturb(shove, every=(1, 3))),
            jf.OnAction(jf.SimOnly(delay)),
            jf.TimeLimit(9),
            jf.AutoReset(stagger=True),
            jf.Noise(0.1, resample="episode"),
            jf.Hold(2),
        )
        .vectorize(2)
    )


def own():
    reset = jf.AutoReset(mode="next_step")
    return stepped(clock(reset, jf.EpisodicLife(lives), ToUnitRange(), Motion(1, padding=-1)))


def raw_groups():
    scaling = jf.Normalize(keep_raw=True), jf.NormalizeReward(0.5, keep_raw=True)
    return stepped(Team(["a_0", "a_1"]).pipe(jf.GroupAgents(), RESET, *scaling).vectorize(2))


def filled(env, **options):
    replay = jf.Replay(env, 16, min_episode_length=2, **options)
    state, start = env.init(KEY)
    buffer, extras = replay.init(start), options.get("extras") and {"t": jnp.arange(2)}
    state, timesteps = saved_states.run(env, state, range(11))
    for timestep in timesteps:
        buffer = replay.add(buffer, jnp.zeros(2), timestep, extras=extras)
    return replay, state, buffer


def replay_with_options():
    reset = jf.AutoReset(final_mask=True)
    env = clock(
        jf.Rewrite(details), jf.TimeLimit(3), reset, jf.FrameStack(2), jf.MoveAxis(), jf.Scale(0.5)
    )
    options = {"action_masks": True, "agent_done": True, "priority_exponent": 0.5}
    replay, _, buffer = filled(env, extras={"t": 0}, keep_terminal=True, **options)

    def use(replay, value):
        buffer, batch, sequences = value
        buffer = replay.set_priorities(buffer, batch.index, jnp.arange(1.0, 5.0))
        return replay.sample(buffer, KEY, 9), batch, sequences

    batches = replay.sample(buffer, KEY, 4), replay.sample_sequences(buffer, KEY, 2, 3)
    return env, (buffer, *batches), use, replay


def raw_replay():
    scaling = jf.Normalize(keep_raw=True), jf.NormalizeReward(0.5, keep_raw=True)
    env = clock(RESET, *scaling, jf.FrameStack(2))
    replay, state, buffer = filled(env)

    def use(replay, value):
        return replay.sample(value[1], KEY, 9, statistics=jf.get_statistics(value[0]))

    return env, (state, buffer), use, replay


def controller():
    env = Dice((2,)).pipe(
        jf.OnAction(jf.Delay(1)),
        jf.FrameSkip(2, interpolation="linear", max_pool=2),
        RESET,
        jf.Hold(2),
        jf.FrameStack(2, padding=0),
    )
    robot = jf.Controller(env, lambda key, timestep, _: timestep.observation.sum(0))

    def run(state, times):
        commands = []
        for t in times:
            state, command = robot.step(state, jnp.array([t, -t]) / 9)
            commands.append(command)
        return state, commands

    return env, run(robot.init(jnp.ones(2))[0], range(4))[0], lambda _, x: run(x, range(4, 11))[1]


def logged():
    env = clock(jf.FrameStack(2))
    export = jf.to_gymnax(env)

    def run(state, steps):
        for _ in range(steps):
            observation, state, *rest = export.step(KEY, state, jnp.zeros(2))
        return state, (observation, rest)

    return env, run(export.reset(KEY)[1], 3)[0], lambda _, state: run(state, 2)[1]


def records():
    env = clock(jf.FrameSkip(2, substeps=True), jf.FrameSkip(2, substeps=True), RESET)
    steps = jf.rollout(env, None, KEY, 2, record=["info", "valid", "first", "env_state"])[1]
    value = steps, jf.evaluate(env, None, KEY, 3), np.int64(3_000_000_000), 7
    return env, value, lambda _, x: (jf.flatten_substeps(jf.flatten_substeps(x[0])), x[1:])


# Each gives the env, what a user would store, `use(tool, that)`, and the tool unless it is the env.
KINDS = {
    kind.__name__: kind
    for kind in (
        flaws,
        own,
        raw_groups,
        replay_with_options,
        raw_replay,
        controller,
        logged,
        records,
    )
}
# The release could not pickle an env that holds a function, as every Clock does.
PICKLED_TOOLS = ["raw_groups", "replay_with_options", "raw_replay"]


def stored(name):
    env, value, use, *tool = KINDS[name]()

    def results(tool, value):
        return [np.asarray(leaf) for leaf in jax.tree.leaves(use(tool, value))]

    return env, value, results, tool[0] if tool else env


def for_flax(name, value):
    """Flax takes no trajectory."""
    return {"replay_with_options": lambda: value[:2], "records": lambda: value[1:]}.get(
        name, lambda: value
    )()


def _forms(name):
    env, value, results, tool = stored(name)
    return {
        "pickle": pickle.dumps(value),
        "checkpoint": serialization.msgpack_serialize(jf.to_checkpoint(env, value)),
        "flax": serialization.to_bytes(for_flax(name, value)),
        "results": results(tool, value),
    } | ({"pickled tool": pickle.dumps(tool)} if name in PICKLED_TOOLS else {})


def _names():
    """The classes and functions that each module defines."""
    modules = [module.name for module in pkgutil.walk_packages(jf.__path__, "jaxframes.")]
    return {
        module: [
            name
            for name, item in vars(importlib.import_module(module)).items()
            if callable(item) and getattr(item, "__module__", None) == module and name[0] != "_"
        ]
        for module in modules
    }


if __name__ == "__main__":
    from tests import saved_additions  # Or pickles would name this module __main__.

    FOLDER.mkdir(exist_ok=True)
    for name in KINDS:
        if not (file := FOLDER / f"{name}.msgpack").exists():
            file.write_bytes(serialization.msgpack_serialize(saved_additions._forms(name)))
    if not (file := FOLDER / "names.json").exists():
        file.write_text(json.dumps(_names(), indent=1) + "\n")
