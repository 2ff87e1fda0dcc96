"""The host's side of `from_gymnasium`: it steps the vector env, in NumPy."""

import concurrent.futures
import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxframes.adapters import gymnasium_modes as modes
from jaxframes.adapters.gymnasium_info import examples_of, narrowed, of_transitions, picked
from jaxframes.adapters.gymnasium_masks import AS_AN_ENTRY, MASK, read_masks
from jaxframes.adapters.gymnasium_spaces import observation_spec_of, space_tree, to_spec, within
from jaxframes.base.trees import PyTree, as_arrays, entry_path, indexed, leaf_name
from jaxframes.core.specs import Discrete, shapes_of
from jaxframes.core.timestep import TimeStep

# JAX calls the host from any of its threads, but an OpenGL context belongs to one. Kept apart
# from the drivers, which can then be pickled.
_THREADS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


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
        self.env, self.num_envs = env, _batch_size(env)
        self.reset_mode = modes.reset_mode_of(env)
        self._action_spaces = space_tree(env.single_action_space)
        self.action_spec = jax.tree.map(to_spec, self._action_spaces)
        self.observation_spec = observation_spec_of(env)
        self._ticket, self._ended = 0, np.zeros(self.num_envs, bool)
        self._game_starts: Any = None  # ALE's.

        beneath_wrappers = env is not env.unwrapped and self.reset_mode == "same_step"
        of_starts = self._on_own_thread(env.unwrapped.reset)[1] if beneath_wrappers else None
        shown, mask = self._on_own_thread(env.reset)[1], None
        if not isinstance(shown, Mapping):
            raise TypeError(
                f"vector_env gives its info as a {type(shown).__name__}, as DictInfoToList makes "
                "it. Leave that wrapper out."
            )
        self._masks_are_entries = MASK in (info or ())
        # Where it is also named as an entry, only the plainest form is still a mask.
        is_plain = (
            isinstance(self.action_spec, Discrete)
            and np.shape(shown.get(MASK, ()))[1:] == self.action_spec.choices.shape
        )
        if MASK in shown and (is_plain or not self._masks_are_entries):
            masks = read_masks(shown, self._action_spaces, self.action_spec, self._ended)
            mask = indexed(masks, 0)
        examples = examples_of(shown, self.num_envs) if info is None else as_arrays(dict(info))
        observation = shapes_of(self.observation_spec)
        self.shapes = jax.eval_shape(
            lambda x, info: TimeStep.start(x, action_mask=mask, info=info), observation, examples
        )
        self._paths = [entry_path(path) for path, _ in jax.tree.leaves_with_path(observation)]
        self.result_shapes = self._result_shapes()
        picked(shown, self.result_shapes.info)  # What does not fit fails now.
        self._not_of_starts = examples.keys() - (examples if of_starts is None else of_starts)

    def _on_own_thread(self, fn: Callable[..., Any], *args: Any) -> Any:
        if self not in _THREADS:
            _THREADS[self] = concurrent.futures.ThreadPoolExecutor(1, "jaxframes host env")
        return _THREADS[self].submit(fn, *args).result()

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
        seed = None if modes.is_from(self.env.unwrapped, "envpool") else int(seed)
        observation, info = self._on_own_thread(functools.partial(self.env.reset, seed=seed))
        no = self._ended = np.zeros(self.num_envs, bool)
        self._follow_games(info, no)
        shown, entries = self._leaves(observation), picked({}, self.result_shapes.info)
        return self._result((~no, no, no, no), no, shown, shown, info, entries)

    def step(self, tickets: jax.Array, action: PyTree) -> Result:
        if (np.asarray(tickets) != self._ticket % 2**31).any():
            raise ValueError(
                "state is not the latest one, and an env on the host cannot go back to it. Pass "
                "the state from its last step, or call init."
            )
        self._ticket += 1  # If the step fails halfway, no state fits the env any more.
        action = jax.tree.map(within, self._action_spaces, self.action_spec, action)
        observation, reward, terminated, truncated, info = self._on_own_thread(
            self.env.step, action
        )
        done, shown = np.logical_or(terminated, truncated), self._leaves(observation)
        modes.require_mode(self.reset_mode, info, done)
        first, valid, final = done, np.ones_like(done), shown
        if self.reset_mode == "next_step":
            first, valid, self._ended = self._ended, ~self._ended, done
        elif done.any():
            final = self._final(shown, info, done)
        self._follow_games(info, first)
        entries = of_transitions(info, self.result_shapes.info, done, self._not_of_starts)
        return self._result(
            (first, valid, terminated, truncated), reward, shown, final, info, entries
        )

    def _follow_games(self, info: Any, restarts: np.ndarray) -> None:
        if modes.is_from(self.env.unwrapped, "ale_py"):
            starts = info["frame_number"] - info["episode_frame_number"]
            modes.require_new_games(self._game_starts, starts, restarts)
            self._game_starts = starts

    def _leaves(self, observation: Any) -> list[Any]:
        """Its arrays in the order of the spec, whatever mappings and sequences hold them."""
        return [functools.reduce(operator.getitem, path, observation) for path in self._paths]

    def _final(self, shown: list[Any], info: Any, done: np.ndarray) -> list[Any]:
        finals = [np.array(leaf) for leaf in shown]
        for i in np.flatnonzero(done):
            for final, leaf in zip(finals, self._leaves(info["final_obs"][i]), strict=True):
                final[i] = leaf
        return finals

    def _narrowed(self, leaves: list[Any]) -> list[np.ndarray]:
        specs = jax.tree.leaves_with_path(self.observation_spec)
        fix = "Turn on jax_enable_x64, or scale it in a wrapper."
        return [
            narrowed(leaf_name("observation", path), x, spec.dtype, fix)
            for x, (path, spec) in zip(leaves, specs, strict=True)
        ]

    def _masks(self, info: Any) -> PyTree:
        if self.result_shapes.mask is not None:
            return read_masks(info, self._action_spaces, self.action_spec, self._ended)
        if MASK in info and not self._masks_are_entries:
            raise ValueError(
                f"vector_env gives info[{MASK!r}] now, but gave none at its first reset. Give one "
                f"there too. {AS_AN_ENTRY}"
            )
        return None

    def _result(
        self, flags: Any, reward: Any, shown: Any, final: Any, info: Any, entries: Any
    ) -> Result:
        """A new ticket and the rest, in exactly the form that the compiled program expects."""
        self._ticket += 1
        like = self.result_shapes
        return Result(
            np.array([np.full(self.num_envs, self._ticket % 2**31), *flags], np.int32),
            narrowed("reward", reward, like.reward.dtype, "Scale it in a wrapper."),
            self._narrowed(shown),
            self._narrowed(final) if like.final else [],
            self._masks(info),
            entries,
        )


def _batch_size(env: Any) -> int:
    if not hasattr(env, "num_envs") or not hasattr(env, "single_observation_space"):
        raise TypeError(
            f"vector_env={env!r:.80} is not a Gymnasium vector env. Make one with "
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
