"""Every kind of state as release 2643fc1 stored it, and what follows from each.

The files in saved/2643fc1/ were written by running `python -m tests.saved_format_2` on that
release. It writes only the missing ones. Never rewrite one that exists.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
from flax import serialization

import jaxframes as jf
from tests import saved_additions, saved_objects, saved_replays, saved_starts, saved_states
from tests.envs import KEY, Dice, Slope
from tests.transforms.test_opponent import Race

FOLDER = saved_states.FOLDER / "2643fc1"


def _object(name):
    env, value = saved_objects.stored(name)
    return env, value, functools.partial(saved_objects.used, name, env)


def _addition(name):
    env, value, results, tool = saved_additions.stored(name)
    return env, value, functools.partial(results, tool)


def _replay(name):
    env, replay, run = saved_replays.built(name)
    count = saved_replays.KINDS[name][2]

    def use(carry):
        later = run(carry, count + jnp.arange(4))[2]
        return replay.sample(carry[2], KEY, 50), replay.sample(later, KEY, 50)

    return env, run(saved_replays.started(env, replay), jnp.arange(count)), use


def main_job():
    transforms = jf.FrameSkip(4), jf.AutoReset(), jf.FrameStack(4)
    return saved_starts.running(jf.from_gymnax("CartPole-v1"), *transforms)


def seeded_levels():
    levels = jf.Levels(seeds=5, weights=[1, 2, 3, 4, 5])
    stats = jf.EpisodeStats(sum_info="level")
    return saved_starts.running(Slope(3), levels, stats, jf.AutoReset())


def narrow_floats():
    streams = jf.Cast("bfloat16"), jf.Smooth(0.25), jf.Cast("float32"), jf.FrameStack(17)
    return saved_starts.running(Dice((2,)), jf.AutoReset(), *streams)


def _counting(key, timestep, count):
    return jf.PolicyOutput(jnp.argmax(timestep.action_mask), policy_state=count + 1)


def default_record():
    """Of an env with masks and raw values, which that release's default record lacked."""
    seeing = jf.AutoReset(), jf.Normalize(keep_raw=True)
    env = Race(goal=6).pipe(jf.Opponent(None), *seeing).vectorize(2)
    return env, jf.rollout(env, None, KEY, 5), lambda run: (run[1].observation, run[1].info)


def kuhn_poker():
    """Its opponent then ran in a loop, and kept the player's last view. It needs pgx."""
    return saved_starts.running(jf.from_pgx("kuhn_poker"), jf.Opponent(None), jf.AutoReset())


def opponent_with_memory():
    opponent = jf.Opponent(_counting, player=1, policy_state=0)
    return saved_starts.running(Race(goal=14), jf.Trial(2), opponent, jf.AutoReset())


# Each gives the env, what a user would store, and a function of that which goes on from it.
KINDS = {name: functools.partial(_object, name) for name in saved_objects.NAMES}
KINDS |= {name: functools.partial(_addition, name) for name in saved_additions.KINDS}
KINDS |= {f"replay_{name}": functools.partial(_replay, name) for name in saved_replays.KINDS}
KINDS |= saved_starts.KINDS
KINDS |= {x.__name__: x for x in (main_job, seeded_levels, narrow_floats, opponent_with_memory)}
KINDS |= {"default_record": default_record, "kuhn_poker": kuhn_poker}
BY_ORBAX = ["main_job", "replay_idle", "statistics"]


def bare_part(name, value):
    """Flax takes no trajectory."""
    return (
        value[0]
        if name in (*saved_objects.COMPACT, "default_record")
        else saved_additions.for_flax(name, value)
    )


def _forms(name):
    env, value, use = KINDS[name]()
    checkpoint = jf.to_checkpoint(env, value)
    forms = {
        "checkpoint": serialization.msgpack_serialize(checkpoint),
        "flax": serialization.to_bytes(bare_part(name, value)),
        "results": saved_starts.results(use, value),
    }
    return forms | ({"orbax": saved_starts.orbax_files(checkpoint)} if name in BY_ORBAX else {})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir(exist_ok=True)
    for name in KINDS:
        if not (file := FOLDER / f"{name}.msgpack").exists():
            file.write_bytes(serialization.msgpack_serialize(_forms(name)))
        jax.clear_caches()
