"""What reads the stacks. XLA lays an array out for its reader, so each is a case of its own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from benchmarks.tasks import KEY


@Partial
def weighted_sum(stacks: jax.Array) -> jax.Array:
    """The cheapest reader that needs every element."""
    # JAX would compile a program to draw these, and that would count into each side's wait.
    weights = np.random.default_rng(0).random((1, *stacks.shape[1:]), np.float32)
    return jnp.sum(weights * stacks.astype(jnp.float32), range(1, stacks.ndim))


def _value(x: jax.Array) -> jax.Array:
    return nn.Dense(1)(x.reshape(len(x), -1))[:, 0]


class MLP(nn.Module):
    @nn.compact
    def __call__(self, stacks: jax.Array) -> jax.Array:
        return _value(nn.relu(nn.Dense(32)(stacks.reshape(len(stacks), -1) / 255)))


class Convolution(nn.Module):
    """Each layer is its features, its kernel's side and its stride."""

    axis: int = 0
    layers: tuple[tuple[int, int, int], ...] = ((8, 8, 4),)
    hidden: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, stacks: jax.Array) -> jax.Array:
        x = (jnp.moveaxis(stacks, 1, -1) if self.axis == 0 else stacks) / 255
        for features, side, stride in self.layers:
            x = nn.relu(nn.Conv(features, (side, side), stride, "VALID")(x))
        for features in self.hidden:
            x = nn.relu(nn.Dense(features)(x.reshape(len(x), -1)))
        return _value(x)


class Recurrent(nn.Module):
    """A GRU along the stack. One that carries its state between steps reads as its torso does."""

    @nn.compact
    def __call__(self, stacks: jax.Array) -> jax.Array:
        return _value(nn.RNN(nn.GRUCell(8))(jax.lax.collapse(stacks, 2) / 255)[:, -1])


NETWORKS = {
    "mlp": MLP(),
    "conv": Convolution(),
    "conv-last": Convolution(axis=-1),
    "gru": Recurrent(),
    "dqn": Convolution(0, ((32, 8, 4), (64, 4, 2), (64, 3, 1)), (512,)),  # Mnih et al. (2015)
}


def stack_axis(name: str) -> int:
    return getattr(NETWORKS.get(name), "axis", 0)


def reader(name: str) -> Partial:
    """A value for each env's four 84x84 frames. Its weights are leaves, as a learner's are."""
    if name == "sum":
        return weighted_sum
    stacks = jnp.moveaxis(jnp.zeros((4, 84, 84)), 0, stack_axis(name))[None]
    return Partial(NETWORKS[name].apply, jax.jit(NETWORKS[name].init)(KEY, stacks))
