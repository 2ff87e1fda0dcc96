"""Pipes out, with other libraries' interfaces."""
