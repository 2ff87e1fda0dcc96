"""Later observations of a draw's episode, and sequences within one, against a plain loop."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxframes as jf
from tests.envs import KEY, same


class Tagged(jf.Env):
    """Shows a number that is drawn for each episode, and its steps so far."""

    observation_spec, action_spec = jf.Box(shape=(2,), dtype=jnp.int32), jf.Discrete(2)

    def __init__(self, shortest=1, longest=45):
        self.shortest, self.longest = shortest, longest

    def init(self, key):
        x = jnp.stack([jax.random.randint(key, (), 0, 2**30), jnp.int32(0)])
        return x, jf.TimeStep.start(x)

    def step(self, key, x, action):
        x = x.at[1].add(1)
        ends, is_cut = (
            x[1] >= self.shortest + x[0] % (self.longest - self.shortest + 1),
            x[0] % 3 == 0,
        )
        return x, jf.TimeStep.transition(x, 1, ends & ~is_cut, ends & is_cut)


def collected(env, replay, num_steps, idle=0.0):
    """The buffer, and for each episode the observations that the env gave, in order."""

    def step(carry, key):
        state, before, buffer = carry
        action, draws = jnp.zeros(env.num_envs, int), jax.random.uniform(key, (2, env.num_envs))
        state, after = jf.step_where(env, key, state, before, action, draws[0] >= idle)
        state, after = jf.reset_where(env, key, state, after, draws[1] < idle / 10)
        return (state, after, replay.add(buffer, action, after)), (before.observation, after)

    def run():
        state, timestep = env.init(KEY)
        return jax.lax.scan(
            step, (state, timestep, replay.init(timestep)), jax.random.split(KEY, num_steps)
        )

    (*_, buffer), (seen, steps) = jax.jit(run)()
    episodes, (seen, steps) = collections.defaultdict(list), jax.device_get((seen, steps))
    for before, after in zip(seen[steps.valid], steps.final_observation[steps.valid], strict=True):
        known = episodes[int(before[-1, 0])]
        known += [after] if known else [before, after]
    return buffer, episodes


@pytest.mark.parametrize(
    ("mode", "idle", "options"),
    [
        pytest.param("same_step", 0.2, {"keep_terminal": True}, marks=pytest.mark.every_jax),
        pytest.param("next_step", 0, {"n_step": 3}, marks=pytest.mark.every_jax),
        pytest.param(
            "next_step",
            0.3,
            {"keep_terminal": True, "priority_exponent": 1},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "same_step", 0, {"keep_terminal": True, "sharded": True}, marks=pytest.mark.slow
        ),
        pytest.param(
            "same_step",
            0.2,
            {"keep_terminal": True, "sharded": True, "priority_exponent": 1},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_futures_and_sequences_match_a_plain_loop(mode, idle, options):
    options = dict(options)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "envs") if options.pop("sharded", 0) else None
    env = (
        Tagged()
        .pipe(jf.AutoReset(mode=mode), jf.FrameStack(3, stride=2))
        .vectorize(4, sharding=mesh)
    )
    replay = jf.Replay(env, 4 * 70, min_episode_length=1, **options)
    buffer, episodes = collected(env, replay, 165, idle)  # The ring wraps twice.
    for future in "final", 0.9:
        batch = jax.device_get(replay.sample(buffer, KEY, 400, future=future))
        assert (
            batch.valid.all() and batch.future_offset.min() == 1 and batch.future_offset.max() > 16
        )
        for now, later, offset in zip(
            batch.observation, batch.future_observation, batch.future_offset, strict=True
        ):
            (tag, t) = now[-1]
            assert (later == episodes[tag][t + offset]).all()
            assert future != "final" or t + offset == len(episodes[tag]) - 1
    runs = replay.sample_sequences(buffer, KEY, 100, 6, within_episode=True)
    assert runs.valid[:, 0].all() and not runs.first[:, 1:].any() and runs.done[:, -1].any()
    assert (runs.next_observation[..., -1, 0] == runs.observation[:, :1, -1, 0]).all()


@pytest.fixture(scope="module")
def of_eight():
    env = Tagged(8, 8).pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(2)
    replay = jf.Replay(env, 200, keep_terminal=True, min_episode_length=8)
    return replay, collected(env, replay, 80)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("future", "discount"), [("uniform", 1), (1, 1), (0.6, 0.6), (0.999, 0.999)]
)
def test_offsets_pass_a_chi_squared_test(future, discount, of_eight):
    batch = of_eight[0].sample(of_eight[1], KEY, 40_000, future=future)
    cells = [(t, k) for t in range(8) for k in range(1, 9 - t)]
    counts = collections.Counter(
        zip(batch.observation[:, -1, 1].tolist(), batch.future_offset.tolist(), strict=True)
    )
    shares = [discount**k / sum(discount**j for j in range(1, 9 - t)) / 8 for t, k in cells]
    assert set(counts) == set(cells)
    assert stats.chisquare([counts[x] for x in cells], 40_000 * np.array(shares)).pvalue > 0.001


@pytest.mark.slow
def test_a_future_leaves_the_draw_as_it_is_and_whole_episodes_can_be_drawn(of_eight):
    replay, buffer = of_eight
    batch = jax.jit(lambda discount: replay.sample(buffer, KEY, 50, future=discount))(0.0)
    same(batch[:7], tuple(replay.sample(buffer, KEY, 50)))
    same(batch.future_observation, batch.next_observation)
    assert replay.sample_sequences(buffer, KEY, 50, 8, within_episode=True).first[:, 0].all()
    with pytest.raises(ValueError, match="as many steps as the sequence"):
        replay.sample_sequences(buffer, KEY, 2, 9, within_episode=True)


@pytest.mark.slow
def test_raw_futures_are_scaled_as_the_rest():
    env = Tagged(4, 9).pipe(
        jf.AutoReset(mode="next_step"), jf.Normalize(keep_raw=True), jf.FrameStack(2)
    )
    replay = jf.Replay(env := env.vectorize(2), 200)
    buffer, statistics = collected(env, replay, 30)[0], ((np.zeros(2), np.full(2, 4.0)),)
    batch = replay.sample(buffer, KEY, 50, future="uniform", statistics=statistics)
    steps = batch.observation[:, -1, 1] + batch.future_offset.astype(float) / 2
    same(batch.future_observation[..., 1], jnp.stack([steps - 0.5, steps], 1), 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Episodes are shorter")
def test_lost_final_frames_warn_and_are_no_futures():
    env = Tagged(3, 3).pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(2)
    replay = jf.Replay(env, 80, keep_terminal=True)
    buffer, episodes = collected(env, replay, 30)
    with pytest.warns(UserWarning, match="futures stop a step short"):
        batch = jax.device_get(replay.sample(buffer, KEY, 50, future="final"))
        jax.effects_barrier()
    for (tag, t), later, offset in zip(
        batch.observation[:, -1], batch.future_observation, batch.future_offset, strict=True
    ):
        same(later, episodes[tag][t + offset])


@pytest.mark.parametrize(
    ("keep", "future", "message"),
    [
        (False, "final", "keep_terminal=True"),
        (True, "last", "unknown"),
        (True, 1.5, "out of range"),
        (True, True, "unknown"),
    ],
)
def test_errors(keep, future, message):
    replay = jf.Replay(Tagged().pipe(jf.AutoReset()), 40, keep_terminal=keep)
    with pytest.raises(ValueError, match=message):
        replay.sample(None, KEY, 1, future=future)
