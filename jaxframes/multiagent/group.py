"""Stacks like agents into arrays."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Discrete, describe, unstacked_specs
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import EachTimestep, Key
from jaxframes.multiagent.members import agents_of, stack, unstack

Groups = dict[str, tuple[str, ...]]


def default_group_map(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups names like `red_team_0` under `red_team`, keeping their order.

    If any name breaks that pattern, all go to one group, "agent".

    Args:
        names: The agents' names.

    Returns:
        Each group's members, for `GroupAgents`.

    >>> jf.default_group_map(["red_0", "blue_0", "red_1"])
    {'red': ['red_0', 'red_1'], 'blue': ['blue_0']}
    """
    if isinstance(names, str):
        raise TypeError(f"names={names!r} is one string. Pass a list of names.")
    names = list(names)
    groups: dict[str, list[str]] = {}
    for name in names:
        match = re.fullmatch(r"(.+)_[0-9]+", str(name))
        if match is None:
            return {"agent": names}
        groups.setdefault(match[1], []).append(name)
    return groups


class GroupAgents(EachTimestep):
    """For multi-agent envs: turns dicts by agent into `{group: [agents, ...]}`, and actions back.

    That holds for observations, rewards, action masks, and each `info` entry that is a dict by
    agent. Entries that belong to no agent pass through. Later transforms treat the agent axis
    as a batch axis. `env.groups` gives the members in their order.

    Args:
        group_map: Each group's members, in the order wanted. By default, `default_group_map` of
            `env.agents`.

    >>> env = jf.from_jaxmarl("MPE_simple_tag_v3").pipe(jf.GroupAgents())
    >>> env.groups["adversary"], env.observation_spec["adversary"].shape
    (('adversary_0', 'adversary_1', 'adversary_2'), (3, 16))
    """

    def __init__(self, group_map: Mapping[str, Sequence[str]] | None = None) -> None:
        if group_map is not None and not isinstance(group_map, Mapping):
            raise TypeError(f"group_map={group_map!r:.80} is not a dict. Pass {{group: [agents]}}.")
        self.group_map = None if group_map is None else _as_groups(group_map)

    def _groups(self, env: Env) -> Groups:
        if self.group_map is None:
            return _as_groups(default_group_map(agents_of(env, self)))
        return self.group_map

    def check(self, env: Env) -> None:
        agents, groups = agents_of(env, self), self._groups(env)
        if env.groups is not None:
            raise ValueError(f"The env is already grouped as {env.groups}. Keep one GroupAgents.")
        listed = Counter(agent for members in groups.values() for agent in members)
        faults = {
            "omits": [agent for agent in agents if agent not in listed],
            "repeats": [agent for agent, times in listed.items() if times > 1],
            "invents": [agent for agent in listed if agent not in agents],
            "has no members in": [group for group, members in groups.items() if not members],
            "reuses the observation's entry": [
                name for name in env.observation_spec if name in groups and name not in agents
            ],
        }
        if any(faults.values()):
            said = " and ".join(f"{fault} {names}" for fault, names in faults.items() if names)
            raise ValueError(
                f"group_map={groups} {said}. Put each of {list(agents)} in exactly one group."
            )
        for name, specs in {
            "observations": env.observation_spec,
            "actions": env.action_spec,
        }.items():
            for group, members in groups.items():
                forms = {agent: _form(specs[agent]) for agent in members}
                if len(set(forms.values())) > 1:
                    raise ValueError(
                        f"Group {group!r} has unequal {name}: {forms}. Put PadAgents() before "
                        "GroupAgents, or give these agents groups of their own."
                    )

    def attributes(self, env: Env) -> dict[str, Any]:
        return {"groups": self._groups(env)}

    def observation_spec(self, env: Env) -> PyTree:
        return self._grouped(env, env.observation_spec)

    def action_spec(self, env: Env) -> PyTree:
        return self._grouped(env, env.action_spec)

    def _grouped(self, env: Env, tree: PyTree, axis: int = 0) -> PyTree:
        """Groups each dict by agent in `tree`. Sub-step axes stay in front of the agents."""
        if isinstance(tree, TimeStep):
            return TimeStep(*(self._grouped(env, field, tree.valid.ndim) for field in tree))
        if not isinstance(tree, dict):
            return tree
        agents = agents_of(env, self)
        if not all(agent in tree for agent in agents):
            is_skips = "num_substeps" in tree  # Or "substep_actions" would be the env's own entry.
            return {
                name: self._grouped(env, entry, axis + (is_skips and name == "substep_actions"))
                for name, entry in tree.items()
            }
        rest = {name: entry for name, entry in tree.items() if name not in agents}
        return rest | {
            group: stack([tree[agent] for agent in members], axis)
            for group, members in self._groups(env).items()
        }

    def start(self, env: Env, timestep: TimeStep, key: Key) -> tuple[None, TimeStep]:
        return None, self._grouped(env, timestep)

    def on_action(self, env: Env, state: None, action: PyTree, key: Key) -> tuple[None, PyTree]:
        actions: dict[str, PyTree] = {}
        for group, members in self._groups(env).items():
            actions.update(zip(members, unstack(action[group], len(members)), strict=True))
        return None, actions


def member_spec(spec: PyTree, index: int = 0) -> PyTree:
    """The spec of one member of a group, to build its network from.

    Args:
        spec: A group's spec.
        index: Which member.

    Returns:
        The spec without the agent axis.

    Raises:
        ValueError: If `spec` has no agent axis.

    >>> env = jf.from_jaxmarl("MPE_simple_tag_v3").pipe(jf.GroupAgents())
    >>> jf.member_spec(env.action_spec["adversary"])
    Discrete(5)
    """
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(spec)}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError(f"spec={spec} has no agent axis. Pass one group's, as in spec['red'].")
    return unstacked_specs(spec)[index]


def _as_groups(group_map: Mapping[str, Sequence[str]]) -> Groups:
    return {
        group: (members,) if isinstance(members, str) else tuple(members)
        for group, members in group_map.items()
    }


def _form(spec: PyTree) -> str:
    choices = [np.asarray(x.n).tolist() for x in jax.tree.leaves(spec) if isinstance(x, Discrete)]
    return describe(spec) + (f" with {choices} choices" if choices else "")
