"""A user's state that outlasts a reset, through everything that restarts an env."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxframes as jf
from tests import odd_transforms as odd
from tests.envs import KEY, Slope, roll, same, standing


class Episodes(jf.Transform, jf.Lasting):
    """Counts its starts, and pays the count."""

    def init(self, env, key):
        return self.restart(env, key, 0)

    def restart(self, env, key, own):
        inner, timestep = env.init(key)
        return (inner, own + 1), timestep

    def step(self, env, key, state, action):
        state, timestep = super().step(env, key, state, action)
        return state, timestep._replace(reward=state[1].astype(float))


def counts(state, index=0):
    return state.transforms[index].tolist()


def of_lengths(pipe, lengths=(1, 2, 3, 9), **options):
    params = pipe.params | {"length": list(lengths)}
    return pipe.vectorize(len(lengths), params=params, **options)


@pytest.mark.parametrize("strategy", ["masked", pytest.param("lazy", marks=pytest.mark.every_jax)])
@pytest.mark.parametrize(
    ("mode", "expected"), [("same_step", [7, 4, 3, 1]), ("next_step", [4, 3, 2, 1])]
)
def test_each_env_keeps_its_own_count_at_any_depth(mode, strategy, expected):
    reset = jf.AutoReset(mode=mode, strategy=strategy)
    env = of_lengths(Slope().pipe(Episodes(), jf.FrameStack(2), Episodes(), reset))
    state = roll(env, 6, policy=standing)[0].state
    assert counts(state, 0) == counts(state, 2) == expected


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["masked", "lazy"])
def test_it_is_sharded_and_swept_over_seeds(strategy):
    pipe = Slope().pipe(Episodes(), jf.AutoReset(strategy=strategy), jf.Normalize())
    env = of_lengths(pipe, sharding=Mesh(jax.devices(), "envs"))
    carry = roll(env, 6, policy=standing)[0]
    assert counts(jf.reset_where(env, KEY, *carry[:2], [0, 1, 0, 1])[0]) == [7, 5, 3, 2]
    swept = jax.vmap(lambda key: jf.rollout(of_lengths(pipe), standing, key, 6)[0].state)
    assert counts(jax.jit(swept)(jax.random.split(KEY, 2))) == [[7, 4, 3, 1]] * 2


def test_reset_where_restarts_it_and_leaves_the_statistics():
    env = of_lengths(Slope().pipe(Episodes(), jf.AutoReset(), jf.Normalize(), jf.FrameStack(2)))
    before, timestep, _ = roll(env, 3, policy=standing)[0]
    state, timestep = jf.reset_where(env, KEY, before, timestep, [1, 0, 0, 1])
    assert counts(state) == [5, 2, 2, 2]
    same(state.statistics, before.statistics)
    same(timestep.observation[3, 0], timestep.observation[3, 1])


def test_it_needs_no_auto_reset_and_no_batch():
    env = Slope().pipe(Episodes())
    state, timestep = env.init(KEY)
    assert counts(jf.reset_where(env, KEY, state, timestep, True)[0]) == 2


@pytest.mark.parametrize("join", [jf.Trial(3), odd.Join(3)], ids=repr)
def test_a_transform_that_restarts_its_env_passes_on_what_the_last_step_left(join):
    env = Slope().pipe(odd.Seniority(), join, jf.AutoReset())
    steps = roll(env, 8, policy=standing)[1]
    assert steps.reward.tolist() == [1, 1, 3, 3, 5, 5, 7, 7]
    assert steps.done.tolist() == [False] * 5 + [True, False, False]


def test_a_restart_that_hides_the_last_state_is_refused():
    class Hidden(odd.Join):
        def step(self, env, key, state, action):
            return jax.jit(lambda *given: odd.Join.step(self, env, *given))(key, state, action)

    with pytest.raises(ValueError, match=r"Hidden\(2\) restarts .* from Episodes\(\)"):
        Slope().pipe(Episodes(), Hidden(2))


@pytest.mark.every_jax
@pytest.mark.third_party
def test_the_exports_keep_it():
    pipe = Slope(1).pipe(Episodes())
    export = jf.to_gymnax(pipe)
    state = export.reset(KEY)[1]
    assert export.step(KEY, export.step(KEY, state, 0.0)[1], 0.0)[2] == 2

    vector = jf.to_gymnasium(pipe.vectorize(2))
    vector.reset(seed=0)
    vector.reset()
    vector.reset(options={"reset_mask": np.array([True, False])})
    assert vector.step(np.zeros(2, np.float32))[1].tolist() == [3, 2]


@pytest.mark.every_jax
def test_it_is_stored_with_the_state():
    table = Slope().params | {"slope": [1.0, 2.0, 3.0]}
    levels = jf.Levels(table, advance=lambda key, level, _: (level + 1) % 3)
    env = of_lengths(Slope().pipe(Episodes(), levels, jf.Trial(2), jf.AutoReset()))
    state = roll(env, 5, policy=standing)[0].state
    same(jf.from_checkpoint(env, jf.to_checkpoint(env, state)), state)
    same(pickle.loads(pickle.dumps(state)), state)
    blank = env.init(KEY)[0]
    same(flax.serialization.from_bytes(blank, flax.serialization.to_bytes(state)), state)


class Shown(Episodes):
    """Adds the count to its first observation."""

    def restart(self, env, key, own):
        state, start = super().restart(env, key, own)
        return state, odd.showing(start, start.observation + jnp.asarray(own, float))

    def init(self, env, key):
        inner, start = env.init(key)
        return (inner, 1), start


def test_tools_see_what_only_restart_does():
    def policy(key, timestep, _):
        return timestep.observation.sum()

    with pytest.raises(ValueError, match=r"Shown\(\), which carries state"):
        jf.Controller(Slope().pipe(Shown()), policy)
    with pytest.raises(ValueError, match="Shown"):
        roll(Slope().pipe(jf.FrameStack(2), Shown(), jf.AutoReset()), 2, compact=True)
    assert "left out" in repr(jf.Controller(Slope().pipe(Episodes()), policy))


@pytest.mark.slow
def test_check_transform_allows_what_lasts_and_tries_restart():
    class BadStart(Episodes):
        def restart(self, env, key, own):
            state, start = super().restart(env, key, own)
            return state, start._replace(
                observation=jnp.where(own == 0, start.observation, jnp.nan)
            )

    jf.testing.check_transform(odd.Seniority(), Slope())
    jf.testing.check_transform(jf.PreviousAction(), Slope().pipe(odd.Seniority()))
    with pytest.raises(AssertionError, match=r"observation from restart is \[nan"):
        jf.testing.check_transform(BadStart(), Slope())


def test_misuse_is_refused_when_the_pipe_is_built():
    class Widening(Shown):
        def restart(self, env, key, own):
            return Episodes.restart(self, env, key, own.astype(float))

    with pytest.raises(
        ValueError, match=r"state int32\[\] from init, but float32\[\] from restart"
    ):
        Slope().pipe(Widening())
    with pytest.raises(ValueError, match=r"replays one start, but Episodes\(\)"):
        Slope().pipe(Episodes(), jf.AutoReset(strategy="cached"))
    with pytest.raises(ValueError, match=r"use pipe\(Episodes\(\), AutoReset\(\)\)"):
        Slope().pipe(jf.AutoReset(), Episodes())
    with pytest.raises(ValueError, match="a pipe around it would wipe"):
        jf.Pipe(Slope().pipe(Episodes()))
    with pytest.raises(TypeError, match="only a transform of an env"):
        Slope().pipe(type("Stream", (jf.Lasting, jf.Smooth), {"restart": None})(0.5))
