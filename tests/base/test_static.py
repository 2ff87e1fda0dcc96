"""A program is never reused for a value that has changed."""

import dataclasses
import functools
import pickle
import types

import jax
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock


@dataclasses.dataclass
class Config:
    reward: float


class Plain:
    def __init__(self, reward):
        self.reward = reward

    def pay(self):
        return self.reward


class Slotted:
    __slots__ = ("reward",)

    def __init__(self, reward):
        self.reward = reward


@dataclasses.dataclass(frozen=True)
class Outer:
    inner: Plain


class Paying(Clock):
    def __init__(self, holder, read):
        super().__init__()
        self.holder, self.read = holder, read

    def step(self, key, t, action):
        t, timestep = super().step(key, t, action)
        return t, timestep._replace(reward=timestep.reward * self.read(self.holder))


def reward_of(holder):
    return holder.reward


def paid(holder, read=reward_of):
    env = Paying(holder, read).pipe(jf.AutoReset())
    return float(env.step(KEY, env.init(KEY)[0], 0.0)[1].reward)


@pytest.mark.parametrize("kind", [Config, Plain, Slotted, types.SimpleNamespace])
@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda x: x, reward_of),
        (Outer, lambda outer: outer.inner.reward),
        (lambda x: {"all": [x]}, lambda tree: tree["all"][0].reward),
        (lambda x: functools.partial(reward_of, x), lambda fn: fn()),
    ],
)
def test_a_changed_object_gives_a_new_program(kind, wrap, read):
    holder, rewards = kind(reward=0), []
    for holder.reward in (1, 2, 3):
        rewards.append(paid(wrap(holder), read))
    assert rewards == [1, 2, 3]


def test_a_bound_method_and_an_array_changed_in_place():
    holder, rewards, call = Plain(np.zeros((), np.float32)), [], lambda pay: pay()
    for holder.reward[...] in (1, 2):
        rewards.append(paid(holder.pay, call))
    assert rewards == [1, 2]


def test_equal_records_share_a_program_and_a_circle_ends():
    one, other = (jax.tree.structure(Paying(Config(1), reward_of)) for _ in range(2))
    assert one == other
    holder = Plain(4)
    holder.itself = holder
    assert paid(holder) == 4


def test_a_used_pipe_can_be_pickled():
    env = jf.Chain(jf.Scale(2), jf.FrameStack(2))
    env.offline([1.0], [1])
    assert pickle.loads(pickle.dumps(env)).offline([1.0], [1]).tolist() == [[2, 2]]
