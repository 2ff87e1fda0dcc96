"""The transforms as plain Python for one env. It shares no code with the library."""

import numpy as np


class Walk:
    """x adds up the actions. It terminates at `limit`, and is truncated after `length` steps."""

    def __init__(self, start, length, limit, shape, dtype):
        self.start, self.length, self.limit = start, length, limit
        self.pattern, self.dtype = np.arange(int(np.prod(shape))).reshape(shape), dtype

    def observe(self):
        return ((self.start + 7 * self.t + self.x + self.pattern) % 101).astype(self.dtype)

    def reset(self, x=0):
        self.t, self.x = 0, x
        return self.observe()

    def step(self, action):
        self.t, self.x = self.t + 1, self.x + round(action)
        return self.observe(), self.t + round(action), self.x >= self.limit, self.t >= self.length


class Wrapper:
    def __init__(self, env, **options):
        self.env = env
        vars(self).update(options)

    def reset(self, x=0):
        """`x` is where the walk is to start."""
        self.seen = []
        return self.start(self.env.reset(x))

    @property
    def walk(self):
        return getattr(self.env, "walk", self.env)

    def start(self, observation):
        return observation


class OnObservations(Wrapper):
    def start(self, observation):
        self.seen.append(observation)
        return self.output()

    def step(self, action):
        observation, *rest = self.env.step(action)
        return self.start(observation), *rest

    def ago(self, lag):
        if lag < len(self.seen):
            return self.seen[-1 - lag]
        if self.padding == "repeat":
            return self.seen[0]
        return np.full_like(self.seen[0], 0 if self.padding == "zeros" else self.padding)


class FrameStack(OnObservations):
    def output(self):
        frames = [self.ago(i * self.stride) for i in range(self.num_frames)]
        join = np.concatenate if self.concatenate else np.stack
        return join(frames if self.newest_first else frames[::-1], self.axis)


class Delay(OnObservations):
    def output(self):
        return self.ago(self.num_steps)


class Hold(OnObservations):
    def output(self):
        return self.ago((len(self.seen) - 1) % self.num_steps)


class Clip(OnObservations):
    def output(self):
        return np.clip(self.seen[-1], self.low, self.high)


class LastFinite(OnObservations):
    def output(self):
        last = np.full_like(self.seen[0], self.initial)
        for frame in self.seen:
            last = np.where(np.isfinite(frame), frame, last)
        return last


class Dropouts(OnObservations):
    def output(self):
        x = self.seen[-1]
        return (
            np.choose(x.astype(int) % 4, [x, x, np.nan, np.inf]).astype(x.dtype)
            if x.dtype.kind == "f"
            else x
        )


class BlendChunks(Wrapper):
    """Each action stands for the chunk `action + 12 * arange(n)`."""

    def step(self, action):
        self.seen.append(action + 12 * np.arange(self.n))
        said = [chunk[age] for age, chunk in enumerate(self.seen[::-1][: self.n])][::-1]
        weights = np.exp(-self.decay * np.arange(len(said)))
        # Rounded with an offset, so that no mean lies half-way between two whole moves.
        return self.env.step(np.floor(np.average(said, weights=weights) + 0.37))


class ActionDelay(Wrapper):
    def step(self, action):
        self.seen.append(action)
        due = len(self.seen) > self.num_steps
        return self.env.step(self.seen[-1 - self.num_steps] if due else 0)


class RewardDelay(Wrapper):
    def step(self, action):
        observation, reward, *flags = self.env.step(action)
        self.seen.append(reward)
        due = self.seen.pop(0) if len(self.seen) > self.num_steps else 0
        return observation, due + sum(self.seen) * any(flags), *flags


class Perturb(Wrapper):
    def step(self, action):
        self.seen.append(action)
        self.walk.x += 5 * (len(self.seen) % self.num_steps == 0)
        return self.env.step(action)


class TimeLimit(Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated = self.env.step(action)
        self.seen.append(action)
        return observation, reward, terminated, truncated or len(self.seen) >= self.num_steps


class FrameSkip(Wrapper):
    def step(self, action):
        previous = self.seen[-1] if self.seen and self.interpolation else action
        self.seen.append(action)
        frames, total = [], 0
        for i in range(self.num_steps):
            ramped = previous + (i + 1) / self.num_steps * (action - previous)
            frame, reward, terminated, truncated = self.env.step(ramped)
            frames.append(frame)
            total += self.discount**i * reward
            if terminated or truncated:
                break
        return np.max(frames[-self.max_pool :], axis=0), total, terminated, truncated


class StartFrom(Wrapper):
    def reset(self, x=0):
        return self.env.reset(x + self.num_steps)

    def step(self, action):
        return self.env.step(action)


class Levels(Wrapper):
    """Moves on by one row, or by two after a termination."""

    upcoming = 0

    def reset(self, x=0):
        self.level = self.upcoming
        self.walk.limit = self.limits[self.level]
        return self.env.reset(x)

    def step(self, action):
        outcome = self.env.step(action)
        self.upcoming = (self.level + 1 + outcome[2]) % len(self.limits)
        return outcome


class Trial(Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated = self.env.step(action)
        self.seen += [None] * bool(terminated or truncated)
        if (terminated or truncated) and len(self.seen) < self.num_steps:
            return self.env.reset(), reward, False, False
        return observation, reward, terminated, truncated


class Seniority(Wrapper):
    """Adds to each reward the steps that all earlier episodes took."""

    total = 0

    def start(self, observation):
        self.bonus = self.total
        return observation

    def step(self, action):
        observation, reward, *flags = self.env.step(action)
        self.total += 1
        return observation, reward + self.bonus, *flags


def run(env, actions, mode):
    """A row for each action. `mode` is that of the auto-reset, or None to hold at the end."""
    observation, first, ended, rows = env.reset(), True, False, []
    for action in actions:
        row = {"observation": observation, "first": first, "valid": not ended}
        if not ended:
            final, reward, terminated, truncated = env.step(action)
            observation, ended, first = final, bool(terminated or truncated), False
            if ended and mode == "same_step":
                observation, first, ended = env.reset(), True, False
        elif mode == "next_step":
            observation = final = env.reset()
            reward, terminated, truncated, first, ended = 0, False, False, True, False
        else:
            reward = 0
        flags = {"terminated": terminated, "truncated": truncated}
        rows.append(row | flags | {"next_observation": final, "reward": reward})
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
