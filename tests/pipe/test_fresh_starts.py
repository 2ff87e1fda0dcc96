"""However a start is computed, it has the values and the gradients of a masked one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxframes as jf
from tests.envs import KEY, Dice, roll, same
from tests.platforms import PLATFORMS, as_on
from tests.sweeps import sweep

MODES = ["same_step", "next_step"]


class Drift(jf.Env):
    """Differentiable in its start and its steps. `draws` sets what a start costs."""

    observation_spec, action_spec = jf.Box(shape=(2,)), jf.Box(-1, 1, (2,))
    leaf_fields = ("params",)

    def __init__(self, draws=1024, shift=lambda x: x, rounds=0):
        self.params = {"gain": 0.7, "chance": 0.3}
        self.draws, self.shift, self.rounds = draws, shift, rounds

    def init(self, key):
        x = jax.random.uniform(key, (2, self.draws), jnp.float32).min(1) + 1
        x = self.shift(x * self.params["gain"])
        return {"x": x, "t": 0, "goal": jnp.zeros((), jnp.float32)}, jf.TimeStep.start(x)

    def step(self, key, state, action):
        x = jnp.sin(state["x"] * self.params["gain"] + action)
        x = jax.lax.fori_loop(0, self.rounds, lambda _, x: jnp.sin(x), x) if self.rounds else x
        ends = jax.random.uniform(key, (), jnp.float32) < self.params["chance"]
        reward = x.sum() + jnp.sqrt(state["goal"])  # Its slope is infinite, and never needed.
        return state | {"x": x, "t": state["t"] + 1}, jf.TimeStep.transition(x, reward, ends)


def step_module(env, platform="cpu"):
    state = jax.eval_shape(env.init, KEY)[0]
    action = jax.ShapeDtypeStruct((env.num_envs, 2) if env.num_envs else (2,), jnp.float32)
    lowered = jax.jit(env.step).trace(KEY, state, action).lower(lowering_platforms=(platform,))
    return lowered.as_text()


def is_lazy(env, platform="cpu"):
    return bool(re.search(r"stablehlo\.popcnt", step_module(env, platform)))


@pytest.mark.parametrize(
    ("env", "size", "on_cpu", "on_accelerator"),
    [
        (Drift(), 64, True, False),
        (Drift(), 2**16, True, True),
        (Drift(1), 4096, True, False),
        (Drift(1), 16, False, False),
        (Drift(1, rounds=1000), 4096, False, False),
    ],
    ids=["costly", "costly and many", "cheap", "cheap and few", "costly steps"],
)
def test_the_default_goes_by_back_end_batch_size_and_cost(env, size, on_cpu, on_accelerator):
    batch = env.pipe(jf.AutoReset()).vectorize(size)
    chosen = [is_lazy(batch, platform) for platform in ("cpu", "cuda", "tpu")]
    assert chosen == [on_cpu, on_accelerator, on_accelerator]


@pytest.mark.every_jax
@pytest.mark.parametrize("size", [32, 256, 4096])
def test_a_program_holds_the_start_once_and_traces_only_its_own_back_ends_way(size, monkeypatch):
    env = Drift(shift=jax.lax.erf).pipe(jf.AutoReset()).vectorize(size)
    monkeypatch.setattr("jaxframes.pipe.lazy_rows.Batched.on_all_rows", None)
    assert step_module(env).count("chlo.erf") == 1


def test_a_trial_and_a_single_env_skip_costly_starts():
    assert is_lazy(Drift().pipe(jf.Trial(2)).vectorize(8))
    assert not is_lazy(Drift().pipe(jf.Trial(2, strategy="masked")).vectorize(8))
    masked = step_module(Drift(4096).pipe(jf.AutoReset(strategy="masked")))
    assert step_module(Drift(4096).pipe(jf.AutoReset())).count("case") > masked.count("case")


@pytest.mark.every_jax
@pytest.mark.parametrize("mode", MODES)
def test_an_env_may_write_into_its_state(mode):
    class InPlace(Drift):
        def step(self, key, state, action):
            new, timestep = super().step(key, state, action)
            state.update(new)
            return state, timestep

    envs = (kind().pipe(jf.Trial(2), jf.AutoReset(mode=mode)) for kind in (InPlace, Drift))
    same(*(env.step(KEY, env.init(KEY)[0], jnp.ones(2)) for env in envs))


@pytest.mark.every_jax
def test_ataris_idle_starts_are_lazy():
    game = Drift(1).pipe(jf.Map(lambda x: jnp.full((12, 12, 3), x[0]).astype(jnp.uint8)))
    assert is_lazy(game.pipe(*jf.atari_preprocessing(size=6), jf.AutoReset()).vectorize(64))


@pytest.mark.every_jax
def test_the_tools_that_add_a_reset_add_the_default():
    export = jf.to_gymnax(Drift())
    keys, actions = jax.random.split(KEY, 8), jnp.zeros((8, 2))
    exported = jax.jit(jax.vmap(export.step)).lower(keys, jax.vmap(export.reset)(keys)[1], actions)
    scoring = jax.jit(lambda key: jf.evaluate(Drift().vectorize(8), None, key, 8)).lower(KEY)
    assert "popcnt" in exported.as_text() and "popcnt" in scoring.as_text()


@pytest.mark.every_jax
@pytest.mark.third_party
def test_keys_are_derived_only_for_the_envs_that_start():
    env = jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset()).vectorize(1000)
    state, action = jax.eval_shape(env.init, KEY)[0], jnp.zeros(1000, int)
    program = jax.jit(env.step).lower(KEY, state, action).compile().as_text()
    hashed = set(re.findall(r"u32\[(\d+)[^=]* xor\(", program))
    assert hashed and "1000" not in hashed


def policy_of(weight):
    return lambda key, timestep, _: weight * timestep.observation[..., :2]


def total(strategy, weight=0.5, gain=0.7, offset=0.0, key=KEY, mode="same_step", size=5, **batch):
    bare = Drift(shift=lambda x: x + offset)
    bare = bare.with_params(bare.params | {"gain": gain})
    env = bare.pipe(jf.AutoReset(mode=mode, strategy=strategy))
    env = env.vectorize(size, **batch) if size else env
    steps = jf.rollout(env, policy_of(weight), key, 6)[1]
    return jnp.sum(steps.reward) + jnp.sum(steps.observation**2)


def agrees(fn, *args, strategies=("auto",)):
    masked = jax.jit(functools.partial(fn, "masked"))(*args)
    assert all(np.isfinite(x).all() and np.any(x) for x in jax.tree.leaves(masked))
    for strategy in strategies:
        same(jax.jit(functools.partial(fn, strategy))(*args), masked, 1e-5)


def graded(argnums, wrap=lambda fn: fn, **options):
    def fn(strategy, *args):
        run = wrap(functools.partial(total, strategy, **options))
        return jax.value_and_grad(run, argnums)(*args)

    return fn


@pytest.mark.every_jax
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("argnums", [0, (0, 1, 2)], ids=["policy", "start and closure"])
def test_reverse_gradients(mode, argnums):
    agrees(graded(argnums, mode=mode), 0.5, 0.7, 0.1)


@pytest.mark.every_jax
def test_a_policys_gradient_keeps_the_start_lazy():
    assert "popcnt" in jax.jit(jax.grad(functools.partial(total, "auto"))).lower(0.5).as_text()


@pytest.mark.every_jax
@pytest.mark.parametrize("size", [None, 5])
def test_gradients_under_checkpoint(size):
    agrees(graded((0, 1, 2), jax.checkpoint, size=size), 0.5, 0.7, 0.1, strategies=["lazy"])


@pytest.mark.every_jax
def test_forward_and_second_derivatives():
    def derivatives(strategy, x):
        def run(x):
            return total(strategy, *x)

        return jax.jacfwd(run)(x), jax.hessian(lambda weight: total(strategy, weight))(x[0])

    agrees(derivatives, jnp.array([0.5, 0.7, 0.1]))


@pytest.mark.every_jax
def test_a_meta_gradient_through_a_rollout_that_the_inner_gradient_leaves_alone():
    def meta(strategy, weight, gain):
        env = Drift().with_params({"gain": gain, "chance": 0.3})
        env = env.pipe(jf.AutoReset(strategy=strategy)).vectorize(5)

        def critic_loss(critic):
            def policy(key, timestep, _):
                x = timestep.observation
                return jf.PolicyOutput(weight * x, extras=jnp.sin(critic * x))

            return jf.rollout(env, policy, KEY, 4)[1].extras.sum()

        return jax.grad(critic_loss)(0.3)

    agrees(jax.grad(meta, (1, 2)), 0.5, 0.7)


@pytest.mark.third_party
def test_a_start_of_another_dtype_is_promoted_as_by_a_select():
    class Mixed(Drift):
        def step(self, key, state, action):
            state, timestep = super().step(key, state, action)
            return state | {"goal": jnp.int32(1)}, timestep

        def init(self, key):
            state, timestep = super().init(key)
            return state | {"goal": jnp.float32(0.5)}, timestep

    def run(strategy):
        env = Mixed().pipe(jf.AutoReset(strategy=strategy)).vectorize(16)
        return env.step(KEY, env.init(KEY)[0], jnp.zeros((16, 2)))[0].env["goal"]

    assert set(run("auto").tolist()) == set(run("lazy").tolist()) == {0.5, 1}


@pytest.mark.every_jax
def test_nested_vmaps_over_seeds_parameters_and_closed_over_values():
    def swept(strategy, keys, gains, offsets):
        def run(key, gain, offset):
            return jax.value_and_grad(total, 1)(strategy, 0.5, gain, offset, key)

        return jax.vmap(jax.vmap(run, (0, 0, None)), (None, None, 0))(keys, gains, offsets)

    agrees(swept, jax.random.split(KEY, 3), jnp.array([0.5, 0.7, 0.9]), jnp.array([0.0, 1.0]))


@pytest.mark.every_jax
def test_large_and_small_chunks_cover_any_number_of_endings():
    def stepped(strategy, chances):
        env = Drift().pipe(jf.AutoReset(strategy=strategy))
        env = env.vectorize(100, params={"gain": 0.7, "chance": chances})
        return env.step(KEY, env.init(KEY)[0], jnp.zeros((100, 2)))

    default, masked = (jax.jit(functools.partial(stepped, x)) for x in ("auto", "masked"))
    for count in (0, 1, 2, 11, 12, 13, 50, 97, 100):
        chances = np.float32(np.random.default_rng(count).permutation(100) < count)
        assert masked(chances)[1].done.sum() == count
        same(default(chances), masked(chances), 1e-6)


@pytest.mark.every_jax
def test_outer_vmaps_share_the_chunks():
    started = []

    def watched(x):
        jax.debug.callback(started.append, x)
        return x

    env = Drift(shift=watched).pipe(jf.AutoReset()).vectorize(32)
    env = env.with_params({"gain": 0.7, "chance": jnp.zeros(32).at[3].set(1)})
    keys = jax.random.split(KEY, 4)
    states = jax.block_until_ready(jax.vmap(env.init)(keys)[0])
    jax.effects_barrier()
    started.clear()
    jax.vmap(env.step, (0, 0, None))(keys, states, jnp.zeros((32, 2)))
    jax.effects_barrier()
    assert len(started) == 5  # One chunk, and not one for each of the four batches.


@pytest.mark.every_jax
@pytest.mark.parametrize("size", [None, 3])
def test_inside_a_users_shard_map(size):
    def sharded(strategy, keys, gain):
        def run(keys, gain):
            return total(strategy, 0.5, gain, 0.0, keys[0], size=size)[None]

        specs = {"in_specs": (PartitionSpec("x"), PartitionSpec()), "out_specs": PartitionSpec("x")}
        mapped = jax.shard_map(run, mesh=Mesh(jax.devices(), "x"), **specs)
        return jax.value_and_grad(lambda gain: mapped(keys, gain).sum())(gain), mapped(keys, gain)

    agrees(sharded, jax.random.split(KEY, 4), 0.7, strategies=["lazy"])


@pytest.mark.every_jax
def test_a_sharded_batch_under_an_explicit_mesh():
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("envs",))):
        agrees(graded((0, 1), size=16, sharding=mesh), 0.5, 0.7)


@pytest.mark.every_jax
@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="Its select fails there, also masked")
def test_a_users_vmap_over_an_explicit_mesh():
    def run(strategy, keys):
        env = Drift().pipe(jf.AutoReset(strategy=strategy))
        return jax.vmap(lambda key: env.step(key, env.init(key)[0], jnp.ones(2)))(keys)[0].env["x"]

    with jax.set_mesh(mesh := jax.make_mesh((4,), ("envs",))):
        by_env = NamedSharding(mesh, PartitionSpec("envs"))
        agrees(run, jax.device_put(jax.random.split(KEY, 16), by_env))


@pytest.mark.every_jax
def test_it_is_exported_for_all_back_ends_with_its_gradient():
    run = jax.jit(lambda weight, gain: total("auto", weight, gain))
    exported = jax.export.export(run, platforms=["cpu", "cuda", "tpu"])(0.5, 0.7)
    call = jax.export.deserialize(exported.serialize(vjp_order=1)).call
    same(jax.value_and_grad(call, (0, 1))(0.5, 0.7), graded((0, 1))("masked", 0.5, 0.7), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS)
def test_each_back_ends_way_with_flat_rows_and_typed_keys(platform):
    class Keeps(Dice):
        def init(self, key):
            return (key, jnp.zeros((2, 0)), jnp.ones((9, 9), jnp.bfloat16)), super().init(key)[1]

        def step(self, key, state, action):
            timestep = super().step(state[0], None, action)[1]
            return (key, state[1], state[2] + 1), timestep

    def run(strategy):
        env = Keeps((2, 3)).pipe(jf.AutoReset(strategy=strategy)).vectorize(33)
        carry, steps = roll(env, 4)
        return carry.state.env[1:], steps

    with as_on(platform):
        same(run("lazy"), run("masked"))


def across_envs(x):
    return x + jax.lax.psum(x, "mine")


def through_a_ref(x):
    ref = jax.new_ref(x)
    ref[...] += 1
    return jax.freeze(ref)


def by_rbg(x):
    seed = jax.lax.bitcast_convert_type(x[0], jnp.uint32)
    return x + jax.random.uniform(jax.random.key(seed, impl="rbg"), (2,), jnp.float32)


@pytest.mark.every_jax
@pytest.mark.parametrize("shift", [across_envs, through_a_ref, by_rbg])
def test_where_lazy_could_differ_the_default_still_equals_masked_and_says_nothing(shift):
    def run(strategy, keys):
        env = Drift(shift=shift).pipe(jf.AutoReset(strategy=strategy))
        play = functools.partial(jf.rollout, env, policy_of(0.5), num_steps=4)
        return jax.vmap(lambda key: play(key)[1].observation, axis_name="mine")(keys)

    agrees(run, jax.random.split(KEY, 8))


@pytest.mark.every_jax
def test_other_key_modes_and_the_leak_checker():
    with jax.threefry_partitionable(False), jax.checking_leaks():
        agrees(graded(0), 0.5)


BEFORE = [
    lambda: jf.FrameSkip(2, interpolation="linear"),
    lambda: jf.TimeLimit(3),
    lambda: jf.NoopReset(2),
    lambda: jf.Trial(2),
    lambda: jf.OnAction(jf.Delay((0, 2))),
    lambda: jf.Levels({"gain": [0.5, 0.9], "chance": 0.3}, weights=[1, 2]),
]
ANYWHERE = [
    lambda: jf.Delay(1, padding=0.5),
    lambda: jf.Noise(0.1),
    lambda: jf.Smooth(0.5),
    lambda: jf.Chain(jf.FrameStack(2), jf.Map(lambda x: x.mean(0))),
    lambda: jf.EpisodeStats(),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", sweep(range(6), every=3))
def test_random_pipes_have_the_masked_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    beneath = rng.permutation([BEFORE[seed], rng.choice(BEFORE[:3]), rng.choice(ANYWHERE)])
    above = rng.choice([*ANYWHERE[:-1], lambda: jf.EpisodeStats(prefix="outer")], 2, replace=False)

    def run(strategy, weight, offset):
        def made(make):
            return jf.Trial(2, strategy=strategy) if make is BEFORE[3] else make()

        reset = jf.AutoReset(mode=MODES[seed % 2], strategy=strategy)
        bare = Drift(shift=lambda x: x + offset)
        env = bare.pipe(*map(made, beneath), reset, *map(made, above)).vectorize(7)
        steps = jf.rollout(env, policy_of(weight), KEY, 6)[1]
        return steps.reward.sum() + jnp.sum(steps.observation**2), (steps.observation, steps.done)

    def both(strategy, *args):
        of_policy = jax.value_and_grad(run, 1, has_aux=True)(strategy, *args)
        return of_policy, jax.grad(run, 2, has_aux=True)(strategy, *args)[0]

    assert "popcnt" in jax.jit(functools.partial(run, "auto")).lower(0.5, 0.1).as_text()
    agrees(both, 0.5, 0.1)
