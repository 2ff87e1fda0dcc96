"""Several agents with dict observations, as plain Python. It shares no code with the library.

Where a transform draws at random, the loop is told what was drawn, and works out all the rest.
"""

import numpy as np

AGENTS = ("red_0", "blue_0", "red_1")
GROUPS = {"red": (0, 2), "blue": (1,)}


def observe(start, t, moved):
    """For each agent, its position and the time."""
    return [{"x": np.float32([start + i + x, -x]), "t": np.float32(t)} for i, x in enumerate(moved)]


def stack(history, size):
    """For each agent, its last observations, padded with the first."""
    rows = [history[max(len(history) - 1 - lag, 0)] for lag in reversed(range(size))]
    return [{name: np.stack([row[i][name] for row in rows]) for name in "xt"} for i in range(3)]


def grouped(by_agent):
    def join(parts):
        if isinstance(parts[0], dict):
            return {name: np.stack([part[name] for part in parts]) for name in parts[0]}
        return np.stack(parts)

    return {group: join([by_agent[i] for i in members]) for group, members in GROUPS.items()}


class Episode:
    """Sticky actions, then a loop of sub-steps, then a delay for each agent, then a stack."""

    def __init__(self, start, length, delays, depth):
        self.start, self.length, self.delays, self.depth = start, length, delays, depth
        self.t, self.moved, self.last, self.raw, self.delayed = 0, np.zeros(3), None, [], []
        self.observe()

    def observe(self):
        self.raw.append(observe(self.start, self.t, self.moved))
        times = [max(len(self.raw) - 1 - delay, 0) for delay in self.delays]
        self.delayed.append([self.raw[t][i] for i, t in enumerate(times)])
        self.observation = grouped(stack(self.delayed, self.depth))

    def step(self, actions, sticks):
        """Runs up to one sub-step for each row of `actions`. Returns those that ran, as run."""
        ran = []
        for action, stuck in zip(actions, sticks, strict=False):
            self.last = action if self.last is None else np.where(stuck, self.last, action)
            self.t, self.moved = self.t + 1, self.moved + self.last
            ran.append(self.last)
            if self.t == self.length:
                break
        self.observe()
        return np.array(ran)
