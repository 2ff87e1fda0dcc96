import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, Dice, Team, same

pytestmark = pytest.mark.third_party


def fill(env, replay, num_steps, idle=0.0):
    """The buffer after random steps, the first timestep, and each action and timestep."""

    def step(carry, key):
        state, timestep, buffer = carry
        action = jax.tree.map(
            lambda spec: jax.random.uniform(key, (*timestep.first.shape, *spec.shape)),
            env.action_spec,
        )
        if idle:
            mask = jax.random.uniform(jax.random.fold_in(key, 99), timestep.first.shape) > idle
            state, timestep = jf.step_where(env, key, state, timestep, action, mask)
        else:
            state, timestep = env.step(key, state, action)
        return (state, timestep, replay.add(buffer, action, timestep)), (action, timestep)

    state, start = env.init(jax.random.key(5))
    carry, steps = jax.lax.scan(
        step, (state, start, replay.init(start)), jax.random.split(KEY, num_steps)
    )
    return carry[2], *jax.device_get((start, *steps))


def happened(start, actions, steps, n_step, discount):
    """Every n-step transition by its action, worked out in plain Python."""
    observations = np.concatenate([start.observation[None], steps.observation])
    found = {}
    for t, env in np.argwhere(steps.valid):
        reward = 0
        for k, last in enumerate(t + np.flatnonzero(steps.valid[t:, env])[:n_step]):
            reward += discount**k * steps.reward[last, env]
            if steps.done[last, env]:
                break
        if steps.done[last, env] or k == n_step - 1:
            ended = steps.terminated[last, env]
            successor = steps.final_observation[last, env]
            row = observations[t, env], reward, successor, ended, discount ** (k + 1) * ~ended
            found[actions[t, env].tobytes()] = t, row
    return found


@pytest.mark.parametrize(
    ("mode", "stack", "n_step", "idle"),
    [
        ("same_step", jf.FrameStack(3), 1, 0),
        ("same_step", jf.FrameStack(2, stride=2, padding=-1, concatenate=True), 3, 0),
        ("next_step", jf.FrameStack(3, axis=-1, newest_first=True, padding="zeros"), 2, 0),
        ("same_step", jf.FrameStack(3), 2, 0.2),
        ("same_step", jf.Chain(), 1, 0),
    ],
)
@pytest.mark.every_jax
def test_draws_really_happened_and_are_uniform_after_several_wraps(mode, stack, n_step, idle):
    env = Dice((2,)).pipe(jf.AutoReset(mode=mode), stack).vectorize(3)
    replay = jf.Replay(env, 60, n_step=n_step, discount=0.5, min_episode_length=1)
    buffer, *history = fill(env, replay, 93, idle)
    real, batch = (
        happened(*history, n_step, 0.5),
        jax.device_get(replay.sample(buffer, KEY, 20_000)),
    )
    assert batch.valid.all()
    names = [action.tobytes() for action in batch.action]
    expected = tuple(map(np.array, zip(*(real[name][1] for name in names), strict=True)))
    same((batch.observation, batch.next_observation), (expected[0], expected[2]))
    same((batch.reward, batch.terminated, batch.discount), (expected[1], *expected[3:]), 1e-6)

    counts = collections.Counter(names)
    assert {name for name, (t, _) in real.items() if t >= 93 - 20} == set(counts)
    mean = 20_000 / len(counts)
    assert sum((n - mean) ** 2 / mean for n in counts.values()) < 2 * len(counts)


def drawn(replay, buffer):
    batch = replay.sample(buffer, KEY, 500)
    return np.unique(np.concatenate([batch.observation, batch.next_observation], 1), axis=0)


def test_wrap_around():
    env = Clock(view=lambda t: t + 1).pipe(jf.FrameStack(3))
    replay = jf.Replay(env, 5)
    same(
        drawn(replay, fill(env, replay, 6)[0]),
        np.maximum(np.arange(5)[:, None] + [0, 1, 2, 1, 2, 3], 1),
    )


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("truncates", "options", "final"),
    [(True, {"keep_terminal": False}, 3), (False, {}, 3), (False, {"keep_terminal": False}, 2)],
)
def test_a_successor_is_never_the_next_episodes_start(truncates, options, final):
    env = Clock(3, truncates=truncates).pipe(jf.AutoReset(), jf.FrameStack(2))
    replay = jf.Replay(env, 10, **options)
    same(drawn(replay, fill(env, replay, 4)[0]), [[0, 0, 0, 1], [0, 1, 1, 2], [1, 2, 2, final]])


@pytest.mark.every_jax
def test_episodes_of_one_step_cost_capacity_and_lose_no_final_frame():
    env = Dice((2,), terminate=0.5, truncate=1.0).pipe(jf.AutoReset(), jf.FrameStack(2))
    replay = jf.Replay(env := env.vectorize(2), 80)
    buffer, _, _, steps = fill(env, replay, 99)
    successors = np.unique(replay.sample(buffer, KEY, 999).next_observation[:, -1])
    same(successors, np.unique(steps.final_observation[-21:, :, -1]))


def test_a_start_in_mid_episode_and_a_manual_reset():
    env = Clock().pipe(jf.FrameStack(2))
    replay = jf.Replay(env, 20)
    state, timestep = env.step(KEY, env.init(KEY)[0], 0.0)
    buffer = replay.init(timestep)
    for resets in (False, True, False):
        state, timestep = jf.reset_where(env, KEY, *env.step(KEY, state, 0.0), resets)
        buffer = replay.add(buffer, 0.0, timestep)
    same(drawn(replay, buffer), [[0, 0, 0, 1], [1, 2, 2, 3]])


@pytest.mark.every_jax
def test_groups_and_entries_without_a_stack():
    team = Team(["a_0", "a_1"]).pipe(
        jf.GroupAgents(), jf.AutoReset(), jf.OnEntry("a", jf.FrameStack(2))
    )
    env = team.vectorize(2)
    replay = jf.Replay(env, 40, min_episode_length=3)
    batch = jax.device_get(replay.sample(fill(env, replay, 30)[0], KEY, 50))
    for observation, t in [(batch.observation, 0), (batch.next_observation, 1)]:
        t = batch.observation["world"][:, 0] + t
        same(observation["world"][:, 0], t)
        same(observation["a"][:, 1, :, 0], 100 + np.stack([np.maximum(t - 1, 0), t], 1))
    same(batch.reward["a"], batch.action["a"])


def pixels():
    env = Clock(20, lambda t: jnp.full((84, 84), t, jnp.uint8), truncates=True)
    return env.pipe(jf.AutoReset(), jf.FrameStack(4)).vectorize(4)


@pytest.mark.every_jax
def test_it_takes_a_frame_a_transition_and_adds_in_place():
    env = pixels()
    replay, (_, timestep) = jf.Replay(env, 2_000), env.init(KEY)
    buffer = fill(env, replay, 1_100)[0]
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(buffer))
    assert size / 2_000 < 1.1 * 84 * 84
    assert len(np.unique(jax.jit(lambda x: replay.sample(x, KEY, 40_000).index)(buffer))) == 2_000
    add = jax.jit(replay.add, donate_argnums=0).lower(buffer, jnp.zeros(4), timestep).compile()
    memory = add.memory_analysis()
    assert memory.alias_size_in_bytes > 0.99 * size and memory.temp_size_in_bytes < 0.02 * size


def test_sampling_too_early_cannot_pass_for_data():
    env = Clock().pipe(jf.FrameStack(2))
    replay = jf.Replay(env, 10)
    buffer = replay.init(env.init(KEY)[1])
    assert not replay.can_sample(buffer) and replay.can_sample(fill(env, replay, 1)[0])
    with pytest.raises(ValueError, match="no transition to draw"):
        replay.sample(buffer, KEY, 3)
    batch = jax.jit(replay.sample, static_argnums=2)(buffer, KEY, 3)
    assert not batch.valid.any() and np.isnan([batch.reward, batch.discount]).all()


def test_bad_input():
    with pytest.raises(ValueError, match=r"capacity=16 leaves 4 steps .* at least 20"):
        jf.Replay(pixels(), 16)
    with pytest.raises(ValueError, match=r"Normalize\(\) comes after FrameStack"):
        jf.Replay(pixels().pipe(jf.Normalize()), 100)
    with pytest.raises(ValueError, match="Pass a state from its own init, or from its resize"):
        jf.Replay(pixels(), 100).sample(jf.Replay(pixels(), 80).init(pixels().init(KEY)[1]), KEY, 2)
    with pytest.raises(ValueError, match=r"timestep.observation has shape \(\)"):
        jf.Replay(pixels(), 100).init(Clock().init(KEY)[1])


def test_narrow_rewards_are_summed_widely():
    env = Clock().pipe(jf.OnReward(jf.Cast(jnp.bfloat16)))
    replay = jf.Replay(env, 700, n_step=600, discount=0.999)
    reward = replay.sample(fill(env, replay, 699)[0], KEY, 2).reward
    assert reward.dtype == jnp.bfloat16
    same(reward, [(1 - 0.999**600) / 0.001] * 2, 4e-3)
