"""Checks a transform of either kind."""

from typing import Any

import jax

from jaxframes.base import checks
from jaxframes.base.keys import constant_like
from jaxframes.core.env import Env
from jaxframes.core.lasting import Lasting
from jaxframes.core.policy import random_policy
from jaxframes.core.specs import Spec
from jaxframes.core.statistics import is_learning, with_statistics
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import TimeStep, decision_fields
from jaxframes.core.transform import Pair, Transform
from jaxframes.data.rollout import rollout
from jaxframes.pipe.containers import on_pytrees
from jaxframes.pipe.freeze import get_statistics
from jaxframes.pipe.layer import AnyTransform, as_layer
from jaxframes.pipe.pipe import Pipe
from jaxframes.testing.compare import same_values
from jaxframes.testing.env import check_env, check_steps
from jaxframes.testing.stream import check_stream
from jaxframes.transforms.auto_reset import AutoReset
from jaxframes.transforms.episode import TimeLimit

MAX_STEPS = 4  # In each of the episodes that are tried.
MAX_JOINED = 4 * MAX_STEPS  # In one that a transform joins from those.


def check_transform(
    transform: AnyTransform, env_or_spec: Any, *, key: jax.Array | None = None
) -> None:
    """Checks that a transform keeps the contract.

    No value may cross an episode boundary, not even a NaN, and an episode after a reset must go as
    one from `init` does. For a stream, `offline`, `offline_next` and `output_spec` must agree with
    `step`. Running statistics are frozen first. A `Lasting` transform may carry values over, but
    its `restart` must give a proper start.

    Args:
        transform: A stream transform, or a transform of an env.
        env_or_spec: A single env without `AutoReset`, to try it on in both reset modes. For a
            stream, the spec of its values will do.
        key: A random key.

    Raises:
        AssertionError: For the first fault, which it names.

    >>> jf.testing.check_transform(jf.Smooth(0.5), jf.Box(-1, 1, (3,)))
    >>> jf.testing.check_transform(jf.PreviousAction(), jf.from_gymnax("CartPole-v1"))
    """
    key = jax.random.key(0) if key is None else checks.key(key)
    is_spec = all(isinstance(leaf, Spec) for leaf in jax.tree.leaves(env_or_spec) or [None])
    if is_spec and isinstance(transform, StreamTransform):
        return check_stream(on_pytrees(transform), env_or_spec, key)
    env = env_or_spec
    if not isinstance(env, Env) or env.num_envs or env.reset_mode:
        raise ValueError(
            f"env_or_spec={env!r:.80} cannot try {transform!r:.80}. Pass a single env without "
            "AutoReset, or for a stream transform a spec such as Box(-1, 1, (3,))."
        )
    layer = env.pipe(transform).layers[-1]
    if stream := layer.stream:
        check_stream(stream, env.observation_spec, key)
        check_steps(env.pipe(transform), key)
    else:
        check_env(env.pipe(transform), key=key)
    modes: Any = "same_step", "next_step"
    for mode in modes:
        resets = [] if transform.stage == "reset" else [AutoReset(mode=mode)]
        above = [transform, *resets] if transform.stage == "timing" else [*resets, transform]
        if layer.effects.joins_episodes:
            above = [transform, TimeLimit(MAX_JOINED), *resets]
        pipe = env.pipe(TimeLimit(MAX_STEPS), _SameStart(), *above)
        check_steps(pipe, key)
        if not isinstance(transform, Lasting):
            _check_episodes(pipe, transform, key, same_starts=not layer.effects.draws_at_start)
    return None


class _SameStart(Transform):
    def init(self, env: Env, key: jax.Array) -> tuple[Pair, TimeStep]:
        return super().init(as_layer(env).with_brief(previous_states={}), constant_like(key))


def _check_episodes(pipe: Pipe, transform: AnyTransform, key: jax.Array, same_starts: bool) -> None:
    """Episodes have one start and one key for all steps, so equal actions must repeat them."""
    if is_learning(pipe):
        pipe = with_statistics(pipe, get_statistics(rollout(pipe, None, key, MAX_STEPS)[0]))
    elif transform.stage == "statistics":
        return
    policy = jax.jit(random_policy(pipe))
    state, timestep = pipe.init(key)
    episodes = []
    for actions in (0, 1, 0, 0):
        keys, shown = jax.random.split(jax.random.fold_in(key, actions), MAX_JOINED), []
        for action_key in keys:
            before = decision_fields(timestep)
            state, timestep = pipe.step(key, state, policy(action_key, timestep, None))
            after = timestep._asdict().items()
            shown.append(before | {name: x for name, x in after if name not in before})
            if timestep.done:
                break
        if pipe.reset_mode == "next_step":
            state, timestep = pipe.step(key, state, policy(keys[-1], timestep, None))
        episodes.append(shown)

    advice = f"with AutoReset(mode={pipe.reset_mode!r}). Restart its state where timestep.first."
    fault = f"{transform!r:.80} lets a value cross an episode boundary, {advice}"
    same_values(episodes[2], episodes[3], fault)
    if same_starts:
        fault = f"{transform!r:.80} gives other values after a reset than after init, {advice}"
        same_values(episodes[3], episodes[0], fault)
