"""Replay beside flashbax's own buffers of whole stacks, and `extend` beside a scan of `add`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxframes as jf
from benchmarks.harness import Case, Side, compiled, identical
from benchmarks.tasks import KEY, cartpole
from jaxframes.base.trees import PyTree

NUM_ENVS, LENGTH, NUM_STEPS = 16, 1024, 64
TRANSITIONS, SEQUENCES, SEQUENCE_LENGTH, EXPONENT = 256, 16, 16, 0.6


class Screen(jf.Env):
    observation_spec, action_spec = jf.Box(0, 255, (84, 84), jnp.uint8), jf.Discrete(4)

    def init(self, key: jax.Array) -> tuple[None, jf.TimeStep]:
        return None, jf.TimeStep.start(self.observation_spec.sample(key))

    def step(self, key: jax.Array, state: None, action: PyTree) -> tuple[None, jf.TimeStep]:
        return None, jf.TimeStep.transition(self.observation_spec.sample(key), 1)


def _side(state: PyTree, steps: PyTree, use: Callable[..., Any]) -> tuple[Side, int]:
    """A side that goes on from run to run with its state donated, and that state's bytes."""

    def body(carry: PyTree, inputs: PyTree) -> tuple[PyTree, None]:
        return use(carry[0], *inputs), None  # The batch is carried, so it is made whole.

    inputs = jax.random.split(KEY, NUM_STEPS), steps
    batch = jax.eval_shape(use, state, *jax.tree.map(lambda x: x[0], inputs))[1]
    carry = jax.tree.map(jnp.copy, state), jax.tree.map(jnp.zeros_like, batch)
    program, seconds = compiled(
        lambda *x: jax.lax.scan(body, *x)[0], carry, inputs, donate_argnums=0
    )

    def run() -> PyTree:
        nonlocal carry
        carry = program(carry, inputs)
        return carry[1]

    for _ in range(LENGTH // NUM_STEPS):
        run()
    num_bytes = sum(x.nbytes for x in jax.tree.leaves(state))
    return Side(run, seconds, check=_alike, hlo=program.as_text), num_bytes


def _alike(ours: PyTree, theirs: PyTree) -> None:
    """Each side makes its own draws, of as many stacks of noise."""
    a, b = (np.concatenate([x.ravel() for x in batch[0]]) for batch in (ours, theirs))
    assert a.size == b.size and abs(a.mean() - b.mean()) < 1


def beside_flashbax(sequences: bool, prioritized: bool) -> Case:
    import flashbax

    env = Screen().pipe(jf.TimeLimit(32), jf.AutoReset(), jf.FrameStack(4)).vectorize(NUM_ENVS)
    action, (state, start) = jnp.zeros(NUM_ENVS, int), env.init(KEY)
    _, steps = jax.lax.scan(
        lambda s, k: env.step(k, s, action), state, jax.random.split(KEY, NUM_STEPS)
    )
    size = SEQUENCES if sequences else TRANSITIONS
    replay = jf.Replay(env, NUM_ENVS * LENGTH, priority_exponent=EXPONENT if prioritized else None)

    def ours(state: PyTree, key: jax.Array, step: jf.TimeStep) -> PyTree:
        state = replay.add(state, action, step)
        if sequences:
            batch = replay.sample_sequences(state, key, size, SEQUENCE_LENGTH)
        else:
            batch = replay.sample(state, key, size)
        if prioritized:
            state = replay.set_priorities(state, batch.index, jax.random.uniform(key, (size,)))
        stacks = [batch.observation] + [batch.next_observation] * (not sequences)
        return state, (stacks, batch.action, batch.reward, batch.terminated)

    options = {"add_batch_size": NUM_ENVS, "sample_batch_size": size}
    options |= {"priority_exponent": EXPONENT} if prioritized else {}
    if sequences:
        options |= {"sample_sequence_length": SEQUENCE_LENGTH, "period": 1}
        options |= {"min_length_time_axis": SEQUENCE_LENGTH, "max_length_time_axis": LENGTH}
    else:
        options |= {"min_length": NUM_ENVS * 2, "max_length": NUM_ENVS * LENGTH}
    kind = "prioritised_" * prioritized + ("trajectory" if sequences else "flat")  # Its spelling.
    peer = getattr(flashbax, f"make_{kind}_buffer")(**options)

    def row(step: jf.TimeStep) -> PyTree:
        return step.observation, action, step.reward, step.terminated

    def theirs(state: PyTree, key: jax.Array, step: jf.TimeStep) -> PyTree:
        state = peer.add(state, jax.tree.map(lambda x: x[:, None] if sequences else x, row(step)))
        batch = peer.sample(state, key)
        if prioritized:
            state = peer.set_priorities(state, batch.indices, jax.random.uniform(key, (size,)))
        rows = (
            [batch.experience] if sequences else [batch.experience.first, batch.experience.second]
        )
        return state, ([one[0] for one in rows], *rows[0][1:])

    own, own_bytes = _side(replay.init(start), steps, ours)
    other, other_bytes = _side(peer.init(jax.tree.map(lambda x: x[0], row(start))), steps, theirs)
    limits = {"memory, ours over flashbax's": (own_bytes / other_bytes, 0.3)}
    return Case({"ours": own, "flashbax": other}, {("ours", "flashbax"): 1}, limits)


def _adding(env: jf.Env, length: int, exponent: float | None, at_once: bool) -> Side:
    """Adds 128 steps to a donated buffer. A scan is given just the timesteps, made beforehand."""
    replay = jf.Replay(env, length * (env.num_envs or 1), priority_exponent=exponent)
    start = env.init(KEY)
    (_, last, _), steps = jax.jit(lambda: jf.rollout(env, None, KEY, 128, start=start))()
    # The rollout ends where it began, so that each run goes on from the one before.
    last = last._replace(observation=start[1].observation, first=start[1].first)

    def later(xs: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.concatenate([xs[1:], x[None]])

    seen = later(steps.observation, last.observation), later(steps.first, last.first), None
    outcome = steps.valid, steps.reward, steps.terminated, steps.truncated
    timesteps = jf.TimeStep(*seen, *outcome, steps.next_observation, {})

    def one_by_one(buffer: PyTree, *inputs: PyTree) -> PyTree:
        return jax.lax.scan(lambda x, step: (replay.add(x, *step), None), buffer, inputs)[0]

    use, inputs = (
        (replay.extend, (steps, last)) if at_once else (one_by_one, (steps.action, timesteps))
    )
    buffer = replay.init(start[1])
    program, seconds = compiled(use, buffer, *inputs, donate_argnums=0)

    def run() -> PyTree:
        nonlocal buffer
        buffer = program(buffer, *inputs)
        return buffer

    memory = program.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return Side(run, seconds, peak, check=identical, hlo=program.as_text)


def extending(env: jf.Env, num_envs: int, exponent: float | None = None) -> Case:
    env = env.pipe(jf.TimeLimit(32), jf.AutoReset(), jf.FrameStack(4)).vectorize(num_envs)
    sides = {name: _adding(env, 512, exponent, name == "extend") for name in ("extend", "add")}
    sides["ten times the capacity"] = large = _adding(env, 5120, exponent, True)
    large.check, growth = None, large.peak_bytes / sides["extend"].peak_bytes
    targets = {("extend", "add"): 1, ("ten times the capacity", "extend"): 0.1}
    return Case(sides, targets, {"memory at ten times the capacity": (growth, 10)})


CASES = {
    "extend-cartpole": lambda: extending(cartpole().env, 128),
    "extend-priorities": lambda: extending(cartpole().env, 128, EXPONENT),
    "extend-pixels": lambda: extending(Screen(), NUM_ENVS),
    "flashbax-transitions": lambda: beside_flashbax(False, False),
    "flashbax-sequences": lambda: beside_flashbax(True, False),
    "flashbax-priorities": lambda: beside_flashbax(False, True),
    "flashbax-both": lambda: beside_flashbax(True, True),
}
