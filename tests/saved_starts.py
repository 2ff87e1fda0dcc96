"""The states that release 8c302ca added, stored in every way, and what follows from each.

The files in saved/8c302ca/ were written by running `python -m tests.saved_starts` on that release.
It writes only the missing ones. Never rewrite one that exists.
"""

import pickle
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import jaxframes as jf
from tests import saved_states
from tests.envs import KEY, Dice, DrawnSlope, Slope, Team, windy
from tests.transforms.test_opponent import Race

FOLDER = saved_states.FOLDER / "8c302ca"


class Bonus(jf.Lasting, jf.Transform):
    """Adds the number of each episode to its rewards."""

    def __init__(self, kind="count", stride=1):
        self.kind, self._stride = kind, stride

    def init(self, env, key):
        return self.restart(env, key, jnp.int32(0))

    def restart(self, env, key, count):
        inner, timestep = env.init(key)
        return (inner, count + self._stride), timestep

    def step(self, env, key, state, action):
        inner, timestep = env.step(key, state[0], action)
        return (inner, state[1]), timestep._replace(reward=timestep.reward + state[1])


def next_level(key, level, timestep):
    return (level + 1) % 3


def positions(x):
    return x[::2]


def table(env):
    return env.params | {"slope": np.array([1.0, 2.0, 3.0], np.float32)}


def going_on(env, carry, seed=1):
    """Without the fields that the default record has gained since the results were saved."""
    carry, steps = jf.rollout(env, None, jax.random.key(seed), 7, start=carry)
    return carry, steps._replace(action_mask=None, raw_observation=None)


def running(env, *transforms):
    """A carry in mid-episode, with a count and a float that 32 bits cannot hold."""
    env = env.pipe(*transforms).vectorize(3)
    value = {"carry": going_on(env, None, 0)[0], "steps": 2**33 + 1, "best": 21.3, "epoch": 4}
    return env, value, lambda x: (going_on(env, x["carry"])[1], x["steps"] - 2**33, x["best"])


def levels():
    env = DrawnSlope(windy)
    return running(env, jf.Levels(table(env), advance=next_level), jf.AutoReset())


def trials():
    drawn = jf.Levels(table(Slope()), weights=[1, 2, 3])
    above = jf.AutoReset(mode="next_step"), jf.FrameStack(3)
    env, value, use = running(Slope(), jf.Trial(3), drawn, *above)

    def with_released_entries(value):
        steps, *rest = use(value)
        return steps._replace(info={x: steps.info[x] for x in ("episode_done", "level")}), *rest

    return env, value, with_released_entries


def lasting():
    return running(Slope(3), Bonus("sum", 2), jf.TimeLimit(3), jf.AutoReset(stagger=True))


def chunks():
    return running(
        Dice((2,)), jf.BlendChunks(3), jf.ActionChunk(2), jf.AutoReset(), jf.LastFinite()
    )


def opponent():
    return running(Race(goal=14), jf.Opponent(None), jf.AutoReset(), jf.FrameStack(2))


def delays():
    return running(
        Dice((2,), 0.05, 0.05),
        jf.OnAction(jf.Delay(2, padding="zeros")),
        jf.Delay((0, 3)),
        jf.FrameSkip(2),
        jf.AutoReset(),
        jf.OnAction(jf.Delay(3)),
        jf.Delay(1, capacity=2, padding=-1.0),
        jf.FrameStack(3, stride=2, padding=0, newest_first=True),
    )


def grouped_windows():
    team = Team(["a_0", "a_1", "b_0"], length=5)
    windows = jf.OnAction(jf.Delay(1)), jf.Delay(1), jf.FrameStack(3, axis=-1)
    return running(team, jf.GroupAgents(), jf.AutoReset(), *windows)


def readme():
    return running(
        jf.from_gymnax("CartPole-v1"), jf.Map(positions), jf.AutoReset(), jf.FrameStack(2)
    )


def filled_replay():
    live = Dice((2,), 0.2, 0.2).pipe(jf.AutoReset())
    episodes = jf.rollout(live, None, KEY, 30)[1].episodes()
    env = jf.from_episodes(episodes).pipe(jf.FrameStack(2))
    replay = jf.Replay(env, 40, n_step=2, keep_terminal=True, min_episode_length=1)

    def use(buffer):
        draws = replay.sample(buffer, KEY, 20, future="uniform")
        return draws, replay.sample_sequences(buffer, KEY, 4, 3)

    return env, replay.fill(env), use


def exports():
    """The states of two exports, each of which adds its own reset."""
    scaling = jf.freeze(jf.Normalize(), (np.ones(4, np.float32), np.full(4, 4, np.float32)))
    env = jf.from_gymnax("CartPole-v1").pipe(
        jf.EpisodeStats(), scaling, jf.Noise(0.0), jf.Smooth(0.5), jf.FrameStack(2)
    )
    env, action = env.vectorize(2), jnp.ones(2, int)
    export, vector = jf.to_gymnax(env), jf.to_gymnasium(env)
    vector.reset(seed=0)
    vector.step(action)

    def use(states):
        vector.state = states[1]
        return export.step(KEY, states[0], action)[0], vector.step(action)[0]

    return env, (export.step(KEY, export.reset(KEY)[1], action)[1], vector.state), use


# Each gives the env, what a user would store, and a function of that which goes on from it.
KINDS = {
    kind.__name__: kind
    for kind in (
        levels,
        trials,
        lasting,
        chunks,
        opponent,
        delays,
        grouped_windows,
        readme,
        filled_replay,
        exports,
    )
}
PICKLED_ENVS = ["trials", "lasting", "chunks", "opponent", "delays", "grouped_windows"]


def results(use, value):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(use(value))]


def orbax_files(tree):
    """The folder that orbax writes, as the bytes of each file."""
    with tempfile.TemporaryDirectory() as parent, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder := Path(parent, "saved"), tree)
        checkpointer.wait_until_finished()
        for marker in folder.glob("commit_success.txt"):  # It holds the folder's path.
            marker.write_text("")
        files = filter(Path.is_file, folder.rglob("*"))
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _forms(name):
    env, value, use = KINDS[name]()
    checkpoint = jf.to_checkpoint(env, value)
    return {
        "checkpoint": serialization.msgpack_serialize(checkpoint),
        "flax": serialization.to_bytes(value),
        "orbax": orbax_files(value),
        "orbax checkpoint": orbax_files(checkpoint),
        "pickle": pickle.dumps(value),
        "results": results(use, value),
    } | ({"pickled env": pickle.dumps(env)} if name in PICKLED_ENVS else {})


if __name__ == "__main__":
    from tests import saved_starts  # Or pickles would name this module __main__.

    FOLDER.mkdir(exist_ok=True)
    for name in KINDS:
        if not (file := FOLDER / f"{name}.msgpack").exists():
            file.write_bytes(serialization.msgpack_serialize(saved_starts._forms(name)))
