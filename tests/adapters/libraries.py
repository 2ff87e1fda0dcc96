"""Each library's registered envs, and how to drive one by hand."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxframes as jf

NEVER = 10_000  # A time limit that no run here reaches.


class ByHand(NamedTuple):
    """`reset(key) -> (state, observation)`, and `step(key, state, action)`, which adds the reward
    and whether the episode ended for any reason. Neither resets by itself."""

    reset: Callable
    step: Callable


class Library(NamedTuple):
    names: Callable[[], list[str]]
    adapt: Callable[[str], Any]
    # The adapted env and the library's own, each with episodes of at most this many steps.
    limited: Callable[[str, int], tuple[Any, ByHand]]
    # The envs that are run, each with a limit at which some episodes also end by themselves.
    families: dict[str, int]
    # The reason, for each env or prefix that cannot be traced.
    left_out: dict[str, str]


def legacy(key):
    return jax.random.key_data(key)


def gymnax_names():
    import gymnax

    return list(gymnax.registered_envs)


def gymnax_limited(name, limit):
    env = jf.from_gymnax(name)
    field, clock = (
        ("max_timesteps", "timestep") if "Craftax" in name else ("max_steps_in_episode", "time")
    )
    raw, params = env.backend, env.params.replace(**{field: limit})

    def step(key, state, action):
        observation, state, reward, done, _ = raw.step_env(key, state, action, params)
        return (
            state,
            observation,
            reward.reshape(()),
            done.reshape(()) | (getattr(state, clock) >= limit),
        )

    return jf.from_gymnax(raw, params), ByHand(lambda key: raw.reset_env(key, params)[::-1], step)


def physics_by_hand(raw):
    def reset(key):
        state = raw.reset(legacy(key))
        return state, state.obs

    def step(key, state, action):
        state = jax.tree.map(lambda x: x, state)
        if "rng" in state.info:
            state.info["rng"] = legacy(key)
        state = raw.step(state, action)
        return state, state.obs, state.reward, state.done > 0

    return ByHand(reset, step)


def brax_names():
    from brax import envs

    return list(envs._envs)


def brax_limited(name, limit):
    from brax import envs

    make = functools.partial(envs.create, name, limit, backend="spring")
    return jf.from_brax(make()), physics_by_hand(make(auto_reset=False))


def playground_names():
    from mujoco_playground import registry

    return list(registry.ALL_ENVS)


def playground_limited(name, limit, **options):
    from brax.envs.wrappers.training import EpisodeWrapper

    env = jf.from_playground(name, episode_length=limit, **options)
    return env, physics_by_hand(EpisodeWrapper(env.backend, limit, 1))


def playground_downloads():
    from mujoco_playground import dm_control_suite

    return [name for name in playground_names() if name not in dm_control_suite.ALL_ENVS]


def jaxmarl_names():
    import jaxmarl

    return list(jaxmarl.registered_envs)


def jaxmarl_limited(name, limit):
    import jaxmarl

    options, own = {"max_steps": limit}, {}
    if name.startswith("MPE") or "SMAX" in name:  # They check their limit before they count.
        options = {"max_steps": limit - 1}
    elif name.startswith(("storm", "coin")):
        options = {"num_inner_steps": limit, "num_outer_steps": 1}
    elif name == "hanabi":
        options = {}
    elif name == "hopper_3x1":
        options, own = {"episode_length": limit}, {"auto_reset": False}

    def make(**more):
        if name != "switch_riddle":
            return jaxmarl.make(name, **options, **more)
        riddle = jaxmarl.make(name)
        riddle.max_steps = limit
        return riddle

    env, raw = jf.from_jaxmarl(make()), make(**own)

    def by_agent(value):
        if not name.startswith("storm"):
            return dict(value)
        if isinstance(value, tuple):
            return dict(zip(env.agents, value, strict=True))
        return {a: jax.tree.map(lambda x, i=i: x[i], value) for i, a in enumerate(env.agents)}

    def reset(key):
        observation, state = raw.reset(key)
        return state, by_agent(observation)

    def step(key, state, action):
        action = [action[a] for a in env.agents] if name.startswith("storm") else action
        observation, state, reward, done, _ = raw.step_env(key, state, action)
        reward = {a: by_agent(reward)[a].reshape(()) for a in env.agents}
        return state, by_agent(observation), reward, done["__all__"].reshape(())

    return env, ByHand(reset, step)


def jumanji_names():
    import jumanji

    return sorted(jumanji.registered_environments())


def jumanji_limited(name, limit):
    import jumanji

    raw = jumanji.make(name)
    raw = jumanji.make(name, time_limit=limit) if hasattr(raw, "time_limit") else raw
    env = jf.from_jumanji(raw)

    def seen(timestep):
        def as_dicts(x):
            return {k: as_dicts(v) for k, v in x._asdict().items()} if hasattr(x, "_asdict") else x

        entries = as_dicts(timestep.observation)
        return {k: jax.tree.leaves(v) for k, v in entries.items() if k != "action_mask"}

    def reset(key):
        state, timestep = raw.reset(legacy(key))
        return state, seen(timestep)

    def step(key, state, action):
        if action.shape != raw.action_spec.shape:
            action = jnp.stack(jnp.unravel_index(action, raw.action_spec.num_values))
        state, timestep = raw.step(
            jax.tree.map(lambda x: x, state).replace(key=legacy(key)), action
        )
        return state, seen(timestep), timestep.reward, timestep.last()

    return env, ByHand(reset, step)


def navix_names():
    import navix

    return list(navix.registry())


def navix_limited(name, limit):
    import navix

    raw = navix.make(name).replace(max_steps=limit)

    def step(key, state, action):
        state = raw.step(state.replace(state=state.state.replace(key=legacy(key))), action)
        return state, state.observation, state.reward, state.is_done()

    return jf.from_navix(raw), ByHand(
        lambda key: (x := raw.reset(legacy(key)), x.observation), step
    )


def xminigrid_names():
    import xminigrid

    return list(xminigrid.registered_environments())


def xminigrid_limited(name, limit):
    import xminigrid

    raw, params = xminigrid.make(name, max_steps=limit)

    def step(key, state, action):
        state = raw.step(params, state, action)
        return state, state.observation, state.reward, state.last()

    by_hand = ByHand(lambda key: (x := raw.reset(params, key), x.observation), step)
    return jf.from_xminigrid(raw, params), by_hand


def pgx_names():
    import pgx

    return [*pgx.available_envs(), "bridge_bidding"]


def pgx_limited(name, limit):
    import pgx

    raw = pgx.make(name)

    def step(key, state, action):
        state = raw.step(state, action, key)
        return state, state.observation, state.rewards, state.terminated

    return jf.from_pgx(name), ByHand(lambda key: (x := raw.init(key), x.observation), step)


DOWNLOADS = "downloads data"
CRAFTAX = [
    f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
]
LIBRARIES = {
    "gymnax": Library(
        gymnax_names,
        jf.from_gymnax,
        gymnax_limited,
        {"CartPole-v1": 14, "Catch-bsuite": 9, "Breakout-MinAtar": 6, "FourRooms-misc": 12},
        {"MNISTBandit": DOWNLOADS},
    ),
    "Craftax": Library(
        lambda: CRAFTAX, jf.from_gymnax, gymnax_limited, {"Craftax-Classic-Symbolic-v1": 3}, {}
    ),
    "brax": Library(
        brax_names,
        jf.from_brax,
        brax_limited,
        {"inverted_pendulum": 13},
        {"swimmer": "fails in brax itself after jax 0.9"},
    ),
    "Playground": Library(
        playground_names,
        jf.from_playground,
        playground_limited,
        {"PendulumSwingup": 3},
        {"Reacher": "fails in Playground itself with this MuJoCo"},
    ),
    "Playground on Warp": Library(
        playground_names,
        functools.partial(jf.from_playground, impl="warp"),
        functools.partial(playground_limited, impl="warp"),
        {"HopperHop": 3, "CartpoleBalance": 3, "WalkerWalk": 3},
        {"Reacher": "fails in Playground itself with this MuJoCo"},
    ),
    "JaxMARL": Library(
        jaxmarl_names,
        jf.from_jaxmarl,
        jaxmarl_limited,
        {
            "MPE_simple_reference_v3": 3,
            "switch_riddle": 2,
            "SMAX": 3,
            "hopper_3x1": 2,
            "storm": 3,
            "storm_2p": 3,
            "storm_np": 3,
            "hanabi": NEVER,
            "overcooked": 3,
            "overcooked_v2": 3,
            "coin_game": 3,
            "jaxnav": 3,
        },
        {
            "JaxRobotarium": "needs a package that JaxMARL does not ship",
            "LearnedPolicyEnemySMAX": "needs a trained policy as an argument",
        },
    ),
    "Jumanji": Library(
        jumanji_names,
        jf.from_jumanji,
        jumanji_limited,
        {
            "Snake-v1": 4,
            "TSP-v1": NEVER,
            "Tetris-v0": 8,
            "Minesweeper-v0": NEVER,
            "SearchAndRescue-v0": 3,
        },
        {"Sokoban": DOWNLOADS},
    ),
    "NAVIX": Library(navix_names, jf.from_navix, navix_limited, {"Navix-LavaGapS5-v0": 6}, {}),
    "pgx": Library(
        pgx_names,
        jf.from_pgx,
        pgx_limited,
        dict.fromkeys(["tic_tac_toe", "backgammon", "2048", "sparrow_mahjong"], NEVER),
        {"bridge_bidding": DOWNLOADS},
    ),
    "XLand-MiniGrid": Library(
        xminigrid_names,
        jf.from_xminigrid,
        xminigrid_limited,
        {"MiniGrid-EmptyRandom-5x5": 8, "XLand-MiniGrid-R1-9x9": 3},
        {},
    ),
}
