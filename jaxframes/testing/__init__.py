"""Checks that an env or a transform keeps the contract."""

from jaxframes.testing.env import check_env
from jaxframes.testing.transform import check_transform

__all__ = ["check_env", "check_transform"]
