"""The standard preprocessing of Atari games."""

import jax.numpy as jnp

from jaxframes.core.pipe import AnyTransform
from jaxframes.streams.pixels import Grayscale, Resize
from jaxframes.streams.stack import FrameStack
from jaxframes.streams.stateless import Map
from jaxframes.transforms.attach import OnReward
from jaxframes.transforms.noop import NoopReset
from jaxframes.transforms.skip import FrameSkip


def atari_preprocessing(
    *,
    max_noops: int = 30,
    skip: int = 4,
    size: int | tuple[int, int] = 84,
    num_frames: int = 4,
    clip_rewards: bool = False,
) -> list[AnyTransform]:
    """The transforms of Mnih et al. (2015), for an env that shows RGB frames.

    They are idle starts (none if `max_noops` is 0), a skip that pools two frames, grayscale,
    resizing and a stack. `clip_rewards` replaces each reward by its sign. Add `AutoReset` after.

    >>> jf.atari_preprocessing()
    [NoopReset(), FrameSkip(4, max_pool=2), Grayscale(), Resize((84, 84)), FrameStack(4)]
    """
    return [
        *([NoopReset(max_noops)] if max_noops != 0 else []),
        FrameSkip(skip, max_pool=2),
        Grayscale(),
        Resize(size),
        FrameStack(num_frames),
        *([OnReward(Map(jnp.sign))] if clip_rewards else []),
    ]
