"""A step draws from its key, also where the backend keeps one in its state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, same


class Keeper(jf.Adapter):
    """Observes a draw from each key in its state, and one from the step's."""

    action_spec = jf.Discrete(2)

    def __init__(self, form):
        self.form = form
        super().__init__("Keeper", None)

    def reset_backend(self, key, params):
        keys = [self.form(x) for x in jax.random.split(key, 3)]
        state = {"luck": keys[0], "agents": jax.random.split(keys[1], 2), "level": keys[2]}
        return state | {"hash": jax.random.bits(key, (2,))}, jnp.zeros(5), None

    def step_backend(self, key, state, action, params):
        keys = key, state["luck"], *state["agents"], state["level"]
        shown = jnp.stack([jax.random.uniform(x) for x in keys])
        state["luck"] = jax.random.fold_in(state["luck"], 1)
        state["agents"] = jax.vmap(jax.random.fold_in, (0, None))(state["agents"], 1)
        return state | {"hash": state["hash"] ^ 1}, jf.TimeStep.transition(shown, 0.0)


@pytest.mark.parametrize("form", [jax.random.key_data, jax.random.clone], ids=["legacy", "typed"])
def test_the_keys_that_a_step_splits_are_replaced(form):
    env = Keeper(form)
    start = env.init(KEY)[0]
    step = jax.vmap(env.step, (0, None, None))
    states, steps = step(jax.random.split(jax.random.key(1), 3), start, 0)
    assert len(np.unique(steps.observation[:, :4])) == 12
    assert len(np.unique(steps.observation[:, 4])) == 1  # The level's seed is no source of chance.
    same(states["hash"], [start["hash"] ^ 1] * 3)
    other = env.init(jax.random.key(2))[0]
    same(*(env.step(KEY, x, 0)[1].observation[:4] for x in (start, other)))


def noisy_playground():
    from mujoco_playground._src.dm_control_suite import cartpole

    class Noisy(cartpole.Balance):
        """As the locomotion envs are, which would download their robots."""

        def step(self, state, action):
            state.info["rng"], key = jax.random.split(state.info["rng"])
            return state.replace(obs=jax.random.normal(key, state.obs.shape))

    return jf.from_playground(Noisy(False, False, config_overrides={"impl": "jax"}))


@pytest.mark.integration
@pytest.mark.third_party
@pytest.mark.parametrize(
    "make",
    [
        lambda: jf.from_jumanji("Game2048-v1"),
        lambda: jf.from_navix("Navix-Dynamic-Obstacles-6x6-v0"),
        noisy_playground,
    ],
    ids=["jumanji", "navix", "playground"],
)
def test_a_search_meets_many_successors(make):
    env = make()
    state, start = env.init(KEY)
    action = env.action_spec.low if start.action_mask is None else jnp.argmax(start.action_mask)
    step = jax.jit(jax.vmap(env.step, (0, None, None)))
    seen = jax.tree.leaves(step(jax.random.split(KEY, 16), state, action)[1].observation)[0]
    assert len(np.unique(seen, axis=0)) > 1
