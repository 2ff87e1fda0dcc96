import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxframes as jf
from tests.adapters.test_held_keys import Keeper
from tests.envs import KEY, DrawnSlope, Slope, roll, same, standing, windy


def pick(bank, key, fresh):
    return fresh | {"x": bank[jax.random.randint(key, (), 0, len(bank))]}


def from_bank(*places):
    return jf.StartFrom(Partial(pick, np.array(places, float)), observe=Slope().observe)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_no_layer_beneath_sees_the_start_that_was_replaced(mode):
    def doubled(timestep, state, action):
        return timestep._replace(observation=2 * state["x"])

    env = Slope().pipe(
        jf.Rewrite(doubled), jf.FrameStack(3), from_bank(2, 3), jf.AutoReset(mode=mode)
    )
    steps = jax.device_get(roll(env.vectorize(8), 5, policy=standing)[1])
    assert {tuple(x) for x in steps.observation[steps.first]} == {(4, 4, 4), (6, 6, 6)}


def test_a_new_bank_needs_no_new_compilation():
    traces = []

    @jax.jit
    def place(env):
        traces.append(None)
        return env.init(KEY)[1].observation[1]

    observe = Slope().observe
    for x in (2.0, 3.0):
        assert place(Slope().pipe(jf.StartFrom(Partial(pick, np.array([x])), observe=observe))) == x
    assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["masked", "lazy"])
def test_no_bank_or_table_is_copied_for_each_env(strategy):
    def temporary_bytes(size):
        levels = jf.Levels(Slope().params | {"slope": np.ones(size)}, weights=np.ones(size))
        start, reset = from_bank(*range(size)), jf.AutoReset(strategy=strategy)
        env = Slope().pipe(start, jf.FrameSkip(2), jf.Trial(2), levels, reset).vectorize(256)
        run = jax.jit(lambda env: jf.rollout(env, standing, KEY, 4)[1].observation)
        return run.lower(env).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10_000) - temporary_bytes(10) < 16 * 4 * 10_000


@pytest.mark.third_party
def test_the_clock_is_the_stored_states_unless_fn_takes_the_fresh_one():
    env = jf.from_gymnax("Pendulum-v1")
    stored = env.init(KEY)[0].replace(time=198)
    late = env.pipe(jf.StartFrom(lambda key, fresh: stored))
    early = env.pipe(jf.StartFrom(lambda key, fresh: stored.replace(time=fresh.time)))
    assert roll(late, 2)[1].truncated.tolist() == [False, True]
    assert not roll(early, 2)[1].truncated.any()


@pytest.mark.third_party
def test_the_library_observes_with_the_episodes_parameters():
    env = jf.from_gymnax("MemoryChain-bsuite")
    levels = jf.Levels(env.params.replace(memory_length=[4, 8]), weights=[0, 1])
    start = jf.StartFrom(lambda key, fresh: fresh.replace(time=2))
    for order in ((levels, start), (start, levels)):
        assert env.pipe(*order).init(KEY)[1].observation[0] == 1 - 2 / 8


@pytest.mark.third_party
def test_an_env_that_starts_with_another_view_than_its_library_gives_is_refused():
    class Offset(type(gymnax.make("CartPole-v1")[0])):
        def __init__(self, offset):
            super().__init__()
            self.offset = offset

        def reset_env(self, key, params):
            observation, state = super().reset_env(key, params)
            return observation + self.offset, state

    start = jf.StartFrom(lambda key, cart: cart.replace(x=1))
    assert jax.jit(lambda: jf.from_gymnax(Offset(0)).pipe(start).init(KEY))()[1].observation[0] == 1
    with pytest.raises(ValueError, match=r"starts with other observations.*Pass observe="):
        jf.from_gymnax(Offset(1)).pipe(start)


class Gated(Slope):
    action_spec = jf.Discrete(2)

    def mask(self, state):
        return jnp.stack([state["x"] < 2, state["x"] >= 2])

    def init(self, key):
        state, start = super().init(key)
        return state, start._replace(action_mask=self.mask(state))


def test_the_mask_is_the_new_states():
    env, fn = Gated(), Partial(pick, jnp.array([3.0]))
    start = jf.StartFrom(fn, observe=lambda state: (env.observe(state), env.mask(state)))
    assert env.pipe(start).init(KEY)[1].action_mask.tolist() == [False, True]
    with pytest.raises(ValueError, match=r"returns its \(observation, mask\)"):
        env.pipe(jf.StartFrom(fn, observe=env.observe))


def test_observe_is_given_the_episodes_parameters_if_it_names_them():
    def observe(state, params):
        return Slope().with_params(params).observe(state)

    levels = jf.Levels(Slope().params | {"slope": [7]})
    start = jf.StartFrom(Partial(pick, jnp.array([3.0])), observe=observe)
    same(Slope().pipe(start, levels).init(KEY)[1].observation, [0, 3, 7, 0])


def test_two_apply_in_their_order():
    fivefold = jf.StartFrom(lambda key, s: s | {"x": 5 * s["x"]}, observe=Slope().observe)
    assert Slope().pipe(from_bank(2), fivefold).init(KEY)[1].observation[1] == 10


def test_drawn_parameters_stay():
    env = DrawnSlope(windy)
    state, _ = env.pipe(from_bank(3)).init(KEY)
    same(state.env.drawn, env.init(KEY)[0].drawn)
    assert state.env.state["x"] == 3


@pytest.mark.slow
def test_it_keeps_the_contract():
    jf.testing.check_transform(from_bank(1, 2, 3), Slope())


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([jf.StartFrom(lambda key, state: state)], r"Slope offers no way.*float32\[4\]"),
        ([jf.StartFrom(lambda key, state: state["x"], observe=id)], "that fn returns has the str"),
        ([jf.StartFrom(lambda key, state: state, observe=lambda _: 0.0)], r"Pass shape \(4,\)"),
        ([from_bank(1), jf.AutoReset(strategy="cached")], r"StartFrom\(Partial\(pick\)"),
        ([jf.AutoReset(), from_bank(1)], "wrong order"),
    ],
)
def test_errors(transforms, message):
    with pytest.raises(ValueError, match=message):
        Slope().pipe(transforms)


def test_a_stored_state_is_used_as_it_is_and_meets_new_chance_events():
    env = Keeper(jax.random.key_data)
    stored = env.init(KEY)[0]
    start = jf.StartFrom(lambda *_: stored, observe=lambda _: jnp.zeros(5))
    seen = roll(env.pipe(start).vectorize(3), 1)[1].next_observation[0]
    assert len(np.unique(seen[:, :4])) == 12
    same(seen[:, 4], [jax.random.uniform(stored["level"])] * 3)
