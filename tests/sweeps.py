"""A long sweep runs a fixed part of its cases, and all of them with `EXHAUSTIVE=1`."""

import os

from hypothesis import settings

EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))


def sweep(cases, every):
    return list(cases)[:: 1 if EXHAUSTIVE else every]


def examples(most):
    return settings(max_examples=most if EXHAUSTIVE else max(most // 2, 3))
