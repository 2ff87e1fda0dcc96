"""Evaluation, advantages, the progress bar, stored data sets and saved statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxframes as jf
from jaxframes.data import dataset
from tests import odd_transforms as odd
from tests.envs import KEY, Clock, Dice, Team, fails_when_run, roll, same
from tests.test_own_transforms import Double, Motion, ToUnitRange


@pytest.mark.slow
@pytest.mark.parametrize(
    "resets",
    [
        [],
        [jf.AutoReset(stagger=True), jf.EpisodicLife(lambda timestep: -timestep.observation)],
        [jf.AutoReset(mode="next_step")],
    ],
    ids=["none", "staggered lives", "next step"],
)
def test_evaluation_is_in_the_tasks_own_terms_and_in_equal_shares(resets):
    env = Clock().pipe(
        jf.TimeLimit(40),
        jf.OnReward(jf.Scale(0.1)),
        jf.FrameSkip(2),
        jf.EpisodeStats(),
        *resets,
        jf.NormalizeReward(0.9),
    )
    env = env.vectorize(3, params={"length": [1, 7, 99]})
    returns, lengths = jf.evaluate(env, None, KEY, 7)
    same((returns, lengths), ([1, 7, 40, 1, 7, 40, 1],) * 2)


def test_evaluation_stops_when_it_is_done_and_applies_the_statistics():
    seen = []

    def policy(key, timestep, calls):
        jax.debug.callback(lambda *x: seen.append(x), calls, timestep.observation)
        return jf.PolicyOutput(0.0, policy_state=calls + 1)

    env = Clock(2).pipe(jf.AutoReset(), jf.Normalize())
    run = jax.jit(lambda env: jf.evaluate(env, policy, KEY, 2, statistics=(1, 4), policy_state=0))
    same(run(env).episode_length, [2, 2])
    jax.effects_barrier()
    same(np.array(seen), [[0, -0.5], [1, 0], [0, -0.5], [1, 0]], 1e-6)
    with pytest.raises(ValueError, match=r"statistics=None, so Normalize\(\) would start from"):
        jf.evaluate(env, None, KEY, 1)


def test_evaluation_starts_afresh_and_scores_each_agent():
    class Coin(Dice):
        def step(self, key, x, action):
            return x, jf.TimeStep.transition(x, x, True)

    returns, _ = jf.evaluate(Coin().pipe(jf.AutoReset(strategy="cached")), None, KEY, 5)
    assert len(set(returns.tolist())) == 5
    env = Team(["a_0", "a_1"]).pipe(jf.GroupAgents())
    returns, _ = jf.evaluate(env, lambda *_: {"a": jnp.array([1.0, 2.0])}, KEY, 2)
    same(returns, {"a_0": [3, 3], "a_1": [6, 6]})


def test_an_evaluation_whose_episodes_never_end():
    with pytest.raises(ValueError, match=r"did not end within max_steps=100000. Put TimeLimit"):
        jf.evaluate(Clock(10**9), None, KEY, 1)
    env = Clock().vectorize(2, params={"length": [3, 4]})
    with fails_when_run("max_steps=3"):
        jax.block_until_ready(jax.jit(lambda: jf.evaluate(env, None, KEY, 2, max_steps=3))())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step", None])
def test_advantages_are_the_discounted_sums_of_errors(mode):
    env = Dice().pipe(*[jf.AutoReset(mode=mode)] if mode else []).vectorize(6)
    steps = jax.device_get(roll(env, 15)[1])
    values = np.where(steps.valid, steps.observation, np.nan)
    next_values = np.where(steps.valid & ~steps.terminated, steps.next_observation, np.nan)
    errors, expected = steps.reward + 0.9 * np.nan_to_num(next_values) - values, np.zeros((15, 6))
    for t, i in np.argwhere(steps.valid):
        for later in range(t, 15):
            expected[t, i] += (0.9 * 0.8) ** (later - t) * errors[later, i]
            if steps.terminated[later, i] or steps.truncated[later, i]:
                break
    rates = {"discount": 0.9, "trace_decay": 0.8}
    same(jf.advantages(steps, values, next_values, **rates), expected, 1e-6)
    by_agent = [{"a": np.stack([x.T, x.T], -1)} for x in (values, next_values)]
    same(jf.advantages(steps.batch_major(), *by_agent, **rates)["a"][..., 1], expected.T, 1e-6)
    with pytest.raises(ValueError, match=r"values is float32\[6, 15\], but the reward is"):
        jf.advantages(steps, values.T, next_values.T, **rates)


def test_advantages_pass_over_an_idle_step_and_stop_at_a_manual_reset():
    flags = {
        "first": [1, 0, 0, 1],
        "valid": [1, 0, 1, 1],
        "terminated": [0] * 4,
        "truncated": [0] * 4,
    }
    flags = {name: np.array(x, bool) for name, x in flags.items()}
    steps = jf.Trajectory(batched=False, reward=np.float32([1, 0, 2, 4]), **flags)
    same(jf.advantages(steps, [0] * 4, [0] * 4, discount=0.5, trace_decay=1), [2, 0, 2, 4])


def test_each_steps_decay_multiplies_the_next_ones_advantage():
    steps = jf.rollout(Clock(), None, KEY, 4)[1]
    gains = jf.advantages(steps, [0] * 4, [0] * 4, discount=0.5, trace_decay=[1, 0, 0.5, 1])
    same(gains, [1.5, 1, 1.25, 1])
    with pytest.raises(ValueError, match=r"trace_decay has shape \(2,\)"):
        jf.advantages(steps, [0] * 4, [0] * 4, discount=0.5, trace_decay=[1, 0])


def test_the_progress_bar_changes_nothing_and_ends_full_on_each_run(capsys):
    env = Dice().pipe(jf.AutoReset())
    run = jax.jit(jax.vmap(lambda key: jf.rollout(env, None, key, 250, progress=True)))
    for _ in range(2):
        result = jax.tree.map(lambda x: x[0], run(jnp.stack([KEY, KEY])))
        jax.effects_barrier()
        shown = capsys.readouterr().err
        assert shown.count(" 0/250") == 1 and "250/250" in shown
    same(result, roll(env, 250), 1e-6)


@pytest.mark.parametrize(
    "stream",
    [
        jf.FrameStack(3, stride=2, padding=-1),
        jf.Chain(jf.freeze(jf.Normalize(), ([0.5, 0.1], [2.0, 3.0])), jf.Delay(1), Motion(2)),
    ],
    ids=["stack", "chain"],
)
@pytest.mark.slow
def test_chosen_indices_give_what_offline_gives(stream, tmp_path):
    rng = np.random.default_rng(0)
    (xs, next_xs), first = rng.random((2, 3, 20, 2), np.float32), rng.random((3, 20)) < 0.2
    np.save(tmp_path / "xs.npy", xs)
    mapped, flat = np.load(tmp_path / "xs.npy", mmap_mode="r"), rng.permutation(60).reshape(6, 10)
    rows = np.unravel_index(flat, (3, 20))
    expected = stream.offline(xs, first, time_axis=1)[rows]
    same(jf.offline_at(stream, mapped, first, flat - 60, time_axis=1), expected, 1e-6)
    following = jax.jit(lambda i: jf.offline_at(stream, xs, first, i, time_axis=1, next_xs=next_xs))
    same(following(rows), stream.offline_next(xs, first, next_xs, time_axis=1)[rows], 1e-6)


def test_chosen_indices_build_nothing_else():
    data = jax.ShapeDtypeStruct((10_000, 64), "uint8"), np.zeros(10_000, bool), np.arange(8)
    program = jax.jit(lambda *data: jf.offline_at(jf.FrameStack(4), *data)).lower(*data)
    assert program.compile().memory_analysis().temp_size_in_bytes < 10_000
    with pytest.raises(ValueError, match="remembers the whole past"):
        jf.offline_at(jf.Smooth(0.5), [1.0], [1], 0)
    with pytest.raises(ValueError, match=r"indices=\[2\] do not index first, of shape \(2,\)"):
        jf.offline_at(jf.FrameStack(2), [1, 2], [1, 0], [2])


def test_statistics_are_fitted_in_chunks(monkeypatch):
    monkeypatch.setattr(dataset, "CHUNK_ELEMENTS", 70)
    rng = np.random.default_rng(0)
    xs, valid = {"x": rng.normal(1e3, 2, (50, 4, 2))}, rng.random((50, 4)) < 0.7
    fitted, real = jf.fit_statistics(jf.Normalize(), xs, valid)["x"], xs["x"][valid]
    same(fitted[:3], (real.mean(0), real.var(0), len(real)), 1e-4)
    same(jf.fit_statistics(ToUnitRange(), real), {"low": real.min(0), "high": real.max(0)}, 1e-6)
    with pytest.raises(ValueError, match=r"valid has shape \(4, 50\), but xs\['x'\] has shape"):
        jf.fit_statistics(jf.Normalize(), xs, valid.T)


def test_stored_data_may_be_a_constant_of_a_jitted_function():
    xs, first = np.float32([1, 2, 6]), np.array([True, False, True])

    def read():
        return (
            jf.offline_at(jf.FrameStack(2), xs, first, np.array([1, 2])),
            jf.future_window(xs, first, 2, indices=np.array([0, 1]))[0],
            jf.fit_statistics(jf.Normalize(), xs).mean,
        )

    same(jax.jit(read)(), ([[1, 2], [6, 6]], [[1, 2], [2, 2]], 3))


def test_training_goes_on_from_saved_statistics_in_another_batch():
    env = Clock().pipe(jf.Normalize(), jf.FrameStack(2))
    saved = jf.get_statistics(roll(env.vectorize(2), 4)[0])
    restored = serialization.msgpack_restore(serialization.to_bytes(saved[0]))
    seen = np.array([*range(5)] * 2 + [0] * 3)
    for statistics in (saved, restored):
        state, timestep = env.vectorize(3).init(KEY, statistics=statistics)
        same(timestep.observation, np.full((3, 2), -seen.mean() / seen.std()), 1e-6)
    assert jf.get_statistics(roll(env.vectorize(3), 2, start=(state, timestep))[0])[0].count == 19
    with pytest.raises(ValueError, match="count=None, so the first new samples would replace"):
        env.init(KEY, statistics=(0.0, 1.0))


@pytest.mark.slow
def test_raw_values_keep_the_contract():
    jf.testing.check_transform(jf.Normalize(keep_raw=True), Dice((2,)))


@pytest.mark.slow
@pytest.mark.third_party
def test_evaluation_and_raw_replay_under_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((4,), ("envs",), devices=jax.devices("cpu"))
    env = Clock(3).pipe(jf.AutoReset(), jf.Normalize(keep_raw=True)).vectorize(4, sharding=mesh)
    replay = jf.Replay(env, 40)
    with jax.set_mesh(mesh):
        key = jax.random.key(0)
        state, start = env.init(key)
        state, timestep = env.step(key, state, jnp.zeros(4))
        buffer = replay.add(replay.init(start), jnp.zeros(4), timestep)
        scaling = {"statistics": jf.get_statistics(state)}
        same(replay.sample(buffer, key, 2, **scaling).next_observation, [1, 1], 1e-6)
        same(jf.evaluate(env, None, key, 5, **scaling).episode_length, [3] * 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "joins",
    [[odd.Join(3)], [jf.FrameSkip(2), odd.Join(3, wipes=True), odd.Join(1), jf.FrameSkip(3)]],
    ids=["plain", "nested"],
)
def test_episodes_that_a_transform_joins_are_scored_as_one(joins):
    env = Clock().pipe(*joins).vectorize(2, params={"length": [2, 3]})
    same(tuple(jf.evaluate(env, None, KEY, 4)), ([6, 9, 6, 9],) * 2)


def test_a_restart_that_evaluation_cannot_follow_is_refused():
    class Hidden(odd.Join):
        def step(self, env, key, state, action):
            return jax.jit(lambda *x: odd.Join.step(self, env, *x))(key, state, action)

    for transforms in ([jf.AutoReset(), odd.Join(2)], [Hidden(2)]):
        with pytest.raises(ValueError, match=r"\(2\) (steps, )?restarts"):
            jf.evaluate(Clock(2).pipe(transforms), None, KEY, 1)


def test_chosen_indices_take_a_subclass_but_no_stream_that_starts_apart():
    same(jf.offline_at(odd.MyDelay(1), [1, 2, 3], [1, 0, 0], [2, 0]), [2, 1])

    class Blank(Double):
        def init(self, x, *, key=None):
            return None, 0 * x

    with pytest.raises(ValueError, match=r"transform=Blank\(\)"):
        jf.offline_at(Blank(), [1.0, 2.0], [1, 0], [1])
