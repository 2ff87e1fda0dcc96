"""Transforms of a sequence of values, which need no env."""
