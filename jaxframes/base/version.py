"""The library's version, which each checkpoint records."""

__version__ = "0.3.0"
