"""Replay at about one frame for each transition."""
