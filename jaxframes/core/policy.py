"""What chooses actions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from jaxframes.base.trees import PyTree, new_containers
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


def decide(
    policy: Callable[..., PyTree], inputs: Sequence[Any], spec: PyTree, batch: tuple[int, ...] = ()
) -> PolicyOutput:
    """`policy(*inputs)`, with an action in the form of `spec`, and its state from now on."""
    try:
        given = policy(*new_containers(inputs))
    except (TypeError, AttributeError) as error:
        error.add_note("A policy is called as policy(key, timestep, policy_state).")
        raise
    action, extras, state = given if isinstance(given, PolicyOutput) else PolicyOutput(given)
    if inputs[2] is None and state is not None:
        raise ValueError("policy_state=None, but the policy returns a state. Pass its first one.")
    more = " (to return more, write jf.PolicyOutput(action, extras))" * (type(given) is tuple)
    action = conform(f"the policy's action{more}", action, spec, batch)
    return PolicyOutput(action, extras, inputs[2] if state is None else state)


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
