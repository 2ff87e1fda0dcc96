import gymnax
import jax
import pytest
from gymnax.wrappers import FlattenObservationWrapper, LogWrapper

import jaxframes as jf
from tests.adapters.test_gymnax import SIX_VALUES
from tests.envs import KEY, Clock, same

pytestmark = pytest.mark.third_party


def test_gymnaxs_wrappers_run_on_an_export_and_nothing_leaks():
    export = jf.to_gymnax(Clock(3).pipe(jf.FrameStack(2)), step_values=5 + SIX_VALUES)
    env = LogWrapper(FlattenObservationWrapper(export))
    params = env.default_params.replace(max_steps_in_episode=2)
    (observation, state), seen = env.reset(KEY, params), []
    for _ in range(3):
        observation, state, *_, info = env.step(KEY, state, 0.0, params)
        seen.append((observation, info["final_observation"], info["truncated"]))
    same(tuple(seen), (([0, 1], [0, 1], 0), ([0, 0], [1, 2], 1), ([0, 1], [0, 1], 0)))
    assert info["returned_episode_returns"] == 2 and env.observation_space(params).shape == (2,)


def test_an_export_describes_the_pipe():
    env = jf.to_gymnax(jf.from_gymnax("CartPole-v1").pipe(jf.FrameSkip(3)))
    assert (env.default_params.max_steps_in_episode, env.num_actions) == (167, 2)
    assert isinstance(env.action_space(), gymnax.environments.spaces.Discrete)
    with pytest.raises(ValueError, match="before vectorize"):
        jf.to_gymnax(Clock().vectorize(2))
    with pytest.raises(ValueError, match="next_step"):
        jf.to_gymnax(Clock().pipe(jf.AutoReset(mode="next_step")))
    with pytest.warns(UserWarning, match="Freeze them"):
        jf.to_gymnax(Clock().pipe(jf.Normalize()))


@pytest.mark.integration
def test_rejax_trains_on_an_export():
    from rejax import PPO

    pipe = jf.from_gymnax("CartPole-v1").pipe(jf.FrameStack(2, concatenate=True))
    options = {
        "total_timesteps": 40_960,
        "eval_freq": 40_960,
        "num_envs": 16,
        "learning_rate": 1e-3,
    }
    algorithm = PPO.create(env=jf.to_gymnax(pipe, step_values=5), **options)
    _, (_, returns) = jax.jit(algorithm.train)(jax.random.PRNGKey(0))
    assert returns[-1].mean() > 3 * returns[0].mean()
