"""Compiles cases for an absent TPU v5e or H100, and prints the compiler's estimates."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

ENVIRONMENT = {
    # Without these, libtpu asks a cloud's metadata server about its host as it loads.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_gpu_collect_cost_model_stats=true --xla_gpu_autotune_level=0",
}
if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)  # Before JAX is imported.

import jax  # noqa: E402
from jax.experimental.topologies import get_topology_desc  # noqa: E402

from benchmarks import harness, hlo, main_job, overhead, parts, starts, tasks, unrolled  # noqa: E402
from benchmarks.gpu_settings import settings  # noqa: E402
from benchmarks.report import show  # noqa: E402

H100_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  max_blocks_per_multiprocessor: 32
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}
"""
CHIPS = {"tpu": hlo.TPU_V5E, "gpu": hlo.H100}
CASES = main_job.CASES | parts.CASES | unrolled.ESTIMABLE
CASES |= {"ten-transforms": overhead.ten_transforms, "gpu-settings": settings}
# Traced weights are checked by a call to the host, which compiles only for a device that is there.
CASES |= {name: starts.CASES[name] for name in ("levels", "start-bank")}


def absent_devices(platform: str) -> list[jax.Device]:
    if platform == "tpu":
        return get_topology_desc("v5e:2x2", "tpu").devices
    return get_topology_desc("h100", "cuda", target_config=H100_CONFIG, topology="1x1x4").devices


def estimate(case: harness.Case, chip: hlo.Chip) -> dict[str, Any]:
    sides, times = {}, {}
    for name, side in case.sides.items():
        program = hlo.Program(side.hlo(), chip)
        body, passes = (program.entry, 1) if case.whole else program.main_loop()
        cost = program.cost(body)
        sides[name] = cost._asdict() | {"temporary_MB": side.temporary_bytes / 1e6}
        times[name] = cost.microseconds * passes / side.work  # Unrolled, a pass is several steps.
    return {"sides": sides, "ratios": harness.compared(case, times), "limits": case.limits}


def window_limits(result: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """On a TPU, a scatter or a gather has no estimate, and blows up the array that it touches."""
    ours, other = (result["sides"][result["ratios"][0][name]] for name in ("ours", "other"))
    return {
        "scatters added": (ours["scatters"] - other["scatters"], 0),
        "gathers added": (ours["gathers"] - other["gathers"], 0),
        "temporaries, ours over theirs": (ours["temporary_MB"] / other["temporary_MB"], 1.25),
    }


def ring_limits(case: harness.Case) -> dict[str, tuple[float, float]]:
    """A GPU should write a stack of pictures just as the network wants it."""
    program = hlo.Program(case.sides["ours"].hlo(), hlo.H100)
    num_elements = tasks.rendered().num_envs * 4 * 84 * 84
    return {
        "transposes of the ring": (program.num_rearranged(program.main_loop()[0], num_elements), 0)
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate", description=__doc__)
    parser.add_argument("platform", choices=CHIPS)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"some of {list(CASES)}")
    parser.add_argument("--check", action="store_true", help="fail if a limit is exceeded")
    parser.add_argument("--out", type=Path, default=Path("build/estimates"), help="a folder")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"{sorted(unknown)} are not cases. Choose from {list(CASES)}.")
    harness.absent_devices += absent_devices(args.platform)
    title = f"Estimates by jax {jax.__version__} for {harness.devices()[0].device_kind}"
    print(title)
    folder, results = args.out / args.platform, {}
    folder.mkdir(parents=True, exist_ok=True)
    for name in (x for x in args.cases if args.platform == "gpu" or x != "gpu-settings"):
        case = CASES[name]()
        result = results[name] = estimate(case, CHIPS[args.platform])
        if args.platform == "tpu" and name in main_job.CASES:
            result["limits"] |= window_limits(result)
        if args.platform == "gpu" and name in main_job.UNDER_NETWORKS:
            result["limits"] |= ring_limits(case)
        for side, row in result["sides"].items():
            print(f"{name:22} {side:22}", ", ".join(f"{x:.5g} {what}" for what, x in row.items()))
            (folder / f"{name}.{side.replace('/', '.')}.hlo").write_text(case.sides[side].hlo())
        show(name, result)
        (folder / "results.json").write_text(json.dumps({"setup": title, "cases": results}) + "\n")
    limits = (limit for result in results.values() for limit in result["limits"].values())
    if args.check and any(value > most for value, most in limits):
        sys.exit("A limit is exceeded: see the lines that end in MISSED.")


if __name__ == "__main__":
    main()
