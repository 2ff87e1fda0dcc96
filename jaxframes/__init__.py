"""Environment transforms for reinforcement learning in JAX, right at every episode boundary."""

import typing

from jaxframes import _moved
from jaxframes import plot as plot
from jaxframes import testing as testing
from jaxframes.adapters.base import Adapter as Adapter
from jaxframes.adapters.brax import from_brax as from_brax
from jaxframes.adapters.brax import from_playground as from_playground
from jaxframes.adapters.episodes import from_episodes as from_episodes
from jaxframes.adapters.grids import from_navix as from_navix
from jaxframes.adapters.grids import from_xminigrid as from_xminigrid
from jaxframes.adapters.gymnasium import from_gymnasium as from_gymnasium
from jaxframes.adapters.gymnax import from_gymnax as from_gymnax
from jaxframes.adapters.jaxmarl import from_jaxmarl as from_jaxmarl
from jaxframes.adapters.jumanji import from_jumanji as from_jumanji
from jaxframes.adapters.pgx import from_pgx as from_pgx
from jaxframes.core.env import Env as Env
from jaxframes.core.lasting import Lasting as Lasting
from jaxframes.core.policy import Policy as Policy
from jaxframes.core.policy import PolicyOutput as PolicyOutput
from jaxframes.core.specs import Box as Box
from jaxframes.core.specs import Discrete as Discrete
from jaxframes.core.specs import Spec as Spec
from jaxframes.core.statistics import Pool as Pool
from jaxframes.core.statistics import Pooled as Pooled
from jaxframes.core.statistics import Shared as Shared
from jaxframes.core.stream import StreamTransform as StreamTransform
from jaxframes.core.timestep import TimeStep as TimeStep
from jaxframes.core.transform import StepTransform as StepTransform
from jaxframes.core.transform import Transform as Transform
from jaxframes.data.advantages import advantages as advantages
from jaxframes.data.checkpoint import from_checkpoint as from_checkpoint
from jaxframes.data.checkpoint import to_checkpoint as to_checkpoint
from jaxframes.data.dataset import fit_statistics as fit_statistics
from jaxframes.data.dataset import offline_at as offline_at
from jaxframes.data.evaluate import evaluate as evaluate
from jaxframes.data.flatten_substeps import flatten_substeps as flatten_substeps
from jaxframes.data.play_back import play_back as play_back
from jaxframes.data.rollout import rollout as rollout
from jaxframes.data.trajectory import Trajectory as Trajectory
from jaxframes.data.trajectory import first_from_done as first_from_done
from jaxframes.data.trajectory import future_window as future_window
from jaxframes.deploy.controller import Controller as Controller
from jaxframes.deploy.onnx.file import to_onnx as to_onnx
from jaxframes.export.brax import to_brax as to_brax
from jaxframes.export.gymnasium import to_gymnasium as to_gymnasium
from jaxframes.export.gymnax import to_gymnax as to_gymnax
from jaxframes.multiagent.actors import from_actors as from_actors
from jaxframes.multiagent.actors import to_actors as to_actors
from jaxframes.multiagent.dead import ZeroDeadAgents as ZeroDeadAgents
from jaxframes.multiagent.group import GroupAgents as GroupAgents
from jaxframes.multiagent.group import default_group_map as default_group_map
from jaxframes.multiagent.group import member_spec as member_spec
from jaxframes.multiagent.indicator import AgentIndicator as AgentIndicator
from jaxframes.multiagent.pad import PadAgents as PadAgents
from jaxframes.pipe.containers import Chain as Chain
from jaxframes.pipe.containers import OnEntry as OnEntry
from jaxframes.pipe.freeze import freeze as freeze
from jaxframes.pipe.freeze import get_statistics as get_statistics
from jaxframes.pipe.masked import reset_where as reset_where
from jaxframes.pipe.masked import step_where as step_where
from jaxframes.pipe.pipe import Pipe as Pipe
from jaxframes.pipe.sim_only import SimOnly as SimOnly
from jaxframes.pipe.state import PipeState as PipeState
from jaxframes.replay.buffer import Replay as Replay
from jaxframes.replay.transitions import Transitions as Transitions
from jaxframes.streams.delay import Delay as Delay
from jaxframes.streams.filters import Hold as Hold
from jaxframes.streams.filters import LastFinite as LastFinite
from jaxframes.streams.filters import Smooth as Smooth
from jaxframes.streams.filters import Sticky as Sticky
from jaxframes.streams.interpolate import Interpolate as Interpolate
from jaxframes.streams.interpolate import interpolate as interpolate
from jaxframes.streams.moments import Statistics as Statistics
from jaxframes.streams.noise import Noise as Noise
from jaxframes.streams.normalize import Normalize as Normalize
from jaxframes.streams.normalize import Normalizer as Normalizer
from jaxframes.streams.pixels import Crop as Crop
from jaxframes.streams.pixels import Grayscale as Grayscale
from jaxframes.streams.pixels import MoveAxis as MoveAxis
from jaxframes.streams.pixels import Resize as Resize
from jaxframes.streams.stack import FrameStack as FrameStack
from jaxframes.streams.stateless import Cast as Cast
from jaxframes.streams.stateless import Clip as Clip
from jaxframes.streams.stateless import Flatten as Flatten
from jaxframes.streams.stateless import Map as Map
from jaxframes.streams.stateless import Scale as Scale
from jaxframes.streams.window import Window as Window
from jaxframes.transforms.actions import ClipAction as ClipAction
from jaxframes.transforms.actions import PreviousAction as PreviousAction
from jaxframes.transforms.actions import RescaleAction as RescaleAction
from jaxframes.transforms.atari import atari_preprocessing as atari_preprocessing
from jaxframes.transforms.auto_reset import AutoReset as AutoReset
from jaxframes.transforms.chunks import BlendChunks as BlendChunks
from jaxframes.transforms.episode import EpisodeStats as EpisodeStats
from jaxframes.transforms.episode import TimeLimit as TimeLimit
from jaxframes.transforms.levels import Levels as Levels
from jaxframes.transforms.lives import EpisodicLife as EpisodicLife
from jaxframes.transforms.noop import NoopReset as NoopReset
from jaxframes.transforms.normalize_reward import NormalizeReward as NormalizeReward
from jaxframes.transforms.on_transitions import OnAction as OnAction
from jaxframes.transforms.on_transitions import OnReward as OnReward
from jaxframes.transforms.one_hot import OneHot as OneHot
from jaxframes.transforms.opponent import Opponent as Opponent
from jaxframes.transforms.perturb import Perturb as Perturb
from jaxframes.transforms.rewrite import Rewrite as Rewrite
from jaxframes.transforms.skip import ActionChunk as ActionChunk
from jaxframes.transforms.skip import FrameSkip as FrameSkip
from jaxframes.transforms.start_from import StartFrom as StartFrom
from jaxframes.transforms.trial import Trial as Trial

__version__ = "0.1.0"

if not typing.TYPE_CHECKING:  # Type checkers read the exports from the imports above.
    __all__ = ["plot", "testing", *(k for k, v in globals().items() if k[0] != "_" and callable(v))]

_moved.install()
