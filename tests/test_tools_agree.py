"""On random pipes, each tool agrees with the plain rollout or says which layer it cannot take.

`python -m tests.test_tools_agree FIRST LAST` runs the pipes of those seeds.
"""

import collections
import sys
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.checkify import all_checks, float_checks
from jax.experimental.checkify import checkify as jax_checkify

import jaxframes as jf
from jaxframes.base.module import Module
from jaxframes.base.trees import nodes
from jaxframes.transforms.added_reset import with_reset
from tests import (
    conftest,  # noqa: F401 (its compiler flags, also outside pytest)
    random_pipes,
)
from tests import odd_transforms as odd
from tests.envs import KEY, roll, same
from tests.random_pipes import Track, moved
from tests.sweeps import sweep

NUM_STEPS = 36
FINDINGS = collections.Counter()  # What JAX's tools reported, of both resets alike.
CHANGE_REWARDS = jf.Pooled | jf.OnReward | jf.EpisodicLife | jf.Opponent | random_pipes.AsOne
CHANGE_REWARDS |= odd.Progress | odd.Seniority


def joins_in(pipe):
    return [i for i, x in enumerate(pipe.transforms) if isinstance(x, odd.Join | jf.Trial)]


def num_joined(pipe):
    joins = [pipe.transforms[i] for i in joins_in(pipe)]
    return max((x.count if isinstance(x, odd.Join) else x.n for x in joins), default=1)


def endings(steps):
    return steps.info.get("game_over", steps.done)


class Odometer(jf.Lasting, jf.StepTransform):
    """Counts the rewards and steps of all episodes so far."""

    def start(self, env, timestep, key):
        return self.shown(jnp.zeros(2), timestep)

    def restart(self, env, key, own):
        inner, timestep = env.init(key)
        own, timestep = self.shown(own, timestep)
        return (inner, own), timestep

    def on_timestep(self, env, own, timestep, action, key):
        return self.shown(own + jnp.stack([timestep.reward, 1.0]), timestep)

    def shown(self, own, timestep):
        return own, timestep._replace(info=timestep.info | {"odometer": own})


def task_totals(pipe, steps):
    """Each episode's return and length, as a layer on the task itself counts them."""
    at = len(nodes(pipe.transforms, jf.Opponent))
    counting = pipe.env.pipe(*pipe.transforms[:at], Odometer(), *pipe.transforms[at:])
    counts = roll(counting, NUM_STEPS, policy=policy, record=["info"])[1].info["odometer"]
    return np.diff(np.asarray(counts)[endings(steps)], axis=0, prepend=0).T


def policy(key, timestep, _):
    x = timestep.observation.ravel()
    return 0.1 + jnp.tanh(np.random.default_rng(0).normal(0, 0.3, (2, len(x))).astype("f") @ x)


def compact(pipe, steps):
    ours = roll(pipe, NUM_STEPS, policy=policy, compact=True)[1].observation
    same(jax.jit(lambda ours: ours[:])(ours), steps.observation, 1e-5)


def replay(pipe, steps):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Replay cannot read single frames")
        store = jf.Replay(pipe, NUM_STEPS + 1, min_episode_length=1, extras=0)

    def step(carry, t):
        state, timestep = pipe.step(KEY, carry[0], jnp.asarray(steps.action)[t])
        return (state, store.add(carry[1], jnp.zeros(2), timestep, extras=t), timestep), None

    def drawn():
        (state, start), times = pipe.init(KEY), jnp.arange(NUM_STEPS)
        _, added, last = jax.lax.scan(step, (state, store.init(start), start), times)[0]
        extended = store.extend(store.init(start), steps, last, extras=times)
        return store.sample(added, KEY, 200), store.sample(extended, KEY, 200)

    batch, other = jax.device_get(jax.jit(drawn)())
    same(other._replace(action=None), batch._replace(action=None), 1e-4)
    assert set(batch.extras) == set(np.flatnonzero(steps.valid))
    for name in ("observation", "next_observation", "reward"):
        same(getattr(batch, name), getattr(steps, name)[batch.extras], 1e-4)


def offline_at(pipe, steps):
    """The streams at the pipe's end, on a record of what they were given."""
    depth = max(i for i, x in enumerate(pipe.transforms, 1) if isinstance(x, jf.Transform))
    before, stream = pipe.env.pipe(pipe.transforms[:depth]), jf.Chain(*pipe.transforms[depth:])

    def acting(key, timestep, t):
        return jf.PolicyOutput(jnp.asarray(steps.action)[t], policy_state=t + 1)

    raw, rows = roll(before, NUM_STEPS, policy=acting, policy_state=0)[1], np.arange(NUM_STEPS)
    same(jf.offline_at(stream, raw.observation, raw.first, rows), steps.observation, 1e-4)


def evaluate(pipe, steps):
    if any(isinstance(x, jf.Levels) for x in pipe.transforms[: max(joins_in(pipe), default=0)]):
        return  # It holds a level for the joined episode, where training moves on within one.
    returns, lengths = task_totals(pipe, steps)
    scores = jax.jit(lambda: jf.evaluate(pipe, policy, KEY, -(-len(returns) // 3) * 3))()
    same(tuple(x[: len(returns)] for x in scores), (returns, lengths), 1e-4)


def without_a_reset(pipe, steps):
    """A tool's own reset gives what one at the pipe's end does."""
    if nodes(pipe.transforms, jf.EpisodicLife):
        return
    plain = pipe.env.pipe([x for x in pipe.transforms if x.stage != "reset"])
    appended = plain.pipe(jf.AutoReset(mode="next_step"))
    if with_reset(plain, "next_step").transforms[-1].stage != "reset":
        to_gymnasium(plain, jax.device_get(roll(appended, NUM_STEPS, policy=policy)[1]))


def checkpoint(pipe, steps):
    half = jax.jit(lambda start: jf.rollout(pipe, policy, KEY, NUM_STEPS // 2, start=start))
    carry = half((*pipe.init(KEY), None))[0]
    later = half(tuple(jf.from_checkpoint(pipe, jf.to_checkpoint(pipe, carry), like=carry)))[1]
    same(later.next_observation, steps.next_observation[NUM_STEPS // 2 :], 1e-4)


def controller(pipe, steps, folder=None):
    """In closed loop, each of the bare env's episodes ends in the state that training reached."""
    robot = jf.Controller(pipe, policy)
    if folder:
        jf.to_onnx(robot, folder / "robot.onnx")  # It raises unless the file agrees.
    if nodes(pipe.transforms, jf.EpisodicLife):
        return  # Its starts lie within the task's episodes.
    beneath = pipe.env.pipe(pipe.transforms[: max(joins_in(pipe), default=0)])
    starts = [x.init(KEY)[0].env for x in [pipe, *[beneath] * (num_joined(pipe) - 1)]]
    state = robot.init(named(robot, np.zeros(2)))[0]
    for end in np.asarray(steps.env_state["x"])[steps.done][:2]:
        first = True
        for start in jax.device_get(starts):
            x = start["x"]
            for _ in range(start["t"], pipe.env.length):
                state, command = robot.step(state, named(robot, x), first)
                x, first = moved(np, x, np.asarray(command)), False
        same(x, end, 1e-4)


def named(robot, x):
    return {"actor": x} if isinstance(robot.reading_spec, dict) else x


def followed(steps, observation, step):
    """`step(action)` gives an export's observation, reward and ending."""
    for t in range(NUM_STEPS):
        same(np.ravel(observation), steps.observation[t].ravel(), 1e-4)
        observation, reward, done = step(steps.action[t])
        same((np.ravel(reward), np.ravel(done)), ([steps.reward[t]], [steps.done[t]]), 1e-4)


def to_gymnax(pipe, steps):
    export = jf.to_gymnax(pipe, step_values=5, log_episodes=True)
    (observation, state), stepped, logged = export.reset(KEY), jax.jit(export.step), []

    def step(action):
        nonlocal state
        observation, state, reward, done, info = stepped(KEY, state, action)
        logged.extend([info["returned_episode_returns"]] * int(done))
        return observation, reward, done

    followed(steps, observation, step)
    assert len(logged) == steps.done.sum()
    if not nodes(pipe.transforms, CHANGE_REWARDS):
        same(np.array(logged), np.diff(np.cumsum(steps.reward)[steps.done], prepend=0), 1e-4)


def to_gymnasium(pipe, steps):
    export = jf.to_gymnasium(pipe.vectorize(1))

    def step(action):
        observation, reward, terminated, truncated, _ = export.step(action[None])
        return observation, reward, terminated | truncated

    followed(steps, export.reset(seed=0)[0], step)


def to_brax(pipe, steps):
    export = jf.to_brax(pipe)
    batch = export.wrap_env_fn(export)
    state, stepped = jax.jit(batch.reset)(jax.random.PRNGKey(0)[None]), jax.jit(batch.step)

    def step(action):
        nonlocal state
        state = stepped(state, action[None])
        return state.obs, state.reward, state.done

    followed(steps, state.obs, step)


def under(tool):
    """`tool(pipe)` gives next observations or a finding, as it does if all resets are masked."""

    def compare(pipe, steps):
        masked = [
            x._replace(strategy="masked") if isinstance(x, jf.AutoReset | jf.Trial) else x
            for x in pipe.transforms
        ]
        ours, expected = tool(pipe), tool(pipe.env.pipe(masked))
        if isinstance(ours, str) or isinstance(expected, str):
            assert ours == expected
            FINDINGS[tool.__name__, ours.partition("\n")[0]] += 1
        else:
            same((ours, expected), (steps.next_observation,) * 2, 1e-4)

    compare.__name__ = tool.__name__
    return compare


def in_a_batch(pipe):
    batch, act = pipe.vectorize(1), jax.vmap(policy, (None, 0, None))
    return lambda: jf.rollout(batch, act, jax.random.key(0), NUM_STEPS)[1].next_observation[:, 0]


@under
def checkify(pipe):
    def checked(errors):
        return jax.jit(jax_checkify(in_a_batch(pipe), errors))()

    try:
        try:
            error, seen = checked(all_checks)
        except IndexError:  # JAX's index checks fail on any scatter under vmap, such as a ring's.
            error, seen = checked(float_checks)
    except ValueError as error:
        if "checkify-of-vmap-of-while" not in str(error):
            raise
        return str(error)
    return error.get() or seen


@under
def debug_nans(pipe):
    with jax.debug_nans():
        return jax.jit(in_a_batch(pipe))()


@under
def debug_key_reuse(pipe):
    try:
        with jax.debug_key_reuse():
            return jax.jit(in_a_batch(pipe))()
    except jax.errors.KeyReuseError as error:
        return str(error)


@under
def symbolic_batch(pipe):
    def run(seed):
        return jf.rollout(pipe, policy, jax.random.key(seed), NUM_STEPS)[1].next_observation

    seeds = jax.ShapeDtypeStruct(jax.export.symbolic_shape("envs"), np.int32)
    try:
        return jax.export.export(jax.jit(jax.vmap(run)))(seeds).call(np.int32([0, 1]))[1]
    except NotImplementedError as error:
        if "host_callbacks" not in str(error):  # A check that can raise.
            raise
        return str(error)


def tally(seed, folder=None):
    """The tools that refuse the pipe of this seed."""
    mode, refusals = ("same_step", "next_step")[seed % 2], []
    bare, transforms = random_pipes.random_pipe(np.random.default_rng(seed), mode)
    tools = [compact, replay, offline_at, evaluate, checkpoint, to_gymnasium, without_a_reset]
    tools += [to_gymnax, to_brax] * (mode == "same_step")
    tools += [checkify, debug_nans, debug_key_reuse, symbolic_batch]
    runs = {x.__name__: x for x in tools} | {"controller": lambda *x: controller(*x, folder)}

    def is_refusal(error):
        error.add_note(f"Seed {seed}: {transforms}")
        reasons = [*map(repr, transforms), "which a robot's reading lacks"]
        return isinstance(error, ValueError) and any(x in str(error) for x in reasons)

    try:
        pipe = bare.pipe(transforms)
    except Exception as error:
        if not is_refusal(error):
            raise
        return ["pipe"]
    steps = roll(pipe, NUM_STEPS, policy=policy, record=jf.Trajectory.leaf_fields)[1]
    steps = jax.device_get(steps)
    assert endings(steps).any()
    for name, tool in runs.items():
        try:
            tool(pipe, steps)
        except Exception as error:
            if not is_refusal(error):
                raise
            refusals.append(name)
    return refusals


REFUSALS = {
    0: ["compact", "replay", "controller"],
    2: ["offline_at"],
    3: [],
    9: [],
    14: [],
    34: ["compact", "replay"],
    47: ["controller"],
    50: ["compact", "replay"],
    331: ["offline_at"],
    342: ["offline_at"],
}


@pytest.mark.integration
@pytest.mark.parametrize("seed", sweep(REFUSALS, every=3))
def test_each_tool_agrees_with_the_rollout_or_names_a_layer(seed, tmp_path):
    assert tally(seed, tmp_path) == REFUSALS[seed]


def test_the_random_pipes_hold_every_export_and_a_users_own_of_each_base():
    def within(module):
        parts = jax.tree.leaves(module, lambda x: x is not module and isinstance(x, Module))
        return [module, *(y for x in parts if isinstance(x, Module) for y in within(x))]

    used = {type(part) for x in random_pipes.every_transform() for part in within(x)}
    users = [x for x in used if x.__module__.startswith("tests.")]
    bases = jf.Transform, jf.StreamTransform, jf.Pooled, jf.Lasting
    exports = [getattr(jf, name) for name in jf.__all__]
    exports = {x for x in exports if isinstance(x, type) and issubclass(x, bases)}
    abstract = {*bases, jf.StepTransform, jf.Window, jf.Normalizer}
    assert exports - abstract - used == {jf.Controller}  # It is one of the tools.
    assert abstract <= {base for x in users for base in x.__bases__}


@pytest.mark.integration
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("case", sweep(["stack first", "trial", "user's"], every=2))
def test_every_tool_serves_a_pipe_that_chooses_its_starts(case, mode, tmp_path):
    levels = jf.Levels({"pay": [2, 3, 5]}, advance=lambda key, level, _: (level + 1) % 3)
    start = jf.StartFrom(lambda key, state: state | {"x": -state["x"]}, observe=lambda s: s["x"])
    reset, stack = jf.AutoReset(mode=mode, strategy="lazy"), jf.FrameStack(2)
    tools = [compact, replay, to_gymnasium, lambda *given: controller(*given, tmp_path)]
    tools += [evaluate, *[to_brax, to_gymnax] * (mode == "same_step")]
    pipe = Track(3).pipe(
        {
            "stack first": [stack, start, levels, reset],
            "trial": [start, jf.Trial(2), levels, reset, stack],
            "user's": [odd.Seniority(), levels, jf.Trial(2), reset, stack],
        }[case]
    )
    record = [*jf.Trajectory.leaf_fields]
    steps = jax.device_get(roll(pipe, NUM_STEPS, policy=policy, record=record)[1])
    for tool in tools:
        tool(pipe, steps)


if __name__ == "__main__":
    counts = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            counts.update(["pipes", *(refusals := tally(seed))])
            print(seed, "refused by", refusals, flush=True)
        except Exception:
            counts.update(["pipes", "FAILED"])
            print(seed, "FAILED", traceback.format_exc(), flush=True)
        if seed % 10 == 0:
            jax.clear_caches()
    print(dict(counts), dict(FINDINGS))
    sys.exit(counts["FAILED"] > 0)
