"""The host's side of `from_gymnasium`: it steps the vector env, in NumPy."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxframes.adapters.gymnasium_spaces import space_tree, to_spec
from jaxframes.base.trees import PyTree, as_arrays, entry_path
from jaxframes.core.env import ResetMode
from jaxframes.core.specs import Discrete, shapes_of
from jaxframes.core.timestep import TimeStep

MODES: dict[str, ResetMode] = {"NextStep": "next_step", "SameStep": "same_step"}


class Result(NamedTuple):
    """What one host call returns. Each array costs time to pass, so there are few."""

    numbers: Any  # `[5, envs]`: the ticket, then first, valid, terminated and truncated.
    reward: Any
    shown: list[Any]  # The arrays of the observation.
    final: list[Any]  # Those of the final one. None are sent in next-step mode.
    mask: Any
    info: dict[str, Any]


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
        self._paths = [entry_path(path) for path, _ in jax.tree.leaves_with_path(observation)]
        self.result_shapes = self._result_shapes()

    def __hash__(self) -> int:
        return id(self)  # Programs are compiled for this driver, whatever state it is in.

    def _result_shapes(self) -> Result:
        size = self.num_envs
        step = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), self.shapes)
        shown = jax.tree.leaves(step.observation)
        numbers = jax.ShapeDtypeStruct((5, size), np.int32)
        final = shown if self.reset_mode == "same_step" else []
        return Result(numbers, step.reward, shown, final, step.action_mask, step.info)

    def reset(self, seed: Any) -> Result:
        # envpool takes its seed when it is made, and warns of any other.
        is_pool = any(x.__module__.startswith("envpool") for x in type(self.env.unwrapped).__mro__)
        observation, info = self.env.reset(seed=None if is_pool else int(seed))
        no = self._ended = np.zeros(self.num_envs, bool)
        shown = self._leaves(observation)
        return self._result((~no, no, no, no), no, shown, shown, info, {})

    def step(self, tickets: jax.Array, action: PyTree) -> Result:
        if (np.asarray(tickets) != self._ticket % 2**31).any():
            raise ValueError(
                "state is not the latest one, and an env on the host cannot go back to it. Pass "
                "the state from its last step, or call init."
            )
        self._ticket += 1  # If the step fails halfway, no state fits the env any more.
        action = jax.tree.map(lambda s, x: np.array(x, s.dtype), self._action_spaces, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        done, shown = np.logical_or(terminated, truncated), self._leaves(observation)
        first, valid, final, entries = done, np.ones_like(done), shown, info
        if self.reset_mode == "next_step":
            first, valid, self._ended = self._ended, ~self._ended, done
        elif done.any():
            final = self._final(shown, info, done)
            entries = _merged(info, info.get("final_info", {}), done)
        flags = first, valid, terminated, truncated
        return self._result(flags, reward, shown, final, info, entries)

    def _leaves(self, observation: Any) -> list[Any]:
        """Its arrays in the order of the spec, whatever mappings and sequences hold them."""
        return [functools.reduce(operator.getitem, path, observation) for path in self._paths]

    def _final(self, shown: list[Any], info: Any, done: np.ndarray) -> list[Any]:
        if "final_obs" not in info:
            raise ValueError(
                "vector_env ended an episode in same-step mode, but its info has no 'final_obs'. "
                "Make it with autoreset_mode='NextStep'."
            )
        finals = [np.array(leaf) for leaf in shown]
        for i in np.flatnonzero(done):
            for final, leaf in zip(finals, self._leaves(info["final_obs"][i]), strict=True):
                final[i] = leaf
        return finals

    def _result(
        self, flags: Any, reward: Any, shown: Any, final: Any, info: Any, entries: Any
    ) -> Result:
        """A new ticket and the rest, in exactly the form that the compiled program expects."""
        self._ticket += 1
        like = self.result_shapes
        return Result(
            np.array([np.full(self.num_envs, self._ticket % 2**31), *flags], np.int32),
            np.asarray(reward, like.reward.dtype),
            [np.asarray(x, one.dtype) for x, one in zip(shown, like.shown, strict=True)],
            [np.asarray(x, one.dtype) for x, one in zip(final, like.final, strict=False)],
            None if like.mask is None else np.asarray(info["action_mask"], bool),
            _picked(entries, like.info),
        )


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


def _picked(info: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that `shapes` names, with zeros for one that is missing."""
    picked: dict[str, Any] = {}
    for name, like in shapes.items():
        if isinstance(like, Mapping):
            picked[name] = _picked(info.get(name, {}), like)
        elif name in info:
            picked[name] = np.asarray(info[name], like.dtype)
        else:
            picked[name] = np.zeros(like.shape, like.dtype)
    return picked
