"""Imports point one way."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxframes as jf
from tests.envs import KEY, Clock

ROOT = Path(jf.__file__).parent
ORDER = ["internals", "base", "core", "pipe", "streams", "transforms", "multiagent", "data"]
ORDER += ["replay", "adapters", "export", "deploy", "upgrade", "checkpoint"]
ENV_PIPE = {("core.env", "pipe.pipe")}  # A pipe is an env, and `Env.pipe` makes one.


def imports():
    """Each pair of modules of which the first imports the second, but for its annotations."""
    pairs = set()
    for file in ROOT.glob("*/**/*.py"):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        tree = ast.parse(file.read_text())
        tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxframes"):
                source = node.module.removeprefix("jaxframes").strip(".")
                names = [f"{source}.{alias.name}" for alias in node.names]
                is_folder = (ROOT / source.replace(".", "/")).is_dir()
                pairs |= {(module, name) for name in (names if is_folder else [source])}
    return pairs


def test_no_package_imports_a_later_one():
    def rank(module):
        return [*ORDER, "testing"].index(module.partition(".")[0])

    assert {(a, b) for a, b in imports() if rank(b) > rank(a)} == ENV_PIPE


def test_the_only_circle_is_env_pipe():
    graph = graphlib.TopologicalSorter()
    for module, needed in imports() - ENV_PIPE:
        graph.add(module, needed)
    assert "pipe.pipe" in graph.static_order()  # It raises if there is a circle.


def test_the_tests_mirror_the_packages():
    folders = {file.parent.name for file in Path(__file__).parent.glob("*/test_*.py")}
    assert folders == {*ORDER, "testing"}


def test_importing_loads_only_real_modules_and_nothing_of_old_formats():
    code = "import sys, jaxframes; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT.parent, text=True)
    ours = [name.split(".")[1:] for name in loaded.split() if name.startswith("jaxframes.")]
    paths = [ROOT.joinpath(*parts) for parts in ours]
    assert [x for x in paths if not x.with_suffix(".py").is_file() and not x.is_dir()] == []
    assert ["checkpoint"] in ours and ["upgrade"] not in ours


def test_one_package_holds_the_use_of_jaxs_internals():
    inner = re.compile(r"jax\.(core|extend|interpreters|experimental|_src)\b|from jax import \w")
    users = {
        file.relative_to(ROOT).parts[:2]
        for file in ROOT.rglob("*.py")
        if inner.search(file.read_text().replace("from jax import lax\n", ""))
    }
    assert {parts[0] for parts in users - {("deploy", "onnx")}} == {"internals"}


def test_the_architecture_page_names_each_function_on_the_way_to_the_bare_step():
    stacks = []

    class Watched(Clock):
        def step(self, *args):
            frames = [x.frame.f_code for x in inspect.stack(0)[::-1]]
            stacks.append(
                [x.co_qualname for x in frames if Path(x.co_filename).is_relative_to(ROOT)]
            )
            return super().step(*args)

    env = Watched().pipe(jf.FrameSkip(4), jf.AutoReset(), jf.FrameStack(4)).vectorize(2)
    jax.eval_shape(lambda: env.step(KEY, env.init(KEY)[0], np.zeros(2, np.float32)))
    names = [name.rpartition("<locals>.")[2] for name in max(stacks, key=len)]
    assert len(names) <= 18
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    assert (
        re.findall(r"[\w.]+", " ".join(re.findall(r"(?m)^\| (`.*?) \|", page)))[: len(names)]
        == names
    )
