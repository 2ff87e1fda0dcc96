"""Later observations of a draw's episode, and sequences within one, against a plain loop."""

import collections
import os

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
        pytest.param("same_step", 0.2, {}, marks=pytest.mark.slow),
        pytest.param("next_step", 0, {"n_step": 3}, marks=pytest.mark.slow),
        pytest.param(
            "next_step",
            0.3,
            {"priority_exponent": 1},
            marks=pytest.mark.slow,
        ),
        pytest.param("same_step", 0, {"sharded": True}, marks=pytest.mark.slow),
        pytest.param(
            "same_step",
            0.2,
            {"sharded": True, "priority_exponent": 1},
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
    replay = jf.Replay(env, 200, min_episode_length=8)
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
    same(batch[:-2], replay.sample(buffer, KEY, 50)[:-2])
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
@pytest.mark.parametrize("seed", range(int(os.environ.get("NUM_REPLAY_SEEDS", 4))))
def test_episodes_of_any_length_are_held_whole_and_drawn_evenly(seed):
    """On a random pipe, against a logged loop."""
    rng = np.random.default_rng(seed)
    mode, n_step = ("same_step", "next_step")[seed % 2], int(rng.integers(1, 5))
    stack = jf.FrameStack(int(rng.integers(1, 5)), stride=int(rng.integers(1, 3)))
    layers = [jf.AutoReset(mode=mode), stack][:: rng.choice([1, -1])]
    env = Tagged(1, (3, 200, 1, 30, 9)[seed % 5]).pipe(*layers).vectorize(3)
    capacity, fewest = int(rng.integers(150, 900)), int(rng.choice([1, 5, 20, 20, 200]))
    replay = jf.Replay(env, capacity, n_step=n_step, min_episode_length=fewest)
    buffer, episodes = collected(env, replay, int(rng.integers(300, 900)))
    batch = jax.device_get(replay.sample(buffer, KEY, 30 * capacity))
    index, rows, counts = np.unique(batch.index, return_index=True, return_counts=True)
    assert stats.chisquare(counts).pvalue > 1e-4
    drawn = {tuple(batch.observation[i, -1]): i for i in rows}
    for (tag, t), i in drawn.items():
        end = min(t + n_step, len(episodes[tag]) - 1)
        same(
            (batch.observation[i], batch.next_observation[i]),
            (episodes[tag][t], episodes[tag][end]),
        )
        same(batch.reward[i], (0.99 ** np.arange(end - t)).sum(), 1e-6)
    # No step is missing between each env's oldest and its newest.
    for i in range(3):
        own = rows[index % 3 == i]
        (tags, times), gaps = batch.observation[own, -1].T, np.diff(batch.index[own]) // 3
        same(gaps, 1 + (mode == "next_step") * (np.diff(tags) != 0))
        assert len(times) >= capacity // 3 // 2 - n_step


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
