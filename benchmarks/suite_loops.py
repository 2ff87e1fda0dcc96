"""Each suite's envs under its own auto-reset, as its own examples run them, and under ours."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxframes as jf
from benchmarks import by_hand
from jaxframes.adapters.foreign import copied
from jaxframes.base.trees import PyTree


class Seen(NamedTuple):
    """A batch's state, and what a learner reads of it."""

    state: PyTree
    observation: PyTree
    mask: PyTree
    reward: PyTree
    done: jax.Array


class Loop(NamedTuple):
    init: Callable[[jax.Array], Seen]
    step: Callable[[jax.Array, PyTree, PyTree], Seen]  # Of one key, the state and the actions.


# Each suite's function takes an env's name and a batch size. It returns our env, and its own loops.
Sides = tuple[jf.Env, dict[str, Loop]]


def ours(env: jf.Env, size: int, **reset: Any) -> Loop:
    batch = env.pipe(jf.AutoReset(**reset)).vectorize(size)

    def seen(state: PyTree, timestep: jf.TimeStep) -> Seen:
        return Seen(
            state, timestep.observation, timestep.action_mask, timestep.reward, timestep.done
        )

    return Loop(lambda key: seen(*batch.init(key)), lambda *inputs: seen(*batch.step(*inputs)))


def _vmapped(size: int, init: Callable[..., Seen], step: Callable[..., Seen]) -> Loop:
    return Loop(
        lambda key: jax.vmap(init)(jax.random.split(key, size)),
        lambda key, *inputs: jax.vmap(step)(jax.random.split(key, size), *inputs),
    )


def gymnax(name: str, size: int) -> Sides:
    env = jf.from_gymnax(name)
    return env, {"own": _like_gymnax(env.backend, env.params, size)}


def _like_gymnax(backend: Any, params: PyTree, size: int) -> Loop:
    def init(key: jax.Array) -> Seen:
        observation, state = backend.reset(key, params)
        return Seen(state, observation, None, 0.0, False)

    def step(key: jax.Array, state: PyTree, action: PyTree) -> Seen:
        observation, state, reward, *flags, _ = backend.step(key, state, action, params)
        return Seen(state, observation, None, reward, flags[0] | flags[-1])

    return _vmapped(size, init, step)


def craftax(name: str, size: int) -> Sides:
    from craftax.craftax_env import make_craftax_env_from_name

    env = jf.from_gymnax(name)
    raw, params = env.backend, env.params
    own = _like_gymnax(make_craftax_env_from_name(name, auto_reset=True), params, size)

    def optimistic(key: jax.Array, state: PyTree, action: PyTree) -> Seen:
        """Its baselines' scheme: one new world for 16 envs, which envs that end may share."""
        step_key, reset_key = jax.random.split(key)
        observation, state, reward, done, _ = jax.vmap(raw.step_env, (0, 0, 0, None))(
            jax.random.split(step_key, size), state, action, params
        )
        worlds = jax.vmap(raw.reset_env, (0, None))(jax.random.split(reset_key, size // 16), params)
        fresh = jax.tree.map(lambda x: x[(jnp.cumsum(done) - 1) % (size // 16)], worlds)
        observation, state = jax.vmap(by_hand.where)(done, fresh, (observation, state))
        return Seen(state, observation, None, reward, done)

    return env, {"own": own, "optimistic": own._replace(step=optimistic)}


def _like_brax(batched: Any, size: int) -> Loop:
    def seen(state: PyTree) -> Seen:
        return Seen(state, state.obs, None, state.reward, state.done > 0)

    def step(key: jax.Array, state: PyTree, action: PyTree) -> Seen:
        return seen(batched.step(jax.tree.map(lambda x: x, state), action))  # It writes into dicts.

    return Loop(
        lambda key: seen(batched.reset(jax.random.key_data(jax.random.split(key, size)))), step
    )


def brax(name: str, size: int) -> Sides:
    from brax.envs import training

    env = jf.from_brax(name, backend="spring")
    return env.pipe(jf.TimeLimit(1000)), {"cached": _like_brax(training.wrap(env.backend), size)}


def playground(name: str, size: int, episode_length: int = 1000, **options: Any) -> Sides:
    from mujoco_playground import wrapper

    env = jf.from_playground(name, episode_length=episode_length, **options)
    if options.get("impl") == "warp":  # Or it prints at each step that its solver was cut short.
        quiet = env.params.tree_replace({"opt._impl.warn_overflow": 0})
        env = jf.from_playground(copied(env.backend, _mjx_model=quiet))
    ways = {"own": True, "cached": False}
    wrapped = {
        k: wrapper.wrap_for_brax_training(env.backend, episode_length=episode_length, full_reset=x)
        for k, x in ways.items()
    }
    return env, {way: _like_brax(batched, size) for way, batched in wrapped.items()}


def jaxmarl(name: str, size: int) -> Sides:
    env = jf.from_jaxmarl(name)
    backend, has_masks = env.backend, env.init(jax.random.key(0))[1].action_mask is not None

    def seen(observation: PyTree, state: PyTree, reward: PyTree, done: Any) -> Seen:
        mask = backend.get_legal_moves(state) if has_masks else None
        return Seen(state, observation, mask, {a: reward[a] for a in env.agents}, done["__all__"])

    def init(key: jax.Array) -> Seen:
        return seen(*backend.reset(key), dict.fromkeys(env.agents, 0.0), {"__all__": False})

    return env, {"own": _vmapped(size, init, lambda *inputs: seen(*backend.step(*inputs)[:4]))}


def jumanji(name: str, size: int) -> Sides:
    from jumanji.wrappers import AutoResetWrapper

    env = jf.from_jumanji(name)
    wrapped = AutoResetWrapper(env.backend)

    def seen(state: PyTree, timestep: Any) -> Seen:
        observation = timestep.observation._asdict()
        mask = observation.pop("action_mask")
        return Seen(state, observation, mask, timestep.reward, timestep.last())

    def init(key: jax.Array) -> Seen:
        return seen(*wrapped.reset(jax.random.key_data(key)))

    return env, {"own": _vmapped(size, init, lambda _, *inputs: seen(*wrapped.step(*inputs)))}


def navix(name: str, size: int) -> Sides:
    env = jf.from_navix(name)

    def seen(timestep: Any) -> Seen:
        return Seen(timestep, timestep.observation, None, timestep.reward, timestep.is_done())

    def init(key: jax.Array) -> Seen:
        return seen(env.backend.reset(jax.random.key_data(key)))

    return env, {"own": _vmapped(size, init, lambda _, *inputs: seen(env.backend.step(*inputs)))}


def xland(name: str, size: int) -> Sides:
    from xminigrid.wrappers import GymAutoResetWrapper

    env = jf.from_xminigrid(name)
    wrapped = GymAutoResetWrapper(env.backend)

    def seen(timestep: Any) -> Seen:
        return Seen(timestep, timestep.observation, None, timestep.reward, timestep.last())

    def step(key: jax.Array, timestep: PyTree, action: PyTree) -> Seen:
        return seen(wrapped.step(env.params, timestep, action))

    return env, {"own": _vmapped(size, lambda key: seen(wrapped.reset(env.params, key)), step)}


def pgx(name: str, size: int) -> Sides:
    from pgx.experimental import auto_reset

    env = jf.from_pgx(name)
    own_step = auto_reset(env.backend.step, env.backend.init)

    def seen(state: Any) -> Seen:
        done = state.terminated | state.truncated
        return Seen(state, state.observation, state.legal_action_mask, state.rewards, done)

    def step(key: jax.Array, state: PyTree, action: PyTree) -> Seen:
        return seen(own_step(state, action, key))

    return env, {"own": _vmapped(size, lambda key: seen(env.backend.init(key)), step)}
