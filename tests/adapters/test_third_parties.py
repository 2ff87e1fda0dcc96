"""gymnax subclasses that keep their time limits in other places than gymnax's own."""

import jax.numpy as jnp
import pytest
from flax import struct
from gymnax.environments import environment, spaces

import jaxframes as jf
from tests.envs import play

pytestmark = pytest.mark.third_party
LIMIT = 3


@struct.dataclass
class State:
    time: int
    fallen: bool


@struct.dataclass
class OwnLimit(environment.EnvParams):
    max_steps_in_episode: int = LIMIT


class Pole(environment.Environment):
    """Action 1 makes it fall. Its limit is in its parameters, and in its `done`."""

    default_params = OwnLimit()

    def limit(self, params):
        return params.max_steps_in_episode

    def info(self, state, done):
        return {}

    def reset_env(self, key, params):
        return jnp.zeros(1), State(0, False)

    def step_env(self, key, state, action, params):
        state = State(state.time + 1, action == 1)
        done = state.fallen | (state.time >= self.limit(params))
        return jnp.zeros(1), state, 1.0, done, self.info(state, done)

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))


class LimitOnTheEnv(Pole):
    default_params = environment.EnvParams()

    def __init__(self):
        self.max_steps_in_episode = LIMIT

    def limit(self, params):
        return self.max_steps_in_episode


class LooseFlags(LimitOnTheEnv):
    def info(self, state, done):
        return {"terminated": done, "truncated": state.time >= self.max_steps_in_episode}


class Hidden(Pole):
    def limit(self, params):
        return LIMIT


class HiddenWithFlags(Hidden):
    def info(self, state, done):
        return {"terminated": state.fallen, "truncated": state.time >= LIMIT}


class Wrapped(Pole):
    """As Octax's wrapper is, which ignores the limit in its parameters."""

    def __init__(self):
        self.game = type("Game", (), {})()
        self.game.max_num_steps_per_episodes = LIMIT

    def limit(self, params):
        return self.game.max_num_steps_per_episodes


def endings(env):
    """The flags after a fall, at the limit, and after a fall at the limit."""
    runs = (play(env, actions) for actions in ([1], [0, 0, 0], [0, 0, 1]))
    return [(bool(steps.terminated[-1]), bool(steps.truncated[-1])) for steps in runs]


RIGHT = [(True, False), (False, True), (True, True)]


@pytest.mark.parametrize("kind", [Pole, Wrapped, LimitOnTheEnv, LooseFlags, HiddenWithFlags])
def test_the_limit_is_found_where_it_can_be(kind):
    env = jf.from_gymnax(kind())
    assert env.time_limit == LIMIT and endings(env) == RIGHT


def test_a_hidden_limit_is_refused_and_the_answer_can_be_given():
    with pytest.raises(ValueError, match="pass terminated="):
        jf.from_gymnax(Hidden())
    assert endings(jf.from_gymnax(Hidden(), terminated=lambda state, _: state.fallen)) == RIGHT


@pytest.mark.integration
@pytest.mark.parametrize("outer", [3, 5])
def test_octax_whose_limit_is_on_the_env_inside_its_wrapper(outer):
    from octax.environments import create_environment
    from octax.wrappers import OctaxGymnaxWrapper

    game = create_environment("brix")[0]
    game.max_num_steps_per_episodes = 3
    wrapper = OctaxGymnaxWrapper(game)
    env = jf.from_gymnax(wrapper, wrapper.default_params.replace(max_steps_in_episode=outer))
    steps = play(env, [0, 1, 0])
    assert env.time_limit == 3 and not steps.terminated.any()
    assert steps.truncated.tolist() == [False, False, True]


def test_a_start_of_whole_numbers_does_not_round_later_observations():
    class Slider(jf.Adapter):
        action_spec = jf.Box(-1, 1, ())

        def reset_backend(self, key, params):
            return 0, 0, None

        def step_backend(self, key, state, action, params):
            return state + action, jf.TimeStep.transition(state + action, 0.0)

    assert play(Slider("Slider", None), [0.5, 0.25]).observation.tolist() == [0.5, 0.75]
