"""The parts of Atari's preprocessing, and the whole on real frames."""

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock, play, roll, same


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [((21, 16), (8, 7)), ((12, 12), (4, 6)), ((5, 9), (5, 2))])
def test_an_area_resize_is_opencvs(old, new):
    image = np.random.default_rng(0).uniform(0, 255, (*old, 3)).astype(np.float32)
    expected = cv2.resize(image, new[::-1], interpolation=cv2.INTER_AREA)
    same(jf.Resize(new, method="area")(image), expected, 1e-4)
    same(jf.Resize(new, method="area", axes=(2, 1))(image.T), expected.T, 1e-4)


def test_an_infinity_reaches_only_the_area_that_covers_it():
    resized = jf.Resize(2, method="area")(jnp.ones((4, 4)).at[1, 2].set(jnp.inf))
    same(resized, [[1, np.inf], [1, 1]])


def flicker(t):
    return {"sprite": (t % 2).astype(jnp.float32), "fuel": 100.0 - t.astype(jnp.float32)}


@pytest.mark.slow
@pytest.mark.parametrize("key", [KEY, jax.random.key(0, impl="rbg")], ids=["threefry", "rbg"])
def test_only_the_chosen_entries_are_pooled_from_the_first_frame_on(key):
    pool = {"max_pool": 2, "pool_entries": "sprite"}
    env = Clock(99, flicker).pipe(jf.NoopReset(6, **pool), jf.FrameSkip(2, **pool)).vectorize(64)
    state, start = env.init(key)
    new, after = env.step(key, state, jnp.zeros(64))
    assert set(state.env.tolist()) == {1, 2, 3, 4, 5, 6}
    for t, timestep in (state.env, start), (new.env, after):
        same(timestep.observation, {"sprite": np.ones(64), "fuel": 100 - np.asarray(t)})


def test_idle_starts_pool_no_further_back_than_the_start():
    state, start = Clock(99, flicker).pipe(jf.NoopReset(4, max_pool=3)).vectorize(32).init(KEY)
    same(start.observation["fuel"], 100 - np.maximum(np.asarray(state.env) - 2, 0))


def test_entries_to_pool_are_checked():
    with pytest.raises(ValueError, match="Pass max_pool=2 too"):
        jf.FrameSkip(4, pool_entries="sprite")
    with pytest.raises(ValueError, match="pixels"):
        Clock(9, flicker).pipe(jf.ActionChunk(2, max_pool=2, pool_entries="pixels"))


def game():
    """It shows 0 to 5. Its lives are 3, 3, 2, 2, 1, 1, and it is then cut short."""

    def add(timestep, t, action):
        return timestep._replace(info=timestep.info | {"lives": 3 - t // 2})

    return Clock(5, truncates=True).pipe(jf.Rewrite(add), jf.EpisodeStats())


@pytest.mark.parametrize(
    "lives", [lambda step: 3 - step.observation // 2, lambda step: step.info["lives"]]
)
def test_a_lost_life_restarts_the_stack_and_the_game_goes_on(lives):
    steps = play(game().pipe(jf.AutoReset(), jf.EpisodicLife(lives), jf.FrameStack(2)), [0.0] * 7)
    same(steps.observation, [[0, 1], [2, 2], [2, 3], [4, 4], [0, 0], [0, 1], [2, 2]])
    same(steps.final_observation[1], [1, 2])
    same((steps.terminated, steps.first), ([0, 1, 0, 1, 0, 0, 1], [0, 1, 0, 1, 1, 0, 1]))
    same(steps.info["episode_return"][steps.info["game_over"]], [5])


def test_with_next_step_resets_a_life_starts_with_an_idle_step():
    life = jf.EpisodicLife(lambda step: step.observation < 2)
    steps = play(game().pipe(jf.AutoReset(mode="next_step"), life, jf.FrameStack(2)), [1.0] * 6)
    same(steps.observation, [[0, 1], [1, 2], [3, 3], [3, 4], [4, 5], [0, 0]])
    same((steps.terminated, steps.valid), ([0, 1, 0, 0, 0, 0], [1, 1, 0, 1, 1, 0]))
    same((steps.reward, steps.info["action"]), ([1, 1, 0, 1, 1, 0],) * 2)


def test_a_new_game_with_fewer_lives_is_no_lost_life():
    def add(timestep, t, action):
        return timestep._replace(info={"lives": t})

    life = jf.EpisodicLife(lambda step: step.info["lives"])
    steps = play(Clock(3, truncates=True).pipe(jf.Rewrite(add), jf.AutoReset(), life), [0.0] * 7)
    assert not steps.terminated.any()


@pytest.mark.slow
def test_lives_keep_the_contract_and_are_stored_compactly():
    life = jf.EpisodicLife(lambda step: step.info["lives"])
    env = game().pipe(jf.AutoReset(), life, jf.FrameStack(3))
    jf.testing.check_env(env, num_steps=7)
    same(roll(env, 9, compact=True)[1].observation[:], roll(env, 9)[1].observation)
    with pytest.raises(ValueError, match="Put it after AutoReset"):
        game().pipe(life)


class Recording(jf.Env):
    action_spec = jf.Discrete(1)

    def __init__(self, frames, rewards):
        self.frames, self.rewards = jnp.asarray(frames), jnp.asarray(rewards, jnp.float32)
        self.observation_spec = jf.Box(0, 255, self.frames.shape[1:], np.uint8)

    def init(self, key):
        return 0, jf.TimeStep.start(self.frames[0])

    def step(self, key, t, action):
        return t + 1, jf.TimeStep.transition(self.frames[t + 1], self.rewards[t])


@pytest.mark.integration
@pytest.mark.parametrize("name", ["Breakout", "SpaceInvaders", "MsPacman"])
def test_the_preset_gives_gymnasiums_frames_on_real_games(name):
    import ale_py
    import gymnasium
    from gymnasium import wrappers

    gymnasium.register_envs(ale_py)
    raw, other = (gymnasium.make(f"{name}NoFrameskip-v4") for _ in range(2))
    peer = wrappers.FrameStackObservation(wrappers.AtariPreprocessing(other, noop_max=0), 4)
    frames, rewards, stacks, totals = [raw.reset(seed=0)[0]], [], [peer.reset(seed=0)[0]], []
    for action in np.random.default_rng(1).integers(raw.action_space.n, size=200):
        stack, total, ended, *_ = peer.step(action)
        if ended:
            break
        stacks.append(stack)
        totals.append(total)
        for frame, reward, *_ in (raw.step(action) for _ in range(4)):
            frames.append(frame)
            rewards.append(reward)

    env = Recording(np.stack(frames), rewards).pipe(jf.atari_preprocessing(max_noops=0))
    _, steps = jax.jit(lambda env: jf.rollout(env, None, KEY, len(totals)))(env)
    assert np.abs(np.asarray(steps.observation, int) - stacks[:-1]).max() <= 1
    assert sum(totals) > 0 and steps.reward.tolist() == totals
