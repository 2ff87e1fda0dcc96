"""Writes api.md from the docstrings. Run `python docs/build_api.py` after changing one."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxframes
from jaxframes import plot, testing
from jaxframes.core.statistics import Pool
from jaxframes.data.compact import CompactObservations
from jaxframes.data.replay.store import ReplayState

PAGE = Path(__file__).with_name("api.md")
NOT_BUILT_BY_USERS = jaxframes.Pipe, jaxframes.Trajectory, CompactObservations
INTRODUCTION = """# API reference

Built from the docstrings by `python docs/build_api.py`. The examples assume `import jax`,
`import jax.numpy as jnp`, `import jaxframes as jf` and `key = jax.random.key(0)`.
"""


def signature(item: Any) -> str:
    if inspect.isclass(item):
        if "__init__" not in vars(item) or item in NOT_BUILT_BY_USERS:
            return ""
        item = item.__init__
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(item).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(inspect.Signature(parameters)))


def as_markdown(item: Any) -> str:
    text, _, example = inspect.getdoc(item).partition(">>> ")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^ {4}([\w*, ]+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^(Args|Attributes|Returns):\n *", r"\1:\n\n", text, flags=re.M)
    return text.strip() + (f"\n\n```pycon\n>>> {example}\n```" if example else "")


def section(name: str, item: Any) -> Iterator[str]:
    yield f"### {name}\n"
    if signature(item):
        yield f"`{name}{signature(item)}`\n"
    yield as_markdown(item) + "\n"
    for member_name, member in vars(item).items() if inspect.isclass(item) else ():
        member = getattr(member, "__func__", member)
        if (
            not member_name.startswith("_")
            and (inspect.isfunction(member) or isinstance(member, property))
            and member.__doc__
        ):
            shown = signature(member).replace("(cls, ", "(") if inspect.isfunction(member) else ""
            yield f"**`{name}.{member_name}{shown}`**\n\n{as_markdown(member)}\n"


def page() -> str:
    topics = {
        "core": "Core",
        "streams": "Stream transforms",
        "transforms": "Transforms of an env",
        "multiagent": "Several agents",
        "data": "Rollouts and storage",
        "adapters": "Envs in",
        "export": "Pipes out",
    }
    items = {title: [] for title in topics.values()}
    named = {name: getattr(jaxframes, name) for name in jaxframes.__all__}
    handed = {kind.__name__: kind for kind in (Pool, CompactObservations, ReplayState)}
    for name, item in (named | handed).items():
        if not inspect.ismodule(item):
            items[topics[item.__module__.split(".")[1]]].append((name, item))
    items["Testing and plotting"] = [
        (f"{module.__name__.split('.')[1]}.{name}", getattr(module, name))
        for module in (testing, plot)
        for name in module.__all__
    ]
    parts = [INTRODUCTION]
    for title, entries in items.items():
        parts += [f"## {title}\n", *(part for entry in entries for part in section(*entry))]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
