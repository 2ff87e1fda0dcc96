"""A hook that writes into a dict that it is given changes nobody else's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, DrawnSlope, Slope, roll, same

NAMED = Clock(3, lambda t: {"x": t + 1.0}, action_spec={"u": jf.Box(-9, 9, ())})
pytestmark = pytest.mark.third_party  # For the promotion of the clock's integers.


def doubled(entries):
    for name in entries:
        entries[name] = 2 * entries[name]
    return entries


def twice(entries):
    return {name: 2 * x for name, x in entries.items()}


class Shown(jf.StepTransform):
    def __init__(self, change):
        self.change = change

    def start(self, env, timestep, key):
        shown, final = self.change(timestep.observation), self.change(timestep.final_observation)
        return None, timestep._replace(observation=shown, final_observation=final)

    def on_timestep(self, env, state, timestep, action, key):
        return self.start(env, timestep, key)


class Acted(jf.StepTransform):
    def __init__(self, change):
        self.change = change

    def on_action(self, env, state, action, key):
        return state, self.change(action)

    def on_timestep(self, env, state, timestep, action, key):
        return state, timestep._replace(reward=action["u"])


class Kept(jf.StreamTransform):
    """Its state and its output are one dict."""

    takes_pytrees = True

    def init(self, x, *, key=None):
        return x, x

    def step(self, state, x, first=False, *, key=None):
        x = {"x": jnp.where(first, 0, state["x"]) + x["x"]}
        return x, x


class Counted(jf.StepTransform):
    def __init__(self, change):
        self.change = change

    def start(self, env, timestep, key):
        return {"n": 1.0}, timestep

    def on_action(self, env, state, action, key):
        return self.change(state), action

    def on_timestep(self, env, state, timestep, action, key):
        shown = timestep._replace(reward=state["n"])
        return {"n": jnp.where(timestep.done, 1, state["n"])}, shown


PIPES = {
    "observation": lambda f: [jf.EpisodeStats(), Shown(f), jf.AutoReset()],
    "after the reset": lambda f: [jf.AutoReset(), Shown(f)],
    "action": lambda f: [Acted(f), jf.FrameSkip(2), jf.PreviousAction(), jf.AutoReset()],
    "state": lambda f: [jf.AutoReset(mode="next_step"), Counted(f)],
    "chain": lambda f: [jf.AutoReset(), jf.Chain(Kept(), jf.Map(f, leafwise=False))],
    "raw": lambda f: [jf.Chain(jf.Map(f, leafwise=False), jf.FrameStack(2, keep_raw=True))],
    "stream on actions": lambda f: [jf.OnAction(jf.Map(f, leafwise=False)), jf.PreviousAction()],
}


def one(key, timestep, _):
    return {"u": 1.0}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPES)
def test_a_transform_that_writes_equals_one_that_copies(name):
    same(*(roll(NAMED.pipe(PIPES[name](f)), 7, policy=one)[1] for f in (doubled, twice)))


def test_a_policy_that_writes_changes_no_record_and_no_later_round():
    def policy(key, timestep, memory):
        return {"u": doubled(timestep.observation)["x"] + doubled(memory)["n"]}

    memory, env = {"n": jnp.ones(())}, NAMED.pipe(jf.AutoReset())
    steps = roll(env, 4, policy=policy, policy_state=memory)[1]
    same((steps.observation["x"], steps.action["u"]), ([1, 2, 3, 1], [4, 6, 8, 4]))
    last = jf.evaluate(env, policy, KEY, 2, policy_state=memory, record="info")
    same(last.info["action"]["u"], [8, 8])
    controller = jf.Controller(env, policy, policy_state=memory)
    same(controller.offline({"x": np.float32([1, 2])}, [1, 0])["u"], [4, 6])
    same(memory, {"n": 1})


def test_a_randomizer_that_writes_draws_from_the_envs_own_parameters():
    def steeper(key, params):
        params["slope"] = params["slope"] + jax.random.uniform(key, minval=1, maxval=2)
        return params

    slopes = roll(DrawnSlope(steeper).pipe(jf.AutoReset()), 6)[1].reward
    assert len(np.unique(slopes)) == 3 and ((slopes >= 2) & (slopes <= 3)).all()


def test_a_transform_that_writes_into_the_parameters_changes_only_its_copy():
    class Steeper(jf.Transform):
        def step(self, env, key, state, action):
            params = env.backend_params(state[0])
            params["slope"] = 2 * params["slope"]
            inner, timestep = env.with_params(params).step(key, state[0], action)
            return (inner, None), timestep

    steps = roll(Slope().pipe(Steeper(), jf.AutoReset()), 4)[1]
    same((steps.reward, steps.observation[steps.first, 2].max()), ([2] * 4, 1))


def test_an_env_whose_start_is_a_transition_still_starts():
    class Careless(Slope):
        def init(self, key):
            state, start = super().init(key)
            return state, jf.TimeStep.transition(start.observation, 5.0)

    start = Careless().pipe().init(KEY)[1]
    same((start.first, start.valid, start.reward), (True, False, 0))
