import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import Clock, Dice, same

pytestmark = pytest.mark.integration
LEGACY_KEY = jax.random.PRNGKey(0)


def test_no_history_leaks_through_an_export():
    export = jf.to_brax(Clock(9).pipe(jf.FrameStack(3)))
    env = export.wrap_env_fn(export, episode_length=2)
    state, seen = env.reset(jax.random.split(LEGACY_KEY, 2)), []
    for _ in range(3):
        state = jax.jit(env.step)(state, jnp.zeros((2, 1)))
        totals = state.info["episode_metrics"]
        seen.append((state.obs[0], state.done[0], state.info["truncation"][0], totals["length"][0]))
    same(tuple(seen), (([0, 0, 1], 0, 0, 1), ([0, 0, 0], 1, 1, 2), ([0, 0, 1], 0, 0, 1)))


def test_the_wrapper_gives_fresh_starts_repeats_and_randomized_parameters():
    export = jf.to_brax(Dice(truncate=0.0))

    def randomize(params):
        return params | {"terminate": jnp.array([0.0, 1.0])}, {"terminate": 0, "truncate": None}

    env = export.wrap_env_fn(export, episode_length=4, action_repeat=2, randomization_fn=randomize)
    states = [env.reset(jax.random.split(LEGACY_KEY, 2))]
    for _ in range(2):
        states.append(env.step(states[-1], jnp.zeros((2, 2))))
    same(tuple(state.done for state in states), ([0, 0], [0, 1], [1, 1]))
    same(states[-1].info["truncation"], [1, 0])
    assert len({float(state.obs[1, 0]) for state in states}) == 3


def stepped(env, num_steps, state=None):
    states = [env.reset(jax.random.split(LEGACY_KEY, 2)) if state is None else state]
    for _ in range(num_steps):
        states.append(env.step(states[-1], jnp.zeros((2, 1))))
    return states[1:]


def test_braxs_own_wrappers_are_refused():
    from brax.envs import training

    with pytest.raises(ValueError, match="Pass wrap_env_fn="):
        stepped(training.wrap(jf.to_brax(Clock())), 1)


@pytest.mark.parametrize("reset", [[], [jf.AutoReset()]])
def test_action_repeat_repeats_the_whole_pipe(reset):
    export = jf.to_brax(Clock().pipe(*reset, jf.FrameStack(3)))
    same(stepped(export.wrap_env_fn(export, action_repeat=4), 3)[-1].obs[0], [10, 11, 12])


def test_playgrounds_configs_repeat_an_action_once():
    """Its manipulation configs give the trainer their env's own `action_repeat`."""
    options = {"episode_length": 1000, "action_repeat": 2}
    twice = jf.to_brax(jf.from_playground("PendulumSwingup", action_repeat=2))
    with pytest.raises(ValueError, match=r"already repeats each action 2 times.*length=500"):
        twice.wrap_env_fn(twice, **options)
    once = jf.to_brax(jf.from_playground("PendulumSwingup", action_repeat=1))
    batch = once.wrap_env_fn(once, **options)
    state = jax.jit(lambda: stepped(batch, 1)[0])()
    same(state.pipeline_state.env.data.time, [2 * once.dt] * 2, 1e-6)


def test_the_episodes_that_brax_scores_are_whole():
    from brax.training.acting import Evaluator

    export = jf.to_brax(Clock().pipe(jf.TimeLimit(9), jf.AutoReset(stagger=True)))
    batch = export.wrap_env_fn(export, episode_length=9)
    scoring = Evaluator(batch, lambda _: lambda *_: (jnp.zeros((8, 1)), {}), 8, 9, 1, LEGACY_KEY)
    assert scoring.run_evaluation(None, {})["eval/episode_reward"] == 9
    with pytest.raises(TypeError, match="Pass eval_env="):
        export.wrap_env_fn(jf.from_brax("fast").backend)


def test_writing_steps_staggers_the_episodes():
    export = jf.to_brax(Clock())
    env = export.wrap_env_fn(export, episode_length=3)
    state = env.reset(jax.random.split(LEGACY_KEY, 2))
    state.info["steps"] = jnp.array([0.0, 2.0])
    same(tuple(one.done for one in stepped(env, 4, state)), ([0, 1], [0, 0], [1, 0], [0, 1]))


def test_metrics_are_summed_over_a_skip_and_an_envs_own_time_out_is_kept():
    def report(timestep, t, action):
        info = {"metrics": {"reward_alive": timestep.reward}, "time_out": timestep.terminated}
        return timestep._replace(info=info)

    export = jf.to_brax(Clock(6).pipe(jf.Rewrite(report), jf.FrameSkip(2)))
    first, last = stepped(export.wrap_env_fn(export, action_repeat=2), 2)
    same((first.metrics["reward_alive"], last.metrics["reward_alive"]), ([4, 4], [2, 2]))
    same((first.info["time_out"], last.info["time_out"]), ([0, 0], [1, 1]))


def test_dt_and_rendering_are_the_envs(monkeypatch):
    bare = jf.from_brax("inverted_pendulum", backend="spring")
    env = jf.to_brax(bare.pipe(jf.FrameSkip(3), jf.FrameStack(2)))
    assert env.dt == 3 * bare.backend.dt and env.sys is bare.backend.sys
    assert not any(hasattr(jf.to_brax(Clock()), name) for name in ("dt", "sys", "render"))
    # Drawing needs OpenGL, so look at what would be drawn.
    monkeypatch.setattr("brax.io.image.render_array", lambda sys, states, *size: (states, size))
    state = env.reset(LEGACY_KEY)
    shown, size = env.render([state, state.pipeline_state], height=8, width=9)
    same(tuple(one.q for one in shown), (state.obs[:2],) * 2)
    assert size[:2] == (8, 9)


@pytest.fixture
def old_jax_function(monkeypatch):
    """brax's trainers still call this, which jax 0.10 removed."""

    def replicated(tree, devices):
        mesh = jax.sharding.Mesh(np.array(devices), ("i",))
        sharding = jax.NamedSharding(mesh, jax.P("i"))
        return jax.tree.map(lambda x: jax.device_put(jnp.stack([x] * len(devices)), sharding), tree)

    if jax.__version_info__ >= (0, 10):
        monkeypatch.setitem(vars(jax), "device_put_replicated", replicated)


TRAINERS = {
    "ppo": {"num_timesteps": 64, "num_envs": 4, "batch_size": 4, "num_minibatches": 1},
    "sac": {"num_timesteps": 64, "num_envs": 4, "batch_size": 4, "min_replay_size": 8},
    "apg": {"policy_updates": 2, "num_envs": 4, "horizon_length": 4},
    "ars": {"num_timesteps": 128, "number_of_directions": 4, "top_directions": 2},
    "es": {"num_timesteps": 128, "population_size": 4},
}


def small_export(*more):
    return jf.to_brax(jf.from_brax("fast").pipe(jf.FrameSkip(2), jf.FrameStack(2), *more))


@pytest.mark.parametrize("name", TRAINERS)
def test_each_of_braxs_trainers_takes_real_steps(name, old_jax_function):
    train = importlib.import_module(f"brax.training.agents.{name}.train").train
    env, options = small_export(), TRAINERS[name]
    _, params, metrics = train(
        env,
        wrap_env_fn=env.wrap_env_fn,
        episode_length=8,
        num_eval_envs=2,
        max_devices_per_host=1,
        **options,
    )
    assert env.action_size == 1 and metrics["eval/avg_episode_length"] == 8
    assert any(name.startswith("training/") for name in metrics)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))


def test_braxs_behaviour_cloning_takes_real_steps():
    from brax.training.agents.bc import networks, train

    def teacher(observation, key):
        action = jnp.ones((*observation["state"].shape[:-1], 1))
        return action, {"loc": action, "scale": action}

    export = small_export(jf.Map(lambda x: {"state": x}, leafwise=False))  # It needs a dict.
    sizes = {"demo_length": 4, "num_envs": 4, "batch_size": 4, "epochs": 2, "dagger_steps": 2}
    env = export.wrap_env_fn(export, episode_length=8)
    sizes["network_factory"] = functools.partial(networks.make_bc_networks, policy_obs_key="state")
    _, params, _ = train.train(teacher_inference_fn=teacher, env=env, scramble_time=4, **sizes)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))


def test_brax_ppo_trains_on_an_export(old_jax_function):
    from brax.training.agents.ppo import train

    env, scores = jf.to_brax(jf.from_brax("fast").pipe(jf.FrameSkip(2), jf.FrameStack(3))), []
    train.train(
        env,
        wrap_env_fn=env.wrap_env_fn,
        num_timesteps=2**14,
        episode_length=32,
        num_envs=32,
        num_eval_envs=16,
        batch_size=32,
        num_minibatches=4,
        unroll_length=8,
        learning_rate=1e-3,
        normalize_observations=True,
        num_evals=2,
        max_devices_per_host=1,
        progress_fn=lambda _, metrics: scores.append(metrics["eval/episode_reward"]),
    )
    assert scores[-1] > 1.3 * scores[0]


def test_playgrounds_vision_networks_train_on_images(old_jax_function):
    from brax.training.agents.ppo import networks_vision, train

    def view(t):
        return {"pixels/view_0": jnp.full((36, 36, 3), t / 8), "state": jnp.full((2, 2), t / 8)}

    env = Clock(view=view, action_spec=jf.Box(-1, 1, (1,)))
    with pytest.raises(ValueError, match=r"has shape \(2, 36, 36, 3\).*concatenate=True"):
        jf.to_brax(env.pipe(jf.FrameStack(2)))
    export = jf.to_brax(env.pipe(jf.FrameStack(2, axis=-1, concatenate=True)))
    assert export.observation_size == {"pixels/view_0": (36, 36, 6), "state": 8}
    networks = functools.partial(networks_vision.make_ppo_networks_vision, policy_obs_key="state")
    options = {"vision": True, "augment_pixels": True, "normalize_observations": True}
    options |= TRAINERS["ppo"] | {"num_eval_envs": 2, "max_devices_per_host": 1}
    _, (statistics, policy, _), metrics = train.train(
        export,
        wrap_env_fn=export.wrap_env_fn,
        episode_length=8,
        network_factory=networks,
        num_resets_per_eval=1,
        log_training_metrics=True,
        **options,
    )
    assert list(statistics.mean) == ["state"] and metrics["eval/episode_reward"] == 8
    assert (8, 8, 6, 32) in [x.shape for x in jax.tree.leaves(policy)]
