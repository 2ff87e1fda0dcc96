"""The few names outside JAX's stable API that the other packages use."""

from typing import Any

import jax
from jax.core import Tracer as Tracer
from jax.core import eval_context as eval_context  # Computes now, also while a caller is traced.
from jax.experimental import io_callback as io_callback
from jax.experimental.layout import Layout, with_layout_constraint


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


def row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
