"""An exported controller under onnxruntime, against its network alone."""

import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxframes as jf
from benchmarks.harness import Case, Side
from benchmarks.tasks import KEY
from jaxframes.base.trees import PyTree

READINGS, JOINTS, STACK, RAMP, DECISIONS = 48, 12, 5, 4, 500


class Legs(jf.Env):
    """Only its shapes matter, since a controller never steps its env."""

    observation_spec, action_spec = jf.Box(shape=(READINGS,)), jf.Box(-1, 1, (JOINTS,))

    def init(self, key: jax.Array) -> tuple[None, jf.TimeStep]:
        return None, jf.TimeStep.start(jnp.zeros(READINGS))

    def step(self, key: jax.Array, state: None, action: PyTree) -> tuple[None, jf.TimeStep]:
        return None, jf.TimeStep.transition(jnp.zeros(READINGS), 0)


def _session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def _network_alone(params: PyTree) -> bytes:
    """Written by hand, in the five nodes that it needs."""
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights = [], []
    for i, layer in enumerate(params["params"].values()):
        weights += [numpy_helper.from_array(np.array(x), f"{name}{i}") for name, x in layer.items()]
        nodes.append(helper.make_node("Gemm", [f"x{i}", f"kernel{i}", f"bias{i}"], [f"y{i}"]))
        nodes.append(helper.make_node("Tanh", [f"y{i}"], [f"x{i + 1}"]))
    inputs = [helper.make_tensor_value_info("x0", TensorProto.FLOAT, (1, STACK * READINGS))]
    outputs = [helper.make_tensor_value_info("y2", TensorProto.FLOAT, (1, JOINTS))]
    graph = helper.make_graph(nodes[:-1], "network", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def robot() -> Case:
    network = nn.Sequential([nn.Dense(128), nn.tanh, nn.Dense(128), nn.tanh, nn.Dense(JOINTS)])
    rng = np.random.default_rng(0)
    # No weight is left at zero or equal to the others, which the export would exploit.
    params = jax.tree.map(
        lambda x: 0.1 * rng.standard_normal(x.shape, np.float32),
        network.init(KEY, jnp.zeros(STACK * READINGS)),
    )
    env = Legs().pipe(
        jf.FrameSkip(RAMP, interpolation="linear"),
        jf.AutoReset(),
        jf.freeze(jf.Normalize(), tuple(rng.uniform(0.5, 2, (2, READINGS)))),
        jf.FrameStack(STACK, concatenate=True),
    )
    controller = jf.Controller(env, lambda _, t, __: network.apply(params, t.observation))
    with tempfile.TemporaryDirectory() as folder:
        jf.to_onnx(controller, path := Path(folder, "robot.onnx"))
        whole, alone = _session(path.read_bytes()), _session(_network_alone(params))

    readings = rng.standard_normal((DECISIONS * RAMP, READINGS), np.float32)
    ticks = [(reading, np.array(t == 0)) for t, reading in enumerate(readings)]
    stream = jf.Chain(*env.transforms[2:])
    stacks = stream.offline(readings[::RAMP], np.arange(DECISIONS) == 0)
    stacks = list(np.repeat(np.asarray(stacks)[:, None], RAMP, axis=0))
    (state,) = (x for x in whole.get_inputs() if x.name.startswith("state"))

    def run_controller() -> np.ndarray:
        carried, name, wanted = np.zeros(state.shape, np.float32), state.name, ["command"]
        wanted.append(f"next_{name}")
        for reading, first in ticks:
            command, carried = whole.run(
                wanted, {"reading": reading, "first": first, name: carried}
            )
        return command  # At the end of a ramp, it is the network's action.

    def run_network() -> np.ndarray:
        wanted = ["y2"]
        for stack in stacks:
            (action,) = alone.run(wanted, {"x0": stack})
        return action[0]

    def close(command: np.ndarray, action: np.ndarray) -> None:
        np.testing.assert_allclose(command, action, atol=1e-5)

    sides = {"ours": Side(run_controller), "network alone": Side(run_network, check=close)}
    return Case(sides, {("ours", "network alone"): 0.5})


CASES = {"robot": robot}
