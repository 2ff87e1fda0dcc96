import dataclasses
import itertools
import pickle
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Cliff, Clock, Dice, play, roll, same


def main_pipe(skip=4, depth=4, strategy="masked", size=3):
    return (
        Dice((size,))
        .pipe(
            jf.EpisodeStats(),
            jf.TimeLimit(9),
            jf.FrameSkip(skip, interpolation="linear"),
            jf.AutoReset(strategy=strategy),
            jf.FrameStack(depth),
        )
        .vectorize(8)
    )


def arguments(env):
    return KEY, jax.eval_shape(env.init, KEY)[0], jnp.zeros((8, 2))


@pytest.mark.every_jax
def test_importing_loads_no_heavy_library_and_starts_no_backend():
    code = (
        "import sys, jaxframes; from jax._src import xla_bridge;"
        "heavy = {'gymnax', 'matplotlib', 'brax', 'flashbax'};"
        "print(heavy & set(sys.modules), xla_bridge._backends)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() {}\n"


def test_the_masked_step_has_no_callback_and_no_branch():
    env = main_pipe()
    program = jax.jit(env.step).lower(*arguments(env)).compile().as_text()
    opcodes = set(re.findall(r" ([a-z-]+)\(", program))
    assert "select" in opcodes and not opcodes & {"conditional", "custom-call"}
    primitives = set(re.findall(r"= (\w+)", str(jax.make_jaxpr(env.step)(*arguments(env)))))
    assert "scan" in primitives
    assert not {name for name in primitives if re.search("callback|while", name)}


@pytest.mark.parametrize("strategy", ["masked", "lazy"])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_step_lowers_for_accelerators(platform, strategy):
    env = main_pipe(strategy=strategy).pipe(jf.Normalize())
    exported = jax.export.export(jax.jit(env.step), platforms=[platform])(*arguments(env))
    assert exported.platforms == (platform,)
    assert not re.search(r"@\w*callback|is_host_transfer", exported.mlir_module())


@pytest.mark.parametrize("depth", [4, 16])
@pytest.mark.parametrize(
    ("platform", "size", "expected"),
    [("tpu", 30, ""), ("cuda", 30, "scatter gather"), ("cuda", 2, "")],
)
def test_lowering_chooses_how_windows_are_indexed(depth, platform, size, expected):
    env = main_pipe(depth=depth, size=size).pipe(jf.OnAction(jf.Delay((0, 2))))
    module = jax.export.export(jax.jit(env.step), platforms=[platform])(*arguments(env))
    found = re.findall(r"stablehlo\.(scatter|gather)", module.mlir_module())
    assert set(found) == set(expected.split())


@pytest.mark.every_jax
def test_program_size_does_not_grow_with_skip_and_depth():
    def size(n):
        env = main_pipe(n, n)
        return jax.jit(env.step).lower(*arguments(env)).compile().as_text().count(" = ")

    assert size(64) < 1.1 * size(4)


def test_it_traces_once_even_when_built_again():
    traces = []

    @jax.jit
    def step(env, state):
        traces.append(env)
        return env.step(KEY, state, jnp.zeros((8, 2)))[0]

    state = step(main_pipe(), main_pipe().init(KEY)[0])
    step(main_pipe(), step(main_pipe(), state))
    assert len(traces) == 1


def test_leaves_stay_out_of_the_structure():
    def structure(limit, probability, depth):
        parts = jf.TimeLimit(limit), jf.OnAction(jf.Sticky(probability)), jf.FrameStack(depth)
        return jax.tree.structure(Clock().pipe(*parts))

    assert structure(5, 0.1, 2) == structure(6, 1, np.int64(2)) != structure(5, 0.1, 3)


def test_classes_with_the_same_fields_never_share_a_program():
    parts = jf.OnAction(jf.Scale(2)), jf.OnReward(jf.Scale(2)), jf.Chain(jf.Scale(2))
    orders = [*itertools.permutations(parts), *itertools.permutations(parts, 2)]
    assert len({jax.tree.structure(Clock().pipe(*order)) for order in orders}) == 12


@pytest.mark.every_jax
def test_pipe_before_or_after_vectorize_is_vmap():
    parts = jf.FrameSkip(2), jf.AutoReset(), jf.FrameStack(2)
    single, actions = Dice().pipe(*parts), jnp.ones((3, 2))
    keys = jax.random.split(KEY, 3)
    expected = jax.vmap(single.step)(keys, jax.vmap(single.init)(keys)[0], actions)
    for env in (single.vectorize(3), Dice().vectorize(3).pipe(parts[0]).pipe(*parts[1:])):
        same(env.step(KEY, env.init(KEY)[0], actions), expected)


def test_repr_shows_each_layer_and_its_shape():
    assert repr(Dice((3,)).pipe(jf.FrameStack(2, padding=0)).vectorize(5)).splitlines() == [
        "Dice                        float32[3]",
        "  FrameStack(2, padding=0)  float32[2, 3]",
        "  vectorize(5)              5 x float32[2, 3]",
    ]


def test_objects_are_immutable_and_can_be_pickled():
    env = main_pipe()
    with pytest.raises(AttributeError, match="immutable"):
        env.transforms[-1].num_frames = 3
    assert jax.tree.structure(pickle.loads(pickle.dumps(env))) == jax.tree.structure(env)


def test_a_dataclass_can_be_an_env():
    @dataclasses.dataclass(frozen=True)
    class Drift(jf.Env):
        size: int
        rate: float
        action_spec = jf.Discrete(2)
        observation_spec = property(lambda self: jf.Box(shape=(self.size,)))

        def init(self, key):
            return None, jf.TimeStep.start(jnp.zeros(self.size))

        def step(self, key, state, action):
            return None, jf.TimeStep.transition(jnp.ones(self.size) * self.rate, 0)

    assert jax.tree.leaves(Drift(2, 0.5)) == [0.5]
    same(play(Drift(2, 0.5).pipe(jf.FrameStack(2)), [0]).observation[0], [[0, 0], [0.5, 0.5]])


def aligned(shape, dtype):
    """JAX shares the memory of such an array."""
    spare = np.zeros(4096, dtype)
    return spare[-spare.ctypes.data % 64 // spare.itemsize :][: np.prod(shape)].reshape(shape)


@pytest.mark.every_jax
def test_a_loop_may_refill_the_timesteps_that_it_adds_to_replay():
    env, observation = Dice((2,)).pipe(jf.AutoReset()).vectorize(64), aligned((64, 2), np.float32)
    state, start = env.init(KEY)
    replay, step = jf.Replay(env, 2**22), env.step(KEY, state, observation)[1]
    buffer = replay.init(start)
    for t in range(1, 6):  # Each add copies the large buffer, so the loop runs ahead of them.
        observation[:], goes_on = t, np.zeros(64, bool)
        ends = dict.fromkeys(("first", "terminated", "truncated"), goes_on)
        buffer = replay.add(buffer, observation, step._replace(observation=observation, **ends))
    batch = replay.sample(buffer, KEY, 256)
    same(batch.next_observation, batch.action)


@pytest.mark.every_jax
@pytest.mark.parametrize("some", [False, True])
def test_a_loop_may_refill_its_numpy_actions_and_masks(some):
    class Slow(Dice):
        def step(self, key, state, action):
            wait = jax.lax.fori_loop(0, 20_000, lambda _, x: jnp.sin(x), action)
            return state, jf.TimeStep.transition(action + 0 * wait, 0.0)

    env, seen = Slow((2,)).vectorize(64), []
    (state, last), action, mask = env.init(KEY), aligned((64, 2), np.float32), aligned(64, bool)
    for t in range(6):
        action[:], mask[:] = t, t < 5
        inputs = env, KEY, state, last, action, mask
        state, last = jf.step_where(*inputs) if some else env.step(KEY, state, action)
        seen.append(last.observation)
    assert [x.max() for x in seen] == [0, 1, 2, 3, 4, 4 if some else 5]


def test_ordinary_input_gives_what_clean_input_does():
    clean = Dice().pipe(jf.FrameSkip(2), jf.FrameStack(3)).vectorize(2)
    rough = (
        Dice().pipe([jf.FrameSkip(np.int64(2)), jf.FrameStack(np.array(3))]).vectorize(np.int8(2))
    )
    state, start = clean.init(KEY)
    expected = jf.step_where(clean, KEY, state, start, jnp.eye(2), jnp.array([True, False]))
    state, start = jax.device_get(rough.init(jax.random.PRNGKey(0)))
    for action, mask in [(np.eye(2), np.array([1.0, 0.0])), ([[1, 0], [0, 1]], [1, 0])]:
        same(jf.step_where(rough, np.uint32([0, 0]), state, start, action, mask), expected)


@pytest.mark.slow
def test_64_bit_mode():
    with jax.enable_x64():
        env = Clock(5, lambda t: t.astype(float), action_spec=jf.Box(-1, 1, (), float)).pipe(
            jf.EpisodeStats(),
            jf.FrameSkip((2, 3), interpolation="linear", discount=0.5, max_pool=2),
            jf.AutoReset(strategy="lazy"),
            jf.Normalize(),
            jf.Delay((0, 1)),
            jf.FrameStack(2),
        )
        jf.testing.check_env(env.vectorize(2))
        assert roll(env, 3, compact=True)[1].observation[1].dtype == np.float64


def test_reset_where_replaces_only_the_next_decision():
    env = Clock(2).pipe(jf.FrameStack(3)).vectorize(2)
    (state, before, _), _ = roll(env, 2)
    state, after = jf.reset_where(env, KEY, state, before, [True, False])
    same((after.observation, after.first, state.env), ([[0, 0, 0], [0, 1, 2]], [1, 0], [0, 2]))
    same(after[3:], before[3:])


def test_step_where_runs_each_env_to_its_end_once():
    env = Clock().pipe(jf.EpisodeStats()).vectorize(3, params={"length": [1, 2, 4]})
    (state, timestep), total = env.init(KEY), 0
    for _ in range(4):
        state, timestep = jf.step_where(env, KEY, state, timestep, np.ones(3), ~timestep.done)
        total += timestep.reward
    same((total, state.env, timestep.info["episode_length"]), ([1, 2, 4],) * 3)
    same((timestep.valid, timestep.done), ([0, 0, 1], [1, 1, 1]))


def test_masked_calls_take_a_bare_env():
    state, timestep = jf.step_where(Clock(), KEY, *Clock().init(KEY), 1.0, True)
    assert state == 1 and jf.reset_where(Clock(), KEY, state, timestep, 1)[0] == 0


def total(parts, gain, actions, where=False):
    params = {"length": jnp.array([1, 2, 5]), "gain": gain}
    env = Cliff().pipe(*parts).vectorize(3, params=params)
    if where:
        (state, timestep), result = env.init(KEY), 0.0
        for action in actions[:3]:
            state, timestep = jf.step_where(env, KEY, state, timestep, action, ~timestep.done)
            result += timestep.reward.sum() + timestep.observation.sum()
        return result

    def policy(key, timestep, t):
        return jf.PolicyOutput(actions[t], policy_state=t + 1)

    _, steps = jf.rollout(env, policy, KEY, len(actions), policy_state=0)
    return steps.reward.sum() + (steps.observation * steps.next_observation).sum()


@pytest.mark.parametrize(
    ("parts", "where"),
    [
        ((jf.FrameSkip(3, interpolation="linear"), jf.AutoReset(), jf.FrameStack(2)), False),
        ((jf.FrameSkip(3, max_pool=2), jf.AutoReset(mode="next_step")), False),
        ((jf.NoopReset(2), jf.AutoReset()), False),
        ((jf.FrameStack(2),), False),
        ((), True),
    ],
    ids=["skip", "next_step", "noop", "held", "step_where"],
)
@pytest.mark.every_jax
def test_no_ended_env_is_stepped_and_gradients_match_finite_differences(parts, where):
    env = Cliff(1)
    assert np.isnan(env.step(KEY, env.step(KEY, env.init(KEY)[0], 0.0)[0], 0.0)[1].observation)
    point = np.float32(0.2), np.float32(np.random.default_rng(0).uniform(-0.5, 0.5, (4, 3)))
    run = jax.jit(jax.value_and_grad(lambda point: total(parts, *point, where)))
    value, gradient = run(point)
    assert all(np.isfinite(leaf).all() for leaf in (value, *gradient))
    for direction in [(0.3, 0 * point[1]), (0, np.cos(9 * point[1]))]:
        up, down = (
            run(tuple(np.float32(x + h * d) for x, d in zip(point, direction, strict=True)))[0]
            for h in (2e-3, -2e-3)
        )
        slope = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
        assert abs(slope) > 0.01
        same(slope, (up - down) / 4e-3, 1e-2)
