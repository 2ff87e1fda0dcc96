"""Playing a recording back, against the live pipe; and draws with futures, against plain ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxframes as jf
from benchmarks.harness import Case, Side, alike, equal, jitted
from benchmarks.replay import Screen
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree

NUM_STEPS, NUM_ENVS, NUM_DRAWS, BATCH_SIZE = 1_000_000, 1000, 64, 256
LAYERS = jf.PreviousAction(concatenate=True), jf.AutoReset(), jf.Normalize(), jf.FrameStack(4)
RECORD = "observation", "action", "reward", "terminated", "truncated", "valid"


@functools.cache
def _episodes() -> list[dict[str, np.ndarray]]:
    env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset()).vectorize(NUM_ENVS)
    episodes = jf.rollout(env, None, KEY, NUM_STEPS // NUM_ENVS + 50)[1].episodes()
    return episodes[
        : 1 + np.searchsorted(np.cumsum([len(x["rewards"]) for x in episodes]), NUM_STEPS)
    ]


def _kept(steps: jf.Trajectory) -> PyTree:
    return steps.observation, steps.action, steps.reward, steps.done


def playing_back(num_envs: int | None) -> Case:
    def piped(env: jf.Env) -> jf.Env:
        return env.pipe(*LAYERS).vectorize(num_envs) if num_envs else env.pipe(*LAYERS)

    def played(episodes: list[PyTree], work: float) -> Side:
        def run(pipe: jf.Env) -> PyTree:
            return _kept(jf.play_back(pipe, record=RECORD)[1])

        return jitted(run, piped(jf.from_episodes(episodes)), probed=False, check=None, work=work)

    def live(key: jax.Array) -> PyTree:
        env = piped(jf.from_gymnax("CartPole-v1"))
        return _kept(jf.rollout(env, None, key, NUM_STEPS // (num_envs or 1), record=RECORD)[1])

    episodes = _episodes()
    tenth, whole = played(episodes[: len(episodes) // 10], 0.1), played(episodes, 1)
    sides = {"ours": whole, "live": jitted(live, KEY, probed=False, check=alike)}
    limits = {
        "memory, in that of a tenth of the steps": (whole.peak_bytes / tenth.peak_bytes, 10.2),
        # Seconds are noisy, and the program's size is not.
        "the program's size, in that for a tenth": (
            whole.hlo().count("\n") / tenth.hlo().count("\n"),
            1.05,
        ),
        "compile time, in that for a tenth": (whole.compile_seconds / tenth.compile_seconds, 1.3),
    }
    targets = {("ours", "live"): 1.0, ("ours", "a tenth, ten times"): 1.0}
    return Case(sides | {"a tenth, ten times": tenth}, targets, limits)


def futures(env: jf.Env, episode_length: int) -> Case:
    env = env.pipe(jf.TimeLimit(episode_length), jf.AutoReset(), jf.FrameStack(4)).vectorize(16)
    replay = jf.Replay(env, 16 * 2048, min_episode_length=episode_length)
    action = jnp.zeros((16, *env.action_spec.shape), env.action_spec.dtype)

    def add(carry: PyTree, key: jax.Array) -> PyTree:
        state, timestep = env.step(key, carry[0], action)
        return (state, replay.add(carry[1], action, timestep)), None

    state, timestep = env.init(KEY)
    (_, buffer), _ = jax.lax.scan(add, (state, replay.init(timestep)), jax.random.split(KEY, 2500))

    def side(future: str | None) -> Side:
        def run(buffer: PyTree) -> PyTree:
            def draw(_: PyTree, key: jax.Array) -> PyTree:
                return replay.sample(buffer, key, BATCH_SIZE, future=future), None

            # The batch is carried, so it is made whole.
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, None, KEY)[0])
            batch = jax.lax.scan(draw, blank, jax.random.split(KEY, NUM_DRAWS))[0]
            return batch._replace(future_observation=None, future_offset=None), batch[-2:]

        return jitted(run, buffer, probed=False, check=lambda ours, plain: equal(ours[0], plain[0]))

    return Case({"ours": side("uniform"), "plain": side(None)}, {("ours", "plain"): 1 / 1.4})


CASES = {
    "play-back": lambda: playing_back(None),
    "play-back-batch": lambda: playing_back(NUM_ENVS),
    "futures-pixels": lambda: futures(Screen(), 50),
    "futures-vectors": lambda: futures(jf.from_gymnax("Pendulum-v1"), 50),
    "futures-long": lambda: futures(jf.from_gymnax("Pendulum-v1"), 200),
}
