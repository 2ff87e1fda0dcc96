"""Runs every example in the README, the docs, the docstrings and the notebooks."""

import doctest
import importlib
import inspect
import os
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
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    ROOT / "benchmarks/README.md",
]
MODULES = [module.name for module in pkgutil.walk_packages(jf.__path__, "jaxframes.")]
DOCSTRINGS = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.integration
@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-c", "\n".join(blocks(page))]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    for shown in blocks(page, "text"):
        assert shown in printed


@pytest.mark.integration
@pytest.mark.skipif(
    "ONNXRUNTIME" not in os.environ, reason="ONNXRUNTIME names no installed C++ API"
)
def test_the_robots_loop_in_cpp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, prefix = ROOT / "docs/robot.md", Path(os.environ["ONNXRUNTIME"])
    exec("\n".join(blocks(page)).partition("import onnxruntime")[0], names := {})
    Path("robot.cpp").write_text(*blocks(ROOT / "docs/reference/cpp.md", "cpp"))
    headers = next(prefix.rglob("onnxruntime_cxx_api.h")).parent
    paths = f"-I{headers}", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"
    subprocess.check_call(["g++", "robot.cpp", *paths, "-lonnxruntime"])
    readings = " ".join(map(str, names["readings"].ravel().tolist()))
    printed = subprocess.check_output("./a.out", input=readings, text=True)
    assert [*map(float, printed.split())] == pytest.approx(
        names["commands"][:, 0].tolist(), abs=1e-5
    )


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
@pytest.mark.parametrize(
    ("script", "arguments", "least"),
    [
        ("ppo", (4, 150_000, 1), 150),
        ("dqn", (60_000,), 1.5),
        ("recurrent_dqn", (True, 15_000, 1), 0.9),
    ],
)
def test_a_short_run_of_each_script_learns(script, arguments, least, capsys):
    learner = runpy.run_path(ROOT / "notebooks" / f"{script}.py")
    steps, curves = learner["train"](*arguments)
    (score,) = re.findall(r"scores (\S+)", capsys.readouterr().out)
    assert float(score) > least
    assert steps.shape == curves.shape[-1:]
    assert not jnp.isnan(curves.data).any()
    if script == "ppo":  # An update in which no episode ends is masked.
        assert curves[0, -10:].mean() > 150
    if script == "dqn":
        assert curves[-1] > 3 * learner["random_return"](learner["make_env"](), jax.random.key(0))


def exported():
    modules = jf, jf.plot, jf.testing
    named = {
        f"{one.__name__}.{name}": getattr(one, name) for one in modules for name in one.__all__
    }
    return {name: item for name, item in named.items() if not inspect.ismodule(item)}


def test_every_exported_name_is_in_the_reference():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    assert exported().keys() - set(re.findall(r"^::: (\S+)", pages, re.M)) == set()


def test_every_argument_is_described():
    def arguments(item):
        is_record = inspect.isclass(item) and "__init__" not in vars(item)
        built_for_users = item in (jf.Pipe, jf.Trajectory, jf.Policy)
        function = item.__init__ if inspect.isclass(item) else item
        return [] if is_record or built_for_users else inspect.signature(function).parameters

    missing = [
        f"{name}({argument})"
        for name, item in exported().items()
        for argument in arguments(item)
        if argument != "self" and not re.search(rf"^ +\**{argument}: ", item.__doc__, re.M)
    ]
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+\.\w+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.integration
def test_the_recipes_for_logs_and_gradients(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(ROOT / "docs/training.md")), page := {})
    env, key, expected = page["env"], page["key"], {}
    collect = jax.jit(lambda start, key: jf.rollout(env, None, key, 8, start=start))
    carry, running = jf.Carry(*env.init(key)), [0, 0]
    for i in range(20):
        carry, steps = collect(carry, jax.random.fold_in(key, i))
        for done in steps.done.tolist():
            running = [x + 1 for x in running]
            for n in (n for n in range(2) if done[n]):
                expected.setdefault(i, []).append(running[n])
                running[n] = 0
    logged = {x.step: x.value for x in EventAccumulator("runs").Reload().Scalars("return")}
    assert 0 < len(logged) < 20
    assert logged == {i: sum(x) / len(x) for i, x in expected.items()}

    total, step = jax.jit(page["total_reward"]), 1e-3 * jnp.eye(3)[..., None]
    slopes = [float(total(x) - total(-x)) / 2e-3 for x in step]
    assert page["gradient"].ravel().tolist() == pytest.approx(slopes, rel=0.05, abs=2)
