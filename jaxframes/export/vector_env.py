"""The class behind `to_gymnasium`."""

import functools
import operator
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from jaxframes.adapters.gymnasium_spaces import plain, space_tree, to_space
from jaxframes.base import checks
from jaxframes.base.trees import PyTree, by_path, key_bits, path_name
from jaxframes.core.timestep import TimeStep
from jaxframes.export.exportable import one_reward
from jaxframes.pipe.masked import reset_some, restarted
from jaxframes.pipe.pipe import Pipe, start_each
from jaxframes.transforms.auto_reset import FINAL_MASK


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
        # Where each leaf of the pipe's action stands in Gymnasium's.
        numbered = self._action_structure.unflatten(range(self._action_structure.num_leaves))
        places = by_path(plain(numbered))
        self._action_places = sorted(places, key=places.__getitem__)
        self._observation_spaces = space_tree(self.observation_space)
        self._key = jax.random.key(self.np_random.integers(2**31))

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[PyTree, dict[str, Any]]:
        """Restarts all envs, or those in `options["reset_mask"]`.

        Curricula and running statistics go on, but a seed for all envs starts everything afresh.
        """
        if unknown := sorted(set(options or {}) - {"reset_mask"}):
            raise ValueError(f"options has {unknown}, which a pipe cannot take. Remove them.")
        own_keys = self._seeded(seed)
        self._key, key = jax.random.split(self._key)
        key = key if own_keys is None else own_keys
        if options:
            self.pipe.batch.require_device("it cannot reset only some", "Leave out reset_mask")
            mask = checks.flags("mask", options["reset_mask"], (self.num_envs,))
            started = reset_some(self.pipe, key, self._started(), self._timestep, mask)
        elif seed is None and self.state is not None:
            started = restarted(self.pipe, key, self.state)
        else:
            started = start_each(self.pipe, key, None, {})
        self.state, self._timestep = started
        return self._observation(self._timestep.observation), _mask(self._timestep)

    def _seeded(self, seed: Any) -> jax.Array | None:
        """For a list of seeds, the key that each env starts from. The steps' keys mix them all."""
        if np.ndim(seed) == 0:
            if seed is not None:
                super().reset(seed=(seed := _checked_seed(seed)))
                self._key = jax.random.key(np.uint32(seed))
            return None
        if len(seed) != self.num_envs:
            raise ValueError(f"seed={seed!r} has {len(seed)} seeds. Pass {self.num_envs}, or one.")
        seeds: Any = [
            self.np_random.integers(2**32) if x is None else _checked_seed(x) for x in seed
        ]
        self._seeded(np.random.SeedSequence(seeds).generate_state(1)[0])
        return jax.vmap(jax.random.key)(np.array(seeds, np.uint32))

    def step(self, actions: PyTree) -> tuple[PyTree, np.ndarray, np.ndarray, np.ndarray, dict]:
        self._key, key = jax.random.split(self._key)
        leaves = (functools.reduce(operator.getitem, at, actions) for at in self._action_places)
        action = self._action_structure.unflatten(leaves)
        self.state, step = self.pipe.step(key, self._started(), action)
        self._timestep = step
        terminated, truncated, valid = map(np.array, (step.terminated, step.truncated, step.valid))
        done = terminated | truncated
        if self.pipe.reset_mode == "next_step" or not done.any():
            info = _entries(step.info, valid)
        else:
            finals = iterate(self.observation_space, self._observation(step.final_observation))
            kept = (final if ended else None for final, ended in zip(finals, done, strict=True))
            last = step.info | _as_entry(step.info.get(FINAL_MASK))
            info = _entries(step.info, ~done) | _entries({"final_info": last}, done)
            info |= {"final_obs": np.fromiter(kept, object), "_final_obs": done}
        info |= _mask(step)
        reward = np.array(one_reward(step), np.float64)
        return self._observation(step.observation), reward, terminated, truncated, info

    def _started(self) -> PyTree:
        if self.state is None:
            raise gymnasium.error.ResetNeeded("The env has not been started. Call reset() first.")
        return self.state

    def _observation(self, observation: PyTree) -> PyTree:
        spaces, values = self._observation_spaces, plain(observation)
        return jax.tree.map(lambda space, x: np.array(x, space.dtype), spaces, values)


def _checked_seed(seed: Any) -> int:
    return checks.count("seed", seed, low=0, high=2**32 - 1)


def _as_entry(mask: PyTree) -> dict[str, Any]:
    """Gymnasium's spaces sample with masks of int8."""
    return (
        {} if mask is None else {"action_mask": jax.tree.map(lambda x: np.array(x, np.int8), mask)}
    )


def _mask(timestep: TimeStep) -> dict[str, Any]:
    return _entries(_as_entry(timestep.action_mask), np.ones(timestep.first.shape, bool))


def _entries(info: dict[str, Any], present: np.ndarray) -> dict[str, Any]:
    """Gymnasium's form: nested dicts of arrays, each beside flags for the envs that have it."""
    entries: dict[str, Any] = {}
    for name, entry in info.items():
        if entry is None:
            continue
        if isinstance(entry, jax.Array | np.ndarray):
            entries[name] = np.array(key_bits(entry))
        else:
            leaves = {path_name(path): x for path, x in jax.tree.leaves_with_path(entry)}
            entries[name] = _entries(entry if isinstance(entry, dict) else leaves, present)
        entries[f"_{name}"] = present.copy()
    return entries
