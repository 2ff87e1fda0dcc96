"""`LastFinite` and `BlendChunks` on awkward values. The property tests cover episode boundaries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.deploy.robots import Plant
from tests.envs import KEY, same

NAN, INF = np.nan, np.inf


def test_each_element_keeps_its_own_last_value_and_integers_pass():
    xs = {"b": np.float16([[NAN, 1], [2, INF], [-INF, NAN], [NAN, 3]]), "a": np.arange(4)}
    ys = jf.LastFinite({"b": [7, 8], "a": 0.5}).offline(xs, first=[1, 0, 0, 1])
    same(ys, {"a": [0, 1, 2, 3], "b": [[7, 1], [2, 1], [2, 1], [7, 3]]})
    assert ys["b"].dtype == np.float16


def test_the_spec_holds_the_initial_value():
    spec = jf.LastFinite().output_spec({"x": jf.Box(1, 2), "n": jf.Box(1, 2, dtype=int)})
    assert spec == {"x": jf.Box(0, 2), "n": jf.Box(1, 2, dtype=int)}


def commands(blend, chunks, plant=None):
    env = (plant or Plant()).pipe(blend)
    state, _ = env.init(KEY)
    for chunk in chunks:
        state, _ = env.step(KEY, state, chunk)
    return env.backend_state(state)["log"][: len(chunks)]


def both(chunks):
    return np.repeat(np.float32(chunks)[..., None], 2, -1)


def test_the_oldest_chunk_weighs_most_in_a_sweep_over_the_decay():
    chunks = both([[0, 0, 9], [0, 3, 0], [6, 0, 0]])
    decays = jnp.array([0, np.log(2), INF, -INF, 200])
    run = jax.jit(jax.vmap(lambda decay: commands(jf.BlendChunks(3, decay=decay), chunks)[2, 0]))
    same(run(decays), [6, (9 + 3 / 2 + 6 / 4) / 1.75, 9, 6, 9], 1e-6)


def test_odd_values_reach_only_the_steps_that_they_speak_for():
    chunks = both([[1, INF], [1, NAN], [1, 3e38], [3e38, 2], [4, 0]])
    expected = np.float32([1, INF, NAN, 3e38, 3])
    same(commands(jf.BlendChunks(2, decay=0), chunks)[:, 0], expected, equal_nan=True)


@pytest.mark.slow
def test_narrow_actions_are_rounded_once():
    spec = jf.Box(shape=(2,), dtype=jnp.bfloat16)
    plant, chunks = Plant(action_spec=spec, motors=lambda a: a.astype(float)), np.ones((16, 16, 2))
    chunks[0] = 0
    same(commands(jf.BlendChunks(16, decay=0), chunks, plant)[-1, 0], 15 / 16)


@pytest.mark.slow
def test_a_groups_chunks_follow_its_agent_axis():
    names = "arm_0", "arm_1"
    plant = Plant(
        lambda x: dict.fromkeys(names, x),
        dict.fromkeys(names, jf.Box(-9, 9, ())),
        lambda a: jnp.stack([a[name] for name in names]),
        agents=names,
    )
    chunks = [{"arm": [[1, 2, 0], [3, 4, 0]]}, {"arm": [[4, 0, 0], [8, 0, 0]]}]
    same(
        commands(jf.BlendChunks(3, decay=0), chunks, plant.pipe(jf.GroupAgents())), [[1, 3], [3, 6]]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform", [jf.BlendChunks(3), jf.BlendChunks(1), jf.OnAction(jf.LastFinite())], ids=repr
)
def test_contract(transform):
    jf.testing.check_transform(transform, Plant())


@pytest.mark.slow
def test_the_streams_contract():
    jf.testing.check_transform(jf.LastFinite(0.5), {"x": jf.Box(shape=(2,)), "n": jf.Discrete(3)})


ERRORS = {
    r"initial=nan": lambda: jf.LastFinite(NAN),
    r"initial=\[0, inf\] is not finite": lambda: jf.LastFinite([0, INF]),
    r"initial=None is not a number": lambda: jf.LastFinite(None),
    r"initial=.* does not fit the dtype float16": lambda: jf.LastFinite(1e9).init(np.float16(1)),
    r"initial has shape \(2,\)": lambda: Plant().pipe(jf.LastFinite([0, 0])),
    r"n=0 is out of range": lambda: jf.BlendChunks(0),
    r"decay=nan": lambda: jf.BlendChunks(2, decay=NAN),
    r"decay has shape \(2,\)": lambda: jf.BlendChunks(2, decay=[0, 1]),
    r"takes means, but action is Discrete\(2\)": lambda: Plant(action_spec=jf.Discrete(2)).pipe(
        jf.BlendChunks(2)
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()
