"""The contract: envs, timesteps, specs, the two kinds of transform, and running statistics."""
