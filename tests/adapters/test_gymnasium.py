import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import jaxframes as jf
from jaxframes.data.trajectory import FIELDS
from tests.envs import KEY, Clock, roll, same

MODES = {"SameStep": "same_step", "NextStep": "next_step"}
RECORD = [name for name in FIELDS if name != "env_state"]


class HostClock(gymnasium.Env):
    """`Clock`, which also keeps a list of the actions that it was given."""

    observation_space = spaces.Box(-np.inf, np.inf, (), np.float64)
    action_space = spaces.Box(-10, 10, (), np.float32)

    def __init__(self, length):
        self.length, self.actions = length, []

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.array(0.0), {"left": self.length, "name": "clock"}

    def step(self, action):
        if action == 7:
            raise KeyError("the emulator has no button 7")
        self.actions.append(float(action))
        self.t += 1
        return (
            np.array(float(self.t)),
            1,
            self.t == self.length,
            False,
            {"left": self.length - self.t},
        )


def clocks(mode="SameStep"):
    return SyncVectorEnv([lambda n=n: HostClock(n) for n in (2, 3)], autoreset_mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.every_jax
def test_a_host_pipe_is_the_same_pipe_in_jax_and_runs_each_step_once(mode):
    parts = jf.EpisodeStats(), jf.OnAction(jf.Delay(1)), jf.Normalize(), jf.FrameStack(3)
    host = jf.from_gymnasium(clocks(mode)).pipe(*parts)
    lengths = {"length": np.array([2, 3])}
    pure = Clock().pipe(jf.AutoReset(mode=MODES[mode]), *parts).vectorize(2, params=lengths)
    (carry, ours), (pure_carry, theirs) = roll(host, 9), roll(pure, 9)
    for name in ("observation", "next_observation", "reward", "terminated", "first", "valid"):
        same(getattr(ours, name), getattr(theirs, name), 1e-5)
    same(ours.info["episode_return"], theirs.info["episode_return"])
    same(jf.get_statistics(carry), jf.get_statistics(pure_carry), 1e-5)
    assert set(ours.info) == {"left", "episode_return", "episode_length"}
    assert not ours.info["left"][ours.done].any()
    for i, one in enumerate(host.backend.envs):
        same(np.array(one.actions), theirs.info["action"][:, i][theirs.valid[:, i]], 1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.every_jax
def test_compact_rollouts_and_replay(mode):
    env = jf.from_gymnasium(clocks(mode)).pipe(jf.FrameStack(2))
    same(roll(env, 7, compact=True)[1].observation[:], roll(env, 7)[1].observation)
    replay = jf.Replay(env, 40, min_episode_length=2)
    state, timestep = env.init(KEY)
    buffer = replay.init(timestep)
    for _ in range(8):
        state, timestep = env.step(KEY, state, [0.0, 0.0])
        buffer = replay.add(buffer, [0.0, 0.0], timestep)
    batch = replay.sample(buffer, KEY, 100)
    pairs = {tuple(x) for x in np.hstack([batch.observation, batch.next_observation]).tolist()}
    assert pairs == {(0, 0, 0, 1), (0, 1, 1, 2), (1, 2, 2, 3)}


def test_steps_whose_results_are_unused_still_run_in_order():
    env = jf.from_gymnasium(clocks())

    def twice():
        for action in 1.0, 2.0:
            env.step(KEY, env.init(KEY)[0], jnp.full(2, action))

    jax.jit(twice)()
    jax.effects_barrier()
    assert env.backend.envs[0].actions == [1, 2]


def test_a_host_error_arrives_with_its_cause_and_the_env_can_start_again():
    env = jf.from_gymnasium(clocks())
    with pytest.raises(Exception, match="the emulator has no button 7"):
        jax.block_until_ready(roll(env, 3, policy=lambda *_: jnp.full(2, 7.0)))
    state, _ = env.init(KEY)
    env.step(KEY, state, [0.0, 0.0])
    with pytest.raises(Exception, match="not the latest one"):
        jax.block_until_ready(env.step(KEY, state, [0.0, 0.0]))
    assert roll(env, 2)[1].reward.sum() == 4


class Twice(jf.Transform):
    def step(self, env, key, state, action):
        return super().step(env, key, super().step(env, key, state, action)[0], action)


class OwnReset(jf.Transform):
    def step(self, env, key, state, action):
        inner, timestep = env.step(key, state[0], action)
        inner = jax.tree.map(lambda *x: jnp.where(timestep.done, *x), env.init(key)[0], inner)
        return (inner, None), timestep


@pytest.mark.parametrize("transform", [Twice(), OwnReset()], ids=repr)
def test_a_users_own_skip_or_reset_is_refused_before_the_host_steps(transform):
    env = jf.from_gymnasium(clocks())
    with pytest.raises(ValueError, match="steps, restarts or ends its env after the reset"):
        env.pipe(transform)
    assert env.backend.envs[0].actions == []


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda env: env.pipe(jf.FrameSkip(2)), "cannot decide when one env steps"),
        (lambda env: env.pipe(jf.AutoReset()), "resets itself"),
        (lambda env: env.vectorize(4), "Make the vector env that large"),
        (lambda env: jf.step_where(env, KEY, *env.init(KEY), [0, 0], [1, 0]), "only some"),
        (lambda env: jf.reset_where(env, KEY, *env.init(KEY), [1, 0]), "only some"),
        (lambda env: jf.rollout(env, None, KEY, 1, record="env_state"), "cannot be recorded"),
        (lambda env: env.env.init(KEY), "cannot run alone"),
        (lambda env: jf.to_gymnax(env), "Use rollout"),
    ],
)
def test_what_a_host_env_cannot_take_is_refused(use, reason):
    with pytest.raises(ValueError, match=f"runs on the host.*{reason}"):
        use(jf.from_gymnasium(clocks()))


def test_what_is_no_auto_resetting_vector_env_is_refused():
    with pytest.raises(TypeError, match="make_vec"):
        jf.from_gymnasium(HostClock(2))
    with pytest.raises(ValueError, match="autoreset_mode='Disabled'"):
        jf.from_gymnasium(clocks("Disabled"))


def test_an_entry_may_begin_with_an_underscore_as_gymnasiums_flags_do():
    class Private(HostClock):
        def reset(self, **options):
            return super().reset()[0], {"_score": 0}

        def step(self, action):
            return *super().step(action)[:4], {"_score": 10 * self.t}

    env = jf.from_gymnasium(SyncVectorEnv([lambda: Private(5)]))
    same(roll(env, 2, policy=lambda *_: jnp.zeros(1))[1].info, {"_score": [[10], [20]]})


def test_each_env_keeps_its_own_mode():
    first, second = clocks("SameStep"), clocks("NextStep")
    assert [jf.from_gymnasium(env).reset_mode for env in (first, second)] == list(MODES.values())


def follows_by_hand(make, num_steps, seeded=True):
    """Asserts that a rollout is what a second copy of the vector env gives for its actions."""
    env, peer = jf.from_gymnasium(make()), make()
    seed = int(jax.random.randint(KEY, (), 0, 2**30, jnp.int32))
    start = env.init(KEY)
    steps = jax.device_get(roll(env, num_steps, start=start, record=RECORD)[1])
    peer.reset()
    observation, info = peer.reset(seed=seed if seeded else None)
    for t in range(num_steps):
        same(jax.tree.map(lambda x, t=t: x[t], steps.observation), observation, 1e-6)
        if "action_mask" in info:
            same(steps.action_mask[t], info["action_mask"])
        observation, reward, terminated, truncated, info = peer.step(steps.action[t])
        same(
            (steps.reward[t], steps.terminated[t], steps.truncated[t]),
            (reward, terminated, truncated),
            1e-6,
        )
        for i in np.flatnonzero(terminated | truncated) if "final_obs" in info else []:
            same(
                jax.tree.map(lambda x, t=t, i=i: x[t, i], steps.next_observation),
                info["final_obs"][i],
                1e-6,
            )
    assert steps.done.any()
    return steps


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["Blackjack-v1", "Pendulum-v1", "Taxi"])
@pytest.mark.every_jax
def test_gymnasiums_own_envs(name, mode):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 4}
    name = next(known for known in gymnasium.registry if known.startswith(name))
    follows_by_hand(lambda: gymnasium.make_vec(name, 3, "sync", **options), 10)


@pytest.mark.integration
@pytest.mark.parametrize("mode", MODES)
def test_ale(mode):
    from ale_py.vector_env import AtariVectorEnv

    steps = follows_by_hand(lambda: AtariVectorEnv("breakout", 3, autoreset_mode=mode), 300)
    # In same-step mode ALE keeps no final info, so an ending shows the next game's.
    assert set(steps.info["lives"][steps.terminated]) == {5 if mode == "SameStep" else 0}
    with pytest.raises(ValueError, match="batch_size=4"):
        jf.from_gymnasium(AtariVectorEnv("breakout", 4, batch_size=2))


@pytest.mark.integration
@pytest.mark.parametrize("name", ["CartPole-v1", "Pong-v5"])
def test_envpool(name):
    import envpool

    options = {"num_envs": 3, "seed": 0, "max_episode_steps": 15}
    follows_by_hand(lambda: envpool.make_gymnasium(name, **options), 40, seeded=False)
    with pytest.raises(ValueError, match="batch_size=4"):
        jf.from_gymnasium(envpool.make_gymnasium(name, num_envs=4, batch_size=2))


@pytest.mark.integration
def test_a_dqn_loop_on_ale_keeps_about_one_frame_a_transition():
    import flax.linen as nn
    import optax
    from ale_py.vector_env import AtariVectorEnv

    games = AtariVectorEnv("breakout", 4, stack_num=1, autoreset_mode="SameStep")
    life = jf.EpisodicLife(lambda timestep: timestep.info["lives"])
    env = jf.from_gymnasium(games).pipe(life, jf.FrameStack(4, concatenate=True))
    replay, optimizer = jf.Replay(env, 2000), optax.adam(1e-4)
    network = nn.Sequential(
        [lambda x: x.reshape(len(x), -1) / 255, nn.Dense(8), nn.relu, nn.Dense(4)]
    )

    def loss(params, batch):
        value = network.apply(params, batch.observation)[jnp.arange(16), batch.action]
        target = batch.reward + batch.discount * network.apply(params, batch.next_observation).max(
            -1
        )
        return jnp.mean((value - jax.lax.stop_gradient(target)) ** 2)

    def step(carry, key):
        params, moments, state, timestep, buffer = carry
        action = jax.random.categorical(key, network.apply(params, timestep.observation))
        state, timestep = env.step(key, state, action)
        buffer = replay.add(buffer, action, timestep)
        error, gradient = jax.value_and_grad(loss)(params, replay.sample(buffer, key, 16))
        change, moments = optimizer.update(gradient, moments)
        params = optax.apply_updates(params, change)
        return (params, moments, state, timestep, buffer), (error, timestep.terminated)

    state, timestep = env.init(KEY)
    params = network.init(KEY, timestep.observation)
    carry = params, optimizer.init(params), state, timestep, replay.init(timestep)
    (*_, buffer), (errors, lost) = jax.lax.scan(step, carry, jax.random.split(KEY, 600))
    assert np.isfinite(errors).all() and lost.sum() > 10
    assert buffer.num_added == 600
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(buffer)) / 2000 < 1.1 * 84 * 84
