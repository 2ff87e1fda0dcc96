"""All that the library knows of what earlier versions stored. It is loaded only when needed."""

from jaxframes.upgrade.pickles import unpickle

__all__ = ["unpickle"]
