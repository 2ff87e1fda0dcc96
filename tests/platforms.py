"""Runs another back end's code on the devices at hand."""

import contextlib
from unittest import mock

import jax

from jaxframes.pipe import fresh_starts

PLATFORMS = "cpu", "gpu", "tpu"


@contextlib.contextmanager
def as_on(platform):
    def choose(*args, default, **branches):
        return branches.get(platform, default)(*args)

    def restart(*inputs, cpu, **params):
        return planned(*inputs, cpu=platform == "cpu", **params)

    planned = fresh_starts._as_planned
    jax.clear_caches()  # Traces remember the branch that they took.
    with (
        mock.patch("jax.lax.platform_dependent", choose),
        mock.patch.object(fresh_starts, "_as_planned", restart),
    ):
        yield
    jax.clear_caches()
