"""JaxMARL envs in."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxframes.adapters import brax
from jaxframes.adapters.base import Adapter, made_once, true_spec
from jaxframes.adapters.foreign import (
    NO_LIMIT,
    as_flag,
    copied,
    defined_in,
    ends_by_a_counter,
    refuse_bypass,
    spec_of_space,
)
from jaxframes.base import checks
from jaxframes.base.optional import require
from jaxframes.base.trees import PyTree
from jaxframes.core.env import Env
from jaxframes.core.specs import Discrete, neutral
from jaxframes.core.timestep import TimeStep


def from_jaxmarl(
    name_or_env: Any, *, terminated: Callable[[PyTree], Any] | None = None, **kwargs: object
) -> Env:
    """Adapts a JaxMARL env, without its auto-reset.

    Observations, actions, rewards and action masks are dicts by agent, and `env.agents` gives
    their order. The flags are the whole env's, and its time limit is a truncation. Each agent's
    own flag is in `info["agent_done"]`. `action_mask` is None if the env has no masks.

    Args:
        name_or_env: A registered name, or an unwrapped env.
        terminated: `fn(state)`: whether an episode's last state is a true end. Any other
            ending is a truncation. A third party's env with a limit but no `max_steps` needs it.
        **kwargs: For `jaxmarl.make`.

    >>> jf.from_jaxmarl("MPE_simple_spread_v3").agents
    ('agent_0', 'agent_1', 'agent_2')
    """
    terminated = terminated and checks.function("terminated", terminated)
    if isinstance(name_or_env, str):
        jaxmarl = require("jaxmarl", "jaxmarl")
        name = checks.env_name("JaxMARL", name_or_env, jaxmarl.registered_envs)
        return JaxMarlEnv(name, made_once(jaxmarl.make, name, **kwargs), terminated)
    checks.made_env("JaxMARL", name_or_env, kwargs)
    own = [] if defined_in(name_or_env, "step") in (None, "jaxmarl") else ["step"]
    refuse_bypass(name_or_env, "JaxMARL", own, "Move that code into step_env")
    env = JaxMarlEnv(type(name_or_env).__name__, name_or_env, terminated)
    if not terminated and defined_in(name_or_env, "step_env") != "jaxmarl":
        key, state = jax.eval_shape(lambda key: (key, name_or_env.reset(key)[1]), jax.random.key(0))

        def step(given: PyTree) -> PyTree:
            new, timestep = env.step_backend(given[1], given[0], given[2], None)
            return (new,), timestep.done

        has_no_limit = _clock(state) is None or "max_steps" not in vars(name_or_env)
        if has_no_limit and ends_by_a_counter(step, (state, key, neutral(env.action_spec))):
            raise ValueError(
                f"{type(name_or_env).__name__} gives one flag, which reads a count of its steps, "
                "and has no max_steps to lift. Pass terminated=fn(state), to tell a true end."
            )
    return env


def _clock(state: PyTree) -> Any:
    return getattr(state, "step", getattr(state, "time", None))


def _keeps_bounds(backend: Any) -> bool:
    """False for the options with which an env leaves the space that it declares."""
    # Overcooked's features are signed offsets, and SMAX's units can stand outside its map.
    return not (
        "featurized" in str(getattr(backend, "observation_type", "")).lower()
        or getattr(backend, "smacv2_position_generation", False)
        or not getattr(backend, "walls_cause_death", True)
    )


def _wraps_brax(backend: Any) -> bool:
    return any(base.__name__ == "MABraxEnv" for base in type(backend).__mro__)


class JaxMarlEnv(Adapter):
    def __init__(self, name: str, backend: Any, terminated: Callable[[PyTree], Any] | None) -> None:
        self.terminated = terminated
        # STORM numbers its agents, and passes sequences and arrays where the others pass dicts.
        self.agents = tuple(a if isinstance(a, str) else f"agent_{a}" for a in backend.agents)
        names = dict(zip(self.agents, backend.agents, strict=True))
        self.action_spec = {a: spec_of_space(backend.action_space(x)) for a, x in names.items()}
        super().__init__(name, backend)
        declared = {a: spec_of_space(backend.observation_space(x)) for a, x in names.items()}
        self.observation_spec = true_spec(
            declared if _keeps_bounds(backend) else None, self._shapes["observation"]
        )

    @property
    def _is_numbered(self) -> bool:
        return not isinstance(self.backend.agents[0], str)

    def _by_agent(self, value: PyTree) -> dict[str, PyTree]:
        if not self._is_numbered:
            return dict(value)
        if isinstance(value, tuple | list) or (isinstance(value, Mapping) and 0 in value):
            return {agent: value[i] for i, agent in enumerate(self.action_spec)}
        return {a: jax.tree.map(lambda x, i=i: x[i], value) for i, a in enumerate(self.action_spec)}

    def _mask(self, state: PyTree) -> PyTree:
        specs, backend = self.action_spec, self.backend
        if not all(isinstance(spec, Discrete) for spec in specs.values()):
            return None
        # JaxNav gives two ones, however many actions it has.
        if type(backend).__name__.startswith("JaxNav"):
            return None
        try:
            masks = backend.get_avail_actions(state)
        except NotImplementedError:
            if not hasattr(backend, "get_legal_moves"):
                return None
            masks = backend.get_legal_moves(state)
        masks = self._by_agent(masks)
        return {agent: masks[agent] for agent in specs}

    def reset_backend(self, key: jax.Array, params: None) -> tuple[PyTree, PyTree, PyTree]:
        observation, state = self.backend.reset(key)
        return state, self._by_agent(observation), self._mask(state)

    def _observe_backend(
        self, key: jax.Array, state: PyTree, params: None
    ) -> tuple[PyTree, PyTree, PyTree]:
        backend = self.backend
        if _wraps_brax(backend):  # Its `get_obs` only splits the observation in the state.
            state = brax.observed(backend.env.unwrapped, state)
        # Hanabi also shows the last move, which at a start is to do nothing.
        last_move = (state, backend.num_moves - 1) if hasattr(backend, "reset_from_deck") else ()
        observation = self._by_agent(backend.get_obs(state, *last_move))
        if "world_state" in self._shapes["observation"]:
            observation["world_state"] = backend.get_world_state(state)
        return state, observation, self._mask(state)

    def step_backend(
        self, key: jax.Array, state: PyTree, action: PyTree, params: None
    ) -> tuple[PyTree, TimeStep]:
        backend, agents = self.backend, list(self.action_spec)
        if _wraps_brax(backend) and backend.auto_reset:
            backend = copied(backend, env=backend.env.env)
        inputs = state, tuple(action[a] for a in agents) if self._is_numbered else action
        observation, state, reward, dones, info = backend.step_env(key, *inputs)
        done, reward = as_flag(dones["__all__"]), self._by_agent(reward)
        return state, TimeStep.transition(
            self._by_agent(observation),
            {agent: jnp.reshape(reward[agent], ()) for agent in agents},
            *self._end_flags((jax.random.clone(key), *inputs), state, done),
            action_mask=self._mask(state),
            info={**info, "agent_done": {a: as_flag(dones.get(a, done)) for a in agents}},
        )

    def _end_flags(self, inputs: Any, state: PyTree, done: jax.Array) -> tuple[Any, Any]:
        """`(terminated, truncated)`. JaxMARL has one flag, and each family its own time limit."""
        backend = self.backend
        if self.terminated:
            terminated = done & as_flag(self.terminated(state))
            return terminated, done & ~terminated
        if _wraps_brax(backend):
            return brax.end_flags(state, backend.episode_length)
        if hasattr(backend, "num_outer_steps"):  # The repeated games end only when time is up.
            return False, done
        world: Any = getattr(state, "state", state)  # SMAX with scripted enemies nests it.
        time, limit = _clock(world), getattr(backend, "max_steps", None)
        if time is None or limit is None:
            return done, False
        if hasattr(world, "unit_alive"):
            # SMAX checks its limit before it counts the step, and can be won on that very step.
            allies, enemies = jnp.split(world.unit_alive, [backend.num_allies])
            return done & ~(allies.any() & enemies.any()), done & (time > limit)
        # XLA merges this with the real step.
        ends_anyway = copied(backend, max_steps=NO_LIMIT).step_env(*inputs)[3]["__all__"]
        at_limit = done & as_flag(time >= limit)
        return done & (~at_limit | as_flag(ends_anyway)), at_limit
