"""What IPython, jedi, pyright and mypy see."""

import ast
import inspect
import json
import re
import subprocess
import sys
import textwrap

import pytest

import jaxframes as jf
from tests.envs import Clock
from tests.test_docs import ROOT, blocks, exported

CLASSES = [x for x in exported().values() if inspect.isclass(x)]
# What these return is made by the user's own library.
FOREIGN = {"backend"}


@pytest.mark.parametrize("kind", [jf.FrameStack, jf.Replay, Clock])
def test_a_class_has_the_signature_of_its_init(kind):
    own = [*inspect.signature(kind.__init__).parameters.values()][1:]
    assert [*inspect.signature(kind).parameters.values()] == own


def test_no_class_shows_bare_stars():
    shown = {x.__name__: str(inspect.signature(x)) for x in CLASSES if x is not jf.Policy}
    assert [name for name, text in shown.items() if "*args" in text] == []
    assert shown["ClipAction"] == "()"


def test_nothing_returns_any_but_as_the_users_own_tree():
    """That is written `PyTree`."""
    members = [
        getattr(x, "fget", x)
        for kind in CLASSES
        for parent in kind.__mro__
        for name, x in vars(parent).items()
        if name[0] != "_" and name not in FOREIGN
    ]
    functions = {x for x in (*members, *exported().values()) if inspect.isfunction(x)}
    own = [x for x in functions if x.__module__.startswith("jaxframes") and x.__name__[0] != "<"]
    assert len(own) > 150
    returns = {x: ast.parse(textwrap.dedent(inspect.getsource(x))).body[0].returns for x in own}
    assert [x for x, node in returns.items() if not node or ast.unparse(node) == "Any"] == []


@pytest.mark.integration
def test_jedi_completes_arguments_and_methods():
    import jedi

    def names(code):
        script = jedi.Interpreter(f"import jaxframes as jf\n{code}", [{}])
        return [x.name for x in script.complete()]

    assert "newest_first=" in names("jf.FrameStack(4, new")
    assert names("jf.Replay(env, 100).sam") == ["sample", "sample_sequences"]


@pytest.mark.integration
@pytest.mark.parametrize("checker", ["basedpyright", "mypy"])
def test_a_type_checker_marks_each_mistake_and_nothing_else(checker, tmp_path):
    files = {x.name: x.read_text() for x in ROOT.glob("tests/typed/*.py")}
    files["tutorial.py"] = "\n".join(blocks(ROOT / "docs/tutorial.md"))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    settings = {"typeCheckingMode": "standard", "extraPaths": [str(ROOT)]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\nignore_missing_imports = true\n"
    )
    python = ["--pythonpath", sys.executable] * (checker == "basedpyright")
    command = [sys.executable, "-m", checker, *python, *files]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    marked = set(re.findall(r"(\w+)\.py:(\d+):(?:\d+ -)? error", said))
    lines = files["mistakes.py"].splitlines()
    wrong = range(len(lines) - lines[::-1].index("") + 1, len(lines) + 1)
    assert marked == {("mistakes", str(number)) for number in wrong}, said
