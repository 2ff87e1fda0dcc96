"""What chooses actions."""

from typing import NamedTuple, Protocol

import jax

from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Discrete, Spec, conform
from jaxframes.core.timestep import TimeStep


class Policy(Protocol):
    """A function that gives the actions of the whole batch, or a `PolicyOutput`."""

    def __call__(self, key: jax.Array, timestep: TimeStep, policy_state: PyTree, /) -> PyTree: ...


class PolicyOutput(NamedTuple):
    """What a policy returns when it has more to give than the action.

    Attributes:
        action: The action, for all envs.
        extras: Anything to record with it, such as log-probabilities.
        policy_state: Passed to the policy's next call. None keeps the present one.
    """

    action: PyTree
    extras: PyTree = None
    policy_state: PyTree = None


def checked_output(given: PyTree, spec: PyTree, batch: tuple[int, ...] = ()) -> PolicyOutput:
    """What a policy returned, as a `PolicyOutput` whose action has the form of `spec`."""
    output = given if isinstance(given, PolicyOutput) else PolicyOutput(given)
    return output._replace(action=conform("the policy's action", output.action, spec, batch))


def sample_action(spec: PyTree, key: jax.Array, mask: PyTree = None) -> PyTree:
    """One env's random action, among those that `mask` allows."""
    specs, structure = jax.tree.flatten(spec)
    masks = [None] * len(specs) if mask is None else structure.flatten_up_to(mask)

    def sample(leaf: Spec, key: jax.Array, mask: jax.Array | None) -> jax.Array:
        return leaf.sample(key, mask) if isinstance(leaf, Discrete) else leaf.sample(key)

    return structure.unflatten(map(sample, specs, jax.random.split(key, len(specs)), masks))


def random_policy(env: Env) -> Policy:
    spec = env.action_spec

    def policy(key: jax.Array, timestep: TimeStep, _: PyTree) -> PyTree:
        if env.num_envs is None:
            return sample_action(spec, key, timestep.action_mask)
        keys = jax.random.split(key, env.num_envs)
        return jax.vmap(lambda k, mask: sample_action(spec, k, mask))(keys, timestep.action_mask)

    return policy
