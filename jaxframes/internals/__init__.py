"""All use of JAX's internals, behind plain functions. A new JAX can break only this package."""
