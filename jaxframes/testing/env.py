"""Checks that an env or a pipe keeps the contract."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, leaf_name, select
from jaxframes.core.env import Env, as_pipe, batch_shape
from jaxframes.core.policy import random_policy
from jaxframes.core.specs import Discrete, Spec, neutral
from jaxframes.core.timestep import FLAGS, PLAYER, RAW, RAW_FINAL, TimeStep, with_info
from jaxframes.internals.jaxprs import primitives_in
from jaxframes.pipe.masked import restarted
from jaxframes.pipe.pipe import Pipe
from jaxframes.pipe.turns import has_turns
from jaxframes.testing.compare import expect, named_leaves, numbers, same_form, within_bounds
from jaxframes.testing.stream import check_restart, streams_of


def check_env(env: Env, *, num_steps: int = 16, key: jax.Array | None = None) -> None:
    """Checks that an env or a pipe keeps the contract.

    It checks structures, specs and purity, the flags around resets, and that `jit`, `vmap` and
    `scan` agree with a plain loop. In a pipe, it also checks that each stream transform forgets its
    past where `first` is true.

    Args:
        env: An env or a pipe.
        num_steps: How many random steps to take.
        key: A random key.

    Raises:
        AssertionError: For the first fault. It names the leaf.

    >>> jf.testing.check_env(jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset(), jf.FrameStack(2)))
    """
    as_pipe(env)
    num_steps = checks.count("num_steps", num_steps)
    key = jax.random.key(0) if key is None else checks.key(key)
    check_steps(env, key, num_steps)
    for stream, spec in streams_of(env) if isinstance(env, Pipe) else []:
        check_restart(stream, spec, key)


def check_steps(env: Env, key: jax.Array, num_steps: int = 16) -> None:
    """All of `check_env` but the streams' restarts, which do not depend on the pipe's resets."""
    for name in ("observation_spec", "action_spec"):
        expect(hasattr(env, name), f"The env has no {name}.")
        for path, leaf in jax.tree.leaves_with_path(getattr(env, name)):
            expect(isinstance(leaf, Spec), f"{leaf_name(name, path)} is not a Box or a Discrete.")
    # A layer at a time, innermost first, so that the fault is found where it is made.
    for layer in env.layers if isinstance(env, Pipe) else []:
        _check_structures(layer, key)
    _check_structures(env, key)
    _check_purity(env.layers[-1] if isinstance(env, Pipe) else env, key)
    _check_values(env, key, num_steps)


def _traced(name: str, fn: Callable[..., Any], *args: Any) -> Any:
    try:
        result = jax.eval_shape(fn, *args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise AssertionError(f"{name} cannot run under jit: {error}") from error
    expect(
        isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep),
        f"{name} must return (state, TimeStep).",
    )
    return result


def _batched(env: Env, spec: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(batch_shape(env) + x.shape, x.dtype), spec)


def _check_structures(env: Env, key: jax.Array) -> None:
    state, start = _traced("init", lambda env: env.init(key), env)
    action = _batched(env, env.action_spec)
    new, after = _traced("step", lambda env, *args: env.step(key, *args), env, state, action)
    same_form("state", state, new, "from init", "from step")
    same_form("timestep", start, after, "from init", "from step")
    for name in ("observation", "final_observation"):
        spec = _batched(env, env.observation_spec)
        same_form(f"timestep.{name}", getattr(start, name), spec, "from init", "in its spec")
    flag = jax.ShapeDtypeStruct(batch_shape(env), bool)
    for name in FLAGS:
        same_form(f"timestep.{name}", getattr(start, name), flag, "from init", "by the contract")
    for name, reward in named_leaves("timestep.reward", start.reward).items():
        expect(jnp.issubdtype(reward.dtype, jnp.floating), f"{name} is not floating point.")
    expect(isinstance(start.info, dict), "timestep.info is not a dict.")
    specs = named_leaves("timestep.action_mask", env.action_spec)
    for name, mask in named_leaves("timestep.action_mask", start.action_mask).items():
        expect(name in specs and mask.dtype == bool, f"{name} is not a bool mask of an action.")
        if isinstance(spec := specs[name], Discrete):
            expect(mask.shape[-1:] == (spec.max_n,), f"{name} has no axis of {spec.max_n} choices.")


def _check_purity(env: Env, key: jax.Array) -> None:
    def run() -> Any:
        state, _ = env.init(key)
        before = jax.tree.flatten(state)
        result = env.step(key, state, neutral(env.action_spec))
        leaves, structure = jax.tree.flatten(state)
        expect(structure == before[1], "step changes the containers of the state it is given.")
        for name, old, new in zip(named_leaves("state", state), before[0], leaves, strict=True):
            expect(old is new, f"step overwrites {name} in the state it is given.")
        return result

    one, other = (jax.make_jaxpr(lambda: run())() for _ in range(2))
    texts = [re.sub("0x[0-9a-f]+", "", str(jaxpr)) for jaxpr in (one, other)]
    expect(
        not any("_callback" in x for x in primitives_in(one)),
        "init or step calls back to the host.",
    )
    constants = [[numbers(x).tobytes() for x in jaxpr.consts] for jaxpr in (one, other)]
    expect(
        texts[0] == texts[1] and constants[0] == constants[1],
        "Two traces of init and step differ: they depend on Python state or on NumPy's randomness.",
    )


def _check_values(env: Env, key: jax.Array, num_steps: int) -> None:
    policy = random_policy(env)

    def advance(carry: Any, key: jax.Array) -> tuple[Any, TimeStep]:
        policy_key, env_key = jax.random.split(key)
        new = env.step(env_key, carry[0], policy(policy_key, carry[1], None))
        if env.reset_mode is None:  # The last transition is replayed, so no ended env is stepped.
            return select(new[1].done.any(), carry, new), new[1]
        return new, new[1]

    def run(keys: jax.Array) -> TimeStep:
        return jax.lax.scan(advance, env.init(keys[0]), keys[1:])[1]

    keys = jax.random.split(key, (2, num_steps + 1))
    scanned = jax.tree.map(lambda x: np.asarray(x)[0], jax.jit(jax.vmap(run))(keys))
    carry, jitted = jax.jit(env.init)(keys[0, 0]), jax.jit(advance)
    last = carry[1]
    _check_start(env, last)
    for t in range(num_steps):
        carry, timestep = jitted(carry, keys[0, t + 1])
        _check_step(env, last, timestep, f"at step {t + 1}")
        others = named_leaves("timestep", scanned)
        for name, leaf in named_leaves("timestep", timestep).items():
            expect(
                np.allclose(numbers(leaf), numbers(others[name][t]), 1e-3, 1e-3, equal_nan=True),
                f"{name} at step {t + 1} is {leaf} in a loop, but {others[name][t]} under vmap "
                "and scan.",
            )
        last = timestep
    if isinstance(env, Pipe) and env.layers[-1].lasts:
        _check_start(env, restarted(env, key, carry[0])[1], "from restart")


def _check_observations(env: Env, timestep: TimeStep, when: str) -> None:
    for field in ("observation", "final_observation"):
        specs = named_leaves(f"timestep.{field}", env.observation_spec)
        for name, leaf in named_leaves(f"timestep.{field}", getattr(timestep, field)).items():
            expect(
                np.isfinite(numbers(leaf)).all() and within_bounds(leaf, specs[name]),
                f"{name} {when} is {leaf}, outside its spec {specs[name]}.",
            )
    finals = named_leaves("timestep.final_observation", timestep.final_observation)
    replaced = np.asarray(timestep.first & timestep.valid)
    for (name, final), leaf in zip(
        finals.items(), jax.tree.leaves(timestep.observation), strict=True
    ):
        same = np.isclose(numbers(final), numbers(leaf), 1e-5, 1e-6)[~replaced]
        expect(same, f"{name} {when} differs from the observation, which no reset replaced.")


def _check_start(env: Env, start: TimeStep, when: str = "from init") -> None:
    expect(start.first, f"timestep.first is false {when}.")
    about_a_step = with_info(start, **dict.fromkeys((RAW, RAW_FINAL)))
    if PLAYER in start.info and has_turns(env.pipe().layers[0]):
        about_a_step = with_info(about_a_step, player=None)
    for field in ("valid", "terminated", "truncated", "reward", "info"):
        for name, leaf in named_leaves(f"timestep.{field}", getattr(about_a_step, field)).items():
            expect(numbers(leaf) == 0, f"{name} is {leaf} {when}, but must be zero.")
    _check_observations(env, start, when)


def _check_step(env: Env, last: TimeStep, timestep: TimeStep, when: str) -> None:
    no = np.zeros(batch_shape(env), bool)
    first, valid = {
        None: (no, ~no),
        "same_step": (timestep.done, ~no),
        "next_step": (last.done, ~last.done),
    }[env.reset_mode]
    for name, expected in {"first": first, "valid": valid}.items():
        expect(
            getattr(timestep, name) == expected,
            f"timestep.{name} {when} is {getattr(timestep, name)}, but must be {expected} with "
            f"reset_mode={env.reset_mode!r}.",
        )
    expect(timestep.valid | ~timestep.done, f"timestep.done {when} is true but not valid.")
    for name, leaf in named_leaves("timestep.reward", timestep.reward).items():
        expect(np.isfinite(numbers(leaf)), f"{name} {when} is {leaf}.")
        expect(numbers(leaf)[~np.asarray(valid)] == 0, f"{name} {when} is not valid, nor zero.")
    _check_observations(env, timestep, when)
