"""Balances a cart-pole in plain MuJoCo from an exported controller, and prints each return.

Usage: python drive.py robot.onnx cartpole.mjb NUM_EPISODES
"""

import sys

import mujoco
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
model, rng = mujoco.MjModel.from_binary_path(sys.argv[2]), np.random.default_rng(0)
inputs = [x for x in session.get_inputs() if x.name.startswith("state")]
state = {x.name: np.zeros(x.shape, x.name.removeprefix("state_")) for x in inputs}


def tick(encoders: np.ndarray, first: bool) -> np.ndarray:
    """All that the robot knows of the policy, its history, its scaling and its ramp."""
    given = {"reading.encoders": encoders, "first": np.array(first), **state}
    command, *following = session.run(["command", *(f"next_{name}" for name in state)], given)
    state.update(zip(state, following, strict=True))
    return command


def reward(data: mujoco.MjData) -> float:
    """The task's own, as the DeepMind Control Suite defines it."""
    upright, centred = (data.xmat[2, 8] + 1) / 2, (1 + 0.1 ** (data.qpos[0] / 2) ** 2) / 2
    gentle, slow = 1 - data.ctrl[0] ** 2 / 5, (1 + 0.1 ** (data.qvel[1] / 5) ** 2) / 2
    return upright * centred * gentle * slow


for _ in range(int(sys.argv[3])):
    data, total = mujoco.MjData(model), 0.0
    data.qpos, data.qvel = rng.uniform(-1, 1, 2) * [0.1, 0.034], rng.normal(0, 0.01, 2)
    mujoco.mj_forward(model, data)
    for t in range(1000):
        data.ctrl = tick(np.float32([data.qpos[0], data.xmat[2, 8], data.xmat[2, 2]]), t == 0)
        mujoco.mj_step(model, data)
        total += reward(data)
    print(total)
assert "jax" not in sys.modules
