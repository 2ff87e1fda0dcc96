"""Pipes out, as brax envs."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxframes.adapters.brax import MUJOCO
from jaxframes.base import checks
from jaxframes.base.keys import legacy_key
from jaxframes.base.optional import require
from jaxframes.base.trees import PyTree, for_summing, zero_where, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.pipe import Pipe
from jaxframes.core.specs import Box
from jaxframes.core.timestep import TimeStep
from jaxframes.export.shared import exportable, with_base_params, with_reset
from jaxframes.transforms.episode import TimeLimit
from jaxframes.transforms.skip import FrameSkip


def to_brax(env: Env) -> "BraxExport":
    """A pipe with brax's interface. Give a trainer its `wrap_env_fn` too.

    Observations are flattened, each entry of a dict apart. With brax's own wrappers every
    episode would replay the first start, and the pipe's truncations would count as terminations.

    >>> env = jf.to_brax(jf.from_brax("fast").pipe(jf.FrameStack(3)))
    >>> batch = env.wrap_env_fn(env, episode_length=100)
    >>> batch.reset(jax.random.split(jax.random.PRNGKey(0), 4)).obs.shape
    (4, 6)
    """
    pipe = exportable(env)
    spec = pipe.action_spec
    if not isinstance(spec, Box) or not jnp.issubdtype(spec.dtype, jnp.floating):
        raise ValueError(f"env takes {spec}, but brax's actions are one array of floats.")
    return BraxExport(pipe)


class BraxExport:
    """The pipe's whole state is `pipeline_state`, and its key is in `info`.

    brax's auto-reset restores only the former, so even there no history leaks and no noise repeats.
    """

    backend = "jaxframes"

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._state_class = require("brax.envs", f"brax {MUJOCO}").State
        self.action_size = pipe.action_spec.low.size

    @property
    def unwrapped(self) -> "BraxExport":
        return self

    @property
    def observation_size(self) -> Any:
        return jax.tree.map(lambda spec: spec.low.size, self._pipe.observation_spec)

    def reset(self, rng: chex.PRNGKey) -> Any:
        key, rng = jax.random.split(checks.key(rng))
        return self._as_state(*self._pipe.init(key), rng, {}, {})

    def step(self, state: Any, action: jax.Array) -> Any:
        key, rng = jax.random.split(checks.key(state.info["jaxframes_key"]))
        action = action.reshape(self._pipe.action_spec.shape)
        stepped = self._pipe.step(key, state.pipeline_state, action)
        return self._as_state(*stepped, rng, state.metrics, state.info)

    def _as_state(
        self, state: PyTree, timestep: TimeStep, rng: chex.PRNGKey, metrics: Any, info: Any
    ) -> Any:
        """`metrics` and `info` may hold entries of outer wrappers, which are passed on."""
        truncation = (timestep.truncated & ~timestep.terminated).astype(jnp.float32)
        own = {"truncation": truncation, "time_out": truncation}
        return self._state_class(
            pipeline_state=state,
            obs=jax.tree.map(jnp.ravel, timestep.observation),
            reward=timestep.reward,
            done=timestep.done.astype(jnp.float32),
            metrics=metrics | timestep.info.get("metrics", {}),
            info=info | own | {"jaxframes_key": legacy_key(rng)},
        )

    @staticmethod
    def wrap_env_fn(
        env: "BraxExport",
        episode_length: int = 1000,
        action_repeat: int = 1,
        randomization_fn: Callable[[PyTree], tuple[PyTree, PyTree]] | None = None,
    ) -> "BraxBatch":
        """Stands in for `brax.envs.training.wrap`: fresh starts, and the pipe's own truncations."""
        skip = [FrameSkip(action_repeat)] if action_repeat != 1 else []
        pipe = with_reset(env._pipe, TimeLimit(episode_length), *skip)  # noqa: SLF001 (its own)
        params, axes = randomization_fn(pipe.params) if randomization_fn else (None, None)
        return BraxBatch(pipe, action_repeat, params, axes)


class BraxBatch(BraxExport):
    """Takes a batch of keys, and keeps the episode totals that brax's trainers read."""

    def __init__(self, pipe: Pipe, action_repeat: int, params: PyTree, axes: PyTree) -> None:
        super().__init__(pipe)
        self._action_repeat, self._params, self._axes = action_repeat, params, axes

    def _one(self, params: PyTree) -> BraxExport:
        return BraxExport(with_base_params(self._pipe, params))

    def reset(self, rng: chex.PRNGKey) -> Any:
        def reset_one(params: PyTree, rng: chex.PRNGKey) -> Any:
            state = self._one(params).reset(rng)
            totals = {**state.metrics, "sum_reward": state.reward, "length": state.done}
            return _with_totals(state, zeros_like(jax.tree.map(for_summing, totals)))

        return jax.vmap(reset_one, (self._axes, 0))(self._params, rng)

    def step(self, state: Any, action: jax.Array) -> Any:
        def step_one(params: PyTree, state: Any, action: jax.Array) -> Any:
            so_far = zero_where(state.info["episode_done"] > 0, state.info["episode_metrics"])
            state = self._one(params).step(state, action)
            added = {**state.metrics, "sum_reward": state.reward, "length": self._action_repeat}
            return _with_totals(state, {name: so_far[name] + added[name] for name in so_far})

        return jax.vmap(step_one, (self._axes, 0, 0))(self._params, state, action)


def _with_totals(state: Any, totals: dict[str, jax.Array]) -> Any:
    entries = {"episode_metrics": totals, "episode_done": state.done, "steps": totals["length"]}
    return state.replace(info=state.info | entries)
