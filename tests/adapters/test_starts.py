"""Chosen starts and levels on other libraries' envs, against those libraries' own steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from jaxframes.core.policy import sample_action
from jaxframes.core.specs import neutral
from tests.adapters.libraries import LIBRARIES
from tests.envs import KEY, roll, same

pytestmark = pytest.mark.integration

# One env for each way in which a library observes a state.
OBSERVED = {
    "gymnax": ["CartPole-v1", "MetaMaze-misc", "FrozenLake-misc"],
    "Craftax": ["Craftax-Classic-Symbolic-v1"],
    "brax": ["inverted_pendulum"],
    "Playground": ["PendulumSwingup"],
    "JaxMARL": ["MPE_simple_reference_v3", "HeuristicEnemySMAX", "hopper_3x1"],
    "Jumanji": [
        "Snake-v1",
        "Maze-v0",
        "LevelBasedForaging-v0",
        "RobotWarehouse-v0",
        "SlidingTilePuzzle-v0",
        "Game2048-v1",
    ],
    "pgx": ["kuhn_poker"],
    "NAVIX": ["Navix-LavaGapS5-v0"],
    "XLand-MiniGrid": ["XLand-MiniGrid-R1-9x9"],
}


def shows_a_stored_state_as_its_step_did(env, idle=False):
    def both(key):
        state, start = env.init(key)
        action = sample_action(env.action_spec, key, start.action_mask)
        state, after = env.step(key, state, neutral(env.action_spec) if idle else action)
        stored = env.backend_state(state)
        if hasattr(stored, "obs"):  # Or the copy in the state would do.
            stored = stored.replace(obs=jnp.zeros_like(stored.obs))
        moved = env.pipe(jf.StartFrom(lambda *_: stored)).init(jax.random.fold_in(key, 1))[1]
        return (moved.observation, moved.action_mask), (after.observation, after.action_mask)

    same(*jax.jit(both)(KEY), 1e-4)


@pytest.mark.parametrize(("library", "name"), [(x, n) for x in OBSERVED for n in OBSERVED[x]])
def test_the_adapter_finds_the_observation_and_the_mask(library, name):
    shows_a_stored_state_as_its_step_did(LIBRARIES[library].adapt(name))


def test_the_wrappers_of_xland_keep_their_observations():
    import xminigrid
    from xminigrid.wrappers import DirectionObservationWrapper

    env, params = xminigrid.make("MiniGrid-EmptyRandom-5x5")
    shows_a_stored_state_as_its_step_did(
        jf.from_xminigrid(DirectionObservationWrapper(env), params)
    )


@pytest.mark.parametrize(
    ("library", "name"), [("gymnax", "UmbrellaChain-bsuite"), ("JaxMARL", "hanabi")]
)
def test_envs_that_observe_more_than_the_state_start_as_they_do_by_themselves(library, name):
    env = LIBRARIES[library].adapt(name)
    ours, theirs = (x.init(KEY)[1] for x in (env.pipe(jf.StartFrom(lambda _, state: state)), env))
    kept = slice(3) if library == "gymnax" else ...  # The rest is drawn at each look.
    same(*jax.tree.map(lambda x: x[kept], (ours.observation, theirs.observation)))


@pytest.mark.parametrize(("library", "name"), [("Jumanji", "Tetris-v0"), ("brax", "fast")])
def test_an_env_with_no_way_to_observe_asks_for_one(library, name):
    with pytest.raises(ValueError, match="Pass observe="):
        LIBRARIES[library].adapt(name).pipe(jf.StartFrom(lambda key, state: state))


def gravities(env):
    return env.params.replace(gravity=jnp.array([[0, 0, -2.0], [0, 0, -30.0]]))


def dampings(env):
    return env.params.replace(dof_damping=jnp.array([[0.0], [9.0]]))


def rulesets(env):
    rules = env.params.ruleset
    tiles = jnp.stack([rules.init_tiles, rules.init_tiles.at[:].set(3)])
    return env.params.replace(ruleset=rules.replace(init_tiles=tiles))


@pytest.mark.parametrize(
    ("make", "table_of"),
    [
        (lambda: jf.from_brax("inverted_pendulum"), gravities),
        (lambda: jf.from_playground("PendulumSwingup"), dampings),
        (lambda: jf.from_xminigrid("XLand-MiniGrid-R1-9x9"), rulesets),
    ],
    ids=["brax", "Playground", "XLand"],
)
def test_a_level_runs_as_the_env_does_on_those_parameters(make, table_of):
    env = make()
    table = table_of(env)

    def observations(env):
        return roll(env, 3)[1].next_observation

    on_level = jax.jit(lambda weights: observations(env.pipe(jf.Levels(table, weights=weights))))
    row = jax.tree.map(lambda x, one: x[1] if np.ndim(x) > np.ndim(one) else x, table, env.params)
    first, second = map(on_level, jnp.eye(2))
    same(second, observations(env.with_params(row)), 1e-4)
    assert not np.allclose(first, second)
