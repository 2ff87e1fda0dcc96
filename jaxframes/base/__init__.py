"""Pytrees, argument checks and tracing. Nothing here knows of reinforcement learning."""
