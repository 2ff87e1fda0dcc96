"""Draws what the learning scripts return."""

import matplotlib.pyplot as plt
import numpy as np


def draw(title: str, runs: dict[str, tuple[np.ndarray, np.ndarray]]) -> plt.Figure:
    """Each run has the steps taken, and one curve or one for each seed, whose range is shaded."""
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for label, (steps, curves) in runs.items():
        curves = np.ma.atleast_2d(curves)
        last_tenth = curves[:, -max(1, len(steps) // 10) :]
        print(f"{label}: {last_tenth.mean():.2f} over the last tenth of training")
        axes.plot(steps, curves.mean(0), label=label)
        axes.fill_between(steps, curves.min(0), curves.max(0), alpha=0.2)
    axes.set(xlabel="steps", ylabel="return of training episodes", title=title)
    axes.legend()
    return figure
