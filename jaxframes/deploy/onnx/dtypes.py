"""Which dtypes a graph can compute with, and which of ONNX's types holds each."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

FLOATS = "bfloat16", "float16", "float32", "float64"
INTEGERS = "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"
SUPPORTED = frozenset(map(jnp.dtype, ("bool", *INTEGERS, *FLOATS)))


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_integer(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def held(dtype: DTypeLike) -> np.dtype:
    """The type that stands for `dtype` inside a graph. It holds each value exactly.

    Runtimes lack many kernels for narrow and unsigned types. TensorRT takes bytes only as inputs
    and outputs, and casts them only to and from floats.
    """
    dtype = np.dtype(dtype)
    if dtype.kind != "b" and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return np.dtype({"uint32": np.float64, "uint64": np.int64}.get(dtype.name, dtype))


def ordered(dtype: DTypeLike) -> np.dtype:
    """The type to compare in. ONNX has no order on bools."""
    return np.dtype(np.int32) if np.dtype(dtype) == bool else held(dtype)


def signed(dtype: DTypeLike) -> np.dtype:
    """The type that has an integer's bits."""
    return np.dtype(np.int64 if np.dtype(dtype).itemsize == 8 else np.int32)


def wide(dtype: DTypeLike) -> np.dtype:
    """The type to add and multiply in. ONNX does not say what an integer's overflow gives."""
    return held(dtype) if is_float(dtype) else np.dtype(np.int64)
