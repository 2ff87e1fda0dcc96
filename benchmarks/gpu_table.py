"""Measures the rows of the performance page's table for this device, and prints it as Markdown."""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxframes as jf
from benchmarks import harness, main_job, parts, suite_loops, suites
from benchmarks.harness import Case, batch_size, jitted, measure
from benchmarks.tasks import KEY
from jaxframes.internals.cost import work_in
from jaxframes.pipe.start_plan import MIN_WORK_ON_ACCELERATOR

SHRINK = 32
# A job, its case, and what to call each baseline that is shown.
Row = tuple[str, Callable[[], Case], dict[str, str]]


class Generated(jf.Env):
    """Its start is a chain of small kernels, as a level's generator is. One env in 100 ends."""

    observation_spec, action_spec = jf.Box(shape=()), jf.Discrete(2)

    def __init__(self, width: int) -> None:
        self.width = width

    def init(self, key: jax.Array) -> tuple[jax.Array, jf.TimeStep]:
        x = jax.random.uniform(key, (self.width,))
        for _ in range(16):
            x = jnp.sin(x + x.mean())
        return x[0], jf.TimeStep.start(x[0])

    def step(self, key: jax.Array, x: jax.Array, action: Any) -> tuple[jax.Array, jf.TimeStep]:
        return x + 1, jf.TimeStep.transition(x + 1, 1.0, jax.random.bernoulli(key, 0.01))


def around_the_threshold(share: float) -> Case:
    """A batch's starts take this share of the work from which the default is lazy."""
    size, each = batch_size(4096), work_in(jax.make_jaxpr(Generated(1000).init)(KEY)) / 1000
    width = max(round(share * MIN_WORK_ON_ACCELERATOR / harness.shrink**2 / size / each), 1)

    def run(strategy: Any, key: jax.Array) -> jax.Array:
        env = Generated(width).pipe(jf.AutoReset(strategy=strategy)).vectorize(size)
        return jf.rollout(env, None, key, 32, record="observation")[1].observation

    ways = "lazy", "masked"
    sides = {way: jitted(functools.partial(run, way), KEY, probed=False) for way in ways}
    return Case(sides, {ways: None})


def playground(impl: str) -> Case:
    length = 1000 // harness.shrink
    suite = functools.partial(suite_loops.playground, impl=impl, episode_length=length)
    return suites.against_suite(suites.Row(suite, "CartpoleBalance", 256, length))


def rows() -> list[Row]:
    main, cases = "Skip 4, auto-reset and stack 4, on", main_job.CASES | parts.CASES
    expert, ring = {"expert": "hand-written"}, {"ring": "a plain ring of stacks"}
    wrappers = {"own": "its wrapper with `full_reset`", "cached": "its wrapper's cached start"}
    listed: list[Row] = [
        (f"{main} CartPole", cases["cartpole-4"], expert),
        (f"{main} 84x84 pixels", cases["pixels-first"], expert),
        ("Replay buffer of CartPole", cases["replay-cartpole"], ring),
        ("Replay buffer of pixels", cases["replay-pixels"], ring),
    ]
    for share in 0.1, 1, 10:
        job = f"Lazy starts, at {share} times the default's threshold"
        listed += [(job, functools.partial(around_the_threshold, share), {"masked": "masked"})]
    if not importlib.util.find_spec("mujoco_playground"):
        print("Playground is not installed, so its rows are left out.")
        return listed
    for impl in "jax", "warp":
        job = f'`AutoReset()` on Playground\'s CartpoleBalance, `impl="{impl}"`'
        listed += [(job, functools.partial(playground, impl), wrappers)]
    return listed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_table", description=__doc__)
    parser.add_argument("--small", action="store_true", help="only to try it, with small batches")
    harness.shrink = SHRINK if parser.parse_args().small else 1
    table = [f"jax {jax.__version__} on {jax.devices()[0].device_kind}", ""]
    table += ["| job | baseline | speed |", "| --- | --- | --- |"]
    for job, make, baselines in rows():
        print(f"Measuring: {job}", flush=True)
        for row in measure(make(), 7)["ratios"]:
            if baseline := baselines.get(row["other"].partition("/")[0]):
                table.append(f"| {job} | {baseline} | {row['ratio']:.2f} |")
    print("", *table, sep="\n")


if __name__ == "__main__":
    main()
