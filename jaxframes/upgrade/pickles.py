"""Loads the pickles of version 0.1.0, whose classes have since moved or changed."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from jaxframes.adapters.held_keys import HeldKeys
from jaxframes.base.module import Module, assembled
from jaxframes.data.compact import CompactObservations
from jaxframes.pipe.batch import Batch
from jaxframes.pipe.host import HostBatch, HostEnv
from jaxframes.pipe.pipe import Pipe
from jaxframes.pipe.state import PipeState
from jaxframes.replay.buffer import Replay
from jaxframes.replay.columns import Columns
from jaxframes.replay.intake import Intake
from jaxframes.replay.raw_values import RawValues
from jaxframes.replay.sequences import Sequences
from jaxframes.replay.store import ReplayState
from jaxframes.replay.transitions import Transitions
from jaxframes.streams.ring import Ring
from jaxframes.streams.statistics import Statistics
from jaxframes.transforms.auto_reset import AutoResetState
from jaxframes.transforms.opponent import OpponentState
from jaxframes.transforms.trial import Trial
from jaxframes.upgrade.replay import replay_state, transitions
from jaxframes.upgrade.rings import ring_or_queue
from jaxframes.upgrade.sums import pipe_state, statistics

# A name is looked up wherever it now lives. These have a new name or a namesake, or load late.
RENAMED = {
    "PipeVectorEnv": "export.vector_env.PipeVectorEnv",
    "Redone": "replay.raw_values.RawValues",
    "ReplayStateWithOptions": "replay.store.ReplayState",
    "StaggeredState": "transforms.auto_reset.AutoResetState",
    "TransitionsWithFuture": "replay.transitions.Transitions",
    "TransitionsWithOptions": "replay.transitions.Transitions",
    "data.replay.store.View": "replay.store.View",
    "export.onnx.graph.View": "deploy.onnx.graph.View",
    "export.onnx.indexing.Rows": "deploy.onnx.indexing.Rows",
    "export.playback.Recording": "deploy.playback.Commands",
}
# What each record now is, given the fields that it was pickled with.
RECORDS: dict[type, Callable[..., Any]] = {
    AutoResetState: lambda *fields: AutoResetState._make((*fields, None)[:3]),
    PipeState: pipe_state,
    Statistics: statistics,
    ReplayState: replay_state,
    Transitions: transitions,
    OpponentState: lambda *fields: OpponentState._make((*fields, None, None)[:6]),
    Ring: ring_or_queue,
}
NO_RAW_VALUES: dict[str, Any] = {"depth": 0, "reach": 0, "stream": None, "rewards": None}
NO_RAW_VALUES |= {"stale": (), "num_normalizers": 0, "places": ()}
# The attributes that a pickle of each class may lack, with the values that it then ran on.
GAINED: dict[str, dict[str, Any]] = {
    "Adapter": {"_held_keys": HeldKeys()},
    "AutoReset": {"stagger": False, "final_mask": False, "_limit": None},
    "Batch": {"user_axes": ()},
    "ByMoments": {"_is_clip_stated": False},
    "Delay": {"resample": "episode", "capacity": None},
    "Discrete": {"chunk_axes": ()},
    "EpisodeStats": {"sum_info": (), "prefix": "episode"},
    "EpisodeLog": {"ending": None},
    "FrameStack": {"keep_raw": False},
    "GymnaxEnv": {"terminated": None},
    "GymnaxExport": {"_keeps_final": True, "_logs": False},
    "JaxMarlEnv": {"terminated": None},
    "Levels": {"seeds": None, "states": None, "observe": None},
    "NavixEnv": {"_has_categories": False},
    "Noise": {"resample": "step", "_num_parts": None},
    "NoopReset": {"max_pool": 1, "pool_entries": None},
    "Opponent": {"policy_state": None},
    "PhysicsEnv": {"action_repeat": 1},
    "RawValues": NO_RAW_VALUES,
    "Replay": {
        "priority_exponent": None,
        "allow_stale": True,
        "_shaping": (),
        "_columns": Columns(),
        "_redone": assembled(RawValues, NO_RAW_VALUES),
        "_sharding": None,
        "_resets_in_next_step": False,
    },
    "StackedLeaf": {"undo": None},
    "SubstepLoop": {"pool_entries": None},
    "Trajectory": {"partial": (), "raw_observation": None},
    "VectorDriver": {"_game_starts": None, "_masks_are_entries": False, "_not_of_starts": set()},
}


def unpickle(data: bytes) -> Any:
    """Loads a pickle that was written with jaxframes 0.1.0: a state, a buffer, a pipe or a rollout.

    Like `pickle.loads`, it runs whatever code the pickle names, so load only files that you trust.

    Args:
        data: The pickle's bytes.

    Returns:
        The value, made of this version's classes.

    Raises:
        pickle.UnpicklingError: If it names something of jaxframes that has no successor.

    >>> import pickle
    >>> from jaxframes.upgrade import unpickle
    >>> unpickle(pickle.dumps(jf.FrameStack(4)))
    FrameStack(4)
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"data={data!r:.80} is not bytes. Pass pathlib.Path(path).read_bytes().")
    loader = _Loader(io.BytesIO(data))
    value = loader.load()
    for item in loader.memo.copy().values():  # Each object that was built, however deep it lies.
        _complete(item)
    return value


class _Loader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "jaxframes":
            return super().find_class(module, name)
        found = super().find_class(*_home(module.removeprefix("jaxframes."), name))
        if isinstance(found, type) and found in RECORDS:
            # Pickle builds a record by calling its class's `__new__` with the saved fields.
            return type(name, (), {"__new__": lambda _, *old: RECORDS[found](*old)})
        return found


def _home(module: str, name: str) -> tuple[str, str]:
    if renamed := RENAMED.get(f"{module}.{name}", RENAMED.get(name)):
        module, _, name = renamed.rpartition(".")
        return f"jaxframes.{module}", name
    outermost = name.partition(".")[0]
    homes = [
        path
        for path, loaded in list(sys.modules.items())
        if path.startswith("jaxframes.")
        and getattr(vars(loaded).get(outermost), "__module__", None) == path
    ]
    if f"jaxframes.{module}" in homes:
        return f"jaxframes.{module}", name
    if len(homes) != 1:
        raise pickle.UnpicklingError(
            f"data holds jaxframes.{module}.{name}, which has no successor. Load it with the "
            "version that wrote it, and save the arrays with to_checkpoint."
        )
    return homes[0], name


def _complete(item: object) -> None:
    changes = {
        name: value
        for base in type(item).__mro__
        if base.__module__.startswith("jaxframes.")
        for name, value in GAINED.get(base.__name__, {}).items()
        if name not in vars(item)
    }
    if isinstance(item, CompactObservations) and "order" not in vars(item):
        changes["order"] = CompactObservations(item.leaves, item.frames, item.age, item.time).order
    if isinstance(item, Trial) and "strategy" not in vars(item):
        changes |= Trial(int(item.n)).__getstate__()
    if isinstance(item, Replay) and "_intake" not in vars(item):
        old = vars(item) | changes
        mode = "next_step" if old["_resets_in_next_step"] else "same_step"
        kept = {name: old[f"_{name}"] for name in ("leaves", "batch", "observation", "action")}
        parts = {"columns": old["_columns"], "raw": old["_redone"], **kept, "reset_mode": mode}
        changes["_intake"] = assembled(Intake, parts)
    if isinstance(item, Pipe) and isinstance(item.env, HostEnv):
        batch = item.batch
        if type(batch) is Batch:
            changes["_batch"] = HostBatch(batch.size, [], None)
    if isinstance(item, Sequences):  # What it has gained must not come last among its leaves.
        fields = {x: getattr(item, x, None) for x in item.leaf_fields if x != "info"}
        vars(item).update(vars(Sequences(**fields)))
    elif changes:
        vars(item).update(vars(item._replace(**changes)) if isinstance(item, Module) else changes)
