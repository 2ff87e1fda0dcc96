"""Runs every example in the README, the docs, the docstrings and the notebooks."""

import doctest
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxframes as jf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(jf.__path__, "jaxframes.")]
DOCSTRINGS = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


@pytest.mark.integration
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_page(page):
    subprocess.run([sys.executable, "-c", examples(page)], check=True, cwd=ROOT)


@pytest.mark.integration
@pytest.mark.parametrize("test", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(test):
    for library in ("brax.envs", "jaxmarl", "mujoco_playground"):  # They print when imported.
        importlib.import_module(library)
    test.globs = {"jax": jax, "jnp": jnp, "jf": jf, "key": jax.random.key(0)}
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.integration
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("JAXFRAMES_QUICK", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    executed = nbclient.execute(nbformat.read(path, 4), cwd=path.parent)
    assert any(cell.get("outputs") for cell in executed.cells)


@pytest.mark.integration
def test_short_runs_of_the_learning_scripts_learn():
    ppo, dqn = (runpy.run_path(ROOT / "notebooks" / f"{name}.py") for name in ("ppo", "dqn"))
    # An update in which no episode ends has no score.
    assert jnp.nanmean(ppo["train"](stack=4, total_steps=150_000, seeds=1)[1][0, -10:]) > 150
    random_play = dqn["random_return"](dqn["make_env"](), jax.random.key(0))
    assert dqn["train"](total_steps=60_000)[1][-1] > 3 * random_play


def test_the_api_reference_is_current():
    builder = runpy.run_path(ROOT / "docs" / "build_api.py")
    assert builder["PAGE"].read_text() == builder["page"](), "Run python docs/build_api.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+\.\w+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
