"""Joins an env and its transforms into layers, and runs them over a batch."""
