"""Calls functions that may take more than they must."""

import inspect
from collections.abc import Callable
from typing import Any


def call_with(fn: Callable[..., Any], first: object, **offered: object) -> Any:
    """`fn(first)`, and those of the `offered` arguments that it names."""
    named = inspect.signature(fn).parameters
    return fn(first, **{name: value for name, value in offered.items() if name in named})
