"""NAVIX and XLand-MiniGrid envs in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.adapters.base import Adapter, Randomize, made_once, true_spec
from jaxframes.adapters.foreign import refuse_wrappers, with_innermost
from jaxframes.base import checks
from jaxframes.base.keys import legacy_key
from jaxframes.base.optional import require
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Discrete
from jaxframes.core.timestep import TimeStep

NAVIX_WALL = 2


def from_navix(name_or_env: Any, **kwargs: object) -> Env:
    """Adapts a NAVIX env, without its auto-reset.

    The backend's state is NAVIX's own timestep, and `max_steps` is a truncation. Its categorical
    views show walls and what lies beyond the map as 2, as its symbolic ones do.

    Args:
        name_or_env: A registered name, or an env.
        **kwargs: For `navix.make`.

    >>> jf.from_navix("Navix-Empty-5x5-v0").observation_spec.shape
    (5, 5, 3)
    """
    if isinstance(name_or_env, str):
        navix = require("navix", "navix")
        name = checks.env_name("NAVIX", name_or_env, navix.registry())
        return NavixEnv(name, made_once(navix.make, name, **kwargs))
    checks.made_env("NAVIX", name_or_env, kwargs, "action_set")
    return NavixEnv(type(name_or_env).__name__, name_or_env)


class NavixEnv(Adapter):
    def __init__(self, name: str, backend: Any) -> None:
        self.action_spec, self.time_limit = Discrete(len(backend.action_set)), backend.max_steps
        observations = require("navix", "navix").observations
        self._has_categories = any(
            backend.observation_fn is getattr(observations, kind + view)
            for kind in ("symbolic", "categorical")
            for view in ("", "_first_person")
        )
        super().__init__(name, backend)
        # Its declared counts leave out some entities, so they are taken from its own table.
        entities = vars(require("navix.entities", "navix").EntityIds).values()
        count = 1 + max(int(x) for x in entities if hasattr(x, "dtype"))
        shape = self._shapes["observation"]
        if self._has_categories:
            self.observation_spec = Discrete(count, shape.shape, shape.dtype)

    def _shown(self, view: jax.Array) -> jax.Array:
        """With each cell's number among NAVIX's own categories."""
        if not self._has_categories:
            return view
        if view.dtype == np.uint8:  # KeyCorridor gives its locked door the state -2 for 2.
            return jnp.where(view > 127, -view, view)
        view = view.astype(jnp.int32)  # A wall is -1, and what lies beyond the map is 100.
        return jnp.where((view == -1) | (view == 100), NAVIX_WALL, view)

    def reset_backend(self, key: jax.Array, params: None) -> tuple[PyTree, PyTree, None]:
        timestep = self.backend.reset(legacy_key(key))
        return timestep, self._shown(timestep.observation), None

    def _observe_backend(
        self, key: jax.Array, state: PyTree, params: None
    ) -> tuple[PyTree, PyTree, None]:
        observation = self.backend.observation_fn(state.state)
        return state.replace(observation=observation), self._shown(observation), None

    def step_backend(
        self, key: jax.Array, state: PyTree, action: PyTree, params: None
    ) -> tuple[PyTree, TimeStep]:
        # `step` resets an env that has ended. With a constant type, XLA drops that branch.
        new = self.backend.step(state.replace(step_type=np.int32(0)), action)
        truncated = new.is_truncation() | (new.t >= self.backend.max_steps)
        return new, TimeStep.transition(
            self._shown(new.observation), new.reward, new.is_termination(), truncated, info=new.info
        )


def from_xminigrid(
    name_or_env: Any, params: PyTree = None, *, randomize: Randomize | None = None, **kwargs: object
) -> Env:
    """Adapts an XLand-MiniGrid env. The backend's state is its own timestep.

    Args:
        name_or_env: A registered name, an env that does not reset itself, or the pair that
            `xminigrid.make` returns.
        params: The env's parameters. They hold its ruleset, so `vectorize(params=...)` can give
            each env its own.
        randomize: `fn(key, params) -> params`, called at each episode's start.
        **kwargs: For `xminigrid.make`.

    >>> jf.from_xminigrid("MiniGrid-Empty-5x5").pipe(jf.OneHot()).observation_spec.shape
    (7, 7, 2, 13)
    """
    backend = name_or_env
    if isinstance(name_or_env, str):
        library = require("xminigrid", "xminigrid")
        name = checks.env_name("XLand-MiniGrid", name_or_env, library.registered_environments())
        backend, kwargs = made_once(library.make, name, **kwargs), {}
    if isinstance(backend, tuple):
        backend, params = backend[0], backend[1] if params is None else params
    checks.made_env("XLand-MiniGrid", backend, kwargs, "observation_shape")
    refuse_wrappers(backend)
    params = backend.default_params() if params is None else params
    name = name_or_env if isinstance(name_or_env, str) else type(backend).__name__
    return XMiniGridEnv(name, backend, params, randomize)


class XMiniGridEnv(Adapter):
    def __init__(
        self, name: str, backend: Any, params: PyTree, randomize: Randomize | None
    ) -> None:
        self.action_spec = Discrete(backend.num_actions(params))
        super().__init__(name, backend, params, randomize)
        constants, size = require("xminigrid.core.constants", "xminigrid"), params.view_size
        # Each cell is a tile and a colour. A wrapper may put that view under "img", or draw it.
        cells = Discrete([constants.NUM_TILES, constants.NUM_COLORS], (size, size, 2))
        shapes = self._shapes["observation"]
        self.observation_spec = true_spec(
            {"img": cells} if isinstance(shapes, dict) else cells, shapes
        )

    @property
    def time_limit(self) -> int | None:  # type: ignore[override]
        return self.params.max_steps

    def reset_backend(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree, None]:
        timestep = self.backend.reset(params, key)
        return timestep, timestep.observation, None

    def _observe_backend(
        self, key: jax.Array, state: PyTree, params: PyTree
    ) -> tuple[PyTree, PyTree, None]:
        # Through a reset, since that is where its wrappers change the observation.
        there = with_innermost(self.backend, "_env", _generate_problem=lambda *_: state.state)
        timestep = there.reset(params, key)
        return timestep, timestep.observation, None

    def step_backend(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        new = self.backend.step(params, state, action)
        terminated = new.last() & (new.discount == 0)
        truncated = new.last() & (~terminated | (new.state.step_num >= params.max_steps))
        return new, TimeStep.transition(new.observation, new.reward, terminated, truncated)
