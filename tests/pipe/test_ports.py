"""Other libraries' wrappers, ported as a newcomer would, before and after the reset.

Each port equals a plain loop over the original, or is refused with its fix. Gymnasium's own run
live, and the others are written out as Gymnasium wrappers.
"""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers

import jaxframes as jf
from tests.envs import KEY, same

ACTIONS = np.float32([1, 2, 0.5, 0.25, 3, 1, 1, 0, 0, 0, 2, 0.5, 4, 1])


class Ladder(jf.Env):
    """Climbs by the action. It pays the height less 2, and ends at 4 or after 5 steps."""

    def __init__(self):
        self.observation_spec = {"height": jf.Box(shape=(1,)), "time": jf.Box(shape=(1,))}
        self.action_spec = jf.Box(-9, 9, (1,))

    def init(self, key):
        state = {"height": jnp.full(1, 0.5), "time": jnp.zeros(1)}
        return state, jf.TimeStep.start(state)

    def step(self, key, state, action):
        state["height"] += action
        state["time"] += 1
        height, time = state["height"][0], state["time"][0]
        return state, jf.TimeStep.transition(state, height - 2, height >= 4, time >= 5)


class PlainLadder(gym.Env):
    observation_space = gym.spaces.Dict(
        {name: gym.spaces.Box(-99, 99, (1,)) for name in ("height", "time")}
    )
    action_space = gym.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.height, self.time = 0.5, 0
        return self.shown(), {}

    def shown(self):
        return {"height": np.float32([self.height]), "time": np.float32([self.time])}

    def step(self, action):
        self.height, self.time = self.height + float(action[0]), self.time + 1
        return self.shown(), self.height - 2, self.height >= 4, self.time >= 5, {}


class Plain(gym.Wrapper):
    """A wrapper made of `reset(self)` and `step(self, action)`."""

    def __init__(self, env, step=None, reset=None):
        super().__init__(env)
        self.on_step, self.on_reset = step, reset

    def reset(self, **options):
        return self.on_reset(self) if self.on_reset else self.env.reset()

    def step(self, action):
        return self.on_step(self, action) if self.on_step else self.env.step(action)


class EachTimestep(jf.StepTransform):
    def on_timestep(self, env, state, timestep, action, key):
        return self.start(env, timestep, key)


class ClipReward(jf.StepTransform):
    """Gymnasium's, with a timestep that is built anew, as its five values are."""

    def on_timestep(self, env, state, t, action, key):
        reward = jnp.clip(t.reward, -1, 1)
        return state, jf.TimeStep.transition(t.observation, reward, t.terminated, t.truncated)


class FilterObservation(EachTimestep):
    """Gymnasium's, which here takes the entry out of the dicts that it is given."""

    def observation_spec(self, env):
        spec = env.observation_spec
        del spec["time"]
        return spec

    def start(self, env, timestep, key):
        timestep.observation.pop("time")
        timestep.final_observation.pop("time")
        return None, timestep


class TransformObservation(EachTimestep):
    """purejaxrl's, which knows of one observation only."""

    def start(self, env, timestep, key):
        shown = jax.tree.map(jnp.square, timestep.observation)
        return None, timestep._replace(observation=shown, final_observation=shown)


class TransformAction(jf.StepTransform):
    """Gymnasium's."""

    def on_action(self, env, state, action, key):
        return state, 1.5 - action


class TimeLimit(jf.StepTransform):
    """Gymnasium's."""

    def start(self, env, timestep, key):
        return {"elapsed": 0}, timestep

    def on_timestep(self, env, state, timestep, action, key):
        state["elapsed"] += 1
        return state, timestep._replace(truncated=timestep.truncated | (state["elapsed"] >= 2))


class DelayObservation(jf.StreamTransform):
    """Gymnasium's, by one step."""

    takes_pytrees = True

    def init(self, x, *, key=None):
        return x, jax.tree.map(jnp.zeros_like, x)

    def step(self, state, x, first=False, *, key=None):
        for name in x:
            x[name], state[name] = jnp.where(first, 0, state[name]), x[name]
        return state, x


class RecordEpisodeStatistics(jf.StepTransform):
    """Gymnasium's, and Stable-Baselines3's `Monitor`. They clear their sums at a reset."""

    def start(self, env, timestep, key):
        timestep.info["r"] = 0.0
        return 0.0, timestep

    def on_timestep(self, env, total, timestep, action, key):
        total += timestep.reward
        timestep.info["r"] = jnp.where(timestep.done, total, 0)
        return total, timestep


class LogWrapper(RecordEpisodeStatistics):
    """purejaxrl's, which clears its sum at an ending."""

    def on_timestep(self, env, total, timestep, action, key):
        total, timestep = super().on_timestep(env, total, timestep, action, key)
        return total * (1 - timestep.done.astype(float)), timestep


class FireResetEnv(jf.Transform):
    """Stable-Baselines3's."""

    def init(self, env, key):
        key, step_key = jax.random.split(key)
        inner, timestep = env.step(step_key, env.init(key)[0], jnp.ones(1))
        return (inner, None), timestep


def fire(self):
    self.env.reset()
    return self.env.step(np.ones(1))[0], {}


class MaxAndSkipEnv(jf.Transform):
    """Stable-Baselines3's, of two steps."""

    def step(self, env, key, state, action):
        keys = jax.random.split(key)
        inner, one = env.step(keys[0], state[0], action)
        later, two = env.step(keys[1], inner, action)
        pooled = jax.tree.map(jnp.maximum, one.observation, two.observation)
        both = later, two._replace(observation=pooled, reward=one.reward + two.reward)
        inner, timestep = jax.tree.map(lambda *x: jnp.where(one.done, *x), (inner, one), both)
        return (inner, None), timestep


def max_and_skip(self, action):
    one = self.env.step(action)
    if one[2] or one[3]:
        return one
    two = self.env.step(action)
    return jax.tree.map(np.maximum, one[0], two[0]), one[1] + two[1], *two[2:]


class EpisodeWrapper(jf.Transform):
    """brax's, which repeats an action also past an ending, and keeps its count in a dict."""

    def init(self, env, key):
        inner, timestep = env.init(key)
        return (inner, {"steps": 0}), timestep

    def step(self, env, key, state, action):
        inner, steps = jax.lax.scan(
            lambda inner, key: env.step(key, inner, action), state[0], jax.random.split(key)
        )
        last = jax.tree.map(lambda x: x[-1], steps)
        state[1]["steps"] += 2
        truncated = last.truncated | (state[1]["steps"] >= 4)
        return (inner, state[1]), last._replace(reward=steps.reward.sum(), truncated=truncated)


def episode(self, action):
    one, two = self.env.step(action), self.env.step(action)
    return two[0], one[1] + two[1], two[2], two[3] or self.unwrapped.time >= 4, {}


class Progress(jf.StepTransform):
    """Potential-based shaping, which restarts its state as the manual says."""

    def start(self, env, timestep, key):
        return timestep.observation["height"][0], timestep

    def reached(self, timestep):
        return timestep.observation

    def on_timestep(self, env, before, timestep, action, key):
        reward = self.reached(timestep)["height"][0] - before
        now = self.reached(timestep)["height"][0]
        now = jnp.where(timestep.first, timestep.observation["height"][0], now)
        return now, timestep._replace(reward=reward)


class MendedProgress(Progress):
    def reached(self, timestep):
        return timestep.final_observation


def progress(self, action):
    before = self.unwrapped.height
    shown, _, *rest = self.env.step(action)
    return shown, self.unwrapped.height - before, *rest


class HeightBonus(jf.Transform):
    """A bonus from the backend's state, as wrappers get it through `env.unwrapped`."""

    def step(self, env, key, state, action):
        inner, timestep = env.step(key, state[0], action)
        bonus = env.backend_state(inner)["height"][0]
        return (inner, None), timestep._replace(reward=timestep.reward + bonus)


def height_bonus(self, action):
    shown, reward, *rest = self.env.step(action)
    return shown, reward + self.unwrapped.height, *rest


BEFORE = "ut it before AutoReset"
KEEP = r"Return timestep._replace.*" + BEFORE
FINAL = "timestep.final_observation.*" + BEFORE
FORGET = "To forget at each episode"
# The original, and the fix that is named after a same-step reset and after a next-step one.
PORTS = {
    ClipReward: (lambda env: wrappers.ClipReward(env, -1, 1), KEEP, KEEP),
    FilterObservation: (lambda env: wrappers.FilterObservation(env, ["height"]), None, None),
    TransformObservation: (
        lambda env: wrappers.TransformObservation(env, lambda x: jax.tree.map(np.square, x), None),
        FINAL,
        None,
    ),
    TransformAction: (
        lambda env: wrappers.TransformAction(env, lambda x: 1.5 - x, None),
        None,
        None,
    ),
    TimeLimit: (lambda env: wrappers.TimeLimit(env, 2), BEFORE, BEFORE),
    DelayObservation: (lambda env: wrappers.DelayObservation(env, 1), None, None),
    RecordEpisodeStatistics: (wrappers.RecordEpisodeStatistics, FORGET, FORGET),
    LogWrapper: (wrappers.RecordEpisodeStatistics, None, None),
    FireResetEnv: (lambda env: Plain(env, reset=fire), BEFORE, BEFORE),
    MaxAndSkipEnv: (lambda env: Plain(env, max_and_skip), BEFORE, BEFORE),
    EpisodeWrapper: (lambda env: Plain(env, episode), BEFORE, BEFORE),
    Progress: (lambda env: Plain(env, progress), FINAL, None),
    MendedProgress: (lambda env: Plain(env, progress), None, None),
    HeightBonus: (lambda env: Plain(env, height_bonus), FINAL, None),
}


def plain_loop(env):
    """With a stack on the outside, which shows whether each start is marked."""
    env.observation_space = gym.spaces.Dict(
        {x: gym.spaces.Box(-99, 99, (1,)) for x in env.reset()[0]}
    )
    env, rows = wrappers.FrameStackObservation(env, 2), []
    shown, first = env.reset()[0], True
    for action in ACTIONS:
        after, reward, terminated, truncated, info = env.step(action[None])
        total = info.get("episode", {}).get("r", 0)
        rows.append((shown, first, after, reward, terminated, truncated, total))
        first = terminated or truncated
        shown = env.reset()[0] if first else after
    return jax.tree.map(lambda *x: np.stack(x), *rows)


def ours(env):
    def policy(key, timestep, count):
        is_ignored = timestep.done & ~timestep.first
        return jf.PolicyOutput(jnp.asarray(ACTIONS)[count, None], None, count + 1 * ~is_ignored)

    run = jax.jit(lambda: jf.rollout(env, policy, KEY, 2 * len(ACTIONS), policy_state=0)[1])
    x = jax.device_get(run())
    total = x.info.get("r", 0 * x.reward)
    rows = x.observation, x.first, x.next_observation, x.reward, x.terminated, x.truncated, total
    return jax.tree.map(lambda leaf: leaf[x.valid][: len(ACTIONS)], rows)


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("port", PORTS, ids=lambda port: port.__name__)
@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.slow
@pytest.mark.third_party
def test_a_port_equals_its_original_or_is_refused(port, mode, place):
    original, *fixes = PORTS[port]
    own = [port(), jf.AutoReset(mode=mode)][:: 1 if place == "before" else -1]
    if place == "after" and (fix := fixes[mode == "next_step"]):
        with pytest.raises(ValueError, match=fix):
            Ladder().pipe(*own)
    else:
        same(ours(Ladder().pipe(*own, jf.FrameStack(2))), plain_loop(original(PlainLadder())), 1e-6)
