"""Runs cases beside their peers, and prints how many times faster ours is."""

import argparse
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt

from benchmarks import loops, overhead, peers, storage
from benchmarks.harness import measure
from benchmarks.profile import profile

CASES = loops.CASES | storage.CASES | overhead.CASES | peers.CASES
CORE = ["rendered", "stack-32", "cartpole", "breakout"]


def _missed(row: dict[str, Any]) -> bool:
    return row["target"] is not None and row["ratio"] < row["target"]


def _show(name: str, result: dict[str, Any]) -> None:
    for row in result["ratios"]:
        line = f"{name:22} {row['ours']:>9} / {row['other']:22} {row['ratio']:7.2f}x"
        line += " ({:.2f} to {:.2f})".format(*row["quartiles"])
        if row["compile_seconds"]:
            line += "  compile {:.1f} / {:.1f} s".format(*row["compile_seconds"])
            line += "  peak {:.1f} / {:.1f} MB".format(*(n / 1e6 for n in row["peak_bytes"]))
        if row["target"]:
            line += f"  target {row['target']:.3g}: {'MISSED' if _missed(row) else 'met'}"
        print(line, flush=True)
    for what, (value, most) in result["limits"].items():
        print(
            f"{name:22} {what}: {value:.2f}, at most {most}: {'MISSED' if value > most else 'met'}"
        )
    for side, seconds in result.get("profiles", {}).items():
        total = sum(seconds.values())
        print(f"{name:22} {side}: {1e3 * total:.1f} ms in operations")
        for kind in list(seconds)[:6]:
            print(f"{'':22} {seconds[kind] / total:5.0%} {kind}")


def _chart(results: dict[str, Any], title: str, path: str) -> None:
    rows = [(name, row) for name, result in results.items() for row in result["ratios"]]
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.22 * len(rows)), layout="constrained")
    for y, (_, row) in enumerate(rows):
        axes.barh(y, row["ratio"] - 1, left=1, color="#d1495b" if _missed(row) else "#00798c")
        axes.plot(row["quartiles"], [y, y], color="black", linewidth=1)
        axes.plot(
            row["target"] or [], [y] * bool(row["target"]), "|", color="#edae49", ms=12, mew=3
        )
    labels = [f"{name}: {row['ours']} / {row['other'].partition('/')[0]}" for name, row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5), title=title)
    axes.set_xlabel("times faster (yellow: target, red: missed)")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", default=CORE, help=f"all, or some of {list(CASES)}")
    parser.add_argument("--skip", nargs="+", default=[], help="cases to leave out")
    parser.add_argument("--rounds", type=int, default=7, help="the fewest timed runs of each side")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="for .json and .png"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also time each XLA operation; use one CPU core"
    )
    args = parser.parse_args()
    names = list(CASES) if args.cases == ["all"] else args.cases
    if unknown := {*names, *args.skip} - set(CASES):
        parser.error(f"{sorted(unknown)} are not cases. Choose from {list(CASES)}.")
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    title = f"jax {jax.__version__}, gymnax {version('gymnax')}, {machine}"
    print(title)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in (name for name in names if name not in args.skip):
        case = CASES[name]()
        results[name] = measure(case, args.rounds)
        if args.profile:
            results[name]["profiles"] = {n: profile(s) for n, s in case.sides.items() if s.hlo}
        _show(name, results[name])
        Path(f"{args.out}.json").write_text(json.dumps({"setup": title, "cases": results}) + "\n")
    _chart(results, title, f"{args.out}.png")


if __name__ == "__main__":
    main()
