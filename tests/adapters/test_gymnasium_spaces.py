"""Values cross the host's boundary by name and without loss, in both directions."""

import collections
import threading
from typing import NamedTuple

import flax.struct
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

import jaxframes as jf
from jaxframes.base.trees import get_entry
from tests.adapters.test_gymnasium import MODES, HostClock, clocks
from tests.envs import KEY, Dice, roll, same


def random_space(rng, depth=2):
    kind = rng.integers(5, 7) if depth == 2 else rng.integers(7 if depth else 5)
    if kind < 5:
        return [
            spaces.Discrete(rng.integers(2, 5)),
            spaces.MultiDiscrete(rng.integers(2, 4, [(2,), (2, 2)][rng.integers(2)])),
            spaces.MultiBinary(int(rng.integers(1, 4))),
            spaces.Box(-0.1, 0.1, (2,), [np.float32, np.float64][rng.integers(2)]),
            spaces.Box(-9, 2**30, (), np.int64),
        ][kind]
    parts = [random_space(rng, depth - 1) for _ in range(rng.integers(2, 4))]
    return spaces.Tuple(parts) if kind == 5 else spaces.Dict(list(zip("zam", parts, strict=False)))


def random_mask(space, rng):
    """In the form that `space.sample(mask=...)` takes."""
    if isinstance(space, spaces.Dict):
        return {name: random_mask(part, rng) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(random_mask(part, rng) for part in space)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(0, 3, space.shape, np.int8)

    def of_counts(n):
        return (
            tuple(map(of_counts, n)) if np.ndim(n) else rng.permutation(n).astype(np.int8) % 3 % 2
        )

    return (
        None
        if isinstance(space, spaces.Box)
        else of_counts(getattr(space, "nvec", getattr(space, "n", 0)))
    )


def as_choices(space, mask):
    """The same mask in our form."""
    if isinstance(space, spaces.Dict):
        return {name: as_choices(part, mask[name]) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(as_choices, space, mask))
    if isinstance(space, spaces.MultiBinary):
        return np.stack([mask != 1, mask != 0], -1)
    if isinstance(space, spaces.MultiDiscrete):
        rows = [np.pad(x, (0, space.nvec.max() - len(x))) for x in jax.tree.leaves(mask)]
        return np.reshape(rows, (*space.shape, -1))
    return mask


class Drawing(gymnasium.Env):
    """Draws all that it shows, and keeps what it is given."""

    def __init__(self, seed, index):
        rng, self.index = np.random.default_rng(seed), index
        self.observation_space, self.action_space = random_space(rng), random_space(rng)
        self.metadata = {}

    def shown(self):
        self.mask, count = random_mask(self.action_space, self.rng), int(self.rng.integers(2**30))
        info = {"z": count, "nested": {"flag": np.bool_(count % 2), "pair": [count % 5, 0.5]}}
        return self.observation_space.sample(), info | {"action_mask": self.mask, "name": "text"}

    def reset(self, *, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng, self.actions = np.random.default_rng(self.index), []
            self.observation_space.seed(self.index)
        return self.shown()

    def step(self, action):
        assert action in self.action_space
        self.actions.append(action)
        observation, info = self.shown()
        return observation, self.rng.normal(), *(self.rng.random(2) < 0.25), info


def row(tree, i):
    return jax.tree.map(lambda x: np.asarray(x)[i], tree)


def numbers(info, i):
    nested = {name: np.array(info["nested"][name][i]) for name in ("flag", "pair")}
    return {"z": info["z"][i], "nested": nested}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_random_spaces_cross_as_in_a_plain_loop(seed, mode):
    def make():
        return SyncVectorEnv([lambda i=i: Drawing(seed, i) for i in range(3)], autoreset_mode=mode)

    plain, inward, both_ways = (
        make(),
        jf.from_gymnasium(make()),
        jf.to_gymnasium(jf.from_gymnasium(make())),
    )
    space, (observation, info) = plain.single_action_space, plain.reset(seed=0)
    (state, timestep), (exported, exported_info) = inward.init(KEY), both_ways.reset(seed=0)
    plain.action_space.seed(seed)
    for _ in range(10):
        same((timestep.observation, exported), (observation, observation), 1e-7)
        assert exported in both_ways.observation_space
        for i, one in enumerate(plain.envs):
            expected = as_choices(space, one.mask)
            same(row(timestep.action_mask, i), expected)
            flat = [
                x
                for path, x in jax.tree.leaves_with_path(exported_info["action_mask"])
                if "'_" not in str(path)
            ]
            same(tuple(row(flat, i)), tuple(jax.tree.leaves(expected)))
        action = plain.action_space.sample()
        observation, *outcome, info = plain.step(action)
        state, timestep = inward.step(KEY, state, action)
        exported, *exported_outcome, exported_info = both_ways.step(action)
        ours = timestep.reward, timestep.terminated, timestep.truncated
        same((ours, tuple(exported_outcome)), (tuple(outcome),) * 2, 1e-6)
        for i in np.flatnonzero(timestep.valid):
            own, out = info, exported_info
            if mode == "SameStep" and timestep.done[i]:
                finals = row(timestep.final_observation, i), out["final_obs"][i]
                same(finals, (info["final_obs"][i],) * 2, 1e-7)
                own, out = info["final_info"], out["final_info"]
            same((row(timestep.info, i), numbers(out, i)), (numbers(own, i),) * 2)
    for host in inward.backend, both_ways.pipe.backend:
        same(*(tuple(tuple(one.actions) for one in env.envs) for env in (host, plain)), 1e-7)


@flax.struct.dataclass
class Reading:
    speed: float
    angle: float


class Pair(NamedTuple):
    speed: float
    angle: float


@pytest.mark.parametrize("record", [collections.OrderedDict, Reading, flax.core.FrozenDict, Pair])
def test_records_go_out_by_name(record):
    class Car(jf.Env):
        observation_spec = action_spec = record(speed=jf.Box(0, 1), angle=jf.Box(2, 3))

        def init(self, key):
            return (), jf.TimeStep.start(record(speed=1.0, angle=2.0))

        def step(self, key, state, action):
            return (), jf.TimeStep.transition(action, get_entry(action, ("speed",)))

    env = jf.to_gymnasium(Car().vectorize(1))
    speed, angle = (0, 1) if record is Pair else ("speed", "angle")
    start, _ = env.reset()
    assert (start[speed], start[angle]) == (1, 2) and start in env.observation_space
    action = collections.OrderedDict([(angle, np.float32([3])), (speed, np.float32([0.5]))])
    observation, reward, *_ = env.step(action)
    assert (observation[speed], observation[angle], reward) == (0.5, 3, 0.5)


@pytest.mark.slow
def test_each_env_starts_from_its_own_seed():
    env = jf.to_gymnasium(Dice().pipe(jf.EpisodeStats()).vectorize(3))
    a, b = env.reset(seed=[1, 2, 1])[0], env.reset(seed=np.array([3, 2, 4]))[0]
    assert a[0] == a[2] != b[0] and a[1] == b[1]
    partly = env.reset(
        seed=[1, None, None], options={"reset_mask": np.array([True, False, False])}
    )[0]
    same(partly, [a[0], b[1], b[2]])
    with pytest.raises(ValueError, match="has 2 seeds"):
        env.reset(seed=[1, 2])


def test_a_probability_that_starts_as_an_integer():
    env = jf.from_gymnasium(gymnasium.make_vec("FrozenLake-v1", 2, "sync"))
    same(env.step(KEY, env.init(KEY)[0], [0, 0])[1].info["prob"], [1 / 3, 1 / 3], 1e-6)


def host(reset_info, step_info=None, space=None, observation=0, **options):
    class Showing(gymnasium.Env):
        observation_space = spaces.Box(0, 2**40, (), np.int64)
        action_space, metadata = space or spaces.Discrete(3), {}

        def reset(self, **_):
            return np.array(0), reset_info

        def step(self, action):
            assert action in self.action_space
            return (
                np.array(observation),
                0,
                False,
                False,
                reset_info if step_info is None else step_info,
            )

    return jf.from_gymnasium(SyncVectorEnv([Showing], autoreset_mode="SameStep"), **options)


def stepped(env, action=0):
    return jax.block_until_ready(env.step(KEY, env.init(KEY)[0], jnp.full(1, action))[1])


MASK = np.int8([1, 0, 1])
LOSSES = {
    r"info\['x'\] holds 0.5, which int32 cannot": lambda: host({"x": 0}, {"x": 0.5}),
    r"info\['x'\] holds 4294967296": lambda: host({"x": 2**32}),
    r"info\['x'\] holds 2, which bool cannot": lambda: host({"x": False}, {"x": 2}),
    r"info\['x'\] is .*not numbers": lambda: host({"x": 0}, {"x": "text"}),
    r"observation holds 4294967296": lambda: host({}, observation=2**32),
    r"masks are for choices that count from 0": lambda: host(
        {"action_mask": MASK}, space=spaces.Discrete(3, start=1)
    ),
    r"does not fit the actions": lambda: host({"action_mask": MASK[:2]}),
    r"now an env lacks it": lambda: host({"action_mask": MASK}, {}),
    r"gave none at its first reset": lambda: host({}, {"action_mask": MASK}),
    r"autoreset_mode='NextStep'": lambda: jf.Replay(
        host({"action_mask": MASK}), 9, action_masks=True
    ),
}


@pytest.mark.parametrize("message", LOSSES)
def test_what_would_be_lost_is_refused(message):
    with pytest.raises(Exception, match=message):
        stepped(LOSSES[message]())


def test_the_advice_works():
    same(stepped(host({"x": 0}, {"x": 0.5}, info={"x": 0.0})).info, {"x": [0.5]})
    from_one = host(
        {"action_mask": MASK}, space=spaces.Discrete(3, start=1), info={"action_mask": MASK}
    )
    same(stepped(from_one, 1).info, {"action_mask": MASK[None]})
    flat = host({"action_mask": [0, 1, 1, 0, 1]}, space=spaces.MultiDiscrete([2, 3]))
    same(flat.init(KEY)[1].action_mask, [[[0, 1, 0], [1, 0, 1]]])


def test_a_clipped_action_lies_within_bounds_that_float32_lacks():
    env = host({}, space=spaces.Box(-0.1, 0.1, (), np.float64)).pipe(jf.ClipAction())
    assert stepped(env, 5.0).valid.all() and stepped(env, -5.0).valid.all()


class AtOnce(VectorWrapper):
    """Turns next-step resets into same-step ones."""

    def step(self, actions):
        observation, reward, terminated, truncated, info = self.env.step(actions)
        if terminated.any():
            info["final_obs"] = list(iterate(self.observation_space, observation))
            observation, _ = self.env.reset(options={"reset_mask": terminated.copy()})
        return observation, reward, terminated, truncated, info


def test_a_wrappers_mode_counts():
    with pytest.raises(Exception, match="says that it resets in next-step mode"):
        jax.block_until_ready(roll(jf.from_gymnasium(AtOnce(clocks("NextStep"))), 6))
    wrapped = AtOnce(clocks("NextStep"))
    wrapped.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    steps = roll(jf.from_gymnasium(wrapped), 6)[1]
    assert (steps.reward == 1).all() and steps.first[:, 0].tolist() == [True, False] * 3


def test_one_thread_runs_the_env():
    threads = set()

    class Noting(HostClock):
        def reset(self, **options):
            threads.add(threading.get_ident())
            return super().reset(**options)

        def step(self, action):
            threads.add(threading.get_ident())
            return super().step(action)

    env = jf.from_gymnasium(SyncVectorEnv([lambda: Noting(2)]))
    jax.block_until_ready((stepped(env), roll(env, 20)))
    assert len(threads) == 1


@pytest.mark.every_jax
def test_a_transform_logs_only_real_steps():
    log = []

    class Logging(jf.StepTransform):
        def on_action(self, env, state, action, key):
            def logged(action):
                jax.debug.callback(lambda: log.append("action"))
                return action + 1

            return state, jax.jit(logged)(action)

        def on_timestep(self, env, state, timestep, action, key):
            jax.debug.callback(lambda x: log.append(float(x)), timestep.final_observation)
            return state, timestep

    env = jf.from_gymnasium(SyncVectorEnv([lambda: HostClock(9)])).pipe(Logging(), jf.Normalize())
    roll(env, 3, policy=lambda *_: jnp.zeros(1))
    jax.effects_barrier()
    assert (
        sorted(log, key=str) == [1, 2, 3, *["action"] * 3]
        and env.backend.envs[0].actions == [1] * 3
    )


@pytest.mark.integration
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_with_endings_but_no_resets_is_refused(mode):
    from ale_py.vector_env import AtariVectorEnv

    env = jf.from_gymnasium(AtariVectorEnv("breakout", 1, life_loss_info=True, autoreset_mode=mode))
    with pytest.raises(Exception, match="life_loss_info=True"):
        jax.block_until_ready(roll(env, 60, policy=lambda *_: jnp.ones(1, int)))
