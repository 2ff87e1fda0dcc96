"""What takes a trajectory checks its axes, and what means one number refuses an array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, same

RATES = {"discount": 1.0, "trace_decay": 1.0}


def over_seeds(env, **options):
    run = jax.vmap(lambda key: jf.rollout(env, None, key, 3, **options)[1])
    return jax.jit(run)(jax.random.split(KEY, 2))


@pytest.fixture(scope="module")
def compact():
    env = Clock().pipe(jf.FrameSkip(1, substeps=True), jf.FrameStack(2)).vectorize(3)
    return over_seeds(env, compact=True)


@pytest.mark.slow
def test_an_axis_of_seeds_is_refused(compact):
    single = over_seeds(Clock(), record=["reward", "valid", "terminated", "truncated"])
    same(jax.vmap(lambda x: jf.advantages(x, [0] * 3, [0] * 3, **RATES))(single), [[3, 2, 1]] * 2)
    for use in (
        lambda: jf.advantages(single, np.zeros((2, 3)), np.zeros((2, 3)), **RATES),
        lambda: jf.advantages(compact, compact.reward, compact.reward, **RATES),
        lambda: jf.flatten_substeps(compact),
        lambda: jf.plot.episodes(single),
        lambda: jf.plot.film_strip(compact),
        compact.batch_major,
        lambda: compact.observation[1, 2, 0],
        lambda: compact.observation.take([0]),
    ):
        with pytest.raises(ValueError, match=r"(?s)seeds.*jax.vmap|jax.vmap.*seeds"):
            use()
    same(jax.vmap(lambda x: x[2, 0])(compact.observation), [[1, 2]] * 2)


@pytest.mark.parametrize(
    "change",
    [lambda x: x[:2], lambda x: x[1:], lambda x: np.delete(x, 1, 0)],
    ids=["head", "tail", "gap"],
)
def test_a_compact_record_that_was_cut_along_time_is_refused(compact, change):
    steps = jax.tree.map(lambda x: np.asarray(x)[0], compact)
    with pytest.raises(ValueError, match="cut or indexed along time"):
        jax.tree.map(change, steps).observation[1, 0]
    same(jax.tree.map(lambda x: x[:, 1:], steps).observation[2], [[1, 2]] * 2)
    same(jax.jit(lambda x: jax.tree.map(lambda x: x[1:], x).observation[1, 0])(steps), [1, 2])


def test_a_compact_record_with_no_stack_is_an_array_like_any_other():
    steps = over_seeds(Clock(), compact=True)
    same(jax.tree.map(lambda x: x[:, 1:], steps).observation[1], [1, 2])


def test_a_discount_for_each_step():
    flags = dict.fromkeys(["terminated", "truncated"], np.zeros((3, 3), bool))
    ones = np.ones((3, 3), np.float32)
    steps = jf.Trajectory(batched=True, reward=ones, valid=ones > 0, **flags)
    by_step = np.float32([[1] * 3, [0.5] * 3, [0] * 3])
    same(
        jf.advantages(steps, 0 * ones, 0 * ones, discount=by_step, trace_decay=1).T[0],
        [2.5, 1.5, 1],
    )
    for rates in ({"discount": by_step[:, 0]}, {"trace_decay": by_step[:, 0]}):
        with pytest.raises(ValueError, match=rf"{next(iter(rates))} has shape .* Pass one number"):
            jf.advantages(steps, ones, ones, **RATES | rates)


ONE_NUMBER = [
    ("discount", lambda x: jf.Replay(Clock(), 9, discount=x)),
    ("priority_exponent", lambda x: jf.Replay(Clock(), 9, priority_exponent=x)),
    ("discount", jf.NormalizeReward),
    ("epsilon", lambda x: jf.NormalizeReward(0.9, epsilon=x)),
    ("clip", lambda x: jf.NormalizeReward(0.9, clip=x)),
    ("max_magnitude", lambda x: Clock().pipe(jf.Normalize(max_magnitude=x))),
    ("epsilon", lambda x: Clock().pipe(jf.Normalize(epsilon=x))),
    ("discount", lambda x: jf.ActionChunk(2, discount=x)),
    ("probability", jf.Sticky),
    ("value", lambda x: jf.AgentIndicator(value=x)),
    ("num_steps", jf.TimeLimit),
]


@pytest.mark.parametrize(("name", "build"), ONE_NUMBER)
def test_an_array_for_one_number_is_refused(name, build):
    for run in (build, jax.jit(build)):
        with pytest.raises(ValueError, match=name):
            run(jnp.array([1, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("has_reset", [True, False])
def test_a_compact_record_that_is_shuffled_along_time_stays_right(has_reset):
    entries = jf.OnEntry("a", jf.FrameStack(3)), jf.OnEntry("b", jf.FrameStack(2))
    clock = Clock(view=lambda t: dict.fromkeys("abc", t.astype(float)))
    env = clock.pipe(*[jf.AutoReset()] * has_reset, *entries).vectorize(
        2, params={"length": [4, 9]}
    )

    def shuffled(compact):
        steps = jf.rollout(env, None, KEY, 8, compact=compact, record="observation")[1]
        return jax.tree.map(lambda x: jax.random.permutation(KEY, x), steps).observation

    same(jax.jit(lambda: shuffled(True)[:])(), jax.jit(lambda: shuffled(False))())
