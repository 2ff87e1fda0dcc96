"""The host's side of `from_gymnasium`: NumPy in, and a batch of timesteps out."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxframes.adapters.gymnasium_spaces import space_tree, to_spec
from jaxframes.base.trees import PyTree, as_arrays, entry_path
from jaxframes.core.env import ResetMode
from jaxframes.core.host import Sent
from jaxframes.core.specs import Discrete, shapes_of
from jaxframes.core.timestep import TimeStep

MODES: dict[str, ResetMode] = {"NextStep": "next_step", "SameStep": "same_step"}


class VectorDriver:
    """Steps a vector env, and gives out a ticket with each result so as to refuse a stale state."""

    def __init__(self, env: Any, info: Mapping[str, Any] | None) -> None:
        self.env, self.num_envs, self.reset_mode = env, _batch_size(env), _reset_mode(env)
        self._action_spaces = space_tree(env.single_action_space)
        self.action_spec = jax.tree.map(to_spec, self._action_spaces)
        self.observation_spec = jax.tree.map(to_spec, space_tree(env.single_observation_space))
        self._ticket, self._ended = 0, np.zeros(self.num_envs, bool)

        shown, mask = env.reset()[1], None
        if "action_mask" in shown and isinstance(self.action_spec, Discrete):
            mask = np.zeros(self.action_spec.choices.shape, bool)
        examples = _numeric_entries(shown, self.num_envs) if info is None else as_arrays(dict(info))
        observation = shapes_of(self.observation_spec)
        self.shapes = jax.eval_shape(
            lambda x, info: TimeStep.start(x, action_mask=mask, info=info), observation, examples
        )

    def __hash__(self) -> int:
        return id(self)  # Programs are compiled for this driver, whatever state it is in.

    def reset(self, seed: Any) -> tuple[np.ndarray, TimeStep]:
        # envpool takes its seed when it is made, and warns of any other.
        is_pool = any(x.__module__.startswith("envpool") for x in type(self.env.unwrapped).__mro__)
        observation, info = self.env.reset(seed=None if is_pool else int(seed))
        no: Any = np.zeros(self.num_envs, bool)
        self._ended = no
        step = TimeStep(observation, ~no, None, no, np.zeros(len(no)), no, no, observation, {})
        return self._finished(step, info)

    def step(self, tickets: Any, sent: Sent) -> tuple[np.ndarray, TimeStep]:
        self._check(np.asarray(tickets), np.asarray(sent.number))
        self._ticket += 1  # If the step fails halfway, no state fits the env any more.
        action = jax.tree.map(lambda s, x: np.array(x, s.dtype), self._action_spaces, sent.action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        done = np.logical_or(terminated, truncated)
        first, valid, final, entries = done, np.ones_like(done), observation, info
        if self.reset_mode == "next_step":
            first, valid, self._ended = self._ended, ~self._ended, done
        elif done.any():
            final = self._final_observation(observation, info, done)
            entries = _merged(info, info.get("final_info", {}), done)
        reward = np.where(valid, reward, 0)
        step = TimeStep(
            observation, first, None, valid, reward, terminated, truncated, final, entries
        )
        return self._finished(step, info)

    def _check(self, tickets: np.ndarray, counts: np.ndarray) -> None:
        if (tickets < 0).any() or (counts != 1).any():
            raise ValueError(
                "A transform resets the host env, or steps it other than once for each step. Do "
                "that inside the vector env."
            )
        if (tickets != self._ticket).any():
            raise ValueError(
                "state is not the latest one, and an env on the host cannot go back to it. Pass "
                "the state from its last step, or call init."
            )

    def _final_observation(self, observation: PyTree, info: Any, done: np.ndarray) -> PyTree:
        if "final_obs" not in info:
            raise ValueError(
                "vector_env ended an episode in same-step mode, but its info has no 'final_obs'. "
                "Make it with autoreset_mode='NextStep'."
            )
        structure = jax.tree.structure(self.observation_spec)
        finals = [np.array(leaf) for leaf in _leaves(structure, observation)]
        for i in np.flatnonzero(done):
            for final, leaf in zip(finals, _leaves(structure, info["final_obs"][i]), strict=True):
                final[i] = leaf
        return structure.unflatten(finals)

    def _finished(self, step: TimeStep, info: Any) -> tuple[np.ndarray, TimeStep]:
        """A new ticket, and `step` in exactly the form that the compiled program expects."""
        self._ticket += 1
        structure, shapes = jax.tree.structure(self.observation_spec), self.shapes
        observation, final = (
            structure.unflatten(_leaves(structure, x))
            for x in (step.observation, step.final_observation)
        )
        step = step._replace(
            observation=observation,
            final_observation=final,
            action_mask=None if shapes.action_mask is None else info["action_mask"],
            info=_picked(step.info, shapes.info, step.valid),
        )
        if self.reset_mode == "next_step":
            step, shapes = (x._replace(final_observation=None) for x in (step, shapes))
        step = jax.tree.map(lambda like, x: np.asarray(x, like.dtype), shapes, step)
        return np.full(self.num_envs, self._ticket, np.int32), step


def _leaves(structure: Any, value: PyTree) -> list[Any]:
    """The parts of an observation, which may use any mapping or sequence for its containers."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return [functools.reduce(operator.getitem, entry_path(path), value) for path, _ in paths]


def _batch_size(env: Any) -> int:
    if not hasattr(env, "num_envs") or not hasattr(env, "single_observation_space"):
        raise TypeError(
            f"vector_env={env!r} is not a Gymnasium vector env. Make one with "
            "gymnasium.make_vec(name, num_envs)."
        )
    bare = env.unwrapped
    returned = getattr(bare, "config", {}).get("batch_size", getattr(bare, "batch_size", None))
    if returned not in (None, 0, env.num_envs):
        raise ValueError(
            f"vector_env has batch_size={returned}, so each step gives other envs' results. Make "
            f"it with batch_size={env.num_envs}."
        )
    return int(env.num_envs)


def _reset_mode(env: Any) -> ResetMode:
    # The attribute comes first, since envs of one class write their modes into one metadata dict.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if (name := getattr(mode, "value", mode)) not in MODES:
        raise ValueError(
            f"vector_env has autoreset_mode={name!r}. Make it with one of {list(MODES)}, and say "
            "which in its metadata['autoreset_mode']."
        )
    return MODES[name]


def _numeric_entries(info: Mapping[str, Any], num_envs: int) -> dict[str, Any]:
    return {
        name: np.zeros_like(entry[0])
        for name, entry in info.items()
        if isinstance(entry, np.ndarray)
        and entry.dtype.kind in "biuf"
        and entry.shape[:1] == (num_envs,)
        and not name.startswith("_")
        and name != "action_mask"
    }


def _rows(flags: np.ndarray, chosen: Any, other: Any) -> np.ndarray:
    rank = max(np.ndim(chosen), np.ndim(other), 1)
    return np.where(flags.reshape(-1, *[1] * (rank - 1)), chosen, other)


def _merged(info: Mapping[str, Any], final: Mapping[str, Any], done: np.ndarray) -> dict[str, Any]:
    """The transitions' own entries: where an env ended, `info` is its next episode's."""
    merged = dict(info)
    for name, entry in final.items():
        if isinstance(entry, Mapping):
            merged[name] = _merged(info.get(name, {}), entry, done)
        else:
            merged[name] = _rows(done, entry, info.get(name, np.zeros_like(entry)))
    return merged


def _picked(info: Mapping[str, Any], shapes: Mapping[str, Any], valid: Any) -> dict[str, Any]:
    """The entries that `shapes` names, with zeros where one is missing or a step is not valid."""
    return {
        name: _picked(info.get(name, {}), like, valid)
        if isinstance(like, Mapping)
        else _rows(valid, info.get(name, 0), np.zeros((len(valid), *like.shape), like.dtype))
        for name, like in shapes.items()
    }
