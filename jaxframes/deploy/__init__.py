"""A pipe and its policy, for a robot that has no simulator."""
