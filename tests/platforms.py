"""Runs another back end's code on the devices at hand."""

import contextlib
from unittest import mock

import jax

PLATFORMS = "cpu", "gpu", "tpu"


@contextlib.contextmanager
def as_on(platform):
    def choose(*args, default, **branches):
        return branches.get(platform, default)(*args)

    jax.clear_caches()  # Traces remember the branch that they took.
    with mock.patch("jax.lax.platform_dependent", choose):
        yield
    jax.clear_caches()
