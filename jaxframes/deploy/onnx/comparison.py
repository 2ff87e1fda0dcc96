"""Runs a model beside the JAX function that it was made from."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxframes.base.optional import require
from jaxframes.deploy.onnx.model import NEXT, to_model
from jaxframes.deploy.onnx.probes import DECISIONS, ORDINARY, Probe
from jaxframes.deploy.onnx.shaken import Shaken

Named = dict[str, Any]
SHAKES, SPREADS = 48, 3  # A difference counts as rounding within a few spreads of so many runs.
STAND_INS = np.nan, 0, np.inf, -np.inf  # What a sum may give, in some order.
GROSS = 30  # Tolerances. Rounding that often moves an ordinary command so far is no excuse.


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Around calls of onnx and onnxruntime, whose errors have no common class."""
    try:
        yield
    except Exception as error:
        raise ValueError(
            "onnxruntime cannot run the graph, so no file was written. Write the operation that it "
            "names in another way or in float32, or install a newer onnxruntime. A node's name "
            f"begins with its layer. It says: {error}"
        ) from error


def runner(model: Any, optimized: bool = True) -> Callable[[Named], Named]:
    runtime = require("onnxruntime", "onnx onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # What goes wrong is raised as well.
    if not optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with explained():
        content = model.SerializeToString()
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    taken, given = ([x.name for x in xs] for xs in (model.graph.input, model.graph.output))

    def run(inputs: Named) -> Named:
        with explained():
            results = session.run(given, {name: inputs[name] for name in taken})
        return dict(zip(given, results, strict=True))

    return run


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """It is 0 from NaN to NaN, and infinite from NaN to a number."""
    with np.errstate(all="ignore"):
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        gap = abs(a.astype(float) - b.astype(float))
    gap = np.where(np.isnan(gap), np.inf, gap if a.dtype.kind == "f" else np.maximum(gap, 1))
    return np.where(is_same, 0, gap)


def _size(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), np.maximum(abs(x.astype(float)), 1), 1)


class Comparison:
    """Both go on from JAX's state, so that rounding does not add up over a run."""

    def __init__(
        self, model: Any, tick: Callable[[Named], Named], like: Named, tolerance: float
    ) -> None:
        self.run, self.tick, self.like, self.tolerance = runner(model), tick, like, tolerance
        self.compiled, self.gross = jax.jit(tick), 0
        self.state = {name: np.zeros(x.shape, x.dtype) for name, x in like.items()}

    @functools.cached_property
    def run_shaken(self) -> Callable[[Named], Named]:
        return runner(to_model(self.tick, self.like, graph=Shaken(self.tolerance)), optimized=False)

    def check(self, given: Named, probe: Probe) -> None:
        """Takes one tick, and raises if the two differ by more than rounding can explain."""
        inputs = self.state | given
        expected = jax.device_get(self.compiled(inputs))
        for name, actual in self.run(inputs).items():
            ours, gap = expected[name], _distance(expected[name], actual)
            allowed = self.tolerance * _size(ours) * (ours.dtype.kind == "f")
            if (gap <= allowed).all():
                continue
            is_gross = gap.max() > GROSS * self.tolerance * _size(ours).max()
            self.gross += is_gross and probe.kind == ORDINARY and not name.startswith(NEXT)
            for spread in self._spreads(inputs, name, probe):
                if not (is_wrong := gap > allowed + SPREADS * spread).any():
                    break
            if is_wrong.any() or self.gross > DECISIONS // 4:
                at = np.lexsort((gap.ravel(), is_wrong.ravel()))[-1]
                raise ValueError(self._message(name, actual.flat[at], ours.flat[at], probe))
        self.state |= {x.removeprefix(NEXT): y for x, y in expected.items() if x.startswith(NEXT)}

    def _spreads(self, inputs: Named, name: str, probe: Probe) -> Iterator[np.ndarray]:
        """How far each element of that result has moved, after each further shaken run."""

        def run(stand_in: float, flushes: bool, overflows: bool) -> np.ndarray:
            switches = {"flushes": np.array(flushes), "overflows": np.array(overflows)}
            switches["stand_in"] = np.array(stand_in, np.float32)
            return self.run_shaken(inputs | switches)[name]

        first, spread = run(1, False, False), np.zeros(())
        for i, stand_in in zip(range(SHAKES), itertools.cycle(STAND_INS)):
            shaken = run(stand_in, i % 2 == 0, probe.may_overflow and i < len(STAND_INS))
            yield (spread := np.maximum(spread, _distance(first, shaken)))

    def _message(self, name: str, actual: Any, expected: Any, probe: Probe) -> str:
        guard = "" if probe.kind == ORDINARY else "Put LastFinite and Clip first in the pipe. "
        return (
            f"The ONNX graph's {name} differs from the controller's on {probe.kind}: it holds "
            f"{actual} for {expected}. So no file was written. {guard}If that is rounding, as in "
            f"16-bit floats, raise tolerance={self.tolerance}."
        )
