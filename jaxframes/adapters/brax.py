"""brax and MuJoCo Playground envs in."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.adapters.base import Adapter, Randomize, made_once
from jaxframes.adapters.foreign import as_flag, refuse_wrappers, with_innermost, wrappers_of
from jaxframes.adapters.randomizers import for_one_env
from jaxframes.base import checks
from jaxframes.base.calls import call_with
from jaxframes.base.keys import legacy_key
from jaxframes.base.optional import require
from jaxframes.base.ownership import package_of
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Box
from jaxframes.core.timestep import TimeStep
from jaxframes.transforms.episode import TimeLimit
from jaxframes.transforms.skip import FrameSkip

# brax's first reset fails on later MuJoCo versions.
MUJOCO = '"mujoco<4" "mujoco-mjx<4"'


def from_brax(name_or_env: Any, *, randomize: Randomize | None = None, **kwargs: object) -> Env:
    """Adapts a brax env. By name it has no time limit: add `TimeLimit(1000)` for the usual one.

    An env from `brax.envs.create` keeps its time limit, as a truncation, and loses its
    auto-reset. `env.params` is the physics system, and `info["metrics"]` holds the metrics.

    Args:
        name_or_env: A registered name, or an unbatched env.
        randomize: `fn(key, sys) -> sys`, called at each episode's start. One written for brax's
            trainers, `fn(sys, keys) -> (batched sys, in_axes)`, works too.
        **kwargs: For `brax.envs.get_environment`, such as `backend="spring"`.

    >>> jf.from_brax("fast").pipe(jf.TimeLimit(1000)).action_spec
    Box(-1.0, 1.0, (1,), float32)
    """
    if isinstance(name_or_env, str):
        envs = require("brax.envs", f"brax {MUJOCO}")
        name = checks.env_name("brax", name_or_env, envs._envs)  # noqa: SLF001 (no public list)
        return PhysicsEnv(name, made_once(envs.get_environment, name, **kwargs), "sys", randomize)
    backend = _without_auto_reset(name_or_env, kwargs)
    return PhysicsEnv(type(backend.unwrapped).__name__, backend, "sys", randomize)


def from_playground(name_or_env: Any, *, randomize: Randomize | None = None, **kwargs: Any) -> Env:
    """Adapts a MuJoCo Playground env, in a pipe with its config's `TimeLimit`.

    Each step runs the config's `action_repeat` steps, and stops at an ending as a skip does.

    `env.params` is the MJX model, and `info["metrics"]` holds the metrics.

    Args:
        name_or_env: A registered name, or an unbatched env.
        randomize: `fn(key, model) -> model`, called at each episode's start. One of Playground's
            own, `fn(model, keys) -> (batched model, in_axes)`, works too.
        **kwargs: Overrides of its config, such as `episode_length=500`. `impl` is "jax",
            or "warp" for MuJoCo Warp.

    Returns:
        A single env, as a pipe that ends in `TimeLimit`.

    >>> jf.from_playground("CartpoleBalance").time_limit
    1000
    """
    if isinstance(name_or_env, str):
        registry = require("mujoco_playground", f"playground {MUJOCO}").registry
        name = checks.env_name("Playground", name_or_env, registry.ALL_ENVS)
        overrides = {"impl": "jax", **kwargs.pop("config_overrides", {}), **kwargs}
        backend = made_once(registry.load, name, config_overrides=overrides)
    else:
        backend = _without_auto_reset(name_or_env, kwargs)
        name = type(backend.unwrapped).__name__
    env = PhysicsEnv(name, backend, "_mjx_model", randomize)
    config = backend.unwrapped._config  # noqa: SLF001 (no public way)
    limit, repeat = config.get("episode_length"), config.get("action_repeat", 1)
    env = env._replace(action_repeat=checks.count("action_repeat", repeat))
    return env if limit is None else env.pipe(TimeLimit(-(-limit // repeat)))


def _without_auto_reset(backend: Any, options: dict[str, Any]) -> Any:
    checks.made_env("brax or Playground", backend, options, "unwrapped", "action_size")
    is_theirs = package_of(type(backend)) in ("brax", "mujoco_playground")
    if is_theirs and type(backend).__name__.endswith("AutoResetWrapper"):
        backend = backend.env
    refuse_wrappers(backend, "env")
    return backend


def episode_length(backend: Any) -> int | None:
    """The limit of brax's `EpisodeWrapper`, if that is around the env."""
    wrappers = map(vars, wrappers_of(backend, "env")[:-1])
    return next((int(x["episode_length"]) for x in wrappers if "episode_length" in x), None)


def end_flags(state: Any, limit: int | None) -> tuple[jax.Array, jax.Array]:
    """`(terminated, truncated)`. brax's "truncation" is 0 for an env that ends at its limit."""
    done, info = as_flag(state.done), state.info
    # Not "time_out", which some envs set for every ending.
    cut_short = done & as_flag(info.get("truncation", 0))
    at_limit = limit is not None and "steps" in info and info["steps"] >= limit
    return done & ~cut_short, cut_short | at_limit


def observed(backend: Any, state: Any) -> Any:
    """`state` with its observation worked out anew, as at a reset."""
    observe = backend._get_obs  # noqa: SLF001 (no public way)
    if hasattr(state, "data"):  # Playground's.
        return state.replace(obs=observe(state.data, state.info))
    idle = jnp.zeros(backend.action_size)  # The humanoids also show their last action.
    return state.replace(obs=call_with(observe, state.pipeline_state, action=idle))


class PhysicsEnv(Adapter):
    def __init__(self, name: str, backend: Any, model: str, randomize: Randomize | None) -> None:
        self._model_attribute, self.time_limit = model, episode_length(backend)
        self.action_repeat = 1
        # Policies act in [-1, 1]; the env maps that onto its actuators' ranges.
        self.action_spec = Box(-1, 1, (backend.action_size,), float)
        params = getattr(backend.unwrapped, model, None)
        super().__init__(name, backend, params, randomize and for_one_env(randomize, params))

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        if self.action_repeat == 1:
            return super().step(key, state, action)
        # Not a layer of the pipe, since one step of Playground's task is all of these.
        skip = FrameSkip(self.action_repeat, sum_info="metrics")
        once = self._replace(action_repeat=1)
        (state, _), timestep = skip.step(once, checks.key(key), (state, None), action)
        info = {name: timestep.info[name] for name in self._shapes["info"]}
        like = self._shapes["info"]["metrics"]
        info["metrics"] = jax.tree.map(lambda x, y: x.astype(y.dtype), info["metrics"], like)
        return state, timestep._replace(info=info)

    def _env(self, params: PyTree) -> Any:
        if params is None:
            return self.backend
        return with_innermost(self.backend, "env", **{self._model_attribute: params})

    def reset_backend(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree, None]:
        # Both libraries read the shape of legacy keys, and keep them in their states.
        state = self._env(params).reset(legacy_key(key))
        return state, state.obs, None

    def _observe_backend(
        self, key: jax.Array, state: PyTree, params: PyTree
    ) -> tuple[PyTree, PyTree, None]:
        state = observed(self._env(params).unwrapped, state)
        return state, state.obs, None

    def step_backend(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        state = self._env(params).step(state, action)
        info = {name: entry for name, entry in state.info.items() if name != "rng"}
        return state, TimeStep.transition(
            state.obs,
            state.reward,
            *end_flags(state, self.time_limit),
            info=info | {"metrics": state.metrics},
        )
