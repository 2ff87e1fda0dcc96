"""Transforms that read the env's action spec."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.precision import as_float
from jaxframes.base.trees import (
    Entry,
    Numbers,
    PyTree,
    as_path,
    get_entry,
    leaf_name,
    set_entry,
    zero_where,
    zeros_like,
)
from jaxframes.core.env import Env
from jaxframes.core.specs import Box, Discrete, Spec, rearranged
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Key, StepTransform
from jaxframes.pipe.layer import layers_in
from jaxframes.transforms.on_transitions import OnAction
from jaxframes.transforms.one_hot import one_hot, one_hot_spec


def _is_continuous(spec: Spec) -> bool:
    return bool(jnp.issubdtype(spec.dtype, jnp.floating))


def _continuous_leaves(transform: StepTransform, env: Env) -> list[tuple[Any, Spec]]:
    leaves = [
        pair for pair in jax.tree.leaves_with_path(env.action_spec) if _is_continuous(pair[1])
    ]
    if not leaves:
        raise ValueError(
            f"{transform!r} needs continuous actions, but the env takes {env.action_spec}. "
            "Remove it."
        )
    for layer in layers_in(env):
        if isinstance(layer.transform, ClipAction):
            break
        if isinstance(layer.transform, OnAction) and layer.transform.leaves_bounds(layer.inner):
            raise ValueError(
                f"{transform!r} would use the env's bounds, which {layer.transform!r} may leave. "
                "Put it before that, or give that OnAction the spec= of the actions that it takes."
            )
    return leaves


class ClipAction(StepTransform):
    """Clips continuous actions to the env's bounds. Its own action spec is unbounded.

    >>> jf.from_gymnax("Pendulum-v1").pipe(jf.ClipAction()).action_spec
    Box(-inf, inf, (1,), float32)
    """

    _usage = "It clips to the env's bounds. For others, write OnAction(Clip(low, high))."

    def check(self, env: Env) -> None:
        _continuous_leaves(self, env)

    def action_spec(self, env: Env) -> PyTree:
        return jax.tree.map(
            lambda spec: Box(shape=spec.shape, dtype=spec.dtype) if _is_continuous(spec) else spec,
            env.action_spec,
        )

    def on_action(self, env: Env, state: None, action: PyTree, key: Key) -> tuple[None, PyTree]:
        def clip(spec: Spec, x: jax.Array) -> jax.Array:
            return jnp.clip(x, spec.low, spec.high) if _is_continuous(spec) else x

        return None, jax.tree.map(clip, env.action_spec, action)


class RescaleAction(StepTransform):
    """Takes continuous actions in `[low, high]`, and maps them onto the env's bounds.

    It does not clip: put `ClipAction` after it for a policy that can leave the range.

    Args:
        low: The policy's value for the env's lower bound.
        high: Its value for the upper bound.

    Raises:
        ValueError: When the pipe is built, if the env's actions are discrete or unbounded.

    >>> jf.from_gymnax("Pendulum-v1").pipe(jf.RescaleAction(0, 1)).action_spec
    Box(0.0, 1.0, (1,), float32)
    """

    def __init__(self, low: Numbers = -1.0, high: Numbers = 1.0) -> None:
        self.low, self.high = checks.number("low", low), checks.number("high", high)
        if not checks.is_traced(low, high):
            width = np.subtract(self.high, self.low)
            if not np.all(np.isfinite(width) & (width > 0)):
                raise ValueError(
                    f"low={low!r:.80} and high={high!r:.80} must be finite, with low < high."
                )

    def check(self, env: Env) -> None:
        for path, spec in _continuous_leaves(self, env):
            bounds = spec.low, spec.high
            if not checks.is_traced(bounds) and not np.isfinite(bounds).all():
                raise ValueError(
                    f"RescaleAction cannot map onto {leaf_name('action', path)}, which is the "
                    f"unbounded {spec}. Put it before ClipAction, or use OnAction(Scale(...))."
                )

    def action_spec(self, env: Env) -> PyTree:
        def rescaled(spec: Spec) -> Spec:
            return (
                Box(self.low, self.high, spec.shape, spec.dtype) if _is_continuous(spec) else spec
            )

        return jax.tree.map(rescaled, env.action_spec)

    def on_action(self, env: Env, state: None, action: PyTree, key: Key) -> tuple[None, PyTree]:
        def rescale(outer: Spec, spec: Spec, x: jax.Array) -> jax.Array:
            if not _is_continuous(spec):
                return x
            low, high = (as_float(jnp.asarray(bound)) for bound in (outer.low, outer.high))
            fraction = (as_float(x) - low) / (high - low)
            low, high = (as_float(jnp.asarray(bound)) for bound in (spec.low, spec.high))
            return (low * (1 - fraction) + high * fraction).astype(spec.dtype)

        return None, jax.tree.map(rescale, self.action_spec(env), env.action_spec, action)


class PreviousAction(StepTransform[None]):
    """Puts the last action into the observation, so that a stack after it has action history.

    Discrete actions become one-hot, as in `OneHot`. An episode starts with zeros. Each agent
    sees its own.

    Args:
        entry: The name that a dict observation gains, or a tuple of names for a nested entry.
            Any other observation becomes a dict of "observation" and this.
        concatenate: Append the flattened action to a vector instead: the observation, or if that
            has entries, the one that `entry` names.

    >>> env = jf.from_gymnax("CartPole-v1").pipe(jf.PreviousAction(concatenate=True))
    >>> state, _ = env.init(key)
    >>> env.step(key, state, 1)[1].observation[4:].tolist()
    [0.0, 1.0]
    """

    def __init__(self, entry: Entry = "previous_action", *, concatenate: bool = False) -> None:
        as_path("entry", entry)
        self.entry = entry
        self.concatenate = checks.flag("concatenate", concatenate)

    def _joined(self, env: Env, observation: PyTree, action: PyTree) -> PyTree:
        """Works alike on values and on specs."""
        if env.agents is None:
            return self._join(observation, action, lead=0)
        lead = int(env.groups is not None)
        joined = {name: self._join(observation[name], action[name], lead) for name in action}
        return {**observation, **joined}

    def _join(self, observation: PyTree, action: PyTree, lead: int) -> PyTree:
        *parents, name = path = as_path("entry", self.entry)
        if not self.concatenate:
            entries = observation if isinstance(observation, dict) else {"observation": observation}
            if name in get_entry(entries, tuple(parents)):
                raise ValueError(
                    f"entry={self.entry!r} is taken. Pass another name, or concatenate=True to "
                    "append to it."
                )
            return set_entry(entries, path, action)
        if hasattr(observation, "shape"):
            return self._appended(observation, action, lead)
        if self.entry == "previous_action":
            raise ValueError(
                f"concatenate=True needs a vector of floats, but the observation is {observation}. "
                "Name the entry to append to, put Flatten() first, or use concatenate=False."
            )
        vector = get_entry(observation, path)
        return set_entry(observation, path, self._appended(vector, action, lead))

    @staticmethod
    def _appended(observation: PyTree, action: PyTree, lead: int) -> PyTree:
        if len(getattr(observation, "shape", ())) != lead + 1 or not _is_continuous(observation):
            raise ValueError(
                f"concatenate=True needs a vector of floats, but the observation is {observation}. "
                "Put Flatten() or Cast(float) first, or use concatenate=False."
            )

        def append(xp: ModuleType, vector: Any, *parts: Any) -> Any:
            flat = [part.reshape(*vector.shape[:-1], -1).astype(vector.dtype) for part in parts]
            return xp.concatenate([vector, *flat], axis=-1)

        if isinstance(observation, Spec):
            return rearranged(append, observation, *jax.tree.leaves(action))
        return append(jnp, observation, *jax.tree.leaves(action))

    @staticmethod
    def _encoded_spec(env: Env) -> PyTree:
        def encode(spec: Spec) -> Spec:
            if isinstance(spec, Discrete) and spec.is_guess:
                raise ValueError(
                    f"The recorded actions may be amounts, or {spec.n} or more choices. Pass "
                    "action_spec= with the data: a Box, or a Discrete for one-hot values."
                )
            if isinstance(spec, Discrete):
                return one_hot_spec(spec)
            # Policies do act outside their bounds, so promise none.
            return Box(shape=spec.shape, dtype=spec.dtype)

        return jax.tree.map(encode, env.action_spec)

    def observation_spec(self, env: Env) -> PyTree:
        return self._joined(env, env.observation_spec, self._encoded_spec(env))

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[None, TimeStep]:
        y = self._joined(env, timestep.observation, zeros_like(self._encoded_spec(env)))
        return None, timestep._replace(observation=y, final_observation=y)

    def on_timestep(
        self, env: Env, state: None, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[None, TimeStep]:
        taken = zero_where(~timestep.valid, jax.tree.map(one_hot, env.action_spec, action))
        return None, timestep._replace(
            observation=self._joined(env, timestep.observation, zero_where(timestep.first, taken)),
            final_observation=self._joined(env, timestep.final_observation, taken),
        )
