"""Jumanji envs in."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.adapters.base import Adapter, made_once, true_spec
from jaxframes.adapters.foreign import NO_LIMIT, refuse_wrappers, with_innermost
from jaxframes.base import checks
from jaxframes.base.keys import legacy_key
from jaxframes.base.optional import require
from jaxframes.base.trees import PyTree, entries_of, new_containers
from jaxframes.core.env import Env
from jaxframes.core.specs import Box, Discrete, Spec
from jaxframes.core.timestep import TimeStep

# These leave the bounds that they declare.
UNBOUNDED = {"TSP"}
MASKS_WHOLE_ACTIONS = {"BinPack", "FlatPack", "Minesweeper", "Sudoku", "Tetris"}


def from_jumanji(name_or_env: Any, **kwargs: object) -> Env:
    """Adapts a Jumanji env. Its time limit is a truncation, also where Jumanji says otherwise.

    The observation is a dict, without the mask, which is in `action_mask`. Where that mask is over
    whole actions, as over Sudoku's (row, column, digit), the action is one index into it, in
    row-major order. Jumanji's `extras` are in `info`.

    Args:
        name_or_env: A registered name, or an env that is not batched and does not reset itself.
        **kwargs: For `jumanji.make`.

    >>> env = jf.from_jumanji("Snake-v1")
    >>> sorted(env.observation_spec), env.action_spec
    (['grid', 'step_count'], Discrete(4))
    """
    if isinstance(name_or_env, str):
        jumanji = require("jumanji", "jumanji")
        name = checks.env_name("Jumanji", name_or_env, jumanji.registered_environments())
        return JumanjiEnv(name, made_once(jumanji.make, name, **kwargs))
    checks.made_env("Jumanji", name_or_env, kwargs, "discount_spec", "unwrapped")
    refuse_wrappers(name_or_env)
    return JumanjiEnv(type(name_or_env.unwrapped).__name__, name_or_env)


def _as_dicts(value: object) -> PyTree:
    """Jumanji's records, whose entries transforms could not otherwise name."""
    is_record = hasattr(value, "_fields") or hasattr(value, "__dataclass_fields__")
    return {name: _as_dicts(x) for name, x in entries_of(value).items()} if is_record else value


def _spec(spec: Any) -> PyTree:
    if not hasattr(spec, "dtype"):
        return {name: _spec(part) for name, part in vars(spec)["_specs"].items()}
    if hasattr(spec, "num_values"):
        return Discrete(spec.num_values, dtype=spec.dtype)
    bounds = getattr(spec, "minimum", -math.inf), getattr(spec, "maximum", math.inf)
    return Box(*bounds, spec.shape, spec.dtype)


def _observation(env: Any, state: Any) -> PyTree:
    """Each env has its own private way to observe a state, or copies fields of it."""
    for name in ("_state_to_observation", "_observation_from_state"):
        if hasattr(env, name):
            return getattr(env, name)(state)
    if hasattr(env, "_observer"):
        return env._observer.state_to_observation(state)  # noqa: SLF001
    if hasattr(env, "_make_observation_and_extras"):
        return env._make_observation_and_extras(state)[1]  # noqa: SLF001
    computed = {
        "agents_view": lambda: env._make_observations(state.grid, state.agents, state.shelves),  # noqa: SLF001
        "action_mask": lambda: env._get_valid_actions(state.empty_tile_position),  # noqa: SLF001
    }
    names = _spec(env.observation_spec)
    return {x: getattr(state, x) if hasattr(state, x) else computed[x]() for x in names}


class JumanjiEnv(Adapter):
    def __init__(self, name: str, backend: Any) -> None:
        self.time_limit = vars(backend.unwrapped).get("time_limit")
        declared, spec = _spec(backend.observation_spec), _spec(backend.action_spec)
        mask = declared.get("action_mask") if isinstance(declared, dict) else None
        self.action_spec, self._joint = _action_spec(spec, mask, type(backend.unwrapped))
        super().__init__(name, backend)
        if isinstance(declared, dict):
            declared.pop("step_count", None)  # Some declare one less than it reaches.
        trusted = type(backend.unwrapped).__name__ not in UNBOUNDED
        self.observation_spec = true_spec(
            declared if trusted else None, self._shapes["observation"]
        )

    def _split(self, observation: Any) -> tuple[PyTree, Any]:
        """The observation without its mask, which a stack should not hold, and the mask."""
        observation = _as_dicts(observation)
        if not isinstance(observation, dict) or "action_mask" not in observation:
            return observation, None
        rest = {name: entry for name, entry in observation.items() if name != "action_mask"}
        mask = observation["action_mask"]
        return rest, mask.ravel() if self._joint else mask

    def reset_backend(self, key: jax.Array, params: None) -> tuple[PyTree, PyTree, PyTree]:
        state, timestep = self.backend.reset(legacy_key(key))
        return state, *self._split(timestep.observation)

    def _observe_backend(
        self, key: jax.Array, state: PyTree, params: None
    ) -> tuple[PyTree, PyTree, PyTree]:
        return state, *self._split(_observation(self.backend.unwrapped, state))

    def step_backend(
        self, key: jax.Array, state: PyTree, action: PyTree, params: None
    ) -> tuple[PyTree, TimeStep]:
        if self._joint:
            action = jnp.stack(jnp.unravel_index(action, self._joint)).astype(action.dtype)
        new, timestep = self.backend.step(new_containers(state), action)
        # Most envs report their limit as a termination. XLA merges this with the real step.
        unlimited = with_innermost(self.backend, "_env", time_limit=NO_LIMIT)
        free = unlimited.step(new_containers(state), action)[1] if self.time_limit else timestep
        terminated = free.last() & jnp.all(free.discount == 0)
        clock = getattr(new, "step_count", getattr(new, "step", None))
        at_limit = bool(self.time_limit) and clock is not None and clock >= self.time_limit
        observation, mask = self._split(timestep.observation)
        return new, TimeStep.transition(
            observation,
            timestep.reward,
            timestep.last() & terminated,
            timestep.last() & (~terminated | at_limit),
            action_mask=mask,
            info=timestep.extras,
        )


def _action_spec(spec: Spec, mask: Spec | None, kind: type) -> tuple[Spec, tuple[int, ...]]:
    """Our spec, and the counts of the parts if they are joined into one index."""
    if mask is None:
        return spec, ()
    if not isinstance(spec, Discrete):  # MultiCVRP declares a range, one beyond its mask.
        return Discrete(mask.shape[-1], spec.shape, spec.dtype), ()
    # On a board of two rows, a mask over its cells has the shape of one for each part.
    is_whole = any(x.__name__ in MASKS_WHOLE_ACTIONS for x in kind.__mro__)
    if mask.shape == spec.choices.shape and not is_whole:
        return spec, ()
    if mask.shape != tuple(np.broadcast_to(spec.n, spec.shape).ravel()):
        raise ValueError(
            f"name_or_env has a mask of shape {mask.shape}, which does not fit its actions, "
            f"{spec}. Give it one flag for each choice of each part, or one for each whole action."
        )
    return Discrete(math.prod(mask.shape), dtype=spec.dtype), mask.shape
