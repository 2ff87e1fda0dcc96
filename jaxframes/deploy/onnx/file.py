"""Writes a controller as one ONNX file, after running the two side by side."""

import os
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxframes.base import checks
from jaxframes.base.trees import PyTree, path_name
from jaxframes.core.specs import shapes_of
from jaxframes.deploy.controller import Controller
from jaxframes.deploy.onnx.comparison import Comparison, explained
from jaxframes.deploy.onnx.model import NEXT, onnx_module, to_model
from jaxframes.deploy.onnx.probes import probes


def to_onnx(
    controller: Controller, path: str | os.PathLike[str], *, tolerance: float = 1e-4
) -> None:
    """Writes one tick of `controller` as an ONNX graph, which runs with onnxruntime alone.

    Its inputs are `reading` (or `reading.<entry>` for each entry that a command depends on),
    `first`, `noise` if the policy samples, and tensors named `state...`. Its outputs are `command`
    (or `command.<entry>`), and `next_` plus each state's name. A zero state with `first` true
    starts it. Its metadata holds `period` and `layers`.

    Before the file is written, onnxruntime runs it beside `controller`: on random readings, and on
    readings with the spec's bounds, zeros, huge values, infinities and NaN.

    Args:
        controller: What to export.
        path: The file to write.
        tolerance: The difference that is put down to rounding, relative to each number, or to 1
            if that is larger. A larger one passes only where changes in the last digits move the
            result as far, as when a pixel lies half-way between two bytes.

    Raises:
        ValueError: If the two differ, or if an operation cannot be exported. The message names
            that operation and its layer. No file is written.
    """
    if not isinstance(controller, Controller):
        raise TypeError(
            f"controller is a {type(controller).__name__}. Pass jf.Controller(env, policy)."
        )
    path, tolerance = Path(path), checks.scalar("tolerance", tolerance, 0)
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"path={str(path)!r} is not a file in a folder that exists. Pass one.")
    onnx, reading = onnx_module(), shapes_of(controller.reading_spec)
    shape = controller.noise_shape
    noise = {} if shape is None else {"noise": jax.ShapeDtypeStruct(shape, np.float32)}
    state, _ = jax.eval_shape(controller.init, reading, **noise)

    def tick(inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        old, x = _picked(inputs, "state_", state), _picked(inputs, "reading.", reading)
        new, command = controller.step(old, x, inputs["first"], noise=inputs.get("noise"))
        return _named("command.", command) | _named(NEXT + "state_", new)

    inputs = _named("reading.", reading) | {"first": jax.ShapeDtypeStruct((), bool)}
    inputs |= noise | _named("state_", state)
    # An accelerator rounds products more by default, and NaN is meant to pass.
    with jax.default_matmul_precision("highest"), jax.debug_nans(False), jax.debug_infs(False):
        model = to_model(tick, inputs, always=("reading", "first", "noise"))
        model.producer_name = "jaxframes"
        facts = {"period": str(controller.period), "layers": repr(controller)}
        onnx.helper.set_model_props(model, facts)
        with explained():
            onnx.checker.check_model(model, full_check=True)
        _compare(Comparison(model, tick, inputs, tolerance), controller)
    path.write_bytes(model.SerializeToString())


def _compare(comparison: Comparison, controller: Controller) -> None:
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):  # Layers may warn of the readings made up here.
        for probe in probes(controller.reading_spec, controller.period, rng):
            given = _named("reading.", probe.reading) | {"first": np.array(probe.first)}
            if controller.noise_shape is not None:
                given["noise"] = np.asarray(rng.normal(size=controller.noise_shape), np.float32)
            comparison.check(given, probe)


def _named(prefix: str, tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {prefix + path_name(path) if path else prefix[:-1]: x for path, x in leaves}
    if len(named) < len(leaves):
        raise ValueError(
            f"Two entries would have one name among {list(named)}. Rename the one with a dot in it."
        )
    return named


def _picked(named: dict[str, Any], prefix: str, like: PyTree) -> PyTree:
    return jax.tree.structure(like).unflatten(named[name] for name in _named(prefix, like))
