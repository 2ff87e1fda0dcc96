"""A pipe for each kind of state, whose checkpoints in saved/ every release must go on from.

`python -m tests.saved_states` writes the missing ones. Never rewrite one that exists.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
from flax import serialization

import jaxframes as jf
from tests.envs import KEY, Clock, Team

FOLDER = Path(__file__).parent / "saved"
RESET = jf.AutoReset()


def clock(*transforms):
    return Clock().pipe(*transforms).vectorize(2, params={"length": [2, 7]})


def heavier(key, params):
    return params.replace(m=jax.random.uniform(key, minval=1.0, maxval=2.0))


PIPES = {
    "stack": lambda: clock(RESET, jf.FrameStack(3)),
    "delay": lambda: clock(RESET, jf.Delay(2), jf.OnAction(jf.Delay(1)), jf.OnReward(jf.Delay(1))),
    "ramps": lambda: clock(jf.FrameSkip(2, interpolation="linear"), RESET, jf.Interpolate(2)),
    "counts": lambda: clock(jf.TimeLimit(5), jf.EpisodeStats(), RESET),
    "resets": lambda: clock(jf.AutoReset(mode="next_step", strategy="cached")),
    "filters": lambda: clock(RESET, jf.Smooth(0.5), jf.OnAction(jf.Sticky(1.0))),
    "statistics": lambda: clock(RESET, jf.Normalize(), jf.NormalizeReward(0.5)),
    "drawn": lambda: jf.from_gymnax("Pendulum-v1", randomize=heavier).pipe(
        jf.TimeLimit(4), RESET, jf.Delay((0, 2))
    ),
    "entries": lambda: clock(
        jf.PreviousAction(), RESET, jf.OnEntry("observation", jf.Scale(2), jf.FrameStack(2))
    ),
    "agents": lambda: Team(["a_0", "a_1"], length=6, deaths={"a_0": 2}).pipe(
        jf.ZeroDeadAgents(), jf.GroupAgents(), RESET, jf.FrameStack(2)
    ),
}


def run(env, state, times):
    """The state, and what the env showed, after the action t at each of these times."""
    shown, batch = [], (env.num_envs,) if env.num_envs else ()
    for t in times:
        action = jax.tree.map(lambda spec, t=t: jnp.full(batch + spec.shape, t), env.action_spec)
        state, timestep = env.step(KEY, state, action)
        shown.append(timestep)
    return state, shown


def filled_replay():
    env = clock(jf.TimeLimit(3), RESET, jf.FrameStack(2))
    replay = jf.Replay(env, 12, min_episode_length=3, keep_terminal=False)
    state, start = env.init(KEY)
    buffer = replay.init(start)
    for timestep in run(env, state, range(8))[1]:
        buffer = replay.add(buffer, timestep.info["action"], timestep)
    return env, replay, buffer


def compact_rollout():
    env = clock(RESET, jf.Normalize(), jf.FrameStack(3))

    def policy(key, timestep, count):
        return jf.PolicyOutput(jnp.full(2, count), extras=count, policy_state=count + 1)

    return env, jf.rollout(env, policy, KEY, 5, policy_state=0.0, compact=True)


def saved_state(name):
    if name == "rollout":
        return jf.to_checkpoint(*compact_rollout())
    if name == "replay":
        env, _, buffer = filled_replay()
        return jf.to_checkpoint(env, buffer)
    env = PIPES[name]()
    return jf.to_checkpoint(env, run(env, env.init(KEY)[0], range(1, 3))[0])


if __name__ == "__main__":
    for name in [*PIPES, "replay", "rollout"]:
        if not (file := FOLDER / f"{name}.msgpack").exists():
            file.write_bytes(serialization.msgpack_serialize(saved_state(name)))
