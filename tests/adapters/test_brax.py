import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, play, roll, same

pytestmark = pytest.mark.integration
LEGACY_KEY = jax.random.PRNGKey(0)


def pendulum(**options):
    return jf.from_brax("inverted_pendulum", backend="spring", **options)


def follows_the_raw_env(env, raw, num_steps):
    """Steps both until the episode ends, and returns our last timestep."""
    (state, timestep), raw_step = env.pipe().init(KEY), jax.jit(raw.step)
    same(timestep.observation, jax.jit(raw.reset)(LEGACY_KEY).obs, 1e-5)
    for _ in range(num_steps):
        action = jnp.ones(raw.action_size)
        expected = raw_step(state.env, action)
        state, timestep = env.pipe().step(KEY, state, action)
        same((timestep.final_observation, timestep.reward), (expected.obs, expected.reward), 1e-3)
        same(
            (timestep.terminated, timestep.info["metrics"]), (expected.done, expected.metrics), 1e-3
        )
        if timestep.done:
            break
    return timestep


def test_real_physics_to_the_fall():
    env = jf.from_brax("hopper", backend="spring")
    last = follows_the_raw_env(env, env.backend, 200)
    assert last.terminated and not last.truncated and "reward_forward" in last.info["metrics"]


def test_playground_with_its_time_limit():
    env = jf.from_playground("CartpoleBalance", episode_length=3)
    last = follows_the_raw_env(env, env.backend, 9)
    assert last.truncated and not last.terminated and "rng" not in last.info


def test_the_contract():
    jf.testing.check_env(pendulum(), num_steps=4)
    jf.testing.check_env(jf.from_playground("CartpoleBalance"), num_steps=4)


def test_a_created_env_keeps_its_limit_and_loses_its_auto_reset():
    from brax import envs

    steps = play(jf.from_brax(envs.create("fast", episode_length=2)), np.ones((2, 1)))
    same((steps.terminated, steps.truncated), ([0, 0], [0, 1]))
    assert steps.final_observation[1, 0] > 0
    for options in ({"batch_size": 2}, {"action_repeat": 2}):
        with pytest.raises(ValueError, match="vectorize, AutoReset or FrameSkip"):
            jf.from_brax(envs.create("fast", **options))


def test_physics_differ_for_each_env_and_episode_and_the_viewer_plays_every_substep():
    from brax.io import html

    def draw(key, sys):
        return sys.replace(gravity=sys.gravity * jax.random.uniform(key, minval=0.5, maxval=2))

    env = pendulum(randomize=draw)
    gear = env.params.actuator.gear
    params = env.params.tree_replace({"actuator.gear": jnp.stack([gear, 0 * gear])})
    batch = env.pipe(jf.FrameSkip(3, substeps=True), jf.AutoReset()).vectorize(2, params=params)
    fields = ["env_state", "info", "valid"]
    _, steps = roll(batch, 8, policy=lambda *_: jnp.ones((2, 1)), record=fields)
    flat = jf.flatten_substeps(steps)
    assert flat.done[:, 0].sum() >= 2 and not flat.done[:, 1].any()
    assert list(flat.env_state.drawn) == ["gravity"]
    assert len(np.unique(flat.env_state.drawn["gravity"][:, 0, 2])) > 2

    physics = jax.device_get(flat.env_state.state.pipeline_state)
    frames = [
        jax.tree.map(lambda x, t=t: x[t, 0], physics) for t in np.flatnonzero(flat.valid[:, 0])
    ]
    assert len(frames) == steps.info["num_substeps"][:, 0].sum()
    assert max(abs(frame.q[1]) for frame in frames) > 0.2  # The fall.
    assert len(html.render(env.params, frames)) > len(html.render(env.params, frames[:1]))


@pytest.mark.parametrize("own_wrapper", [True, False])
def test_no_history_leaks_through_an_export(own_wrapper):
    from brax.envs import training

    export = jf.to_brax(Clock(9).pipe(jf.FrameStack(3)))
    env = (export.wrap_env_fn if own_wrapper else training.wrap)(export, episode_length=2)
    state, seen = env.reset(jax.random.split(LEGACY_KEY, 2)), []
    for _ in range(3):
        state = jax.jit(env.step)(state, jnp.zeros((2, 1)))
        totals = state.info["episode_metrics"]
        seen.append((state.obs[0], state.done[0], state.info["truncation"][0], totals["length"][0]))
    same(tuple(seen), (([0, 0, 1], 0, 0, 1), ([0, 0, 0], 1, 1, 2), ([0, 0, 1], 0, 0, 1)))


def test_the_wrapper_gives_fresh_starts_repeats_and_randomised_parameters():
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


def test_brax_ppo_trains_on_an_export(monkeypatch):
    from brax.training.agents.ppo import train

    def replicated(tree, devices):
        mesh = jax.sharding.Mesh(np.array(devices), ("i",))
        sharding = jax.NamedSharding(mesh, jax.P("i"))
        return jax.tree.map(lambda x: jax.device_put(jnp.stack([x] * len(devices)), sharding), tree)

    # brax still calls this, which JAX has removed.
    monkeypatch.setitem(vars(jax), "device_put_replicated", replicated)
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
