"""Pipes out, to other libraries' trainers."""
