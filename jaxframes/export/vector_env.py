"""The class behind `to_gymnasium`."""

from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from jaxframes.adapters.gymnasium_spaces import space_tree, to_space
from jaxframes.base import checks
from jaxframes.base.trees import PyTree, is_key, path_name
from jaxframes.core.timestep import TimeStep
from jaxframes.pipe.masked import reset_where, restarted
from jaxframes.pipe.pipe import Pipe


class PipeVectorEnv(VectorEnv):
    def __init__(self, pipe: Pipe) -> None:
        assert pipe.num_envs is not None
        self.pipe, self.num_envs = pipe, pipe.num_envs
        self.state: PyTree = None
        self._timestep: Any = None
        self.single_observation_space = to_space(pipe.observation_spec)
        self.single_action_space = to_space(pipe.action_spec)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        same_step = pipe.reset_mode == "same_step"
        mode = AutoresetMode.SAME_STEP if same_step else AutoresetMode.NEXT_STEP
        self.metadata = {"autoreset_mode": mode}
        self._action_structure = jax.tree.structure(pipe.action_spec)
        self._space_structure = jax.tree.structure(space_tree(self.single_action_space))
        self._observation_spaces = jax.tree.flatten(space_tree(self.observation_space))
        self._key = jax.random.key(self.np_random.integers(2**31))

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[PyTree, dict[str, Any]]:
        """Restarts all envs, or those in `options["reset_mask"]`. What is `Lasting` goes on."""
        if unknown := sorted(set(options or {}) - {"reset_mask"}):
            raise ValueError(f"options has {unknown}, which a pipe cannot take. Remove them.")
        if seed is not None:
            seed = checks.count("seed", seed, low=0, high=2**32 - 1)
            super().reset(seed=seed)
            self._key = jax.random.key(np.uint32(seed))
        self._key, key = jax.random.split(self._key)
        if options:
            last = self._started(), self._timestep
            self.state, self._timestep = reset_where(self.pipe, key, *last, options["reset_mask"])
        elif self.state is not None:
            self.state, self._timestep = restarted(self.pipe, key, self.state)
        else:
            self.state, self._timestep = self.pipe.init(key)
        return self._observation(self._timestep.observation), _mask(self._timestep)

    def step(self, actions: PyTree) -> tuple[PyTree, Any, Any, Any, dict[str, Any]]:
        self._key, key = jax.random.split(self._key)
        action = self._action_structure.unflatten(self._space_structure.flatten_up_to(actions))
        self.state, step = self.pipe.step(key, self._started(), action)
        self._timestep = step
        terminated, truncated, valid = map(np.array, (step.terminated, step.truncated, step.valid))
        done = terminated | truncated
        if self.pipe.reset_mode == "next_step" or not done.any():
            info = _entries(step.info, valid)
        else:
            finals = iterate(self.observation_space, self._observation(step.final_observation))
            kept = (final if ended else None for final, ended in zip(finals, done, strict=True))
            info = _entries(step.info, ~done) | _entries({"final_info": step.info}, done)
            info |= {"final_obs": np.fromiter(kept, object), "_final_obs": done}
        info |= _mask(step)
        reward = np.array(step.reward, np.float64)
        return self._observation(step.observation), reward, terminated, truncated, info

    def _started(self) -> PyTree:
        if self.state is None:
            raise gymnasium.error.ResetNeeded("The env has not been started. Call reset() first.")
        return self.state

    def _observation(self, observation: PyTree) -> PyTree:
        spaces, structure = self._observation_spaces
        pairs = zip(jax.tree.leaves(observation), spaces, strict=True)
        return structure.unflatten(np.array(x, space.dtype) for x, space in pairs)


def _mask(timestep: TimeStep) -> dict[str, Any]:
    # Gymnasium's spaces sample with masks of int8.
    mask = jax.tree.map(lambda x: np.array(x, np.int8), timestep.action_mask)
    return (
        {} if mask is None else _entries({"action_mask": mask}, np.ones(timestep.first.shape, bool))
    )


def _entries(info: dict[str, Any], present: np.ndarray) -> dict[str, Any]:
    """Gymnasium's form: nested dicts of arrays, each beside flags for the envs that have it."""
    entries: dict[str, Any] = {}
    for name, entry in info.items():
        if isinstance(entry, jax.Array | np.ndarray):
            entries[name] = np.array(jax.random.key_data(entry) if is_key(entry) else entry)
        else:
            leaves = {path_name(path): x for path, x in jax.tree.leaves_with_path(entry)}
            entries[name] = _entries(entry if isinstance(entry, dict) else leaves, present)
        entries[f"_{name}"] = present.copy()
    return entries
