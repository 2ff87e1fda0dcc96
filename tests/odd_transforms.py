"""Transforms that keep the contract, in ways that no built-in one does."""

import jax
import jax.numpy as jnp

import jaxframes as jf


def showing(timestep, observation):
    return timestep._replace(observation=observation, final_observation=observation)


class BlankStart(jf.Transform):
    """Acts only in `init`."""

    def init(self, env, key):
        inner, timestep = env.init(key)
        return (inner, None), showing(timestep, jax.tree.map(jnp.zeros_like, timestep.observation))


class Calibrated(jf.StepTransform):
    """Subtracts the first observation, so it is right only before a reset."""

    def start(self, env, timestep, key):
        return timestep.observation, showing(timestep, 0 * timestep.observation)

    def on_timestep(self, env, zero, timestep, action, key):
        return zero, timestep._replace(
            observation=timestep.observation - zero,
            final_observation=timestep.final_observation - zero,
        )


class Bias(jf.StepTransform):
    """Draws at a start. With `low=high`, runs with other keys can be compared."""

    stochastic = True

    def __init__(self, low=0.5, high=0.5):
        self.low, self.high = low, high

    def start(self, env, timestep, key):
        bias = jax.random.uniform(key, (), jnp.float32, self.low, self.high)
        return self.on_timestep(env, bias, timestep, None, None)

    def on_timestep(self, env, bias, timestep, action, key):
        return bias, timestep._replace(
            observation=timestep.observation + bias,
            final_observation=timestep.final_observation + bias,
        )


class Progress(jf.StepTransform):
    """Pays for a change in the observation, so it is right only before a reset."""

    def start(self, env, timestep, key):
        return timestep.observation.sum(), timestep

    def on_timestep(self, env, before, timestep, action, key):
        now = timestep.final_observation.sum()
        return now, timestep._replace(reward=jnp.where(timestep.valid, now - before, 0))


class Join(jf.Transform):
    """Restarts its env, so that `count` episodes are one. `wipes` shows each start's own info."""

    def __init__(self, count, wipes=False):
        self.count, self.wipes = count, wipes

    def init(self, env, key):
        inner, timestep = env.init(key)
        return (inner, 0), timestep

    def step(self, env, key, state, action):
        step_key, start_key = jax.random.split(key)
        inner, timestep = env.step(step_key, state[0], action)
        ended = state[1] + timestep.done.astype(int)

        def restarted():
            fresh, start = env.init(start_key)
            kept = {name: getattr(timestep, name) for name in ("first", "valid", "reward")}
            return fresh, start._replace(**kept, info=(start if self.wipes else timestep).info)

        again = timestep.done & (ended < self.count)
        inner, timestep = jax.lax.cond(again, restarted, lambda: (inner, timestep))
        return (inner, ended), timestep


class WarmUp(jf.Transform):
    """Takes one idle step at each start."""

    def init(self, env, key):
        inner, start = env.init(key)
        inner, after = env.step(key, inner, jnp.zeros(env.action_spec.shape))
        return (inner, None), showing(start, after.observation)


class Twice(jf.Transform):
    """A user's own skip."""

    stage = "timing"

    def step(self, env, key, state, action):
        inner, one = env.step(key, state[0], action)
        later, two = env.step(jax.random.fold_in(key, 1), inner, action)
        both = later, two._replace(reward=one.reward + two.reward)
        inner, timestep = jax.tree.map(lambda *x: jnp.where(one.done, *x), (inner, one), both)
        return (inner, None), timestep


class Seniority(jf.Lasting, jf.StepTransform):
    """Adds to each reward the steps that all earlier episodes took."""

    def start(self, env, timestep, key):
        return {"total": 0.0, "bonus": 0.0}, timestep

    def restart(self, env, key, own):
        inner, timestep = env.init(key)
        return (inner, own | {"bonus": own["total"]}), timestep

    def on_timestep(self, env, own, timestep, action, key):
        reward = timestep.reward + own["bonus"]
        return own | {"total": own["total"] + 1}, timestep._replace(reward=reward)


class MyDelay(jf.Delay):
    pass


class Negated(jf.FrameStack):
    def combine(self, window):
        return -window


def with_critic():
    """Passes the observation on as one entry, beside one that it makes."""

    def add(timestep, state, action):
        critic = jax.tree.leaves(state)[0]
        return timestep._replace(observation={"actor": timestep.observation, "critic": critic})

    return [jf.Rewrite(add), jf.Map(lambda x: x["actor"], leafwise=False)]
