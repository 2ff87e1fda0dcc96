"""gymnax and Craftax envs in."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.adapters.base import Adapter, Randomize, true_spec
from jaxframes.adapters.foreign import as_flag, defined_in, refuse_bypass, spec_of_space
from jaxframes.adapters.gymnax_endings import (
    INNER_LIMIT,
    LIBRARIES,
    Step,
    Terminated,
    end_flags,
    find_limit,
    limited_parts,
    overrides,
    require_known_endings,
    started,
)
from jaxframes.base import checks
from jaxframes.base.calls import call_with
from jaxframes.base.optional import require
from jaxframes.base.static import fingerprint
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import neutral
from jaxframes.core.timestep import TimeStep

CRAFTAX_NAMES = [
    f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
]
# These leave the bounds that they declare, as Craftax's symbolic views do. BernoulliBandit's fail
# for an integer time limit.
UNBOUNDED = {"MemoryChain", "MetaMaze", "GaussianBandit", "UmbrellaChain", "BernoulliBandit"}
# The meta-learning envs draw their task into the state, where no first observation shows it.
TASK_FIELDS = {
    "BernoulliBandit": ("reward_probs", "exp_reward_best"),
    "GaussianBandit": ("mu",),
    "MetaMaze": ("goal",),
    "PointRobot": ("goal",),
}


def from_gymnax(
    name_or_env: Any,
    params: PyTree = None,
    *,
    randomize: Randomize | None = None,
    terminated: Terminated | None = None,
    bypass_step: bool = False,
    **kwargs: object,
) -> Env:
    """Adapts a gymnax (1.x or 0.0.9) or Craftax env, without its auto-reset.

    A step is the backend's `step_env` with the same key. Its time limit is a truncation. For a
    third party's env, flags in its `info` are believed. If it has none, and its `done` reads a step
    count with no limit to lift, this asks for `terminated`.

    Args:
        name_or_env: A registered name, an unwrapped env, or the pair that `gymnax.make` returns.
        params: The env's parameters, by default its own.
        randomize: `fn(key, params) -> params`, called at each episode's start.
        terminated: `fn(state, params)`: whether an episode's last state is a true end. Any
            other ending is then a truncation.
        bypass_step: Vouch that the env's own `step` adds only an auto-reset to `step_env`, as
            Kinetix's does. An env that overrides `step` or `reset` is otherwise refused.
        **kwargs: For `gymnax.make`.

    >>> def heavier(key, params):
    ...     return params.replace(m=jax.random.uniform(key, minval=1.0, maxval=2.0))
    >>> state, _ = jf.from_gymnax("Pendulum-v1", randomize=heavier).init(key)
    >>> list(state.drawn)
    ['m']
    """
    backend = name_or_env
    if isinstance(name_or_env, str):
        backend = _make(name_or_env, kwargs)
    else:
        checks.made_env("gymnax", backend, kwargs)
    if isinstance(backend, tuple):
        backend, params = backend[0], backend[1] if params is None else params
    methods = () if checks.flag("bypass_step", bypass_step) else ("step", "reset")
    fix = "If its step adds only an auto-reset to that, pass bypass_step=True"
    refuse_bypass(backend, "gymnax", (x for x in methods if overrides(backend, x)), fix)
    defaults = backend.default_params
    if params is not None and dataclasses.is_dataclass(defaults) > dataclasses.is_dataclass(params):
        raise TypeError(
            f"params={params!r:.80} is not the env's record. Pass env.params.replace(...)."
        )
    name = name_or_env if isinstance(name_or_env, str) else type(backend).__name__
    params = defaults if params is None else params
    terminated = terminated and checks.function("terminated", terminated)
    env = GymnaxEnv(name, backend, params, randomize, terminated)
    if terminated is None:
        require_known_endings(backend, params, neutral(env.action_spec))
    return env


def _make(name: str, kwargs: dict[str, Any]) -> Any:
    if name in CRAFTAX_NAMES:
        craftax = require("craftax.craftax_env", "craftax")
        return craftax.make_craftax_env_from_name(name, auto_reset=False, **kwargs)
    import gymnax

    checks.env_name("gymnax", name, [*gymnax.registered_envs, *CRAFTAX_NAMES])
    return gymnax.make(name, **kwargs)


class GymnaxEnv(Adapter):
    def __init__(
        self, name: str, backend: Any, params: PyTree, randomize: Any, terminated: Terminated | None
    ) -> None:
        self.terminated = terminated
        # gymnax envs compare by identity, which would recompile for each one made.
        identity: Any = type(backend), fingerprint(vars(backend))
        super().__init__(name, backend, params, randomize, identity)

    @property
    def observation_spec(self) -> PyTree:
        shapes, kind = self._shapes["observation"], type(self.backend).__name__
        # Drawn parameters can move the bounds.
        is_undeclared = not hasattr(self.backend, "observation_space")
        if (
            self.randomize
            or is_undeclared
            or kind in UNBOUNDED
            or re.match("Craftax.*Symbolic", kind)
        ):
            return true_spec(None, shapes)
        with jax.ensure_compile_time_eval():
            return true_spec(spec_of_space(self.backend.observation_space(self.params)), shapes)

    @property
    def action_spec(self) -> PyTree:
        with jax.ensure_compile_time_eval():
            return spec_of_space(self.backend.action_space(self.params))

    @property
    def time_limit(self) -> int | None:  # type: ignore[override]
        limit = find_limit(self.backend, self.params).steps
        if self.randomize or limit is None or checks.is_traced(limit) or np.ndim(limit):
            return None
        inner = [vars(x)[INNER_LIMIT] for x in limited_parts(self.backend).values()]
        return int(min([limit, *inner]))

    @property
    def _task_fields(self) -> tuple[str, ...]:
        kinds = (
            x.__name__ for x in type(self.backend).__mro__ if x.__module__.startswith("gymnax")
        )
        return next((TASK_FIELDS[kind] for kind in kinds if kind in TASK_FIELDS), ())

    def reset_backend(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree, None]:
        observation, state = started(self.backend, key, params)
        return state, observation, None

    @property
    def observes_as_it_starts(self) -> bool:  # type: ignore[override]
        return defined_in(self.backend, "reset_env") in LIBRARIES and not overrides(
            self.backend, "reset"
        )

    def _observe_backend(
        self, key: jax.Array, state: PyTree, params: PyTree
    ) -> tuple[PyTree, PyTree, None]:
        try:
            return state, call_with(self.backend.get_obs, state, key=key, params=params), None
        except NotImplementedError:  # Newer envs give this in its place.
            return state, self.backend.observe(key, state, None, params), None

    def step_backend(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        observation, new, reward, done, info = self.backend.step_env(key, state, action, params)
        step = Step(self.backend, params, (key, state, action), new, as_flag(done), info)
        terminated, truncated = end_flags(step, self.terminated)
        reward = jnp.reshape(reward, ()) if jnp.size(reward) == 1 else reward
        return new, TimeStep.transition(observation, reward, terminated, truncated, info=info)
