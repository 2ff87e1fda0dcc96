"""Runs cases beside their peers, and prints how many times faster ours is."""

import argparse
import json
import os
from importlib.metadata import version
from pathlib import Path

import jax

from benchmarks import (
    games,
    host,
    learner,
    loops,
    main_job,
    overhead,
    parts,
    peers,
    recorded,
    replay,
    robot,
    starts,
    storage,
    suite_training,
    suites,
    unrolled,
)
from benchmarks.harness import measure, medians
from benchmarks.profile import profile
from benchmarks.report import chart, show

OWN = main_job, parts, unrolled, learner, loops, storage, replay, overhead, starts, games, recorded
CASES = {
    name: case
    for x in (*OWN, suites, suite_training, peers, host, robot)
    for name, case in x.CASES.items()
}
CASES |= suites.FORCED | suites.HALF_ENDING
GROUPS = {"all": CASES, "suites": suites.CASES}
GROUPS |= {"forced": suites.FORCED, "half-ending": suites.HALF_ENDING}
CORE = ["pixels-conv", *main_job.JOBS]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", default=CORE, help=f"some of {[*GROUPS, *CASES]}")
    parser.add_argument("--skip", nargs="+", default=[], help="cases to leave out")
    parser.add_argument("--rounds", type=int, default=7, help="the fewest timed calls of each side")
    parser.add_argument("--runs", type=int, default=3, help="how often to compile and time a case")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="for .json and .png"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also time each XLA operation; use one CPU core"
    )
    args = parser.parse_args()
    names = [name for given in args.cases for name in GROUPS.get(given, [given])]
    if unknown := {*names, *args.skip} - set(CASES):
        parser.error(f"{sorted(unknown)} are not cases. Choose from {list(CASES)}.")
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    title = f"jax {jax.__version__}, gymnax {version('gymnax')}, {machine}"
    print(title)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in (name for name in names if name not in args.skip):
        runs = [measure(case := CASES[name](), args.rounds) for _ in range(args.runs)]
        results[name] = medians(runs) | {"runs": runs}
        if args.profile:
            results[name]["profiles"] = {n: profile(s) for n, s in case.sides.items() if s.hlo}
        show(name, results[name])
        Path(f"{args.out}.json").write_text(json.dumps({"setup": title, "cases": results}) + "\n")
    chart(results, title, f"{args.out}.png")


if __name__ == "__main__":
    main()
