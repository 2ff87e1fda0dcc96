"""Writes a controller as one ONNX file, after running the two side by side."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.base import checks
from jaxframes.base.optional import require
from jaxframes.base.trees import PyTree, path_name
from jaxframes.core.specs import Spec, shapes_of
from jaxframes.deploy.controller import Controller
from jaxframes.deploy.onnx.model import NEXT, onnx_module, to_model

MAX_TICKS = 4096  # Of the run that compares them.


def to_onnx(
    controller: Controller, path: str | os.PathLike[str], *, tolerance: float = 1e-4
) -> None:
    """Writes one tick of `controller` as an ONNX graph, which runs with onnxruntime alone.

    Its inputs are `reading` (or `reading.<entry>` for each entry that a command depends on),
    `first`, and tensors named `state...`. Its outputs are `command` (or `command.<entry>`), and
    `next_` plus each state's name. A zero state with `first` true starts it. Its metadata holds
    `period` and `layers`.

    Args:
        controller: What to export.
        path: The file to write.
        tolerance: Before the file is written, it is run beside `controller` on random readings.
            This is the largest difference that is put down to rounding, relative to the size of
            each result, or to 1 if that is larger.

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
    onnx, runtime = onnx_module(), require("onnxruntime", "onnx onnxruntime")
    reading = shapes_of(controller.reading_spec)
    state, _ = jax.eval_shape(controller.init, reading)

    def tick(inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        new, command = controller.step(
            _picked(inputs, "state_", state), _picked(inputs, "reading.", reading), inputs["first"]
        )
        return _named("command.", command) | _named(NEXT + "state_", new)

    inputs = _named("reading.", reading) | {"first": jax.ShapeDtypeStruct((), bool)}
    inputs |= _named("state_", state)
    model = to_model(tick, inputs, always=("reading", "first"))
    model.producer_name = "jaxframes"
    onnx.helper.set_model_props(
        model, {"period": str(controller.period), "layers": repr(controller)}
    )
    onnx.checker.check_model(model, full_check=True)
    content = model.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    _compare(session, jax.jit(tick), controller, inputs, tolerance)
    path.write_bytes(content)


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


def _random(spec: Spec, rng: np.random.Generator) -> np.ndarray:
    low, high = np.asarray(spec.low, float), np.asarray(spec.high, float)
    # Some envs give the largest float as a bound, where any arithmetic overflows.
    centre, reach = np.clip(0, low, high), np.where(high - low < 1e5, np.inf, 3)
    low, high = np.maximum(low, centre - reach), np.minimum(high, centre + reach)
    if jnp.issubdtype(spec.dtype, jnp.floating):
        return np.asarray(rng.uniform(low, high), spec.dtype)
    return np.asarray(np.floor(rng.uniform(low, high + 1)), spec.dtype)


def _compare(
    session: Any, tick: Any, controller: Controller, like: dict[str, Any], tolerance: float
) -> None:
    """Both go on from the controller's state, so that rounding does not add up over the run."""
    rng, period = np.random.default_rng(0), controller.period
    inputs = {name: np.zeros(x.shape, x.dtype) for name, x in like.items()}
    taken, given = ([x.name for x in xs] for xs in (session.get_inputs(), session.get_outputs()))
    # Restarts at the end of a decision, straight after a start, and within a decision.
    starts = 0, 2 * period, 2 * period + 1, 4 * period + 2
    for t in range(max(min(64 * period, MAX_TICKS), 6 * period)):
        reading = jax.tree.map(lambda spec: _random(spec, rng), controller.reading_spec)
        inputs |= _named("reading.", reading) | {"first": np.array(t in starts)}
        with jax.default_matmul_precision("highest"):  # An accelerator rounds more by default.
            expected = jax.device_get(tick(inputs))
        for name, actual in zip(
            given, session.run(given, {x: inputs[x] for x in taken}), strict=True
        ):
            ours, theirs = expected[name].astype(float), actual.astype(float)
            allowed = tolerance * np.abs(ours).max(initial=1, where=np.isfinite(ours))
            if actual.dtype.kind != "f":  # A resized pixel may round the other way.
                allowed = actual.dtype == np.uint8 and name.startswith(NEXT)
            if not np.allclose(theirs, ours, 0, allowed, equal_nan=True):
                raise ValueError(
                    f"The ONNX graph's {name} differs from the controller's by "
                    f"{np.abs(ours - theirs).max():.3g} at tick {t}, so no file was written. If "
                    f"that is rounding, as in 16-bit floats, raise tolerance={tolerance}."
                )
        inputs |= {x.removeprefix(NEXT): y for x, y in expected.items() if x.startswith(NEXT)}
