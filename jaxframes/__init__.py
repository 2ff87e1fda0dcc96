"""Environment transforms for reinforcement learning in JAX, right at every episode boundary."""

from jaxframes import _moved, plot, testing
from jaxframes.adapters.base import Adapter
from jaxframes.adapters.brax import from_brax, from_playground
from jaxframes.adapters.grids import from_navix, from_xminigrid
from jaxframes.adapters.gymnasium import from_gymnasium
from jaxframes.adapters.gymnax import from_gymnax
from jaxframes.adapters.jaxmarl import from_jaxmarl
from jaxframes.adapters.jumanji import from_jumanji
from jaxframes.core.containers import Chain, OnEntry
from jaxframes.core.env import Env
from jaxframes.core.freeze import freeze, get_statistics
from jaxframes.core.masked import reset_where, step_where
from jaxframes.core.pipe import Pipe, PipeState
from jaxframes.core.sim_only import SimOnly
from jaxframes.core.specs import Box, Discrete
from jaxframes.core.statistics import Pooled
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import StepTransform, Transform
from jaxframes.data.advantages import advantages
from jaxframes.data.checkpoint import from_checkpoint, to_checkpoint
from jaxframes.data.dataset import fit_statistics, offline_at
from jaxframes.data.evaluate import evaluate
from jaxframes.data.replay.buffer import Replay
from jaxframes.data.replay.transitions import Transitions
from jaxframes.data.rollout import PolicyOutput, rollout
from jaxframes.data.substeps import flatten_substeps
from jaxframes.data.trajectory import Trajectory, first_from_done, future_window
from jaxframes.export.brax import to_brax
from jaxframes.export.controller import Controller
from jaxframes.export.gymnasium import to_gymnasium
from jaxframes.export.gymnax import to_gymnax
from jaxframes.export.onnx.file import to_onnx
from jaxframes.multiagent.actors import from_actors, to_actors
from jaxframes.multiagent.dead import ZeroDeadAgents
from jaxframes.multiagent.group import GroupAgents, default_group_map, member_spec
from jaxframes.multiagent.indicator import AgentIndicator
from jaxframes.multiagent.pad import PadAgents
from jaxframes.streams.delay import Delay
from jaxframes.streams.filters import Hold, Smooth, Sticky
from jaxframes.streams.interpolate import Interpolate, interpolate
from jaxframes.streams.moments import Statistics
from jaxframes.streams.noise import Noise
from jaxframes.streams.normalize import Normalize, Normalizer
from jaxframes.streams.pixels import Crop, Grayscale, MoveAxis, Resize
from jaxframes.streams.stack import FrameStack
from jaxframes.streams.stateless import Cast, Clip, Flatten, Map, Scale
from jaxframes.streams.window import Window
from jaxframes.transforms.actions import ClipAction, PreviousAction, RescaleAction
from jaxframes.transforms.atari import atari_preprocessing
from jaxframes.transforms.attach import OnAction, OnReward
from jaxframes.transforms.auto_reset import AutoReset
from jaxframes.transforms.episode import EpisodeStats, TimeLimit
from jaxframes.transforms.lives import EpisodicLife
from jaxframes.transforms.noop import NoopReset
from jaxframes.transforms.normalize_reward import NormalizeReward
from jaxframes.transforms.one_hot import OneHot
from jaxframes.transforms.perturb import Perturb
from jaxframes.transforms.rewrite import Rewrite
from jaxframes.transforms.skip import ActionChunk, FrameSkip

__version__ = "0.1.0"

__all__ = [
    "ActionChunk",
    "Adapter",
    "AgentIndicator",
    "AutoReset",
    "Box",
    "Cast",
    "Chain",
    "Clip",
    "ClipAction",
    "Controller",
    "Crop",
    "Delay",
    "Discrete",
    "Env",
    "EpisodeStats",
    "EpisodicLife",
    "Flatten",
    "FrameSkip",
    "FrameStack",
    "Grayscale",
    "GroupAgents",
    "Hold",
    "Interpolate",
    "Map",
    "MoveAxis",
    "Noise",
    "NoopReset",
    "Normalize",
    "NormalizeReward",
    "Normalizer",
    "OnAction",
    "OnEntry",
    "OnReward",
    "OneHot",
    "PadAgents",
    "Perturb",
    "Pipe",
    "PipeState",
    "PolicyOutput",
    "Pooled",
    "PreviousAction",
    "Replay",
    "RescaleAction",
    "Resize",
    "Rewrite",
    "Scale",
    "SimOnly",
    "Smooth",
    "Statistics",
    "StepTransform",
    "Sticky",
    "StreamTransform",
    "TimeLimit",
    "TimeStep",
    "Trajectory",
    "Transform",
    "Transitions",
    "Window",
    "ZeroDeadAgents",
    "advantages",
    "atari_preprocessing",
    "default_group_map",
    "evaluate",
    "first_from_done",
    "fit_statistics",
    "flatten_substeps",
    "freeze",
    "from_actors",
    "from_brax",
    "from_checkpoint",
    "from_gymnasium",
    "from_gymnax",
    "from_jaxmarl",
    "from_jumanji",
    "from_navix",
    "from_playground",
    "from_xminigrid",
    "future_window",
    "get_statistics",
    "interpolate",
    "member_spec",
    "offline_at",
    "plot",
    "reset_where",
    "rollout",
    "step_where",
    "testing",
    "to_actors",
    "to_brax",
    "to_checkpoint",
    "to_gymnasium",
    "to_gymnax",
    "to_onnx",
]

_moved.install()
