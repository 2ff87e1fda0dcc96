"""The standard preprocessing of Atari games."""

import jax.numpy as jnp

from jaxframes.pipe.layer import AnyTransform
from jaxframes.streams.pixels import Grayscale, Resize
from jaxframes.streams.stack import FrameStack
from jaxframes.streams.stateless import Map
from jaxframes.transforms.noop import NoopReset
from jaxframes.transforms.on_transitions import OnReward
from jaxframes.transforms.skip import FrameSkip


def atari_preprocessing(
    *,
    max_noops: int = 30,
    skip: int = 4,
    size: int | tuple[int, int] = 84,
    num_frames: int = 4,
    clip_rewards: bool = False,
) -> list[AnyTransform]:
    """The standard Atari preprocessing (Mnih et al., 2015), for an env that shows RGB frames.

    They are grayscale, idle starts and a skip that each pool two frames, resizing and a stack.

    Args:
        max_noops: The most idle steps at a start, or 0 for none.
        skip: Steps for each action.
        size: The frames' side, or `(height, width)`.
        num_frames: The stack's depth.
        clip_rewards: Replace each reward by its sign.

    Returns:
        A list of transforms for `pipe`. Add `AutoReset` after them.

    >>> jf.atari_preprocessing()[1:4]
    [NoopReset(max_pool=2), FrameSkip(4, max_pool=2), Resize((84, 84), method='area')]
    """
    return [
        Grayscale(weights=(0.2989, 0.587, 0.114)),  # The emulator's own.
        *([NoopReset(max_noops, max_pool=2)] if max_noops != 0 else []),
        FrameSkip(skip, max_pool=2),
        Resize(size, method="area"),
        FrameStack(num_frames),
        *([OnReward(Map(jnp.sign))] if clip_rewards else []),
    ]
