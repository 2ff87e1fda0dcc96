"""Keeps the module paths of earlier releases importable, since pickled states name them."""

import functools
import importlib
import sys
import types

# Each old package, whose modules moved under their own names, as `old: (new, modules)`.
PACKAGES = {
    "": ("data", "checkpoint compact rollout stacked_leaves trajectory"),
    "core": ("pipe", "batch containers freeze host layer masked pipe sim_only"),
    "data.replay": ("replay", "buffer columns devices priorities samplers sequences store undo"),
    "export": ("deploy", "controller decisions packing playback rings roles"),
    "export.onnx": ("deploy.onnx", "file graph indexing lowering model operations rewrites"),
    "transforms": ("streams", "delay filters interpolate moments normalize pixels ring stack"),
}
# Other modules that now hold some names of an old one.
MOVED = {
    "adapters.base": "base.optional adapters.foreign",
    "adapters.export": "export.exportable transforms.auto_reset pipe.order",
    "adapters.to_brax": "export.brax",
    "adapters.to_gymnax": "export.gymnax",
    "adapters.vector_driver": "adapters.gymnasium_modes",
    "core.agents": "pipe.per_agent",
    "core.attach": "pipe.on_observation pipe.order pipe.layer transforms.on_transitions",
    "core.batch": "core.statistics",
    "core.checks": "base.checks",
    "core.containers": "pipe.per_agent",
    "core.layer": "pipe.per_agent",
    "core.module": "base.module base.static",
    "core.pipe": "pipe.state",
    "core.stream": "core.statistics",
    "core.transform": "pipe.layer",
    "core.trees": "base.trees",
    "data.frames": "data.stacked_leaves",
    "data.replay": "",
    "data.replay.frames": "replay.observations",
    "data.replay.raw": "replay.raw_values",
    "data.replay.transitions": "replay.transitions",
    "data.rollout": "core.policy",
    "data.settings": "data.checkpoint_header",
    "data.snippets": "core.stream data.dataset",
    "data.substeps": "data.flatten_substeps",
    "data.untouched": "",
    "export.onnx": "",
    "export.onnx.operations": "deploy.onnx.casts deploy.onnx.reductions",
    "export.shared": "export.exportable transforms.auto_reset pipe.order",
    "replay": "replay.buffer replay.store replay.transitions",
    "rollout": "core.policy",
    "streams.stored": "streams.time_axis",
    "trajectory": "data.flatten_substeps",
    "transforms.attach": "transforms.on_transitions",
    "transforms.filters": "streams.noise",
    "transforms.normalize": "transforms.normalize_reward pipe.freeze",
    "transforms.passes": "transforms.substep_scan",
    "transforms.ring": "streams.window streams.time_axis",
    "transforms.stateless": "streams.stateless",
    "transforms.substeps": "core.timestep",
    "transforms.unroll": "base.unroll",
}
RENAMED = {"Redone": "RawValues", "cast": "Graph.cast", "transposed": "Graph.transposed"}


def install() -> None:
    homes = {f"jaxframes.{old}": new.split() for old, new in MOVED.items()}
    for old, (new, names) in PACKAGES.items():
        for name in names.split():
            path = ".".join(filter(None, ("jaxframes", old, name)))
            homes[path] = [f"{new}.{name}", *homes.get(path, ())]
    for path in sorted(homes):
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module)["__getattr__"] = functools.partial(_find, path, homes[path])
        parent, _, name = path.rpartition(".")
        vars(sys.modules[parent]).setdefault(name, module)  # `jaxframes.rollout` stays a function.


def _find(path: str, homes: list[str], name: str) -> object:
    for home in () if name.startswith("__") else homes:
        names = vars(importlib.import_module(f"jaxframes.{home}"))
        current, *within = RENAMED.get(name, name).split(".")
        if current in names:
            return functools.reduce(getattr, within, names[current])
    raise AttributeError(f"module {path!r} has no attribute {name!r}")
