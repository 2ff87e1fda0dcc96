"""Saves a run as plain arrays, and restores it."""
