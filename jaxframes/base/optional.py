"""Imports the libraries that only some features need."""

import importlib
from types import ModuleType


def require(module: str, requirements: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module}, and {error.name} is missing. Run: pip install {requirements}"
        ) from error
