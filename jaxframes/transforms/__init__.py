"""Transforms of an env."""
