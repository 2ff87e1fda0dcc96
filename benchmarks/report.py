"""Prints and draws results."""

from typing import Any

import matplotlib.pyplot as plt


def _missed(row: dict[str, Any]) -> bool:
    return row["target"] is not None and row["ratio"] < row["target"]


def show(name: str, result: dict[str, Any]) -> None:
    for row in result["ratios"]:
        line = f"{name:22} {row['ours']:>9} / {row['other']:22} {row['ratio']:7.2f}x"
        line += " ({:.2f} to {:.2f})".format(*row["spread"]) if row["spread"] else " estimated"
        if row["compile_seconds"]:
            line += "  wait {:.2f} / {:.2f} s".format(*row["compile_seconds"])
        if row["peak_bytes"]:
            line += "  peak {:.1f} / {:.1f} MB".format(*(n / 1e6 for n in row["peak_bytes"]))
        if row["target"]:
            line += f"  target {row['target']:.3g}: {'MISSED' if _missed(row) else 'met'}"
        print(line, flush=True)
    for what, (value, most) in result["limits"].items():
        print(
            f"{name:22} {what}: {value:.2f}, at most {most}: {'MISSED' if value > most else 'met'}"
        )
    for what, value in result.get("facts", {}).items():
        print(f"{name:22} {what}: {value:.3g}")
    for side, seconds in result.get("profiles", {}).items():
        total = sum(seconds.values())
        print(f"{name:22} {side}: {1e3 * total:.1f} ms in operations")
        for kind in list(seconds)[:6]:
            print(f"{'':22} {seconds[kind] / total:5.0%} {kind}")


def chart(results: dict[str, Any], title: str, path: str) -> None:
    rows = [(name, row) for name, result in results.items() for row in result["ratios"]]
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.22 * len(rows)), layout="constrained")
    for y, (_, row) in enumerate(rows):
        axes.barh(y, row["ratio"] - 1, left=1, color="#d1495b" if _missed(row) else "#00798c")
        axes.plot(row["spread"], [y, y], color="black", linewidth=1)
        axes.plot(
            row["target"] or [], [y] * bool(row["target"]), "|", color="#edae49", ms=12, mew=3
        )
    labels = [f"{name}: {row['ours']} / {row['other'].partition('/')[0]}" for name, row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5), title=title)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.set_xlabel("times faster (yellow: target, red: missed)")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path)
