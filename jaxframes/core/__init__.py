"""Envs, timesteps, specs, the two kinds of transform, and the pipe that joins them."""
