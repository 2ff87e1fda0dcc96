"""Levels that are seeds or stored states, and a curriculum's first level."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxframes as jf
from tests.envs import KEY, DrawnSlope, Slope, roll, same, standing, windy

SEEDS = np.array([7, 2**32 - 1, 0])
BANK = {"t": [0, 1, 0], "x": np.array([0.25, 0.5, 0.75])}


def in_turn(key, level, timestep):
    return (level + 1) % 3


def bank(**options):
    return jf.Levels(states=BANK, observe=Slope().observe, **options)


def run(env, num_steps):
    return jax.device_get(roll(env, num_steps, policy=standing)[1])


def starts(env, seeds):
    return np.stack([env.init(jax.random.key(int(seed)))[1].observation for seed in seeds])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "env"),
    [
        (3, Slope()),
        (SEEDS, DrawnSlope(windy)),
        pytest.param([5, -1, 9], Slope(), marks=pytest.mark.slow),
        pytest.param(jnp.array([4, 3, 2], jnp.uint8), Slope(), marks=pytest.mark.slow),
    ],
)
def test_an_episode_starts_from_its_seeds_key(seeds, env):
    steps = run(env.pipe(jf.Levels(seeds=seeds), jf.AutoReset()).vectorize(8), 6)
    expected = starts(env, range(3) if isinstance(seeds, int) else seeds)
    levels = steps.info["level"][steps.first]
    assert set(levels) == {0, 1, 2}
    same(steps.observation[steps.first], expected[levels], 1e-6)


@pytest.mark.parametrize("levels", [jf.Levels(seeds=3, advance=in_turn), bank(advance=in_turn)])
def test_a_level_holds_for_a_trial_before_it(levels):
    places = run(Slope(1).pipe(jf.Trial(2), levels, jf.AutoReset()), 6).observation[:, 1]
    same(places[::2], places[1::2])
    assert len(set(places)) == 3


def test_a_stack_beneath_a_bank_holds_only_its_start_and_other_moves_follow():
    shifted = jf.StartFrom(lambda key, s: s | {"x": s["x"] + 1}, observe=Slope().observe)
    steps = run(Slope().pipe(jf.FrameStack(2), shifted, bank(advance=in_turn), jf.AutoReset()), 5)
    same(steps.observation[steps.first][..., 1], [[1.25] * 2, [1.5] * 2, [1.75] * 2])
    assert steps.info["level"].tolist() == [0, 0, 1, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("levels", [jf.Levels(seeds=3, weights=[1, 0, 0]), bank(advance=in_turn)])
def test_evaluation_plays_each_in_turn(levels):
    env = Slope().pipe(levels).vectorize(2)
    scores = jax.jit(
        lambda: jf.evaluate(env, standing, KEY, 6, record=["final_observation", "info"])
    )()
    assert scores.info["level"].tolist() == [0, 1, 2] * 2
    places = BANK["x"] if levels.seeds is None else starts(Slope(), range(3))[:, 1]
    same(scores.final_observation[:, 1], np.tile(places, 2))


def test_weights_draw_the_first_level_of_a_curriculum():
    levels = jf.Levels(seeds=3, weights=[0, 1, 1], advance=in_turn)
    drawn = run(Slope(1).pipe(levels, jf.AutoReset()).vectorize(40), 3).info["level"]
    assert set(drawn[0]) == {1, 2}
    same(drawn[1:], (drawn[:-1] + 1) % 3)


@pytest.mark.slow
def test_new_seeds_and_states_may_be_traced_swept_and_sharded():
    def places(seeds, x):
        def first(levels):
            env = Slope().pipe(levels, jf.AutoReset(strategy="lazy"))
            env = env.vectorize(4, sharding=Mesh(jax.devices(), "envs"))
            return jf.rollout(env, standing, KEY, 3)[1].observation[2, 0, 1]

        states = {"t": jnp.zeros(1, int), "x": x}
        return first(jf.Levels(seeds=seeds)), first(
            jf.Levels(states=states, observe=Slope().observe)
        )

    swept = jax.jit(jax.vmap(places))(jnp.array([[3], [4]]), jnp.array([[0.5], [0.25]]))
    same(swept, (starts(Slope(), [3, 4])[:, 1], [0.5, 0.25]))


def test_a_checkpoint_goes_on_with_more_seeds():
    few, many = (Slope().pipe(jf.Levels(seeds=n), jf.AutoReset()).vectorize(2) for n in (3, 10**9))
    state = few.init(KEY)[0]
    same(jf.from_checkpoint(many, jf.to_checkpoint(few, state)), state)


@pytest.mark.slow
@pytest.mark.parametrize("levels", [jf.Levels(seeds=3), bank(weights=[1, 2, 3], advance=in_turn)])
def test_they_keep_the_contract(levels):
    jf.testing.check_transform(levels, Slope())


@pytest.mark.integration
@pytest.mark.parametrize(
    "make",
    [
        lambda: jf.from_jumanji("Snake-v1"),
        lambda: jf.from_pgx("2048"),
        lambda: jf.from_navix("Navix-Empty-Random-5x5-v0"),
        lambda: jf.from_jaxmarl("MPE_simple_spread_v3"),
    ],
)
def test_seeds_serve_envs_without_parameters(make):
    env = make()
    pipe = env.pipe(jf.Levels(seeds=[11, 12], weights=[0, 1]), jf.TimeLimit(1), jf.AutoReset())
    later = jax.tree.map(lambda x: x[1, 1], roll(pipe.vectorize(2), 2)[1].observation)
    same(later, env.init(jax.random.key(12))[1].observation, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"seeds": 3, "states": BANK}, r"given \['seeds', 'states'\]"),
        ({"seeds": 2.5}, "seeds=2.5 is not of integers"),
        ({"seeds": [1.0, 2.0]}, "seeds=.* is not of integers"),
        ({"seeds": True}, "seeds=True is not of integers"),
        ({"seeds": "12"}, "seeds='12' is not of integers"),
        ({"seeds": jax.random.split(KEY)}, "(?s)seeds=.* is not of integers"),
        ({"seeds": 0}, "seeds=0 is out of range"),
        ({"seeds": np.zeros((2, 2), int)}, r"seeds has shape \(2, 2\)"),
        ({"seeds": [1, 2**40]}, "seeds has values from 1 to"),
        ({"seeds": 3, "weights": [1, 2]}, "there are 3 levels"),
        ({"seeds": 3, "observe": abs}, "is for states="),
        ({"states": {"t": [0, 0], "x": [0.0] * 3}}, r"states\['t'\] has 2 rows"),
        ({"states": {"t": 0, "x": [0.0] * 3}}, r"states\['t'\] has no rows"),
        ({"states": {"x": [0.0] * 3}, "observe": abs}, "a row of states"),
        ({"states": BANK}, r"Levels\(states=...\) needs the first observation"),
    ],
)
def test_errors(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Slope().pipe(jf.Levels(**options))
