"""Actions that speak for several steps, and their blending where they overlap."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxframes.base import checks
from jaxframes.base.precision import as_float, part_way
from jaxframes.base.trees import PyTree, align, leaf_name, repeated, zeros_like
from jaxframes.core.env import Env
from jaxframes.core.specs import Discrete, Spec, rearranged
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Key, StepTransform


def chunk_spec(env: Env, num_steps: int) -> PyTree:
    """The env's action spec with an axis of steps, which in a group follows the agent axis."""
    axis = int(env.groups is not None)

    def chunk(xp: ModuleType, bound: Any) -> Any:
        return xp.repeat(xp.expand_dims(bound, axis), num_steps, axis)

    def chunked(leaf: Spec) -> Spec:
        spec = rearranged(chunk, leaf)
        if isinstance(spec, Discrete):
            spec.chunk_axes = axis - len(spec.shape), *spec.chunk_axes
        return spec

    return jax.tree.map(chunked, env.action_spec)


def steps_first(env: Env, chunk: PyTree) -> PyTree:
    return chunk if env.groups is None else jax.tree.map(lambda x: x.swapaxes(0, 1), chunk)


class BlendState(NamedTuple):
    """Each has a row for the next step and for the later ones that a chunk has spoken for."""

    means: PyTree
    weights: jax.Array  # Behind each mean, in units of the weight that the next chunk will get.


class BlendChunks(StepTransform[BlendState]):
    """Temporal ensembling: takes a chunk of actions at every step, and runs their weighted mean.

    The mean is over this episode's chunks that cover the present step, as in ACT (Zhao et al.,
    2023). The action gains a leading axis of the chunk's length, which in a group follows the agent
    axis. Its first row is for the present step.

    Args:
        n: The chunk's length: how many actions it has.
        decay: The i-th oldest chunk has the weight `exp(-decay * i)`. A negative one favours the
            newest.

    Raises:
        ValueError: When the pipe is built, if an action is not a float.

    >>> env = jf.from_gymnax("Pendulum-v1").pipe(jf.PreviousAction(), jf.BlendChunks(2, decay=0))
    >>> state, _ = env.step(key, env.init(key)[0], [[0.0], [1.0]])
    >>> env.step(key, state, [[2.0], [0.0]])[1].observation["previous_action"].tolist()
    [1.5]
    """

    def __init__(self, n: int, *, decay: float = 0.01) -> None:
        self.n = checks.count("n", n, high=checks.MAX_WINDOW)
        self.decay = checks.scalar("decay", decay)

    def action_spec(self, env: Env) -> PyTree:
        return chunk_spec(env, self.n)

    def check(self, env: Env) -> None:
        for path, spec in jax.tree.leaves_with_path(env.action_spec):
            if not jnp.issubdtype(spec.dtype, jnp.floating):
                raise ValueError(
                    f"{self!r} takes means, but {leaf_name('action', path)} is {spec}. Blend "
                    "scores, and choose by them in an OnAction(Map(...), spec=...) before it."
                )

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[BlendState, TimeStep]:
        means = jax.tree.map(as_float, repeated(zeros_like(env.action_spec), self.n - 1))
        return BlendState(means, jnp.zeros(self.n - 1, float)), timestep

    def on_action(
        self, env: Env, state: BlendState, action: PyTree, key: Key
    ) -> tuple[BlendState, PyTree]:
        def blended(old: jax.Array, chunk: jax.Array) -> jax.Array:
            new, weights = as_float(chunk[:-1]), align(state.weights, old).astype(old.dtype)
            # The way from an infinity has no length, but a mean with one is that infinity.
            mean = jnp.where(abs(old) == jnp.inf, old + new, part_way(old, new, 1 / (1 + weights)))
            return jnp.concatenate([jnp.where(weights == 0, new, mean), as_float(chunk[-1:])])

        means = jax.tree.map(blended, state.means, steps_first(env, action))
        weights = jnp.pad(state.weights, (0, 1))[1:]
        weights = (weights + 1) * jnp.exp(jnp.asarray(self.decay).astype(weights.dtype))
        now = jax.tree.map(lambda x, spec: x[0].astype(spec.dtype), means, env.action_spec)
        return BlendState(jax.tree.map(lambda x: x[1:], means), weights), now

    def on_timestep(
        self, env: Env, state: BlendState, timestep: TimeStep, action: PyTree, key: Key
    ) -> tuple[BlendState, TimeStep]:
        return state._replace(weights=jnp.where(timestep.first, 0, state.weights)), timestep
