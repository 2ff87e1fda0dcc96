"""Transforms for envs whose observations, actions and rewards are dicts by agent."""
