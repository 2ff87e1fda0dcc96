"""Environment transforms for reinforcement learning in JAX, right at every episode boundary."""

from jaxframes import plot, testing
from jaxframes.adapters.brax import from_brax, from_playground
from jaxframes.adapters.gymnax import from_gymnax
from jaxframes.adapters.jaxmarl import from_jaxmarl
from jaxframes.adapters.to_brax import to_brax
from jaxframes.adapters.to_gymnax import to_gymnax
from jaxframes.checkpoint import from_checkpoint, to_checkpoint
from jaxframes.core.attach import OnAction, OnReward
from jaxframes.core.containers import Chain, OnEntry
from jaxframes.core.env import Env
from jaxframes.core.masked import reset_where, step_where
from jaxframes.core.specs import Box, Discrete
from jaxframes.core.stream import StreamTransform
from jaxframes.core.timestep import TimeStep
from jaxframes.core.transform import Transform
from jaxframes.multiagent.actors import from_actors, to_actors
from jaxframes.multiagent.dead import ZeroDeadAgents
from jaxframes.multiagent.group import GroupAgents, default_group_map, member_spec
from jaxframes.multiagent.indicator import AgentIndicator
from jaxframes.multiagent.pad import PadAgents
from jaxframes.replay import Replay
from jaxframes.rollout import PolicyOutput, rollout
from jaxframes.trajectory import Trajectory, first_from_done, flatten_substeps, future_window
from jaxframes.transforms.actions import ClipAction, PreviousAction, RescaleAction
from jaxframes.transforms.atari import atari_preprocessing
from jaxframes.transforms.auto_reset import AutoReset
from jaxframes.transforms.delay import Delay
from jaxframes.transforms.episode import EpisodeStats, TimeLimit
from jaxframes.transforms.filters import Noise, Smooth, Sticky
from jaxframes.transforms.interpolate import Interpolate, interpolate
from jaxframes.transforms.noop import NoopReset
from jaxframes.transforms.normalize import Normalize, NormalizeReward, freeze, get_statistics
from jaxframes.transforms.pixels import Crop, Grayscale, MoveAxis, Resize
from jaxframes.transforms.rewrite import Rewrite
from jaxframes.transforms.skip import ActionChunk, FrameSkip
from jaxframes.transforms.stack import FrameStack
from jaxframes.transforms.stateless import Cast, Clip, Flatten, Map, Scale

__all__ = [
    "ActionChunk",
    "AgentIndicator",
    "AutoReset",
    "Box",
    "Cast",
    "Chain",
    "Clip",
    "ClipAction",
    "Crop",
    "Delay",
    "Discrete",
    "Env",
    "EpisodeStats",
    "Flatten",
    "FrameSkip",
    "FrameStack",
    "Grayscale",
    "GroupAgents",
    "Interpolate",
    "Map",
    "MoveAxis",
    "Noise",
    "NoopReset",
    "Normalize",
    "NormalizeReward",
    "OnAction",
    "OnEntry",
    "OnReward",
    "PadAgents",
    "PolicyOutput",
    "PreviousAction",
    "Replay",
    "RescaleAction",
    "Resize",
    "Rewrite",
    "Scale",
    "Smooth",
    "Sticky",
    "StreamTransform",
    "TimeLimit",
    "TimeStep",
    "Trajectory",
    "Transform",
    "ZeroDeadAgents",
    "atari_preprocessing",
    "default_group_map",
    "first_from_done",
    "flatten_substeps",
    "freeze",
    "from_actors",
    "from_brax",
    "from_checkpoint",
    "from_gymnax",
    "from_jaxmarl",
    "from_playground",
    "future_window",
    "get_statistics",
    "interpolate",
    "member_spec",
    "plot",
    "reset_where",
    "rollout",
    "step_where",
    "testing",
    "to_actors",
    "to_brax",
    "to_checkpoint",
    "to_gymnax",
]
