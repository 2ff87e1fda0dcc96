"""Prints and draws what the learning scripts return."""

import matplotlib.pyplot as plt
import numpy as np


def report(
    title: str, total_steps: int, runs: dict[str, list[tuple[float, np.ndarray]]]
) -> plt.Figure:
    """`runs` has a score and a curve for each seed. The shading is the range over seeds."""
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for label, seeds in runs.items():
        scores, curves = map(np.array, zip(*seeds, strict=True))
        print(f"{label}: {scores.mean():.2f} (seeds: {scores.round(2).tolist()})")
        curves = np.ma.masked_invalid(curves)  # Where no episode ended.
        steps = np.linspace(0, total_steps, curves.shape[1] + 1)[1:]
        axes.plot(steps, curves.mean(0), label=label)
        axes.fill_between(steps, curves.min(0), curves.max(0), alpha=0.2)
    axes.set(xlabel="steps", ylabel="return of training episodes", title=title)
    axes.legend()
    return figure
