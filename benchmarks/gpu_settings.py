"""Counts the sorts that a GPU's deterministic mode adds, and its waits for the host."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.sharding import SingleDeviceSharding

import jaxframes as jf
from benchmarks import hlo, main_job, tasks
from benchmarks.harness import Case, devices
from benchmarks.tasks import KEY
from jaxframes.internals.jaxprs import primitives_in

Program = tuple[Callable[..., Any], tuple[Any, ...]]  # A function, and its arguments' shapes.


def _step(env: jf.Env) -> Program:
    action = jax.ShapeDtypeStruct((env.num_envs, *env.action_spec.shape), env.action_spec.dtype)
    return env.step, (KEY, jax.eval_shape(env.init, KEY)[0], action)


def _lazy_reset() -> Program:
    return _step(tasks.breakout().env.pipe(jf.AutoReset(strategy="lazy")).vectorize(4096))


def _replay(use: Callable[..., Any], **options: Any) -> Program:
    env = main_job.pipe(tasks.rendered()._replace(num_envs=128))
    replay, timestep = jf.Replay(env, 128 * 128, **options), jax.eval_shape(env.init, KEY)[1]
    shapes = jax.eval_shape(replay.init, timestep), _step(env)[1][2], timestep
    return lambda *inputs: use(replay, *inputs), shapes


def _learn(replay: jf.Replay, state: Any, action: jax.Array, timestep: jf.TimeStep) -> Any:
    batch = replay.sample(state := replay.add(state, action, timestep), KEY, 256)
    if replay.priority_exponent is None:
        return state, batch
    return replay.set_priorities(state, batch.index, jnp.abs(batch.reward)), batch


def _opponent(name: str) -> Program:
    return _step(jf.from_pgx(name).pipe(jf.Opponent(None), jf.AutoReset()).vectorize(4096))


# Each with the most waits that it may have. README.md says why those remain.
PROGRAMS: dict[str, tuple[Callable[[], Program], int]] = {
    "main job on CartPole": (lambda: _step(main_job.pipe(tasks.cartpole())), 0),
    "main job on pixels": (lambda: _step(main_job.pipe(tasks.rendered())), 0),
    "lazy reset": (_lazy_reset, 1),
    "Replay.add": (lambda: _replay(jf.Replay.add), 0),
    "add and sample": (lambda: _replay(_learn), 0),
    "the same with priorities": (lambda: _replay(_learn, priority_exponent=0.6), 1),
    "Opponent in Kuhn poker": (lambda: _opponent("kuhn_poker"), 0),
    "Opponent in Leduc hold'em": (lambda: _opponent("leduc_holdem"), 4),
}


def _sorts(text: str) -> int:
    return sum(x.opcode == "sort" or "RadixSort" in x.rest for x in hlo.instructions(text))


def _waits(text: str) -> int:
    """The host reads a flag back at each branch, and in each pass of a loop of unknown length."""
    return sum(
        x.opcode == "conditional" or (x.opcode == "while" and "known_trip_count" not in x.rest)
        for x in hlo.instructions(text)
    )


def settings() -> Case:
    limits = {}
    for name, (make, most_waits) in PROGRAMS.items():
        fn, shapes = make()
        program = jax.jit(fn, in_shardings=SingleDeviceSharding(devices()[0]))
        traced = program.trace(*jax.eval_shape(lambda shapes: shapes, shapes))
        # A check is a branch too, but its call to the host needs a device that is there.
        num_checks = primitives_in(traced.jaxpr).count("guard")
        with mock.patch("jax.pure_callback", return_value=False):
            lowered = traced.lower()
        usual, deterministic = (
            lowered.compile({"xla_gpu_deterministic_ops": on}).as_text() for on in (False, True)
        )
        limits[f"{name}: sorts added"] = _sorts(deterministic) - _sorts(usual), 0
        limits[f"{name}: host waits"] = _waits(usual) + num_checks, most_waits
    return Case({}, {}, limits)
