"""Keeps the module paths of earlier releases importable, since pickled states name them."""

import importlib
import sys
import types

# Each old module, and those that now hold its names.
MOVED = {
    "adapters.base": ["base.optional", "adapters.foreign"],
    "adapters.export": ["export.shared"],
    "adapters.to_brax": ["export.brax"],
    "adapters.to_gymnax": ["export.gymnax"],
    "checkpoint": ["data.checkpoint"],
    "compact": ["data.compact"],
    "core.attach": ["transforms.attach"],
    "core.batch": ["core.statistics"],
    "core.checks": ["base.checks"],
    "core.containers": ["core.agents"],
    "core.module": ["base.module", "base.static"],
    "core.stream": ["core.statistics"],
    "core.transform": ["core.layer"],
    "core.trees": ["base.trees"],
    "replay": ["data.replay.buffer", "data.replay.store", "data.replay.transitions"],
    "rollout": ["data.rollout"],
    "stacked_leaves": ["data.frames"],
    "trajectory": ["data.trajectory", "data.substeps"],
    "transforms.delay": ["streams.delay"],
    "transforms.filters": ["streams.filters", "streams.noise"],
    "transforms.interpolate": ["streams.interpolate"],
    "transforms.moments": ["streams.moments"],
    "transforms.normalize": ["streams.normalize", "transforms.normalize_reward", "core.freeze"],
    "transforms.pixels": ["streams.pixels"],
    "transforms.ring": ["streams.ring", "streams.window", "streams.stored"],
    "transforms.stack": ["streams.stack"],
    "transforms.stateless": ["streams.stateless"],
}


def install() -> None:
    for old, homes in MOVED.items():
        path = f"jaxframes.{old}"
        module = sys.modules.setdefault(path, types.ModuleType(path))
        for home in homes:
            for name, value in vars(importlib.import_module(f"jaxframes.{home}")).items():
                if not name.startswith("__"):
                    vars(module).setdefault(name, value)
        parent, _, name = path.rpartition(".")
        vars(sys.modules[parent]).setdefault(
            name, module
        )  # `jaxframes.rollout` stays the function.
