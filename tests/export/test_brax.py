import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import Clock, Dice, same

pytestmark = pytest.mark.integration
LEGACY_KEY = jax.random.PRNGKey(0)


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
