"""gymnax and Craftax envs in."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxframes.adapters.base import Adapter, Randomize, spec_of_space, true_spec
from jaxframes.base import checks
from jaxframes.base.optional import require
from jaxframes.base.static import fingerprint
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.timestep import TimeStep

CRAFTAX_NAMES = [
    f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
]
# These leave the bounds that they declare. BernoulliBandit's fail for an integer time limit.
UNBOUNDED = {"MemoryChain", "MetaMaze", "GaussianBandit", "UmbrellaChain", "BernoulliBandit"}


def from_gymnax(
    name_or_env: Any, params: PyTree = None, *, randomize: Randomize | None = None, **kwargs: Any
) -> Env:
    """Adapts a gymnax (1.x or 0.0.9) or Craftax env, without its auto-reset.

    A step is the backend's `step_env` with the same key. Its time limit is a truncation.

    Args:
        name_or_env: A registered name, an unwrapped env, or the pair that `gymnax.make` returns.
        params: The env's parameters, by default its own.
        randomize: `fn(key, params) -> params`, called at each episode's start.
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
        checks.no_options(kwargs)
    if isinstance(backend, tuple):
        backend, params = backend[0], backend[1] if params is None else params
    _refuse_wrapped(backend)
    defaults = backend.default_params
    if params is not None and dataclasses.is_dataclass(defaults) > dataclasses.is_dataclass(params):
        raise TypeError(
            f"params={params!r} is not the env's parameter record. Pass env.params.replace(...)."
        )
    name = name_or_env if isinstance(name_or_env, str) else type(backend).__name__
    # gymnax envs compare by identity, which would recompile for each one made.
    identity: Any = type(backend), fingerprint(vars(backend))
    return GymnaxEnv(name, backend, defaults if params is None else params, randomize, identity)


def _make(name: str, kwargs: dict[str, Any]) -> Any:
    if name in CRAFTAX_NAMES:
        craftax = require("craftax.craftax_env", "craftax")
        return craftax.make_craftax_env_from_name(name, auto_reset=False, **kwargs)
    import gymnax

    checks.env_name("gymnax", name, [*gymnax.registered_envs, *CRAFTAX_NAMES])
    return gymnax.make(name, **kwargs)


def _refuse_wrapped(backend: Any) -> None:
    # On the type, since wrappers forward step_env to the env inside and would be bypassed.
    kind = type(backend)
    if not hasattr(kind, "step_env"):
        raise TypeError(
            f"name_or_env={backend!r} is not a bare gymnax env. Pass a name or an unwrapped env, "
            "and use transforms for its wrappers: EpisodeStats for LogWrapper, Flatten for "
            "FlattenObservationWrapper, OnAction(Sticky(p)) for StickyActionWrapper."
        )
    for method in ("step", "reset"):
        owner = next((base for base in kind.__mro__ if method in vars(base)), None)
        if owner and owner.__module__.partition(".")[0] not in ("gymnax", "craftax"):
            raise TypeError(
                f"name_or_env={backend!r} overrides {method}, which would be bypassed. Move that "
                f"code into {method}_env."
            )


def _limit_fields(params: PyTree) -> tuple[str, str]:
    """The names of the time limit in the parameters, and of the time in the state."""
    craftax = hasattr(params, "max_timesteps")
    return ("max_timesteps", "timestep") if craftax else ("max_steps_in_episode", "time")


class GymnaxEnv(Adapter):
    @property
    def observation_spec(self) -> PyTree:
        shapes = self._shapes["observation"]
        # Drawn parameters can move the bounds.
        if self.randomize or type(self.backend).__name__ in UNBOUNDED:
            return true_spec(None, shapes)
        with jax.ensure_compile_time_eval():
            return true_spec(spec_of_space(self.backend.observation_space(self.params)), shapes)

    @property
    def action_spec(self) -> PyTree:
        with jax.ensure_compile_time_eval():
            return spec_of_space(self.backend.action_space(self.params))

    @property
    def time_limit(self) -> int | None:  # type: ignore[override]
        limit = getattr(self.params, _limit_fields(self.params)[0], None)
        return int(limit) if isinstance(limit, int | float) and not self.randomize else None

    def reset_backend(self, key: chex.PRNGKey, params: PyTree) -> tuple[PyTree, PyTree, None]:
        observation, state = self.backend.reset_env(key, params)
        return state, observation, None

    def step_backend(
        self, key: chex.PRNGKey, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        env = self.backend
        observation, new, reward, done, info = env.step_env(key, state, action, params)
        done = jnp.asarray(done, bool).reshape(())
        limit, time = _limit_fields(params)
        if hasattr(env, "is_truncated"):
            terminated, truncated = done, env.is_truncated(new, params)
        elif hasattr(params, limit) and hasattr(new, time):
            # Here done includes the limit, so ask what would have happened without one.
            unlimited = params.replace(**{limit: 2**31 - 1})
            if hasattr(new, "terminal") or not _has_is_terminal(env):
                # The state has taken in the limit. XLA merges this with the step above.
                ends_anyway = env.step_env(key, state, action, unlimited)[3]
            else:
                ends_anyway = env.is_terminal(new, unlimited)
            truncated = done & (getattr(new, time) >= getattr(params, limit))
            terminated = done & (~truncated | jnp.asarray(ends_anyway, bool).reshape(()))
        else:
            terminated, truncated = done, False
        reward = jnp.reshape(reward, ()) if jnp.size(reward) == 1 else reward
        return new, TimeStep.transition(observation, reward, terminated, truncated, info=info)


def _has_is_terminal(env: Any) -> bool:
    """Whether the env has its own, beside the base class's that only raises."""
    return sum("is_terminal" in vars(base) for base in type(env).__mro__) > 1
