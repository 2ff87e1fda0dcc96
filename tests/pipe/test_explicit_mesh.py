"""Every tool under `jax.set_mesh` of `jax.make_mesh`, beside the same on one device."""

import jax
import jax.numpy as jnp
import pytest

import jaxframes as jf
from tests.envs import KEY, Dice, same

STACK, ROWS = jf.FrameStack(2), [5, 0, 2]


def masked(env, *_):
    state, timestep = jf.step_where(env, KEY, *env.init(KEY), jnp.ones((2, 2)), [False, True])
    return jf.reset_where(env, KEY, state, timestep, jnp.array([True, False]))


def recorded(env, steps, sharding):
    pipe = jf.from_episodes(steps.episodes()).pipe(STACK).vectorize(2, sharding=sharding)
    replay = jf.Replay(pipe, 60, min_episode_length=1)
    return jf.play_back(pipe)[1], replay.sample(replay.fill(pipe), KEY, 4)


def stored(env, steps, _):
    xs, first = steps.action, steps.first
    return (
        STACK.offline(xs, first),
        STACK.offline_next(xs, first, xs + 1),
        STACK.padding_mask(first),
        jf.Smooth(0.5).offline(xs, first),
        jf.future_window(xs, first, 2, padding=0),
        jf.first_from_done(steps.done),
        jf.advantages(steps, steps.reward, steps.reward, discount=0.9, trace_decay=0.5),
        jf.fit_statistics(jf.Normalize(), xs, steps.valid),
        steps.batch_major(),
    )


def minibatches(env, steps, _):
    def at(steps, rows):
        stacks = jf.offline_at(STACK, steps.action, steps.first, rows)
        return stacks, jf.future_window(steps.action, steps.first, 2, indices=rows)

    seen = jf.rollout(env, None, KEY, 4, compact=True)[1].observation
    rebuilt = seen.take(ROWS), seen[:], seen[1, 0], jax.jit(lambda x: x.take(ROWS))(seen)
    return at(steps, ROWS), jax.jit(at)(steps, jnp.array(ROWS)), rebuilt


def scores(env, steps, _):
    state = env.init(KEY)[0]
    nested = env.env.pipe(jf.FrameSkip(2, substeps=True), jf.AutoReset())
    nested = nested.vectorize(2, sharding=env.batch.sharding)
    return (
        jf.evaluate(env, None, KEY, 3),
        jf.from_checkpoint(env, jf.to_checkpoint(env, state)),
        jf.flatten_substeps(jf.rollout(nested, None, KEY, 2)[1]).reward,
    )


LONG = [pytest.param(tool, marks=pytest.mark.slow) for tool in (minibatches, scores)]


@pytest.mark.every_jax
@pytest.mark.parametrize("tool", [masked, recorded, stored, *LONG])
def test_it_gives_the_same(tool):
    def results(sharding):
        env = Dice((2,), 0.3, 0.3).pipe(jf.AutoReset(), STACK).vectorize(2, sharding=sharding)
        return jax.device_get(tool(env, jf.rollout(env, None, jax.random.key(0), 6)[1], sharding))

    expected = results(None)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("envs",), devices=jax.devices("cpu")[:2])):
        same(results(mesh), expected, 1e-5)
