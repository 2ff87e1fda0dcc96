import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper, LogWrapper
from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

import jaxframes as jf
from tests import odd_transforms as odd
from tests.adapters.test_gymnax import SIX_VALUES
from tests.envs import KEY, Clock, same
from tests.sweeps import sweep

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
    with pytest.raises(ValueError, match="next_step"):
        jf.to_gymnax(Clock().pipe(jf.AutoReset(mode="next_step")))
    with pytest.raises(ValueError, match="Freeze them"):
        jf.to_gymnax(Clock().pipe(jf.Normalize()))


def first_ending(env, params, num_steps):
    def step(state, _):
        _, state, _, done, _ = env.step(KEY, state, 0.0, params)
        return state, done

    return 1 + jax.lax.scan(step, env.reset(KEY, params)[1], length=num_steps)[1].argmax()


@pytest.mark.parametrize("skip", [1, 3])
def test_the_limit_can_be_raised_and_lowered(skip):
    pipe = jf.from_gymnax("Pendulum-v1").pipe(jf.TimeLimit(150), jf.FrameSkip(skip))
    env = jf.to_gymnax(pipe, step_values=5)
    ending = jax.jit(lambda params: first_ending(env, params, 310))
    for limit in 7, 150 // skip, 300:
        assert ending(env.default_params.replace(max_steps_in_episode=limit)) == limit


def test_the_envs_own_limit_can_be_raised_or_the_attempt_is_refused():
    env = jf.to_gymnax(jf.from_gymnax("Pendulum-v1"), step_values=5)
    params = env.default_params
    assert first_ending(env, params.replace(max_steps_in_episode=300), 310) == 300
    longer = params.replace(env=params.env.replace(max_steps_in_episode=250))
    assert first_ending(env, longer, 310) == 250
    fixed = jf.to_gymnax(type("Fixed", (Clock,), {"time_limit": 5})(5))
    with pytest.raises(ValueError, match="stops after 5 steps"):
        fixed.reset(KEY, fixed.default_params.replace(max_steps_in_episode=6))


def test_a_wrapper_that_changes_its_copy_leaves_the_export_alone():
    env = jf.to_gymnax(jf.from_gymnax("CartPole-v1"))
    GymnaxToVectorGymWrapper(env, 2)
    assert env.reset(KEY)[0].shape == (4,)


def test_a_vectorized_export_pools_statistics_and_logs_as_gymnaxs_wrapper_does():
    lengths = {"length": np.array([2, 3])}
    pipe = Clock().pipe(jf.OnReward(jf.Scale(9.0)), jf.Normalize()).vectorize(2, params=lengths)
    env, keys = jf.to_gymnax(pipe, final_observation=False), jax.random.split(KEY, 2)
    state, infos = env.reset(keys)[1], []
    for _ in range(3):
        _, state, *_, info = env.step(jax.random.key_data(keys), state, jnp.zeros(2))
        infos.append(info)
    assert jf.get_statistics(state)[0].count == 2 + 6 + 2 and "final_observation" not in info
    logged = jax.tree.map(lambda *steps: np.stack(steps), *infos)
    same(logged["returned_episode_returns"], [[0, 0], [2, 0], [2, 3]])
    same(logged["returned_episode"], [[0, 0], [1, 0], [0, 1]])
    same((info["returned_episode_lengths"], info["timestep"]), ([2, 3], [3, 3]))


def test_masks_and_a_single_envs_episodes():
    def masked(timestep, t, action):
        return timestep._replace(action_mask=jnp.arange(3) == t)

    pipe = Clock(2, action_spec=jf.Discrete(3)).pipe(jf.Rewrite(masked), jf.EpisodeStats())
    env = jf.to_gymnax(pipe)
    _, state, *_, info = env.step(KEY, env.reset(KEY)[1], 0)
    same((env.first_action_mask(KEY), info["action_mask"]), ([1, 0, 0], [0, 1, 0]))
    last = env.step(KEY, state, 1)[-1]
    assert [one["returned_episode_returns"] for one in (info, last)] == [0, 2]


@pytest.mark.integration
@pytest.mark.parametrize("name", sweep(["dqn", "iqn", "pqn", "ppo", "sac", "td3"], every=3))
def test_each_of_rejaxs_algorithms_takes_real_steps(name):
    import rejax

    task = "CartPole-v1" if name.endswith("qn") else "Pendulum-v1"
    pipe = jf.from_gymnax(task).pipe(jf.TimeLimit(10), jf.FrameStack(2, concatenate=True))
    sizes = {"num_steps": 8, "num_minibatches": 2}
    sizes = (
        sizes if name in ("ppo", "pqn") else {"fill_buffer": 16, "batch_size": 8, "buffer_size": 64}
    )
    env = jf.to_gymnax(pipe, step_values=5)
    algorithm = rejax.get_algo(name).create(
        env=env, total_timesteps=64, eval_freq=64, num_envs=2, **sizes
    )
    key = jax.random.PRNGKey(0)
    state, (lengths, returns) = jax.jit(algorithm.train)(key)
    learner = next(getattr(state, part) for part in ("q_ts", "actor_ts") if hasattr(state, part))
    assert learner.step > 0 and np.isfinite(returns).all() and lengths.max() == 10
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(learner.params))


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


def test_a_users_layers_count_in_the_limit():
    class Limit(jf.TimeLimit):
        pass

    export = jf.to_gymnax(Clock().pipe(Limit(2), odd.Twice()), step_values=5)
    params = export.default_params.replace(max_steps_in_episode=3)
    state, dones = export.reset(KEY, params)[1], []
    for _ in range(3):
        _, state, _, done, _ = export.step(KEY, state, 0.0, params)
        dones.append(bool(done))
    assert dones == [False, False, True]
    joined = jf.to_gymnax(Clock().pipe(jf.TimeLimit(2), odd.Join(3)))
    assert joined.default_params.max_steps_in_episode >= 6


@pytest.mark.parametrize(
    ("transforms", "logged"),
    [
        ([jf.AutoReset(), jf.EpisodicLife(lambda x: 3 - x.observation // 2)], [6]),
        ([jf.TimeLimit(2), jf.EpisodeStats(), jf.Trial(3)], [2, 2, 2]),
    ],
)
def test_the_log_holds_whole_episodes_of_what_it_counts(transforms, logged):
    export, lengths = jf.to_gymnax(Clock(6).pipe(transforms).vectorize(1)), []
    state, step = export.reset(KEY)[1], jax.jit(export.step)
    for _ in range(6):
        _, state, *_, info = step(KEY, state, jnp.zeros(1))
        lengths += info["returned_episode_lengths"][info["returned_episode"]].tolist()
    assert lengths == logged


def test_a_single_env_is_not_staggered_since_trainers_score_it():
    pipe = Clock().pipe(jf.TimeLimit(9), jf.AutoReset(stagger=True))
    keys = jax.random.split(KEY, 8)
    single = jax.vmap(jf.to_gymnax(pipe).reset)(keys)[1]
    batch = jf.to_gymnax(pipe.vectorize(8), log_episodes=False).reset(keys)[1]
    assert not single.transforms[-1].steps_left.any() and batch.transforms[-1].steps_left.all()
