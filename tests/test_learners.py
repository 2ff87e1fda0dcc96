"""The learners' advantages and targets, against plain loops over both kinds of ending."""

import contextlib
import functools
import io
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, same
from tests.test_docs import ROOT, blocks

pytestmark = [pytest.mark.integration, pytest.mark.third_party]


def script(name):
    return runpy.run_path(ROOT / "notebooks" / f"{name}.py")


def plain_advantages(steps, env, rewards, values, following, discount, decay):
    gains, later = np.zeros(rewards.shape), 0
    for t in reversed(range(len(rewards))):
        future = 0 if steps.terminated[t, env] else following[t]
        later = 0 if steps.terminated[t, env] or steps.truncated[t, env] else later
        later = gains[t] = rewards[t] + discount * future - values[t] + discount * decay * later
    return gains


def assert_both_endings(steps):
    assert steps.terminated.any() and (steps.truncated & ~steps.terminated).any()


def test_recurrent_ppo_values_each_successor_with_its_own_episodes_memory():
    ppo = script("recurrent_ppo")
    env = jf.from_gymnax("CartPole-v1").pipe(jf.TimeLimit(14), jf.AutoReset()).vectorize(8)
    start = jf.Carry(*env.init(KEY), jnp.zeros((8, ppo["MEMORY"])))
    network = ppo["ActorCritic"]()
    params = network.init(KEY, start.policy_state, *start.timestep[:2])
    apply = jax.jit(functools.partial(network.apply, params))
    _, steps, gains = jax.device_get(ppo["collect"](env, apply, KEY, start))
    assert_both_endings(steps)

    def value_after(history):
        memory = np.zeros(ppo["MEMORY"], np.float32)
        for x in history:
            memory, (_, value) = apply(memory, x, np.False_)
        return value

    for n in range(8):
        history, values, following = [], [], []
        for t in range(len(gains)):
            history.append(steps.observation[t, n])
            values.append(value_after(history))
            following.append(value_after([*history, steps.next_observation[t, n]]))
            history = [] if steps.done[t, n] else history
        factors = ppo["DISCOUNT"], ppo["TRACE_DECAY"]
        expected = plain_advantages(steps, n, steps.reward[:, n], values, following, *factors)
        np.testing.assert_allclose(gains[:, n], expected, atol=1e-4)


@pytest.mark.parametrize("is_central", [True, False])
def test_mappo_gives_each_agent_its_own_advantages(is_central):
    mappo = script("mappo")

    def stray(timestep, state, action):
        return timestep._replace(terminated=state.p_pos[0, 0] > 0.6)

    env = jf.from_jaxmarl("MPE_simple_spread_v3")
    env = env.pipe(jf.Rewrite(stray), jf.GroupAgents(), jf.AutoReset()).vectorize(8)
    start, network = jf.Carry(*env.init(KEY)), mappo["ActorCritic"](is_central)
    apply = jax.jit(functools.partial(network.apply, network.init(KEY, start[1].observation)))
    _, steps, gains, targets = jax.device_get(mappo["collect"](env, apply, KEY, start))
    assert_both_endings(steps)
    for n in range(8):
        values, following = (
            np.asarray(apply({"agent": x["agent"][:, n]})[1])
            for x in (steps.observation, steps.next_observation)
        )
        rewards, factors = steps.reward["agent"][:, n], (mappo["DISCOUNT"], mappo["TRACE_DECAY"])
        expected = plain_advantages(steps, n, rewards, values, following, *factors)
        np.testing.assert_allclose(gains[:, n], expected, atol=1e-4)
        returns = values + (expected.mean(-1) if is_central else expected)
        np.testing.assert_allclose(targets[:, n], returns, atol=1e-4)


def test_sac_bootstraps_from_raw_successors_at_the_present_scale():
    sac = script("sac")

    def too_fast(timestep, state, action):
        return timestep._replace(terminated=abs(timestep.observation[2]) > 2)

    raw = jf.from_gymnax("Pendulum-v1").pipe(jf.Rewrite(too_fast), jf.TimeLimit(4), jf.AutoReset())
    env = raw.pipe(jf.Normalize(keep_raw=True)).vectorize(4)
    (state, timestep), replay = env.init(KEY), jf.Replay(env, 200, min_episode_length=1)
    plain_state, plain_timestep = raw.vectorize(4).init(KEY)
    buffer, rows, seen = replay.init(timestep), {}, [*np.asarray(plain_timestep.observation)]
    for key in jax.random.split(KEY, 12):
        action = jax.random.uniform(key, (4, 1))
        state, timestep = env.step(key, state, action)
        buffer = replay.add(buffer, action, timestep)
        plain_state, step = jax.device_get(raw.vectorize(4).step(key, plain_state, action))
        seen += [*step.final_observation, *step.observation[np.asarray(step.done)]]
        rows |= {float(action[n, 0]): jax.tree.map(lambda x, n=n: x[n], step) for n in range(4)}

    batch = replay.sample(buffer, KEY, 128, statistics=jf.get_statistics(state))
    critics = [sac["CRITIC"].init(key, jnp.zeros(4)) for key in jax.random.split(KEY)]
    params = {"actor": sac["ACTOR"].init(KEY, jnp.zeros(3)), "log_temperature": jnp.log(0.5)}
    drawn = [rows[action] for action in batch.action[:, 0].tolist()]
    assert_both_endings(jax.tree.map(lambda *x: np.stack(x), *drawn))
    finals = (np.stack([x.final_observation for x in drawn]) - np.mean(seen, 0)) / np.std(seen, 0)
    action, log_prob = sac["act"](params["actor"], KEY, finals)
    futures = np.min(sac["values"](critics, finals, action), 0) - 0.5 * log_prob
    expected = [
        x.reward + (0 if x.terminated else sac["DISCOUNT"] * future)
        for x, future in zip(drawn, futures, strict=True)
    ]
    same(sac["targets"](params, critics, KEY, batch), jnp.array(expected), 1e-4)


def test_the_manuals_cache_gives_what_attention_over_the_episode_gives():
    exec("\n".join(blocks(ROOT / "docs/training.md")).partition("from tensorboardX")[0], page := {})
    steps = jax.device_get(page["attended"])
    assert steps.done.any()
    for n in range(8):
        history = []
        for t, x in enumerate(steps.observation[:, n]):
            history = [*([] if steps.first[t, n] else history), x][-page["CONTEXT"] :]
            weights = np.exp(np.dot(history, x) / 2)
            expected = weights @ history / weights.sum()
            np.testing.assert_allclose(steps.extras[t, n], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments", "num_points"),
    [("recurrent_ppo", (True, 8192, 1), 4), ("mappo", (True, 8192, 1), 4), ("sac", (4000, 1), 2)],
)
def test_a_few_updates_give_a_score_and_a_curve(name, arguments, num_points):
    learner = script(name)
    learner["make_env"]()  # Importing JaxMARL replaces sys.stdout.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        steps, curves = learner["train"](*arguments)
    assert np.isfinite(float(printed.getvalue().split()[-1]))
    assert steps[-1] == arguments[-2] and curves.shape == (1, num_points)
    assert np.isfinite(curves.data).all() and curves.count() == num_points


@pytest.mark.parametrize(("name", "num_steps"), [("recurrent PPO", 8192), ("SAC", 4000)])
def test_a_learner_starts_alike_on_its_suites_own_wrappers(name, num_steps):
    from benchmarks import scores

    ours, *_, theirs = scores.measure(scores.LEARNERS[name](num_steps), 1).values()
    assert ours[0, 1] == pytest.approx(theirs[0, 1], rel=0.3)  # The return in training.
    assert min(ours[0, 0], theirs[0, 0]) > 5
