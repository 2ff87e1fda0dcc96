"""Runs a jitted rollout of a gymnax env, and reports its layers, episodes and speed."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxframes as jf
from jaxframes.base import checks
from jaxframes.base.optional import require
from jaxframes.core.policy import random_policy
from jaxframes.data.trajectory import Field


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jaxframes",
        usage=argparse.SUPPRESS,  # So that an error is one line.
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--env", default="Pendulum-v1", help="a gymnax env's name")
    add("--skip", type=int, default=4, help="env steps for each action")
    add(
        "--interpolation",
        choices=["auto", "none", "linear", "minimum_jerk"],
        default="auto",
        help="auto is linear for continuous actions, and none for discrete ones",
    )
    add("--stack", type=int, default=4, help="frames in each observation")
    add("--num-envs", type=int, default=4096, help="envs in the batch")
    add("--steps", type=int, default=200, help="actions for each env")
    add("--seed", type=int, default=0, help="the random seed")
    add("--picture", type=Path, help="save a picture of a short rollout to this file")
    return parser


def _pipe(args: argparse.Namespace, for_picture: bool = False) -> jf.Env:
    env = jf.from_gymnax(args.env)
    interpolation: Any = None if args.interpolation == "none" else args.interpolation
    if interpolation == "auto":
        leaves = jax.tree.leaves(env.action_spec)
        continuous = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves)
        interpolation = "linear" if continuous else None
    return env.pipe(
        jf.EpisodeStats(),
        jf.FrameSkip(args.skip, interpolation=interpolation, substeps=for_picture),
        jf.AutoReset(stagger=for_picture and env.time_limit is not None),
        jf.FrameStack(args.stack),
    )


def _summary(env: jf.Env, key: jax.Array, num_steps: int) -> dict[str, Any]:
    def policy(key: jax.Array, timestep: jf.TimeStep, seen: jax.Array) -> jf.PolicyOutput:
        # Reads every stack, or XLA would drop that work from the timing.
        total = sum(jnp.sum(x, dtype=jnp.float32) for x in jax.tree.leaves(timestep.observation))
        return jf.PolicyOutput(act(key, timestep, None), policy_state=seen + total)

    act = random_policy(env)
    fields: list[Field] = ["terminated", "truncated", "valid", "info"]
    carry, steps = jf.rollout(env, policy, key, num_steps, policy_state=0.0, record=fields)
    return {
        "episodes": steps.done.sum(),
        "terminated": steps.terminated.sum(),
        "return": jnp.mean(steps.info["episode_return"], where=steps.done),
        "length": jnp.mean(steps.info["episode_length"], where=steps.done),
        "env_steps": steps.info["num_substeps"].sum(dtype=jnp.float32),
        "seen": carry.policy_state,
    }


def _picture(trajectory: jf.Trajectory, path: Path) -> None:
    figure, (top, middle, bottom) = require("matplotlib.pyplot", "matplotlib").subplots(
        3, figsize=(8, 7.5), height_ratios=(3, 1.6, 1.8), layout="constrained"
    )
    # The env with a reset nearest to the middle, so that there are steps to see on both sides.
    times = jnp.arange(len(trajectory.first))[:, None]
    shown = int(
        jnp.where(trajectory.first, abs(times - len(times) // 2), len(times)).min(0).argmin()
    )
    jf.plot.film_strip(trajectory, shown, axes=top)
    jf.plot.actions(trajectory, shown, axes=middle)
    for axes in (top, middle):
        axes.set_title(f"Env {shown}: {axes.get_title()}")
    jf.plot.episodes(trajectory, axes=bottom)
    figure.savefig(path)


def _check_picture(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--picture {path} is no file in a folder that exists. Name one.")
    canvas = require("matplotlib.backend_bases", "matplotlib").FigureCanvasBase
    if path.suffix:
        checks.choice("--picture's type", path.suffix[1:].lower(), canvas.get_supported_filetypes())


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        if args.picture:
            _check_picture(args.picture)
        if not -(2**63) <= args.seed < 2**63:
            raise ValueError(f"--seed {args.seed} does not fit 64 bits. Pass a smaller one.")
        checks.count("--num-envs", args.num_envs, high=checks.MAX_COUNT)
        key, env = jax.random.key(args.seed), _pipe(args).vectorize(args.num_envs)
        checks.fits_memory("--steps", args.steps, jax.eval_shape(env.init, key)[1].info)
        started = time.perf_counter()
        run = jax.jit(lambda key: _summary(env, key, args.steps)).lower(key).compile()
    except (ValueError, ImportError) as error:
        parser.error(str(error))
    compile_seconds, started = time.perf_counter() - started, time.perf_counter()
    result = jax.device_get(run(key))
    seconds = time.perf_counter() - started

    print(env, end="\n\n")
    episodes, terminated = int(result["episodes"]), int(result["terminated"])
    print(f"episodes     {episodes:,} ({terminated:,} terminated, the rest truncated)")
    if episodes:
        print(f"mean return  {result['return']:.2f}, with random actions")
        print(f"mean length  {result['length']:.1f} env steps")
    print(f"compile      {compile_seconds:.2f} s")
    print(
        f"speed        {args.num_envs * args.steps / seconds:,.0f} steps per second "
        f"({result['env_steps'] / seconds:,.0f} env steps) on {jax.devices()[0].device_kind}"
    )
    if args.picture:
        small = _pipe(args, for_picture=True).vectorize(min(args.num_envs, 8))
        _picture(jf.rollout(small, None, key, min(args.steps, 28))[1], args.picture)
        print(f"picture      {args.picture}")


if __name__ == "__main__":
    main()
