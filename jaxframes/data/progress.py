"""A progress bar for a compiled loop."""

from collections.abc import Callable
from typing import Any

import jax

from jaxframes.base.optional import require

MAX_UPDATES = 100  # Each one stops the device to call the host.


def progress_bar(total: int) -> Callable[[jax.Array], None]:
    """A function for the loop to call with the number of steps done. Each run gets a new bar."""
    tqdm, every = require("tqdm.auto", "tqdm").tqdm, -(-total // MAX_UPDATES)
    bar: Any = None

    def show(done: Any) -> None:
        nonlocal bar
        if done == 1 or bar is None:
            bar = tqdm(total=total, unit="step")
        bar.update(max(int(done) - bar.n, 0))
        if done == total:
            bar.close()

    def update(done: jax.Array) -> None:
        is_due = (done == 1) | (done % every == 0) | (done == total)
        jax.lax.cond(is_due, lambda: jax.debug.callback(show, done), lambda: None)

    return update
